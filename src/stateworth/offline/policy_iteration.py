"""Safe policy iteration in the empirical MDP.

The advantage of each pair over the behavior policy is shrunk toward 0 (see `shrinkage`), which corrects the
selection bias of taking the maximum. A pair is eligible if its shrunk advantage is positive, and its
confidence interval excludes a loss larger than `LOSS_MARGIN`. Its advantage must also not depend on a few
rare outcomes (see `fragility`). Each state selects its best eligible pair, or keeps the behavior policy if it
has none.

A *change* replaces the behavior policy in one state with the selected action. The changes of a group must
then pass a joint risk test. Their errors add in quadrature, so many small changes pass more easily than one
large change.
"""

import itertools
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

from stateworth.array_types import BoolArray, FloatArray
from stateworth.numerics.arrays import divide_or_default
from stateworth.offline.calibration import (
    LOSS_MARGIN,
    MAX_POLICY_ITERATION_COUNT,
    MAX_UNDETERMINED_SUCCESSOR_FRACTION,
    MAX_UNSUPPORTED_BASELINE_FRACTION,
    RARE_ACTION_DIVISOR,
)
from stateworth.offline.empirical_mdp import TERMINAL, EmpiricalMDP
from stateworth.offline.fragility import compute_min_advantages
from stateworth.offline.shrinkage import estimate_effect_prior
from stateworth.runtime.parallel import raise_if_cancelled

_TIE_TOLERANCE = 1e-9  # Advantages are equal if they differ by less than this, relative to the state's scale.


class PolicyUpdate(NamedTuple):
    """Changes to the behavior policy, and their estimated effects. Each array has an entry for each pair."""

    is_selected: BoolArray  # Whether the pair's action replaces the behavior policy in its state.
    shrinkage_factor: FloatArray  # The fraction of the empirical advantage that is retained.
    advantage: FloatArray  # The shrunk one-step advantage over the behavior policy.
    half_width: FloatArray  # Half of the width of the advantage's confidence interval.

    def restrict_to_groups(self, mdp: EmpiricalMDP, group_mask: BoolArray) -> Self:
        """Return the update without the changes in groups for which `group_mask` is false."""
        return self._replace(is_selected=self.is_selected & group_mask[mdp.pair_group])


def run_policy_iteration(mdp: EmpiricalMDP, level: float) -> PolicyUpdate:
    """Search for changes that improve on the behavior policy with a low risk of loss.

    Args:
        mdp: The empirical MDP.
        level: The confidence level of the intervals that bound the loss.

    Returns:
        At most one selected pair for each state. With gamma = 1, the resulting policy still terminates.
    """
    V = mdp.evaluate_policy(mdp.behavior_policy)
    prior = estimate_effect_prior(mdp, V, level)
    shrinkage_factor = mdp.pair_counts * prior.effect / (mdp.pair_counts * prior.effect + 1)

    # The half-width and the margin are in standard deviations of the state's TD target.
    critical_z = NormalDist().inv_cdf((1 + level) / 2)
    relative_half_width = critical_z * _compute_posterior_std(mdp, prior.conservative_effect)
    is_frequent = (RARE_ACTION_DIVISOR * mdp.pair_counts) ** 2 >= mdp.visit_counts[mdp.pair_state]
    margin = np.where(is_frequent, LOSS_MARGIN, 0.0)
    min_advantage = compute_min_advantages(mdp, V)

    unsupported_baseline = mdp.sum_by_state(mdp.behavior_policy * mdp.unsupported_fraction)[mdp.pair_state]
    is_candidate = (
        mdp.is_determined[mdp.pair_state]
        & (mdp.count_undetermined_successors() < MAX_UNDETERMINED_SUCCESSOR_FRACTION * mdp.pair_counts)
        & (mdp.unsupported_fraction == 0)
        & (unsupported_baseline < MAX_UNSUPPORTED_BASELINE_FRACTION)
        & (shrinkage_factor > 0)
        & (mdp.behavior_policy < 1)
    )
    is_selected = np.zeros(len(mdp.pair_state), bool)
    for iteration_index in itertools.count():
        raise_if_cancelled()
        advantage, target_std = _estimate_advantages(mdp, V, shrinkage_factor)
        update = PolicyUpdate(is_selected, shrinkage_factor, advantage, relative_half_width * target_std)
        if iteration_index == MAX_POLICY_ITERATION_COUNT:
            break
        is_safe = advantage > np.maximum((relative_half_width - margin) * target_std, min_advantage)
        tolerance = _TIE_TOLERANCE * (np.abs(V[mdp.pair_state]) + target_std)

        # A pair that closes a non-terminating cycle is excluded permanently, and the selection is repeated.
        while True:
            is_proposed = _select_greedy_pairs(mdp, update, is_candidate & is_safe, tolerance)
            closes_cycle = _find_nonterminating_pairs(mdp, is_proposed) & ~is_selected
            if not closes_cycle.any():
                break
            is_candidate &= ~closes_cycle

        if np.array_equal(is_proposed, is_selected):
            break
        is_selected = is_proposed
        V = mdp.evaluate_policy(mdp.mix_with_behavior_policy(is_selected, shrinkage_factor))

    is_accepted = _passes_risk_test(mdp, update, prior.credibility, relative_half_width, target_std)
    return update.restrict_to_groups(mdp, is_accepted)


def _passes_risk_test(
    mdp: EmpiricalMDP,
    update: PolicyUpdate,
    credibility: FloatArray,
    relative_half_width: FloatArray,
    target_std: FloatArray,
) -> BoolArray:
    """Return whether the changes of each group jointly risk at most one standard error of the behavior value.

    The behavior value is the expected return per episode under the behavior policy. With d the occupancy of
    a state under that policy, and sums over the selected pairs, the test is

        sum(credibility * d * advantage) - sqrt(sum((d * half-width)^2)) > -standard error
    """
    occupancy = mdp.compute_occupancy(mdp.behavior_policy)[mdp.pair_state]
    gain = mdp.sum_pairs_by_group(update.is_selected * credibility * occupancy * update.advantage)

    # A state with a low sample variance may have a rare outcome that the log lacks, so the group's pooled
    # variance is a lower bound.
    pooled_variance = divide_or_default(
        mdp.sum_pairs_by_group(mdp.pair_counts * target_std**2), mdp.sum_pairs_by_group(mdp.pair_counts)
    )
    target_variance = np.maximum(target_std**2, pooled_variance[mdp.pair_group])
    squared_half_widths = update.is_selected * (occupancy * relative_half_width) ** 2 * target_variance
    gain_half_width = np.sqrt(mdp.sum_pairs_by_group(squared_half_widths))

    # The variance of the behavior value is the sum over pairs of (d * mu(a | s) * target_std)^2 / n(s, a).
    pair_weights = divide_or_default(mdp.behavior_policy**2, mdp.pair_counts)
    standard_error = np.sqrt(mdp.sum_pairs_by_group((occupancy * target_std) ** 2 * pair_weights))
    return gain - gain_half_width > -standard_error


def _compute_posterior_std(mdp: EmpiricalMDP, prior_effect: FloatArray) -> FloatArray:
    """Return the posterior standard deviation of each advantage, in standard deviations of the TD target.

    The action values have independent posterior variances e / (n e + 1), where e is `prior_effect`.
    """
    variance = prior_effect / (mdp.pair_counts * prior_effect + 1)
    return np.sqrt(mdp.compute_advantage_variance(variance))


def _estimate_advantages(
    mdp: EmpiricalMDP, V: FloatArray, shrinkage_factor: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the shrunk advantage of each pair, and the standard deviation of the TD targets in its state."""
    baseline = mdp.sum_by_state(mdp.behavior_policy * mdp.compute_action_values(V))
    residuals = mdp.sum_residual_powers(V, baseline[mdp.pair_state])
    advantage = shrinkage_factor * divide_or_default(residuals.first, mdp.pair_counts)
    target_std = np.sqrt(divide_or_default(mdp.sum_by_state(residuals.second), mdp.visit_counts - 1))
    return advantage, target_std[mdp.pair_state]


def _select_greedy_pairs(
    mdp: EmpiricalMDP, current: PolicyUpdate, is_eligible: BoolArray, tolerance: FloatArray
) -> BoolArray:
    """Return the mask of each state's best pair, among its current pair and the eligible ones.

    A tie within `tolerance` goes to the current pair, and otherwise to the lowest action code.
    """
    is_considered = current.is_selected | (is_eligible & (current.advantage > tolerance))
    scores = np.where(is_considered, current.advantage, -np.inf)
    best_scores = np.zeros(mdp.state_count)  # The behavior policy has an advantage of 0.
    np.maximum.at(best_scores, mdp.pair_state, scores)

    is_best = scores >= best_scores[mdp.pair_state] - tolerance
    is_replaceable = mdp.sum_by_state(is_best & current.is_selected) == 0
    best_indices = np.flatnonzero(is_best & (current.is_selected | is_replaceable[mdp.pair_state]))
    is_first_in_state = np.diff(mdp.pair_state[best_indices], prepend=-1) > 0

    is_selected = np.zeros_like(current.is_selected)
    is_selected[best_indices[is_first_in_state]] = True
    return is_selected


def _find_nonterminating_pairs(mdp: EmpiricalMDP, is_selected: BoolArray) -> BoolArray:
    """Return the mask of selected pairs in a closed communicating class. It is all false if gamma < 1."""
    if mdp.gamma < 1:
        return np.zeros_like(is_selected)
    policy = mdp.mix_with_behavior_policy(is_selected)
    is_nonterminating = mdp.is_determined & ~mdp.find_terminating_states(policy)
    if not is_nonterminating.any():
        return np.zeros_like(is_selected)

    is_edge = (
        mdp.find_possible_transitions(policy)
        & is_nonterminating[mdp.transition_state]
        & (mdp.next_state != TERMINAL)
    )
    states = mdp.transition_state[is_edge]
    next_states = mdp.bootstrap_state[is_edge]
    graph = coo_array((np.ones(len(states)), (states, next_states)), (mdp.state_count, mdp.state_count))
    _, components = connected_components(graph, connection="strong")

    # A state that only leads into a closed class may keep its change, so components with an exit are omitted.
    components_with_exit = components[states][components[states] != components[next_states]]
    is_in_closed_class = is_nonterminating & ~np.isin(components, components_with_exit)
    return is_selected & is_in_closed_class[mdp.pair_state]
