"""Confidence intervals of removal effects, which are ratios of a lost value to the start value.

The sandwich variance of an effect e is too small if few of the episodes with a nonzero return visit the
channel, or if few avoid it. So each limit is the wider of the skewness-corrected t limit and the limit of a
score test, which evaluates the variance at the tested effect e + delta:

    delta^2 = t^2 (variance + slope |delta| + curvature delta^2)

Let k be the fraction of the start value that one influential unit contributes, which is 1 / (the number of
conversions) for a conversion flag.

- If the rewards have one sign, an effect is a proportion, and the variance changes as k e (1 - e) does. For a
  binomial proportion this is Wilson's interval.
- Otherwise the slope and curvature are those of Fieller's interval for a ratio, and k is added to the slope.
"""

from statistics import NormalDist

import numpy as np

from stateworth.array_types import BoolArray, FloatArray
from stateworth.estimation.removal_influence import InfluenceMoments
from stateworth.numerics.arrays import divide_or_default
from stateworth.numerics.intervals import SamplingError, approximate_t_quantile, compute_confidence_interval

_DIRECTIONS = np.array([[-1.0], [1.0]])  # The sign of delta at the lower and the upper limit.


def compute_effect_limits(
    effect: FloatArray,
    moments: InfluenceMoments,
    start_error: SamplingError,
    sample_sizes: FloatArray,
    is_proportion: BoolArray,
    level: float,
) -> FloatArray:
    """Return the lower and the upper limits, with shape (2, channel count). They may be infinite.

    Args:
        effect: The removal effect of each channel. The other arrays also have one element per channel.
        moments: The moments of the influences on `effect`.
        start_error: The error of the start value of the channel's group, divided by that value.
        sample_sizes: The number of independent observations that the start value averages, for k.
        is_proportion: Whether the rewards of the group have one sign.
        level: The confidence level.
    """
    variance = moments.squares
    dof = start_error.dof
    error = SamplingError(variance, divide_or_default(moments.cubes, variance), dof)
    t_margins = abs(np.array(compute_confidence_interval(np.zeros(len(effect)), error, level)))

    typical_size = np.sqrt(start_error.variance / sample_sizes)
    k = np.maximum(abs(start_error.cumulant_ratio), typical_size) + 1 / sample_sizes
    slope = np.where(
        is_proportion, _DIRECTIONS * (1 - 2 * effect) * k, k - 2 * _DIRECTIONS * moments.products
    )
    curvature = np.where(is_proportion, -k, start_error.variance)
    squared_t = approximate_t_quantile(-NormalDist().inv_cdf((1 - level) / 2), dof) ** 2
    a = 1 / squared_t - curvature
    score_margins = np.where(a > 0, (slope + np.sqrt(slope**2 + 4 * a * variance)) / (2 * a), np.inf)
    return effect + _DIRECTIONS * np.maximum(t_margins, score_margins)
