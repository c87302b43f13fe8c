"""The check that every stage goes through: restored at any step, a pipeline goes on as an unbroken one does."""

import json

import shardflow as sf
from tests.support.data import plain


def through_json(state):
    return json.loads(json.dumps(state))


def run_until(loader, epoch):
    """(epoch, batch, state after it) for each batch, and then the state after the last loop."""
    steps = []
    while loader.epoch < epoch:
        current = loader.epoch
        steps += [(current, plain(batch), through_json(loader.state_dict())) for batch in loader]
    return steps


def check_every_step(pipe, epochs=2, **options):
    """Returns the unbroken run's batches."""
    with sf.Loader(pipe, workers=2, mode="thread", **options) as loader:
        states = [through_json(loader.state_dict())]
        unbroken = run_until(loader, epochs)
        states += [state for _, _, state in unbroken]
        after = through_json(loader.state_dict())
    expected = [step[:2] for step in unbroken]
    assert expected
    for done, state in [*enumerate(states), (len(expected), after)]:
        with sf.Loader(pipe, workers=done % 2, mode="thread", **options) as loader:
            loader.load_state_dict(state)
            rest = run_until(loader, epochs)
            assert [step[:2] for step in rest] == expected[done:], f"restored after {done} batches"
            if len(rest) > 2 and done % 3 == 0:  # and from a state that a restored loader saved
                loader.load_state_dict(rest[1][2])
                assert [step[:2] for step in run_until(loader, epochs)] == expected[done + 2 :], f"twice, after {done}"
    return [batch for _, batch in expected]


def advance(loader, steps):
    """Up to `steps` batches, and the state after them."""
    batches = iter(loader)
    taken = [plain(batch) for _, batch in zip(range(steps), batches)]
    return taken, through_json(loader.state_dict())


def run_elastic(make, schedule, last_world_size, **options):
    """All batches of one epoch. `make(rank, world_size)` builds the pipeline; `schedule` has (world size, steps)."""
    batches, states = [], None
    for world_size, steps in [*schedule, (last_world_size, 10**9)]:
        saved = []
        for rank in range(world_size):
            with sf.Loader(make(rank, world_size), workers=0, **options) as loader:
                if states:
                    loader.load_state_dict(states)
                taken, state = advance(loader, steps if loader.epoch == 0 else 0)
            batches += taken
            saved.append(state)
        states = saved
    return batches
