"""The result of `estimate` with `removal=True`: the removal effect of each channel.

A *channel* is a state or, with `history`, all the states that have the same current label. Its removal effect
is the fraction of the *start value*, the expected return of an episode, that is lost if entering the channel
ends the episode with no further reward.

- `auto` and batch TD compute the effects in the empirical Markov chain of the log (`removal_chain`), and
  their variances in one more pass (`removal_influence`).
- Monte Carlo computes the effects and their variances from the logged returns (`removal_returns`).

`removal_intervals` computes the limits.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.errors import InputError
from stateworth.estimation.bellman_system import solve_bellman_system
from stateworth.estimation.findings import collect_findings, format_labels
from stateworth.estimation.inputs import EstimationInput, EstimationSettings, load_estimation_input
from stateworth.estimation.removal_chain import ChannelIndex, build_channel_index, solve_removed_chains
from stateworth.estimation.removal_influence import (
    InfluenceModel,
    InfluenceMoments,
    compute_influence_moments,
)
from stateworth.estimation.removal_intervals import compute_effect_limits
from stateworth.estimation.removal_returns import average_lost_returns
from stateworth.estimation.result_tables import build_labeled_table, build_overall_table
from stateworth.estimation.sufficient_statistics import SufficientStatistics, compute_sufficient_statistics
from stateworth.estimation.tabular import TabularFit
from stateworth.logs.clusters import group_by_cluster
from stateworth.logs.options import LogOptions
from stateworth.messages import format_argument, format_count, format_estimate
from stateworth.methods.base import Method
from stateworth.numerics.arrays import divide_or_default
from stateworth.numerics.intervals import MIN_DOF, IntervalEstimate, SamplingError
from stateworth.results.base import Finding
from stateworth.results.estimate import Estimate
from stateworth.results.removal import RemovalEffects

# The limit on states * channels of a group. Each of the few matrices of that size takes 200 MB.
MAX_MATRIX_CELL_COUNT = 5000**2

# Relative to the range of the rewards. A smaller start value is rounding error.
_START_VALUE_TOLERANCE = 1e-12

_NOT_MARKOV_ADVICE = (
    "The removal effects and their intervals are those of the Markov chain, so they can differ from the "
    "effects on the logged episodes. For the latter, use `method='mc'`. For a more accurate chain, add "
    "previous states with `history`."
)


class _Effects(NamedTuple):
    """The removal effects before their limits are computed. Each array has one element per channel.

    Attributes:
        value: The effect, or NaN if the log does not determine the value of the channel.
        moments: The moments of the influences on `value`.
        allowance: The most that imputed state values can change `value`.
    """

    value: FloatArray
    moments: InfluenceMoments
    allowance: FloatArray


def estimate_removal_effects(
    source: object, options: LogOptions, settings: EstimationSettings, method: Method
) -> Estimate:
    """Estimate the removal effect of each channel of the log `source`.

    Raises:
        InputError: If the log cannot be read, has too many states or has censored rewards, or if
            `method`, `horizon` or `player` leaves the effects undefined.
    """
    _validate_arguments(options, settings, method)
    inputs = load_estimation_input(source, options, settings, with_actions=False)
    if inputs.censoring is not None and inputs.log.reward_unit:
        raise InputError(
            "`removal` cannot be combined with `elapsed` in a log that has unfinished episodes, because an "
            "unfinished wait has no next state in the Markov chain. If the episodes have in fact ended, "
            "specify that with `complete`. For the effects among the finished episodes only, which are the "
            "shorter ones, use `cut_off='drop'`."
        )
    inputs = replace(inputs, dataset=group_by_cluster(inputs.dataset))
    log, group_column_count = inputs.log, inputs.group_labels.width

    # The states are sorted by group and current label, so each run of equal labels is one channel.
    current_labels = log.states[:, : group_column_count + len(log.schema.state)]
    state_channel = (
        current_labels.select(pl.struct(pl.all()).rle_id()).to_series().to_numpy().astype(np.int64)
    )
    channels = build_channel_index(state_channel, inputs.dataset.state_group)
    uses_chain = "td" in method.batch_targets
    if uses_chain:
        _check_matrix_size(channels)

    fit = inputs.fit_values(method)
    has_zero_start = _find_zero_start_values(fit, len(log.states))
    with np.errstate(all="ignore"):  # The effects of a group whose start value is 0 become null.
        effects = (_estimate_from_chain if uses_chain else _estimate_from_returns)(inputs, fit, channels)
        effect, low, high = _add_limits(effects, fit, channels, has_zero_start, inputs.level)
    effect_sums = np.bincount(channels.group, np.nan_to_num(effect))
    share = divide_or_default(effect, effect_sums[channels.group], np.nan)

    labels = current_labels[np.flatnonzero(np.diff(state_channel, prepend=-1))]
    table = build_labeled_table(labels, {"removal_effect": effect, "low": low, "high": high, "share": share})
    label_columns = table.columns[: labels.width]
    state_findings = (
        replace(finding, advice=_NOT_MARKOV_ADVICE) if finding.kind == "not-markov" else finding
        for finding in collect_findings(fit, log.states, inputs.truncation_mode)
    )
    return RemovalEffects(
        command="estimate",
        title="Removal effect of each state",
        summary=tuple(_describe_effects(inputs, method, fit, labels, IntervalEstimate(effect, low, high))),
        findings=(*log.findings, *_report_zero_start_values(has_zero_start), *fit.findings, *state_findings),
        table=table,
        overall=build_overall_table(inputs.group_labels, fit),
        state_columns=tuple(label_columns[group_column_count:]),
        group_columns=tuple(label_columns[:group_column_count]),
        level=inputs.level,
        reading=log.description,
    )


def _validate_arguments(options: LogOptions, settings: EstimationSettings, method: Method) -> None:
    if not method.batch_targets:
        raise InputError(
            f"{format_argument('method', method.label)} cannot estimate removal effects, because it keeps "
            "neither transitions nor returns. With `removal`, use 'auto', 'batch-td' or 'mc'."
        )
    if settings.horizon is not None:
        raise InputError(
            "`removal` cannot be combined with `horizon`, because a removal effect is a fraction of the "
            "return of a whole episode. To give late rewards less weight, use a `gamma` below 1."
        )
    if options.player:
        raise InputError(
            "`removal` cannot be combined with `player`, because one player's loss is the other's gain, so "
            "no fraction of the start value is lost."
        )


def _check_matrix_size(channels: ChannelIndex) -> None:
    state_count, column_count = len(channels.state_channel), channels.column_count
    if state_count * column_count > MAX_MATRIX_CELL_COUNT:
        raise InputError(
            f"The log has too many states for the Markov chain of `removal`. Its {state_count:,} states, "
            f"times the {column_count:,} that are removed in turn, exceed the limit of "
            f"{MAX_MATRIX_CELL_COUNT:,}. Use `method='mc'`, which has no limit, or merge rare states."
        )


def _find_zero_start_values(fit: TabularFit, state_count: int) -> BoolArray:
    """Return whether each group's start value is 0 or, if its rewards have both signs, could be 0."""
    value, low, high = (array[state_count:] for array in (fit.value, fit.low, fit.high))
    is_zero = abs(value) <= _START_VALUE_TOLERANCE * fit.statistics.td_targets.reward_scale
    return is_zero | ((low <= 0) & (high >= 0) & ~_has_one_reward_sign(fit))


def _has_one_reward_sign(fit: TabularFit) -> BoolArray:
    """Return whether the rewards of each group are all non-negative or all non-positive."""
    return (fit.statistics.feasible_range == 0).any(axis=0)


def _compute_relative_start_error(fit: TabularFit, state_count: int) -> SamplingError:
    """Return the error of each group's start value, divided by that value."""
    assert fit.sampling_error is not None
    value, variance, cumulant_ratio, dof = (array[state_count:] for array in (fit.value, *fit.sampling_error))
    return SamplingError(variance / value**2, cumulant_ratio / value, dof)


def _estimate_from_chain(inputs: EstimationInput, fit: TabularFit, channels: ChannelIndex) -> _Effects:
    statistics, dataset, group = fit.statistics, inputs.dataset, channels.group
    if inputs.censoring is not None:
        dataset = group_by_cluster(inputs.censoring.imputed)
        statistics = compute_sufficient_statistics(
            dataset, inputs.gamma, "continue", is_first_visit=False, count_transitions=True
        )
    states, starts = slice(dataset.state_count), slice(dataset.state_count, None)
    solution = solve_bellman_system(statistics.td_targets, dataset.node_group)
    chains, visits = solve_removed_chains(statistics.td_targets.bootstrap_weights, solution, channels)

    def sum_on_entry(node_values: FloatArray) -> FloatArray:
        """Return the discounted mean of `node_values` at the state where each channel is first entered."""
        return np.bincount(channels.state_channel, chains.entry_probability * node_values[states])

    start_value = solution.value[starts]
    effect = sum_on_entry(solution.value) / start_value[group]
    weight_per_visit = solution.target_weight / start_value[dataset.node_group]
    model = InfluenceModel(
        value=solution.value,
        step_weight=visits * weight_per_visit,
        removed_value=chains.value,
        removed_step_weight=np.multiply(chains.visits, weight_per_visit[:, None], out=chains.visits),
        state_column=channels.column[channels.state_channel].astype(np.int32),
        state_group=dataset.state_group,
        group_offsets=channels.group_offsets,
        effect=effect,
        episode_counts=statistics.episode_counts[starts],
        relative_variance=_compute_relative_start_error(fit, dataset.state_count).variance,
    )
    moments = compute_influence_moments(dataset, model, inputs.gamma, inputs.truncation_mode, inputs.seed)
    if inputs.censoring is not None:
        inflation = _compute_imputation_inflation(fit.statistics, dataset.node_group)[group]
        moments = InfluenceMoments(
            moments.squares * inflation, moments.cubes * inflation**1.5, moments.products * inflation
        )

    # The true value of an imputed state may be anywhere in the range of the observed returns.
    lost_imputed_weight = sum_on_entry(solution.imputed_weight)
    kept_imputed_weight = solution.imputed_weight[starts][group] - lost_imputed_weight
    relative_range = (np.ptp(statistics.observed_range, axis=0) / abs(start_value))[group]
    allowance = (abs(1 - effect) * lost_imputed_weight + abs(effect * kept_imputed_weight)) * relative_range
    is_determined = np.bincount(channels.state_channel, solution.is_determined[states]) > 0
    return _Effects(np.where(is_determined, effect, np.nan), moments, allowance)


def _compute_imputation_inflation(statistics: SufficientStatistics, node_group: IntArray) -> FloatArray:
    """Return each group's ratio of the true variance to a variance that treats imputed steps as observed.

    If the fraction f of a state's steps is imputed at random from the others, it is 1 / (1 - f) + f (Rao and
    Shao, 1992). Here f is the mean of that fraction over the group's censored waits.
    """
    censored_counts, visit_counts = statistics.truncation_counts, statistics.visit_counts
    censored_counts = np.where(censored_counts < visit_counts, censored_counts, 0)
    sums = np.bincount(node_group, censored_counts * divide_or_default(censored_counts, visit_counts))
    f = divide_or_default(sums, np.bincount(node_group, censored_counts))
    return 1 / (1 - f) + f


def _estimate_from_returns(inputs: EstimationInput, fit: TabularFit, channels: ChannelIndex) -> _Effects:
    dataset, statistics = inputs.dataset, fit.statistics
    truncated_count = float(statistics.truncation_counts.sum())
    if inputs.truncation_mode == "continue" and truncated_count:
        raise InputError(
            "Monte Carlo removal effects need complete returns, but the log has "
            f"{format_count(truncated_count, 'truncated episode')}. Use `method='auto'`, whose Markov chain "
            "continues them. If these episodes terminated, use `cut_off='end'`."
        )
    episode_counts = statistics.episode_counts[dataset.state_count :]
    effect, moments = average_lost_returns(
        dataset, channels, episode_counts, inputs.gamma, inputs.truncation_mode
    )
    is_visited = np.bincount(channels.state_channel, statistics.visit_counts[: dataset.state_count]) > 0
    return _Effects(np.where(is_visited, effect, np.nan), moments, np.zeros(len(effect)))


def _add_limits(
    effects: _Effects, fit: TabularFit, channels: ChannelIndex, has_zero_start: BoolArray, level: float
) -> IntervalEstimate:
    """Return `effects` with their limits. The effects of a group with no usable start value are NaN."""
    statistics, group, state_count = fit.statistics, channels.group, len(channels.state_channel)
    node_counts = (
        statistics.episode_counts if statistics.cluster_counts is None else statistics.cluster_counts
    )
    unit_counts = node_counts[state_count:]
    is_proportion = _has_one_reward_sign(fit)[group]
    start_error = SamplingError(*(array[group] for array in _compute_relative_start_error(fit, state_count)))
    start_error = start_error._replace(dof=np.minimum(start_error.dof, unit_counts[group] - 1))

    # If few clusters visit a channel, one more cluster could change its effect by 1 / (the cluster count). If
    # all of them do, the sandwich variance shows how they differ, and one episode is the smallest change.
    visitor_counts = np.zeros(len(group))
    np.maximum.at(visitor_counts, channels.state_channel, node_counts[:state_count])
    visitor_fraction = visitor_counts / unit_counts[group]
    episode_counts = statistics.episode_counts[state_count:][group]
    sample_sizes = 1 / ((1 - visitor_fraction) / unit_counts[group] + visitor_fraction / episode_counts)
    low, high = compute_effect_limits(
        effects.value, effects.moments, start_error, sample_sizes, is_proportion, level
    )

    is_unbounded = np.isinf([fit.low, fit.high])[:, state_count:].any(axis=0) | (unit_counts <= MIN_DOF)
    if fit.extrapolation is not None:
        is_unbounded |= fit.extrapolation.drift_sides.any(axis=0)
    allowance = np.where(is_unbounded[group], np.inf, effects.allowance)
    estimate = np.array([effects.value, low - allowance, high + allowance])
    estimate = np.where(is_proportion, estimate.clip(0, 1), estimate) + 0.0  # Adding 0 converts -0.0 to 0.0.
    is_null = has_zero_start | np.isnan(fit.value[state_count:])
    return IntervalEstimate(*np.where(is_null[group], np.nan, estimate))


def _report_zero_start_values(has_zero_start: BoolArray) -> Iterator[Finding]:
    if group_count := int(has_zero_start.sum()):
        scope = f" in {format_count(group_count, 'group')}" if len(has_zero_start) > 1 else ""
        yield Finding(
            "zero-start-value",
            f"The expected return of an episode does not differ significantly from 0{scope}. A removal "
            "effect is a fraction of that return, so the effects are null.",
            "Log more episodes. If `reward` combines gains and costs, attribute each of them separately.",
            group_count,
        )


def _describe_effects(
    inputs: EstimationInput, method: Method, fit: TabularFit, labels: pl.DataFrame, effects: IntervalEstimate
) -> Iterator[str]:
    """Yield the largest effect, the definition of an effect, and the method."""
    log = inputs.log
    if np.isnan(effects.value).all():
        yield "The removal effects could not be estimated."
    else:
        index = int(np.nanargmax(effects.value))
        value, low, high = (array[index] for array in effects)
        estimate = format_estimate(value, low, high, inputs.level)
        yield f"State {format_labels(labels.row(index))} has the largest removal effect: {estimate}."

    start_value = ""
    if inputs.dataset.group_count == 1:
        estimate = format_estimate(fit.value[-1], fit.low[-1], fit.high[-1], inputs.level, log.reward_unit)
        start_value = f" That expected return is {estimate}."
    yield (
        "A removal effect is the fraction of an episode's expected return that is lost if entering the state "
        f"ends the episode.{start_value}"
    )
    episodes = format_count(float(fit.statistics.episode_counts[len(log.states) :].sum()), "episode")
    model = "the returns of"
    if "td" in method.batch_targets:
        model = f"a Markov chain of order {log.schema.history + 1} fitted to"
    yield f"Method: {method.label}, from {model} {episodes}, at gamma {inputs.gamma:g}."
