"""The types of a log's feature columns, and the parsing of their cells."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath
from typing import Literal, NamedTuple

import polars as pl

from stateworth.errors import InputError
from stateworth.tables.column_types import resolve_date_format
from stateworth.tables.datetimes import is_time_of_day_column
from stateworth.tables.labels import normalize_labels, to_label_text
from stateworth.tables.table import IN_MEMORY_SOURCE_NAME, Table, TableChunk

type FeatureKind = Literal["number", "boolean", "category", "datetime", "duration"]

_MISSING_VALUE_PATTERN = r"(?i)^\s*(#?n/?a|<na>|nan|null|none|\\N|[-?.])?\s*$"
_BOOLEAN_PATTERN = r"(?i)^(true|false|t|f|yes|no|y|n)$"
_ZERO_PADDED_PATTERN = r"^0\d+$"  # A code such as "001" is not the number 1.
_NUMBER_PATTERN = r"^\W*\d[\d.,' ]*([eE][-+]?\d+)?\W*$"
_DECIMAL_PATTERN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_TEMPORAL_PATTERN = r"\d\D+\d"  # Every date or time matches it, so most categories skip date parsing.
_CLOCK_FORMAT = "%M:%S"  # For a cell with two fields. Reading HH:MM this way changes only the unit.
_TYPED_FILE_SUFFIXES = {".parquet", ".pq", ".parq", ".feather", ".arrow", ".ipc"}
# A text column is numeric if this fraction of its distinct cells are numbers. The other cells are errors.
_MIN_NUMERIC_FRACTION = 0.95


class FeatureColumn(NamedTuple):
    """A feature column, and the type that it has in every chunk. It can also parse rows to predict for."""

    name: str
    kind: FeatureKind
    date_format: str | None = None  # As in `Table.parse_sort_key`, for a datetime that is text.

    def parse_cells(self, table: Table) -> pl.Series:
        """Return this column of `table` as Float64, Boolean or String, with null for a missing value.

        The cells of a datetime or a duration are returned unconverted. `parse_features` converts them.

        Raises:
            InputError: If a cell does not fit `kind`, or is infinite.
        """
        if self.kind == "category":
            text = to_label_text(table.parse_labels(self.name, optional=True))
            labels = text.unique().drop_nulls()
            return text.replace(labels, normalize_labels(labels.str.strip_chars())).alias(self.name)
        cells = _read_cells(table, self.name)
        if self.kind in ("datetime", "duration"):
            return cells
        table = replace(table, frame=cells.to_frame())
        if self.kind == "boolean":
            return pl.Series(self.name, table.parse_booleans(self.name)).set(cells.is_null(), None)
        numbers = table.parse_optional_numbers(self.name).cast(pl.Float64)
        is_infinite = numbers.is_infinite().fill_null(False).to_numpy()
        table.reject_cells(self.name, is_infinite, "Expected a finite number, or an empty cell.")
        return numbers.alias(self.name)


def _read_cells(table: Table, name: str) -> pl.Series:
    """Return the column `name` with null in place of NaN and of text such as "NA"."""
    cells = table.get_raw_column(name)
    if not cells.dtype.is_float() or cells.is_nan().any():  # This avoids a copy of a column with no NaN.
        cells = table.parse_labels(name, optional=True)
    if cells.dtype == pl.String:
        cells = cells.set(cells.str.contains(_MISSING_VALUE_PATTERN).fill_null(False), None)
    return cells.alias(name)


def infer_feature_columns(
    chunks: Sequence[TableChunk], names: Sequence[str], date_format: str | None
) -> tuple[FeatureColumn, ...]:
    """Infer the type of each column in `names` from the first chunk in which it has a value."""
    columns: dict[str, FeatureColumn] = {}
    for chunk in chunks:
        if untyped_names := [name for name in names if name not in columns]:
            table = chunk.read_columns(untyped_names)
            for name in untyped_names:
                if not (cells := _read_cells(table, name).drop_nulls()).is_empty():
                    temporal_column = _infer_temporal_column(chunks, table, cells, date_format)
                    columns[name] = temporal_column or FeatureColumn(name, _infer_kind(table, cells))
    return tuple(columns.get(name, FeatureColumn(name, "number")) for name in names)


def _infer_temporal_column(
    chunks: Sequence[TableChunk], table: Table, cells: pl.Series, date_format: str | None
) -> FeatureColumn | None:
    """Return the column of `table` with the non-null `cells` if they are dates or times, and else None."""
    column = FeatureColumn(cells.name, "duration" if is_time_of_day_column(cells) else "datetime")
    if cells.dtype.is_temporal():
        return column
    if table.get_raw_column(cells.name).dtype != pl.String or not cells.str.contains(_TEMPORAL_PATTERN).all():
        return None
    column = column._replace(date_format=resolve_date_format(chunks, cells.name, cells, date_format))
    with suppress(InputError):
        _parse_times(table, column)
        return column
    return None


def _infer_kind(table: Table, cells: pl.Series) -> FeatureKind:
    """Return the type of the column of `table` with the non-null `cells`, which are not dates or times."""
    name = cells.name
    if cells.dtype == pl.Boolean:
        return "boolean"
    if cells.dtype.is_numeric():
        return "number"
    if cells.dtype != pl.String or table.get_raw_column(name).dtype in (pl.Categorical, pl.Enum):
        return "category"
    labels = cells.unique().str.strip_chars()
    if labels.str.contains(_BOOLEAN_PATTERN).all():
        return "boolean"
    if labels.str.contains(_ZERO_PADDED_PATTERN).any():
        return "category"
    if table.name == IN_MEMORY_SOURCE_NAME or _TYPED_FILE_SUFFIXES & {*PurePath(table.name.lower()).suffixes}:
        # The source could have stored numbers, so text that has only digits is a label.
        is_decimal = labels.str.contains(_DECIMAL_PATTERN).all() and labels.str.contains(r"[-.]").any()
        return "number" if is_decimal else "category"
    with suppress(InputError):
        replace(table, frame=cells.to_frame()).parse_optional_numbers(name)
        return "number"
    # Labels such as "3+" or "<5" match the pattern of a formatted number, but there are few of them.
    is_numeric = labels.str.contains(_NUMBER_PATTERN) & ~labels.str.contains(r"[<>]|\+$")
    return "number" if is_numeric.sum() >= _MIN_NUMERIC_FRACTION * len(labels) else "category"


def _parse_times(table: Table, column: FeatureColumn) -> pl.Series:
    """Return a "datetime" `column` as Datetime in UTC, and a "duration" `column` as Float64 seconds."""
    cells = column.parse_cells(table)
    table, is_duration = replace(table, frame=cells.to_frame()), column.kind == "duration"
    is_time = cells.dtype == pl.String or cells.dtype.is_temporal()
    if not is_time or is_time_of_day_column(cells.drop_nulls()) != is_duration:
        expected = "a time or a duration, such as 12:30:00" if is_duration else "a date, such as 2024-01-31"
        table.reject_cells(column.name, cells.is_not_null().to_numpy(), f"Expected {expected}.")
    durations = table.parse_optional_times(column.name, _CLOCK_FORMAT if is_duration else column.date_format)
    return (
        durations.dt.total_seconds(fractional=True)
        if is_duration
        else durations.to_physical().cast(pl.Datetime)
    )


def _parse_feature(table: Table, column: FeatureColumn) -> pl.Series:
    is_temporal = column.kind in ("datetime", "duration")
    return _parse_times(table, column) if is_temporal else column.parse_cells(table)


def parse_features(
    table: Table, columns: Sequence[FeatureColumn], source_names: Sequence[str] = ()
) -> pl.DataFrame:
    """Return the typed `columns` of `table`. `source_names`, if given, are the columns to read instead."""
    names = source_names or [column.name for column in columns]
    return pl.DataFrame(
        {
            column.name: _parse_feature(table, column._replace(name=name))
            for column, name in zip(columns, names, strict=True)
        }
    )
