"""Which samples `select` chooses, what it reports, and what it refuses."""

import gzip
import math
from collections import Counter

import numpy as np
import pytest

import shardflow as sf
from tests.support.data import contents, damage, numbered, numbered_tars, tar_bytes, write_tar
from tests.support.ranks import cli
from tests.support.views import described, grow, key, numbers_in, write_table

KINDS = ["parquet", "csv", "jsonl"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return described(tmp_path_factory.mktemp("source"))


@pytest.fixture
def chosen(source, scratch):
    def choose(**options):
        view = scratch()
        sf.select(source, view, **options)
        return numbers_in(source, view=view)

    return choose


def scores(path, numbers=range(60)):
    return write_table(path, ({"key": key(i), "aesthetic": i / 10, "the lang": "ab"[i % 2]} for i in numbers))


@pytest.mark.parametrize("kind", KINDS)
def test_sql_over_a_table_in_any_order(chosen, tmp_path, kind):
    table = scores(tmp_path / f"it's [1].{kind}", np.random.RandomState(0).permutation(60).tolist())
    assert chosen(table=table, where="""aesthetic > 4 and "the lang" = 'a' -- why""") == list(range(42, 60, 2))


def test_a_table_may_be_many_files_beside_the_shards(tmp_path):
    folder = described(tmp_path / "data", 20)
    scores(folder / "00000.parquet", range(10))
    write_table(folder / "00001.parquet", ({"key": key(i), "aesthetic": i, "more": 1} for i in range(10, 20)))
    (folder / "00000_stats.json").write_text("{}")
    for name, table in (("glob", f"{folder}/*.parquet"), ("folder", folder)):
        sf.select(folder, tmp_path / name, table=table, where="aesthetic between 0.8 and 11")
        assert numbers_in(folder, view=tmp_path / name) == [8, 9, 10, 11]


def test_sql_over_the_samples_own_metadata(chosen):
    assert chosen(where="score >= 8 and cls < 30 and key != '000009'") == [8, 18, 19, 28, 29]


def test_a_condition_on_keys_alone_reads_no_shard(tmp_path):
    folder = described(tmp_path / "data", 20)
    for shard in folder.glob("*.tar"):
        shard.write_bytes(bytes(shard.stat().st_size))
    assert sf.select(folder, tmp_path / "view", where="key like '%1'").samples == 2


def test_metadata_may_come_from_a_side_set(source, chosen, tmp_path):
    sf.attach(source, tmp_path / "side", scores(tmp_path / "t.parquet"), fields={"json": "*"})
    assert chosen(where="aesthetic < 0.25", join=tmp_path / "side") == [0, 1, 2]


def test_key_lists_as_people_have_them(chosen, tmp_path):
    (tmp_path / "windows.txt").write_bytes(b"\xef\xbb\xbf000003\r\n\r\n 000041 \r\n")
    (tmp_path / "list.txt.gz").write_bytes(gzip.compress(b"000041\n./000003"))
    tables = [scores(tmp_path / f"list.{kind}", [41, 3]) for kind in KINDS]
    for keys in [["000041", "000003"], {"000003", "000041"}, np.array(["000003", "000041"]), *tables]:
        assert chosen(keys=keys) == [3, 41]
    assert chosen(keys=tmp_path / "windows.txt") == chosen(keys=str(tmp_path / "list.txt.gz")) == [3, 41]
    assert chosen(exclude=tables[0]) == [i for i in range(60) if i not in (3, 41)]
    assert chosen(exclude=[]) == list(range(60))


def test_conditions_combine(chosen, tmp_path):
    options = {"table": scores(tmp_path / "t.csv"), "where": "aesthetic >= 2", "keys": list(map(key, range(41)))}
    assert chosen(**options, exclude=["000030"]) == [*range(20, 30), *range(31, 41)]
    half = chosen(**options, exclude=["000030"], fraction=0.5)
    assert len(half) == 10
    assert set(half) < set(range(20, 41)) - {30}


def test_a_fraction_is_exact_and_follows_its_seed(chosen):
    some = chosen(fraction=0.25)
    assert len(some) == 15
    assert some == chosen(fraction=0.25) != chosen(fraction=0.25, seed=1)
    assert len({number // 10 for number in some}) == 6


def test_whole_weights_repeat_and_zero_leaves_out(chosen):
    assert Counter(chosen(weight="score % 3")) == {i: i % 10 % 3 for i in range(60) if i % 10 % 3}


def test_balance_gives_equal_shares_of_an_epoch_as_long_as_the_selection(source, tmp_path):
    selected = sf.select(source, tmp_path, balance="group", where="cls < 48")
    assert (selected.samples, selected.of, selected.epoch) == (48, 60, 48)
    pipe = sf.shards(source, view=tmp_path).shuffle()
    epochs = [Counter(int(sample["__key__"]) for sample in pipe) for _ in range(12)]
    assert all(epoch.total() == 48 and all(epoch[i] == 3 for i in range(0, 48, 6)) for epoch in epochs)
    assert set().union(*epochs) == set(range(48))


def test_balance_keeps_the_ratios_of_weights_within_a_class(chosen):
    counts = Counter(chosen(balance="group", weight="case when cls = 0 then 4 else 2 end", where="cls in (0, 6, 1)"))
    assert counts[1] == 4
    assert (counts[0], counts[6]) in [(3, 1), (2, 2)]


@pytest.mark.parametrize("kind", KINDS)
def test_nan_and_empty_scores_pass_no_bound(chosen, tmp_path, kind, caplog):
    values = [9.5, math.nan, None, 1.5]
    table = write_table(tmp_path / f"t.{kind}", ({"key": key(i), "s": value} for i, value in enumerate(values)))
    assert chosen(table=table, where="s > 6") == [0]
    assert "empty value or NaN: 2" in caplog.text


def test_it_reports_how_keys_matched(source, tmp_path, caplog):
    rows = [{"key": key(i), "w": 1} for i in [*range(50), 70, 71]] + [{"key": key(3), "w": 5}]
    table = write_table(tmp_path / "t.parquet", rows)
    selected = sf.select(source, tmp_path / "view", table=table, weight="w", exclude=["000001", "000001", "x"])
    assert selected.matches["table"]._asdict() == {"matched": 50, "missing": 10, "unused": 2, "twice": 1}
    assert selected.matches["exclude"] == (1, 59, 1, 1)
    assert selected.samples == selected.epoch == 49
    assert all(text in caplog.text for text in ("'000050'", "'000070'", "twice: 1, such as '000003'"))


def test_a_sample_passes_if_any_of_its_rows_does(chosen, tmp_path):
    rows = [{"key": key(1), "object": "cat"}, {"key": key(1), "object": "dog"}, {"key": key(2), "object": "cat"}]
    assert chosen(table=write_table(tmp_path / "t.csv", rows), where="object = 'dog'") == [1]


@pytest.mark.parametrize("kind", KINDS)
def test_integers_against_padded_keys_are_refused_with_one_of_each(chosen, tmp_path, kind):
    table = write_table(tmp_path / f"t.{kind}", [{"id": 17}])
    with pytest.raises(sf.ShardflowError, match=r"key 17 does not match the sample '000017'.*digits=6"):
        chosen(table=table, on="id")
    assert chosen(table=table, on="id", digits=6) == chosen(keys=[17], digits=6) == [17]


def test_lost_zeros_are_seen_among_keys_that_match(tmp_path):
    folder = numbered(tmp_path / "data", 10, first=99_995)
    with pytest.raises(sf.ShardflowError, match="leading zeros"):
        sf.select(folder, tmp_path / "view", exclude=range(99_995, 100_003))


def test_keys_that_look_like_other_things_stay_as_they_are(tmp_path):
    keys = ["2024-1-2", "0A0B0C0D-0000-4000-8000-00000000000F", "1e3", "true", "it's", "caf\udce9"]
    write_tar(tmp_path / "data/0.tar", [(f"./{name}.txt", b"x") for name in [*keys, "other"]])
    for number, name in enumerate(keys[:-1]):
        for kind in KINDS:
            table = write_table(tmp_path / f"t.{kind}", [{"key": name}])
            assert sf.select(tmp_path / "data", tmp_path / f"{number}{kind}", table=table).samples == 1
    assert sf.select(tmp_path / "data", tmp_path / "all", keys=keys).samples == len(keys)


def test_samples_that_share_a_key_are_pointed_out(tmp_path, caplog):
    for shard in range(2):
        write_tar(tmp_path / f"data/{shard}.tar", [("0.txt", b"%d" % shard), ("1.txt", b"")])
    assert sf.select(tmp_path / "data", tmp_path / "view", keys=["0"]).samples == 2
    assert "do not tell its samples apart: 1" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keys": ["cat/1"]}, r"none of its keys.*'cat/1'.*'000000'"),
        ({"exclude": ["cat/1"]}, "none of its keys"),
        ({"where": "beauty > 1"}, r"where='beauty > 1' does not work.*beauty.*columns are 'key', 'score', 'group'"),
        ({"where": "score > 1) or (true"}, "does not work"),
        ({"where": "true; drop table x"}, "does not work"),
        ({"where": "score > 99"}, "no sample is chosen"),
        ({"weight": "score - 1"}, r"'0000\d0' has the weight -1"),
        ({"weight": "nullif(score, 3)"}, "has no weight"),
        ({"weight": "1e9"}, "scale the weights down"),
        ({"balance": "nullif(score, 3)"}, "no value for balance"),
        ({"keys": "absent.txt"}, "absent.txt"),
        ({"table": "absent.parquet"}, "absent.parquet"),
    ],
)
def test_refusals_leave_no_view(source, tmp_path, options, message):
    with pytest.raises(sf.ShardflowError, match=message):
        sf.select(source, tmp_path, **options)
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    "options",
    [{"fraction": 0}, {"fraction": 5}, {"seed": 1}, {"on": "id"}, {"digits": 3}, {"errors": "skip"}, {"header": False}],
)
def test_no_option_is_ignored(source, tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sf.select(source, tmp_path, **options)


def test_bad_metadata_is_an_error_or_left_out_on_request(tmp_path, caplog):
    folder = numbered(tmp_path / "data", 6, json=lambda i: b"{" if i == 4 else {"mark": f"mark {i}"})
    damage(folder, b"mark 2")
    with pytest.raises(sf.ShardflowError, match=r'sample "000002".*checksum.*errors="skip"'):
        sf.select(folder, tmp_path / "view", where="mark != ''")
    sf.select(folder, tmp_path / "view", where="mark != ''", errors="skip")
    assert numbers_in(folder, view=tmp_path / "view") == [0, 1, 3, 5]
    assert "because they are bad: 2" in caplog.text


def test_unindexed_shards_are_refused_with_the_command_that_helps(source, tmp_path):
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(tar_bytes([("a.txt", b"")])))
    sf.select(source, tmp_path / "view", fraction=1)
    for call in (
        lambda: sf.select(tmp_path / "a.tar.gz", tmp_path / "out", fraction=0.5),
        lambda: sf.attach(tmp_path / "a.tar.gz", tmp_path / "out", source),
        lambda: sf.annotate(sf.shards(source, index=False).batch(2), tmp_path / "out", dict),
        lambda: sf.shards(source, index=False, view=tmp_path / "view"),
        lambda: sf.shards(source, index=False, join=source),
        lambda: sf.shards(source, index=False, growing=True),
    ):
        with pytest.raises(sf.ShardflowError, match="shardflow index"):
            call()


def test_a_view_of_scanned_shards_holds_after_they_are_indexed(tmp_path):
    folder = numbered_tars(tmp_path / "data", [3, 0, 4])
    sf.select(folder, tmp_path / "view", where="cls % 2 = 0")
    cli("index", folder)
    assert numbers_in(folder, view=tmp_path / "view") == [0, 2, 4, 6]


def test_only_the_same_view_or_its_extension_is_written_over_another(tmp_path):
    folder = described(tmp_path / "data", 20)
    view = tmp_path / "view"
    sf.select(folder, view, exclude=["000001"], fraction=0.5)
    first = contents(view)
    before = numbers_in(folder, view=view)
    sf.select(folder, view, exclude=["000001"], fraction=0.5)
    for other in ({"fraction": 0.5, "exclude": [key(before[0])]}, {"fraction": 0.4}):
        with pytest.raises(sf.ShardflowError, match="overwrite"):
            sf.select(folder, view, **other)
    assert contents(view) == first
    grow(folder, 20, 10)
    sf.select(folder, view, exclude=["000001"], fraction=0.5)
    assert numbers_in(folder, view=view)[:-5] == before
    sf.select(folder, view, keys=["000002"], overwrite=True)
    assert numbers_in(folder, view=view) == [2]
    assert len(contents(view)) == 2


def test_everything_may_be_remote(source, minio, tmp_path):
    scores(tmp_path / "tables/0.parquet", range(30))
    scores(tmp_path / "tables/1.parquet", range(30, 60))
    (tmp_path / "tables/bad.txt").write_text("000058\n")
    url = minio.upload(source)
    tables = minio.upload(tmp_path / "tables")
    access = {"storage_options": minio.options}
    sf.select(
        url,
        f"{tables}/view",
        table=f"{tables}/*.parquet",
        where="aesthetic > 5.5",
        exclude=f"{tables}/bad.txt",
        **access,
    )
    assert numbers_in(url, view=f"{tables}/view", **access) == [56, 57, 59]
    assert numbers_in(source, view=f"{tables}/view", **access) == [56, 57, 59]


def rows_of(tmp_path, kind, **columns):
    rows = [{"key": key(i), **dict(zip(columns, cells))} for i, cells in enumerate(zip(*columns.values()))]
    return write_table(tmp_path / f"t.{kind}", rows)


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_text_tables_keep_their_values(chosen, tmp_path, kind):
    table = rows_of(
        tmp_path,
        kind,
        hash=[2**63 + 1, 2**63 + 2, -5, 2**70 + 1],
        day=["03-02-2024", "2024-01-02", "13-02-2024", "2024-01-02 10:00:00"],
        mixed=[5, "5", "x", 6],
        zip=["007", "010", "011", "100"],
        caption=["", "a stock photo", "a cat\n" * 500_000, 'say "hi", twice'],
        flag=[True, False, None, True],
        width=[0, 4, 2.5, 3],
    )
    expected = {
        "hash % 2 = 0": [1],
        f"hash = {2**70 + 1}": [3],
        "day like '%-2024'": [0, 2],
        "mixed = '5'": [0, 1],
        "zip like '01%'": [1, 2],
        "caption not like '%stock%'": [0, 2, 3],
        "flag": [0, 3],
        "width / width > 0.5": [1, 2, 3],
    }
    assert {where: chosen(table=table, where=where) for where in expected} == expected
    assert chosen(table=table, where="mixed != 'x'", weight="mixed::int - 4") == [0, 1, 3, 3]


def test_nested_metadata_and_its_nan(tmp_path):
    folder = numbered(tmp_path / "data", 4, json=lambda i: {"scores": {"a": [math.nan, 1, 7.5, None][i], "b": [i]}})
    sf.select(folder, tmp_path / "view", where="scores.a > 3 or scores.b[1] = 1")
    assert numbers_in(folder, view=tmp_path / "view") == [1, 2]


@pytest.mark.parametrize("kind", KINDS)
def test_columns_that_differ_only_in_case_are_refused(chosen, tmp_path, kind):
    with pytest.raises(sf.ShardflowError, match="cannot tell the columns 'sc' and 'Sc' apart"):
        chosen(table=rows_of(tmp_path, kind, sc=[1], Sc=[9]), where='"Sc" > 3')


def test_a_table_of_no_keys_excludes_nothing_but_one_key_is_no_header(chosen, tmp_path):
    (tmp_path / "none.csv").write_text("key\n")
    (tmp_path / "none.jsonl").write_text("")
    (tmp_path / "one.csv").write_text("000001\n")
    assert len(chosen(exclude=tmp_path / "none.csv")) == len(chosen(exclude=tmp_path / "none.jsonl")) == 60
    with pytest.raises(sf.ShardflowError, match="no rows"):
        chosen(exclude=tmp_path / "one.csv")


def test_whole_floats_are_integer_keys(chosen, tmp_path):
    table = write_table(tmp_path / "t.parquet", [{"key": 3.0}, {"key": None}])
    assert chosen(table=table, digits=6) == chosen(keys=table, digits=6) == [3]


@pytest.mark.parametrize("options", [{"balance": ["cls", "group"]}, {"keys": [True]}, {"keys": np.ones(2, bool)}])
def test_values_of_the_wrong_type_are_refused(chosen, options):
    with pytest.raises(TypeError):
        chosen(**options)


def test_shards_with_the_same_bytes_keep_their_own_samples(tmp_path):
    names = ["a.tar", "twin.tar", "b.tar"]
    paths = [write_tar(tmp_path / name, [(f"{name == 'b.tar'}{i}.txt", b"") for i in range(3)]) for name in names]
    assert sf.select(paths, tmp_path / "view", fraction=0.45).samples == 4
    assert len(sf.shards(paths[::-1], view=tmp_path / "view")) == 4


def test_text_among_numbers_is_an_empty_value_or_is_named(chosen, tmp_path, caplog):
    sides = {"width": [640, 1024, "NA"], "height": [1200, 768, " #N/A"]}
    assert chosen(table=rows_of(tmp_path, "csv", **sides), where="width > height") == [1]
    for kind in ("csv", "jsonl"):
        caplog.clear()
        with pytest.raises(sf.ShardflowError, match="does not work"):
            chosen(table=rows_of(tmp_path, kind, width=[640, 1024, "1,024"]), where="width > 700")
        assert "'width' is compared as text, since among its numbers it has '1,024'" in caplog.text
