"""Selection of the reader for each file by its suffix, and the readers for Parquet, Feather and XES."""

import codecs
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.errors import InputError
from stateworth.runtime.spill import SpillStore
from stateworth.tables import small_files
from stateworth.tables.delimited import FileFormat, open_delimited_chunks
from stateworth.tables.excel import open_sheet_chunks
from stateworth.tables.input_files import STANDARD_INPUT, InputFile, describe_file, describe_standard_input
from stateworth.tables.json_readers import open_json_chunks
from stateworth.tables.memory_readers import split_frame
from stateworth.tables.paths import expand_pattern, expand_user_path, parse_partition_values
from stateworth.tables.table import RowLocator, TableChunk, translate_read_errors
from stateworth.tables.text_blocks import split_text_file
from stateworth.validation import import_optional_module

type _ScanFunction = Callable[[Path], pl.LazyFrame]
type _FileConstants = dict[str, dict[str, str | None]]  # By file name and column.

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_FILE_COLUMN = "file"
_XES_TAIL_BYTES = 4096


def _scan_parquet(path: Path) -> pl.LazyFrame:
    return pl.scan_parquet(path, glob=False, hive_partitioning=False)


def _scan_feather(path: Path) -> pl.LazyFrame:
    return pl.scan_ipc(path, glob=False, hive_partitioning=False)


_SCAN_FUNCTIONS: dict[str, _ScanFunction] = {
    **dict.fromkeys([".parquet", ".pq", ".parq"], _scan_parquet),
    **dict.fromkeys([".feather", ".arrow", ".ipc"], _scan_feather),
}


class _ReadContext(NamedTuple):
    """The settings and storage that all files of one source share."""

    encoding: str | None  # None is UTF-8, or the encoding that a byte-order mark declares.
    sheet: str | int | None
    chunk_row_count: int
    spill_store: SpillStore
    known_formats: dict[bytes, FileFormat]  # See `open_delimited_chunks`.


def open_file_chunks(
    patterns: Iterable[str | os.PathLike[str]],
    encoding: str | None,
    sheet: str | int | None,
    chunk_row_count: int,
) -> list[TableChunk]:
    """Return the chunks of each distinct file that `patterns` match: paths, directories, globs or "-".

    Each Hive partition directory in a path, such as year=2024, adds a constant column, unless `patterns` is
    the path of a single file. If there are several files, the added column "file" has the file name. No
    column is added if the file already stores a column of that name.
    """
    context = _ReadContext(_normalize_encoding(encoding), sheet, chunk_row_count, SpillStore(), {})
    patterns = list(patterns)
    paths: dict[object, Path | None] = {}  # By resolved path. None is standard input.
    for pattern in patterns:
        if pattern == STANDARD_INPUT:
            paths[pattern] = None
            continue
        with translate_read_errors(os.fspath(pattern)):
            paths |= {path.resolve(): path for path in expand_pattern(pattern)}

    constants_by_file: _FileConstants = {}

    def open_path(path: Path | None, is_small: bool) -> list[TableChunk]:
        with translate_read_errors(str(path or "standard input")):
            file = describe_file(path) if path else describe_standard_input()
            file_chunks = _open_file(file, context, is_small)
        name = file_chunks[0].locator.name
        is_single_file = len(paths) == 1 and path == expand_user_path(patterns[0])
        constants_by_file[name] = parse_partition_values(path) if path and not is_single_file else {}
        if len(paths) > 1:
            constants_by_file[name].setdefault(_FILE_COLUMN, name)
        return file_chunks

    def is_mergeable(path: Path | None) -> bool:
        if path is None or len(paths) < small_files.MIN_FILE_COUNT:
            return False
        with translate_read_errors(str(path)):
            return path.stat().st_size <= small_files.MAX_FILE_BYTES

    chunks: list[TableChunk] = []
    for is_small, group in groupby(paths.values(), is_mergeable):
        group_chunks = (chunk for path in group for chunk in open_path(path, is_small))
        chunks += small_files.merge_chunks(group_chunks, context.spill_store) if is_small else group_chunks
    return [_add_constant_columns(chunk, constants_by_file) for chunk in chunks]


def _normalize_encoding(encoding: str | None) -> str | None:
    """Return the canonical name of `encoding`, or None for UTF-8, which needs no transcoding."""
    try:
        name = codecs.lookup(str.encode(encoding or "utf-8", "ascii").decode()).name
    except LookupError, TypeError, ValueError:
        raise InputError(
            f"Unknown `encoding` {encoding!r}. Common encodings are utf-8, cp1252 and utf-16."
        ) from None
    return None if name.startswith("utf-8") else name


def _add_constant_columns(chunk: TableChunk, constants_by_file: _FileConstants) -> TableChunk:
    """Add the columns that have one value for each file, unless `chunk` stores a column of the same name."""
    stored_names = {column.lower() for column in chunk.columns}
    file_constants = [constants_by_file[file.name] for file in chunk.locator.files]
    values_by_column = {
        name: pl.Series([constants.get(name) for constants in file_constants], dtype=pl.String)
        for name in dict.fromkeys(name for constants in file_constants for name in constants)
        if name.lower() not in stored_names
    }
    if not values_by_column:
        return chunk
    load = partial(_load_with_constant_columns, chunk, values_by_column)
    return replace(chunk, columns=(*chunk.columns, *values_by_column), load_columns=load)


def _load_with_constant_columns(
    chunk: TableChunk, values_by_column: dict[str, pl.Series], columns: list[str]
) -> pl.DataFrame:
    stored_columns = [column for column in columns if column not in values_by_column]
    frame = chunk.load_columns(stored_columns or [chunk.columns[0]])  # One column determines the row count.
    if stored_columns == columns:
        return frame
    row_counts = np.diff([file.offset for file in chunk.locator.files], append=frame.height)
    file_indices = np.repeat(np.arange(len(row_counts), dtype=np.uint32), row_counts)
    # An empty row gets null, so that it is still recognized as empty and dropped.
    is_nonempty_row = pl.any_horizontal(pl.selectors.by_name(stored_columns or frame.columns).is_not_null())
    return frame.with_columns(
        pl.when(is_nonempty_row).then(values.gather(file_indices)).alias(name)
        for name, values in values_by_column.items()
        if name in columns
    )


def _open_file(file: InputFile, context: _ReadContext, is_small: bool) -> list[TableChunk]:
    """Return the chunks of `file`, in the format of its suffix. An unknown suffix is delimited text."""
    scan = _SCAN_FUNCTIONS.get(file.suffix)
    if scan and file.uncompressed_path and not is_small:
        return _open_columnar_file(file.uncompressed_path, file.name, scan, context.chunk_row_count)
    if scan or file.suffix in (*_WORKBOOK_SUFFIXES, ".xes"):
        with _provide_uncompressed_path(file) as path:
            if file.suffix in _WORKBOOK_SUFFIXES:
                return open_sheet_chunks(path, file.name, context.sheet, context.chunk_row_count)
            frame = scan(path).collect() if scan else _read_xes(path)
        return split_frame(frame, RowLocator(file.name, first_row_number=1), context.chunk_row_count)

    is_json = file.suffix in _JSON_SUFFIXES
    blocks = split_text_file(file, context.encoding, context.spill_store, has_csv_quoting=not is_json)
    if not blocks:
        raise InputError(f"{file.name} is empty. Expected a header and at least one row.")
    if is_json:
        return open_json_chunks(file.name, blocks, context.chunk_row_count)
    return open_delimited_chunks(file.name, blocks, context.known_formats)


@contextmanager
def _provide_uncompressed_path(file: InputFile) -> Iterator[Path]:
    """Yield the path of an uncompressed file with the content and the suffix of `file`."""
    if file.uncompressed_path and file.uncompressed_path.suffix == file.suffix:
        yield file.uncompressed_path
        return
    with TemporaryDirectory(prefix="stateworth-") as directory:
        path = Path(directory, f"content{file.suffix}")
        with file.open_stream() as source, path.open("wb") as target:
            shutil.copyfileobj(source, target)
        yield path


def _read_xes(path: Path) -> pl.DataFrame:
    """Return a row for each event. The attributes of its trace have the prefix "case:"."""
    with path.open("rb") as file:  # The library reads a truncated file without an error.
        file.seek(max(path.stat().st_size - _XES_TAIL_BYTES, 0))
        if b"</log>" not in file.read():
            raise ValueError("it does not end with </log>, so it is incomplete or is not XES")
    events, _ = import_optional_module("r4pm", "xes", "Reading an XES file").df.import_xes(str(path))
    return events.select(sorted(events.columns))  # The library returns the columns in a random order.


def _open_columnar_file(path: Path, name: str, scan: _ScanFunction, chunk_row_count: int) -> list[TableChunk]:
    columns = tuple(scan(path).collect_schema())
    row_count = scan(path).select(pl.len()).collect().item()
    return [
        TableChunk(
            RowLocator(name, first_row_number=start + 1),
            columns,
            partial(_load_row_range, scan, path, start, chunk_row_count),
        )
        for start in range(0, max(row_count, 1), chunk_row_count)
    ]


def _load_row_range(
    scan: _ScanFunction, path: Path, start: int, row_count: int, columns: list[str]
) -> pl.DataFrame:
    return scan(path).slice(start, row_count).select(pl.selectors.by_name(columns)).collect()
