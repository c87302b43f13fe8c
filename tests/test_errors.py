"""Text from the data cannot steer a terminal through a message."""

import pytest

import shardflow as sf
from tests.support.data import write_tar

KEY = "a\x1b[2J\x9b\u202e猫"
SHOWN = r"a\x1b[2J\x9b\u202e猫"


def test_errors_and_notes_escape_a_key(tmp_path):
    path = write_tar(tmp_path / "a.tar", [(f"{KEY}.json", b"{")])
    with pytest.raises(sf.ShardflowError) as bad_sample:
        list(sf.shards(path).decode())
    with pytest.raises(sf.ShardflowError) as bad_key, sf.ShardWriter(tmp_path / "out") as out:
        out.write({"__key__": KEY})
    with pytest.raises(ZeroDivisionError) as own_error:
        list(sf.shards(path).map(lambda sample: 1 / 0))
    for error in (bad_sample.value, bad_key.value, own_error.value):
        assert SHOWN in " ".join([*error.args, *getattr(error, "__notes__", ())])


def test_the_log_escapes_a_key_and_failures_keep_it(tmp_path, caplog):
    path = write_tar(tmp_path / "a.tar", [(f"{KEY}.json", b"{"), ("b.json", b"1")])
    loader = sf.Loader(sf.shards(path, errors="skip").decode(), workers=0)
    list(loader)
    sf.write([{"__key__": KEY}], tmp_path / "out", lambda sample: None, part=(0, 1))
    assert [SHOWN in message for message in caplog.messages[:2]] == [True, True]
    assert loader.failures[0].key == KEY
