"""A Hausman-type test of the Markov property, which compares every-visit Monte Carlo with batch TD.

Both estimate the same values if the state is Markov. Otherwise batch TD is biased. Each state has the z-score
(Monte Carlo - batch TD) / standard error, and a group fails the test if its largest z^2 or its mean z^2 is
significant. Each of the two criteria has a false-positive rate of about 1% for the whole log.
"""

from typing import NamedTuple

import numpy as np

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.estimation.calibration import (
    DIFFERENCE_VARIANCE_FLOOR_FACTOR,
    MEAN_THRESHOLD_OFFSET,
    MIN_MEAN_Z_SQUARED,
    MIN_REPORTED_Z_SQUARED,
    OUTLIER_THRESHOLD_OFFSET,
)
from stateworth.estimation.variance import VarianceEstimate
from stateworth.numerics.arrays import divide_or_default, dot_rows
from stateworth.numerics.intervals import approximate_t_quantile

# Relative to the Monte Carlo variance. It keeps rounding error from being significant in a very large sample.
_MIN_RELATIVE_DIFFERENCE_VARIANCE = 1e-6


class EstimatorComparison(NamedTuple):
    """The comparison of Monte Carlo with batch TD at each node.

    Attributes:
        difference: Monte Carlo minus batch TD.
        difference_variance: The variance of `difference` if the state is Markov.
        covariance: The covariance of the two estimators.
        z_squared: The squared z-score of `difference`, or 0 if the node is not tested.
        dof: The degrees of freedom of `difference_variance`.
        is_tested: Whether the node counts as evidence about the bias of batch TD.
    """

    difference: FloatArray
    difference_variance: FloatArray
    covariance: FloatArray
    z_squared: FloatArray
    dof: FloatArray
    is_tested: BoolArray


def compare_estimators(
    difference: FloatArray, mc: VarianceEstimate, td: VarianceEstimate, is_comparable: BoolArray
) -> EstimatorComparison:
    """Compute the variance and z-score of the difference between the two estimators.

    Args:
        difference: Monte Carlo minus batch TD, for each node.
        mc: The error of Monte Carlo.
        td: The error of batch TD, from a sketch with the same signs and columns.
        is_comparable: The nodes to test. A node whose difference has a variance of 0 is excluded.
    """
    norm_product = _compute_row_norms(mc.influence) * _compute_row_norms(td.influence)
    correlation = divide_or_default(dot_rows(mc.influence, td.influence), norm_product)
    covariance = correlation * np.sqrt(mc.sandwich_variance) * np.sqrt(td.sandwich_variance)

    # As in a score test, the Monte Carlo variance is evaluated at the null hypothesis, the value of batch TD.
    # With rare rewards, that is much larger than the variance at the Monte Carlo value.
    mc_error = mc.sampling_error
    null_variance_increase = np.maximum(-difference * mc_error.cumulant_ratio, 0)
    variance = mc_error.variance + td.sandwich_variance - 2 * covariance + null_variance_increase

    # Only a large sample can show that the difference has almost no variance.
    floor = np.maximum(DIFFERENCE_VARIANCE_FLOOR_FACTOR / mc_error.dof, _MIN_RELATIVE_DIFFERENCE_VARIANCE)
    variance = np.maximum(variance, mc_error.variance * floor)

    is_tested = is_comparable & (variance > 0)
    return EstimatorComparison(
        difference=difference,
        difference_variance=variance,
        covariance=covariance,
        z_squared=divide_or_default(difference**2, variance) * is_tested,
        dof=np.minimum(mc_error.dof, td.sampling_error.dof),
        is_tested=is_tested,
    )


def detect_outliers(comparison: EstimatorComparison, test_count: int | np.ndarray) -> BoolArray:
    """Return whether each difference is significant among `test_count` simultaneous two-sided t-tests."""
    critical_z = np.sqrt(2 * np.log(test_count) + OUTLIER_THRESHOLD_OFFSET)
    # The t quantile exceeds `critical_z`, so it is computed only where the z-score exceeds `critical_z`.
    is_outlier = comparison.z_squared > critical_z**2
    candidate_z = np.broadcast_to(critical_z, is_outlier.shape)[is_outlier]
    critical_t = approximate_t_quantile(candidate_z, comparison.dof[is_outlier])
    is_outlier[is_outlier] = comparison.z_squared[is_outlier] > critical_t**2
    return is_outlier


def run_markov_test(
    comparison: EstimatorComparison, mc: VarianceEstimate, td: VarianceEstimate, node_group: IntArray
) -> FloatArray:
    """Test the Markov property in each group.

    Args:
        comparison: The result of `compare_estimators` for `mc` and `td`.
        mc: The error of Monte Carlo.
        td: The error of batch TD.
        node_group: The group index of each node.

    Returns:
        For each node, its z^2 if that exceeds `MIN_REPORTED_Z_SQUARED` and its group fails, or else 0.
    """
    z_squared = comparison.z_squared
    is_outlier = detect_outliers(comparison, max(int(comparison.is_tested.sum()), 1))
    is_rejected = np.bincount(node_group, is_outlier) > 0

    tested_counts = np.bincount(node_group, comparison.is_tested)
    has_large_mean = np.bincount(node_group, z_squared) > MIN_MEAN_Z_SQUARED * tested_counts
    needs_mean_test = comparison.is_tested & (has_large_mean & ~is_rejected)[node_group]
    critical_z = np.sqrt(2 * np.log(len(is_rejected)) + MEAN_THRESHOLD_OFFSET)
    for nodes in _split_by_group(np.flatnonzero(needs_mean_test), node_group):
        mean_z_squared = float(z_squared[nodes].mean())
        z = _standardize_mean_z_squared(mean_z_squared, mc.influence[nodes] - td.influence[nodes])
        is_rejected[node_group[nodes[0]]] = z > critical_z

    return z_squared * (is_rejected[node_group] & (z_squared > MIN_REPORTED_Z_SQUARED))


def _split_by_group(nodes: IntArray, node_group: IntArray) -> list[IntArray]:
    """Return one non-empty array of node indices for each group that occurs in `nodes`."""
    if not len(nodes):
        return []
    nodes = nodes[np.argsort(node_group[nodes], kind="stable")]
    return np.split(nodes, np.flatnonzero(np.diff(node_group[nodes])) + 1)


def _standardize_mean_z_squared(mean_z_squared: float, influence: FloatArray) -> float:
    """Return the normal score of `mean_z_squared`, the mean of n correlated z^2.

    The n rows of `influence` give the correlation matrix C of the differences. The mean is approximately a
    scaled chi-squared variable with n^2 / sum(C^2) degrees of freedom, whose cube root is approximately
    normal (Wilson and Hilferty, 1931).
    """
    node_count, column_count = influence.shape
    influence = influence * divide_or_default(np.ones(node_count), _compute_row_norms(influence))[:, None]
    # Both Gram matrices have the same sum of squares, so compute the smaller one.
    gram = influence @ influence.T if node_count < column_count else influence.T @ influence
    cube_root_variance = 2 / 9 * max((gram**2).sum(), node_count) / node_count**2
    return float((np.cbrt(mean_z_squared) - 1 + cube_root_variance) / np.sqrt(cube_root_variance))


def _compute_row_norms(matrix: FloatArray) -> FloatArray:
    return np.sqrt(dot_rows(matrix, matrix))
