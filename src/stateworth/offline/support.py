"""Bounds on the effect of the target policy's steps that a log does not support.

A step is *unsupported* if the log never takes its action in its state, if it occurs in a kind of visit in
which the action had a propensity of 0, or if it leads to an undetermined state (see `empirical_mdp`). The
point estimate imputes the behavior policy for such a step. The interval is widened to allow the step to lead
to any observed return, as in Manski's worst-case bounds.
"""

from typing import NamedTuple

import numpy as np

from stateworth.array_types import FloatArray
from stateworth.numerics.arrays import divide_or_default
from stateworth.numerics.intervals import IntervalEstimate
from stateworth.offline.calibration import MAX_UNSUPPORTED_HIT_PROBABILITY, MAX_UNSUPPORTED_STEP_FRACTION
from stateworth.offline.empirical_mdp import ROUNDING_TOLERANCE, EmpiricalMDP
from stateworth.offline.intervals import clip_estimate

SOLVER_TOLERANCE = 1e-9  # The error allowed for in a probability or fraction that comes from a linear solve.


class SupportGap(NamedTuple):
    """Expected discounted sums over the future steps of the target policy, from each node or pair."""

    hit_probability: FloatArray  # The probability of reaching an unsupported step.
    max_loss: FloatArray  # The decrease in value if the first such step leads to the lowest observed return.
    max_gain: FloatArray  # The increase in value if it leads to the highest observed return.
    unsupported_step_count: FloatArray
    step_count: FloatArray

    @property
    def unsupported_fraction(self) -> FloatArray:
        return np.clip(divide_or_default(self.unsupported_step_count, self.step_count), 0, 1)

    def widen_limits(self, estimate: IntervalEstimate, limit_range: FloatArray) -> IntervalEstimate:
        """Return `estimate` with intervals that also cover the unsupported steps.

        Args:
            estimate: The point estimates, with limits that cover their sampling error.
            limit_range: Two rows, with the lowest and the highest possible value of each entry.

        Returns:
            The estimates, which are NaN where the support is insufficient or a limit is not finite.
        """
        value, low, high = estimate
        estimate = IntervalEstimate(value, low - self.max_loss, high + self.max_gain)
        estimate = clip_estimate(estimate, limit_range)
        is_valid = (
            (self.hit_probability < MAX_UNSUPPORTED_HIT_PROBABILITY - SOLVER_TOLERANCE)
            & (self.unsupported_fraction < MAX_UNSUPPORTED_STEP_FRACTION - SOLVER_TOLERANCE)
            & np.isfinite(estimate).all(axis=0)
        )
        return IntervalEstimate(*np.where(is_valid, estimate, np.nan))


def compute_support_gaps(
    mdp: EmpiricalMDP, policy: FloatArray, V: FloatArray, observed_range: FloatArray
) -> tuple[SupportGap, SupportGap]:
    """Measure how much the values of a target policy depend on unsupported steps.

    Args:
        mdp: The empirical MDP.
        policy: The target policy. The probability that is missing in a state belongs to unlogged actions.
        V: Its state values, with the behavior policy imputed for the missing probability.
        observed_range: Two rows, with the lowest and the highest return in the group of each state.

    Returns:
        The gap of each node (the states, followed by one start node for each group), and that of each pair.
    """
    # The probability that the immediate step is unsupported.
    pair_probability = divide_or_default(mdp.count_undetermined_successors(), mdp.pair_counts)
    pair_probability += (1 - pair_probability) * mdp.unsupported_fraction
    pair_probability[~mdp.is_determined[mdp.pair_state]] = 1
    state_probability = 1 - mdp.sum_by_state(policy * (1 - pair_probability))
    state_probability[state_probability < ROUNDING_TOLERANCE] = 0

    # Each field of `SupportGap` solves a Bellman equation. The matrices have one column for each field.
    ones = np.ones(mdp.state_count)
    hit_outcomes = _compute_hit_outcomes(V, observed_range)
    # `policy` has no transitions for unlogged actions, so these sums stop at the first unlogged action.
    first_hit_sums = mdp.solve_bellman_equation(policy, state_probability[:, np.newaxis] * hit_outcomes)
    step_sums = mdp.solve_bellman_equation(
        mdp.mix_with_behavior_policy(policy), np.column_stack([state_probability, ones])
    )
    state_sums = np.hstack([first_hit_sums, step_sums])
    node_gap = SupportGap(
        *(np.concatenate([column, mdp.average_over_starts(column)]) for column in state_sums.T)
    )

    # Where an action had a propensity of 0, the imputed value is Q(s, a) from the other visits to the state.
    imputed_values = np.where(mdp.unsupported_fraction > 0, mdp.compute_action_values(V), V[mdp.pair_state])
    pair_hit_outcomes = pair_probability[:, np.newaxis] * _compute_hit_outcomes(
        imputed_values, observed_range[:, mdp.pair_state]
    )
    immediate_terms = np.column_stack([pair_hit_outcomes, pair_probability, np.ones(len(pair_probability))])
    pair_sums = immediate_terms + mdp.compute_expected_next_values(state_sums)
    return node_gap, SupportGap(*pair_sums.T)


def _compute_hit_outcomes(values: FloatArray, observed_range: FloatArray) -> FloatArray:
    """Return the first three fields of `SupportGap` as columns, for unsupported steps with these `values`."""
    min_return, max_return = observed_range
    return np.column_stack(
        [np.ones(len(values)), np.maximum(values - min_return, 0), np.maximum(max_return - values, 0)]
    )
