"""Application of a model to the rows of a source, and the result of the command `predict`."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypedDict, override

import polars as pl

from stateworth import progress
from stateworth.messages import format_count
from stateworth.report.spec import IntervalColumns, PlotSpec, ReportSpec, TableSection
from stateworth.results.base import Finding, Result
from stateworth.results.value_model import ModelOutput, RowOptions, ValueModel, find_estimate_column
from stateworth.runtime.parallel import check_not_forked, map_ordered
from stateworth.runtime.spill import SpillStore
from stateworth.tables.readers import concatenate_tables, open_chunks
from stateworth.tables.table import (
    IN_MEMORY_SOURCE_NAME,
    Table,
    TableChunk,
    append_columns,
    translate_read_errors,
)
from stateworth.validation import parse_choice
lazy from stateworth.report.plots.values import build_histogram_plot

_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])


class PredictionOptions(TypedDict, total=False):
    """The keyword arguments of `predict`, which documents them."""

    similar_labels: str | None
    encoding: str | None
    date_format: str | None
    decimal: str | None
    sheet: str | int | None
    workers: int | None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Prediction(Result):
    """Rows with their predictions, which are kept in temporary files if they are large.

    Attributes:
        batch_loaders: A function for each batch of consecutive rows, which returns the batch.
        schema: The columns of all batches. Batches from different files may have different columns.
        predicted_columns: The columns that the model added.
        row_count: The number of rows in all batches.
    """

    batch_loaders: Sequence[Callable[[], pl.DataFrame]]
    schema: pl.Schema
    predicted_columns: tuple[str, ...]
    row_count: int

    @property
    @override
    def table(self) -> pl.DataFrame:
        return pl.concat(self.iter_batches())

    @override
    def iter_batches(self) -> Iterator[pl.DataFrame]:
        for load_batch in self.batch_loaders:
            yield _concatenate_batches([self.schema.to_frame(), load_batch()], self.predicted_columns)

    @override
    def build_report_spec(self) -> ReportSpec:
        return replace(
            super().build_report_spec(),
            label_columns=tuple(name for name in self.schema if name not in self.predicted_columns),
            build_main_sections=self._build_main_sections,
            iter_plots=self._iter_plots,
        )

    def _build_main_sections(self, max_row_count: int) -> list[TableSection]:
        first_rows = pl.concat(batch.head(max_row_count) for batch in self.iter_batches()).head(max_row_count)
        note = ""
        if self.row_count > max_row_count:
            note = f"Only the first {max_row_count:,} of {self.row_count:,} rows are shown."
        interval_columns = IntervalColumns("low", "high", (find_estimate_column(self.predicted_columns),))
        return [TableSection("Predictions", first_rows, interval_columns, note)]

    def _iter_plots(self) -> Iterator[PlotSpec]:
        name = find_estimate_column(self.predicted_columns)
        values = pl.concat(batch[name] for batch in self.iter_batches())
        yield build_histogram_plot("Prediction for each row", values, x_label=name, y_label="rows")


def predict_table(model: ValueModel, rows: object, options: PredictionOptions) -> pl.DataFrame:
    """Return `rows` with the predictions of `model`. Each finding becomes a `UserWarning`."""
    batches = []
    findings: list[Finding] = []
    for frame, output in _predict_chunks(model, rows, options):
        batches.append(append_columns(frame, output.columns))
        findings += output.findings
    table = _concatenate_batches(batches, output.columns.columns)
    for finding in _merge_findings(findings, table.height):
        warnings.warn(str(finding), skip_file_prefixes=(_PACKAGE_DIRECTORY,), stacklevel=2)
    return table


def build_prediction(model: ValueModel, rows: object, options: PredictionOptions) -> Prediction:
    """Return `rows` with the predictions of `model`, as a result that may be larger than memory."""
    store = SpillStore()
    loaders, empty_batches = [], []
    findings: list[Finding] = []
    row_count = 0
    for frame, output in _predict_chunks(model, rows, options):
        batch = append_columns(frame, output.columns)
        loaders.append(store.put(batch))
        empty_batches.append(batch.clear())
        findings += output.findings
        row_count += batch.height
    return Prediction(
        command="predict",
        title="Predictions",
        summary=(f"Applied the model to {format_count(row_count, 'row')}.",),
        findings=_merge_findings(findings, row_count),
        batch_loaders=loaders,
        schema=_concatenate_batches(empty_batches, output.columns.columns).schema,
        predicted_columns=tuple(output.columns.columns),
        row_count=row_count,
    )


def _predict_chunks(
    model: ValueModel, rows: object, options: PredictionOptions
) -> Iterator[tuple[pl.DataFrame, ModelOutput]]:
    """Yield at least one frame of consecutive `rows`, each with its predictions."""
    check_not_forked()
    if options.get("similar_labels") is not None:
        parse_choice("similar_labels", options.get("similar_labels"), ("merge", "keep"))
    chunks = open_chunks(
        rows, encoding=options.get("encoding"), decimal=options.get("decimal"), sheet=options.get("sheet")
    )
    groups = [chunks] if model.needs_whole_episodes else [[chunk] for chunk in chunks]
    date_format = options.get("date_format")
    row_options = RowOptions(None if date_format is None else str(date_format), options.get("similar_labels"))
    task = partial(_predict_group, model, row_options)
    with progress.track_task("Predicting", len(groups)) as report_progress:
        for result in map_ordered(task, groups, options.get("workers")):
            report_progress(1)
            yield result


def _predict_group(
    model: ValueModel, options: RowOptions, chunks: list[TableChunk]
) -> tuple[pl.DataFrame, ModelOutput]:
    table = concatenate_tables([_read_rows(chunk) for chunk in chunks])
    return table.frame, model.predict(table, options)


def _read_rows(chunk: TableChunk) -> Table:
    """Read all columns. A blank line of a file is not a row, but an empty row of a table in memory is."""
    is_in_memory = chunk.locator.name == IN_MEMORY_SOURCE_NAME
    return chunk.read_columns(() if is_in_memory else None, include_other_columns=True)


def _concatenate_batches(batches: list[pl.DataFrame], predicted_columns: Sequence[str]) -> pl.DataFrame:
    """Concatenate `batches`, whose other columns may differ, with `predicted_columns` last."""
    with translate_read_errors("the rows as one table"):
        table = pl.concat(batches, how="diagonal_relaxed")
    return table.drop(predicted_columns).hstack([table[name] for name in predicted_columns])


def _merge_findings(findings: list[Finding], row_count: int) -> tuple[Finding, ...]:
    """Return one finding of each kind, with the sum of the counts. See `ModelOutput`."""
    merged = []
    for kind in dict.fromkeys(finding.kind for finding in findings):
        same_kind = [finding for finding in findings if finding.kind == kind]
        count = sum(finding.count or 0 for finding in same_kind)
        message = f"In {count:,} of {format_count(row_count, 'row')}, {same_kind[0].message}"
        merged.append(replace(same_kind[0], message=message, count=count))
    return tuple(merged)
