"""Iteration over the episodes of a log, and the integer codes of their pairs and transitions."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stateworth.array_types import IntArray
from stateworth.episodes import Episodes, TruncationMode, apply_truncation_mode, select_episodes
from stateworth.logs.dataset import IndexedPartitions
from stateworth.offline.empirical_mdp import TERMINAL


class PairIndex(NamedTuple):
    """The attributes of an `EmpiricalMDP` that are needed to find the pair of a step."""

    pair_codes: IntArray
    action_count: int

    def find_pairs(self, episodes: Episodes) -> IntArray:
        """Return the pair index of each step."""
        return np.searchsorted(self.pair_codes, _encode_pairs(episodes, self.action_count))


def prepare_episodes(episodes: Episodes, truncation_mode: TruncationMode) -> Episodes:
    """Apply `truncation_mode`, and remove the episodes of weight 0, whose pairs the empirical MDP omits."""
    episodes = apply_truncation_mode(episodes, truncation_mode)
    return episodes if episodes.weight is None else select_episodes(episodes, episodes.weight > 0)


def iter_episodes(partitions: IndexedPartitions, truncation_mode: TruncationMode) -> Iterator[Episodes]:
    """Yield the result of `prepare_episodes` for each partition."""
    for _, episodes in partitions:
        yield prepare_episodes(episodes, truncation_mode)


def encode_transitions(episodes: Episodes, state_count: int, action_count: int) -> IntArray:
    """Return the code of each step's transition, as in `EmpiricalMDP.transition_codes`."""
    next_state_codes = np.where(episodes.terminated, TERMINAL, episodes.next_state) - TERMINAL
    return _encode_pairs(episodes, action_count) * (state_count + 1) + next_state_codes


def _encode_pairs(episodes: Episodes, action_count: int) -> IntArray:
    assert episodes.action is not None
    return episodes.state.astype(np.int64) * action_count + episodes.action
