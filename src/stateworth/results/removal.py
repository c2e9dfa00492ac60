"""The result of `estimate` with `removal=True`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import override

import polars as pl

from stateworth.report.spec import IntervalColumns, PlotSpec, TableSection
from stateworth.results.estimate import Estimate
from stateworth.results.value_tables import select_labeled_values
lazy from stateworth.report.plots.contrasts import build_contrast_plot
lazy from stateworth.report.plots.values import MAX_DOT_PLOT_ROW_COUNT

_INTERVAL_COLUMNS = IntervalColumns("low", "high", estimates=("removal_effect", "share"))


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class RemovalEffects(Estimate):
    """The removal effect of each state of a log, with confidence intervals.

    Attributes:
        table: A row for each state: the group and state columns, removal_effect, its limits low and high, and
            share. The effect is the fraction of the start value that is lost if entering the state ends the
            episode with no further reward. The share is the effect divided by the sum of the effects in its
            group. With `history`, a row removes the state after every history, so there are no lag columns.
        overall: The start value of each group: the group columns, value, low, high.
    """

    def _select_largest_effects(self, max_row_count: int) -> pl.DataFrame:
        """Return the rows with the largest effects, by group and then in descending order of effect."""
        table = self.table.sort("removal_effect", descending=True, nulls_last=True, maintain_order=True)
        table = table.head(max_row_count)
        if not self.group_columns:
            return table
        groups = self.table.select(self.group_columns).unique(maintain_order=True)
        rows = groups.join(table, on=self.group_columns, nulls_equal=True, maintain_order="left_right")
        return rows.select(table.columns)

    @override
    def _build_main_sections(self, max_row_count: int) -> list[TableSection]:
        section = TableSection(
            "Removal effects", self._select_largest_effects(max_row_count), _INTERVAL_COLUMNS
        )
        if self.table.height <= max_row_count:
            return [section]
        note = f"Only the {max_row_count:,} largest of {self.table.height:,} effects are shown."
        return [replace(section, truncation_note=note)]

    @override
    def _iter_plots(self) -> Iterator[PlotSpec]:
        table = self._select_largest_effects(MAX_DOT_PLOT_ROW_COUNT)
        title = f"Removal effects, {100 * self.level:g}% intervals"
        if table.height < self.table.height:
            title += f": the {table.height} largest"
        effects = select_labeled_values(table, [*self.group_columns, *self.state_columns], "removal_effect")
        yield build_contrast_plot(title, effects, x_label="fraction of the start value lost")
