"""The pass over a log that counts its transitions, with the episodes assigned to random folds."""

from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from stateworth.array_types import FloatArray, IntArray
from stateworth.episodes import Episodes, TruncationMode
from stateworth.errors import InputError
from stateworth.estimation.inputs import EstimationInput
from stateworth.logs.dataset import IndexedPartitions
from stateworth.offline.empirical_mdp import REWARD_POWER_COUNT, TERMINAL, EmpiricalMDP, TransitionSums
from stateworth.offline.folds import assign_folds
from stateworth.offline.propensity_weights import PropensityWeighting
from stateworth.offline.steps import encode_transitions, iter_episodes

_MAX_ABS_REWARD = 1e50  # The variance estimates multiply sums of the reward's powers, and must not overflow.
_RESULT_BYTES_PER_STATE = 1024  # For one fold. It allows about 30 transitions for each state.


class _CountingConfig(NamedTuple):
    state_count: int
    action_count: int
    truncation_mode: TruncationMode
    fold_count: int
    seed: int
    weighting: PropensityWeighting | None


class _FoldCounts(NamedTuple):
    """The `TransitionSums` of all folds, for the transitions that occur in some partitions."""

    transition_codes: IntArray  # As in `EmpiricalMDP.transition_codes`.
    reward_powers: FloatArray  # Its axes are fold, power and transition.
    start_counts: FloatArray  # Its axes are fold and state.


def fit_empirical_mdp(
    inputs: EstimationInput, action_count: int, fold_count: int, weighting: PropensityWeighting | None = None
) -> tuple[EmpiricalMDP, list[TransitionSums]]:
    """Count the transitions of a log.

    Args:
        inputs: The log, read with its actions. Its seed determines the folds.
        action_count: The number of distinct actions in the log.
        fold_count: The number of folds to which the episodes are assigned.
        weighting: The weights of the steps. None gives each step a weight of 1.

    Returns:
        The empirical MDP of the whole log, and the sums of each fold over the same transitions.

    Raises:
        InputError: No episode remains, or a reward or the number of possible transitions is too large.
    """
    dataset = inputs.dataset
    state_count = dataset.state_count
    if state_count * action_count * (state_count + 1) > np.iinfo(np.int64).max:
        raise InputError(
            f"The log has {state_count:,} states and {action_count:,} actions, which is too many to index "
            "every transition with 64 bits. Use coarser bins for `state` or `action`."
        )
    config = _CountingConfig(
        state_count, action_count, inputs.truncation_mode, fold_count, inputs.seed, weighting
    )
    result_bytes = _RESULT_BYTES_PER_STATE * fold_count * state_count
    counts = dataset.map_reduce(
        partial(_count_partitions, config), _merge_counts, result_bytes, "Counting transitions"
    )
    if not len(counts.transition_codes):
        raise InputError(
            "No episode remains to estimate from. If all episodes are truncated, use `cut_off='continue'`."
        )

    pair_codes, next_state_codes = np.divmod(counts.transition_codes, state_count + 1)
    pair_codes, transition_pair = np.unique(pair_codes, return_inverse=True)
    pair_state, pair_action = np.divmod(pair_codes, action_count)
    mdp = EmpiricalMDP(
        pair_state=pair_state,
        pair_action=pair_action,
        transition_pair=transition_pair,
        next_state=next_state_codes + TERMINAL,
        sums=TransitionSums(counts.reward_powers.sum(axis=0), counts.start_counts.sum(axis=0)),
        state_group=dataset.state_group,
        action_count=action_count,
        gamma=inputs.gamma,
    )
    fold_sums = [
        TransitionSums(counts.reward_powers[fold_index], counts.start_counts[fold_index])
        for fold_index in range(fold_count)
    ]
    return mdp, fold_sums


def fit_weighted_mdp(
    inputs: EstimationInput, unweighted_mdp: EmpiricalMDP, fold_count: int, weighting: PropensityWeighting
) -> tuple[EmpiricalMDP, list[TransitionSums]]:
    """Count the transitions with `weighting`, and keep the action frequencies of `unweighted_mdp`."""
    mdp, fold_sums = fit_empirical_mdp(inputs, unweighted_mdp.action_count, fold_count, weighting)
    design_effect = unweighted_mdp.step_counts / mdp.pair_counts
    mdp = replace(mdp, design_effect=design_effect, unsupported_fraction=weighting.unsupported_fraction)
    return mdp, fold_sums


def _count_partitions(config: _CountingConfig, partitions: IndexedPartitions) -> _FoldCounts:
    partition_counts = map(
        partial(_count_episodes, config), iter_episodes(partitions, config.truncation_mode)
    )
    return reduce(_merge_counts, partition_counts)


def _count_episodes(config: _CountingConfig, episodes: Episodes) -> _FoldCounts:
    if (max_abs_reward := np.abs(episodes.reward).max(initial=0)) > _MAX_ABS_REWARD:
        raise InputError(
            f"`reward` has a value of magnitude {max_abs_reward:g}, but comparing actions requires at most "
            f"{_MAX_ABS_REWARD:g}. Express the reward in a larger unit."
        )
    transition_codes, step_transition = np.unique(
        encode_transitions(episodes, config.state_count, config.action_count), return_inverse=True
    )
    step_weights = config.weighting.compute_weights(episodes) if config.weighting else None
    lengths = np.diff(episodes.offsets)
    start_states = episodes.state[episodes.offsets[:-1]]

    reward_powers = np.zeros((config.fold_count, REWARD_POWER_COUNT, len(transition_codes)))
    start_counts = np.zeros((config.fold_count, config.state_count))
    for fold_index, weights in enumerate(assign_folds(episodes, config.fold_count, config.seed)):
        is_in_fold = weights > 0
        step_indices = np.flatnonzero(np.repeat(is_in_fold, lengths))
        rewards = episodes.reward[step_indices]
        transitions = step_transition[step_indices]
        terms = np.repeat(weights, lengths * is_in_fold)
        if step_weights is not None:
            terms *= step_weights[step_indices]
        for power in range(REWARD_POWER_COUNT):
            reward_powers[fold_index, power] = np.bincount(transitions, terms, len(transition_codes))
            terms *= rewards
        start_counts[fold_index] = np.bincount(start_states, weights, config.state_count)

    return _FoldCounts(transition_codes, reward_powers, start_counts)


def _merge_counts(left: _FoldCounts, right: _FoldCounts) -> _FoldCounts:
    transition_codes = np.union1d(left.transition_codes, right.transition_codes)
    reward_powers = np.zeros((len(left.reward_powers), REWARD_POWER_COUNT, len(transition_codes)))
    for counts in (left, right):
        reward_powers[:, :, np.searchsorted(transition_codes, counts.transition_codes)] += (
            counts.reward_powers
        )
    return _FoldCounts(transition_codes, reward_powers, left.start_counts + right.start_counts)
