"""Normalization of the arrays that are passed to kernels.

Numba compiles a kernel again for each combination of dtype, memory layout and writability of its arguments.
These functions give each argument one form, and copy it only if necessary.
"""

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stateworth.array_types import IntArray


def as_contiguous_array(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Return `array` as a writable, C-contiguous array of `dtype`."""
    return np.require(array, dtype, ["C", "W"])


def as_unsigned_indices(indices: IntArray) -> NDArray[np.uint32]:
    """Return the non-negative `indices` as a contiguous uint32 array, which is a view if they are int32."""
    return as_contiguous_array(indices, np.int32).view(np.uint32)


def as_readonly_inputs(*arrays: np.ndarray) -> list[np.ndarray]:
    """Return read-only, contiguous views of `arrays`, with int32 codes reinterpreted as uint32."""
    views = []
    for array in arrays:
        view = np.ascontiguousarray(array).view(np.uint32 if array.dtype == np.int32 else array.dtype)
        view.flags.writeable = False
        views.append(view)
    return views
