"""The geometry of a grid problem, which reports use to draw it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class GridLayout:
    """The positions of a problem's states. The cell in row r and column c is state `r * column_count + c`.

    Attributes:
        rows: One character per cell: "." is empty, "#" is a wall and "S" is an initial state. Any other
            character is a symbol that the problem defines, such as "G" for a goal.
        moves: The intended (row offset, column offset) of each action label.
    """

    rows: tuple[str, ...]
    moves: Mapping[Any, tuple[int, int]]
