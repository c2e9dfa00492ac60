"""The legal moves of one state of a game, with their values."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import override

import numpy as np
import polars as pl

from stateworth.array_types import FloatArray, IntArray
from stateworth.games.value_function import ValueFunction
from stateworth.report.row_selection import limit_rows
from stateworth.report.spec import LabeledValues, PlotSpec, ReportSpec, TableSection
from stateworth.results.base import Result
lazy from stateworth.games.moves import MoveValues
lazy from stateworth.report.plots.boards import build_board_plot
lazy from stateworth.report.plots.values import MAX_DOT_PLOT_ROW_COUNT, build_dot_plot


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class MoveRanking(Result):
    """The legal moves of a state, from the best to the worst. Printing it also draws the board.

    Attributes:
        table: A row for each move: move (its name), afterstate, value (the expected points of the player who
            moves) and, for a network, win (the probability of a win). With search, the column searched says
            whether the value is from the search.
        board: The lines of a diagram of the state.
    """

    table: pl.DataFrame = field()
    board: tuple[str, ...]

    @override
    def build_report_spec(self) -> ReportSpec:
        return replace(
            super().build_report_spec(),
            build_main_sections=lambda max_row_count: [build_move_section(self.table, max_row_count)],
            iter_plots=self._iter_plots,
        )

    def _iter_plots(self) -> Iterator[PlotSpec]:
        if self.board:
            yield build_board_plot(self.title, self.board)
        yield build_move_plot("Value of each move", self.table)

    @override
    def __repr__(self) -> str:
        return "\n".join([*self.board, "", super().__repr__()]).lstrip("\n")


def build_move_section(table: pl.DataFrame, max_row_count: int) -> TableSection:
    """Return the section of a report for the first rows of a table of moves."""
    return limit_rows(TableSection("Moves", table), max_row_count)


def build_move_plot(title: str, table: pl.DataFrame) -> PlotSpec:
    """Return a plot of the values of the first rows of a table of moves."""
    rows = table.head(MAX_DOT_PLOT_ROW_COUNT)
    labels = rows[:, : rows.columns.index("afterstate")]
    return build_dot_plot(title, LabeledValues(labels, rows["value"]), x_label="expected points")


def build_value_columns(value_function: ValueFunction, outputs: FloatArray) -> pl.DataFrame:
    """Return the column value and, for a network, the column win. An unknown value is null."""
    columns = {"value": np.einsum("mk,k->m", outputs, value_function.output_weights) + 0.0}
    if value_function.hidden_unit_count:
        winning_output = np.searchsorted(value_function.game.outcomes, 0, "right") - 1
        columns["win"] = (outputs[:, winning_output].astype(np.float64) + 1) / 2
    return pl.DataFrame(columns, nan_to_null=True)


def build_move_table(
    value_function: ValueFunction, state: IntArray, dice: IntArray, moves: MoveValues
) -> pl.DataFrame:
    """Return the distinct `moves` of `state` and `dice`, from the best to the worst."""
    notation = value_function.game.notation
    table = pl.DataFrame(
        {
            "move": [notation.format_move(state, dice, afterstate) for afterstate in moves.afterstates],
            "afterstate": notation.format_states(moves.afterstates),
        }
    ).hstack(build_value_columns(value_function, moves.outputs))
    if moves.is_searched.any():
        table = table.with_columns(searched=moves.is_searched)
    unsearched_values = np.where(moves.is_searched, 0, table["value"].fill_null(0))
    order = np.lexsort((-unsearched_values, -moves.priorities))
    return table[order].unique("afterstate", keep="first", maintain_order=True)
