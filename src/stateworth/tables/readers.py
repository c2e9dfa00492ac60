"""Entry points for reading a table from files or from memory, either whole or in chunks."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeGuard

import numpy as np
import polars as pl

from stateworth.errors import InputError
from stateworth.tables.file_readers import open_file_chunks
from stateworth.tables.memory_readers import open_memory_chunks
from stateworth.tables.table import RowLocator, Table, TableChunk
from stateworth.validation import parse_choice

CHUNK_ROW_COUNT = 1 << 20  # Delimited text and JSON Lines are split by `text_blocks.BLOCK_BYTES` instead.


def read_table(
    source: object, *, encoding: str | None = None, decimal: str | None = None, sheet: str | int | None = None
) -> Table:
    """Read all rows of one file or one in-memory table. The parameters are those of `open_chunks`.

    Raises:
        InputError: `source` cannot be read, or matches more than one file.
    """
    chunks = open_chunks(source, encoding=encoding, decimal=decimal, sheet=sheet)
    tables = [chunk.read_columns() for chunk in chunks]
    if any(file.name != tables[0].name for table in tables for file in table.locator.files):
        raise InputError(f"Expected one file, but {source!r} matches several. Pass the path of one file.")
    return concatenate_tables(tables)


def concatenate_tables(tables: Sequence[Table]) -> Table:
    """Return the rows of `tables` as one table. The rows of several files are numbered consecutively."""
    first_table, *other_tables = tables
    if not other_tables:
        return first_table
    frames = [_align_column_names(table, first_table.frame.columns) for table in tables]
    if all(table.name == first_table.name for table in other_tables):
        row_numbers = np.concatenate([table.locator.get_row_numbers(table.frame.height) for table in tables])
        locator = RowLocator(first_table.name, first_row_number=0, row_offsets=row_numbers)
    else:
        locator = RowLocator(f"the combined files from {first_table.name}", first_row_number=1)
    return replace(first_table, frame=pl.concat(frames, how="diagonal_relaxed"), locator=locator)


def open_chunks(
    source: object, *, encoding: str | None = None, decimal: str | None = None, sheet: str | int | None = None
) -> list[TableChunk]:
    """Split `source` into chunks of consecutive rows, which are loaded on demand.

    Args:
        source: A path, a glob pattern, a directory of Parquet files, "-" for standard input, or a list of
            them; a Polars, pandas or Arrow table; a mapping of columns; a list of records; a list of
            sequences, which becomes the column "path"; or a result. Chunks that are already open are
            returned unchanged.
        encoding: The encoding of text files. None is UTF-8, or the encoding of a byte-order mark.
        decimal: The decimal mark, "." or ",". None infers it for each column.
        sheet: The name or number of a workbook's sheet. None selects the largest visible sheet.

    Returns:
        At least one chunk. The boundaries depend only on the data, not on the number of workers. Every cell
        of a delimited text file is a string.

    Raises:
        InputError: An argument is invalid, or `source` cannot be opened.
    """
    if isinstance(source, list) and source and isinstance(source[0], TableChunk):
        return source
    if decimal is not None:
        decimal = parse_choice("decimal", decimal, [".", ","])
    items = source if isinstance(source, list | tuple) and source else [source]
    if _are_paths(items):
        chunks = open_file_chunks(items, encoding, sheet, CHUNK_ROW_COUNT)
    else:
        chunks = open_memory_chunks(source, CHUNK_ROW_COUNT)
    return [replace(chunk, decimal=decimal) for chunk in chunks]


def _are_paths(items: Sequence[object]) -> TypeGuard[Sequence[str | os.PathLike[str]]]:
    return all(isinstance(item, str | os.PathLike) for item in items)


def _align_column_names(table: Table, names: list[str]) -> pl.DataFrame:
    """Return the frame of `table`, with each column that matches one of `names` spelled as in `names`."""
    columns = {name: table.find_column(name) for name in names if name not in table.frame}
    return table.frame.rename(
        {column: name for name, column in columns.items() if column and column not in names}
    )
