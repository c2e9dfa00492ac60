"""Detection of advantages that depend on a few rare outcomes, such as purchases or accidents.

The normal approximation that limits the risk of a change fails if a few large TD errors make up most of the
variance. If n TD errors are normal noise plus m rare jumps of size J, their cumulants satisfy n k2 = m J^2
and n k4 = m J^4 when the jumps dominate. Therefore

    effective event count m = n k2^2 / k4
    event size J = sqrt(k4 / k2)

Neither m nor J depends on the sign of the jumps, or on the ordinary rewards to which the jumps are added. If
the excess kurtosis is not positive, then k4 <= 0, and m is taken to be infinite.

The *fragility index* of a state-action pair (Walsh et al., 2014) is n(s, a) * advantage / J. It is the number
of jumps that must be added to or removed from the pair's steps to reduce its advantage to 0.
"""

import numpy as np

from stateworth.array_types import FloatArray
from stateworth.numerics.arrays import divide_or_default
from stateworth.offline.calibration import (
    MAX_RARE_EVENT_FRACTION,
    MIN_FRAGILITY_INDEX,
    MIN_GROUP_EVENT_COUNT,
    MIN_STATE_EVENT_COUNT,
)
from stateworth.offline.empirical_mdp import EmpiricalMDP

_NORMAL_KURTOSIS = 3


def compute_min_advantages(mdp: EmpiricalMDP, V: FloatArray) -> FloatArray:
    """Return the advantage that each pair must exceed to be selected.

    It is 0 if the pair's group and state have enough events. Otherwise it is the advantage at which the
    fragility index equals `MIN_FRAGILITY_INDEX`.

    Args:
        mdp: The empirical MDP.
        V: The state values of the behavior policy.
    """
    td_shift = mdp.transition_discount * V[mdp.bootstrap_state] - V[mdp.transition_state]
    td_sums = _sum_even_powers(mdp, td_shift)
    group_sums = [mdp.sum_by_group(sums) for sums in td_sums]
    group_event_size = _estimate_rare_event_size(group_sums, MIN_GROUP_EVENT_COUNT)[mdp.state_group]

    # In one state, a few large TD errors are common, because some next states are rare. They count as rare
    # events only if the effective event count of the state's rewards is also below the minimum.
    mean_reward = divide_or_default(mdp.sum_by_state(mdp.sum_by_pair(mdp.reward_sums)), mdp.visit_counts)
    reward_sums = _sum_even_powers(mdp, -mean_reward[mdp.transition_state])
    max_rare_event_counts = MAX_RARE_EVENT_FRACTION * mdp.visit_counts
    min_event_counts = np.minimum(MIN_STATE_EVENT_COUNT, max_rare_event_counts)
    state_event_size = np.minimum(
        _estimate_rare_event_size(td_sums, min_event_counts),
        _estimate_rare_event_size(reward_sums, min_event_counts),
    )

    # If the states with rare rewards have enough events together, the normal approximation holds for the sum
    # of their gains, which the joint risk test bounds. No state then needs its own minimum event count.
    has_rare_rewards = _estimate_rare_event_size(reward_sums, max_rare_event_counts) > 0
    pooled_sums = [mdp.sum_by_group(sums * has_rare_rewards) for sums in reward_sums]
    has_few_pooled_events = _estimate_rare_event_size(pooled_sums, MIN_GROUP_EVENT_COUNT) > 0
    event_size = np.maximum(group_event_size, state_event_size * has_few_pooled_events[mdp.state_group])
    return divide_or_default(MIN_FRAGILITY_INDEX * event_size[mdp.pair_state], mdp.pair_counts)


def _sum_even_powers(mdp: EmpiricalMDP, shift: FloatArray) -> list[FloatArray]:
    """Return the sums of the powers 0, 2 and 4 of reward + `shift` in each determined state."""
    transition_sums = (
        mdp.transition_counts,
        mdp.sums.sum_affine_powers(1.0, shift).second,
        mdp.sums.sum_shifted_fourth_powers(shift),
    )
    return [mdp.sum_by_state(mdp.sum_by_pair(sums)) * mdp.is_determined for sums in transition_sums]


def _estimate_rare_event_size(
    power_sums: list[FloatArray], min_event_count: FloatArray | float
) -> FloatArray:
    """Return the event size J where the effective event count is below `min_event_count`, and 0 elsewhere."""
    counts, squares, fourth_powers = power_sums
    fourth_cumulants = np.maximum(fourth_powers - _NORMAL_KURTOSIS * divide_or_default(squares**2, counts), 0)
    is_rare = squares**2 < min_event_count * fourth_cumulants
    return np.sqrt(divide_or_default(fourth_cumulants * is_rare, squares))
