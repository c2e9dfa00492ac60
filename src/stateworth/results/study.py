"""The result of `compare`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import override

import polars as pl

from stateworth.grid_layout import GridLayout
from stateworth.report.row_selection import limit_checkpoints, limit_rows, select_evenly_spaced
from stateworth.report.spec import (
    Curve,
    IntervalColumns,
    LabeledValues,
    PlotSpec,
    ReportSpec,
    SliderSpec,
    TableSection,
)
from stateworth.results.base import Result
from stateworth.results.value_tables import get_interval, sort_numeric_labels
from stateworth.tables.label_order import number_repeated_labels
lazy from stateworth.report.plots.curves import (
    MAX_CURVE_POINT_COUNT,
    MAX_LABELED_CURVE_COUNT,
    YAxis,
    build_learning_curve_plot,
    build_sweep_plot,
)
lazy from stateworth.report.plots.values import (
    MAX_DOT_PLOT_ROW_COUNT,
    MAX_GROUPED_SERIES_COUNT,
    build_dot_plot,
    build_grouped_dot_plot,
    build_heat_map_plot,
)

_AXIS_LABEL_BY_METRIC = {
    "rms": "RMS error",
    "return": "mean return",
    "discounted_return": "mean discounted return",
    "reward_per_step": "reward per step",
    "greedy_value": "value of the greedy policy",
}
_DIFFERENCE_INTERVAL_COLUMNS = IntervalColumns("low", "high", estimates=("difference",))
_SWEEP_INTERVAL_COLUMNS = IntervalColumns(
    "low", "high", estimates=("score", "fresh", "fresh_low", "fresh_high")
)
_SWEEP_NON_PARAMETER_COLUMNS = ("sweep", "method", "score", "low", "high", "best", "^fresh.*$")
_MAX_PLOTTED_STATE_COUNT = 20
_MAX_PLOTTED_ACTION_VALUE_COUNT = 2_000


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Study(Result):
    """A comparison of methods over many independent runs.

    A checkpoint is a number of episodes or steps after which the runs are evaluated. In each table, the
    checkpoint column is named "episodes" or "steps", as `budget` says. A metric is a column of `curves`, such
    as rms or greedy_value. A score is a value of the one metric that ranks the methods, which is `measure`.

    Attributes:
        table: The same as `curves` by default. With `by_state=True` or `by_action=True`, it has a row for
            each method, checkpoint and state, or state and action.
        curves: The learning curves, with a row for each method and checkpoint. For prediction, the metrics
            are rms (the RMS error) with its 95% interval rms_low and rms_high, bias, sd, and floor (the
            asymptotic lower bound on the error or, for a linear method, the smallest error that its
            features allow). For control, they are return (undiscounted),
            discounted_return, episode_length and reward_per_step, each with its _low and _high, greedy_value
            (the exact value of the greedy policy), and never_ends (the number of runs whose greedy policy may
            not terminate). A mean over runs is null if any run has no value.
        by_state: The estimates by method, checkpoint and state: exact, mean, sd and others. None if that
            table is large and `by_state=True` was not passed.
        differences: The paired differences between methods: method, against, the checkpoint, difference, low,
            high. The difference is the score of `method` minus the score of the method `against`.
        sweep: A row for each setting of a parameter sweep: sweep, method, a column for each swept parameter,
            score, low, high, best, and fresh (the best setting's score on new runs). None without a sweep.
        runs: The metrics of each run, or None unless `keep_runs=True` was passed.
        budget: The unit of the checkpoints, "episodes" or "steps".
        measure: The name of the metric that ranks the methods: "rms" for prediction, and for control "return"
            at gamma 1, "discounted_return" below it, or "reward_per_step" in a continuing task.
        change_counts: The numbers of episodes or steps after which the problem was replaced.
        build_state_table: The function that computes `by_state`, or None if there is no such table.
        layout: The grid, or None if the problem is not a grid world.
        title: A one-line description.
        summary: The conclusions, one sentence in each item.
        findings: The diagnostics, each a `Finding`.
        command: The name of the function that returned the result.
        arguments: The keyword arguments of that function that reproduce the result.
    """

    table: pl.DataFrame = field()
    budget: str
    curves: pl.DataFrame
    measure: str
    build_state_table: Callable[[], pl.DataFrame] | None
    differences: pl.DataFrame
    sweep: pl.DataFrame | None = None
    runs: pl.DataFrame | None = None
    change_counts: tuple[int, ...] = ()
    layout: GridLayout | None = None

    @cached_property
    def by_state(self) -> pl.DataFrame | None:
        """The estimates by method, checkpoint and state, or None. They are computed on first access."""
        return self.build_state_table() if self.build_state_table else None

    @override
    def build_report_spec(self) -> ReportSpec:
        return replace(
            super().build_report_spec(),
            build_main_sections=self._build_main_sections,
            build_detail_sections=self._build_detail_sections,
            iter_plots=self._iter_plots,
            build_slider=self._build_slider,
        )

    def _select_best_methods(self, max_count: int) -> list[str]:
        """Return the `max_count` methods with the best final `measure`, in their original order."""
        final_rows = self.curves.unique("method", keep="last", maintain_order=True)
        ranked_indices = final_rows[self.measure].arg_sort(descending=self.measure != "rms", nulls_last=True)
        return final_rows["method"].gather(ranked_indices.head(max_count).sort()).to_list()

    def _select_final_rows(self) -> pl.DataFrame:
        return self.table.filter(pl.col(self.budget) == pl.col(self.budget).max())

    def _build_metric_section(self, title: str, table: pl.DataFrame) -> TableSection:
        """Return a section of `table` with `measure` first, and only the other columns that add to it."""
        low, high = f"{self.measure}_low", f"{self.measure}_high"
        if self.measure in table.columns:
            leading_columns = ["method", self.budget, self.measure, low, high]
            hidden_columns = ["^.*_(low|high)$"]
            if self.measure == "return":  # At gamma 1, the two returns are equal.
                hidden_columns.append("discounted_return")
            elif self.measure == "reward_per_step" and not _has_values(table, "return"):
                hidden_columns += ["return", "discounted_return", "episode_length", "never_ends"]
            other_columns = table.drop(*leading_columns, *hidden_columns, strict=False).columns
            table = table.select(*leading_columns, *other_columns)
            if "_" in self.measure:  # The full names would make the table too wide for a terminal.
                table = table.rename({low: "low", high: "high"})
                low, high = "low", "high"
        return TableSection(title, table, IntervalColumns(low, high, (self.measure, "bias", "sd")))

    def _build_main_sections(self, max_row_count: int) -> list[TableSection]:
        sections = []
        if self.sweep is not None:
            sweep = self.sweep.drop("sweep")
            if sweep.height > max_row_count:  # Truncation must not drop the best settings.
                sweep = sweep.sort("best", descending=True, maintain_order=True)
            sections.append(limit_rows(TableSection("Sweep", sweep, _SWEEP_INTERVAL_COLUMNS), max_row_count))
        checkpoints = self._build_metric_section("Checkpoints", self.table)
        return [*sections, limit_checkpoints(checkpoints, self.budget, max_row_count)]

    def _build_detail_sections(self, max_row_count: int) -> list[TableSection]:
        sections = []
        if self.table.columns != self.curves.columns:
            sections.append(self._build_metric_section("Learning curves", self.curves))
        if not self.differences.is_empty():
            differences = _drop_reversed_pairs(self.differences, self.budget)
            sections.append(TableSection("Paired differences", differences, _DIFFERENCE_INTERVAL_COLUMNS))
        return [limit_checkpoints(section, self.budget, max_row_count) for section in sections]

    def _build_slider(self) -> SliderSpec | None:
        if self.layout is None:
            return None
        estimates = self.by_state
        if estimates is not None:
            estimates = estimates.select("method", "state", "exact", "mean", checkpoint=self.budget)
        return SliderSpec(
            layout=self.layout,
            checkpoint_unit=self.budget,
            estimates=estimates,
            method_count=self.curves["method"].n_unique(),
            select_best_methods=self._select_best_methods,
        )

    def _iter_plots(self) -> Iterator[PlotSpec]:
        if _has_values(self.table, "p10") and self.table["state"].n_unique() <= _MAX_PLOTTED_STATE_COUNT:
            yield self._build_state_plot()
        if self.sweep is not None and _has_values(self.sweep, "score"):
            yield from _iter_sweep_plots(self.sweep, self.measure)

        has_several_checkpoints = self.curves[self.budget].n_unique() > 1
        build_metric_plot = self._build_curve_plot if has_several_checkpoints else self._build_dot_plot
        has_greedy_value = _has_values(self.curves, "greedy_value")
        # A report needs at least one plot, so without greedy values even an all-null `measure` is plotted.
        if _has_values(self.curves, self.measure) or not has_greedy_value:
            yield build_metric_plot(self.title, self.measure)
        if has_greedy_value:
            yield build_metric_plot("Value of the greedy policy", "greedy_value")

        if "action" in self.table.columns:
            final_rows = self._select_final_rows()
            if final_rows.height <= _MAX_PLOTTED_ACTION_VALUE_COUNT:
                yield build_heat_map_plot(
                    "Mean action values at the last checkpoint",
                    row_labels=final_rows.select("method", "state"),
                    column_labels=final_rows.select("action"),
                    values=final_rows["mean"],
                )

    def _build_state_plot(self) -> PlotSpec:
        """Return a plot of each method's estimates at the last checkpoint, with the exact values."""
        methods = self._select_best_methods(MAX_GROUPED_SERIES_COUNT)
        final_rows = self._select_final_rows()
        final_rows = sort_numeric_labels(final_rows, ["state"])
        rows_by_method = {method: final_rows.filter(method=pl.lit(method)) for method in methods}
        estimates_by_method = {
            method: LabeledValues(rows.select("state"), rows["mean"], get_interval(rows, "p10", "p90"))
            for method, rows in rows_by_method.items()
        }
        first_method_rows = rows_by_method[methods[0]]
        title = f"Estimates after {final_rows[self.budget][0]:,} {self.budget}"
        if len(methods) < final_rows["method"].n_unique():
            title += f", best {len(methods)} methods"
        return build_grouped_dot_plot(
            title,
            estimates_by_method,
            reference=LabeledValues(first_method_rows.select("state"), first_method_rows["exact"]),
            reference_label="exact",
            x_label="mean estimate, and 10th to 90th percentile of runs",
        )

    def _build_dot_plot(self, title: str, metric: str) -> PlotSpec:
        """Return a plot of `metric` by method, for a study that has a single checkpoint."""
        rows = self.curves.filter(pl.col("method").is_in(self._select_best_methods(MAX_DOT_PLOT_ROW_COUNT)))
        interval = get_interval(rows, f"{metric}_low", f"{metric}_high")
        values = LabeledValues(rows.select("method"), rows[metric], interval)
        return build_dot_plot(title, values, x_label=_AXIS_LABEL_BY_METRIC[metric])

    def _build_curve_plot(self, title: str, metric: str) -> PlotSpec:
        """Return a plot of `metric` against the checkpoint, in which the best methods are labeled."""
        checkpoints = select_evenly_spaced(self.curves[self.budget].unique().sort(), MAX_CURVE_POINT_COUNT)
        table = self.curves.filter(pl.col(self.budget).is_in(checkpoints.implode()))
        curves = [
            Curve(
                method, rows[self.budget], rows[metric], get_interval(rows, f"{metric}_low", f"{metric}_high")
            )
            for (method,), rows in table.group_by("method", maintain_order=True)
        ]
        best_methods = self._select_best_methods(MAX_LABELED_CURVE_COUNT)
        lower_bound = None
        if _has_values(table, "floor"):  # Each linear method has its own bound, so the lowest is drawn.
            floors = table.group_by(self.budget, maintain_order=True).agg(pl.col("floor").min())
            lower_bound = Curve("lower bound", floors[self.budget], floors["floor"])
        return build_learning_curve_plot(
            title,
            [curve for curve in curves if curve.label in best_methods],
            unlabeled_curves=[curve for curve in curves if curve.label not in best_methods],
            lower_bound=lower_bound,
            change_counts=self.change_counts,
            x_label=self.budget,
            y_axis=_get_y_axis(metric),
        )


def _has_values(table: pl.DataFrame, column: str) -> bool:
    return column in table.columns and table[column].count() > 0


def _drop_reversed_pairs(differences: pl.DataFrame, checkpoint_column: str) -> pl.DataFrame:
    """Keep only the first of the rows "A against B" and "B against A", which differ only in sign."""
    methods = ("method", "against")
    pair = pl.struct(checkpoint_column, first=pl.min_horizontal(methods), last=pl.max_horizontal(methods))
    return differences.filter(pair.is_first_distinct())


def _get_y_axis(metric: str) -> YAxis:
    return YAxis(_AXIS_LABEL_BY_METRIC[metric], is_error=metric == "rms")


def _iter_sweep_plots(sweep: pl.DataFrame, metric: str) -> Iterator[PlotSpec]:
    """Yield plots that cover all rows of `sweep`. Sweeps that vary the same parameter share a plot."""
    parameters = sweep.drop(_SWEEP_NON_PARAMETER_COLUMNS).columns
    remaining = sweep
    while not remaining.is_empty():
        # The x axis is the parameter column with the most non-null values. Ties go to the column with the
        # most distinct values, and then to "step".
        x_parameter = max(
            parameters, key=lambda name: (remaining[name].count(), remaining[name].n_unique(), name == "step")
        )
        yield _build_parameter_plot(remaining.drop_nulls(x_parameter), x_parameter, metric)
        remaining = remaining.filter(pl.col(x_parameter).is_null())


def _build_parameter_plot(sweep: pl.DataFrame, parameter: str, metric: str) -> PlotSpec:
    """Return a plot of the score against `parameter`. Each curve holds the other parameters fixed."""
    parameter_texts = sweep[parameter].cast(pl.String)
    x = parameter_texts.cast(pl.Float64, strict=False)
    categories = None
    if x.has_nulls():  # Some values are not numbers, such as the schedule "1/n".
        categories = parameter_texts.unique(maintain_order=True)
        x = parameter_texts.cast(pl.Enum(categories)).to_physical()
    # Removing the parameter from the method's label turns "td:step=0.1,n=4" into "td:n=4".
    curve_label = (
        pl.col("method")
        .str.replace(r" \(\d+\)$", "")  # The suffix of a repeated label.
        .str.replace(f"(?i)^(.*[:,]) *{parameter} *=[^,]*,?", "$1")
        .str.strip_chars(":,")
    )
    points = sweep.with_columns(x=x, curve_label=curve_label)
    best_points = points.filter("best")

    curves = []
    best_labels = set()
    curve_tables = points.partition_by("sweep", "curve_label")
    labels = number_repeated_labels(rows["curve_label"][0] for rows in curve_tables)
    for label, rows in zip(labels, curve_tables, strict=True):
        sorted_rows = rows.sort("x")
        curves.append(Curve(label, sorted_rows["x"], sorted_rows["score"], get_interval(sorted_rows)))
        if rows["best"].any():
            best_labels.add(label)
    labels_by_priority = sorted((curve.label for curve in curves), key=lambda label: label not in best_labels)
    shown_labels = labels_by_priority[:MAX_LABELED_CURVE_COUNT]

    title = f"Sweep of {parameter}"
    if len(shown_labels) < len(curves):
        title += f" ({len(shown_labels)} of {len(curves)} lines)"
    return build_sweep_plot(
        title,
        [curve for curve in curves if curve.label in shown_labels],
        hidden_curves=[curve for curve in curves if curve.label not in shown_labels],
        best_x=best_points["x"],
        best_y=best_points["score"],
        categories=categories,
        x_label=parameter,
        y_axis=_get_y_axis(metric),
    )
