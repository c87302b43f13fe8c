"""Packing many small samples at once gives what packing them one by one does."""

from hypothesis import given
from hypothesis import strategies as st

from shardflow.archive.index import IndexBuilder
from shardflow.archive.pack import pack, pack_run

keys = st.text("ab/é\udce9", min_size=1, max_size=52)
values = st.sampled_from([0, 1, 511, 512, 513, 3000, 7680]).map(lambda size: b"v" * size)
samples = st.dictionaries(st.sampled_from(["txt", "a.npy", "cls"]), values, min_size=1)


@given(st.lists(st.tuples(keys, samples), min_size=1, max_size=6))
def test_a_run_equals_its_samples(pairs):
    singles = [pack(*pair) for pair in pairs]
    run = pack_run(*map(list, zip(*pairs)))
    if not run:
        assert any(len(each.data) >= 8192 or b"PaxHeader" in each.data for each in singles)
        return
    one_by_one = IndexBuilder()
    start = 1024
    for packed in singles:
        one_by_one.add(packed, start)
        start += len(packed.data)
    at_once = IndexBuilder()
    at_once.add_run(run, 1024)
    assert run.data == b"".join(packed.data for packed in singles)
    assert at_once.finish(start) == one_by_one.finish(start)
