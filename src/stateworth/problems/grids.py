"""Vectorized construction of gridworld problems. The cell in row r and column c is state r * width + c."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.grid_layout import GridLayout
from stateworth.numerics.csr import counts_to_indptr
from stateworth.problems.builder import check_problem_size
from stateworth.problems.mdp import Problem

EMPTY_SYMBOL = "."
WALL_SYMBOL = "#"
START_SYMBOL = "S"

# Each move is a (row offset, column offset). The order is clockwise, which `build_slippery_problem` requires.
CARDINAL_MOVES = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1)}
DIAGONAL_MOVES = {"up-right": (-1, 1), "down-right": (1, 1), "down-left": (1, -1), "up-left": (-1, -1)}

_SLIP_DIRECTION_COUNT = 3  # The intended direction and the two perpendicular to it.


@dataclass(frozen=True)
class Grid:
    """A rectangular map and the moves that are available on it.

    Attributes:
        rows: Strings of equal length, with one symbol for each cell.
        terminal_symbols: The symbols of terminal cells. Walls are terminal too, but no move enters one.
        moves: The (row offset, column offset) of each action.
    """

    rows: Sequence[str]
    terminal_symbols: str
    moves: Mapping[str, tuple[int, int]]

    @property
    def height(self) -> int:
        return len(self.rows)

    @property
    def width(self) -> int:
        return len(self.rows[0])

    @cached_property
    def cell_symbols(self) -> NDArray[np.str_]:
        """The symbol of each cell."""
        return to_symbol_array(self.rows)

    @cached_property
    def is_nonterminal(self) -> BoolArray:
        """Whether each cell is non-terminal."""
        return ~np.isin(self.cell_symbols, [WALL_SYMBOL, *self.terminal_symbols])

    @cached_property
    def nonterminal_cells(self) -> IntArray:
        """The indices of the non-terminal cells."""
        return np.flatnonzero(self.is_nonterminal).astype(np.int32)

    def compute_next_cells(self, upward_shift: int | IntArray = 0) -> IntArray:
        """Return the destination of each move, indexed by [non-terminal cell, move].

        A move is clipped to the edges of the map, and a move into a wall stays in its cell.

        Args:
            upward_shift: An additional displacement in rows, such as wind, for each non-terminal cell.
        """
        row_indices, column_indices = np.divmod(self.nonterminal_cells, self.width)
        destinations_by_move = [
            np.clip(row_indices + row_offset - upward_shift, 0, self.height - 1) * self.width
            + np.clip(column_indices + column_offset, 0, self.width - 1)
            for row_offset, column_offset in self.moves.values()
        ]
        destinations = np.stack(destinations_by_move, axis=1)
        is_wall = self.cell_symbols == WALL_SYMBOL
        return np.where(is_wall[destinations], self.nonterminal_cells[:, None], destinations)

    def build_problem(
        self,
        name: str,
        next_cells: IntArray,
        rewards: float | FloatArray,
        gamma: float,
        probabilities: Sequence[float] = (1.0,),
    ) -> Problem:
        """Build the problem on this grid, with a uniform policy.

        Episodes start uniformly in the start cells or, if the map has none, in the non-terminal cells.

        Args:
            name: The name of the problem.
            next_cells: The next states, indexed by [non-terminal cell, move, transition]. The last axis may
                be omitted if the moves are deterministic.
            rewards: One reward for all transitions, or an array ordered like `next_cells`.
            gamma: The discount factor.
            probabilities: The probability of each transition of a move, the same for all cells and moves.
        """
        move_count = len(self.moves)
        pair_count = len(self.nonterminal_cells) * move_count
        transitions_per_pair = len(probabilities)
        next_states = next_cells.ravel().astype(np.int32, copy=False)
        is_start = self.cell_symbols == START_SYMBOL
        if not is_start.any():
            is_start = self.is_nonterminal
        return Problem(
            name=name,
            states=pl.int_range(len(self.cell_symbols), eager=True).alias("state"),
            actions=pl.Series("action", list(self.moves)),
            pair_indptr=counts_to_indptr(self.is_nonterminal * move_count),
            pair_action=np.tile(np.arange(move_count, dtype=np.int32), len(self.nonterminal_cells)),
            policy=np.full(pair_count, 1 / move_count),
            transition_indptr=np.arange(0, len(next_states) + 1, transitions_per_pair, dtype=np.int64),
            probability=np.tile(np.array(probabilities), pair_count),
            next_state=next_states,
            reward=rewards.ravel()
            if isinstance(rewards, np.ndarray)
            else np.full(len(next_states), float(rewards)),
            terminated=(~self.is_nonterminal)[next_states],
            start=is_start / is_start.sum(),
            gamma=gamma,
            layout=GridLayout(tuple(self.rows), dict(self.moves)),
        )


def to_symbol_array(rows: Sequence[str]) -> NDArray[np.str_]:
    """Return the characters of `rows` as a flat array, in row-major order."""
    return np.array(["".join(rows)]).view("U1")


def check_slippery_grid_size(name: str, cell_count: int) -> None:
    """Raise `InputError` if a slippery grid with `cell_count` cells could exceed the size limits."""
    check_problem_size(name, cell_count, cell_count * len(CARDINAL_MOVES) * _SLIP_DIRECTION_COUNT)


def build_slippery_problem(
    name: str, grid: Grid, slip: float, step_reward: float, symbol_rewards: Mapping[str, float], gamma: float
) -> Problem:
    """Build a problem in which a move goes in each perpendicular direction with probability `slip` / 2.

    Args:
        name: The name of the problem.
        grid: A grid with `CARDINAL_MOVES`.
        slip: The probability that a move does not go in the intended direction.
        step_reward: The reward for arriving in a cell whose symbol is not in `symbol_rewards`.
        symbol_rewards: The reward for arriving in a cell, by its symbol.
        gamma: The discount factor.
    """
    move_count = len(CARDINAL_MOVES)
    # A turn is a number of clockwise quarter turns from the intended direction.
    probability_by_turn = {0: 1 - slip, 1: slip / 2, -1: slip / 2}
    possible_turns = [turn for turn, probability in probability_by_turn.items() if probability > 0]
    actual_moves = [[(move + turn) % move_count for turn in possible_turns] for move in range(move_count)]
    next_cells = grid.compute_next_cells().take(actual_moves, axis=1)

    arrival_rewards = np.full(len(grid.cell_symbols), float(step_reward))
    for symbol, reward in symbol_rewards.items():
        arrival_rewards[grid.cell_symbols == symbol] = reward
    probabilities = [probability_by_turn[turn] for turn in possible_turns]
    return grid.build_problem(name, next_cells, arrival_rewards[next_cells], gamma, probabilities)


def with_deterministic_policy(problem: Problem, action_indices: IntArray) -> Problem:
    """Return the grid `problem` with a policy that takes `action_indices[i]` in non-terminal cell i."""
    one_hot_rows = np.eye(len(problem.actions))
    return replace(problem, policy=one_hot_rows[action_indices].ravel())
