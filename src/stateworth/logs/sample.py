"""The first rows of a log, which inference examines to choose between columns."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

import polars as pl

from stateworth.errors import InputError
from stateworth.logs.encoding import build_positional_frame
from stateworth.tables.datetimes import is_temporal_column, is_time_of_day_column, parse_digit_dates
from stateworth.tables.labels import to_label_text
from stateworth.tables.table import Table, TableChunk, translate_read_errors

SAMPLE_ROW_COUNT = 50_000
MIN_UNIX_SECONDS = 1e9  # The year 2001.

# "date" includes a date with a time, and Unix time. "clock" is a time of day or a duration such as 14:20.
type TimeKind = Literal["date", "clock", "number", "other"]


class LogSample:
    """The first `SAMPLE_ROW_COUNT` rows of `chunk`. An invalid cell is null here, and is reported later.

    Nothing is read until a value is needed. That first read also loads `likely_columns`, and each column is
    loaded at most once.
    """

    def __init__(
        self,
        chunk: TableChunk,
        date_format: str | None,
        likely_columns: Iterable[str],
        *,
        is_only_chunk: bool,
    ) -> None:
        self.columns = chunk.columns
        self.source_name = chunk.locator.name
        self.is_whole_log = False  # Until `read_table` finds that the chunk has no further rows.
        self._is_only_chunk = is_only_chunk
        self._chunk = chunk
        self._date_format = date_format
        self._likely_columns = set(likely_columns)
        self._cells: dict[str, pl.Series] = {}

    def read_table(self, name: str) -> Table:
        """Return the unparsed cells of the column `name`."""
        if name not in self._cells:
            missing = ({name} | self._likely_columns) - self._cells.keys()
            names = [column for column in self.columns if column in missing]
            with translate_read_errors(self.source_name):
                frame = self._chunk.load_columns(names)
            self.is_whole_log = self._is_only_chunk and frame.height <= SAMPLE_ROW_COUNT
            self._cells |= {column: frame[column].head(SAMPLE_ROW_COUNT) for column in names}
        chunk = self._chunk
        return Table(self._cells[name].to_frame(), chunk.locator, chunk.decimal, chunk.is_semicolon_delimited)

    def read_labels(self, name: str) -> pl.Series:
        """Return the column `name` as labels."""
        table = self.read_table(name)
        with suppress(InputError):
            self._chunk.locator.check_date_range(table.get_raw_column(name))
            return table.parse_labels(name, optional=True)
        return pl.repeat(None, table.frame.height, dtype=pl.String, eager=True)

    def read_numbers(self, name: str) -> pl.Series:
        """Return the column `name` as floats, or a clock in microseconds. All are null if one is invalid."""
        table = self.read_table(name)
        with suppress(InputError):
            if self.classify_time(name) == "clock":
                return table.parse_optional_times(name, self._date_format).to_physical().cast(pl.Float64)
            numbers = table.parse_optional_numbers(name).cast(pl.Float64)
            return numbers.set(~numbers.is_finite().fill_null(False), None)
        return pl.repeat(None, table.frame.height, dtype=pl.Float64, eager=True)

    def read_first_cell(self, name: str) -> pl.Series:
        """Return the first nonempty label of the column `name`, as a series of length 0 or 1."""
        return self.read_labels(name).drop_nulls().head(1)

    def read_ids(self, names: tuple[str, ...]) -> pl.Series:
        """Return a hash of each row's labels in the columns `names`."""
        return build_positional_frame([self.read_labels(name) for name in names]).hash_rows()

    def classify_time(self, name: str) -> TimeKind:
        """Return what the column `name` holds, judged by its first nonempty cell."""
        cell = self.read_first_cell(name)
        if is_time_of_day_column(cell):
            return "clock"
        if not to_label_text(cell).str.contains(r"\d").any():
            return "other"
        if is_temporal_column(cell, self._date_format):
            return "date"
        number = to_label_text(cell).cast(pl.Float64, strict=False)
        is_date = (number > MIN_UNIX_SECONDS).any() or parse_digit_dates(
            number, allow_months=False
        ) is not None
        return "date" if is_date else "number"

    def measure_variation(self, name: str, episode: tuple[str, ...]) -> float:
        """Return the fraction of the episodes with several rows in which the column `name` changes."""
        labels = self.read_labels(name)
        rows = pl.DataFrame({"label": labels, "episode": self.read_ids(episode) if episode else 0})
        counts = rows.group_by("episode").agg(pl.len(), pl.col("label").drop_nulls().n_unique())
        multirow_counts = counts.filter(pl.col("len") > 1)["label"]
        return int((multirow_counts > 1).sum()) / max(len(multirow_counts), 1)
