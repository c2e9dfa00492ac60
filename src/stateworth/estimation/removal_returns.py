"""Monte Carlo removal effects, which use the logged episodes and no model.

Let g be the return of an episode, and l the part of g from its first visit to a channel onward, or 0 if it
has no such visit. The channel's removal effect is e = sum(l) / sum(g). With g and l summed over a sampling
unit (see `removal_influence`), the unit's influence on e is x = (l - e g) / sum(g). The moments of x follow
from the sums of l^i g^j, so one pass suffices, and its cost does not depend on the number of channels.
"""

import operator
from functools import partial

import numpy as np

from stateworth.array_types import FloatArray, IntArray
from stateworth.episodes import TruncationMode, apply_truncation_mode
from stateworth.estimation.removal_chain import ChannelIndex
from stateworth.estimation.removal_influence import InfluenceMoments, Units, correct_leverage, find_units
from stateworth.logs.dataset import EpisodeDataset, IndexedPartitions, KernelColumns, get_kernel_columns
from stateworth.runtime.jit import nonallocating_kernel
from stateworth.runtime.kernel_inputs import as_readonly_inputs

# The sums over units, for each channel and then for each group. A group is a channel with l = g.
_SUMS = _L, _LL, _LG, _LLL, _LLG, _LGG = range(6)
_CANCELLATION_TOLERANCE = 1e-10  # A sum of x^2 below this fraction of its terms is rounding error.


def average_lost_returns(
    dataset: EpisodeDataset,
    channels: ChannelIndex,
    episode_counts: FloatArray,
    gamma: float,
    truncation_mode: TruncationMode,
) -> tuple[FloatArray, InfluenceMoments]:
    """Return the removal effect of each channel, and the moments of its influences.

    Args:
        dataset: The episodes, grouped by cluster.
        channels: The channels.
        episode_counts: The weighted number of episodes in each group.
        gamma: The discount factor.
        truncation_mode: How to handle truncated episodes. None may remain truncated.
    """
    accumulate = partial(
        _accumulate_partitions, channels, dataset.state_group, episode_counts, gamma, truncation_mode
    )
    channel_count = len(channels.group)
    result_bytes = len(_SUMS) * channels.column.nbytes
    sums = dataset.map_reduce(accumulate, operator.add, result_bytes, "Computing removal effects")
    lost, total = sums[:, :channel_count], sums[:, channel_count + channels.group]

    e = lost[_L] / total[_L]
    squares = lost[_LL] - 2 * e * lost[_LG] + e**2 * total[_LL]
    cubes = lost[_LLL] - 3 * e * lost[_LLG] + 3 * e**2 * lost[_LGG] - e**3 * total[_LLL]
    products = lost[_LG] - e * total[_LL]
    has_variance = squares > _CANCELLATION_TOLERANCE * lost[_LL]
    moments = has_variance * np.array([squares, cubes / total[_L], products]) / total[_L] ** 2
    return e, InfluenceMoments(*moments)


def _accumulate_partitions(
    channels: ChannelIndex,
    state_group: IntArray,
    episode_counts: FloatArray,
    gamma: float,
    truncation_mode: TruncationMode,
    partitions: IndexedPartitions,
) -> FloatArray:
    channel_count = len(channels.group)
    sums = np.zeros((len(_SUMS), channel_count + len(episode_counts)))
    for _, episodes in partitions:
        episodes = apply_truncation_mode(episodes, truncation_mode)
        _accumulate_units(
            get_kernel_columns(episodes),
            find_units(episodes, state_group),
            *as_readonly_inputs(channels.state_channel, state_group, episode_counts),
            gamma,
            np.zeros(channel_count),
            np.full(channel_count, -1),
            np.empty(channel_count, np.int64),
            sums,
        )
    return sums


@nonallocating_kernel
def _accumulate_units(
    episodes: KernelColumns,
    units: Units,
    state_channel: IntArray,
    state_group: IntArray,
    episode_counts: FloatArray,
    gamma: float,
    lost_returns: FloatArray,
    last_positions: IntArray,
    visited_channels: IntArray,
    sums: FloatArray,
) -> None:
    """Add `units` to `sums`.

    The three arrays before `sums` are workspaces with one element per channel. `last_positions` holds the
    position in `units.episode_order` of the latest episode that visited the channel.
    """
    for unit_index in range(len(units.offsets) - 1):
        first_position = units.offsets[unit_index]
        first_episode = units.episode_order[first_position]
        g = episode_count = 0.0
        visited_count = 0
        for position in range(first_position, units.offsets[unit_index + 1]):
            episode_index = units.episode_order[position]
            weight = episodes.weight[episode_index] if units.has_clusters else 1.0
            steps = range(episodes.offsets[episode_index], episodes.offsets[episode_index + 1])
            G, discount = 0.0, weight
            for t in steps:
                G += discount * episodes.reward[t]
                discount *= gamma
            g += G
            episode_count += weight

            earlier_return, discount = 0.0, weight
            for t in steps:
                channel = state_channel[episodes.state[t]]
                if last_positions[channel] < first_position:
                    visited_channels[visited_count] = channel
                    visited_count += 1
                    lost_returns[channel] = 0.0
                if last_positions[channel] < position:
                    last_positions[channel] = position
                    lost_returns[channel] += G - earlier_return
                earlier_return += discount * episodes.reward[t]
                discount *= gamma

        group_index = state_group[episodes.state[episodes.offsets[first_episode]]]
        copy_count = 1.0 if units.has_clusters else episodes.weight[first_episode]
        leverage = episode_count / episode_counts[group_index]
        for channel in visited_channels[:visited_count]:
            _add_powers(sums, channel, copy_count, leverage, lost_returns[channel], g)
        _add_powers(sums, len(lost_returns) + group_index, copy_count, leverage, g, g)


def _add_powers(
    sums: FloatArray, index: int, unit_count: float, leverage: float, lost: float, g: float
) -> None:
    sums[_L, index] += unit_count * lost
    lost, g = correct_leverage(lost, leverage), correct_leverage(g, leverage)
    sums[_LL, index] += unit_count * lost * lost
    sums[_LG, index] += unit_count * lost * g
    sums[_LLL, index] += unit_count * lost * lost * lost
    sums[_LLG, index] += unit_count * lost * lost * g
    sums[_LGG, index] += unit_count * lost * g * g
