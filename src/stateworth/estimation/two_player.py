"""Values in a two-player constant-sum game, from the estimators of a single agent.

A *view* is an episode with the rewards of one player, the *viewer*. In a log with n states, a view visits
state s if the viewer is to move in s, and state n + s if the opponent is. The two views of all episodes form
an ordinary log, whose Bellman equations have no negative coefficient. Its value of s is the value for the
player to move, and its value of n + s is the value for the other player.

The two views of an episode are perfectly dependent, so they are in one cluster.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
lazy from statistics import NormalDist

import numpy as np
import polars as pl

from stateworth.array_types import FloatArray, IntArray
from stateworth.episodes import Episodes, TruncationMode, apply_truncation_mode
from stateworth.estimation.sufficient_statistics import compute_sufficient_statistics
from stateworth.estimation.tabular import TabularFit
from stateworth.logs.clusters import group_by_cluster
from stateworth.logs.dataset import EpisodeDataset, PartitionLoader
from stateworth.numerics.arrays import divide_or_default
from stateworth.numerics.intervals import SamplingError
from stateworth.runtime.rng import hash_integer_pairs

# The copies of a weighted episode are independent, but a cluster counts as one observation whatever its
# weight. Each copy therefore gets its own cluster, unless that would add more than this many steps to a
# partition. In that case, several copies share a cluster, which widens the intervals.
_MAX_COPIED_STEP_COUNT = 2_000_000


@dataclass(frozen=True, kw_only=True)
class TwoPlayerFit(TabularFit):
    """Values for the player to move. The value of a start node is for the player who moves first.

    Attributes:
        opponent_value: For each state, the value for the other player. It is the constant sum minus `value`,
            unless `gamma` discounts a constant sum that is not 0.
    """

    opponent_value: FloatArray


def fit_two_player_values(
    dataset: EpisodeDataset,
    fit_values: Callable[[EpisodeDataset], TabularFit],
    constant_sum: float,
    gamma: float,
    truncation_mode: TruncationMode,
    level: float,
) -> TwoPlayerFit:
    """Estimate the value of every node of `dataset` for the player to move.

    Args:
        dataset: Episodes that have `changes_player`.
        fit_values: Estimates the values of a single agent's episodes.
        constant_sum: The sum of the two players' rewards on a terminating step. On other steps it is 0.
        gamma: The discount factor.
        truncation_mode: How to handle truncated episodes.
        level: The confidence level of the intervals.
    """
    state_count, group_count = dataset.state_count, dataset.group_count
    dataset = group_by_cluster(dataset)
    views = build_view_dataset(dataset, constant_sum, truncation_mode)
    pooled_fit = fit_values(views)
    # A start node averages the views that start in its group. If the opponent's states form separate groups,
    # those are the first player's views. `split_fit` cannot give the values of the states, because it clips
    # them to the range of the first player's returns.
    split_groups = np.concatenate([dataset.state_group, dataset.state_group + group_count])
    split_fit = fit_values(replace(views, state_group=split_groups))

    def merge_nodes(state_values: np.ndarray, start_values: np.ndarray) -> np.ndarray:
        return np.concatenate([state_values[:state_count], start_values[2 * state_count :][:group_count]])

    attributes = {field.name: getattr(pooled_fit, field.name) for field in fields(TabularFit)}
    for name, attribute in attributes.items():
        if isinstance(attribute, np.ndarray):
            attributes[name] = merge_nodes(attribute, getattr(split_fit, name))
        elif isinstance(attribute, SamplingError):
            attributes[name] = SamplingError(
                *map(merge_nodes, attribute, getattr(split_fit, name), strict=True)
            )
    attributes["statistics"] = replace(
        compute_sufficient_statistics(
            dataset, gamma, truncation_mode, is_first_visit=False, count_transitions=False
        ),
        observed_range=pooled_fit.statistics.observed_range,
        feasible_range=pooled_fit.statistics.feasible_range,
    )
    fit = TwoPlayerFit(**attributes, opponent_value=pooled_fit.value[state_count : 2 * state_count])
    return _widen_for_rare_rewards(fit, dataset.node_group, level)


def _widen_for_rare_rewards(fit: TwoPlayerFit, node_group: IntArray, level: float) -> TwoPlayerFit:
    """Add (max |G| / n)^2 to each node's variance, as one more episode with the most extreme return would.

    Here n is the number of episodes, or of clusters, that visit the node.
    `variance_prior` detects rare rewards by the third moment of the residuals. In a game that moment is
    near 0, because a reward occurs with both signs.
    """
    statistics = fit.statistics
    max_return = abs(statistics.observed_range).max(axis=0)[node_group]
    unit_counts = (
        statistics.episode_counts if statistics.cluster_counts is None else statistics.cluster_counts
    )
    margin = NormalDist().inv_cdf((1 + level) / 2) * divide_or_default(max_return, unit_counts)
    min_feasible, max_feasible = statistics.feasible_range[:, node_group]
    low = np.maximum(fit.value - np.hypot(fit.value - fit.low, margin), min_feasible)
    high = np.minimum(fit.value + np.hypot(fit.high - fit.value, margin), max_feasible)
    return replace(fit, low=np.minimum(low, fit.low), high=np.maximum(high, fit.high))


def build_view_dataset(
    dataset: EpisodeDataset, constant_sum: float, truncation_mode: TruncationMode
) -> EpisodeDataset:
    """Return the two views of each episode of `dataset`, over twice as many states and the same groups."""
    dataset = group_by_cluster(dataset)
    load_views = partial(_load_views, dataset.state_count, constant_sum, truncation_mode)
    labels = dataset.state_labels
    return replace(
        dataset,
        partitions=[partial(load_views, load_partition) for load_partition in dataset.partitions],
        state_group=np.tile(dataset.state_group, 2),
        state_labels=None if labels is None else pl.concat([labels, labels]),
        is_grouped_by_cluster=True,
    )


def _load_views(
    state_count: int, constant_sum: float, truncation_mode: TruncationMode, load_partition: PartitionLoader
) -> Episodes:
    """Return, for each episode of a partition, the first player's view and then the second player's."""
    episodes = load_partition()
    assert episodes.changes_player is not None and episodes.id_hash is not None
    lengths = np.diff(episodes.offsets)
    # The reader adds the outcome to the last step of a truncated episode only in the mode "end".
    has_outcome = apply_truncation_mode(
        episodes, "end" if truncation_mode == "end" else "continue"
    ).terminated
    opponent_reward = constant_sum * has_outcome - episodes.reward
    has_odd_change_count = np.logical_xor.accumulate(episodes.changes_player) ^ episodes.changes_player
    is_second_player = has_odd_change_count ^ np.repeat(has_odd_change_count[episodes.offsets[:-1]], lengths)

    copy_counts = _count_copies(episodes)
    episode_index = np.repeat(np.arange(len(lengths)), 2 * copy_counts)
    view_index = np.arange(len(episode_index)) - np.searchsorted(episode_index, episode_index)
    view_lengths = lengths[episode_index]
    offsets = np.concatenate([[0], np.cumsum(view_lengths)])
    steps = np.repeat(episodes.offsets[episode_index] - offsets[:-1], view_lengths) + np.arange(offsets[-1])
    is_opponent = is_second_player[steps] ^ np.repeat(view_index % 2 == 1, view_lengths)
    is_opponent_next = is_opponent ^ episodes.changes_player[steps]

    id_hash = episodes.id_hash[episode_index].view(np.int64)
    return Episodes(
        state=episodes.state[steps] + np.int32(state_count) * is_opponent,
        reward=np.where(is_opponent, opponent_reward[steps], episodes.reward[steps]),
        next_state=episodes.next_state[steps] + np.int32(state_count) * is_opponent_next,
        terminated=episodes.terminated[steps],
        offsets=offsets,
        weight=None if episodes.weight is None else (episodes.weight / copy_counts)[episode_index],
        wait=None if episodes.wait is None else episodes.wait[steps],
        follow_up=None if episodes.follow_up is None else episodes.follow_up[steps],
        id_hash=hash_integer_pairs(id_hash, view_index),
        cluster_hash=hash_integer_pairs(id_hash, view_index // 2)
        if episodes.cluster_hash is None
        else episodes.cluster_hash[episode_index],
    )


def _count_copies(episodes: Episodes) -> IntArray:
    """Return the number of clusters among which each episode's weight is divided."""
    lengths = np.diff(episodes.offsets)
    if episodes.weight is None or episodes.cluster_hash is not None:
        return np.ones(len(lengths), int)
    extra_copies = np.maximum(episodes.weight - 1, 0)
    fraction = _MAX_COPIED_STEP_COUNT / max(float(extra_copies @ lengths), _MAX_COPIED_STEP_COUNT)
    return 1 + (extra_copies * fraction).astype(int)
