"""Diagnostics of estimated state values. Each check yields one finding or none.

In every function, `fit` holds the estimates, and `labels` has one row of labels for each state.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from stateworth.episodes import TruncationMode
from stateworth.estimation.bellman_system import has_low_imputed_weight
from stateworth.estimation.calibration import (
    MIN_EPISODE_COUNT,
    MIN_INFLUENTIAL_EPISODE_COUNT,
    MIN_VISIT_COUNT,
    MOSTLY_TRUNCATED_COUNT,
)
from stateworth.estimation.tabular import TabularFit
from stateworth.messages import format_argument, format_count, format_list
from stateworth.numerics.arrays import divide_or_default
from stateworth.results.base import Finding

_MAX_STORED_STATE_COUNT = 1000  # in `Finding.states`
_MAX_LISTED_STATE_COUNT = 5  # in `Finding.message`
_NEGLIGIBLE_IMPUTED_WEIGHT = 1e-3  # An interval with a smaller imputed weight is not reported as widened.


def collect_findings(
    fit: TabularFit, labels: pl.DataFrame, truncation_mode: TruncationMode
) -> tuple[Finding, ...]:
    """Run every check on `fit`, and return the findings in decreasing order of severity."""
    return (
        *check_markov_property(fit, labels),
        *check_divergence(fit, labels),
        *check_undetermined_states(fit, labels),
        *check_drift(fit),
        *check_truncation(fit, labels, truncation_mode),
        *check_sample_size(fit, labels),
        *check_heavy_tails(fit, len(labels)),
        *check_zero_rewards(fit),
    )


def check_markov_property(fit: TabularFit, labels: pl.DataFrame) -> Iterator[Finding]:
    """Report the states of `fit` that fail the Markov test, in decreasing order of significance."""
    if fit.markov_z_squared is None or fit.mc is None or fit.td is None or not fit.markov_z_squared.any():
        return
    states = np.flatnonzero(fit.markov_z_squared)
    states = states[np.argsort(-fit.markov_z_squared[states], kind="stable")]
    message = (
        "The state is not Markov: the return from a state depends on how it was reached. Monte Carlo and "
        "batch TD differ significantly in {states}. In the first of these, Monte Carlo gives "
        f"{fit.mc[states[0]]:.4g} and batch TD gives {fit.td[states[0]]:.4g}."
    )
    advice = (
        "Batch TD is biased in those states, so Monte Carlo has more weight in their values. For more "
        "precise values, add the missing columns to `state`, or add a previous state with `history`."
    )
    if fit.statistics.mc_targets.bootstrap_weights.entry_count:
        advice += (
            " The bootstrapped returns of truncated episodes are biased too. If there are many, the "
            "intervals may not cover the true values."
        )
    yield make_state_finding("not-markov", labels, states, message, advice)


def check_divergence(fit: TabularFit, labels: pl.DataFrame) -> Iterator[Finding]:
    """Report the states of `fit` whose value is null although the log determines it."""
    has_diverged = fit.is_determined & np.isnan(fit.value)
    states = np.flatnonzero(has_diverged[: len(labels)])
    if len(states):
        yield make_state_finding(
            "diverged",
            labels,
            states,
            "The estimate diverged in {states}, so the value is null.",
            "Use a smaller step size, or `method='auto'`, which has no step size.",
        )


def check_undetermined_states(fit: TabularFit, labels: pl.DataFrame) -> Iterator[Finding]:
    """Report the states of `fit` whose value depends too much on imputed values."""
    state_count = len(labels)
    # `censoring_limits` reports the states that it makes null, whatever their imputed weight.
    is_undetermined = ~fit.is_determined & ~has_low_imputed_weight(fit.imputed_weight)
    states = np.flatnonzero(is_undetermined[:state_count])
    if not len(states):
        return
    message = (
        "The log cannot determine the value of {states}, because it has too few paths from there to the end "
        "of an episode, or none. The value is null."
    )
    is_widened = (fit.imputed_weight > _NEGLIGIBLE_IMPUTED_WEIGHT) & ~np.isnan(fit.low)
    if widened_count := int(is_widened[:state_count].sum()):
        message += f" This widens the interval of {format_count(widened_count, 'other state')}."
    advice = (
        "If episodes terminate there, specify that with `terminated` or `cut_off='end'`. If the task has no "
        "terminal state, use a `gamma` below 1. Otherwise log more steps from those states."
    )
    yield make_state_finding("undetermined", labels, states, message, advice)


def check_drift(fit: TabularFit) -> Iterator[Finding]:
    """Report the number of groups of `fit` that extrapolate with a model that the drift test rejects."""
    if fit.extrapolation is None or not fit.extrapolation.drift_sides.any():
        return
    weight, max_truncated_length, drift_sides = fit.extrapolation
    is_rejected = drift_sides.any(axis=0)
    group_count = int(is_rejected.sum())
    scope = f" in {format_count(group_count, 'group')}" if len(weight) > 1 else ""
    has_negative_trend, has_positive_trend = drift_sides.any(axis=1)
    if has_negative_trend and has_positive_trend:
        effect = "too high or too low. Both limits are"
    else:
        effect = "too high. The lower limit is" if has_negative_trend else "too low. The upper limit is"
    max_horizon = int(max_truncated_length[is_rejected].min())
    if fit.horizon is not None and fit.horizon <= max_horizon:
        kind, steps = "late-visits", "A state's value averages over all its visits. Steps after a truncation"
        advice = "Use a lower `horizon`, or log longer episodes."
        if (fit.statistics.episode_counts[-len(weight) :][is_rejected] >= MIN_EPISODE_COUNT).all():
            method = " of `method='auto'`" if fit.mc is None else ""
            advice = (
                f"For the first {format_count(fit.horizon, 'step')} of an episode, read the overall value"
                f"{method}, which is not extrapolated. For the states, use a lower `horizon`."
            )
    else:
        kind, steps = "drift", "Steps beyond the longest episodes"
        method = " and `method='auto'`" if fit.mc is None else ""
        advice = (
            f"Estimate only the observed steps, with `horizon` set to at most {max_horizon}{method}, or log "
            "longer episodes."
        )
    yield Finding(
        kind,
        f"Rewards or termination rates change along the episode{scope}, in a way that the state does not "
        f"explain. {steps} have {weight[is_rejected].max():.0%} of the weight in the returns, and are "
        f"extrapolated as if there were no change, so the values may be far {effect} therefore the worst "
        "case for the unobserved steps.",
        advice,
        group_count,
    )


def check_truncation(
    fit: TabularFit, labels: pl.DataFrame, truncation_mode: TruncationMode
) -> Iterator[Finding]:
    """Report the number of truncated episodes, and the effect of `truncation_mode` on `fit`."""
    statistics = fit.statistics
    truncated_count = float(statistics.truncation_counts.sum())
    if not truncated_count:
        return
    episode_count = float(statistics.episode_counts[len(labels) :].sum())
    is_single = round(truncated_count) == 1
    verb, subject, possessive = ("was", "It was", "Its") if is_single else ("were", "They were", "Their")
    advice = "To measure the effect, compare with `cut_off='continue'`."
    match truncation_mode:
        case "drop":
            episode_count += truncated_count
            effect = f"{subject} dropped, which biases the values if long episodes are truncated more often."
        case "end":
            effect = f"{subject} treated as terminated, so the values omit all rewards after the truncation."
        case "continue":
            effect = _describe_bootstrapping(fit, len(labels), possessive)
            advice = (
                "If these episodes terminated, use `cut_off='end'`. To exclude them, use `cut_off='drop'`."
            )
            if (state := _find_likely_terminal_state(fit)) is not None:
                effect += f" Most episodes that reach {format_labels(labels.row(state))} are truncated there."
                advice = f"If that state is terminal, specify that with `terminated`. {advice}"
    message = (
        f"{truncated_count:,.0f} of {format_count(episode_count, 'episode')} "
        f"({truncated_count / episode_count:.1%}) {verb} truncated before a terminal state. {effect}"
    )
    yield Finding("cut-off", message, advice, round(truncated_count))


def _describe_bootstrapping(fit: TabularFit, state_count: int, possessive: str) -> str:
    """Describe how much the bootstrap values contribute to the Monte Carlo returns of the states."""
    if fit.horizon is not None:
        return (
            f"Where the log has fewer steps after a visit than {format_argument('horizon', fit.horizon)}, "
            "the rest of the return was estimated from the last state."
        )
    targets = fit.statistics.mc_targets
    weights = targets.bootstrap_weights
    bootstrap_values = np.nan_to_num(fit.value)[weights.column]
    bootstrap_sums = np.bincount(weights.row, weights.data * bootstrap_values, len(fit.value))
    contribution = abs(divide_or_default(bootstrap_sums, targets.target_count))[:state_count]
    text = f"{possessive} remaining return was estimated by the value of {possessive.lower()} last state."
    if contribution.any():
        mean = np.average(contribution, weights=fit.statistics.visit_counts[:state_count])
        text += f" That changes the values by {mean:.3g} on average and {contribution.max():.3g} at most."
    return text


def _find_likely_terminal_state(fit: TabularFit) -> int | None:
    """Return the state with the most truncations, if more episodes are truncated there than continue."""
    truncation_counts = fit.statistics.truncation_counts
    state = int(truncation_counts.argmax())
    threshold = max(fit.statistics.visit_counts[state], MOSTLY_TRUNCATED_COUNT)
    return state if truncation_counts[state] > threshold else None


def check_sample_size(fit: TabularFit, labels: pl.DataFrame) -> Iterator[Finding]:
    """Report the states of `fit` that have few clusters or episodes, in increasing order of that count."""
    statistics = fit.statistics
    if statistics.cluster_counts is None:
        units, unit_counts = "episodes", statistics.episode_counts
        # In a log of a few long episodes, the visit count is the better measure of the sample size.
        has_small_sample = (unit_counts < MIN_EPISODE_COUNT) & (statistics.visit_counts < MIN_VISIT_COUNT)
    else:
        units, unit_counts = "clusters", statistics.cluster_counts
        has_small_sample = unit_counts < MIN_EPISODE_COUNT
    states = np.flatnonzero((fit.is_determined & has_small_sample)[: len(labels)])
    if len(states):
        yield make_state_finding(
            "thin",
            labels,
            states[np.argsort(unit_counts[states], kind="stable")],
            f"Fewer than {MIN_EPISODE_COUNT} {units} visit {{states}}, so those values are imprecise.",
            f"Log more {units}, or merge similar states.",
        )


def check_heavy_tails(fit: TabularFit, state_count: int) -> Iterator[Finding]:
    """Report the number of groups in which a few episodes account for the variance of the returns.

    If n equally extreme episodes account for the variance, then variance / cumulant_ratio^2 is about n.

    Args:
        fit: The estimates.
        state_count: The number of states, which is also the index of the first start node.
    """
    if fit.sampling_error is None:
        return
    start_nodes = slice(state_count, None)
    variance = fit.sampling_error.variance[start_nodes]
    cumulant_ratio = fit.sampling_error.cumulant_ratio[start_nodes]
    is_heavy_tailed = variance < MIN_INFLUENTIAL_EPISODE_COUNT * cumulant_ratio**2
    # If the returns only indicate an event, such as a conversion, a more extreme return cannot occur.
    has_unit_rewards = np.isin(abs(fit.statistics.extreme_rewards), [0, 1, np.inf]).all(axis=(1, 2))
    is_binary = has_unit_rewards & (np.ptp(fit.statistics.observed_range, axis=0) == 1)
    has_enough_episodes = fit.statistics.episode_counts[start_nodes] >= MIN_EPISODE_COUNT
    if group_count := int((is_heavy_tailed & ~is_binary & has_enough_episodes).sum()):
        yield Finding(
            "outsized",
            "The returns are heavy-tailed: a few episodes account for most of their variance. The "
            "intervals allow for somewhat more extreme rewards, but may be too narrow if far more extreme "
            "ones are possible.",
            "Log more episodes, or cap the reward with an expression such as `reward='least(revenue, 500)'`.",
            group_count,
        )


def check_zero_rewards(fit: TabularFit) -> Iterator[Finding]:
    """Report that `fit` has no intervals because every reward is 0."""
    if fit.is_determined.any() and not fit.statistics.observed_range.any():
        yield Finding(
            "no-reward",
            "Every reward is 0, so the scale of the returns is unknown and the intervals are null.",
            "Check `reward`. If nonzero rewards are rare, log more episodes.",
        )


def make_state_finding(
    kind: str, labels: pl.DataFrame, states: np.ndarray, message: str, advice: str
) -> Finding:
    """Return a finding about some of the states.

    Args:
        kind: The kind of the finding.
        labels: One row of labels for each state of the log.
        states: The indices of the affected states, with the most important first.
        message: The description. Their count and first labels replace the placeholder "{states}" in it.
        advice: What the user should do.
    """
    rows = labels[states[:_MAX_STORED_STATE_COUNT]].rows()
    stored_states = tuple(row[0] if len(row) == 1 else row for row in rows)
    listed_states = format_list(map(format_labels, rows), _MAX_LISTED_STATE_COUNT)
    message = message.replace("{states}", f"{format_count(len(states), 'state')} ({listed_states})")
    return Finding(kind, message, advice, len(states), stored_states)


def format_labels(row: tuple[object, ...]) -> str:
    """Return the labels in `row` as text, with strings in quotes: 'cart' or ('cart', 2)."""
    text = ", ".join(repr(label) if isinstance(label, str) else str(label) for label in row)
    return text if len(row) == 1 else f"({text})"
