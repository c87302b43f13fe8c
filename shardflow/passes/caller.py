"""Looking at the user's code, where the calls that it makes do not say enough.

A peek and the first step of training make the same calls, so only the calling code tells them apart. Code that is not
recognized counts as `OTHER`, for which the loader assumes nothing.
"""

import dis
import enum
import functools
import inspect
import itertools
import traceback
from types import CodeType, FrameType


class Asked(enum.Enum):
    """How the first batch of a pass was asked for."""

    GLANCE = "next(iter(loader))"
    ONCE = "a for loop that always leaves in its first turn"
    LOOP = "a for loop that can go on"
    OTHER = "anything else"

    @property
    def only_looks(self) -> bool:
        """Whether it is known beforehand that no second batch will be asked for."""
        return self in (Asked.GLANCE, Asked.ONCE)


def calling_lines() -> tuple[tuple[str, int], ...]:
    """The place in the program from which this is called. It is the same in each turn of a loop."""
    return tuple((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))


def asked_by(frame: FrameType | None) -> Asked:
    """`frame` is the one that resumed the loader's iterator."""
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:  # a wrapper, such as a progress bar
        frame = frame.f_back
    return _classify(frame.f_code, frame.f_lasti) if frame else Asked.OTHER


@functools.lru_cache(64)
def _classify(code: CodeType, offset: int) -> Asked:
    instructions = list(dis.get_instructions(code))
    done = [each for each in reversed(instructions) if each.offset <= offset]  # the running one first
    if done and done[0].opname == "FOR_ITER":
        prefixes = itertools.takewhile(lambda each: each.opname == "EXTENDED_ARG", done[1:])
        start = {each.offset for each in (done[0], *prefixes)}
        goes_back = any("JUMP" in each.opname and each.argval in start for each in instructions[len(done) :])
        return Asked.LOOP if goes_back else Asked.ONCE
    # Before the running call come other calls and any default value, and before those the names that were loaded.
    before_calls = itertools.dropwhile(lambda each: "CALL" in each.opname or each.opname == "LOAD_CONST", done)
    loads = itertools.takewhile(_only_loads, before_calls)
    names = [each.argval for each in loads if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    return Asked.GLANCE if ("iter", "next") in itertools.pairwise(names) else Asked.OTHER


def _only_loads(instruction: dis.Instruction) -> bool:
    name = instruction.opname
    return name.startswith(("LOAD_", "BINARY_")) or name in ("PUSH_NULL", "EXTENDED_ARG")
