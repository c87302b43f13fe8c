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

_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")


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
    if not frame:
        return Asked.OTHER
    asked = _classify(frame.f_code, frame.f_lasti)
    if asked.only_looks or not frame.f_code.co_flags & inspect.CO_GENERATOR:
        return asked
    outer = asked_by(frame.f_back)  # this is a wrapper, such as a progress bar
    # A look leaves an empty pass where it is, so a wrapper that goes round would be given that pass for ever.
    return Asked.OTHER if outer.only_looks and _goes_round(frame.f_code, frame.f_lasti) else outer


def _split(code: CodeType, offset: int) -> tuple[list[dis.Instruction], set[int]]:
    """The instructions from the running one backwards, and the offsets to which the later ones jump."""
    instructions = []
    start = None
    for each in dis.get_instructions(code):
        start = each.offset if start is None else start
        if each.opname != "EXTENDED_ARG":  # jumps lead to such a prefix, and Python 3.10 says that it is running
            instructions.append(each._replace(offset=start))
            start = None
    done = [each for each in reversed(instructions) if each.offset <= offset]
    return done, {each.argval for each in instructions[len(done) :] if "JUMP" in each.opname}


@functools.lru_cache(64)
def _goes_round(code: CodeType, offset: int) -> bool:
    """Whether the code before the running instruction may run again."""
    done, targets = _split(code, offset)
    return any(each.offset in targets for each in done[1:])


@functools.lru_cache(64)
def _classify(code: CodeType, offset: int) -> Asked:
    done, targets = _split(code, offset)
    if done and done[0].opname == "FOR_ITER":
        return Asked.LOOP if done[0].offset in targets else Asked.ONCE
    # Before the running call come other calls and any default value, and before those the names that were loaded.
    before_calls = itertools.dropwhile(lambda each: "CALL" in each.opname or each.opname in _CONSTANTS, done)
    loads = itertools.takewhile(_only_loads, before_calls)
    names = [each.argval for each in loads if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    return Asked.GLANCE if ("iter", "next") in itertools.pairwise(names) else Asked.OTHER


def _only_loads(instruction: dis.Instruction) -> bool:
    return instruction.opname.startswith(("LOAD_", "BINARY_", "PUSH_NULL"))
