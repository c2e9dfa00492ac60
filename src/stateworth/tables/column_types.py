"""Inference of one type, and one order of day and month, for a column across all chunks of a source."""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

import polars as pl

from stateworth.errors import InputError
from stateworth.tables.datetimes import find_date_order, starts_with_day_or_month
from stateworth.tables.labels import to_label_text
from stateworth.tables.table import Table, TableChunk

_NUMBER = r"(?i)^\W*(\d[\d.,' ]*(e[-+]?\d+)?|nan|inf)\W*$"
_DATETIME = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d|\d{4}-\d\d$|\d\d?[-/.](\d\d?|\pL+)[-/.]\d\d(\d\d)?\b|\d+:\d\d"
    r"|(\pL+, )?(\d\d? \pL+|\pL+ \d\d?,?) \d{4})"
)
_BOOLEAN = r"(?i)^(true|false|t|f|yes|no|y|n|on|off)$"


class ValueType(Enum):
    """The type of an operand in an expression."""

    DATETIME = auto()  # Also a date, or a time of day on 1970-01-01.
    NUMBER = auto()
    BOOLEAN = auto()
    TEXT = auto()
    OTHER = auto()  # Any other dtype, such as a duration. A column of this type is not converted.


class TypedColumn(NamedTuple):
    """A column of a source, and the type to parse it as.

    Attributes:
        name: The name of the column.
        value_type: The type to parse the cells as.
        date_format: The format of dates, from `resolve_date_format`.
        null_text: The text that denotes a missing value, such as "NA", if there is one.
    """

    name: str
    value_type: ValueType
    date_format: str | None = None
    null_text: str | None = None

    def parse_cells(self, table: Table) -> pl.Series:
        """Return this column of `table`, with null for an empty cell. An invalid cell raises `InputError`."""
        labels = _read_labels(table, self.name, self.null_text)
        table = replace(table, frame=labels.alias(self.name).to_frame())
        match self.value_type:
            case ValueType.NUMBER:
                numbers = table.parse_optional_numbers(self.name)
                return numbers.fill_nan(None) if numbers.dtype.is_float() else numbers
            case ValueType.BOOLEAN:
                return pl.Series(table.parse_booleans(self.name)).set(labels.is_null(), None)
            case ValueType.DATETIME:
                durations = table.parse_optional_times(self.name, self.date_format)
                return durations.cast(pl.Int64).cast(pl.Datetime("us"))
            case ValueType.TEXT:
                return to_label_text(labels)
        return labels


class ColumnSample(NamedTuple):
    """The first chunk in which a column has a value, and the type that its cells suggest.

    Attributes:
        table: The column in that chunk.
        labels: The nonempty cells of the column in that chunk.
        value_type: The inferred type. A text column has the type DATETIME or NUMBER if any cell matches that
            type. A cell such as NA is then an error, and does not cause a text comparison such as "10" < "9".
    """

    table: Table
    labels: pl.Series
    value_type: ValueType

    @property
    def is_text(self) -> bool:
        """Whether the source stores the cells as text."""
        return self.labels.dtype == pl.String


def sample_column(chunks: Sequence[TableChunk], name: str, null_text: str | None) -> ColumnSample:
    """Read the column `name` from `chunks` until a cell is not empty or `null_text`. Infer its type."""
    for chunk in chunks:
        table = chunk.read_columns([name])
        labels = _read_labels(table, name, null_text).drop_nulls()
        if not labels.is_empty():
            break
    if labels.dtype != pl.String:
        return ColumnSample(table, labels, get_value_type(labels.dtype))
    cells = labels.unique()
    if cells.str.contains(_DATETIME).any():
        return ColumnSample(table, labels, ValueType.DATETIME)
    if cells.str.contains(_NUMBER).any():
        return ColumnSample(table, labels, ValueType.NUMBER)
    is_boolean = not cells.is_empty() and cells.str.contains(_BOOLEAN).all()
    return ColumnSample(table, labels, ValueType.BOOLEAN if is_boolean else ValueType.TEXT)


def can_parse_column(column: TypedColumn, table: Table) -> bool:
    """Return whether every cell of `column` in `table` fits its type."""
    try:
        column.parse_cells(table)
    except InputError:
        return False
    return True


def get_value_type(dtype: pl.DataType) -> ValueType:
    """Return the type of an operand that has the Polars `dtype`."""
    if dtype.is_numeric():
        return ValueType.NUMBER
    if dtype in (pl.Date, pl.Datetime, pl.Time):
        return ValueType.DATETIME
    if dtype == pl.Boolean:
        return ValueType.BOOLEAN
    return ValueType.TEXT if dtype == pl.String else ValueType.OTHER


def resolve_date_format(
    chunks: Sequence[TableChunk], column: str, first_cell: pl.Series, date_format: str | None
) -> str | None:
    """Return the `date_format` to pass to `Table.parse_sort_key` for `column`, in every one of `chunks`.

    Call this once for each column that may hold dates, before the chunks are parsed. It returns
    `date_format` and reads nothing, unless `date_format` is None and `first_cell` is a date such as
    01/02/2024. It then reads chunks until a day above 12 determines the order of day and month, and returns
    `datetimes.DAY_FIRST` or `datetimes.MONTH_FIRST`. If no cell determines the order, it returns None.

    Args:
        chunks: All chunks of the source.
        column: The name of the column.
        first_cell: A series that starts with the first nonempty cell of the column.
        date_format: The format that the user specified, if any.
    """
    if date_format or not starts_with_day_or_month(first_cell):
        return date_format
    for chunk in chunks:
        if date_order := find_date_order(chunk.read_columns([column]).parse_labels(column, optional=True)):
            return date_order
    return None


def _read_labels(table: Table, name: str, null_text: str | None) -> pl.Series:
    labels = table.parse_labels(name, optional=True)
    if null_text is None:
        return labels
    return labels.set(to_label_text(labels).eq_missing(null_text), None)
