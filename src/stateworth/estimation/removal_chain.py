"""The empirical Markov chain of a log, solved with each channel removed in turn.

A *channel* is a state or, with `history`, all the states that have the same current label. Removing it ends
an episode on entry, with no further reward. Let V = b + W V be the Bellman equations of batch TD,
N = (I - W)^-1, and d the row of N for the start node: the expected discounted number of visits to each state.
Without the single state s, the values and the visits are

    U = V - N[:, s] V[s] / N[s, s],        d - N[s, :] d[s] / N[s, s],

so one matrix inverse gives the results for every s. Here d[s] / N[s, s] is the discounted probability of
reaching s. With `history`, there are far fewer channels than states, and each takes two sparse solves.
"""

from typing import NamedTuple

import numpy as np

from stateworth import progress
from stateworth.array_types import FloatArray, IntArray
from stateworth.estimation.bellman_system import BellmanSolution
from stateworth.numerics.coo import COOMatrix, select_entries, sum_matrices
from stateworth.numerics.csr import CSRMatrix, rows_to_indptr
from stateworth.numerics.linear_solver import solve_linear_system


class ChannelIndex(NamedTuple):
    """The assignment of states to channels. Each group has its own channels.

    Attributes:
        state_channel: The channel of each state. It is non-decreasing.
        group: The group of each channel.
        column: The index of each channel within its group.
        group_offsets: The first channel of each group, followed by the channel count.
    """

    state_channel: IntArray
    group: IntArray
    column: IntArray
    group_offsets: IntArray

    @property
    def column_count(self) -> int:
        """The largest number of channels in a group."""
        return int(self.column.max()) + 1


class RemovedChains(NamedTuple):
    """The solutions without each channel. A matrix has a row per node and a column per `ChannelIndex.column`.

    Attributes:
        value: The value of each node without the channel, which is 0 in the channel.
        visits: The expected discounted number of visits to each node, which is 0 in the channel.
        entry_probability: For each state, the discounted probability that an episode first enters the state's
            channel at that state.
    """

    value: FloatArray
    visits: FloatArray
    entry_probability: FloatArray


def build_channel_index(state_channel: IntArray, state_group: IntArray) -> ChannelIndex:
    """Return the index of the channels. Both arguments have one element per state, and are non-decreasing."""
    group = state_group[np.diff(state_channel, prepend=-1) > 0]
    group_offsets = rows_to_indptr(group, group[-1] + 1)
    return ChannelIndex(state_channel, group, np.arange(len(group)) - group_offsets[group], group_offsets)


def solve_removed_chains(
    transition_sums: COOMatrix, solution: BellmanSolution, channels: ChannelIndex
) -> tuple[RemovedChains, FloatArray]:
    """Solve the chain without each channel.

    Args:
        transition_sums: The `bootstrap_weights` of the TD targets.
        solution: The batch TD solution. A state that it does not identify ends an episode, with its imputed
            value as the reward.
        channels: The channels.

    Returns:
        The solutions, and d: the expected discounted number of visits to each node in the complete chain.
    """
    node_count, state_count = len(solution.value), len(channels.state_channel)
    W = transition_sums._replace(data=transition_sums.data * solution.target_weight[transition_sums.row])
    is_start = (np.arange(node_count) >= state_count).astype(float)
    visits = _solve_system(_transpose_matrix(W, node_count), is_start)
    shape = node_count, channels.column_count
    chains = RemovedChains(np.zeros(shape), np.zeros(shape), np.zeros(state_count))
    if len(channels.group) == state_count:
        _remove_states(W, solution.value, visits, channels, chains)
    else:
        _remove_channels(W, solution.value, is_start, channels, chains)
    return chains, visits


def _remove_states(
    W: COOMatrix, V: FloatArray, visits: FloatArray, channels: ChannelIndex, chains: RemovedChains
) -> None:
    """Fill `chains` for channels of one state each, from the dense matrix N of each group."""
    state_offsets = channels.group_offsets
    entry_offsets = np.searchsorted(W.row, state_offsets)
    for group_index in range(len(state_offsets) - 1):
        first_state, stop_state = state_offsets[group_index : group_index + 2]
        states, size = slice(first_state, stop_state), stop_state - first_state
        entries = slice(*entry_offsets[group_index : group_index + 2])
        matrix = np.eye(size)
        matrix[W.row[entries] - first_state, W.column[entries] - first_state] -= W.data[entries]
        N = np.linalg.inv(matrix)
        del matrix

        chains.entry_probability[states] = entry_probability = visits[states] / N.diagonal()
        chains.value[states, :size] = V[states, None] - N * (V[states] / N.diagonal())
        chains.visits[states, :size] = visits[states, None] - N.T * entry_probability
        start_node = state_offsets[-1] + group_index
        chains.value[start_node, :size] = V[start_node] - entry_probability * V[states]
        chains.visits[start_node, :size] = 1


def _remove_channels(
    W: COOMatrix, V: FloatArray, is_start: FloatArray, channels: ChannelIndex, chains: RemovedChains
) -> None:
    """Fill `chains` one column at a time. The groups are disconnected, so one solve serves them all."""
    node_count = len(V)
    transposed = _transpose_matrix(W, node_count)
    node_column = np.full(node_count, -1)
    node_column[is_start == 0] = channels.column[channels.state_channel]
    with progress.track_task("Removing channels", channels.column_count) as report_progress:
        for column in range(channels.column_count):
            is_kept = node_column != column
            # With no transitions out of the channel, an episode visits it at most once.
            lost_value = _solve_system(select_entries(W, is_kept[W.row]), V * ~is_kept)
            visits = _solve_system(select_entries(transposed, is_kept[transposed.column]), is_start)
            chains.value[:, column] = V - lost_value
            chains.visits[:, column] = visits * is_kept
            chains.entry_probability[np.flatnonzero(~is_kept)] = visits[~is_kept]
            report_progress(1)


def _transpose_matrix(matrix: COOMatrix, row_count: int) -> COOMatrix:
    return sum_matrices([COOMatrix(matrix.column, matrix.row, matrix.data)], row_count)


def _solve_system(W: COOMatrix, b: FloatArray) -> FloatArray:
    """Solve x = b + W x. The entries of `W` are sorted by row."""
    return solve_linear_system(CSRMatrix(rows_to_indptr(W.row, len(b)), W.column, W.data), b)
