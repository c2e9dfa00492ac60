"""Tic-tac-toe. A state has the nine cells by rows: 1 for X, -1 for O and 0 if empty. X moves first."""

from typing import override

import numpy as np

from stateworth.array_types import IntArray
from stateworth.errors import InputError
from stateworth.games.game import Game
from stateworth.games.notation import Notation
from stateworth.messages import truncate_repr

_CELL_COUNT = 9
_SYMBOLS = ".XO"  # Indexed by the value of a cell, so -1 is O.
_LINES = np.array([(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)])


def _get_mover(state: IntArray) -> int:
    """Return 1 if X is to move, and -1 if O is."""
    total = 0
    for cell in range(_CELL_COUNT):
        total += state[cell]
    return 1 - 2 * total


def list_afterstates(state: IntArray, dice: IntArray, afterstates: IntArray) -> int:
    count, mover = 0, _get_mover(state)
    for marked_cell in range(_CELL_COUNT):
        if state[marked_cell] == 0:
            for cell in range(_CELL_COUNT):
                afterstates[count, cell] = state[cell]
            afterstates[count, marked_cell] = mover
            count += 1
    return count


def get_result(state: IntArray) -> float | None:
    for line in range(len(_LINES)):
        if abs(state[_LINES[line, 0]] + state[_LINES[line, 1]] + state[_LINES[line, 2]]) == 3:
            return -1.0  # Only the previous move can have completed a line.
    for cell in range(_CELL_COUNT):
        if state[cell] == 0:
            return None
    return 0.0


def encode_state(state: IntArray, features: IntArray) -> None:
    """Mark the cells of the player to move, and then those of the other player."""
    mover = _get_mover(state)
    for cell in range(_CELL_COUNT):
        features[cell] = state[cell] == mover
        features[_CELL_COUNT + cell] = state[cell] == -mover


class TicTacToeNotation(Notation):
    """A state is nine characters by rows, such as "X...O....". A move is a cell from a1 to c3."""

    @override
    def parse_state(self, state: object, size: int) -> IntArray:
        text = state.strip().upper() if isinstance(state, str) else ""
        if len(text) != _CELL_COUNT or not set(text) <= set(_SYMBOLS):
            raise InputError(
                "A tic-tac-toe state must be nine characters by rows, each X, O or '.', such as 'X...O....', "
                f"not {truncate_repr(state)}."
            )
        cells = np.array([(symbol == "X") - (symbol == "O") for symbol in text], np.int8)
        if cells.sum() not in (0, 1):
            raise InputError(
                f"The state {text!r} is illegal: it has {text.count('X')} X and {text.count('O')} O. X moves "
                "first, so it must have as many marks as O, or one more."
            )
        mover = _get_mover(cells)
        if (cells[_LINES] == mover).all(axis=1).any():
            raise InputError(f"The state {text!r} is illegal: a move was made after {_SYMBOLS[mover]} won.")
        return cells

    @override
    def format_states(self, states: IntArray) -> list[str]:
        return np.array(list(_SYMBOLS))[states].view(f"U{_CELL_COUNT}").ravel().tolist()

    @override
    def export_state(self, state: IntArray, example: object = None) -> object:
        return self.format_states(state[None])[0]

    @override
    def format_move(self, state: IntArray, dice: IntArray, afterstate: IntArray) -> str:
        row, column = divmod(int(np.argmax(state != afterstate)), 3)
        return f"{'abc'[column]}{row + 1}"

    @override
    def draw_board(self, state: IntArray) -> list[str]:
        rows = [" ".join(_SYMBOLS[cell] for cell in row) for row in state.reshape(3, 3)]
        return ["  a b c", *(f"{number} {row}" for number, row in enumerate(rows, 1))]


TIC_TAC_TOE: Game = Game(
    name="tic-tac-toe",
    start=[0] * _CELL_COUNT,
    list_afterstates=list_afterstates,
    get_result=get_result,
    encode_state=encode_state,
    feature_count=2 * _CELL_COUNT,
    winning_result=1,
    # The game is deterministic, so the step size 1 gives exact minimax values once every state is visited.
    method="td:step=1",
    episodes=200_000,
    hidden=0,
    epsilon=0.7,
    max_afterstates=_CELL_COUNT,
    max_moves=_CELL_COUNT,
    notation=TicTacToeNotation(),
)
