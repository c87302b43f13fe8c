import gzip
import io
import json
import pickle

import numpy as np
import pytest
import torch
import webdataset as wds
from hypothesis import given
from hypothesis import strategies as st

import shardflow as sf
from shardflow.fields.decode import decoder_for
from shardflow.fields.encode import encode
from shardflow.limits import DEFAULT_LIMITS
from tests.support.data import numbered, picture, plain
from tests.support.ranks import python

VALUES = {
    "txt": "grüße",
    "cls": np.int64(7),
    "id": torch.tensor(8),
    "json": {"a": [1, None, 2.5]},
    "mp": {"k": b"raw"},
    "npy": np.arange(6, dtype=np.float16).reshape(2, 3).T,
    "npz": {"a": np.ones(2), "b": torch.zeros(1)},
    "pth": {"w": torch.arange(3)},
    "ten": [np.ones(3, np.float32)],
    "notes.txt.gz": "packed",
    "json.gz": [1, 2],
    "png": torch.arange(48, dtype=torch.uint8).view(3, 4, 4),
    "unknown": b"\x00\xff",
}


def one(folder, **options):
    return next(iter(sf.shards(folder).decode(**options)))


def with_field(folder, field, value):
    return numbered(folder, 1, **{field: lambda i: value})


def test_values_read_back_here_and_in_webdataset(tmp_path):
    with sf.ShardWriter(tmp_path) as out:
        out.write({"__key__": "a", **VALUES})
    (theirs,) = wds.DataPipeline(
        wds.SimpleShardList(str(tmp_path / "shard-000000.tar")), wds.tarfile_to_samples(), wds.decode("torchrgb8")
    )
    expected = plain({"__key__": "a", **VALUES, "cls": 7})
    assert plain(one(tmp_path)) == expected == {name: plain(theirs[name]) for name in expected}


def test_reads_what_webdataset_writes(tmp_path):
    values = {name: value for name, value in VALUES.items() if name not in ("id", "npz", "png")} | {"jpg": picture()}
    with wds.TarWriter(str(tmp_path / "a.tar")) as out:
        out.write({"__key__": "a", **values})
    (theirs,) = wds.DataPipeline(
        wds.SimpleShardList(str(tmp_path / "a.tar")), wds.tarfile_to_samples(), wds.decode("torchrgb8")
    )
    ours = one(tmp_path)
    assert all(plain(ours[name]) == plain(theirs[name]) for name in values)


@pytest.mark.parametrize("field", ["wav", "flac", "ogg", "mp3"])
def test_audio(tmp_path, field):
    tone = torch.sin(torch.arange(16000) / 10).repeat(2, 1) / 2
    waveform, rate = one(with_field(tmp_path, field, (tone, 16000)))[field]
    assert (rate, waveform.dtype, waveform.shape) == (16000, torch.float32, (2, 16000))
    assert (waveform - tone).abs().mean() < 0.02


def test_cbor(tmp_path):
    assert one(with_field(tmp_path, "cbor", {"a": 1}))["cbor"] == {"a": 1}


objects = st.recursive(
    st.none() | st.integers() | st.integers(2**63, 2**80) | st.floats() | st.text(), st.lists, max_leaves=4
)


@given(st.lists(objects, min_size=1, max_size=4), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_json_gives_what_pythons_json_gives(values, encoding):
    decoded, failed = decoder_for("json").column(
        [json.dumps(v).encode(encoding) for v in values], range(4), DEFAULT_LIMITS
    )
    assert not failed and repr(decoded) == repr(values) == repr(json.loads(encode("json", values)))


arrays = st.builds(
    lambda shape, dtype, order: np.arange(np.prod(shape)).reshape(shape).astype(dtype, order=order),
    st.sampled_from([(), (0,), (3,), (2, 3)]),
    st.sampled_from(["u2", ">i4", "f8", "?", "U2"]),
    st.sampled_from("CF"),
)


@given(st.lists(arrays, min_size=1, max_size=2), st.booleans())
def test_a_column_of_arrays_equals_np_load(values, cut):
    datas = [encode("npy", value) for value in values * 2]
    decoded, failed = decoder_for("npy").column(datas + [datas[0][:-1]] * cut, range(5), DEFAULT_LIMITS)
    assert list(failed) == [len(datas)] * cut or not values[0].size
    for ours, data in zip(decoded, datas):
        theirs = np.load(io.BytesIO(data))
        assert (ours.dtype, ours.shape, ours.tolist(), ours.flags.writeable) == (
            theirs.dtype,
            theirs.shape,
            theirs.tolist(),
            True,
        )


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("field", ["pkl", "pyd.gz", "npy", "npz", "pth"])
def test_nothing_is_unpickled_without_consent(tmp_path, field):
    trap, buffer = Trap(tmp_path / "sprung"), io.BytesIO()
    save = {"npy": np.save, "npz": np.savez, "pth": lambda file, value: torch.save(value, file)}
    save.get(field, lambda file, value: pickle.dump(value, file))(buffer, trap)
    folder = with_field(tmp_path / "data", field, (gzip.compress if field.endswith("gz") else bytes)(buffer.getvalue()))
    with pytest.raises(sf.ShardflowError, match=f'field "{field}"'):
        one(folder)
    assert not trap.path.exists()
    one(folder, allow_pickle=True)
    assert trap.path.exists()


@pytest.mark.parametrize("field", ["pth", "npy", "pkl"])
def test_only_a_views_bytes_are_written(field):
    assert len(encode(field, torch.zeros(1000, 1000)[3])) < 6000


@pytest.mark.parametrize(
    ("field", "value"),
    [("bin.gz", gzip.compress(bytes(5 << 20))), ("npz", {"a": np.zeros(1 << 20)})],
    ids=["gz", "npz"],
)
def test_unpacking_is_limited(tmp_path, field, value):
    with pytest.raises(sf.ShardflowError, match=r"Limits\(unpacked"):
        list(sf.shards(with_field(tmp_path, field, value), limits=sf.Limits(unpacked="1MiB")).decode())


def test_a_long_clip_is_written_as_ogg():
    program = (
        "import io, numpy, soundfile; from shardflow.fields.encode import encode; "
        "print(soundfile.info(io.BytesIO(encode('ogg', (numpy.zeros((1, 60 * 48000)), 48000)))).frames)"
    )
    assert int(python("-c", program).stdout) == 60 * 48000  # in a process of its own, since the failure is a crash
