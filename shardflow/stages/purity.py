"""Telling that a user's function cannot draw random numbers, so that the global generators need no seeding for it.

Seeding them takes several times as long as a function that only looks at a sample. Whatever is not recognized may draw.
"""

import builtins
import dis
from types import CodeType, FunctionType
from typing import Any

from shardflow.batches.nested import SCALARS

_COLLECTIONS = (list, tuple, set, frozenset, dict)
_METHODS = frozenset(name for kind in (*SCALARS, *_COLLECTIONS) for name in dir(kind) if not name.startswith("_"))
_ATTRIBUTES = _METHODS | {"shape", "ndim"}
_FUNCTIONS = (abs, all, any, enumerate, isinstance, len, max, min, range, reversed, round, sorted, sum, zip)
_CALLABLES = frozenset(map(id, (*_FUNCTIONS, *SCALARS, *_COLLECTIONS)))
_DEEPEST = 4


def _is_plain(value: Any, depth: int = 0) -> bool:
    if type(value) in SCALARS or id(value) in _CALLABLES:
        return True
    if type(value) not in _COLLECTIONS or depth == _DEEPEST:
        return False
    parts = [value, value.values()] if type(value) is dict else [value]
    return all(SCALARS.issuperset(map(type, part)) or all(_is_plain(v, depth + 1) for v in part) for part in parts)


def _uses_only_plain_names(code: CodeType, names: dict[str, Any]) -> bool:
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        if instruction.opname == "LOAD_GLOBAL":
            if not _is_plain(names[name] if name in names else getattr(builtins, name, object)):
                return False
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if name not in _ATTRIBUTES:
                return False
        elif instruction.opcode in dis.hasname:  # an import, say
            return False
    return all(_uses_only_plain_names(inner, names) for inner in code.co_consts if isinstance(inner, CodeType))


def cannot_draw(function: Any) -> bool:
    """Given only what built-in decoders make. It then also returns nothing else."""
    if type(function) is not FunctionType:
        return False
    try:
        held = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # a name that has no value yet
        return False
    held += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return all(map(_is_plain, held)) and _uses_only_plain_names(function.__code__, function.__globals__)
