"""Recognizing the work of an `annotate`, on every rank and after a restart: its code, and its models' weights."""

import itertools
import re
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from shardflow.writer.fingerprint import Fingerprint
from shardflow.writer.function_fingerprint import FUNCTIONS, add_function, named_by, parts_of

_WEIGHTS_SEEN = 64  # of each parameter


def add_method(fingerprint: Fingerprint, function: Any) -> None:
    """No other bound value counts, since a rank's number or device is often among them."""
    unseen = [function, *parts_of(function)]
    met: dict[int, Any] = {}
    while unseen:
        value = unseen.pop()
        if id(value) in met:
            continue
        met[id(value)] = value
        if isinstance(value, types.CodeType):
            fingerprint.add_detail(value)
        elif isinstance(value, tuple):
            unseen += value
        elif _is_model(value):
            _add_weights(fingerprint, value)
            _add_weightless_layers(fingerprint, value)
        elif isinstance(value, FUNCTIONS):
            unseen += [*parts_of(value), *named_by(value)]
        elif isinstance(value, (list, dict)):
            unseen += filter(_is_model, itertools.islice(value.values() if isinstance(value, dict) else value, 64))
        elif not isinstance(value, (type, types.ModuleType)):  # such as a diffusers pipeline
            unseen += filter(_is_model, getattr(value, "__dict__", {}).values())


def _is_model(value: Any) -> bool:
    return any(kind.__module__ == "torch.nn.modules.module" for kind in type(value).__mro__)


def _add_weights(fingerprint: Fingerprint, model: Any) -> None:
    for parameter in model.parameters():
        try:
            weights = parameter.detach().flatten()
            fingerprint.add(weights[:: len(weights) // _WEIGHTS_SEEN + 1])
        except (RuntimeError, ValueError, TypeError, NotImplementedError):  # lazy, offloaded or quantized
            fingerprint.add(None)


def _add_weightless_layers(fingerprint: Fingerprint, model: Any) -> None:
    """Only torch's own, such as a pooling. Wrappers come and go between runs, and the user's may print a rank."""
    for layer in model.modules():
        is_bare = not any(True for _ in itertools.chain(layer.children(), layer.parameters()))
        if is_bare and type(layer).__module__.startswith("torch.nn.modules."):
            fingerprint.add(repr(layer))


def add_stage(fingerprint: Fingerprint, values: Fingerprint, stage: Any) -> None:
    """Its text, and that of its decoders and transforms, which shows their sizes. Bound values go to `values`."""
    fingerprint.add(_text_of(stage))
    for function in _callables(vars(stage).values()):
        fingerprint.add(_text_of(function))
        if isinstance(function, FUNCTIONS):
            add_method(fingerprint, function)
            add_function(values, function, with_values=True)


def _text_of(value: Any) -> str:
    """Without addresses in memory, which differ in each process."""
    return re.sub(r"0x[0-9a-f]+", "", repr(value))


def _callables(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if callable(value):
            yield value
        elif isinstance(value, (Mapping, list, tuple)):
            yield from _callables(value.values() if isinstance(value, Mapping) else value)
