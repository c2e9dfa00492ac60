"""Small operations on NumPy arrays."""

import numpy as np

from stateworth.array_types import FloatArray, RecordArray


def divide_or_default(numerator: np.ndarray, denominator: np.ndarray, default: float = 0.0) -> np.ndarray:
    """Return `numerator / denominator` where `denominator` (1-D) is positive, and `default` elsewhere."""
    return np.divide(numerator, denominator, out=np.full(len(denominator), default), where=denominator > 0)


def dot_rows(left: FloatArray, right: FloatArray) -> FloatArray:
    """Return the dot product of each row of `left` with the same row of `right`."""
    return np.einsum("ij,ij->i", left, right)


def add_float_records(total: RecordArray, addend: RecordArray) -> None:
    """Add `addend` to `total` in place. Both are contiguous, and all their fields are float64."""
    total.view(np.float64)[:] += addend.view(np.float64)
