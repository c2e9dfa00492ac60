"""The result of `solve`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import override

import polars as pl

from stateworth.grid_layout import GridLayout
from stateworth.report.spec import GridValues, ReportSpec
from stateworth.results.base import Result
from stateworth.results.value_tables import build_overall_section, iter_grid_or_value_plots


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Solution(Result):
    """The exact values of a problem's non-terminal states.

    Attributes:
        table: A row for each state: state, value, and the standard deviations of the return (return_sd) and
            of the TD target (target_sd). With `optimal=True` the columns are state, value, action; with
            `by_action=True`, state, action, value; and with `sweeps`, there are no standard deviations.
        overall: One row whose value is the expected return from the start.
        policy: The policy that has these values: state, action, probability.
        optimal_actions: With `optimal=True`, a row for every optimal action of each state, including ties:
            state, action, value. Otherwise None.
        build_optimal_action_table: The function that computes `optimal_actions`, or None.
        error_bound: An upper bound on the absolute error of every value.
        layout: The grid, or None if the problem is not a grid world.
        title: A one-line description.
        summary: The conclusions, one sentence in each item.
        findings: The diagnostics, each a `Finding`.
        command: The name of the function that returned the result.
        arguments: The keyword arguments of that function that reproduce the result.
    """

    table: pl.DataFrame = field()
    overall: pl.DataFrame
    policy: pl.DataFrame
    error_bound: float
    layout: GridLayout | None = None
    build_optimal_action_table: Callable[[], pl.DataFrame] | None = None

    @cached_property
    def optimal_actions(self) -> pl.DataFrame | None:
        """Every optimal action of each state, or None. The table is computed on first access."""
        return self.build_optimal_action_table() if self.build_optimal_action_table else None

    @override
    def build_report_spec(self) -> ReportSpec:
        state_table = self.table
        if self.arguments.get("all_ties"):  # Tied actions repeat a state with the same value.
            state_table = self.table.unique("state", keep="first", maintain_order=True)
        grid = None
        if self.layout is not None:
            arrows = self.policy if self.optimal_actions is None else self.optimal_actions
            grid = GridValues(self.layout, state_table["state"], state_table["value"], arrows)
        return replace(
            super().build_report_spec(),
            # `solve` accepts a seed, but is deterministic.
            arguments={name: value for name, value in self.arguments.items() if name != "seed"},
            iter_plots=lambda: iter_grid_or_value_plots(self.title, state_table, grid),
            overall=build_overall_section(self.overall),
            grid=grid,
        )
