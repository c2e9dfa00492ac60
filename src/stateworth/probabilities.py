"""The check that probabilities sum to 1, which allows for the rounding of printed numbers."""

import numpy as np

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.validation import PROBABILITY_TOLERANCE

_ROUNDED_DECIMALS = (6, 5, 4)  # With fewer decimals, rounding cannot be told from an omitted probability.
_FLOAT32_RELATIVE_ERROR = 1e-7


def find_invalid_sums(probabilities: FloatArray, distribution_indices: IntArray) -> BoolArray:
    """Return, for each distribution, whether its sum differs from 1 by more than rounding explains.

    A nonzero probability with at most d decimals, for d from 4 to 6, may have an error below 0.5 * 10^-d.

    Args:
        probabilities: The probabilities of all distributions.
        distribution_indices: The distribution that each probability belongs to, counted from 0.
    """
    error_bounds = np.zeros(len(probabilities))
    for decimals in _ROUNDED_DECIMALS:
        is_rounded = np.isclose(probabilities, probabilities.round(decimals), _FLOAT32_RELATIVE_ERROR, 0)
        error_bounds[is_rounded & (probabilities > 0)] = 0.499 * 10.0**-decimals
    tolerances = np.maximum(np.bincount(distribution_indices, error_bounds), PROBABILITY_TOLERANCE)
    return ~(abs(np.bincount(distribution_indices, probabilities) - 1) <= tolerances)  # True for NaN.
