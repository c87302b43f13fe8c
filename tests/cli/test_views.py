"""select and attach, and every other command through a view and a join."""

import json
import shutil

import pytest

from tests.support.data import damage, jpeg, numbered
from tests.support.ranks import cli
from tests.support.views import key, write_table


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("cli")
    numbered(root / "data", 30, jpg=jpeg, txt=lambda i: f"old {i}.")
    write_table(root / "t.csv", ({"id": i, "score": i % 3, "caption": f"new {i}."} for i in [*range(2, 32), 5]))
    (root / "bad.txt").write_text("8\n")
    keys = ["--on", "id", "--digits", 6]
    selected = cli(
        "select", "data", "view", "--table", "t.csv", *keys, "--where", "score = 2", "--exclude", "bad.txt", cwd=root
    )
    attached = cli("attach", "data", "side", "t.csv", *keys, "--field", "txt=caption", "--missing", "keep", cwd=root)
    return root, selected.stdout, attached.stdout


def through(root, command, *arguments, **options):
    return cli(command, "data", *arguments, "--view", "view", "--join", "side", cwd=root, **options).stdout


def test_select_and_attach_report_their_keys(made):
    _, selected, attached = made
    counts = "samples matched: 28; missing from it: 2; keys that match no sample: 2; keys that came twice: 1"
    assert f"--table: {counts}" in selected and "--exclude: samples matched: 1;" in selected
    assert selected.endswith("chose 9 of 30 samples\n")
    assert counts in attached and "values for 28 samples in 3 shards" in attached and "none for 2" in attached


def test_a_mistake_is_one_line(made):
    result = cli("select", "data", "other", "--table", "t.csv", "--on", "id", cwd=made[0], ok=False)
    assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1 and "--digits" in result.stderr


def test_info_show_write_and_bench(made):
    root = made[0]
    found = json.loads(through(root, "info", "--json"))
    assert (found["samples"], found["view"]["of"], found["joined"][0]["missing"]) == (9, 30, 2)
    assert found["fields"]["txt"] == {"samples": 9, "bytes": 2 * 6 + 7 * 7}
    assert "9 of 30 samples" in through(root, "info")
    shown = through(root, "show", key(11), "-p", 0)
    assert "new 11." in shown and "position 2" in shown and "new 2." in shown
    assert "wrote 9 samples" in through(root, "write", "copy")
    assert cli("show", "copy", key(29), "--field", "txt", cwd=root).stdout == "new 29."
    assert json.loads(through(root, "bench", "--seconds", 0.1, "--json"))["samples_per_s"] > 0


def test_verify_checks_what_a_loader_would_read(made, tmp_path):
    root = shutil.copytree(made[0], tmp_path / "root")
    damage(root / "side", b"new 12.")
    assert "9 samples in 3 shards: all sound" in through(root, "verify", "--decode")
    damage(root / "side", b"new 14.")
    assert 'side/shard-000001.tar: sample "000014", field "txt"' in through(root, "verify", ok=False)


def test_an_option_that_is_given_twice_is_not_silently_dropped(made, tmp_path):
    conditions = ["--where", "cls > 3", "--where=cls < 9"]
    result = cli("select", "data", tmp_path / "view", *conditions, cwd=made[0], ok=False)
    assert "--where takes one value" in result.stderr and not (tmp_path / "view").exists()
    assert "Usage" in cli("select", *conditions, "--help").stdout
    result = cli("select", "data", tmp_path / "view", "--fraction", 0.5, "--seed", 1, "--seed", 2, cwd=made[0])
    assert "the last counts" in result.stderr
    result = cli("verify", "data", "--workers", 2, "--workers", 0, "--json", "--json", cwd=made[0])
    assert result.stderr == "note: --workers takes one value, and was given 2; the last counts\n"
