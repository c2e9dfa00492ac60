"""Confidence limits and findings for values that extrapolate beyond the durations that a log observes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from stateworth.array_types import BoolArray, FloatArray
from stateworth.errors import InputError
from stateworth.estimation.calibration import MIN_EPISODE_COUNT
from stateworth.estimation.censoring import CensoringAdjustment
from stateworth.estimation.findings import check_drift, make_state_finding
from stateworth.estimation.sufficient_statistics import SufficientStatistics, compute_sufficient_statistics
from stateworth.estimation.tabular import TabularFit
from stateworth.messages import format_list
from stateworth.numerics.arrays import divide_or_default
from stateworth.results.base import Finding

# The interval allows for the extrapolated part of a value to be anywhere from 0 to this multiple of its
# estimate, which assumes a constant hazard rate. Heuristic: the lognormal waits of benchmarks/open_cases.py.
MAX_EXTRAPOLATION_RATIO = 3.0

# Age weights remove only part of the bias from waits that are correlated within an episode: they are
# truncated, constant during a wait, and cannot represent ages beyond the log. The interval allows for a
# remaining bias of this multiple of the removed bias. Heuristic: the correlated scenarios of that benchmark.
MAX_AGE_BIAS_RATIO = 2.0

# If the extrapolated fraction of a value exceeds `MAX_BOUNDED_FRACTION`, the limit farther from 0 is
# infinite. If it exceeds `MAX_REPORTED_FRACTION`, the value is null. Heuristic.
MAX_BOUNDED_FRACTION = 0.2
MAX_REPORTED_FRACTION = 0.5

_LONG_WAIT_MESSAGE = (
    f"In {{states}}, more than {MAX_BOUNDED_FRACTION:.0%} of the value comes from waiting times longer "
    "than any in the log, because the longest waits had not ended when the log was exported. The "
    f"interval is therefore unbounded, and above {MAX_REPORTED_FRACTION:.0%} the value is null."
)
_ADVICE = "Export the log again when more episodes have finished, or include older episodes."


def bound_censored_fit(
    fit: TabularFit, censoring: CensoringAdjustment, labels: pl.DataFrame, gamma: float
) -> TabularFit:
    """Return `fit` with the statistics of the original episodes, and limits that allow for extrapolation.

    Args:
        fit: The estimates from the adjusted episodes of `censoring`.
        censoring: The adjustment.
        labels: One row of labels for each state.
        gamma: The discount factor.
    """
    dataset, sign = censoring.original, censoring.sign
    statistics = compute_sufficient_statistics(
        dataset, gamma, "continue", is_first_visit=False, count_transitions=True
    )
    extrapolated = append_start_means(_compute_extrapolated_value(censoring), statistics)
    age_bias = MAX_AGE_BIAS_RATIO * append_start_means(censoring.age_correction, statistics)

    # `time`, `shortest` and `longest` are non-negative durations, even if the rewards are negated times.
    time = np.maximum(sign * fit.value, 0)
    shortest, longest = (fit.low, fit.high) if sign > 0 else (-fit.high, -fit.low)
    shortest = np.clip(shortest - extrapolated + np.minimum(age_bias, 0), 0, time)
    longest = longest + (MAX_EXTRAPOLATION_RATIO - 1) * extrapolated + np.maximum(age_bias, 0)
    longest = np.maximum(longest, time)

    fraction = np.where(np.isnan(time), 0, divide_or_default(extrapolated, time))
    is_null = fraction > MAX_REPORTED_FRACTION
    has_long_waits = fraction > MAX_BOUNDED_FRACTION
    has_long_episodes = _find_unsupported_nodes(fit, censoring) & (time > 0)
    longest[(has_long_waits | has_long_episodes) & ~np.isnan(longest)] = np.inf

    estimates = (time, shortest, longest) if sign > 0 else (0 - time, 0 - longest, 0 - shortest)
    findings = (
        *report_long_waits(has_long_waits, fraction, labels, _LONG_WAIT_MESSAGE),
        *_report_long_episodes(has_long_episodes, censoring, labels),
    )
    return replace_estimates(fit, statistics, estimates, is_null, findings)


def replace_estimates(
    fit: TabularFit,
    statistics: SufficientStatistics,
    estimates: Sequence[FloatArray],
    is_null: BoolArray,
    findings: Sequence[Finding],
) -> TabularFit:
    """Return `fit` with the value, low and high of `estimates`, or NaN where `is_null`, and `findings`."""
    value, low, high = np.where(is_null, np.nan, estimates)
    return replace(
        fit,
        statistics=statistics,
        value=value,
        low=low,
        high=high,
        is_determined=fit.is_determined & ~is_null,
        mc=None if fit.mc is None else np.where(is_null, np.nan, fit.mc),
        td=None if fit.td is None else np.where(is_null, np.nan, fit.td),
        findings=(*findings, *fit.findings),
    )


def report_censored_drift(fit: TabularFit) -> TabularFit:
    """Return `fit` with its drift as a finding that advises a longer log, and not `horizon`."""
    if fit.extrapolation is None:
        return fit
    findings = (*fit.findings, *(replace(finding, advice=_ADVICE) for finding in check_drift(fit)))
    no_drift = np.zeros_like(fit.extrapolation.drift_sides)  # This prevents a second report.
    return replace(fit, findings=findings, extrapolation=fit.extrapolation._replace(drift_sides=no_drift))


def validate_action_waits(censoring: CensoringAdjustment, labels: pl.DataFrame, actions: pl.Series) -> None:
    """Raise `InputError` if the wait after a common action is so censored that its value has no finite limit.

    Args:
        censoring: The adjustment of a log with actions.
        labels: One row of labels for each state.
        actions: The label of each action.
    """
    unbounded = censoring.strata.filter(
        pl.col("count") >= MIN_EPISODE_COUNT,
        pl.col("extrapolated_wait") > MAX_BOUNDED_FRACTION * pl.col("value"),
    )
    if len(unbounded):
        state, action = unbounded.select("state", "action").row(0)
        raise InputError(
            f"The log cannot compare actions by `elapsed`. After the action {actions[action]!r} in the state "
            f"{format_list(map(repr, labels.row(state)))}, the longest waits had not ended when the log was "
            f"exported, and more than {MAX_BOUNDED_FRACTION:.0%} of the value lies beyond them. {_ADVICE} If "
            "those episodes have in fact ended, specify that with `complete`."
        )


def append_start_means(state_values: FloatArray, statistics: SufficientStatistics) -> FloatArray:
    """Return `state_values`, followed by their mean over the first states of each group's episodes."""
    transitions = statistics.td_targets.bootstrap_weights
    terms = transitions.data * state_values[transitions.column]
    sums = np.bincount(transitions.row, terms, len(statistics.visit_counts))
    return np.append(state_values, divide_or_default(sums, statistics.visit_counts)[len(state_values) :])


def _compute_extrapolated_value(censoring: CensoringAdjustment) -> FloatArray:
    """Return the expected discounted sum of the extrapolated waits from each state."""
    strata, solution = censoring.strata, censoring.solution
    state, count, node_count = strata["state"], strata["count"], len(solution.value)
    sums = np.bincount(state, count * strata["extrapolated_wait"], node_count)
    mean_waits = divide_or_default(sums, np.bincount(state, count, node_count))
    return solution.propagate(mean_waits)[: censoring.original.state_count]


def _find_unsupported_nodes(fit: TabularFit, censoring: CensoringAdjustment) -> BoolArray:
    """Return whether each node's group fails the Markov test and has many episodes that outlast the log."""
    node_group = censoring.original.node_group
    if fit.markov_z_squared is None:
        return np.zeros(len(node_group), bool)
    is_rejected = np.bincount(node_group, fit.markov_z_squared) > 0
    return (is_rejected & (censoring.outlasting_fraction > MAX_BOUNDED_FRACTION))[node_group]


def report_long_waits(
    is_affected: BoolArray, fraction: FloatArray, labels: pl.DataFrame, message: str, extra_advice: str = ""
) -> list[Finding]:
    """Return a finding for any states in `is_affected`, in decreasing order of `fraction`."""
    states = np.flatnonzero(is_affected[: len(labels)])
    if not len(states):
        return []
    states = states[np.argsort(-fraction[states], kind="stable")]
    return [make_state_finding("long-waits", labels, states, message, _ADVICE + extra_advice)]


def _report_long_episodes(
    is_affected: BoolArray, censoring: CensoringAdjustment, labels: pl.DataFrame
) -> list[Finding]:
    states = np.flatnonzero(is_affected[: len(labels)])
    if not len(states):
        return []
    fraction = censoring.outlasting_fraction[censoring.original.state_group[states]].max()
    message = (
        f"An estimated {fraction:.0%} of the episodes last longer than any episode in the log. Their "
        "remaining time can only be estimated if the state is Markov, and the Markov test rejects that. The "
        "interval of {states} is therefore unbounded."
    )
    return [make_state_finding("long-episodes", labels, states, message, _ADVICE)]
