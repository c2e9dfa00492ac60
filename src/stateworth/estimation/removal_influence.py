"""A pass over a log that sums the moments of each sampling unit's influence on the removal effects.

A *unit* is an episode or, in a log with clusters, the episodes of one cluster in one group. A step from S to
S' with the reward R changes the batch TD start value by

    visits[S] / (the number of steps from S) * (R + gamma V[S'] - V[S]),

where `visits` is the expected discounted number of visits. Let y be the sum of those changes over a unit, and
u the same sum in the chain without a channel (see `removal_chain`), both divided by the start value. The
unit's influence on the channel's removal effect e is x = (1 - e) y - u. The sum of x^2 over the units is the
sandwich variance of e, which is valid whether or not the state is Markov.

Computing every x would cost steps * channels. In a large log with many channels, x is always computed for the
channels that the unit visits. For the other channels, it is computed in a random sample of the units, and
weighted by the inverse of the sampling probability.
"""

import operator
from functools import partial
from typing import NamedTuple

import numpy as np

from stateworth.array_types import BitsArray, FloatArray, IntArray
from stateworth.episodes import Episodes, TruncationMode, apply_truncation_mode
from stateworth.logs.clusters import get_cluster_offsets
from stateworth.logs.dataset import EpisodeDataset, IndexedPartitions, KernelColumns, get_kernel_columns
from stateworth.runtime.jit import nonallocating_kernel
from stateworth.runtime.kernel_inputs import as_readonly_inputs
from stateworth.runtime.rng import derive_run_keys, get_random_bits

# This many units of a group are sampled uniformly, and as many again in proportion to y^2. The relative error
# of the sampled part of a variance is then about 1% for light-tailed influences.
SAMPLED_UNIT_COUNT = 20_000

# A loop over all channels is vectorized, and about this many times faster per channel than a loop over the
# visited channels. A unit is sampled at least with the probability at which both loops cost the same.
_VECTORIZATION_SPEEDUP = 4

_MIN_DIVISOR = 1e-6  # If one unit has all the episodes of a group, x is 0 and so is 1 - leverage.
_EPISODE_INDEX_BITS = 40  # An episode with no id is numbered (partition index << 40) + its index there.
_MOMENTS = _SQUARES, _CUBES, _PRODUCTS = range(3)


class InfluenceModel(NamedTuple):
    """The coefficients of the influences. Both kinds of step weight are divided by the start value.

    Attributes:
        value: V, per node.
        step_weight: `visits` divided by the number of steps, per node.
        removed_value: `value` without each channel, with a column for each channel of the node's group.
        removed_step_weight: `step_weight` without each channel, with the same shape.
        state_column: The column of each state's channel.
        state_group: The group of each state.
        group_offsets: The first channel of each group, followed by the channel count.
        effect: The removal effect of each channel.
        episode_counts: The weighted number of episodes in each group.
        relative_variance: For each group, an estimate of the sum of y^2. It only guides the sampling.
    """

    value: FloatArray
    step_weight: FloatArray
    removed_value: FloatArray
    removed_step_weight: FloatArray
    state_column: IntArray
    state_group: IntArray
    group_offsets: IntArray
    effect: FloatArray
    episode_counts: FloatArray
    relative_variance: FloatArray


class InfluenceMoments(NamedTuple):
    """For each channel, the sums over units of x^2, x^3 and x y."""

    squares: FloatArray
    cubes: FloatArray
    products: FloatArray


class Units(NamedTuple):
    """The units of a partition. Unit i has the episodes `episode_order[offsets[i]:offsets[i + 1]]`.

    Without clusters, an episode with a frequency weight stands for that many units.
    """

    episode_order: IntArray
    offsets: IntArray
    has_clusters: bool


class _Workspace(NamedTuple):
    """Arrays with one element per column. `u` and `is_visited` are all zeros between units."""

    u: FloatArray
    is_visited: IntArray
    visited_columns: IntArray


def compute_influence_moments(
    dataset: EpisodeDataset, model: InfluenceModel, gamma: float, truncation_mode: TruncationMode, seed: int
) -> InfluenceMoments:
    """Sum the moments of the influences over `dataset`, whose episodes must be grouped by cluster."""
    accumulate = partial(
        _accumulate_partitions, model, gamma, truncation_mode, derive_run_keys(seed, range(1))
    )
    result_bytes = len(_MOMENTS) * model.effect.nbytes
    return InfluenceMoments(
        *dataset.map_reduce(accumulate, operator.add, result_bytes, "Computing removal effects")
    )


def _accumulate_partitions(
    model: InfluenceModel,
    gamma: float,
    truncation_mode: TruncationMode,
    random_key: BitsArray,
    partitions: IndexedPartitions,
) -> FloatArray:
    moments = np.zeros((len(_MOMENTS), len(model.effect)))
    column_count = model.removed_value.shape[1]
    workspace = _Workspace(np.zeros(column_count), *np.zeros((2, column_count), np.uint64))
    for partition_index, episodes in partitions:
        episodes = apply_truncation_mode(episodes, truncation_mode)
        units = find_units(episodes, model.state_group)
        first_episodes = units.episode_order[units.offsets[:-1]]
        if episodes.id_hash is None:
            ids = (first_episodes + (partition_index << _EPISODE_INDEX_BITS)).astype(np.uint64)
        else:
            ids = episodes.id_hash[first_episodes]
        _accumulate_units(
            get_kernel_columns(episodes),
            units,
            get_random_bits(random_key, ids),
            InfluenceModel(*as_readonly_inputs(*model)),
            gamma,
            SAMPLED_UNIT_COUNT,
            workspace,
            moments,
        )
    return moments


def find_units(episodes: Episodes, state_group: IntArray) -> Units:
    """Return the sampling units of `episodes`, a partition that is grouped by cluster."""
    offsets = get_cluster_offsets(episodes)
    episode_order = np.arange(offsets[-1])
    if episodes.cluster_hash is not None:
        episode_group = state_group[episodes.state[episodes.offsets[:-1]]]
        episode_order = np.lexsort((episode_group, episodes.cluster_hash))
        offsets = np.union1d(offsets, np.flatnonzero(np.diff(episode_group[episode_order])) + 1)
    return Units(episode_order, offsets, episodes.cluster_hash is not None)


def correct_leverage(influence: float, leverage: float) -> float:
    """Scale the `influence` of a unit with the fraction `leverage` of the episodes, as the jackknife does."""
    return influence / max(1 - leverage, _MIN_DIVISOR)


@nonallocating_kernel
def _accumulate_units(
    episodes: KernelColumns,
    units: Units,
    random_bits: BitsArray,
    model: InfluenceModel,
    gamma: float,
    sampled_unit_count: int,
    workspace: _Workspace,
    moments: FloatArray,
) -> None:
    """Add the influences of `units` to `moments`. `random_bits` decides whether each unit is sampled."""
    V = model.value
    for unit_index in range(len(random_bits)):
        members = units.episode_order[units.offsets[unit_index] : units.offsets[unit_index + 1]]
        group_index = model.state_group[episodes.state[episodes.offsets[members[0]]]]
        start_node = np.uint64(len(model.state_group) + group_index)
        first_channel = model.group_offsets[group_index]
        column_count = model.group_offsets[group_index + 1] - first_channel

        y = episode_count = 0.0
        step_count = visited_count = 0
        for episode_index in members:
            weight = episodes.weight[episode_index] if units.has_clusters else 1.0
            episode_count += weight
            first_step = episodes.offsets[episode_index]
            y += weight * model.step_weight[start_node] * (V[episodes.state[first_step]] - V[start_node])
            for t in range(first_step, episodes.offsets[episode_index + 1]):
                S = episodes.state[t]
                next_value = 0.0 if episodes.terminated[t] else V[episodes.next_state[t]]
                y += weight * model.step_weight[S] * (episodes.reward[t] + gamma * next_value - V[S])
                step_count += 1
                column = model.state_column[S]
                if not workspace.is_visited[column]:
                    workspace.is_visited[column] = 1
                    workspace.visited_columns[visited_count] = column
                    visited_count += 1

        copy_count = 1.0 if units.has_clusters else episodes.weight[members[0]]
        leverage = episode_count / model.episode_counts[group_index]
        importance = copy_count * (leverage + y * y / model.relative_variance[group_index])
        probability = max(sampled_unit_count * importance, _VECTORIZATION_SPEEDUP * step_count / column_count)
        is_sampled = not random_bits[unit_index] * 2.0**-64 > probability
        unvisited_count = copy_count / probability if probability < 1 else copy_count
        visited_columns = workspace.visited_columns[:visited_count]

        for episode_index in members:
            weight = episodes.weight[episode_index] if units.has_clusters else 1.0
            first_step = episodes.offsets[episode_index]
            # Step `first_step - 1` stands for the undiscounted move from the start node to the first state.
            for t in range(first_step - 1, episodes.offsets[episode_index + 1]):
                if t < first_step:
                    node, next_node, R, discount = start_node, np.uint64(episodes.state[first_step]), 0.0, 1.0
                else:
                    node, next_node = np.uint64(episodes.state[t]), np.uint64(episodes.next_state[t])
                    R, discount = episodes.reward[t], 0.0 if episodes.terminated[t] else gamma
                U, next_U = model.removed_value[node], model.removed_value[next_node]
                step_weight, u = model.removed_step_weight[node], workspace.u
                if is_sampled:
                    for c in range(column_count):
                        u[c] += weight * step_weight[c] * (R + discount * next_U[c] - U[c])
                else:
                    for v in visited_columns:
                        u[v] += weight * step_weight[v] * (R + discount * next_U[v] - U[v])

        correction = correct_leverage(1.0, leverage)
        for v in visited_columns:
            x = (1 - model.effect[first_channel + np.int64(v)]) * y - workspace.u[v]
            _add_moments(moments, first_channel + np.int64(v), copy_count, correction * x, correction * y)
        if is_sampled:
            for c in range(column_count):
                x = (1 - model.effect[first_channel + c]) * y - workspace.u[c]
                count = 0.0 if workspace.is_visited[c] else unvisited_count
                _add_moments(moments, first_channel + c, count, correction * x, correction * y)
                workspace.u[c] = 0.0
        for v in visited_columns:
            workspace.u[v] = 0.0
            workspace.is_visited[v] = 0


def _add_moments(moments: FloatArray, channel: int, unit_count: float, x: float, y: float) -> None:
    index = np.uint64(channel)
    moments[_SQUARES, index] += unit_count * x * x
    moments[_CUBES, index] += unit_count * x * x * x
    moments[_PRODUCTS, index] += unit_count * x * y
