"""The sampling error of a batch estimator's values: a cluster-robust sandwich variance.

Let N = (I - W)^-1, with W as in `bellman_system`. A unit with the residual sums x of `residuals` has the
influence N (x / target count) on the values, and the sandwich variance is the sum of the squared influences.

Each value's error has an *own* part, from the residuals of its node, and a *downstream* part, from the nodes
that it bootstraps from. `variance_prior` adds to the squared residuals of every node, and both parts include
those additions.
"""

from typing import NamedTuple

import numpy as np

from stateworth.array_types import BoolArray, FloatArray, IntArray, RecordArray
from stateworth.estimation.bellman_system import BellmanSolution
from stateworth.estimation.calibration import (
    MOSTLY_TRUNCATED_COUNT,
    MOSTLY_TRUNCATED_RATIO,
    PRIOR_EPISODE_COUNT,
)
from stateworth.estimation.residuals import ResidualSums
from stateworth.estimation.sufficient_statistics import SufficientStatistics, TargetSums
from stateworth.estimation.variance_prior import NodeMoments, apply_variance_prior
from stateworth.methods.base import TargetKind
from stateworth.numerics.arrays import divide_or_default, dot_rows
from stateworth.numerics.intervals import MIN_DOF, SamplingError, compute_confidence_interval


class VarianceEstimate(NamedTuple):
    """The error of one estimator, with the data for its covariance with another estimator.

    Attributes:
        sampling_error: The error of each value, including the prior.
        sandwich_variance: The variance of each value, without the prior.
        influence: The influence of each sketch column on each value, with shape (node count, column count).
        observed_cumulant_ratio: The `cumulant_ratio` without the prior of the node's own third moment.
    """

    sampling_error: SamplingError
    sandwich_variance: FloatArray
    influence: FloatArray
    observed_cumulant_ratio: FloatArray


class _Sandwich(NamedTuple):
    influence: FloatArray
    variance: FloatArray
    downstream_variance: FloatArray


class _DownstreamSums(NamedTuple):
    """For each node, the moments of the other nodes, summed with the weights N / target count."""

    squares: FloatArray
    prior_squares: FloatArray
    cubes: FloatArray


def find_mostly_truncated_nodes(statistics: SufficientStatistics) -> BoolArray:
    """Return whether far more episodes are truncated on reaching each node than continue from it."""
    threshold = np.maximum(MOSTLY_TRUNCATED_RATIO * statistics.visit_counts, MOSTLY_TRUNCATED_COUNT)
    return statistics.truncation_counts > threshold


def estimate_variance(
    target_kind: TargetKind,
    targets: TargetSums,
    solution: BellmanSolution,
    residual_sums: ResidualSums,
    node_group: IntArray,
    is_mostly_truncated: BoolArray,
    influence: FloatArray | None = None,
) -> VarianceEstimate:
    """Estimate the sampling error of the values of `solution`.

    Args:
        target_kind: Whether the estimator is batch TD or Monte Carlo.
        targets: The sums of the estimator's targets.
        solution: The estimator's values.
        residual_sums: The estimator's residuals. Their sketch is overwritten.
        node_group: The group index of each node.
        is_mostly_truncated: The nodes whose few visits supply the bootstrap value of many truncated episodes.
        influence: The influence of each sketch column on each value. By default, `solution` propagates it.
    """
    moments = _build_node_moments(target_kind, targets, solution, residual_sums.moments)
    prior_squares, cubes = apply_variance_prior(moments, node_group, targets.reward_scale)
    if residual_sums.has_clusters:
        # The residuals of a cluster may be anything from uncorrelated, as TD errors are within an episode, to
        # perfectly correlated, as returns are. Each node gets the larger prior of those two models.
        other_kind: TargetKind = "mc" if target_kind == "td" else "td"
        other_moments = _build_node_moments(other_kind, targets, solution, residual_sums.moments)
        other_squares, other_cubes = apply_variance_prior(other_moments, node_group, targets.reward_scale)
        cubes = np.where(other_squares > prior_squares, other_cubes, cubes)
        prior_squares = np.maximum(prior_squares, other_squares)

    # The weight of a node's residual in its own value. Only self-loops count as revisits of the node.
    own_weight = divide_or_default(solution.target_weight, 1 - solution.self_loop_weight)
    own_variance = own_weight**2 * moments.squares
    own_prior_variance = own_weight**2 * prior_squares
    downstream = _sum_downstream_moments(moments.squares, prior_squares, cubes, own_weight, solution)
    sandwich = _compute_sandwich_variance(own_variance, residual_sums.sketch, solution, influence)

    # A variance needs the squares of the weights N / target count, but a linear solve applies each weight
    # once. The second factor is approximated by the mean weight: the ratio of a variance to its weighted sum.
    downstream_weight = divide_or_default(
        sandwich.downstream_variance + own_weight * downstream.prior_squares,
        downstream.squares + downstream.prior_squares,
    ).clip(max=1)
    variance = sandwich.variance + own_prior_variance + downstream_weight * downstream.prior_squares
    if is_mostly_truncated.any():
        variance += _propagate_truncated_prior(prior_squares, is_mostly_truncated, solution)
    max_effective_count = np.zeros(node_group.max() + 1)
    np.maximum.at(max_effective_count, node_group, moments.effective_count)
    max_dof = np.maximum(max_effective_count - 1, MIN_DOF)[node_group]
    third_cumulant = own_weight**3 * cubes + downstream_weight**2 * downstream.cubes

    own_fraction = np.minimum(divide_or_default(own_variance + own_prior_variance, variance), 1)
    dof = _compute_dof(own_fraction, moments.effective_count, max_dof, residual_sums)
    sampling_error = SamplingError(variance, divide_or_default(third_cumulant, variance), dof)
    observed_ratio = divide_or_default(third_cumulant + own_weight**3 * (moments.cubes - cubes), variance)
    if residual_sums.has_clusters:
        sampling_error = _correct_for_unequal_clusters(sampling_error, residual_sums.moments)
    return VarianceEstimate(sampling_error, sandwich.variance, sandwich.influence, observed_ratio)


def _correct_for_unequal_clusters(error: SamplingError, moments: RecordArray) -> SamplingError:
    """Return `error` with the degrees of freedom that clusters of unequal sizes leave.

    With a random effect for each cluster, a cluster of n targets adds n^2 to the variance. The effective
    number of clusters is then (sum n^2)^2 / sum n^4 (Carter, Schnepel and Steigerwald, 2017). The last sum is
    replaced by its lower bound (sum n^3)^2 / sum n^2.
    """
    cluster_count = divide_or_default(moments["count_squares"] ** 3, moments["count_cubes"] ** 2, np.inf)
    return error._replace(dof=np.minimum(error.dof, cluster_count - 1 + PRIOR_EPISODE_COUNT))


def compute_limits(
    value: FloatArray, sampling_error: SamplingError, observed_cumulant_ratio: FloatArray, level: float
) -> tuple[FloatArray, FloatArray]:
    """Return the lower and upper confidence limits of `value`.

    The pooled third moment can reverse the sign of a node's skewness, as it does for a state of refunds among
    states of large payments. The skewness correction would then shorten the interval on the side of the
    node's long tail. Such a node gets the union of that interval and the one for `observed_cumulant_ratio`.
    """
    low, high = compute_confidence_interval(value, sampling_error, level)
    nodes = np.flatnonzero(np.sign(sampling_error.cumulant_ratio) * observed_cumulant_ratio < 0)
    observed_error = SamplingError(
        sampling_error.variance[nodes], observed_cumulant_ratio[nodes], sampling_error.dof[nodes]
    )
    observed_low, observed_high = compute_confidence_interval(value[nodes], observed_error, level)
    low[nodes], high[nodes] = np.minimum(low[nodes], observed_low), np.maximum(high[nodes], observed_high)
    return low, high


def _build_node_moments(
    target_kind: TargetKind, targets: TargetSums, solution: BellmanSolution, moments: RecordArray
) -> NodeMoments:
    is_identified = solution.target_weight > 0
    count_squares = moments["count_squares"] * is_identified
    if target_kind == "td":
        # The TD errors of an episode are uncorrelated, so their moments grow with the number of visits.
        square_exposure = targets.target_count * is_identified
        # A start node's residual comes from the random first state, so it is not pooled with those of steps.
        group_count = len(targets.reward_scale)
        square_exposure[-group_count:] = 0
        cube_exposure = square_exposure
    else:
        # The returns of an episode are strongly correlated, so k visits scale the residual by about k.
        square_exposure = count_squares
        cube_exposure = moments["count_cubes"] * is_identified
    return NodeMoments(
        squares=moments["residual_squares"] * is_identified,
        cubes=moments["residual_cubes"] * is_identified,
        square_exposure=square_exposure,
        cube_exposure=cube_exposure,
        effective_count=np.maximum(divide_or_default(targets.target_count**2, count_squares), 1),
    )


def _sum_downstream_moments(
    squares: FloatArray,
    prior_squares: FloatArray,
    cubes: FloatArray,
    own_weight: FloatArray,
    solution: BellmanSolution,
) -> _DownstreamSums:
    stacked = np.column_stack([squares, prior_squares, cubes])  # One solve handles all three.
    downstream = solution.propagate(stacked * solution.target_weight[:, None]) - stacked * own_weight[:, None]
    square_sums, prior_square_sums, cube_sums = downstream.T
    return _DownstreamSums(np.maximum(square_sums, 0), np.maximum(prior_square_sums, 0), cube_sums)


def _compute_sandwich_variance(
    own_variance: FloatArray, sketch: FloatArray, solution: BellmanSolution, influence: FloatArray | None
) -> _Sandwich:
    """Compute the sandwich variance from `sketch`, which is overwritten to save memory.

    `own_variance` is exact, so it serves as a control variate that removes most of the sketch's noise:

        variance = sketched total * (exact own + sketched downstream) / (sketched own + sketched downstream)
    """
    if not sketch.size:
        return _Sandwich(sketch, own_variance, np.zeros(len(own_variance)))
    sketch *= solution.target_weight[:, None]
    if influence is None:
        influence = solution.propagate(sketch)
    sketch /= 1 - solution.self_loop_weight[:, None]  # This is now the own part of the influence.
    sketched_own_variance = dot_rows(sketch, sketch)
    sketch -= influence  # This is now minus the downstream part.
    downstream_variance = dot_rows(sketch, sketch)
    covariance_factor = divide_or_default(
        dot_rows(influence, influence), sketched_own_variance + downstream_variance, 1.0
    )
    return _Sandwich(influence, (own_variance + downstream_variance) * covariance_factor, downstream_variance)


def _propagate_truncated_prior(
    prior_squares: FloatArray, is_mostly_truncated: BoolArray, solution: BellmanSolution
) -> FloatArray:
    """Return the variance that each node inherits from the prior of the mostly truncated nodes.

    Their few residuals have far more than the mean downstream weight, so their standard errors are propagated
    with the exact weights, as if they were perfectly correlated.
    """
    standard_error = np.sqrt(prior_squares) * solution.target_weight * is_mostly_truncated
    return (solution.propagate(standard_error) - standard_error) ** 2


def _compute_dof(
    own_fraction: FloatArray, effective_count: FloatArray, max_dof: FloatArray, residual_sums: ResidualSums
) -> FloatArray:
    """Return the Welch-Satterthwaite degrees of freedom of variances whose own part is `own_fraction`.

    `max_dof` is the degrees of freedom of the node with the largest effective count in each node's group. An
    inexact sketch has one degree of freedom per column for the downstream part.
    """
    own_dof = effective_count - 1 + PRIOR_EPISODE_COUNT
    inverse_dof = np.maximum(own_fraction**2 / own_dof, 1 / max_dof)
    column_count = residual_sums.sketch.shape[1]
    if column_count and not residual_sums.is_sketch_exact:
        inverse_dof += (1 - own_fraction) ** 2 / column_count
    return 1 / inverse_dof
