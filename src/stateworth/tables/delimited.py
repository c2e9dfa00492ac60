"""Reading of CSV and other delimited text.

The delimiter and the header row are detected from a sample. Polars then reads every cell as a string.
"""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from statistics import median_high
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.errors import InputError
from stateworth.tables.escaping import unescape_cells
from stateworth.tables.table import DUPLICATE_COLUMN_SUFFIX, RowLocator, TableChunk
from stateworth.tables.text_blocks import TextBlock, translate_decoding_errors

SAMPLE_ROW_COUNT = 200
_SAMPLE_BYTES = 1 << 18
_DELIMITERS = ",;\t|"
_MAX_ALTERNATIVE_HEADER_COUNT = 3
# UTF-16 of ASCII text is also valid UTF-8, in which every second character is NUL.
_MAX_NUL_FRACTION = 0.25
_NUMBER = re.compile(r"\s*-?[\d.,]+([eE][+-]?\d+)?\s*")
_MAX_OVERFLOW_COLUMN_COUNT = 16

type RawRow = Sequence[str | None]


class FileFormat(NamedTuple):
    """The layout of a delimited file."""

    delimiter: str
    columns: tuple[str, ...]
    header_end_line_number: int  # The last line of the header, from 1.


class _Sample(NamedTuple):
    """The first rows of a file, split at one delimiter."""

    rows: list[list[str]]
    end_line_numbers: list[int]  # The last line of each row, from 1. A quoted cell may span lines.


def open_delimited_chunks(
    file_name: str, blocks: list[TextBlock], known_formats: dict[bytes, FileFormat]
) -> list[TableChunk]:
    """Return a chunk for each of `blocks`.

    `known_formats` is a cache of detected formats, keyed by the first line of a file. This function adds the
    file's format to the cache if that line is the header.
    """
    first_block = _normalize_block(blocks[0].load())
    first_line = first_block[: first_block.find(b"\n") + 1]
    file_format = known_formats.get(first_line) or _detect_format(file_name, first_block)
    if first_line and file_format.header_end_line_number == 1:
        known_formats[first_line] = file_format

    chunks = []
    for block in blocks:
        skipped_line_count = file_format.header_end_line_number if block.line_offset == 0 else 0
        locator = RowLocator(file_name, block.line_offset + skipped_line_count + 1)
        load = partial(_load_block_columns, block.load, skipped_line_count, file_format, locator)
        chunks.append(
            TableChunk(
                locator, file_format.columns, load, is_semicolon_delimited=file_format.delimiter == ";"
            )
        )
    return chunks


def _detect_format(file_name: str, first_block: bytes) -> FileFormat:
    with translate_decoding_errors(file_name):
        # An incremental decoder accepts a sample that ends inside a multibyte character.
        sample_text = codecs.getincrementaldecoder("utf-8")().decode(first_block[:_SAMPLE_BYTES])
        if sample_text.count("\0") > _MAX_NUL_FRACTION * len(sample_text):
            raise UnicodeError
    delimiter = max(_DELIMITERS, key=partial(_score_delimiter, sample_text))
    sample = _parse_sample(sample_text, delimiter)
    if not any(sample.rows) and '"' in sample_text:  # The first cell exceeds the size limit of `csv`.
        raise _make_header_quote_error(file_name)
    header_index = find_header_index(sample.rows)
    if any("\n" in cell for cell in sample.rows[header_index]):
        first_line_index = [0, *sample.end_line_numbers][header_index]
        header_lines = io.StringIO(sample_text, newline="\n").readlines()[first_line_index:]
        try:
            next(csv.reader(header_lines, delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            raise _make_header_quote_error(file_name) from None
    columns = make_unique_column_names(sample.rows[header_index])
    return FileFormat(delimiter, columns, sample.end_line_numbers[header_index])


def _make_header_quote_error(file_name: str) -> InputError:
    return InputError(f"A quote in the header of {file_name} is not closed. Close or remove the quote.")


def find_header_index(rows: Sequence[RawRow]) -> int:
    """Return the index of the header in `rows`, skipping titles and comments.

    The header is the first row that has about as many nonempty cells as the data rows and extends to their
    last column. The data rows are represented by the second half of the nonempty rows.

    Raises:
        ValueError: Every row is empty.
    """
    nonempty_columns_by_row = {
        row_index: column_indices
        for row_index, row in enumerate(rows)
        if (column_indices := [index for index, cell in enumerate(row) if cell and cell.strip()])
    }
    if not nonempty_columns_by_row:
        raise ValueError("it contains only empty rows")
    data_rows = list(nonempty_columns_by_row.values())[len(nonempty_columns_by_row) // 2 :]
    median_cell_count = median_high(len(column_indices) for column_indices in data_rows)
    median_last_column = median_high(column_indices[-1] for column_indices in data_rows)

    # A column of row numbers often has no name, so a header of two or more names may lack one cell.
    min_cell_count = median_cell_count - 1 if median_cell_count > 2 else median_cell_count
    first_index, *later_indices = (
        row_index
        for row_index, column_indices in nonempty_columns_by_row.items()
        if len(column_indices) >= min_cell_count
    )
    non_numeric_indices = [
        row_index
        for row_index in later_indices[:_MAX_ALTERNATIVE_HEADER_COUNT]
        if not any(_NUMBER.fullmatch(cell or "") for cell in rows[row_index])
    ]
    candidate_indices = [
        row_index
        for row_index in [first_index, *non_numeric_indices]
        if nonempty_columns_by_row[row_index][-1] >= median_last_column
    ]
    # This is the first candidate that is not a comment, or the first candidate if all are comments.
    return min(candidate_indices, key=lambda row_index: _is_comment(rows[row_index]), default=first_index)


def _is_comment(row: RawRow) -> bool:
    return str(row[0]).startswith("# ")


def make_unique_column_names(header: RawRow) -> tuple[str, ...]:
    """Return the names in `header`, with a suffix on a duplicate and "column N" in place of an empty one."""
    cells = pl.DataFrame({"name": header}, {"name": pl.String})
    cells = cells.select(_clean_cells(pl.first(), strip_whitespace=True, unescape=True))
    names: dict[str, None] = {}  # An ordered set.
    for column_number, cell in enumerate(cells.to_series(), 1):
        default_name = f"column {column_number}"
        name = cell or default_name
        if name in names:
            name += DUPLICATE_COLUMN_SUFFIX
        if name in names:
            name = default_name
        names[name] = None
    return tuple(names)


def _parse_sample(sample_text: str, delimiter: str) -> _Sample:
    reader = csv.reader(io.StringIO(sample_text, newline="\n"), delimiter=delimiter, skipinitialspace=True)
    sample = _Sample(rows=[], end_line_numbers=[])
    with suppress(csv.Error):
        for row in islice(reader, SAMPLE_ROW_COUNT):
            sample.rows.append(row)
            sample.end_line_numbers.append(reader.line_num)
    return sample


def _score_delimiter(sample_text: str, delimiter: str) -> tuple[int, int]:
    """Return the number of rows that have the most common cell count above 1, and that cell count."""
    rows = _parse_sample(sample_text, delimiter).rows
    row_counts = Counter(len(row) for row in rows if len(row) > 1)
    return max(((row_count, cell_count) for cell_count, row_count in row_counts.items()), default=(0, 0))


def _normalize_block(data: bytes) -> bytes:
    """Return `data` without a byte-order mark, and with LF line endings if it has only CR."""
    data = data.removeprefix(codecs.BOM_UTF8)
    return data if b"\n" in data else data.replace(b"\r", b"\n")


def _load_block_columns(
    load_block: Callable[[], bytes],
    skipped_line_count: int,
    file_format: FileFormat,
    locator: RowLocator,
    columns: list[str],
) -> pl.DataFrame:
    """Return `columns` of one block as strings, without its first `skipped_line_count` lines."""
    delimiter = file_format.delimiter
    data = _normalize_block(load_block())
    if skipped_line_count:
        data = b"".join(data.split(b"\n", skipped_line_count)[skipped_line_count:])
    column_indices = [file_format.columns.index(column) for column in columns]
    has_quotes = b'"' in data

    frame = None
    if not (has_quotes and _has_padded_quotes(data, delimiter)):
        with suppress(pl.exceptions.ComputeError):
            frame = _parse_strict_csv(data, file_format, column_indices)
    if frame is None:
        with translate_decoding_errors(locator.name):
            data.decode()  # The cause may be the encoding rather than the quoting.
        frame = _parse_strict_csv(_normalize_quotes(data, delimiter), file_format, column_indices)
    if has_quotes and frame.height < data.count(b"\n"):
        _check_unclosed_quotes(data, file_format, locator)

    # Searching the bytes is faster than cleaning cells that do not need it.
    needs_stripping, needs_unescaping = _needs_stripping(data, delimiter, has_quotes), b"'" in data
    if needs_stripping or needs_unescaping:
        cells = _clean_cells(pl.all(), strip_whitespace=needs_stripping, unescape=needs_unescaping)
        frame = frame.select(cells.name.keep())
    extra_columns = [frame.drop_in_place(name) for name in frame.columns[len(columns) :]]
    if overflow_columns := [column for column in extra_columns if column.null_count() < len(column)]:
        row_index = min(column.is_not_null().arg_true()[0] for column in overflow_columns)
        raise InputError(
            f"There are more cells in {locator(row_index)} than the {len(file_format.columns)} in the "
            f"header. Enclose any cell that contains {delimiter!r} in double quotes."
        )
    frame.columns = columns
    return frame


def _needs_stripping(data: bytes, delimiter: str, has_quotes: bool) -> bool:
    """Return whether `data` may contain a cell with surrounding whitespace, or a quoted empty cell."""
    return (
        not data.isascii()
        or b" " in data
        or (has_quotes and b'""' in data)
        or (delimiter != "\t" and b"\t" in data)
    )


def _check_unclosed_quotes(data: bytes, file_format: FileFormat, locator: RowLocator) -> None:
    """Raise `InputError` if an unbalanced quote in `data` has merged several rows into one cell.

    A quoted cell may span lines. It is considered an error if every nonempty line has enough delimiters to
    be a row, and the line that opens the quote has numbers in the same columns as the next line.
    """
    delimiter = file_format.delimiter
    lines = pl.Series([data]).cast(pl.String, strict=False).str.split("\n").explode().str.strip_chars("\r ")
    is_complete_row = lines.str.count_matches(delimiter, literal=True) >= len(file_format.columns) - 1
    unbalanced_line_indices = (lines.str.count_matches('"', literal=True) % 2 == 1).arg_true()
    if len(unbalanced_line_indices) < 2 or not (is_complete_row | (lines == "")).all():
        return
    line_index = unbalanced_line_indices[0]
    numeric_mask = _get_numeric_cell_mask(lines[line_index], delimiter)
    if any(numeric_mask) and numeric_mask == _get_numeric_cell_mask(lines[line_index + 1], delimiter):
        raise InputError(
            f"A quote in {locator(line_index)} is not closed on its line, so the following rows would be "
            'read as one cell. To include a quote in a cell, double it and quote the cell: "a 32"" screen".'
        )


def _get_numeric_cell_mask(line: str, delimiter: str) -> list[bool]:
    return [bool(_NUMBER.fullmatch(cell.strip('"'))) for cell in line.split(delimiter)]


def _parse_strict_csv(data: bytes, file_format: FileFormat, column_indices: list[int]) -> pl.DataFrame:
    """Return the columns at `column_indices`, then overflow columns with the cells beyond the header."""
    column_count = len(file_format.columns)
    overflow_indices = range(column_count, column_count + _count_overflow_columns(data, file_format))
    # Polars would decompress data that starts with a zlib signature, such as "x^", so a row is prepended.
    empty_row_count = int(data.startswith(b"x"))
    rows = pl.scan_csv(
        b"\n" * empty_row_count + data,
        has_header=False,
        separator=file_format.delimiter,
        schema={str(index): pl.String for index in range(overflow_indices.stop)},
        missing_columns="insert",
        extra_columns="ignore",
        truncate_ragged_lines=True,
    )
    if column_indices != list(range(column_count)):
        rows = rows.select(str(index) for index in [*column_indices, *overflow_indices])
    return rows.collect().slice(empty_row_count)


def _count_overflow_columns(data: bytes, file_format: FileFormat) -> int:
    """Return how many columns beyond the header to read, to detect an extra cell after empty extra cells."""
    delimiter = file_format.delimiter.encode()
    is_delimiter = np.frombuffer(data, np.uint8) == ord(delimiter)
    if not (is_delimiter[1:] & is_delimiter[:-1]).any():  # No cell between two others is empty.
        return 1
    other_bytes = bytes(byte for byte in range(256) if byte not in delimiter + b"\n")
    has_long_row = delimiter * (len(file_format.columns) + 1) in data.translate(None, other_bytes)
    return _MAX_OVERFLOW_COLUMN_COUNT if has_long_row else 1


def _has_padded_quotes(data: bytes, delimiter: str) -> bool:
    """Return whether `data` has spaces between a quote and a delimiter or a line ending."""
    if b" " not in data:
        return False
    # A pattern that starts with the quote is much faster, so opening quotes are found in the reversed data.
    pattern = rb'" +[%b\r\n]' % re.escape(delimiter.encode())
    return any(re.search(pattern, text) for text in (data, data[::-1]))


def _normalize_quotes(data: bytes, delimiter: str) -> bytes:
    """Return `data` as strict CSV: no spaces around a quoted cell, and no quote in an unquoted cell."""
    escaped_delimiter = re.escape(delimiter.encode())
    cell_start = rb"(?<![^%b\n]) *+" % escaped_delimiter
    quoted_cell = rb'(?P<quoted>"(?:[^"]|"")*+") *(?=%b|\r?\n|\Z)' % escaped_delimiter
    unquoted_cell = rb'(?P<unquoted>[^%b\n"]*+"[^%b\r\n]*)' % (escaped_delimiter, escaped_delimiter)

    def quote_cell(match: re.Match[bytes]) -> bytes:
        return match["quoted"] or b'"%b"' % match["unquoted"].replace(b'"', b'""')

    return re.sub(rb"%b(?:%b|%b)" % (cell_start, quoted_cell, unquoted_cell), quote_cell, data)


def _clean_cells(text: pl.Expr, *, strip_whitespace: bool, unescape: bool) -> pl.Expr:
    if strip_whitespace:
        text = text.str.strip_chars().replace("", None)
    return unescape_cells(text) if unescape else text
