"""Conversion of state values and policies to the cells of a grid world."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import polars as pl

from stateworth.array_types import FloatArray
from stateworth.grid_layout import GridLayout

type Move = tuple[int, int]  # (row offset, column offset)

EMPTY_SYMBOL = "."
WALL_SYMBOL = "#"

_TIE_TOLERANCE = 1e-9  # Probabilities that differ by less than this are equal.


def get_grid_shape(layout: GridLayout) -> tuple[int, int]:
    """Return the row count and the column count of `layout`."""
    return len(layout.rows), len(layout.rows[0])


def build_value_matrix(layout: GridLayout, values: Mapping[int, float | None]) -> FloatArray:
    """Return `values`, which are keyed by state, in the shape of `layout`. A cell with no value is NaN."""
    matrix = np.full(get_grid_shape(layout), np.nan)
    states = np.array(list(values), dtype=np.int64)
    matrix.flat[states] = np.array(list(values.values()), dtype=float)
    return matrix


def find_most_probable_moves(layout: GridLayout, policy: pl.DataFrame | None) -> dict[int, list[Move]]:
    """Return the most probable moves of `policy` by state.

    Args:
        layout: The grid, which maps each action to a move.
        policy: A table of state, action[, probability], or None for no moves. Without probabilities, every
            row is a move. With them, a state in which all moves are equally probable is omitted.
    """
    if policy is None:
        return {}
    has_probabilities = "probability" in policy.columns
    if has_probabilities:
        probability = pl.col("probability")
        policy = policy.filter(probability >= probability.max().over("state") - _TIE_TOLERANCE)
    moves_by_state = defaultdict(list)
    for state, action in policy.select("state", "action").iter_rows():
        if action in layout.moves:
            moves_by_state[int(state)].append(layout.moves[action])
    return {
        state: moves
        for state, moves in moves_by_state.items()
        if not has_probabilities or len(moves) == 1 or len(moves) < len(layout.moves)
    }
