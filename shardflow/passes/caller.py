"""How the user's code asked for the first batch of a pass.

A peek and the first step of training make the same calls, so only the calling code tells them apart. Code that is not
recognized counts as `OTHER`, for which the loader assumes nothing.
"""

import dis
import enum
import functools
import itertools
from types import CodeType, FrameType


class Asked(enum.Enum):
    """The kinds of calling code that the peek rule tells apart."""

    LOOP = "for batch in loader"
    GLANCE = "next(iter(loader))"
    OTHER = "anything else"


def asked_by(frame: FrameType | None) -> Asked:
    return _classify(frame.f_code, frame.f_lasti) if frame else Asked.OTHER


@functools.lru_cache(64)
def _classify(code: CodeType, offset: int) -> Asked:
    done = [each for each in dis.get_instructions(code) if each.offset <= offset]
    if done and done[-1].opname == "FOR_ITER":
        return Asked.LOOP
    # Backwards from the running call: calls and any default value, and then the names that the expression loaded.
    before_calls = itertools.dropwhile(
        lambda each: "CALL" in each.opname or each.opname == "LOAD_CONST", reversed(done)
    )
    loads = itertools.takewhile(_only_loads, before_calls)
    names = [each.argval for each in loads if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    return Asked.GLANCE if ("iter", "next") in itertools.pairwise(names) else Asked.OTHER


def _only_loads(instruction: dis.Instruction) -> bool:
    name = instruction.opname
    return name.startswith(("LOAD_", "BINARY_")) or name in ("PUSH_NULL", "EXTENDED_ARG")
