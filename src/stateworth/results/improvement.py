"""The result of `improve`."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import override

import polars as pl

from stateworth.report.row_selection import limit_rows
from stateworth.report.spec import IntervalColumns, PlotSpec, ReportSpec, TableSection
from stateworth.results.base import Result
from stateworth.results.value_tables import build_overall_section, select_labeled_values
lazy from stateworth.report.plots.values import MAX_DOT_PLOT_ROW_COUNT, build_dot_plot

_GAIN_INTERVAL_COLUMNS = IntervalColumns("low", "high", estimates=("gain",))
_MAX_PLOTTED_CHANGE_COUNT = 15


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Improvement(Result):
    """A policy that improves on the behavior policy of a log, and its estimated value.

    Attributes:
        table: The improved policy: the state columns, action, probability.
        overall: The expected return from the start, estimated by cross-fitting: the group columns, policy,
            value, low, high. The policy is "logged" for the behavior policy, or "improved".
        changes: A row for each state in which the policy changed. After the state columns come logged (the
            most frequent action in the log), action (the new action), gain with its interval low and high
            (per episode), advantage (per visit), tried (the number of steps that took the new action in this
            state) and state_visits. The rows in which action differs from logged come first, and each part is
            in descending order of gain.
        state_columns: The names of the columns that identify a state, including any group columns.
        level: The confidence level of the intervals.
        reading: One line that says how the log was parsed: its layout, and the role of each column.
        title: A one-line description.
        summary: The conclusions, one sentence in each item.
        findings: The diagnostics, each a `Finding`.
        command: The name of the function that returned the result.
        arguments: The keyword arguments of that function that reproduce the result.
    """

    table: pl.DataFrame = field()
    overall: pl.DataFrame
    changes: pl.DataFrame
    state_columns: tuple[str, ...]
    level: float = 0.95
    reading: str = ""

    @override
    def build_report_spec(self) -> ReportSpec:
        return replace(
            super().build_report_spec(),
            log_description=self.reading,
            label_columns=self.state_columns,
            build_main_sections=self._build_main_sections,
            iter_plots=self._iter_plots,
            overall=build_overall_section(self.overall),
        )

    def _build_main_sections(self, max_row_count: int) -> list[TableSection]:
        sections = [TableSection("Policy", self.table)]
        if not self.changes.is_empty():
            sections.insert(0, TableSection("Changes", self.changes, _GAIN_INTERVAL_COLUMNS))
        return [limit_rows(section, max_row_count) for section in sections]

    def _iter_plots(self) -> Iterator[PlotSpec]:
        overall = self.overall.head(MAX_DOT_PLOT_ROW_COUNT)
        values = select_labeled_values(overall, _get_columns_before(overall, "value"))
        yield build_dot_plot(f"Expected return, {100 * self.level:g}% intervals", values)
        if not self.changes.is_empty():
            by_gain = self.changes.sort("gain", descending=True, maintain_order=True)
            changes = by_gain.head(_MAX_PLOTTED_CHANGE_COUNT)
            gains = select_labeled_values(
                changes, [*_get_columns_before(changes, "logged"), "action"], "gain"
            )
            yield build_dot_plot("Changes with the largest gain", gains, x_label="gain")


def _get_columns_before(table: pl.DataFrame, column: str) -> list[str]:
    return table.columns[: table.get_column_index(column)]
