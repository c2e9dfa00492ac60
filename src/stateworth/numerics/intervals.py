"""Confidence intervals from the variance, third cumulant and degrees of freedom of an estimate."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np
lazy from scipy.special import ndtr, stdtrit

MIN_DOF = 2  # The approximation of the t quantile is unusable with fewer degrees of freedom.
_MAX_CENTRAL_Z = 2  # Up to this normal quantile, the approximation is accurate for any `dof` >= MIN_DOF.


class IntervalEstimate(NamedTuple):
    """Point estimates and the bounds of their confidence intervals. NaN marks a missing number."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


class SamplingError(NamedTuple):
    """The sampling distribution of each estimate in an array.

    Attributes:
        variance: The squared standard error.
        cumulant_ratio: The third cumulant divided by the variance. It has the unit of the estimate, and is
            the rate at which the variance grows with the true value.
        dof: The degrees of freedom of `variance`.
    """

    variance: np.ndarray
    cumulant_ratio: np.ndarray
    dof: np.ndarray


def approximate_t_quantile(z: float | np.ndarray, dof: np.ndarray) -> np.ndarray:
    """Return the quantile of Student's t distribution with the tail probability of the normal quantile `z`.

    This inverts the approximation of Peizer and Pratt (1968), except in the far tail with few degrees of
    freedom, z > 2 and dof < z^2, where that is too high and the exact quantile is used. The relative error is
    below 1% at z = 1.96 and for z > 2, and below 3% otherwise. A 95% interval never needs SciPy, which is
    slow to import.

    Args:
        z: A non-negative quantile of the standard normal distribution.
        dof: The degrees of freedom. A value below `MIN_DOF` is raised to it.
    """
    dof = np.maximum(dof, MIN_DOF)
    quantile = np.asarray(np.sqrt(dof * np.expm1(z**2 * (dof - 5 / 6) / (dof - 2 / 3 + 0.1 / dof) ** 2)))
    is_far_tail = (z > _MAX_CENTRAL_Z) & (dof < z**2)
    if is_far_tail.any():
        tail_z, tail_dof = (array[is_far_tail] for array in np.broadcast_arrays(z, dof))
        quantile[is_far_tail] = -stdtrit(tail_dof, ndtr(-tail_z))
    return quantile


def compute_confidence_interval(
    value: np.ndarray, sampling_error: SamplingError, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bounds of two-sided Student's t intervals, corrected for skewness.

    The center moves by the Cornish-Fisher term of a studentized mean, and the same term adds to the width:

        shift = cumulant_ratio * (2 z^2 + 1) / 6
        half_width^4 = (t^2 * variance)^2 + (3 shift^2)^2

    Args:
        value: The point estimates.
        sampling_error: The sampling error of `value`.
        level: The confidence level, which determines the normal quantile z and the t quantile t.
    """
    z = -NormalDist().inv_cdf((1 - level) / 2)
    shift = sampling_error.cumulant_ratio * (2 * z**2 + 1) / 6
    squared_t_half_width = approximate_t_quantile(z, sampling_error.dof) ** 2 * sampling_error.variance
    half_width = np.sqrt(np.hypot(squared_t_half_width, 3 * shift**2))
    return value + shift - half_width, value + shift + half_width
