"""NumPy arrays from the values that the encoders are given."""

import sys
from typing import Any

import numpy as np

_EXACT_IN_FLOAT = 2**53


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def to_array(value: Any) -> np.ndarray:
    """An array, a tensor or nested lists as an array with the same values."""
    if is_tensor(value):
        if value.dtype == sys.modules["torch"].bfloat16:
            raise TypeError("NumPy has no bfloat16; convert it with .float() or .half(), or use a safetensors field")
        return value.numpy(force=True)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError("a masked array would lose its mask; store .filled() and .mask as two fields")
    array = np.asarray(value)
    if isinstance(value, (list, tuple)) and _was_coerced(value, array):
        raise ValueError(f"the list's values would change in an array of {array.dtype}; store it in a json field")
    return array


def _was_coerced(values: Any, array: np.ndarray) -> bool:
    """NumPy makes text of the numbers among text, and rounds large integers among floats."""
    has_large_floats = array.dtype.kind == "f" and (np.abs(array) >= np.float64(_EXACT_IN_FLOAT)).any()
    if array.dtype.kind not in "US" and not has_large_floats:
        return False
    return bool(((np.array(values, object) != array.astype(object)) & (array == array)).any())  # NaN aside


def in_native_order(array: np.ndarray) -> np.ndarray:
    """For libraries that take an array's bytes with no look at their order."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
