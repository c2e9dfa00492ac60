"""The first pass over a log: the sums over episodes that determine the values.

Each visit to a state has a target of the form `reward + discount * V(bootstrap state)`, and a batch estimator
sets V(S) to the mean of the targets of S.

- A TD target has the reward of one step, and bootstraps from the next state.
- A Monte Carlo target has the observed return. In a truncated episode, it bootstraps from the last state.

Each episode also visits its group's start node once, and moves from there to its first state with a reward of
0 and no discount. A frequency weight counts as that many copies of an episode.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from stateworth.array_types import FloatArray, IntArray, RecordArray
from stateworth.episodes import (
    Episodes,
    TruncationMode,
    apply_truncation_mode,
    get_episode_weights,
    get_truncation_mask,
)
from stateworth.estimation.heavy_tails import (
    allocate_extreme_rewards,
    collect_extreme_rewards,
    merge_extreme_rewards,
)
from stateworth.logs.clusters import count_clusters_by_node, get_cluster_offsets, group_by_cluster
from stateworth.logs.dataset import EpisodeDataset, IndexedPartitions, KernelColumns, get_kernel_columns
from stateworth.methods.base import TargetKind
from stateworth.numerics.arrays import add_float_records, divide_or_default
from stateworth.numerics.coo import COOMatrix, allocate_matrix, append_terms, sum_matrices
from stateworth.runtime.jit import nonallocating_kernel
from stateworth.runtime.kernel_inputs import as_readonly_inputs

_NODE_SUMS_DTYPE = np.dtype(
    [("visit_count", "f8"), ("episode_count", "f8"), ("reward_sum", "f8"), ("return_sum", "f8")], align=True
)
_ACCUMULATOR_BYTES_PER_NODE = 80  # Approximate, including the workspace.
_NEGLIGIBLE_DISCOUNT = 1e-20  # A smaller discount is rounded to 0, which removes its matrix entry.

# The array `extremes` has the axes (group, quantity, sign). It holds the largest magnitude of each quantity
# with each sign, so that two such arrays are merged by one elementwise maximum.
_QUANTITIES = _NONTERMINAL_REWARD, _LAST_REWARD, _RETURN = range(3)
_SIGNS = _NEGATIVE, _POSITIVE = range(2)


class TargetSums(NamedTuple):
    """The sums of the targets of one estimator.

    Attributes:
        target_count: The number of targets of each node.
        reward_sum: The sum of each node's observed rewards (TD) or observed returns (Monte Carlo).
        bootstrap_weights: The sum of the discounts, with a row per node and a column per bootstrap state.
        reward_scale: For each group, the width of the range of those rewards or returns, extended to 0.
    """

    target_count: FloatArray
    reward_sum: FloatArray
    bootstrap_weights: COOMatrix
    reward_scale: FloatArray


@dataclass(frozen=True)
class SufficientStatistics:
    """The result of the first pass.

    Attributes:
        visit_counts: The number of visits to each node.
        episode_counts: The number of episodes that visit each node.
        cluster_counts: The number of clusters that visit each node. It is None unless some cluster has
            several episodes, in one group or across groups.
        mc_targets: The sums of the Monte Carlo targets.
        td_targets: The sums of the TD targets. `bootstrap_weights` is empty unless transitions were counted.
        observed_range: The minimum and maximum of the observed returns and 0, with shape (2, group count).
        feasible_range: The minimum and maximum return that the observed rewards allow, with the same shape.
        reward_magnitudes: The largest magnitudes of the rewards. The first axis is (non-terminal step, last
            step), the second is (negative, positive), and the third is the group.
        truncation_counts: The number of episodes truncated on reaching each node, in any truncation mode.
        nonterminal_reward_sums: The sum of the rewards of each node's steps that do not terminate.
        extreme_rewards: The smallest and largest rewards of each group. See `heavy_tails`.
        partition_sizes: The number of clusters in each partition, or else the unweighted number of episodes.
    """

    visit_counts: FloatArray
    episode_counts: FloatArray
    cluster_counts: FloatArray | None
    mc_targets: TargetSums
    td_targets: TargetSums
    observed_range: FloatArray
    feasible_range: FloatArray
    reward_magnitudes: FloatArray
    truncation_counts: FloatArray
    nonterminal_reward_sums: FloatArray
    extreme_rewards: FloatArray
    partition_sizes: list[int]

    def get_targets(self, target_kind: TargetKind) -> TargetSums:
        """Return the sums of the targets of `target_kind`."""
        return self.td_targets if target_kind == "td" else self.mc_targets

    def compute_bootstrap_weights(self) -> FloatArray:
        """Return the mean weight of the bootstrap value in each node's Monte Carlo targets."""
        target_counts, weights = self.mc_targets.target_count, self.mc_targets.bootstrap_weights
        return divide_or_default(np.bincount(weights.row, weights.data, len(target_counts)), target_counts)

    def compute_bootstrapped_fraction(self, node_group: IntArray) -> FloatArray:
        """Return the mean weight of the bootstrap value in each group's Monte Carlo targets."""
        weights = self.mc_targets.bootstrap_weights
        target_counts = np.bincount(node_group, self.mc_targets.target_count)
        weight_sums = np.bincount(node_group[weights.row], weights.data, len(target_counts))
        return divide_or_default(weight_sums, target_counts)


class _PassConfig(NamedTuple):
    node_group: IntArray
    group_count: int
    gamma: float
    truncation_mode: TruncationMode
    is_first_visit: bool
    count_transitions: bool


class _Accumulator(NamedTuple):
    node_sums: RecordArray  # of _NODE_SUMS_DTYPE
    extremes: FloatArray
    extreme_rewards: FloatArray
    truncation_counts: FloatArray
    cluster_counts: FloatArray
    terminal_reward_sums: FloatArray
    mc_bootstrap_terms: list[COOMatrix]
    td_bootstrap_terms: list[COOMatrix]
    partition_sizes: dict[int, int]  # by partition index


def compute_sufficient_statistics(
    dataset: EpisodeDataset,
    gamma: float,
    truncation_mode: TruncationMode,
    *,
    is_first_visit: bool,
    count_transitions: bool,
) -> SufficientStatistics:
    """Sum the Monte Carlo and TD targets of `dataset` in one pass.

    Args:
        dataset: The episodes.
        gamma: The discount factor.
        truncation_mode: How to handle truncated episodes.
        is_first_visit: Whether only the first visit to a state in each episode has a Monte Carlo target.
        count_transitions: Whether to compute the TD bootstrap weights, which only batch TD needs.
    """
    dataset = group_by_cluster(dataset)
    config = _PassConfig(
        dataset.node_group, dataset.group_count, gamma, truncation_mode, is_first_visit, count_transitions
    )
    node_count = len(config.node_group)
    total = dataset.map_reduce(
        partial(_accumulate_partitions, config),
        _merge_accumulators,
        _ACCUMULATOR_BYTES_PER_NODE * node_count,
        "Summing returns",
    )

    # A group whose rewards are all 0 has no scale, so it uses the extremes of the whole log.
    extremes = total.extremes
    extremes[~extremes.any(axis=(1, 2))] = extremes.max(axis=0)
    nonterminal_reward = extremes[:, _NONTERMINAL_REWARD].T
    last_reward = extremes[:, _LAST_REWARD].T
    observed_return = extremes[:, _RETURN].T
    if gamma < 1:
        infinite_horizon_return = nonterminal_reward / (1 - gamma)
    else:
        infinite_horizon_return = np.where(nonterminal_reward > 0, np.inf, 0.0)

    visit_counts = total.node_sums["visit_count"]
    episode_counts = total.node_sums["episode_count"]
    spans_groups = sum(total.partition_sizes.values()) < total.cluster_counts[dataset.state_count :].sum()
    has_clusters = dataset.is_grouped_by_cluster and (
        spans_groups or not np.array_equal(total.cluster_counts, episode_counts)
    )
    return SufficientStatistics(
        visit_counts=visit_counts,
        episode_counts=episode_counts,
        cluster_counts=total.cluster_counts if has_clusters else None,
        mc_targets=TargetSums(
            target_count=episode_counts if is_first_visit else visit_counts,
            reward_sum=total.node_sums["return_sum"],
            bootstrap_weights=sum_matrices(total.mc_bootstrap_terms, node_count),
            reward_scale=observed_return.sum(axis=0),
        ),
        td_targets=TargetSums(
            target_count=visit_counts,
            reward_sum=total.node_sums["reward_sum"],
            bootstrap_weights=sum_matrices(total.td_bootstrap_terms, node_count),
            reward_scale=np.maximum(nonterminal_reward, last_reward).sum(axis=0),
        ),
        observed_range=_to_signed_range(observed_return),
        feasible_range=_to_signed_range(np.maximum(infinite_horizon_return, last_reward)),
        reward_magnitudes=np.array([nonterminal_reward, last_reward]),
        truncation_counts=total.truncation_counts,
        nonterminal_reward_sums=total.node_sums["reward_sum"] - total.terminal_reward_sums,
        extreme_rewards=total.extreme_rewards,
        partition_sizes=[total.partition_sizes[index] for index in sorted(total.partition_sizes)],
    )


def _to_signed_range(magnitudes: FloatArray) -> FloatArray:
    """Return (minimum, maximum) for `magnitudes` with the axes (sign, group)."""
    return np.array([-magnitudes[_NEGATIVE], magnitudes[_POSITIVE]]) + 0.0  # Adding 0 converts -0.0 to 0.0.


def _merge_accumulators(total: _Accumulator, other: _Accumulator) -> _Accumulator:
    node_count = len(total.node_sums)
    add_float_records(total.node_sums, other.node_sums)
    total.truncation_counts[:] += other.truncation_counts
    total.cluster_counts[:] += other.cluster_counts
    total.terminal_reward_sums[:] += other.terminal_reward_sums
    merge_extreme_rewards(total.extreme_rewards, other.extreme_rewards)
    np.maximum(total.extremes, other.extremes, out=total.extremes)
    append_terms(total.mc_bootstrap_terms, other.mc_bootstrap_terms, node_count)
    append_terms(total.td_bootstrap_terms, other.td_bootstrap_terms, node_count)
    total.partition_sizes.update(other.partition_sizes)
    return total


def _accumulate_partitions(config: _PassConfig, partitions: IndexedPartitions) -> _Accumulator:
    node_count = len(config.node_group)
    total = _Accumulator(
        node_sums=np.zeros(node_count, _NODE_SUMS_DTYPE),
        extremes=np.zeros((config.group_count, len(_QUANTITIES), len(_SIGNS))),
        extreme_rewards=allocate_extreme_rewards(config.group_count),
        truncation_counts=np.zeros(node_count),
        cluster_counts=np.zeros(node_count),
        terminal_reward_sums=np.zeros(node_count),
        mc_bootstrap_terms=[allocate_matrix(0)],
        td_bootstrap_terms=[allocate_matrix(0)],
        partition_sizes={},
    )
    first_visit_offsets = np.zeros(node_count, np.uint64)
    for partition_index, episodes in partitions:
        _count_truncations(episodes, total.truncation_counts)
        episodes = apply_truncation_mode(episodes, config.truncation_mode)
        total.partition_sizes[partition_index] = len(get_cluster_offsets(episodes)) - 1
        if episodes.cluster_hash is not None:
            total.cluster_counts[:] += count_clusters_by_node(episodes, config.node_group, config.group_count)
        columns = get_kernel_columns(episodes)
        collect_extreme_rewards(columns, *as_readonly_inputs(config.node_group), total.extreme_rewards)

        # A truncated episode has an entry for each step, and one for the start node.
        truncated_lengths = np.diff(episodes.offsets)[get_truncation_mask(episodes)]
        mc_bootstrap = allocate_matrix(truncated_lengths.sum() + len(truncated_lengths))
        _accumulate_episodes(
            columns,
            *as_readonly_inputs(config.node_group),
            config.gamma,
            config.is_first_visit,
            first_visit_offsets,
            total.node_sums,
            total.terminal_reward_sums,
            total.extremes,
            mc_bootstrap,
        )
        if mc_bootstrap.entry_count:
            append_terms(total.mc_bootstrap_terms, [sum_matrices([mc_bootstrap], node_count)], node_count)
        if config.count_transitions:
            append_terms(total.td_bootstrap_terms, _sum_transitions(episodes, config), node_count)
    return total


def _count_truncations(episodes: Episodes, truncation_counts: FloatArray) -> None:
    is_truncated = get_truncation_mask(episodes)
    last_steps = episodes.offsets[1:][is_truncated] - 1
    np.add.at(truncation_counts, episodes.next_state[last_steps], get_episode_weights(episodes)[is_truncated])


def _sum_transitions(episodes: Episodes, config: _PassConfig) -> list[COOMatrix]:
    """Return the TD bootstrap weights of the states, and those of the start nodes."""
    node_count = len(config.node_group)
    episode_weights = get_episode_weights(episodes)

    discounts = np.repeat(config.gamma * episode_weights, np.diff(episodes.offsets))
    terminal_steps = episodes.offsets[1:][~get_truncation_mask(episodes)] - 1
    discounts[terminal_steps] = 0

    first_states = episodes.state[episodes.offsets[:-1]]
    start_nodes = node_count - config.group_count + config.node_group[first_states]
    return [
        sum_matrices([COOMatrix(episodes.state, episodes.next_state, discounts)], node_count),
        sum_matrices([COOMatrix(start_nodes, first_states, episode_weights)], node_count),
    ]


@nonallocating_kernel
def _accumulate_episodes(
    episodes: KernelColumns,
    node_group: IntArray,
    gamma: float,
    is_first_visit: bool,
    first_visit_offsets: IntArray,
    node_sums: RecordArray,
    terminal_reward_sums: FloatArray,
    extremes: FloatArray,
    mc_bootstrap: COOMatrix,
) -> None:
    """Add `episodes` to the sums and `extremes`, and fill `mc_bootstrap` from the truncated episodes.

    Each episode is read backward, so an offset counts steps from its end. `first_visit_offsets` is a
    workspace with one element per node.
    """
    entry_count = 0
    for episode_index in range(len(episodes.weight)):
        weight = episodes.weight[episode_index]
        first_step = episodes.offsets[episode_index]
        last_step = episodes.offsets[episode_index + 1] - 1
        length = episodes.offsets[episode_index + 1] - first_step
        for offset in range(length):
            first_visit_offsets[episodes.state[np.uint64(last_step - offset)]] = offset
        group_index = node_group[episodes.state[first_step]]
        is_truncated = not episodes.terminated[last_step]

        G = 0.0
        weighted_discount = weight
        min_reward = max_reward = min_return = max_return = 0.0
        for offset in range(length):
            S = episodes.state[np.uint64(last_step - offset)]
            R = episodes.reward[np.uint64(last_step - offset)]
            G = R + gamma * G
            first_visit_indicator = np.float64(first_visit_offsets[S] == np.uint64(offset))
            target_indicator = first_visit_indicator if is_first_visit else 1.0
            sums = node_sums[S]
            sums["visit_count"] += weight
            sums["episode_count"] += weight * first_visit_indicator
            sums["reward_sum"] += weight * R
            sums["return_sum"] += weight * target_indicator * G
            min_return, max_return = min(min_return, G), max(max_return, G)
            if is_truncated or offset > 0:
                min_reward, max_reward = min(min_reward, R), max(max_reward, R)
            if is_truncated:
                is_significant = weighted_discount > _NEGLIGIBLE_DISCOUNT * weight
                weighted_discount = gamma * weighted_discount if is_significant else 0.0
                entry_count = _append_entry(
                    mc_bootstrap,
                    entry_count,
                    S,
                    episodes.next_state[last_step],
                    target_indicator * weighted_discount,
                )

        start_node = len(node_sums) - len(extremes) + group_index
        start_sums = node_sums[start_node]
        start_sums["visit_count"] += weight
        start_sums["episode_count"] += weight
        start_sums["return_sum"] += weight * G
        if is_truncated:
            entry_count = _append_entry(
                mc_bootstrap, entry_count, start_node, episodes.next_state[last_step], weighted_discount
            )
        else:
            terminal_reward_sums[episodes.state[last_step]] += weight * episodes.reward[last_step]
        if weight > 0:
            last_reward = episodes.reward[last_step]
            _update_extremes(extremes, group_index, _NONTERMINAL_REWARD, min_reward, max_reward)
            _update_extremes(extremes, group_index, _LAST_REWARD, last_reward, last_reward)
            _update_extremes(extremes, group_index, _RETURN, min_return, max_return)


def _append_entry(matrix: COOMatrix, entry_count: int, row: int, column: int, value: float) -> int:
    """Write an entry after the first `entry_count` entries of `matrix`, and return the new count."""
    matrix.row[entry_count] = row
    matrix.column[entry_count] = column
    matrix.data[entry_count] = value
    return entry_count + 1


def _update_extremes(
    extremes: FloatArray, group_index: int, quantity: int, minimum: float, maximum: float
) -> None:
    extremes[group_index, quantity, _NEGATIVE] = max(extremes[group_index, quantity, _NEGATIVE], -minimum)
    extremes[group_index, quantity, _POSITIVE] = max(extremes[group_index, quantity, _POSITIVE], maximum)
