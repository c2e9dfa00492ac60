"""Values of the next N steps, and their confidence intervals.

`horizon_model` gives the batch TD values, and `horizon_returns` the Monte Carlo targets. The variances, the
Markov test and the limits are then computed as for whole episodes. `horizon_starts` improves the values of
the start nodes. The package docstring defines nodes.
"""

from dataclasses import replace
from functools import partial
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from stateworth.array_types import FloatArray, IntArray
from stateworth.episodes import Episodes, TruncationMode, apply_truncation_mode
from stateworth.errors import InputError
from stateworth.estimation.bellman_system import BellmanSolution
from stateworth.estimation.calibration import (
    HORIZON_OPERATION_BUDGET,
    MIN_EXTRAPOLATED_WEIGHT,
)
from stateworth.estimation.drift_test import run_drift_test
from stateworth.estimation.extrapolation import Extrapolation, apply_trend_bounds, apply_worst_case_bounds
from stateworth.estimation.horizon_model import (
    NEGLIGIBLE_SURVIVAL,
    EmpiricalModel,
    HorizonSolution,
    add_product,
    build_empirical_model,
    build_td_requests,
    compute_mean_survival,
    iterate_influence,
    multiply_matrix,
    solve_horizon_values,
    sum_powers,
)
from stateworth.estimation.horizon_returns import (
    BootstrapPoints,
    EpisodeLengths,
    ReturnConfig,
    enumerate_bootstrap_points,
    measure_episode_lengths,
    replace_rewards_with_returns,
    sum_bootstrap_weights,
)
from stateworth.estimation.horizon_starts import apply_product_limit_estimate, use_observed_start_values
from stateworth.estimation.residuals import ResidualRequest, compute_residual_sums
from stateworth.estimation.sufficient_statistics import SufficientStatistics, compute_sufficient_statistics
from stateworth.estimation.tabular import (
    BatchEstimate,
    TabularFit,
    adjust_bounds,
    build_fit,
    fit_tabular_values,
)
from stateworth.estimation.variance import VarianceEstimate, estimate_variance, find_mostly_truncated_nodes
from stateworth.logs.clusters import group_by_cluster
from stateworth.logs.dataset import EpisodeDataset, PartitionLoader
from stateworth.messages import format_argument
from stateworth.methods.base import Method, TargetKind
from stateworth.numerics.arrays import divide_or_default
from stateworth.numerics.coo import COOMatrix, sum_matrices
from stateworth.numerics.intervals import IntervalEstimate, SamplingError


class _Problem(NamedTuple):
    dataset: EpisodeDataset
    gamma: float
    truncation_mode: TruncationMode
    horizon: int
    is_first_visit: bool
    points: BootstrapPoints


class _MonteCarloValues(NamedTuple):
    """The Monte Carlo values, the inputs of their targets, and the mean gamma^m of each bootstrap point."""

    bellman: BellmanSolution
    config: ReturnConfig
    point_weights: COOMatrix


@np.errstate(all="ignore")  # A value that overflows becomes null, and a finding reports it.
def fit_horizon_values(
    dataset: EpisodeDataset,
    method: Method,
    gamma: float,
    truncation_mode: TruncationMode,
    level: float,
    seed: int,
    horizon: int,
) -> TabularFit:
    """Estimate each node's expected return over `horizon` steps. See `fit_tabular_values` for the arguments.

    Raises:
        InputError: If `method` has a step size, or `horizon` needs too many steps of backward induction.
    """
    if not method.batch_targets:
        raise InputError(
            f"{format_argument('method', method.label)} cannot be combined with `horizon`, because its "
            "update rule keeps one value per state, and a horizon needs one for each number of remaining "
            "steps. Use 'auto', 'mc', 'batch-mc' or 'batch-td'."
        )
    dataset = group_by_cluster(dataset)
    lengths = measure_episode_lengths(dataset, truncation_mode)
    points = enumerate_bootstrap_points(lengths, horizon)
    problem = _Problem(dataset, gamma, truncation_mode, horizon, method.is_first_visit, points)
    needs_model = "td" in method.batch_targets or bool(lengths.max_truncated_length.any())
    statistics = compute_sufficient_statistics(
        dataset, gamma, truncation_mode, is_first_visit=method.is_first_visit, count_transitions=needs_model
    )
    model = build_empirical_model(statistics.td_targets, dataset.node_group, dataset.state_count)
    mean_survival = compute_mean_survival(model, horizon)
    covers_returns = horizon >= lengths.max_length or gamma**horizon < NEGLIGIBLE_SURVIVAL
    if covers_returns and len(mean_survival) <= horizon:  # The horizon then excludes no reward.
        fit = fit_tabular_values(dataset, method, gamma, truncation_mode, level, seed)
        return _replace_infinite_limits(fit, problem)

    td = solve_horizon_values(model, mean_survival, points, horizon) if needs_model else None
    mc, statistics = _average_returns(problem, statistics, td, lengths)
    estimates = _estimate_errors(problem, statistics, model, mc, td, seed)
    estimates = {kind: estimates[kind] for kind in method.batch_targets}
    fit, error = build_fit(dataset, statistics, estimates, level)
    if len(estimates) > 1:
        fit, error = use_observed_start_values(fit, error, estimates["mc"], dataset, level)
    max_truncated_length = np.zeros(dataset.group_count, np.int64)
    np.maximum.at(max_truncated_length, dataset.state_group, lengths.max_truncated_length)
    if td is not None:
        fit = _widen_for_drift(fit, problem, td.bellman, max_truncated_length, level)
    fit = replace(adjust_bounds(fit, error, dataset, level), horizon=horizon)
    if "mc" not in estimates:
        return fit
    return apply_product_limit_estimate(fit, dataset, max_truncated_length, gamma, level, seed, horizon)


@np.errstate(invalid="ignore")  # `sum_powers` evaluates 0 / 0 at gamma = 1, and discards the result.
def compute_feasible_range(
    statistics: SufficientStatistics, group: IntArray, gamma: float, step_count: FloatArray | float
) -> FloatArray:
    """Return the minimum and maximum return over `step_count` steps that the rewards of `group` allow."""
    nonterminal_reward, last_reward = statistics.reward_magnitudes[:, :, group]
    final_term = gamma ** (step_count - 1) * np.maximum(nonterminal_reward, last_reward)
    magnitudes = np.maximum(nonterminal_reward * sum_powers(gamma, step_count - 1) + final_term, last_reward)
    return magnitudes * [[-1], [1]] + 0.0  # Adding 0 converts -0.0 to 0.0.


def _replace_infinite_limits(fit: TabularFit, problem: _Problem) -> TabularFit:
    node_group = problem.dataset.node_group
    feasible_range = compute_feasible_range(fit.statistics, node_group, problem.gamma, problem.horizon)
    low, high = np.where(np.isinf([fit.low, fit.high]), feasible_range, [fit.low, fit.high])
    return replace(fit, low=low, high=high, horizon=problem.horizon)


def _average_returns(
    problem: _Problem, statistics: SufficientStatistics, td: HorizonSolution | None, lengths: EpisodeLengths
) -> tuple[_MonteCarloValues, SufficientStatistics]:
    """Return the Monte Carlo values, and `statistics` with the returns and the ranges of the horizon."""
    dataset, gamma, truncation_mode, horizon, is_first_visit, points = problem
    point_values, point_imputed = (
        np.zeros((2, 0)) if td is None else (td.point_values, td.point_imputed_weights)
    )
    window_length = min(horizon, lengths.max_length + 1)
    config = ReturnConfig(window_length, gamma ** np.arange(window_length + 1), points.offsets, point_values)
    loaders = [partial(_load_returns, load, truncation_mode, config) for load in dataset.partitions]
    returns = compute_sufficient_statistics(
        replace(dataset, partitions=loaders),
        0.0,
        "end",
        is_first_visit=is_first_visit,
        count_transitions=False,
    )
    targets, node_count = returns.mc_targets, len(dataset.node_group)
    row, point, weight = sum_bootstrap_weights(dataset, config, is_first_visit)
    target_weight = divide_or_default(np.ones(node_count), targets.target_count)
    imputed_sums = np.bincount(row, weight * point_imputed[point], node_count)
    bellman = BellmanSolution(
        value=targets.reward_sum * target_weight,
        imputed_weight=divide_or_default(imputed_sums, targets.target_count, 1.0),
        target_weight=target_weight,
        self_loop_weight=np.zeros(node_count),
        has_bootstrapping=len(row) > 0,
        propagate=np.copy,
    )

    # A bootstrap value counts with its feasible range, as a fraction of the range of a whole N-step return.
    feasible_range = compute_feasible_range(statistics, np.arange(dataset.group_count), gamma, horizon)
    point_group = dataset.state_group[points.state]
    point_range = compute_feasible_range(
        statistics, point_group, gamma, horizon - 1.0 * points.observed_steps
    )
    point_fraction = np.nan_to_num(point_range / feasible_range[:, point_group]).max(axis=0)
    weights = COOMatrix(row, points.state[point], weight * point_fraction[point])
    targets = targets._replace(
        reward_sum=targets.reward_sum - np.bincount(row, weight * point_values[point], node_count),
        bootstrap_weights=sum_matrices([weights], node_count),
    )
    statistics = replace(
        statistics, mc_targets=targets, observed_range=returns.observed_range, feasible_range=feasible_range
    )
    return _MonteCarloValues(bellman, config, COOMatrix(row, point, weight * target_weight[row])), statistics


def _load_returns(load: PartitionLoader, truncation_mode: TruncationMode, config: ReturnConfig) -> Episodes:
    episodes = apply_truncation_mode(load()._replace(cluster_hash=None), truncation_mode)
    return replace_rewards_with_returns(config, episodes)


def _estimate_errors(
    problem: _Problem,
    statistics: SufficientStatistics,
    model: EmpiricalModel,
    mc: _MonteCarloValues,
    td: HorizonSolution | None,
    seed: int,
) -> dict[TargetKind, BatchEstimate]:
    """Return the Monte Carlo values with their error, and also the batch TD values unless `td` is None."""
    dataset, gamma, truncation_mode, horizon, is_first_visit, points = problem
    node_group, mc_targets = dataset.node_group, statistics.mc_targets
    assign_returns = partial(replace_rewards_with_returns, mc.config)
    requests = [
        ResidualRequest(
            "mc", is_first_visit, mc.bellman.value, mc_targets.target_count, td is not None, assign_returns
        ),
        *([] if td is None else build_td_requests(model, td, gamma)),
    ]
    max_column_count = HORIZON_OPERATION_BUDGET // (horizon * len(requests[-1].value))
    mc_sums, *td_sums = compute_residual_sums(
        dataset, statistics, requests, gamma, truncation_mode, seed, horizon, max_column_count
    )
    no_nodes = np.zeros(len(node_group), bool)
    estimate_mc_variance = partial(
        estimate_variance, "mc", mc_targets, mc.bellman, mc_sums, node_group, no_nodes
    )
    if td is None:
        return {"mc": BatchEstimate(mc.bellman, estimate_mc_variance())}

    # A target that bootstraps after m steps inherits the influence on V_(N-m).
    row, point, weight = mc.point_weights
    k = horizon - points.observed_steps[point]
    order = np.argsort(k, kind="stable")
    row, last_state, weight = row[order], points.state[point[order]], weight[order]
    offsets = np.searchsorted(k[order], np.arange(1, horizon + 2))
    mc_influence = np.multiply(mc_sums.sketch, mc.bellman.target_weight[:, None], order="C")
    error_sums, count_sums = td_sums
    influences = iterate_influence(model, td, error_sums.sketch, count_sums.sketch, gamma, horizon)
    for entries, td_influence in zip(starmap(slice, pairwise(offsets)), influences, strict=True):
        add_product(COOMatrix(row[entries], last_state[entries], weight[entries]), td_influence, mc_influence)

    is_mostly_truncated = find_mostly_truncated_nodes(statistics) & (len(points.state) > 0)
    td_error = estimate_variance(
        "td", statistics.td_targets, td.bellman, error_sums, node_group, is_mostly_truncated, td_influence
    )
    weights = mc_targets.bootstrap_weights
    weights = weights._replace(data=weights.data * mc.bellman.target_weight[weights.row])
    mc_error = _add_bootstrap_error(estimate_mc_variance(mc_influence), td_error, weights)
    return {"mc": BatchEstimate(mc.bellman, mc_error), "td": BatchEstimate(td.bellman, td_error)}


def _add_bootstrap_error(mc: VarianceEstimate, td: VarianceEstimate, weights: COOMatrix) -> VarianceEstimate:
    """Return `mc` with the variance prior and the skewness of the bootstrap values, which have `weights`.

    The residual sketch contains neither the prior nor the skewness. They are added as if the errors of the
    bootstrap values were perfectly correlated.
    """
    td_variance, td_cumulant_ratio, _ = td.sampling_error
    prior_error = np.sqrt(np.maximum(td_variance - td.sandwich_variance, 0))
    variance, cumulant_ratio, dof = mc.sampling_error
    third_cumulant = variance * cumulant_ratio
    third_cumulant += multiply_matrix(weights, np.cbrt(td_variance * td_cumulant_ratio)) ** 3
    variance = variance + multiply_matrix(weights, prior_error) ** 2
    return mc._replace(
        sampling_error=SamplingError(variance, divide_or_default(third_cumulant, variance), dof)
    )


def _widen_for_drift(
    fit: TabularFit, problem: _Problem, td: BellmanSolution, max_truncated_length: IntArray, level: float
) -> TabularFit:
    """Apply the worst-case and trend bounds of `extrapolation` to groups with a large bootstrap weight."""
    dataset, statistics, node_group = problem.dataset, fit.statistics, problem.dataset.node_group
    weight = statistics.compute_bootstrapped_fraction(node_group)
    weight[weight < MIN_EXTRAPOLATED_WEIGHT] = 0
    if not weight.any():
        return fit
    drift = run_drift_test(dataset, statistics, td.value, max_truncated_length * (weight > 0), problem.gamma)
    unobserved_weight = weight * np.maximum(1 - max_truncated_length / problem.horizon, 0)
    if not (drift.rejected_sides.any() or unobserved_weight.any()):
        return fit
    extrapolation = Extrapolation(weight, max_truncated_length, drift.rejected_sides)
    estimate = IntervalEstimate(fit.value, fit.low, fit.high)
    estimate = apply_worst_case_bounds(estimate, statistics, drift.rejected_sides, node_group)
    unobserved = extrapolation._replace(weight=unobserved_weight)
    estimate = apply_trend_bounds(estimate, unobserved, drift, td, node_group, level)
    return replace(fit, low=estimate.low, high=estimate.high, extrapolation=extrapolation)
