"""Recognizing the work of an `annotate`, on every rank and after a restart: its code, and its models' weights."""

import re
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from shardflow.writer.fingerprint import Fingerprint
from shardflow.writer.function_fingerprint import FUNCTIONS, parts_of

_WEIGHTS_SEEN = 64  # of each parameter


def add_method(fingerprint: Fingerprint, function: Any) -> None:
    """No other bound value counts, since a rank's number or device is often among them."""
    unseen = [function, *parts_of(function)]
    met: list[Any] = []
    while unseen:
        value = unseen.pop()
        if any(value is other for other in met):
            continue
        met.append(value)
        if isinstance(value, types.CodeType):
            fingerprint.add_detail(value)
        elif isinstance(value, tuple):
            unseen += value
        elif _is_model(value):
            _add_weights(fingerprint, value)
        elif isinstance(value, FUNCTIONS):
            unseen += [*parts_of(value), *filter(_is_model, _named_by(value))]
        elif value is function:
            unseen += filter(_is_model, getattr(value, "__dict__", {}).values())


def _is_model(value: Any) -> bool:
    return any(kind.__module__ == "torch.nn.modules.module" for kind in type(value).__mro__)


def _named_by(function: Any) -> list[Any]:
    """A function's globals, or a method's object."""
    if isinstance(function, types.FunctionType):
        return [function.__globals__.get(name) for name in function.__code__.co_names]
    return [getattr(function, "__self__", None)]


def _add_weights(fingerprint: Fingerprint, model: Any) -> None:
    for parameter in model.parameters():
        try:
            fingerprint.add(parameter.detach().flatten()[:_WEIGHTS_SEEN])
        except (RuntimeError, ValueError, TypeError, NotImplementedError):  # lazy, offloaded or quantized
            fingerprint.add(None)


def add_stage(fingerprint: Fingerprint, stage: Any) -> None:
    """Its text, and that of its decoders and transforms, which shows their sizes."""
    fingerprint.add(repr(stage))
    for function in _callables(vars(stage).values()):
        fingerprint.add(re.sub(r"0x[0-9a-f]+", "", repr(function)))
        if isinstance(function, FUNCTIONS):
            add_method(fingerprint, function)


def _callables(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if callable(value):
            yield value
        elif isinstance(value, (Mapping, list, tuple)):
            yield from _callables(value.values() if isinstance(value, Mapping) else value)
