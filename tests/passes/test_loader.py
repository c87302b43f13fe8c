"""Epochs, leaving early, errors, and what is left behind."""

import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
import tracemalloc
import weakref

import psutil
import pytest
import torch

import shardflow as sf
from tests.support.data import flat, ids, numbered, plain
from tests.support.ranks import python
from tests.support.resuming import advance


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("loader"), 40)


@pytest.fixture
def epochs(folder):
    loader = sf.Loader(ids(folder).batch(8), workers=0)
    return [flat(list(loader)) for _ in range(4)]


def leftovers():
    threads = [thread.name for thread in threading.enumerate() if thread.name.startswith("shardflow")]
    # Another test's child may be a zombie, which has no command line.
    commands = {child: child.as_dict(["cmdline"])["cmdline"] or [] for child in psutil.Process().children()}
    children = [child for child, command in commands.items() if "shardflow.pools.template" in " ".join(command)]
    return threads, children, psutil.Process().num_fds()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_break_moves_on_and_a_peek_does_not(folder, epochs, workers):
    loader = sf.Loader(ids(folder).batch(8), workers=workers)
    iter(loader), next(iter(loader))
    assert loader.epoch == 0 and flat(list(loader)) == epochs[0]
    for step, _ in enumerate(loader):
        if step == 1:
            break
    state = loader.state_dict()
    assert loader.epoch == 2 and flat(list(loader)) == epochs[2]
    loader.load_state_dict(state)
    next(iter(loader))
    loader.set_epoch(1)
    assert flat(list(loader)) == epochs[1][16:]


def test_a_peek_at_a_pass_of_one_batch(folder):
    loader = sf.Loader(ids(folder).batch(40))
    peeked = flat(next(iter(loader)))
    assert flat(list(loader)) == peeked != flat(list(loader))


def test_the_epoch_ends_on_its_last_batch(folder, epochs):
    loader = sf.Loader(ids(folder).batch(8))
    batches = iter(loader)
    for _ in range(len(loader)):
        next(batches)
    state = loader.state_dict()
    assert flat(list(loader)) == epochs[1]
    loader.load_state_dict(state)
    assert flat(list(loader)) == epochs[1]
    loader.load_state_dict(state)
    for epoch, expected in ((0, []), (1, epochs[1])):
        loader.set_epoch(epoch)
        assert flat(list(loader)) == expected


def test_steps_per_epoch_cuts_one_stream(folder, epochs):
    loader, stream = sf.Loader(ids(folder).batch(8), steps_per_epoch=3), flat(epochs)
    assert len(loader) == 3 and flat([list(loader) for _ in range(4)]) == stream[:96]
    assert flat([batch for _, batch in zip(range(2), loader)]) == stream[96:112]
    assert flat(list(loader)) == stream[112:136]
    loader.set_epoch(2)
    assert flat(list(loader)) == stream[48:72]


@pytest.mark.parametrize("steps_per_epoch", [None, 3])
@pytest.mark.parametrize("count", [0, 2, 5, 13])
def test_skip_reads_and_decodes_nothing(folder, epochs, count, steps_per_epoch):
    called = []
    pipe = ids(folder).map(lambda sample: called.append(sample) or sample).batch(8)
    loader, length = sf.Loader(pipe, workers=0, steps_per_epoch=steps_per_epoch), steps_per_epoch or 5
    loader.skip(count)
    assert loader.epoch == count // length and not called and not loader.stats()["bytes_read"]
    rest = flat(list(loader))
    assert rest == flat(epochs)[8 * count : 8 * length * (count // length + 1)] == flat(called)[: len(rest)]


def test_copies_go_on_alone_from_the_same_place(folder, epochs):
    pipe = ids(folder).map(lambda sample: sample).batch(8)
    for original in (pipe, sf.Loader(pipe, mode="thread")):
        list(original)
        copy = pickle.loads(pickle.dumps(original))
        assert flat(list(copy)) == flat(list(original)) == epochs[1]


def test_an_older_iterator_is_refused(folder):
    loader = sf.Loader(ids(folder).batch(8))
    old = iter(loader)
    next(old), next(iter(loader))
    with pytest.raises(RuntimeError, match="this pass is over"):
        next(old)


def test_the_layout_is_looked_up_at_iter_and_may_not_change(folder, monkeypatch):
    loader = sf.Loader(ids(folder).batch(4))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert flat(list(loader)) == flat(list(ids(folder, rank=1, world_size=2)))
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(sf.ShardflowError, match=r"rank 1 of 2.*rank 1 of 4"):
        iter(loader)


@pytest.mark.parametrize("options", [{"workers": 0}, {"mode": "thread"}, {"mode": "process", "workers": 1}])
def test_a_users_exception_has_its_traceback_and_key(folder, options):
    def inner_function(sample):
        return 1 / (sample[0] - 17)

    with pytest.raises(ZeroDivisionError) as caught:
        list(sf.Loader(ids(folder, errors="skip").map(inner_function).batch(4), **options))
    text = "".join(traceback.format_exception(caught.value))
    assert "000017" in text and "return 1 / (sample[0] - 17)" in text


def test_stop_iteration_in_user_code_is_not_the_end_of_the_data(folder):
    with pytest.raises(sf.ShardflowError, match="StopIteration"):
        list(ids(folder).map(lambda sample: next(iter([]))))


def test_an_exception_that_cannot_be_pickled(folder):
    class Odd(Exception):
        def __init__(self, a, b):
            super().__init__(f"odd {a}")

    def fail(sample):
        raise Odd(1, 2)

    with pytest.raises(sf.ShardflowError, match="odd 1"):
        list(sf.Loader(ids(folder).map(fail), workers=1))


def test_after_an_error_the_pass_goes_on_where_it_was(folder, epochs):
    faults, seen = [epochs[0][20]], []

    def flaky(sample):
        if sample[0] in faults:
            raise OSError(faults.pop())
        return sample

    loader = sf.Loader(ids(folder).map(flaky).batch(8), mode="thread")
    with pytest.raises(OSError):
        seen.extend(loader)
    assert flat([*seen, *loader]) == epochs[0]


def test_a_killed_worker_is_an_error(folder):
    with pytest.raises(sf.ShardflowError, match="killed by SIGKILL"):
        list(sf.Loader(ids(folder).map(lambda s: os.kill(os.getpid(), signal.SIGKILL) if s[0] == 5 else s), workers=2))


@pytest.mark.parametrize(("mode", "timeout"), [("thread", 1), ("process", 12)])
def test_a_timeout_names_the_stuck_stage(folder, tmp_path, mode, timeout):
    def stuck(sample):
        while not (tmp_path / "go").exists():
            time.sleep(0.05)
        return sample

    with pytest.raises(sf.ShardflowError, match=r"stuck in map\(stuck\)"):
        list(sf.Loader(ids(folder).map(stuck).map(list), mode=mode, workers=1, timeout=timeout))
    (tmp_path / "go").touch()


def test_a_callable_reaches_each_worker_once(folder, tmp_path):
    class Tokenizer:
        def __init__(self, log):
            self.log = log

        def __setstate__(self, state):
            with open(state["log"], "a") as file:
                file.write("loaded\n")

        def __call__(self, sample):
            return os.getpid()

    with sf.Loader(ids(folder).map(Tokenizer(tmp_path / "log")), workers=2) as loader:
        processes = {pid for _ in range(3) for pid in loader}
    assert (tmp_path / "log").read_text().count("loaded") == len(processes) == 2


@pytest.mark.parametrize("how", ["break", "close", "del", "error"])
def test_nothing_is_left_behind(folder, how):
    gc.collect()
    before = leftovers()
    pipe = ids(folder, index=how != "close").map(lambda s: s if how != "error" else 1 / 0).batch(4)
    loader = sf.Loader(pipe, workers=1)
    if how == "error":
        with pytest.raises(ZeroDivisionError):
            list(loader)
    for step, _ in enumerate(loader if how != "error" else ()):
        assert leftovers()[1]
        if how == "break" and step == 2:
            break
    if how == "break":  # the processes stay for the next pass
        assert all("channel" in name for name in set(map(str, leftovers()[0])) - set(map(str, before[0])))
    if how == "close":
        loader.close()
    elif how in ("break", "del"):
        del loader
    after = leftovers()
    assert set(after[0]) <= set(before[0]) and after[1] == before[1] and after[2] <= before[2]


SCRIPT = """
import sys, time, psutil, shardflow as sf
loader = sf.Loader(sf.shards(sys.argv[1]).repeat().map(lambda s: bytes(1 << 20)).batch(4), workers=1)
batches = iter(loader)
next(batches)
print(psutil.Process().children()[0].pid, flush=True)
while sys.argv[2] != "exit":
    next(batches)
"""


@pytest.mark.parametrize("ending", ["exit", "SIGINT", "SIGKILL"])
def test_a_script_without_a_main_guard_leaves_no_child(folder, tmp_path, ending):
    (tmp_path / "train.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, tmp_path / "train.py", folder, ending], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as script:
        worker = int(script.stdout.readline())
        if ending != "exit":
            script.send_signal(getattr(signal, ending))
        errors = script.communicate(timeout=60)[1].decode()  # the worker holds these pipes too, so it has ended
    assert errors.strip().endswith("KeyboardInterrupt") if ending == "SIGINT" else not errors
    assert script.returncode == (-getattr(signal, ending) if ending != "exit" else 0)
    assert ending == "SIGKILL" or not psutil.pid_exists(worker)  # an orphan is reaped in its own time


@pytest.mark.parametrize("index", [True, False])
def test_an_item_larger_than_the_budget_is_admitted(tmp_path, index):
    pipe = ids(numbered(tmp_path, 9, 4, bin=lambda i: bytes(1_500_000)), index=index).batch(4)
    assert flat(list(sf.Loader(pipe, memory=1000))) == flat(list(sf.Loader(pipe)))


@pytest.mark.parametrize("size", [5000, 100_000])
def test_a_window_makes_room_for_the_next_as_it_drains(tmp_path, size):
    folder = numbered(tmp_path, 40_000_000 // size, 500, bin=lambda i: bytes(size))
    pipe = sf.shards(folder, block_size="256KiB", window_size="8MiB").shuffle().batch(4)
    loader = sf.Loader(pipe, workers=0, memory="16MiB")
    tracemalloc.start()
    try:
        assert sum(1 for _ in loader) == len(loader)
        assert tracemalloc.get_traced_memory()[1] < 13 << 20  # two windows would be 16 MiB
    finally:
        tracemalloc.stop()
    assert loader.stats()["bytes_read"] <= sum(path.stat().st_size for path in folder.iterdir())


def test_fields_that_are_left_out_are_not_held(tmp_path):
    loader = sf.Loader(
        sf.shards(numbered(tmp_path, 100, bin=lambda i: bytes(100_000)), fields="cls").shuffle(), workers=0
    )
    list(loader)  # what the first pass imports is not to be counted
    tracemalloc.start()
    try:
        samples = iter(loader)
        next(samples)
        assert tracemalloc.get_traced_memory()[0] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("workers", [0, 2])
def test_the_loop_holds_the_only_reference_to_its_batch(folder, workers):
    with sf.Loader(ids(folder).batch(8), workers=workers) as loader:
        batches = iter(loader)
        tensor = weakref.ref(next(batches)[0])
        deadline = time.monotonic() + 30
        while workers and tensor() and time.monotonic() < deadline:  # the thread may not yet have moved on
            time.sleep(0.01)
        assert tensor() is None


def test_light_batches_do_not_depend_on_how_fast_the_loop_is(tmp_path):
    pipe = sf.shards(numbered(tmp_path, 6000, 2000)).shuffle().decode().to_tuple("__key__", "cls")
    for size in (1, 100):
        with sf.Loader(pipe.batch(size)) as loader:
            assert plain(list(loader)) == plain(list(sf.Loader(pipe.batch(size), workers=0)))


def test_stats_are_flat_and_print_as_a_table(folder):
    loader = sf.Loader(ids(folder).batch(8), workers=0)
    list(loader)
    stats = dict(loader.stats())
    assert (stats["batches"], stats["samples_read"], stats["stage/decode()/items"]) == (5, 40, 40)
    assert stats["bytes_read"] > 40 * 512 and 0 < stats["wait_share"] <= 1
    assert all(type(value) in (int, float) for value in stats.values())
    assert "decode()" in str(loader.stats()).splitlines()[1]


def test_the_cli_and_the_writer_do_not_import_torch():
    code = (
        "import sys, shardflow.cli, shardflow as sf; sf.write, sf.ShardWriter, sf.compat; print('torch' in sys.modules)"
    )
    assert python("-c", code).stdout.strip() == "False"


@pytest.mark.parametrize("iterate", ["pipe", "sf.Loader(pipe, workers=0)", "sf.Loader(pipe, mode='thread')"])
def test_exit_with_live_iterators_is_quiet(folder, iterate):
    code = f"""
import shardflow as sf
live = []
for index in (True, False):
    pipe = sf.shards({str(folder)!r}, index=index).shuffle().filter(bool).batch(2)
    live.append(iter({iterate}))
    next(live[-1]), next(live[-1])
"""
    assert python("-c", code).stderr == ""


@pytest.mark.parametrize("steps_per_epoch", [None, 4])
def test_one_turn_of_a_loop_after_a_resume_is_a_break(folder, steps_per_epoch, caplog):
    def make():
        return sf.Loader(ids(folder).batch(4), workers=0, steps_per_epoch=steps_per_epoch)

    unbroken = make()
    for step, _ in enumerate(unbroken):
        if step == 1:
            state = unbroken.state_dict()
        if step == 2:
            break
    resumed = make()
    resumed.load_state_dict(state)
    for _ in resumed:  # this one could never have gone on, so it is a peek
        break
    assert resumed.epoch == 0 and not caplog.records
    for step, _ in enumerate(resumed, 2):
        if step == 2:
            break
    assert "That is a break" in caplog.text
    assert resumed.epoch == unbroken.epoch == 1 and flat(list(resumed)) == flat(list(unbroken))


def test_a_peek_at_the_last_batch_of_a_resumed_epoch_does_not_use_it_up(folder, epochs):
    loader = sf.Loader(ids(folder).batch(8), workers=0)
    loader.skip(4)
    state = loader.state_dict()
    next(iter(loader))
    assert loader.state_dict() == state
    assert loader.epoch == 0 and flat(list(loader)) == epochs[0][32:]


def test_set_epoch_says_when_it_gives_up_a_loaded_state(folder, epochs, caplog):
    loader = sf.Loader(ids(folder).batch(8), workers=0)
    loader.skip(12)
    state = loader.state_dict()
    loader.load_state_dict(state)
    loader.set_epoch(2)
    assert not caplog.records
    loader.set_epoch(0)
    assert "gives up the loaded state at step 2 of epoch 2" in caplog.text and flat(list(loader)) == epochs[0]


def test_a_glance_in_a_generator_keeps_the_loaded_state(folder, epochs):
    def train(loader):
        next(iter(loader))
        yield from loader

    loader = sf.Loader(ids(folder).batch(8), workers=0)
    loader.load_state_dict(advance(loader, 2)[1])
    assert flat([batch for batch in train(loader)]) == epochs[0][16:]  # noqa: C416


def test_a_glance_at_a_cycle_gets_past_an_epoch_with_nothing_left(folder):
    def cycle(loader):
        for _ in range(3):
            yield from loader

    loader = sf.Loader(ids(folder).filter(bool).batch(8), workers=0)
    loader.load_state_dict(advance(loader, 5)[1])
    batch = next(iter(cycle(loader)), None)  # pytest would rewrite this in an assert
    assert batch is not None


def test_a_pipeline_that_is_built_anew_for_each_epoch_moves_on(folder, epochs, caplog):
    base = sf.shards(folder).shuffle()

    def one_pass():
        return flat(list(base.decode().to_tuple("cls").batch(8)))

    assert [one_pass() for _ in range(3)] == epochs[:3]
    assert one_pass() == epochs[0]  # from another line, as a preview on one rank would be
    firsts, seconds = (list(base.map(function)) for function in (lambda s: s["cls"], lambda s: s["cls"] + b""))
    assert firsts == seconds
    base.set_epoch(2)
    assert [one_pass() for _ in range(2)] == epochs[2:]
    sf.Loader(base.batch(8))
    assert "does not reach a Loader" in caplog.text


def test_normalize_leaves_a_batch_of_three_masks_alone():
    items = [(torch.ones(3, 4, 4, dtype=torch.uint8), torch.ones(4, 4, dtype=torch.uint8))] * 3
    pipe = sf.from_dataset(items, uneven="mask").batch(3)
    (((images, masks), _),) = sf.Loader(pipe, workers=0, normalize=sf.image.Normalize())
    assert (images.dtype, masks.dtype) == (torch.float32, torch.uint8)


def test_deep_json_passes_the_device_copy(tmp_path):
    pipe = sf.shards(numbered(tmp_path, 2, json=lambda i: b"[" * 900 + b"]" * 900)).decode().batch(2)
    (batch,) = sf.Loader(pipe, device="meta", normalize=sf.image.Normalize())
    assert batch["cls"].is_meta and len(batch["json"]) == 2
