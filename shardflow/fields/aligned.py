"""A document's fields that have a value for each token, as `tokenize` and `pack` take them."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

IGNORED = -100  # the label that a loss leaves out

Pad = int | float | Mapping[str, int | float]


def as_array(value: Any, integers: bool) -> np.ndarray:
    """Raises ValueError with what is needed."""
    if hasattr(value, "requires_grad"):  # a tensor. NumPy has no bfloat16
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    values = np.asarray(value)
    if values.ndim != 1 or (len(values) and values.dtype.kind not in ("iu" if integers else "biuf")):
        kind = "integers" if integers else "numbers"
        raise ValueError(f"a flat sequence of {kind}, not {values.dtype.name} of shape {values.shape}")
    return values


def aligned(values: Mapping[str, Any], eos: int | None) -> dict[str, np.ndarray]:
    """The first field has the tokens. With `eos`, which is appended to them, the others go on as they ended."""
    arrays = {name: as_array(value, integers=not place) for place, (name, value) in enumerate(values.items())}
    first, *others = arrays
    for name in others:
        if len(arrays[name]) != len(arrays[first]):
            raise ValueError(
                f'fields of one length, but "{first}" has {len(arrays[first]):,} values '
                f'and "{name}" has {len(arrays[name]):,}'
            )
    if eos is None:
        return arrays
    return {name: _ended(array, eos, name == first, name == "labels") for name, array in arrays.items()}


def _ended(values: np.ndarray, eos: int, are_tokens: bool, are_labels: bool) -> np.ndarray:
    default = IGNORED if are_labels else 0
    last = values[-1].item() if len(values) else default
    is_eos = are_tokens or (are_labels and last != IGNORED)
    dtype = np.float32 if len(values) and values.dtype.kind == "f" else np.int64
    return np.append(values.astype(dtype), dtype(eos if is_eos else last))


def pad_values(pad: Pad, fields: Sequence[str]) -> list[int | float]:
    """For each field. A single value is the first field's."""
    given = dict(pad) if isinstance(pad, Mapping) else {fields[0]: pad}
    if unknown := given.keys() - set(fields):
        raise ValueError(f"pad names {min(unknown)!r}, which is not among the fields {', '.join(fields)}")
    for name, value in given.items():
        if not isinstance(value, numbers.Real) or (name == fields[0] and not isinstance(value, numbers.Integral)):
            raise TypeError(f"pad takes an integer, or a dict with a number for some fields, not {value!r}")
        given[name] = int(value) if isinstance(value, numbers.Integral) else float(value)
        if isinstance(value, numbers.Integral) and not -(2**63) <= int(value) < 2**63:
            raise ValueError(f"pad must fit int64, unlike {value}")
    return [given.get(name, IGNORED if name == "labels" else 0) for name in fields]
