"""Tables that record their source, so that an error can report the row number in the original file."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import date
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.errors import InputError, make_unknown_name_error
from stateworth.tables import coercion
from stateworth.tables.datetimes import compute_nanosecond_keys, is_temporal_column, to_epoch_durations

IN_MEMORY_SOURCE_NAME = "the table"
DUPLICATE_COLUMN_SUFFIX = " (again)"  # Appended to the second occurrence of a name in a header.

_EPOCH = date(1970, 1, 1)
_MIN_EPOCH_DAY = (date.min - _EPOCH).days
_MAX_EPOCH_DAY = (date.max - _EPOCH).days
_MAX_CELL_DISPLAY_LENGTH = 60
_MAX_REASON_DISPLAY_LENGTH = 200


class FileSpan(NamedTuple):
    """The rows of one file within a chunk."""

    name: str
    first_row_number: int  # In the file.
    offset: int  # The offset of that row in the chunk.


class RowLocator(NamedTuple):
    """A mapping from the row indices of a table to the row numbers in its source.

    Attributes:
        name: The name of the source, such as a file name.
        first_row_number: The source row number at offset 0.
        row_offsets: The offset of each row from `first_row_number`. None means that no row was dropped, so
            each offset equals the row index.
        merged_files: The span of each file if the table has several. `name` is then that of the first.
    """

    name: str
    first_row_number: int
    row_offsets: IntArray | None = None
    merged_files: tuple[FileSpan, ...] = ()

    @property
    def files(self) -> tuple[FileSpan, ...]:
        """The span of each file in the table."""
        return self.merged_files or (FileSpan(self.name, self.first_row_number, 0),)

    def __call__(self, row: int) -> str:
        """Return the location of the row with index `row`, such as "row 3 of log.csv"."""
        offset = int(row if self.row_offsets is None else self.row_offsets[row])
        file = self.files[bisect_right(self.files, offset, key=lambda file: file.offset) - 1]
        location = f"row {file.first_row_number + offset - file.offset} of {file.name}"
        return f"{location} (counting from 0)" if self.name == IN_MEMORY_SOURCE_NAME else location

    def find_file_starts(self) -> IntArray:
        """Return the index of the first row of each of `files`, or of the next row if the file has none."""
        offsets = np.array([file.offset for file in self.files])
        return offsets if self.row_offsets is None else np.searchsorted(self.row_offsets, offsets)

    def get_row_numbers(self, row_count: int) -> IntArray:
        """Return the source row number of each of the table's `row_count` rows."""
        offsets = np.arange(row_count) if self.row_offsets is None else self.row_offsets
        return self.first_row_number + offsets

    def check_date_range(self, series: pl.Series) -> None:
        """Raise `InputError` if `series` has a date outside the range of Python's `date`.

        Polars can store such a date, for example a database's "infinity", but fails when it formats it.
        """
        if series.dtype not in (pl.Date, pl.Datetime):
            return
        is_out_of_range = ~series.dt.epoch("d").is_between(_MIN_EPOCH_DAY, _MAX_EPOCH_DAY)
        if is_out_of_range.any():
            raise InputError(
                f"In {self(is_out_of_range.arg_true()[0])}, column {series.name!r} is outside the years "
                "1 to 9999. Correct the date, or leave the cell empty."
            )


@dataclass(frozen=True)
class Table:
    """Unparsed cells, with methods that parse a column as labels, numbers, booleans or times.

    Each method looks up its `column` as `find_column` does. For an invalid cell, it raises an `InputError`
    that names the source, the row, the column and the value.

    Attributes:
        frame: The cells, with the dtypes that they have in the source.
        locator: Gives the source location of each row.
        decimal: The decimal mark, if the user specified it.
        is_semicolon_delimited: Whether the source is delimited by semicolons, which suggests decimal commas.
        column_errors: For each column that must not be used, the message of the error that its use raises.
    """

    frame: pl.DataFrame
    locator: RowLocator
    decimal: str | None = None
    is_semicolon_delimited: bool = False
    column_errors: Mapping[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The name of the source."""
        return self.locator.name

    def find_column(self, *candidate_names: str) -> str | None:
        """Return the column that matches the earliest of `candidate_names`, or None if there is no match."""
        return find_column(self.frame.columns, candidate_names, self.name)

    def get_raw_column(self, column: str) -> pl.Series:
        """Return `column` without parsing it. 128-bit integers become text, because NumPy lacks them."""
        series = self.frame.get_column(require_column(self.frame.columns, column, self.name))
        if series.name in self.column_errors:
            raise InputError(self.column_errors[series.name])
        series = series.alias(series.name.lstrip("^"))  # Polars treats the name ^...$ as a regex.
        return series.cast(pl.String) if series.dtype in (pl.Int128, pl.UInt128) else series

    def parse_labels(self, column: str, *, optional: bool = False) -> pl.Series:
        """Return `column` as labels. An empty cell is null if `optional`, and otherwise an error."""
        with self._translate_cell_errors(column) as series:
            labels = coercion.to_labels(series)
            return labels if optional else coercion.require_non_null(labels)

    def parse_numbers(self, column: str) -> FloatArray:
        """Return `column` as finite floats. An empty cell is an error."""
        numbers = self.parse_optional_numbers(column)
        with self._translate_cell_errors(column):
            return coercion.require_finite(numbers.cast(pl.Float64)).to_numpy(writable=True)

    def parse_optional_numbers(self, column: str) -> pl.Series:
        """Return `column` as integers or floats, with null for an empty cell."""
        with self._translate_cell_errors(column) as series:
            return coercion.to_numbers(series, self.decimal, self.is_semicolon_delimited)

    def parse_booleans(self, column: str) -> BoolArray:
        """Return `column` as booleans. An empty cell is false."""
        with self._translate_cell_errors(column) as series:
            return coercion.to_booleans(series).to_numpy(writable=True)

    def parse_sort_key(self, column: str, date_format: str | None = None) -> pl.Series:
        """Return `column` as microsecond durations if it holds dates or times, and otherwise as numbers.

        For a source of several chunks, `column_types.resolve_date_format` gives `date_format`.
        """
        with self._translate_cell_errors(column) as series:
            labels = coercion.require_non_null(coercion.to_labels(series))
            if is_temporal_column(labels, date_format):
                return to_epoch_durations(labels, date_format)
            return coercion.require_finite(self.parse_optional_numbers(column))

    def refine_sort_key(self, column: str, sort_key: pl.Series) -> np.ndarray:
        """Return the array to sort the rows by, given the `sort_key` that `parse_sort_key` made of `column`.

        Unlike `sort_key`, the array distinguishes times that differ only in nanoseconds. Its values are
        comparable between chunks. They have no fixed unit, so compare them and do not subtract them.
        """
        if sort_key.dtype != pl.Duration:
            return sort_key.to_numpy()
        return compute_nanosecond_keys(coercion.to_labels(self.get_raw_column(column)), sort_key)

    def parse_optional_times(self, column: str, date_format: str | None) -> pl.Series:
        """Return the dates or times in `column` as durations, with null for an empty cell."""
        with self._translate_cell_errors(column) as series:
            labels = coercion.to_labels(series)
            if labels.count() == 0:
                return labels.cast(pl.Int64).cast(pl.Duration("us"))
            placeholder = labels.drop_nulls()[0]  # The datetime parser does not accept nulls.
            durations = to_epoch_durations(labels.fill_null(placeholder), date_format)
            return durations.set(labels.is_null(), None)

    def reject_cells(self, column: str, is_invalid: BoolArray, advice: str) -> None:
        """Raise `InputError` for the first cell of `column` where `is_invalid` is true, if there is one.

        The message gives the location and value of the cell, followed by `advice`.
        """
        with self._translate_cell_errors(column):
            coercion.reject_invalid_cells(pl.Series(is_invalid), advice)

    @contextmanager
    def _translate_cell_errors(self, column: str) -> Iterator[pl.Series]:
        """Yield the raw `column`, and convert a `CellParseError` about it to an `InputError`."""
        series = self.get_raw_column(column)
        try:
            yield series
        except coercion.CellParseError as error:
            [value] = series.slice(error.row_index, 1).to_list()
            text = "" if value is None else str(value)
            content = repr(text[:_MAX_CELL_DISPLAY_LENGTH]) if text else "empty"
            raise InputError(
                f"In {self.locator(error.row_index)}, column {column!r} is {content}. {error.advice}"
            ) from None


@dataclass(frozen=True)
class TableChunk:
    """Consecutive rows of a source that fit in memory. They are loaded on demand, in any process.

    Attributes:
        locator: Gives the source location of each row.
        columns: The names of all columns.
        load_columns: A picklable function that returns a frame with at least the columns passed to it.
        decimal: As in `Table`.
        is_semicolon_delimited: As in `Table`.
        column_errors: As in `Table`.
    """

    locator: RowLocator
    columns: tuple[str, ...]
    load_columns: Callable[[list[str]], pl.DataFrame]
    decimal: str | None = None
    is_semicolon_delimited: bool = False
    column_errors: Mapping[str, str] = field(default_factory=dict)

    def read_columns(
        self, columns: Sequence[str] | None = None, *, include_other_columns: bool = False
    ) -> Table:
        """Load `columns`, and drop the rows in which all of them are empty.

        Args:
            columns: Looked up as `find_column` does, and returned under these names. None is all columns.
            include_other_columns: Whether to load the remaining columns too. They do not affect which rows
                are dropped.

        Raises:
            InputError: A column is missing or ambiguous, or the source cannot be read.
        """
        requested_names = self.columns if columns is None else columns
        # The order is reversed so that the first of several names for one column takes precedence.
        requested_name_by_column = {
            require_column(self.columns, name, self.locator.name): name for name in reversed(requested_names)
        }
        selected_columns = [
            column for column in self.columns if include_other_columns or column in requested_name_by_column
        ]
        with translate_read_errors(self.locator.name):
            source_frame = self.load_columns(selected_columns)
        frame = pl.DataFrame(
            {
                requested_name_by_column.get(column, column): source_frame[column]
                for column in selected_columns
            }
        )
        for series in frame:
            self.locator.check_date_range(series)

        locator = self.locator
        requested_series = [source_frame[column] for column in requested_name_by_column]
        if requested_series and all(series.has_nulls() for series in requested_series):
            is_nonempty_row = np.any([series.is_not_null() for series in requested_series], axis=0)
            row_indices = np.flatnonzero(is_nonempty_row)
            frame = frame[row_indices]
            locator = locator._replace(row_offsets=row_indices)
        column_errors = {
            requested_name_by_column.get(column, column): message
            for column, message in self.column_errors.items()
        }
        return Table(frame, locator, self.decimal, self.is_semicolon_delimited, column_errors)


@contextmanager
def translate_read_errors(source_name: str) -> Iterator[None]:
    """Convert any exception from reading a missing or corrupt source to a one-line `InputError`."""
    try:
        yield
    except InputError, MemoryError:
        raise
    except (Exception, pl.exceptions.PanicException) as error:
        first_line = str(error).strip().partition("\n")[0]
        reason = getattr(error, "strerror", None) or first_line[:_MAX_REASON_DISPLAY_LENGTH]
        raise InputError(f"Cannot read {source_name}: {reason.rstrip('.')}.") from error


def find_column(columns: Sequence[str], names: Sequence[str], source: str) -> str | None:
    """Return the item of `columns` that matches the earliest of `names`, or None if there is no match.

    Matching ignores case, spaces and punctuation, but an exact match takes precedence.

    Raises:
        InputError: Several columns match equally. The message identifies the table as `source`.
    """
    normalized_columns = {column: _normalize_column_name(column) for column in columns}
    for name in names:
        normalized_name = _normalize_column_name(name)
        if name in normalized_columns:
            matches = [name]
        else:
            matches = [column for column in columns if normalized_columns[column] == normalized_name]
        if not matches:
            continue
        if len(matches) > 1 or matches[0] + DUPLICATE_COLUMN_SUFFIX in columns:
            raise InputError(f"More than one column of {source} is named {name!r}. Rename all but one.")
        return matches[0]
    return None


def require_column(columns: Sequence[str], name: str, source: str) -> str:
    """Return the item of `columns` that matches `name` as in `find_column`, or raise `InputError`."""
    column = find_column(columns, [name], source)
    if column is None:
        raise make_unknown_name_error("column", name, columns, source)
    return column


def _normalize_column_name(name: str) -> str:
    """Return `name` without case, spaces or punctuation. An apostrophe is kept, since s' differs from s."""
    return re.sub(r"[^\w']|_", "", name.casefold()) or name


def append_columns(frame: pl.DataFrame, columns: Iterable[pl.Series]) -> pl.DataFrame:
    """Append `columns` to `frame`. An existing column of the same name is renamed: "value" to "value_"."""
    for column in columns:
        unique_name = column.name
        while unique_name in frame:
            unique_name += "_"
        if unique_name != column.name:
            frame = frame.rename({column.name: unique_name})
        frame = frame.hstack([column])
    return frame
