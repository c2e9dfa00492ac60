"""The method `auto`: empirical Bayes shrinkage of every-visit Monte Carlo toward batch TD.

Batch TD has the lower variance, but it is biased if the state is not Markov. Let b be Monte Carlo minus batch
TD, and d the variance of b. The squared bias t of a group is the smallest t >= 0 at which the mean of
b^2 / (d + t) over its states is at most 1 (the Paule-Mandel estimator). For a state whose b is an outlier, t
is at least b^2 - d. The value is TD + w b, with the Monte Carlo weight w = t / (t + d).

Truncated episodes need two adjustments, because Monte Carlo bootstraps their returns.

- *Bias allowance.* Monte Carlo inherits part of the bias of batch TD. The size of that part is unknown, so
  the interval is extended on the side away from batch TD.
- *Variance inflation.* The log does not show that the unobserved steps were typical, so the variance grows
  with the bootstrapped fraction of the returns.
"""

from typing import NamedTuple

import numpy as np

from stateworth.array_types import FloatArray, IntArray
from stateworth.estimation.calibration import MAX_TRUNCATION_VARIANCE_INFLATION, TRUNCATION_BIAS_FACTOR
from stateworth.estimation.markov_test import EstimatorComparison, detect_outliers
from stateworth.estimation.sufficient_statistics import SufficientStatistics
from stateworth.numerics.arrays import divide_or_default
from stateworth.numerics.intervals import SamplingError

_MAX_NEWTON_ITERATIONS = 100
_NEWTON_TOLERANCE = 1e-13


class ShrinkageEstimate(NamedTuple):
    """The combination of the two estimators at each node.

    Attributes:
        mc_weight: The weight w of Monte Carlo. Batch TD has the weight 1 - w.
        sampling_error: The error of the combined value. Its variance includes the remaining bias of batch TD.
        bias_allowance: The amount to add to the upper bound if positive, or to the lower bound if negative.
    """

    mc_weight: FloatArray
    sampling_error: SamplingError
    bias_allowance: FloatArray


def combine_mc_and_td(
    comparison: EstimatorComparison,
    mc: SamplingError,
    td: SamplingError,
    statistics: SufficientStatistics,
    node_group: IntArray,
) -> ShrinkageEstimate:
    """Choose the weight of each estimator, and compute the error of their weighted mean.

    Args:
        comparison: The difference between the estimators. Only its tested nodes determine the squared bias.
        mc: The sampling error of Monte Carlo.
        td: The sampling error of batch TD.
        statistics: The sums from which both were computed.
        node_group: The group index of each node.
    """
    tested_counts = np.maximum(np.bincount(node_group, comparison.is_tested), 1)
    squared_bias = _estimate_squared_bias(comparison, node_group, tested_counts)
    w = divide_or_default(squared_bias, squared_bias + comparison.difference_variance)

    variance = w**2 * mc.variance + (1 - w) ** 2 * (td.variance + squared_bias)
    variance += 2 * w * (1 - w) * comparison.covariance
    bootstrapped_fraction = statistics.compute_bootstrapped_fraction(node_group)
    variance *= 1 + np.minimum(bootstrapped_fraction, MAX_TRUNCATION_VARIANCE_INFLATION)[node_group]
    sampling_error = SamplingError(
        variance=variance,
        cumulant_ratio=w * mc.cumulant_ratio + (1 - w) * td.cumulant_ratio,
        dof=1 / (w / mc.dof + (1 - w) / td.dof),
    )

    # The allowance is proportional to the average of the node's own bias correction and its group's mean.
    correction = w * comparison.difference * comparison.is_tested
    mean_correction = (np.bincount(node_group, correction) / tested_counts)[node_group]
    bias_ratio = TRUNCATION_BIAS_FACTOR * bootstrapped_fraction[node_group]
    return ShrinkageEstimate(w, sampling_error, bias_ratio * (correction + mean_correction) / 2)


def _estimate_squared_bias(
    comparison: EstimatorComparison, node_group: IntArray, tested_counts: np.ndarray
) -> FloatArray:
    """Return t for each node, given the number of tested nodes in each group."""
    is_tested = comparison.is_tested
    squared_difference = comparison.difference**2
    variance = comparison.difference_variance
    group_squared_bias = _solve_paule_mandel(
        squared_difference[is_tested], variance[is_tested], node_group[is_tested], len(tested_counts)
    )[node_group]
    is_outlier = detect_outliers(comparison, tested_counts[node_group])
    outlier_squared_bias = np.maximum(group_squared_bias, squared_difference - variance)
    return np.where(is_outlier, outlier_squared_bias, group_squared_bias)


def _solve_paule_mandel(
    squared_difference: FloatArray, variance: FloatArray, node_group: IntArray, group_count: int
) -> FloatArray:
    """Return for each group the smallest t >= 0 with mean(squared_difference / (variance + t)) <= 1.

    Newton's method is applied to the reciprocal of the mean. That is concave in t, so the iterates increase
    from 0 to the root without overshooting.
    """
    squared_bias = np.zeros(group_count)
    node_counts = np.bincount(node_group, minlength=group_count)
    for _ in range(_MAX_NEWTON_ITERATIONS):
        total_variance = variance + squared_bias[node_group]
        ratios = squared_difference / total_variance
        ratio_sums = np.bincount(node_group, ratios, group_count)
        excess = np.maximum(divide_or_default(ratio_sums, node_counts) - 1, 0)
        if excess.max() < _NEWTON_TOLERANCE:
            break
        negative_derivative = np.bincount(node_group, ratios / total_variance, group_count)
        squared_bias += excess * divide_or_default(ratio_sums, negative_derivative)
    return squared_bias
