"""The result of `estimate` with `features`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import override

import polars as pl

from stateworth.report.row_selection import limit_rows
from stateworth.report.spec import IntervalColumns, LabeledValues, PlotSpec, ReportSpec, TableSection
from stateworth.results.estimate import Estimate
lazy from stateworth.report.plots.value_functions import (
    build_calibration_plot,
    build_dependence_plot,
    build_episode_plot,
)
lazy from stateworth.report.plots.values import MAX_DOT_PLOT_ROW_COUNT, build_dot_plot

_MAX_SHOWN_ROW_COUNT = 10  # The first rows of a log only illustrate the table.
_MAX_PLOTTED_FEATURE_COUNT = 30


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FittedEstimate(Estimate):
    """A value function of feature columns. It has the attributes of `Estimate`, and those below.

    `table` is the log's rows with value, low and high. Each is out-of-fold: it comes from the predictors that
    were not trained on the row's episode or cluster. `credit=True` adds next_value and td_error.

    Attributes:
        lambda_weights: The weight of each lambda in the function.
        errors: The RMS error against held-out returns (rmse) of each predictor: "model", "monte-carlo" and
            "constant".
        importances: The feature, its type and its importance, in decreasing order. The importances are the
            mean squared changes in value when one column is permuted, scaled to sum to 1.
        partial_dependence: For each feature, the mean value of a sample of rows when the feature is set to
            each feature_value.
        calibration: For each decile of the out-of-fold value, the mean value, and the mean_return with its
            limits low and high.
        example_episode: The step, value, low and high through one episode. In a two-player game, the values
            are for the player who moves first.
    """

    lambda_weights: Mapping[float, float]
    errors: pl.DataFrame
    importances: pl.DataFrame
    partial_dependence: Mapping[str, pl.DataFrame]
    calibration: pl.DataFrame
    example_episode: pl.DataFrame

    @override
    def build_report_spec(self) -> ReportSpec:
        return replace(
            super().build_report_spec(), label_columns=(), build_detail_sections=self._build_detail_sections
        )

    @override
    def _build_main_sections(self, max_row_count: int) -> list[TableSection]:
        rows = TableSection("Values", self.table, IntervalColumns("low", "high", estimates=("value",)))
        importances = self.importances.with_columns(pl.col("importance").round(3))
        return [
            limit_rows(TableSection("Importance of each feature", importances), max_row_count),
            limit_rows(rows, min(max_row_count, _MAX_SHOWN_ROW_COUNT)),
        ]

    def _build_detail_sections(self, max_row_count: int) -> list[TableSection]:
        interval = IntervalColumns("low", "high", estimates=("mean_return", "value"))
        return [
            TableSection("Held-out error", self.errors),
            TableSection("Calibration", self.calibration, interval),
        ]

    @override
    def _iter_plots(self) -> Iterator[PlotSpec]:
        if self._is_table_of_steps:
            yield from super()._iter_plots()
        values = pl.concat(table["value"] for table in self.partial_dependence.values())
        for name in self.importances["feature"].head(_MAX_PLOTTED_FEATURE_COUNT):
            yield build_dependence_plot(name, self.partial_dependence[name], values)
        importances = self.importances.head(MAX_DOT_PLOT_ROW_COUNT)
        data = LabeledValues(importances.select("feature"), importances["importance"])
        yield build_dot_plot("Importance of each feature", data, "importance")
        yield build_calibration_plot(self.calibration)
        yield build_episode_plot(self.example_episode)
