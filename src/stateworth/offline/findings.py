"""Diagnostics for action values, off-policy evaluation and policy improvement."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from stateworth.array_types import FloatArray
from stateworth.estimation.calibration import MIN_EPISODE_COUNT
from stateworth.estimation.findings import (
    check_drift,
    check_heavy_tails,
    check_markov_property,
    check_truncation,
    check_undetermined_states,
    check_zero_rewards,
    make_state_finding,
)
from stateworth.messages import format_count, format_list
from stateworth.numerics.arrays import divide_or_default
from stateworth.offline.calibration import MIN_CROSS_FITTING_EPISODE_COUNT
from stateworth.offline.dataset import OfflineDataset
from stateworth.offline.improvement import PolicyImprovement
from stateworth.offline.model_based import ModelBasedEstimate
from stateworth.offline.support import SOLVER_TOLERANCE
from stateworth.offline.target_policy import TargetPolicy
from stateworth.results.base import Finding

_SAMPLE_SIZE_TOLERANCE = 1e-9  # Rounding must not put a sample size of exactly the minimum below it.

_NO_CONFOUNDING_ASSUMPTION = Finding(
    "assumption",
    "The estimates assume no unobserved confounding: the logged state must contain everything that "
    "influenced the choice of action. The effect of an omitted variable is attributed to the action, and the "
    "log cannot reveal this.",
    "Include in `state` every variable that the decision maker used, and test changes on a small scale.",
)
_HIDDEN_VARIABLE_ADVICE = "If the log has the variable that determines the propensity, add it to `state`."


def collect_findings(data: OfflineDataset, result_findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Return the findings about the log in `data`, then `result_findings`, then the causal assumption."""
    fit = data.behavior_fit
    return (
        *data.log.findings,
        *check_drift(fit),
        *check_zero_rewards(fit),
        *check_heavy_tails(fit, data.mdp.state_count),
        *check_undetermined_states(fit, data.log.states),
        *check_truncation(fit, data.log.states, data.truncation_mode),
        *fit.findings,
        *_check_propensities(data),
        *result_findings,
        _NO_CONFOUNDING_ASSUMPTION,
    )


def check_action_values(data: OfflineDataset, action_values: FloatArray) -> Iterator[Finding]:
    """Yield the findings about the behavior policy's `action_values`, which has an entry for each pair."""
    mdp = data.mdp
    yield from _check_markov_property(
        data, "An action value may then reflect how the state was reached, and not the effect of the action."
    )
    if null_count := mdp.state_count * mdp.action_count - int(np.isfinite(action_values).sum()):
        yield Finding(
            "no-evidence",
            f"The value is null for {format_count(null_count, 'state-action pair')}: the log never takes "
            "the action in that state, or does not show what follows it.",
            "To estimate the value of an action, have the behavior policy take it occasionally.",
            null_count,
        )
    if small_sample_count := int((mdp.pair_counts < MIN_EPISODE_COUNT).sum()):
        yield Finding(
            "thin",
            f"The log has fewer than {MIN_EPISODE_COUNT} steps for "
            f"{format_count(small_sample_count, 'state-action pair')}, so the highest action value in a "
            "state may be due to sampling error.",
            "To choose among actions, use improve, which corrects for this selection bias.",
            small_sample_count,
        )


def check_policy_values(
    data: OfflineDataset,
    target: TargetPolicy,
    model: ModelBasedEstimate,
    effective_sample_sizes: FloatArray,
    is_wis_corrected: bool,
) -> Iterator[Finding]:
    """Yield the findings about an off-policy evaluation.

    Args:
        data: The log.
        target: The evaluated policy.
        model: The model-based values of `target`.
        effective_sample_sizes: The effective number of episodes in each group under importance sampling.
        is_wis_corrected: Whether importance sampling corrected the reported values.
    """
    if is_wis_corrected:
        consequence = (
            "The values are corrected by importance sampling, which does not require the Markov property "
            "but has a higher variance."
        )
    else:
        consequence = (
            "Model-based values then have a bias that their intervals do not cover. The values from "
            "`method='wis'` do not have this bias."
        )
    yield from _check_markov_property(data, consequence)

    if len(target.unlisted_states):
        yield make_state_finding(
            "unlisted",
            data.log.states,
            target.unlisted_states,
            "The target policy has no action for {states}, so the behavior policy is assumed there.",
            "If that is not intended, add these states to `policy`.",
        )
    if model.is_nonterminating.any():
        yield make_state_finding(
            "endless",
            data.log.states,
            np.flatnonzero(model.is_nonterminating),
            "Under the target policy, the log has no path to termination from {states}.",
            "If the policy does not terminate, use a `gamma` below 1.",
        )
    yield from _check_target_sample_size(data, target)
    yield from _check_support(data, target, model)

    effective_sample_size = effective_sample_sizes.sum()
    yield Finding(
        "effective-sample",
        f"The effective sample size of importance sampling is {effective_sample_size:,.1f} of "
        f"{format_count(float(data.mdp.episode_counts.sum()), 'episode')}.",
        "The smaller it is, the less precise `method='wis'` is as a check of the model-based values.",
        round(effective_sample_size),
    )


def check_improvement(data: OfflineDataset, improvement: PolicyImprovement) -> Iterator[Finding]:
    """Yield the findings about the changes in `improvement`."""
    yield from _check_markov_property(
        data,
        "A change may then help on some paths into a state and harm on others, and the true value of the "
        "improved policy may lie outside its interval. Do not apply the changes yet.",
    )
    if improvement.is_too_small.any():
        units = "clusters" if data.dataset.is_grouped_by_cluster else "episodes"
        yield Finding(
            "thin",
            f"A log or group with fewer than {MIN_CROSS_FITTING_EPISODE_COUNT} {units} is too small to "
            "evaluate a change on held-out episodes, so its policy is not changed.",
            f"Log more {units}. For a continuing task, split the log into segments, and mark the last step "
            "of each with `truncated`.",
        )
    if improvement.is_withdrawn.any():
        yield Finding(
            "withdrawn",
            "Changes that appeared to help were withdrawn, because they performed worse than the behavior "
            "policy on held-out episodes.",
            "Log more episodes." if data.weighting is None else _HIDDEN_VARIABLE_ADVICE,
        )
    if (improvement.is_changed & (improvement.gain.low <= 0)).any():
        yield Finding(
            "unproven",
            "The changes are expected to help, but their gain is not statistically significant.",
            "Log more episodes, or test the policy on a small scale.",
        )


def _check_propensities(data: OfflineDataset) -> Iterator[Finding]:
    """Report the states with propensity weights, and the states that violate positivity (overlap)."""
    if data.weighting is None:
        return
    mdp = data.mdp
    effective_fraction = mdp.pair_counts.sum() / mdp.step_counts.sum()
    yield make_state_finding(
        "weighted",
        data.log.states,
        np.unique(mdp.pair_state[data.weighting.is_weighted]),
        "The propensity of an action varies within {states}, so the steps are weighted by inverse "
        f"propensity. The effective sample size is {effective_fraction:.0%} of the step count.",
        _HIDDEN_VARIABLE_ADVICE,
    )
    if (is_unsupported := data.weighting.unsupported_fraction > 0).any():
        yield make_state_finding(
            "no-overlap",
            data.log.states,
            np.unique(mdp.pair_state[is_unsupported]),
            "The propensities show that an action was impossible, or nearly so, in some of the visits to "
            "{states}. The intervals allow the action to lead to any observed return in those visits.",
            "Keep only the part of the log in which every action had a positive probability.",
        )


def _check_markov_property(data: OfflineDataset, consequence: str) -> Iterator[Finding]:
    """Yield the finding of a failed Markov test, with its `consequence` for the result appended."""
    for finding in check_markov_property(data.behavior_fit, data.log.states):
        yield replace(
            finding,
            message=f"{finding.message} {consequence}",
            advice="Add the missing columns to `state`, or include the previous state with `history=1`.",
        )


def _check_target_sample_size(data: OfflineDataset, target: TargetPolicy) -> Iterator[Finding]:
    """Report the states whose effective step count, 1 / sum_a (pi(a | s)^2 / n(s, a)), is small."""
    mdp = data.mdp
    inverse_sample_sizes = mdp.sum_by_state(divide_or_default(target.probabilities**2, mdp.pair_counts))
    states = np.flatnonzero(inverse_sample_sizes * MIN_EPISODE_COUNT > 1 + _SAMPLE_SIZE_TOLERANCE)
    if len(states):
        yield make_state_finding(
            "thin",
            data.log.states,
            states[np.argsort(-inverse_sample_sizes[states], kind="stable")],
            f"The target policy's actions have an effective sample size below {MIN_EPISODE_COUNT} steps in "
            "{states}, so the values there are imprecise.",
            "Log more steps with those actions.",
        )


def _check_support(
    data: OfflineDataset, target: TargetPolicy, model: ModelBasedEstimate
) -> Iterator[Finding]:
    """Report the target policy's unsupported steps, and the states whose values they make null."""
    group_fractions = model.node_gap.unsupported_fraction[data.start_nodes]
    unsupported_fraction = np.average(group_fractions, weights=data.mdp.episode_counts)
    is_null = np.isnan(model.node_values.value[data.state_nodes]) & data.mdp.is_determined
    if not (unsupported_fraction > SOLVER_TOLERANCE or is_null.any()):
        return

    message = (
        f"The log has no data for {100 * unsupported_fraction:.3g}% of the target policy's steps. The "
        "intervals allow such a step to lead to any observed return."
    )
    if is_null.any():
        message += " The value is null in {states}."
    advice = "Keep the target policy closer to the behavior policy, or log the missing actions."
    if target.unlogged_actions:
        action_names = format_list(map(repr, target.unlogged_actions))
        advice = f"The log never takes {action_names}: check the action labels in `policy`. {advice}"
    yield make_state_finding("no-evidence", data.log.states, np.flatnonzero(is_null), message, advice)
