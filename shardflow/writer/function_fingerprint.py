"""Recognizing the `fn` of a write: its code, that of the functions bound to it, and their fixed values.

Globals and mutable state go unseen on purpose. They often differ between two runs of one job, which would then be
refused after a kill, or appended twice.
"""

import datetime
import dis
import enum
import functools
import numbers
import operator
import os
import re
import types
import uuid
from collections.abc import Iterable
from typing import Any

import numpy as np

from shardflow.writer.fingerprint import CONSTANTS, Fingerprint, closure

_IMMUTABLE = (
    *CONSTANTS,
    os.PathLike,
    range,
    slice,
    enum.Enum,
    numbers.Number,
    np.generic,
    re.Pattern,
    uuid.UUID,
    type,
    datetime.date,
    datetime.time,
    datetime.timedelta,
)
_GETTERS = (operator.itemgetter, operator.attrgetter, operator.methodcaller)
FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)


def add_function(fingerprint: Fingerprint, function: Any, with_values: bool) -> None:
    """Without `with_values`, the only values that count are the constants in the outline."""
    unseen = _add_outline(fingerprint, function)
    met = [function]
    while unseen:
        value = unseen.pop()
        if _is_immutable(value):
            if with_values:
                fingerprint.add_detail(value)
        elif isinstance(value, types.CodeType):
            fingerprint.add_detail(value)
        elif isinstance(value, tuple):  # such as a name and a function
            unseen += (item for item in value if not _is_immutable(item))
        elif isinstance(value, FUNCTIONS) and not any(value is other for other in met):
            met.append(value)
            unseen += parts_of(value)


def _add_outline(fingerprint: Fingerprint, function: Any) -> list[Any]:
    """Add what the fingerprint's outline holds of the function, and return the parts that this leaves out."""
    bound: list[Any] = []
    rest: list[Any] = []
    if isinstance(function, functools.partial):
        rest = _add_outline(fingerprint, function.func)
        bound = [*function.args, *function.keywords.items()]
    elif isinstance(function, types.FunctionType):
        code = function.__code__
        fingerprint.add((code.co_code, code.co_names))
        bound = [*code.co_consts, *(function.__defaults__ or ()), *closure(function).values()]
        rest = list((function.__kwdefaults__ or {}).items())
    elif function is not None:
        fingerprint.add(getattr(function, "__qualname__", type(function).__qualname__))
        bound = list(getattr(function, "__dict__", {}).items())
        rest = parts_of(function)
    fingerprint.add(list(filter(_is_constant, bound)))
    return rest + [value for value in bound if not _is_constant(value)]


def fixed_attributes(value: Any) -> list[tuple[str, Any]]:
    """An object's, without those that its methods assign."""
    methods = (
        method
        for kind in type(value).__mro__
        for name, method in vars(kind).items()
        if isinstance(method, types.FunctionType) and name not in ("__init__", "__post_init__")
    )
    return _unassigned(getattr(value, "__dict__", {}), methods)


def parts_of(function: Any) -> list[Any]:
    """The code that a callable runs and the values bound to it, without those that it assigns, such as counters."""
    if isinstance(function, functools.partial):
        return [function.func, *function.args, *function.keywords.items()]
    if isinstance(function, types.FunctionType):
        variables = _unassigned(closure(function), [function])
        return [function.__code__, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items(), *variables]
    if isinstance(function, types.MethodType):
        return [function.__func__, *fixed_attributes(function.__self__)]
    if isinstance(function, _GETTERS):
        return [repr(function)]
    if hasattr(type(function), "forward"):  # a torch module, whose `__call__` changes with torch's version
        return [type(function).forward]
    return [type(function).__call__]


def named_by(function: Any) -> list[Any]:
    """A method's object, or the globals that a function uses, apart from other modules' functions."""
    if not isinstance(function, types.FunctionType):
        return [getattr(function, "__self__", None)]
    values = [function.__globals__.get(name) for name in _names_in(function.__code__)]
    return [
        each for each in values if not isinstance(each, types.FunctionType) or each.__module__ == function.__module__
    ]


def _names_in(code: types.CodeType) -> list[str]:
    inner = [name for value in code.co_consts if isinstance(value, types.CodeType) for name in _names_in(value)]
    return [*code.co_names, *inner]


def _unassigned(variables: dict[str, Any], functions: Iterable[types.FunctionType]) -> list[tuple[str, Any]]:
    assigned = {
        instruction.argval
        for function in functions
        for instruction in dis.get_instructions(function)
        if instruction.opname in ("STORE_ATTR", "STORE_DEREF")
    }
    return [(name, value) for name, value in variables.items() if name not in assigned]


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, CONSTANTS)


def _is_immutable(value: Any) -> bool:
    return all(map(_is_immutable, value)) if isinstance(value, (tuple, frozenset)) else isinstance(value, _IMMUTABLE)
