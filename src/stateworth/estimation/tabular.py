"""Tabular state values and their confidence intervals. The package docstring lists the steps."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from stateworth import limits
from stateworth.array_types import BoolArray, FloatArray
from stateworth.engine.tabular.prediction import learn_from_episodes
from stateworth.episodes import TruncationMode, apply_truncation_mode
from stateworth.estimation.bellman_system import BellmanSolution, solve_bellman_system
from stateworth.estimation.drift_test import run_drift_test
from stateworth.estimation.extrapolation import (
    Extrapolation,
    apply_exit_rate_bounds,
    apply_trend_bounds,
    apply_worst_case_bounds,
    measure_extrapolation,
)
from stateworth.estimation.heavy_tails import compute_tail_allowance, estimate_tail_factors
from stateworth.estimation.markov_test import compare_estimators, run_markov_test
from stateworth.estimation.residuals import ResidualRequest, compute_residual_sums
from stateworth.estimation.shrinkage import combine_mc_and_td
from stateworth.estimation.sufficient_statistics import SufficientStatistics, compute_sufficient_statistics
from stateworth.estimation.variance import (
    VarianceEstimate,
    compute_limits,
    estimate_variance,
    find_mostly_truncated_nodes,
)
from stateworth.logs.clusters import group_by_cluster
from stateworth.logs.dataset import EpisodeDataset
from stateworth.methods.base import Method, TargetKind
from stateworth.numerics.arrays import divide_or_default
from stateworth.numerics.coo import select_entries
from stateworth.numerics.intervals import (
    MIN_DOF,
    IntervalEstimate,
    SamplingError,
)
from stateworth.results.base import Finding


@dataclass(frozen=True)
class TabularFit:
    """Estimates for each node: the states, followed by the start node of each group. NaN marks a null.

    Attributes:
        statistics: The sums over the episodes.
        value: The estimated expected return.
        low: The lower bound of its confidence interval.
        high: The upper bound.
        imputed_weight: The weight in `value` of the values imputed to states that the log does not identify.
        is_determined: Whether `imputed_weight` is small enough to report the value.
        sampling_error: The error of `value`, or of `mc` for `auto`. None for an incremental method.
        mc: The every-visit Monte Carlo value. Only `auto` sets this and the following attributes.
        td: The batch TD value.
        mc_weight: The weight of `mc` in `value`.
        markov_z_squared: The squared z-score of `mc - td` where the Markov test reports a state, or else 0.
        findings: Diagnostics that the fitting procedure itself reports, for any method.
        extrapolation: How far each group extrapolates beyond its longest episodes. None if no group does.
        horizon: The number of steps whose rewards count, or None for the whole episode.
    """

    statistics: SufficientStatistics
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    imputed_weight: np.ndarray
    is_determined: np.ndarray
    sampling_error: SamplingError | None = None
    mc: np.ndarray | None = None
    td: np.ndarray | None = None
    mc_weight: np.ndarray | None = None
    markov_z_squared: np.ndarray | None = None
    findings: tuple[Finding, ...] = ()
    extrapolation: Extrapolation | None = None
    horizon: int | None = None


class BatchEstimate(NamedTuple):
    """The values of Monte Carlo or of batch TD, and their error."""

    solution: BellmanSolution
    error: VarianceEstimate


@np.errstate(all="ignore")  # A value that overflows becomes null, and a finding reports it.
def fit_tabular_values(
    dataset: EpisodeDataset,
    method: Method,
    gamma: float,
    truncation_mode: TruncationMode = "continue",
    level: float = 0.95,
    seed: int = 0,
) -> TabularFit:
    """Estimate the value of every node of `dataset`.

    Args:
        dataset: The episodes.
        method: A prediction method. If it has no `batch_targets`, it learns from the episodes in order.
        gamma: The discount factor.
        truncation_mode: How to handle truncated episodes.
        level: The confidence level of the intervals.
        seed: The seed of the residual sketch.

    Returns:
        The values, with intervals if `method` has `batch_targets`.
    """
    if not method.batch_targets:
        return _fit_incrementally(dataset, method, gamma, truncation_mode)

    dataset = group_by_cluster(dataset)
    statistics = compute_sufficient_statistics(
        dataset,
        gamma,
        truncation_mode,
        is_first_visit=method.is_first_visit,
        count_transitions="td" in method.batch_targets,
    )
    estimates = _fit_batch_estimators(dataset, statistics, method, gamma, truncation_mode, seed)
    fit, error = build_fit(dataset, statistics, estimates, level)
    if truncation_mode == "continue":
        td_solution = estimates["td"].solution if "td" in estimates else None
        fit = _widen_for_extrapolation(fit, dataset, td_solution, gamma, level)
    return adjust_bounds(fit, error, dataset, level)


def _fit_batch_estimators(
    dataset: EpisodeDataset,
    statistics: SufficientStatistics,
    method: Method,
    gamma: float,
    truncation_mode: TruncationMode,
    seed: int,
) -> dict[TargetKind, BatchEstimate]:
    """Compute the values and the error of each estimator in `method.batch_targets`."""
    node_group = dataset.node_group
    solutions = {
        kind: solve_bellman_system(statistics.get_targets(kind), node_group) for kind in method.batch_targets
    }
    requests = [
        ResidualRequest(
            target_kind=kind,
            is_first_visit=method.is_first_visit,
            value=solution.value,
            target_count=statistics.get_targets(kind).target_count,
            needs_sketch="td" in solutions or solution.has_bootstrapping,
        )
        for kind, solution in solutions.items()
    ]
    residual_sums = compute_residual_sums(dataset, statistics, requests, gamma, truncation_mode, seed)

    # The other truncation modes do not bootstrap from the state at which an episode is truncated.
    is_mostly_truncated = find_mostly_truncated_nodes(statistics) & (truncation_mode == "continue")
    estimates = {}
    for kind, solution in solutions.items():
        targets = statistics.get_targets(kind)
        # Popping releases each sketch as soon as it has been used.
        error = estimate_variance(
            kind, targets, solution, residual_sums.pop(0), node_group, is_mostly_truncated
        )
        estimates[kind] = BatchEstimate(solution, error)
    return estimates


def build_fit(
    dataset: EpisodeDataset,
    statistics: SufficientStatistics,
    estimates: dict[TargetKind, BatchEstimate],
    level: float,
) -> tuple[TabularFit, SamplingError]:
    """Return the fit of one estimator or the combination of both, before `adjust_bounds`, and its error."""
    if len(estimates) > 1:
        return _build_combined_fit(dataset, statistics, estimates["mc"], estimates["td"], level)
    (estimate,) = estimates.values()
    return _build_single_fit(statistics, estimate, level), estimate.error.sampling_error


def _build_single_fit(statistics: SufficientStatistics, estimate: BatchEstimate, level: float) -> TabularFit:
    solution = estimate.solution
    error = estimate.error
    low, high = compute_limits(solution.value, error.sampling_error, error.observed_cumulant_ratio, level)
    return TabularFit(
        statistics=statistics,
        value=solution.value,
        low=low,
        high=high,
        imputed_weight=solution.imputed_weight,
        is_determined=solution.is_determined,
        sampling_error=estimate.error.sampling_error,
    )


def _build_combined_fit(
    dataset: EpisodeDataset,
    statistics: SufficientStatistics,
    mc: BatchEstimate,
    td: BatchEstimate,
    level: float,
) -> tuple[TabularFit, SamplingError]:
    """Return the combination of `mc` and `td`, and its error.

    If only one of the estimators determines a value, that estimator is used alone.
    """
    node_group = dataset.node_group
    is_mc_determined = mc.solution.is_determined
    is_td_determined = td.solution.is_determined
    is_combined = is_mc_determined & is_td_determined
    is_state = np.arange(len(node_group)) < dataset.state_count

    mc_error, td_error = mc.error.sampling_error, td.error.sampling_error
    difference = mc.solution.value - td.solution.value
    comparison = compare_estimators(difference, mc.error, td.error, is_combined & is_state)
    shrinkage = combine_mc_and_td(comparison, mc_error, td_error, statistics, node_group)
    markov_z_squared = run_markov_test(comparison, mc.error, td.error, node_group)
    del comparison  # Its arrays have one element per node, and are no longer needed.

    mc_weight = np.where(is_combined, shrinkage.mc_weight, is_mc_determined)
    value = td.solution.value + mc_weight * difference
    single_error = _select_sampling_error(is_mc_determined, mc_error, td_error)
    sampling_error = _select_sampling_error(is_combined, shrinkage.sampling_error, single_error)
    observed_ratio = mc_weight * mc.error.observed_cumulant_ratio
    observed_ratio += (1 - mc_weight) * td.error.observed_cumulant_ratio
    low, high = compute_limits(value, sampling_error, observed_ratio, level)
    imputed_weight_difference = mc.solution.imputed_weight - td.solution.imputed_weight
    fit = TabularFit(
        statistics=statistics,
        value=value,
        low=low + np.minimum(shrinkage.bias_allowance, 0),
        high=high + np.maximum(shrinkage.bias_allowance, 0),
        imputed_weight=td.solution.imputed_weight + mc_weight * imputed_weight_difference,
        is_determined=is_mc_determined | is_td_determined,
        sampling_error=mc_error,
        mc=_mask_invalid(mc.solution.value, is_mc_determined),
        td=_mask_invalid(td.solution.value, is_td_determined),
        mc_weight=mc_weight,
        markov_z_squared=markov_z_squared,
    )
    return fit, sampling_error


def _select_sampling_error(mask: BoolArray, if_true: SamplingError, if_false: SamplingError) -> SamplingError:
    return SamplingError(
        variance=np.where(mask, if_true.variance, if_false.variance),
        cumulant_ratio=np.where(mask, if_true.cumulant_ratio, if_false.cumulant_ratio),
        dof=np.where(mask, if_true.dof, if_false.dof),
    )


def _widen_for_extrapolation(
    fit: TabularFit, dataset: EpisodeDataset, td: BellmanSolution | None, gamma: float, level: float
) -> TabularFit:
    """Apply the limits of `extrapolation` to `fit`. `td` is the batch TD solution, if the method has one."""
    statistics, node_group = fit.statistics, dataset.node_group
    extrapolation = measure_extrapolation(dataset, statistics, gamma)
    if extrapolation is None:
        return fit
    if td is None:
        statistics = compute_sufficient_statistics(
            dataset, gamma, "continue", is_first_visit=False, count_transitions=True
        )
        td = solve_bellman_system(statistics.td_targets, node_group)

    is_extrapolated = extrapolation.weight > 0
    step_limits = extrapolation.max_truncated_length * is_extrapolated
    drift = run_drift_test(dataset, statistics, td.value, step_limits, gamma)
    estimate = IntervalEstimate(fit.value, fit.low, fit.high)
    estimate = apply_worst_case_bounds(estimate, fit.statistics, drift.rejected_sides, node_group)
    estimate = apply_trend_bounds(estimate, extrapolation, drift, td, node_group, level)
    estimate = apply_exit_rate_bounds(estimate, statistics, td, is_extrapolated[node_group], gamma, level)
    extrapolation = extrapolation._replace(drift_sides=drift.rejected_sides)
    return replace(fit, low=estimate.low, high=estimate.high, extrapolation=extrapolation)


def compute_tail_factors(statistics: SufficientStatistics, dataset: EpisodeDataset) -> FloatArray:
    """Return the factors of `heavy_tails` for the lower and the upper reward tail of each group."""
    mean_reward = divide_or_default(
        np.bincount(dataset.node_group, statistics.td_targets.reward_sum),
        np.bincount(dataset.state_group, statistics.visit_counts[: dataset.state_count]),
    )
    return estimate_tail_factors(statistics.extreme_rewards, mean_reward)


def adjust_bounds(fit: TabularFit, error: SamplingError, dataset: EpisodeDataset, level: float) -> TabularFit:
    """Widen the intervals for heavy tails, few clusters and imputed values, clip them, and set the nulls."""
    statistics, node_group = fit.statistics, dataset.node_group
    tail_factors = compute_tail_factors(statistics, dataset)
    tail_allowance = compute_tail_allowance(error, tail_factors, statistics.episode_counts, node_group, level)
    low, high = fit.low + np.minimum(tail_allowance, 0), fit.high + np.maximum(tail_allowance, 0)

    if statistics.cluster_counts is not None:
        has_too_few_clusters = statistics.cluster_counts[dataset.state_count :][node_group] <= MIN_DOF
        low[has_too_few_clusters], high[has_too_few_clusters] = -np.inf, np.inf

    # The true value of an imputed state may be anywhere in the range of the observed returns.
    min_observed, max_observed = statistics.observed_range[:, node_group]
    min_feasible, max_feasible = statistics.feasible_range[:, node_group]
    min_limit, max_limit = (statistics.feasible_range * tail_factors)[:, node_group]
    value = np.clip(_mask_invalid(fit.value, fit.is_determined), min_feasible, max_feasible)
    low = np.clip(low - fit.imputed_weight * np.maximum(value - min_observed, 0), min_limit, value)
    high = np.clip(high + fit.imputed_weight * np.maximum(max_observed - value, 0), value, max_limit)
    # If every reward is 0, the log gives no scale for an interval.
    has_interval = fit.is_determined & statistics.observed_range.any()
    low, high = np.where(has_interval, [low, high], np.nan)
    return replace(fit, value=value, low=low, high=high)


def _fit_incrementally(
    dataset: EpisodeDataset, method: Method, gamma: float, truncation_mode: TruncationMode
) -> TabularFit:
    """Apply the update rule of `method` to each step in order.

    The error of the result depends on that order, so there are no intervals.
    """
    statistics = compute_sufficient_statistics(
        dataset, gamma, truncation_mode, is_first_visit=False, count_transitions=True
    )
    # Batch TD shows which values the log determines.
    batch_td = solve_bellman_system(statistics.td_targets, dataset.node_group)

    partitions = (apply_truncation_mode(load(), truncation_mode) for load in dataset.partitions)
    state_values = learn_from_episodes(method, partitions, _get_labels_or_count(dataset, method), gamma)

    # The value of a start node is the mean value of the first states of its episodes.
    value = np.concatenate([state_values, np.zeros(dataset.group_count)])
    transitions = statistics.td_targets.bootstrap_weights
    starts = select_entries(transitions, transitions.row >= dataset.state_count)
    np.add.at(value, starts.row, value[starts.column] * starts.data / statistics.visit_counts[starts.row])

    divergence_threshold = limits.DIVERGENCE_RATIO * statistics.mc_targets.reward_scale.max(initial=1)
    value[abs(value) > divergence_threshold] = np.nan
    null_bound = np.full(len(value), np.nan)
    return TabularFit(
        statistics=statistics,
        value=_mask_invalid(value, batch_td.is_determined),
        low=null_bound,
        high=null_bound,
        imputed_weight=batch_td.imputed_weight,
        is_determined=batch_td.is_determined,
    )


def _get_labels_or_count(dataset: EpisodeDataset, method: Method) -> list[object] | int:
    """Return the state labels if `method` has an initial value for each state, or else the state count."""
    if dataset.state_labels is None or isinstance(method.initial, float):
        return dataset.state_count
    return [row[0] if len(row) == 1 else row for row in dataset.state_labels.rows()]


def _mask_invalid(values: FloatArray, is_valid: BoolArray) -> FloatArray:
    """Return `values` with NaN where `is_valid` is false or the value is infinite."""
    return np.where(is_valid & np.isfinite(values), values, np.nan)
