"""A window that does not fit is cut, or written out, and the order stays the same."""

import pytest

import shardflow as sf
from tests.support.data import numbered, plain, write_tar
from tests.support.resuming import advance


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Mostly tiny samples, so that the shards' means say little, with a few large ones side by side."""

    def payload(i):
        return bytes([i % 256]) * (1_200_000 if i % 200 > 193 else i % 50)

    return numbered(tmp_path_factory.mktemp("uneven"), 600, 200, bin=payload)


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("cached", [True, False])
def test_samples_and_resume_do_not_depend_on_memory(folder, tmp_path, index, shuffle, cached):
    pipe = sf.shards(folder, index=index, block_size="1MiB", cache_dir=tmp_path if cached else None)
    pipe = (pipe.shuffle() if shuffle else pipe).map(lambda s: (int(s["cls"]), len(s["bin"]), s["bin"][-1:])).batch(7)
    expected = plain(list(sf.Loader(pipe, workers=0)))
    with sf.Loader(pipe, mode="thread", memory="4MiB") as loader:
        steps = [(plain(batch), loader.state_dict()) for batch in loader]
        assert [batch for batch, _ in steps] == expected
        loader.load_state_dict(steps[30][1])
        assert plain(list(loader)) == expected[31:]


def test_a_stream_says_that_its_window_is_written_out(folder, caplog):
    assert len(list(sf.Loader(sf.shards(folder, index=False).shuffle(), memory="4MiB"))) == 600
    assert caplog.text.count("temporary file; raise memory=") == 1


@pytest.mark.parametrize("index", [True, False])
def test_each_sample_has_its_fields_in_its_own_shards_order(tmp_path, index):
    for order in ("ab", "ba"):
        write_tar(tmp_path / f"{order}.tar", [(f"{order}{i}.{f}", bytes(99_000)) for i in range(30) for f in order])
    pipe = sf.shards(tmp_path, index=index, block_size="256KiB").shuffle()
    for memory in ("1GiB", "1MiB"):
        assert all("".join(list(sample)[2:]) == sample["__key__"][:2] for sample in sf.Loader(pipe, memory=memory))


def test_a_resume_reads_a_pipe_again_once_and_not_for_each_held_item(tmp_path):
    numbered(tmp_path, 40, 40, bin=lambda i: bytes(1_100_000))
    pipe = sf.shards(f"pipe:echo >> {tmp_path}/runs; cat {tmp_path}/shard-000000.tar", index=False)
    loader = sf.Loader(pipe.flat_map(lambda s: [int(s["cls"])] * 2).shuffle(40).batch(2), workers=0, memory="16MiB")
    _, state = advance(loader, 5)
    (tmp_path / "runs").write_text("")
    loader.load_state_dict(state)
    assert len(list(loader)) == 35 and len((tmp_path / "runs").read_text()) <= 3
