import pytest
from braceexpand import braceexpand
from hypothesis import given
from hypothesis import strategies as st

import shardflow as sf
from shardflow.catalog.patterns import expand

PATTERNS = st.recursive(
    st.sampled_from(["a", ",", "{1..3}", "{08..1..3}", "{-1..1}", "{X..c}", "{e..a..2}", "{1..a}", "{}"]),
    lambda inner: st.one_of(
        st.lists(inner, min_size=1, max_size=3).map(lambda parts: "{" + ",".join(parts) + "}"),
        st.tuples(inner, inner).map("".join),
    ),
    max_leaves=5,
)


@given(PATTERNS)
def test_the_limit_counts_names_exactly(pattern):
    source = "s3://bucket/{a,b}" + pattern
    names = list(braceexpand(source))
    assert expand(source, sf.Limits(shards=len(names))) == names
    with pytest.raises(sf.ShardflowError, match="too many shards"):
        expand(source, sf.Limits(shards=len(names) - 1))


@pytest.mark.parametrize("pattern", ["{a,b}" * 60, "{x," + "{a,b}" * 60 + "}", "{a..z}" * 9])
def test_a_vast_pattern_is_refused_before_it_is_expanded(pattern):
    with pytest.raises(sf.ShardflowError, match="too many shards"):
        sf.shards(pattern)


def test_the_limit_covers_all_patterns_of_a_source():
    with pytest.raises(sf.ShardflowError, match="too many shards"):
        expand("a{1..6}::b{1..6}", sf.Limits(shards=10))
