"""Small samples that the C extension takes many at a time are those that Python takes one by one."""

import contextlib
import io
import json
import random
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardflow as sf
from shardflow.archive import tar
from shardflow.archive.runs import Run
from shardflow.catalog.reader import Reader
from shardflow.sources.stream_readers import read_blocks
from tests.support.data import numbered, tar_bytes

ODD_NAMES = ["README", "__meta__/a.json", "a__b.txt", "é.txt", "x/.hidden", "x.TXT", "d" * 120 + ".txt", "k."]


def members(rng):
    """Mostly alike, with every kind of exception now and then."""
    fields = rng.sample(["txt", "json", "a.b", "cls"], rng.randint(1, 3))
    prefix = rng.choice(["", "./", "v1.0/"])
    for number in range(rng.choice([5, 60, 400])):
        own = list(fields)
        key = f"{prefix}{number}"
        odd = rng.randrange(500)
        if odd < 3:
            yield rng.choice(ODD_NAMES), b"odd"
        elif odd == 3:
            own = rng.choice([own[::-1], own[1:], [*own, own[0]], [*own, "more"]])
        elif odd == 4:
            fields = own = rng.sample(["txt", "other"], 1)
        elif odd == 5:
            key = f"{prefix}{rng.randrange(number + 1)}"
        for field in own:
            yield f"{key}.{field}", rng.randbytes(rng.choice([0, 512, 50_000]) if odd == 6 else rng.randrange(700))


def blocks(path, block_bytes, fields):
    shards = sf.shards(path, index=False, fields=fields)._recipe.source.shards
    found = []
    try:
        for block, _, start, stop in read_blocks(Reader(shards), shards, 0, 0, block_bytes):
            rows = [list(block.row(i).items()) for i in range(len(block))]
            found.append((start, stop, block.starts.tolist(), rows, block.failures, block.gaps))
    except sf.ShardflowError as error:
        found.append(str(error))
    return found


@settings(max_examples=150)
@given(st.integers(0, 10**6).map(random.Random))
def test_the_blocks_and_errors_are_the_same(scratch, extension, rng):
    data = bytearray(tar_bytes(members(rng), rng.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])))
    if rng.random() < 0.2:
        data[rng.randrange(len(data))] ^= 1
    path = scratch() / "a.tar"
    path.write_bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)
    settings = rng.choice([1, 20_000, 1 << 20]), rng.choice([None, None, ["txt"]])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tar, "_READ", rng.choice([70_001, 1 << 20]))
        fast = blocks(path, *settings)
        patch.setattr("shardflow.native.extension", None)
        patch.setattr(tar, "_BRIDGE", 0)
        assert fast == blocks(path, *settings)


def test_alike_samples_do_come_as_runs(extension):
    data = tar_bytes((f"{i}.{field}", b"x") for i in range(50) for field in ("txt", "cls"))
    runs = [
        member[3] for member in tar.walk(io.BytesIO(data), "a", sf.Limits(), runs=True) if isinstance(member[3], Run)
    ]
    assert sum(len(run.keys) for run in runs) >= 47


@pytest.mark.parametrize(
    "texts",
    [
        ['{"a": 1},{"b": 2}', '{"c": [', "]}"],
        ['{"a": "}', '{"}'],
        ['{"a": "\\\\"}', '{"a": "\\"}"}', '{"b": {"c": "{"}}'],
        ['{"a": 123456789012345678901}', '{"a": NaN}', ' {"a": 1}\n', "[1]", "", "{}"],
        ['{"a": [1}', '{"b": 2]}'],
    ],
)
def test_json_that_is_parsed_in_one_call_is_what_each_value_is_alone(tmp_path, texts):
    numbered(tmp_path, 40, 40, json=lambda i: (texts[i - 30] if 0 <= i - 30 < len(texts) else "{}").encode())
    expected = ["{}"] * 30
    for text in texts:
        with contextlib.suppress(ValueError):
            expected.append(json.dumps(json.loads(text)))
    found = [json.dumps(sample["json"]) for sample in sf.shards(tmp_path, errors="skip", max_errors=10).decode()]
    assert sorted(found) == sorted(expected + ["{}"] * (10 - len(texts)))
