"""The result of `estimate` with `versus`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import override

import polars as pl

from stateworth.report.row_selection import find_largest_indices, limit_rows
from stateworth.report.spec import IntervalColumns, PlotSpec, ReportSpec, TableSection
from stateworth.results.estimate import Estimate
from stateworth.results.value_tables import select_labeled_values
lazy from stateworth.report.plots.contrasts import build_contrast_plot
lazy from stateworth.report.plots.values import MAX_DOT_PLOT_ROW_COUNT

_INTERVAL_COLUMNS = IntervalColumns("low", "high", estimates=("difference",))


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class GroupDifferences(Estimate):
    """The value in each group of a log minus the value in the baseline group, with confidence intervals.

    Attributes:
        table: A row for each state and each group other than the baseline: the `by` columns, the state
            columns, the `versus` column, baseline (the label of the baseline group), difference, and its
            limits low and high. The difference is null if either group does not determine the state's value.
            The intervals are not adjusted for multiple comparisons.
        overall: The same for the expected return from the start, with no state columns.
        versus_column: The name of the column whose groups are compared.
        visit_counts: For each row of `table`, the smaller of the state's visit counts in its two groups.
    """

    versus_column: str
    visit_counts: pl.Series

    @override
    def build_report_spec(self) -> ReportSpec:
        return replace(
            super().build_report_spec(),
            label_columns=(*self.group_columns, *self.state_columns, self.versus_column, "baseline"),
            overall=TableSection("Difference from the start", self.overall, _INTERVAL_COLUMNS),
        )

    @override
    def _build_main_sections(self, max_row_count: int) -> list[TableSection]:
        section = TableSection("Differences by state", self.table, _INTERVAL_COLUMNS)
        return [limit_rows(section, max_row_count, self.visit_counts)]

    @override
    def _iter_plots(self) -> Iterator[PlotSpec]:
        intervals = f"{100 * self.level:g}% intervals"
        table = self.table[find_largest_indices(self.visit_counts, MAX_DOT_PLOT_ROW_COUNT)]
        scope = f": the {table.height} most visited" if table.height < self.table.height else ""
        yield self._build_plot(f"Differences by state, {intervals}{scope}", table, self.state_columns)
        overall = self.overall.head(MAX_DOT_PLOT_ROW_COUNT)
        scope = f": the first {overall.height}" if overall.height < self.overall.height else ""
        yield self._build_plot(f"Difference from the start, {intervals}{scope}", overall, ())

    def _build_plot(self, title: str, table: pl.DataFrame, state_columns: tuple[str, ...]) -> PlotSpec:
        label_columns = [*self.group_columns, *state_columns]
        groups = self.overall[self.versus_column]
        has_one_comparison = groups.n_unique() == 1
        if not (has_one_comparison and state_columns):
            label_columns.append(self.versus_column)
        x_label = f"{groups[0] if has_one_comparison else 'value'} minus {self.overall['baseline'][0]}"
        differences = select_labeled_values(table, label_columns, "difference")
        return build_contrast_plot(title, differences, x_label=x_label)
