"""The result of `estimate`."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from os import PathLike, fspath
from typing import BinaryIO, override

import polars as pl

from stateworth.errors import InputError
from stateworth.report.row_selection import limit_rows
from stateworth.report.spec import PlotSpec, ReportSpec, TableSection
from stateworth.results.base import Result
from stateworth.results.value_model import ValueModel
from stateworth.results.value_tables import VALUE_INTERVAL_COLUMNS, build_overall_section, iter_value_plots
lazy from stateworth.report.plots.values import build_histogram_plot
lazy from stateworth.results.prediction import PredictionOptions, predict_table
lazy from stateworth.results.transition_counts import TransitionCounter, TransitionCounts, encode_counts
lazy from stateworth.tables.archives import encode_frame, write_archive

_OLD_ESTIMATE_MESSAGE = "This estimate has no model, because an older release created it. Estimate again."


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Estimate(Result):
    """Values estimated from a log, with confidence intervals.

    Attributes:
        table: A row for each state, or for each state and action with `by_action=True`. The columns are the
            group and state columns, [action,] value, the interval's bounds low and high, the sample sizes
            visits and episodes, and others that depend on the method. An undetermined value is null, and a
            bound that the log cannot determine is infinite. With `credit=True`, the table is the log, with
            value, next_value and td_error added to each step.
        overall: The expected return from the start, with a row for each group: the group columns, value,
            low, high.
        state_columns: The names of the columns that identify a state.
        group_columns: The names of the `by` columns. Each combination of their values is one group.
        level: The confidence level of the intervals.
        reading: One line that says how the log was parsed: its layout, and the role of each column.
        model: The function that `predict` applies, and that `save` writes to a .npz file.
        transition_counter: Counts the transitions of the log when `problem` or a .npz file needs them.
        title: A one-line description.
        summary: The conclusions, one sentence in each item.
        findings: The diagnostics, each a `Finding`.
        command: The name of the function that returned the result.
        arguments: The keyword arguments of that function that reproduce the result.
    """

    table: pl.DataFrame = field()
    overall: pl.DataFrame
    state_columns: tuple[str, ...]
    group_columns: tuple[str, ...] = ()
    level: float = 0.95
    reading: str = ""
    model: ValueModel | None = None
    transition_counter: TransitionCounter | None = None

    def predict(
        self,
        rows: object,
        *,
        similar_labels: str | None = None,
        encoding: str | None = None,
        date_format: str | None = None,
        decimal: str | None = None,
        sheet: str | int | None = None,
        workers: int | None = None,
    ) -> pl.DataFrame:
        """Return `rows` with the columns value, low and high. See `stateworth.predict`."""
        options = PredictionOptions(
            similar_labels=similar_labels,
            encoding=encoding,
            date_format=date_format,
            decimal=decimal,
            sheet=sheet,
            workers=workers,
        )
        return predict_table(self.get_model(), rows, options)

    def get_model(self) -> ValueModel:
        """Return `model`, or raise `InputError` if there is none."""
        if self.model is None:
            raise InputError(_OLD_ESTIMATE_MESSAGE)
        return self.model

    def count_transitions(self) -> TransitionCounts:
        """Return the transitions of the log, or raise `InputError` if they do not define a problem."""
        if self.transition_counter is None:
            raise InputError(_OLD_ESTIMATE_MESSAGE)
        return self.transition_counter()

    @override
    def write_model(self, stream: BinaryIO) -> None:
        model = self.get_model()
        data = model.to_data()
        fields = {
            "title": self.title,
            "summary": self.summary,
            "findings": [
                (item.kind, item.message, item.advice, None if item.count is None else int(item.count))
                for item in self.findings
            ],
            # The table of `credit` is not saved, so that argument would not reproduce a loaded estimate.
            "arguments": {
                name: _to_json(value) for name, value in self.arguments.items() if name != "credit"
            },
            "state_columns": self.state_columns,
            "group_columns": self.group_columns,
            "level": self.level,
            "reading": self.reading,
        }
        parts = {"model": data, "problem": encode_counts(self.count_transitions)}
        header = {
            "kind": model.kind,
            "estimate": fields,
            **{name: part.metadata for name, part in parts.items()},
        }
        arrays = {
            f"{prefix}/{name}": array for prefix, part in parts.items() for name, array in part.arrays.items()
        }
        write_archive(stream, header, {"overall": encode_frame(self.overall), **arrays})

    @override
    def build_report_spec(self) -> ReportSpec:
        return replace(
            super().build_report_spec(),
            log_description=self.reading,
            label_columns=(*self.group_columns, *self.state_columns),
            build_main_sections=self._build_main_sections,
            iter_plots=self._iter_plots,
            overall=build_overall_section(self.overall),
        )

    @property
    def _is_table_of_steps(self) -> bool:
        """Whether `table` is the log, whose column names, such as "low", have no special meaning."""
        return bool(self.arguments.get("credit"))

    def _get_visit_counts(self) -> pl.Series | None:
        return self.table.get_column("visits", default=None)

    def _build_main_sections(self, max_row_count: int) -> list[TableSection]:
        if self._is_table_of_steps:
            return [limit_rows(TableSection("Values", self.table), max_row_count)]
        section = TableSection("Values", self.table, VALUE_INTERVAL_COLUMNS)
        return [limit_rows(section, max_row_count, self._get_visit_counts())]

    def _iter_plots(self) -> Iterator[PlotSpec]:
        if self._is_table_of_steps:
            td_errors = self.table["td_error"]
            yield build_histogram_plot(
                "TD error of each step", td_errors, x_label="TD error", y_label="steps"
            )
        else:
            title = f"Values, {100 * self.level:g}% intervals"
            yield from iter_value_plots(
                title, self.table, self.state_columns, self.group_columns, self._get_visit_counts()
            )


def _to_json(argument: object) -> object:
    """Return `argument` if it is a number, a string, a path or a list of strings or paths, and else None."""
    if isinstance(argument, list | tuple) and all(isinstance(item, str | PathLike) for item in argument):
        return list(map(fspath, argument))
    if isinstance(argument, PathLike):
        return fspath(argument)
    return argument if isinstance(argument, str | int | float) else None
