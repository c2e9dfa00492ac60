"""The values of legal moves, and the choice among them, for many states at once."""

from typing import NamedTuple

import numpy as np

from stateworth.array_types import BitsArray, BoolArray, FloatArray, IntArray
from stateworth.games.game import Game
from stateworth.games.kernels import compute_outputs, compute_results, list_afterstates
from stateworth.games.self_play import get_winning_result, sample_index
from stateworth.games.value_function import ValueFunction
from stateworth.runtime.jit import i64, nonallocating_kernel
from stateworth.runtime.parallel import raise_if_cancelled
from stateworth.runtime.rng import get_random_bits

SEARCHED_MOVE_COUNT = 8  # A search covers this many moves, which have the highest values before the search.

_REPLY_BATCH_SIZE = 2048  # The number of (state, roll) pairs that a search expands at once.


class MoveValues(NamedTuple):
    """The moves of several states. The moves of state i are the rows `indptr[i]:indptr[i + 1]`."""

    afterstates: IntArray
    indptr: IntArray
    outputs: FloatArray  # For the player who moves (see `value_function`). NaN if absent from a table.
    priorities: (
        FloatArray  # The value, or 0 if unknown, plus a bonus for a move that reaches `winning_result`.
    )
    is_searched: BoolArray

    def find_best_rows(self) -> IntArray:
        """Return the row of each state's move with the highest priority. A tie goes to the first row."""
        starts = self.indptr[:-1]
        best_priorities = np.repeat(np.maximum.reduceat(self.priorities, starts), np.diff(self.indptr))
        best_rows = np.flatnonzero(self.priorities == best_priorities)
        return best_rows[np.searchsorted(best_rows, starts)]


def evaluate_states(value_function: ValueFunction, states: IntArray) -> FloatArray:
    """Return the outputs of `value_function` for the player to move in each of `states`."""
    results = compute_results(value_function.game, states)
    return compute_outputs(value_function, states, np.arange(len(states) + 1), results)


def evaluate_moves(
    value_function: ValueFunction, states: IntArray, dice: IntArray, *, search: bool
) -> MoveValues:
    """Return the moves of the non-terminal `states`, each with its row of `dice`.

    With `search`, the value of a move is the mean over the opponent's rolls of the value after the opponent's
    best reply. The moves that are not searched rank last.
    """
    game = value_function.game
    afterstates, indptr = list_afterstates(game, states, dice)
    results = compute_results(game, afterstates)
    is_winning = -results >= get_winning_result(game, value_function.hidden_unit_count)
    outputs = -compute_outputs(value_function, afterstates, indptr, results)[:, ::-1]

    def compute_priorities() -> FloatArray:
        values = np.einsum("mk,k->m", outputs, value_function.output_weights)
        priorities = np.where(np.isnan(values), 0, values)
        priorities[is_winning] += np.ptp(priorities) + 1
        return priorities

    priorities = compute_priorities()
    is_searched = np.zeros(len(afterstates), bool)
    if search:
        state_indices = np.repeat(np.arange(len(states)), np.diff(indptr))
        ranks = np.arange(len(afterstates)) - indptr[state_indices]
        is_searched[np.lexsort((-priorities, state_indices))[ranks < SEARCHED_MOVE_COUNT]] = True
        rows = np.flatnonzero(is_searched & np.isnan(results))
        outputs[rows] = -_average_best_replies(value_function, afterstates[rows])[:, ::-1]
        priorities = np.where(is_searched, compute_priorities(), -np.inf)
    return MoveValues(afterstates, indptr, outputs, priorities, is_searched)


def _average_best_replies(value_function: ValueFunction, states: IntArray) -> FloatArray:
    """Return, for each of `states`, the mean over the rolls of the outputs of the best move."""
    game = value_function.game
    rolls, roll_counts = np.unique(game.roll_table, axis=0, return_counts=True)
    means = np.empty((len(states), len(value_function.output_weights)))
    batch_size = max(_REPLY_BATCH_SIZE // len(rolls), 1)
    for start in range(0, len(states), batch_size):
        raise_if_cancelled()
        batch = states[start : start + batch_size]
        replies = evaluate_moves(
            value_function,
            np.repeat(batch, len(rolls), axis=0),
            np.tile(rolls, (len(batch), 1)),
            search=False,
        )
        outputs = replies.outputs[replies.find_best_rows()].reshape(len(batch), len(rolls), -1)
        means[start : start + batch_size] = np.average(outputs, axis=1, weights=roll_counts)
    return means


def select_best_moves(
    value_function: ValueFunction, states: IntArray, dice: IntArray, bits: BitsArray, *, search: bool = False
) -> IntArray:
    """Return each state's best afterstate. With `value_function` bound, this is a `Strategy`."""
    moves = evaluate_moves(value_function, states, dice, search=search)
    return moves.afterstates[moves.find_best_rows()]


def select_random_moves(game: Game, states: IntArray, dice: IntArray, bits: BitsArray) -> IntArray:
    """Return a uniformly random afterstate of each of `states`. With `game` bound, this is a `Strategy`."""
    afterstates, indptr = list_afterstates(game, states, dice)
    rows = np.empty(len(states), np.int64)
    _sample_distinct_rows(afterstates, indptr, bits, rows)
    return afterstates[rows]


@nonallocating_kernel
def _sample_distinct_rows(afterstates: IntArray, indptr: IntArray, bits: BitsArray, rows: IntArray) -> None:
    """Set `rows[i]` to a uniform sample of the distinct rows in `afterstates[indptr[i]:indptr[i + 1]]`.

    This is rejection sampling: a row that equals an earlier row of the same range is rejected.
    """
    for group in range(len(rows)):
        start, attempt, is_repeat = indptr[group], 0, True
        while is_repeat:
            row = start + i64(sample_index(get_random_bits(bits[group], attempt), indptr[group + 1] - start))
            attempt, is_repeat = attempt + 1, False
            for earlier_row in range(start, row):
                differing_bits = 0
                for column in range(afterstates.shape[1]):
                    differing_bits |= afterstates[row, column] ^ afterstates[earlier_row, column]
                is_repeat |= differing_bits == 0
            rows[group] = row
