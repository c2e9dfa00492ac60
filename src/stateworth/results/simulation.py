"""The result of `simulate`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import override

import polars as pl

from stateworth.grid_layout import GridLayout
from stateworth.report.spec import GridValues, PlotSpec, ReportSpec, TableSection
from stateworth.results.base import Result
lazy from stateworth.report.plots.grids import build_grid_plot
lazy from stateworth.report.plots.values import build_histogram_plot

_MAX_PLOTTED_STEP_COUNT = 200_000


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Simulation(Result):
    """A simulated log. Its steps are generated on demand, so `save` can write more than fits in memory.

    Attributes:
        table: A row for each step: episode, step, state, action, reward, next_state, terminated, truncated.
        generate_batches: A function that yields the table in batches of whole episodes. Every call yields
            the same rows in the same order.
        gamma: The problem's discount, which `estimate` and `improve` use unless they are given another.
        layout: The grid, or None if the problem is not a grid world.
        title: A one-line description.
        summary: The conclusions, one sentence in each item.
        findings: The diagnostics, each a `Finding`.
        command: The name of the function that returned the result.
        arguments: The keyword arguments of that function that reproduce the result.
    """

    generate_batches: Callable[[], Iterator[pl.DataFrame]]
    gamma: float = 1.0
    layout: GridLayout | None = None

    @cached_property
    def table(self) -> pl.DataFrame:
        """All the steps. The first access generates them and keeps them in memory."""
        return pl.concat(self.generate_batches())

    @override
    def iter_batches(self) -> Iterator[pl.DataFrame]:
        is_table_cached = "table" in vars(self)
        return iter([self.table]) if is_table_cached else self.generate_batches()

    @override
    def build_report_spec(self) -> ReportSpec:
        return replace(
            super().build_report_spec(),
            build_main_sections=self._build_main_sections,
            iter_plots=self._iter_plots,
        )

    def _read_first_steps(self, max_step_count: int) -> tuple[pl.DataFrame, bool]:
        """Return the first `max_step_count` steps and whether the log has no more. Stop generating there."""
        batches = []
        step_count = 0
        for batch in self.iter_batches():
            batches.append(batch)
            step_count += batch.height
            if step_count > max_step_count:
                return pl.concat(batches).head(max_step_count), False
        return pl.concat(batches), True

    def _build_main_sections(self, max_row_count: int) -> list[TableSection]:
        steps, is_complete = self._read_first_steps(max_row_count)
        note = "" if is_complete else f"Only the first {max_row_count:,} steps are shown."
        return [TableSection("Steps", steps, truncation_note=note)]

    def _iter_plots(self) -> Iterator[PlotSpec]:
        steps, is_complete = self._read_first_steps(_MAX_PLOTTED_STEP_COUNT)
        suffix = "" if is_complete else f", first {steps.height:,} steps"
        returns = steps.group_by("episode", maintain_order=True).agg(pl.sum("reward"))["reward"]
        if len(returns) == 1:
            yield build_histogram_plot(f"Rewards{suffix}", steps["reward"], x_label="reward", y_label="steps")
        else:
            if not is_complete:
                returns = returns[:-1]  # The last episode may be missing steps.
            yield build_histogram_plot(
                f"Returns{suffix}", returns, x_label="undiscounted return", y_label="episodes"
            )
        if self.layout is not None:
            visits = steps["state"].value_counts()
            grid = GridValues(self.layout, visits["state"], visits["count"])
            yield build_grid_plot(f"Visits{suffix}", grid, colorbar_label="visits")
