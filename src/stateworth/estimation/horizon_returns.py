"""Monte Carlo targets with a horizon of N steps.

The target of a visit is the discounted sum of its next N rewards, or of fewer if the episode terminates. If
the episode is truncated after m < N steps, the target also has the term gamma^m V_(N-m)(last state), where
V_k is the k-step value of `horizon_model`. A *bootstrap point* is such a pair of a last state and an m.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.episodes import (
    Episodes,
    TruncationMode,
    apply_truncation_mode,
    get_episode_weights,
    get_truncation_mask,
)
from stateworth.logs.dataset import EpisodeDataset, IndexedPartitions, KernelColumns, get_kernel_columns
from stateworth.numerics.coo import COOMatrix, allocate_matrix, append_terms, sum_matrices
from stateworth.runtime.jit import nonallocating_kernel


class EpisodeLengths(NamedTuple):
    """The greatest episode lengths of a log, after the truncation mode has been applied.

    Attributes:
        max_length: The number of steps in the longest episode.
        max_truncated_length: For each state, the length of the longest episode that is truncated on reaching
            that state, or 0.
    """

    max_length: int
    max_truncated_length: IntArray


class BootstrapPoints(NamedTuple):
    """The bootstrap points of a log, of which there are at most as many as steps in truncated episodes.

    Attributes:
        offsets: The point (state, m) has the index `offsets[state] + m - 1`.
        state: The last state of each point.
        observed_steps: The m of each point.
    """

    offsets: IntArray
    state: IntArray
    observed_steps: IntArray


class ReturnConfig(NamedTuple):
    """The inputs of the targets.

    Attributes:
        horizon: N, reduced if necessary to 1 more than the length of the longest episode.
        discounts: The powers of gamma from 0 to `horizon`.
        point_offsets: `BootstrapPoints.offsets`.
        point_values: V_(N-m)(last state) for each bootstrap point.
    """

    horizon: int
    discounts: FloatArray
    point_offsets: IntArray
    point_values: FloatArray


def measure_episode_lengths(dataset: EpisodeDataset, truncation_mode: TruncationMode) -> EpisodeLengths:
    """Find the greatest episode lengths in one pass over `dataset`."""
    lengths: IntArray = dataset.map_reduce(
        partial(_find_max_lengths, dataset.state_count, truncation_mode),
        lambda total, other: np.maximum(total, other),
        dataset.state_group.nbytes * 2,
        "Measuring episode lengths",
    )
    return EpisodeLengths(int(lengths[-1]), lengths[:-1])


def _find_max_lengths(
    state_count: int, truncation_mode: TruncationMode, partitions: IndexedPartitions
) -> IntArray:
    """Return `max_truncated_length`, followed by `max_length`."""
    max_lengths = np.zeros(state_count + 1, np.int64)
    for _, episodes in partitions:
        episodes = apply_truncation_mode(episodes, truncation_mode)
        lengths, is_truncated = np.diff(episodes.offsets), get_truncation_mask(episodes)
        last_states = episodes.next_state[episodes.offsets[1:][is_truncated] - 1]
        np.maximum.at(max_lengths, last_states, lengths[is_truncated])
        max_lengths[-1] = lengths.max(initial=max_lengths[-1])
    return max_lengths


def enumerate_bootstrap_points(lengths: EpisodeLengths, horizon: int) -> BootstrapPoints:
    """Return every bootstrap point that the truncated episodes need for `horizon`."""
    counts = np.minimum(lengths.max_truncated_length, min(horizon - 1, lengths.max_length))
    offsets = counts.cumsum() - counts
    state = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return BootstrapPoints(offsets, state, np.arange(len(state)) - offsets[state] + 1)


def replace_rewards_with_returns(config: ReturnConfig, episodes: Episodes) -> Episodes:
    """Return `episodes` with the Monte Carlo target of each step as its reward."""
    targets = np.empty(len(episodes.reward))
    _compute_targets(get_kernel_columns(episodes), config, targets)
    return episodes._replace(reward=targets)


@nonallocating_kernel
def _compute_targets(episodes: KernelColumns, config: ReturnConfig, targets: FloatArray) -> None:
    """Fill `targets` in a time that does not depend on the horizon N.

    An episode is divided into blocks of N steps, so that N consecutive steps are a suffix of one block and a
    prefix of the next. Unlike a difference of cumulative sums, their sum has no cancellation error.
    """
    N, discounts = config.horizon, config.discounts
    for episode_index in range(len(episodes.weight)):
        first_step, end = episodes.offsets[episode_index], episodes.offsets[episode_index + 1]
        for block_start in range(first_step, end, N):
            block_end = min(block_start + N, end)
            suffix_return = prefix_return = 0.0
            for t in range(block_end - 1, block_start - 1, -1):
                suffix_return = episodes.reward[t] + discounts[1] * suffix_return
                targets[t] = suffix_return
            if block_end < end:
                for t in range(block_start + 1, block_end):
                    if t + N <= end:
                        prefix_return += discounts[t - block_start - 1] * episodes.reward[t + N - 1]
                    targets[t] += discounts[block_end - t] * prefix_return
        if not episodes.terminated[end - 1]:
            first_point = config.point_offsets[episodes.next_state[end - 1]]
            for m in range(1, min(end - first_step + 1, N)):
                targets[end - m] += discounts[m] * config.point_values[first_point + m - 1]


def sum_bootstrap_weights(dataset: EpisodeDataset, config: ReturnConfig, is_first_visit: bool) -> COOMatrix:
    """Return the sums of gamma^m in the targets, with a row per node and a column per bootstrap point."""
    if not len(config.point_values):
        return allocate_matrix(0)
    size = max(len(dataset.node_group), len(config.point_values))
    start_nodes = dataset.state_count + dataset.state_group
    return dataset.map_reduce(
        partial(_sum_partition_weights, config, start_nodes, is_first_visit, size),
        lambda total, other: sum_matrices([total, other], size),
        config.point_values.nbytes * 4,
        "Summing bootstrap weights",
    )


def _sum_partition_weights(
    config: ReturnConfig,
    start_nodes: IntArray,
    is_first_visit: bool,
    size: int,
    partitions: IndexedPartitions,
) -> COOMatrix:
    terms = [allocate_matrix(0)]
    for _, episodes in partitions:
        lengths = np.diff(episodes.offsets)
        counts = np.minimum(lengths, config.horizon - 1) * get_truncation_mask(episodes)
        episode_index = np.repeat(np.arange(len(lengths)), counts)
        m = np.arange(len(episode_index)) - (counts.cumsum() - counts)[episode_index] + 1
        end = episodes.offsets[1:][episode_index]
        state = episodes.state[end - m]
        point = (config.point_offsets[episodes.next_state[end - 1]] + m - 1).astype(np.int32)
        weight = get_episode_weights(episodes)[episode_index] * config.discounts[m]

        is_start = m == lengths[episode_index]
        starts = COOMatrix(start_nodes[state[is_start]], point[is_start], weight[is_start])
        if is_first_visit:
            is_first = np.empty(len(episodes.state), bool)
            _mark_first_visits(get_kernel_columns(episodes), np.full(len(start_nodes), -1), is_first)
            weight *= is_first[end - m]
        append_terms(terms, [COOMatrix(state, point, weight), starts], size)
    return sum_matrices(terms, size)


@nonallocating_kernel
def _mark_first_visits(episodes: KernelColumns, latest_episode: IntArray, is_first_visit: BoolArray) -> None:
    """Fill `is_first_visit` for each step. `latest_episode` is a workspace with a -1 for each state."""
    for episode_index in range(len(episodes.weight)):
        for t in range(episodes.offsets[episode_index], episodes.offsets[episode_index + 1]):
            is_first_visit[t] = latest_episode[episodes.state[t]] != episode_index
            latest_episode[episodes.state[t]] = episode_index
