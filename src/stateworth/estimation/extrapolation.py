"""Limits for values that extrapolate beyond the longest observed episodes.

If the longest episodes are truncated, both Monte Carlo and batch TD take the rest of the return from the
Markov model, so their agreement is no evidence for that model. The *extrapolated weight* of a group is the
mean weight that its returns give to steps beyond its longest episodes. If that weight is at least
`MIN_EXTRAPOLATED_WEIGHT`, three adjustments apply:

- `drift_test` tests for a trend of the TD errors, rewards or terminations with the step index. If the trend
  is significant, the limit in its direction is the worst-case bound of Manski (1989): the observed part of
  the return, plus the most extreme feasible value in place of each bootstrap value. That bound is infinite at
  gamma = 1 unless only final steps have rewards.
- In a small or short log that test lacks power. If a value is mostly extrapolated and the TD errors show some
  trend, the limit on that side allows for the steepest linear trend that the log does not exclude.
- A value that depends on a few terminations is proportional to 1 / (their rate), so its distribution is far
  from normal. Its limits cover the exact Poisson interval of that rate (Garwood, 1936).
"""

from functools import partial
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import polars as pl
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components
lazy from scipy.special import gammaincinv

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.episodes import get_episode_weights, get_truncation_mask
from stateworth.estimation.bellman_system import BellmanSolution
from stateworth.estimation.calibration import (
    MIN_EXTRAPOLATED_WEIGHT,
    MIN_SKETCH_COLUMN_COUNT,
    MIN_TREND_EXTRAPOLATED_WEIGHT,
    MIN_TREND_Z,
    MIN_UNIT_COUNT,
)
from stateworth.estimation.drift_test import DriftEstimate
from stateworth.estimation.sufficient_statistics import SufficientStatistics
from stateworth.logs.dataset import EpisodeDataset, IndexedPartitions
from stateworth.numerics.arrays import divide_or_default
from stateworth.numerics.coo import COOMatrix
from stateworth.numerics.intervals import IntervalEstimate

_LENGTH_TABLE_BYTES_PER_GROUP = 2**10  # Approximate.
_COUNT_TOLERANCE = 1e-9  # Relative. A smaller difference between two sums of weights is rounding error.


class Extrapolation(NamedTuple):
    """How far the values of each group depend on steps beyond its longest episodes.

    Attributes:
        weight: The mean weight of those steps in the returns, or 0 if it is below `MIN_EXTRAPOLATED_WEIGHT`.
        max_truncated_length: The number of steps in the longest truncated episode.
        drift_sides: Whether the drift test rejects the lower and the upper limits, with shape (2, groups).
    """

    weight: FloatArray
    max_truncated_length: IntArray
    drift_sides: BoolArray


def measure_extrapolation(
    dataset: EpisodeDataset, statistics: SufficientStatistics, gamma: float
) -> Extrapolation | None:
    """Return the extrapolation of each group, with `drift_sides` all false, or None if every weight is 0.

    Let T be the largest length that `MIN_UNIT_COUNT` episodes reach, and S the Kaplan-Meier survival function
    of the length. Of the bootstrap value of an episode that is truncated at length L, the fraction
    min(gamma^(T - L) S(T) / S(L), 1) lies beyond T.

    In a log of events, the last row of a truncated episode is not a step. At a time limit of n rows, the
    truncated episodes therefore have n - 1 steps, and every episode with n steps terminates, so S(n) = 0.
    T excludes such a length n if the truncations at n - 1 outnumber the terminations at n.
    """
    bootstrapped_fraction = statistics.compute_bootstrapped_fraction(dataset.node_group)
    if not (bootstrapped_fraction >= MIN_EXTRAPOLATED_WEIGHT).any():
        return None
    lengths = dataset.map_reduce(
        partial(_count_lengths, dataset.state_group),
        _merge_length_counts,
        _LENGTH_TABLE_BYTES_PER_GROUP * dataset.group_count,
        "Counting episode lengths",
    )
    length, truncated, survival = pl.col("length"), pl.col("truncated"), pl.col("survival")
    at_risk = pl.col("count").cum_sum(reverse=True)
    is_time_limit = (length == length.max()) & (length.diff() == 1) & (truncated == 0)
    is_time_limit &= truncated.shift() > pl.col("count")
    lengths = lengths.with_columns(
        survival=(1 - (pl.col("count") - truncated) / at_risk).cum_prod().over("group"),
        is_supported=((at_risk >= MIN_UNIT_COUNT) & ~is_time_limit.fill_null(False)).over("group"),
    )
    remaining_steps = (length.filter("is_supported").max() - length).clip(lower_bound=0)
    survival_ratio = (survival.filter("is_supported").min() / survival).fill_nan(1).clip(upper_bound=1)
    fraction_beyond = (gamma**remaining_steps * survival_ratio).fill_null(1)
    groups = lengths.group_by("group").agg(
        fraction_beyond=((truncated * fraction_beyond).sum() / truncated.sum()).fill_nan(0),
        max_truncated_length=length.filter(truncated > 0).max().fill_null(0),
    )

    weight = np.zeros(dataset.group_count)
    weight[groups["group"]] = groups["fraction_beyond"]
    weight *= bootstrapped_fraction
    weight[weight < MIN_EXTRAPOLATED_WEIGHT] = 0
    max_truncated_length = np.zeros(dataset.group_count, np.int64)
    max_truncated_length[groups["group"]] = groups["max_truncated_length"]
    no_drift = np.zeros((2, dataset.group_count), bool)
    return Extrapolation(weight, max_truncated_length, no_drift) if weight.any() else None


def _count_lengths(state_group: IntArray, partitions: IndexedPartitions) -> pl.DataFrame:
    """Return the weighted episode `count` and `truncated` count for each `group` and `length`."""
    tables: list[pl.DataFrame] = []
    for _, episodes in partitions:
        weight = get_episode_weights(episodes)
        columns = {
            "group": state_group[episodes.state[episodes.offsets[:-1]]],
            "length": np.diff(episodes.offsets),
            "count": weight,
            "truncated": weight * get_truncation_mask(episodes),
        }
        tables = [_merge_length_counts(*tables, pl.DataFrame(columns).filter(pl.col("count") > 0))]
    return tables[0]


def _merge_length_counts(*tables: pl.DataFrame) -> pl.DataFrame:
    return pl.concat(tables).group_by("group", "length").sum().sort("group", "length")


def apply_worst_case_bounds(
    estimate: IntervalEstimate, statistics: SufficientStatistics, is_rejected: BoolArray, node_group: IntArray
) -> IntervalEstimate:
    """Return `estimate` with a worst-case bound for each limit that the drift test rejects.

    Args:
        estimate: The values and limits of the nodes.
        statistics: The sums from which they were computed.
        is_rejected: `Extrapolation.drift_sides`.
        node_group: The group index of each node.
    """
    targets = statistics.mc_targets
    bootstrap_weight = statistics.compute_bootstrap_weights()
    observed_part = divide_or_default(targets.reward_sum, targets.target_count)

    # The value is about observed_part / (1 - bootstrap_weight), which gives the margin of `observed_part`.
    limits = np.array([estimate.low, estimate.high])
    margins = (limits - estimate.value) * (1 - bootstrap_weight)
    bounds = observed_part + margins + bootstrap_weight * statistics.feasible_range[:, node_group]
    low, high = np.where(is_rejected[:, node_group] & (bootstrap_weight > 0), bounds, limits)
    return estimate._replace(low=np.fmin(low, estimate.low), high=np.fmax(high, estimate.high))


def apply_trend_bounds(
    estimate: IntervalEstimate,
    extrapolation: Extrapolation,
    drift: DriftEstimate,
    td: BellmanSolution,
    node_group: IntArray,
    level: float,
) -> IntervalEstimate:
    """Return `estimate` with limits that allow for a trend that is too uncertain to reject the model.

    Let b be the confidence limit of the slope that is farther from 0, and T the length of the longest
    truncated episode. If the mean TD error at step T + j is e(j) = b (T + j - mean step index), then the
    value at step T changes by the sum over j of e(j) W^j 1. The limit of the value on the side of b moves by
    that change times the extrapolated weight.

    Args:
        estimate: The values and limits of the nodes.
        extrapolation: The extrapolation of each group.
        drift: The trend of each group.
        td: The batch TD solution, whose matrix is W.
        node_group: The group index of each node.
        level: The confidence level.
    """
    is_affected = (extrapolation.weight >= MIN_TREND_EXTRAPOLATED_WEIGHT) & ~drift.rejected_sides.any(axis=0)
    is_affected &= abs(drift.slope) > MIN_TREND_Z * drift.standard_error
    if not is_affected.any():
        return estimate
    z = NormalDist().inv_cdf((1 + level) / 2)
    slope_limit = (drift.slope + np.sign(drift.slope) * z * drift.standard_error) * is_affected

    is_state = np.arange(len(node_group)) < len(node_group) - len(is_affected)
    step_sum = td.propagate(1.0 * is_state)  # The sum of W^j 1.
    index_sum = td.propagate(step_sum * is_state) - step_sum  # The sum of j W^j 1.
    first_offset = (extrapolation.max_truncated_length - drift.mean_step_index)[node_group]
    change = (extrapolation.weight * slope_limit)[node_group] * (first_offset * step_sum + index_sum)
    return estimate._replace(
        low=estimate.low + np.minimum(change, 0), high=estimate.high + np.maximum(change, 0)
    )


def apply_exit_rate_bounds(
    estimate: IntervalEstimate,
    statistics: SufficientStatistics,
    td: BellmanSolution,
    is_extrapolated: BoolArray,
    gamma: float,
    level: float,
) -> IntervalEstimate:
    """Return `estimate` with limits that cover the exact interval of each rarely observed exit rate.

    An *exit* from a strongly connected component of the observed transitions is a termination, or a step to
    another component. With the exit rate h, the rewards that an episode collects in a component are
    proportional to 1 / (1 - gamma + gamma h). Only components with more truncations than exits are affected.

    Args:
        estimate: The values and limits of the nodes.
        statistics: The sums from which they were computed, including the transitions.
        td: The batch TD solution.
        is_extrapolated: Whether each node is in a group with a nonzero `Extrapolation.weight`.
        gamma: The discount factor, which is positive.
        level: The confidence level.
    """
    transitions = statistics.td_targets.bootstrap_weights
    node_count = len(is_extrapolated)
    component = _label_components(transitions, node_count)
    is_internal = component[transitions.row] == component[transitions.column]
    step_counts = np.bincount(component, statistics.visit_counts)
    internal_counts = np.bincount(
        component[transitions.row], transitions.data * is_internal / gamma, len(step_counts)
    )
    exit_counts = step_counts - internal_counts
    truncation_counts = np.bincount(component, statistics.truncation_counts * is_extrapolated)
    exit_counts[exit_counts < _COUNT_TOLERANCE * step_counts] = 0
    has_finite_value = (exit_counts > 0) | (gamma < 1)
    (affected,) = np.nonzero((internal_counts > 0) & has_finite_value & (truncation_counts > exit_counts))
    if not len(affected):
        return estimate

    rate = exit_counts[affected] / step_counts[affected]
    rate_limits = _compute_poisson_limits(exit_counts[affected], level) / step_counts[affected]
    relative_changes = np.zeros((2, len(step_counts)))
    relative_changes[:, affected] = (1 - gamma + gamma * rate) / (
        1 - gamma + gamma * rate_limits.clip(max=1)
    ) - 1

    # The rates of different components are independent, so their effects add in quadrature. Components that
    # share a column add linearly, which is conservative.
    column = np.zeros(len(step_counts), int)
    column[affected] = np.arange(len(affected)) % MIN_SKETCH_COLUMN_COUNT
    mean_reward = statistics.nonterminal_reward_sums * td.target_weight
    low, high = estimate.low, estimate.high
    for relative_change in relative_changes:
        reward_changes = np.zeros((node_count, column.max() + 1))
        reward_changes[np.arange(node_count), column[component]] = mean_reward * relative_change[component]
        effects = td.propagate(reward_changes)
        low = np.minimum(low, estimate.value - np.linalg.norm(np.minimum(effects, 0), axis=1))
        high = np.maximum(high, estimate.value + np.linalg.norm(np.maximum(effects, 0), axis=1))
    return estimate._replace(low=low, high=high)


def _compute_poisson_limits(counts: FloatArray, level: float) -> FloatArray:
    """Return the exact lower and upper limits of the mean of each count, with shape (2, len(counts))."""
    # A fractional weight must not count as less than one event, whose lower limit would be almost 0.
    event_counts = np.maximum(counts, 1)
    low = gammaincinv(event_counts, (1 - level) / 2) * counts / event_counts
    return np.array([low, gammaincinv(counts + 1, (1 + level) / 2)])


def _label_components(transitions: COOMatrix, node_count: int) -> IntArray:
    graph = coo_array((transitions.data, (transitions.row, transitions.column)), (node_count, node_count))
    _, component = connected_components(graph, connection="strong")
    return component
