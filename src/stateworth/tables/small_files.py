"""Merging of many small files into a few chunks, because each chunk has a fixed cost of milliseconds."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import polars as pl

from stateworth.runtime.spill import SpillStore
from stateworth.tables.memory_readers import load_all_columns
from stateworth.tables.table import FileSpan, TableChunk, translate_read_errors

MIN_FILE_COUNT = 100  # Fewer files are not merged.
MAX_FILE_BYTES = 1 << 18  # A larger file is not merged, so that threads parse only its necessary columns.
_TARGET_CHUNK_BYTES = 1 << 24


class _LoadedFile(NamedTuple):
    chunk: TableChunk
    frame: pl.DataFrame

    def get_format(self) -> object:
        """Return a key that must be equal for two files to be merged."""
        chunk = self.chunk
        return chunk.columns, self.frame.dtypes, chunk.is_semicolon_delimited, chunk.column_errors


def merge_chunks(chunks: Iterable[TableChunk], spill_store: SpillStore) -> Iterator[TableChunk]:
    """Load `chunks`, and merge consecutive chunks of the same format. Each row keeps its location."""
    for _, files in groupby(map(_load_file, chunks), _LoadedFile.get_format):
        batch, byte_count = [], 0.0
        for file in files:
            batch.append(file)
            byte_count += file.frame.estimated_size()
            if byte_count >= _TARGET_CHUNK_BYTES:
                yield _concatenate_files(batch, spill_store)
                batch, byte_count = [], 0
        if batch:
            yield _concatenate_files(batch, spill_store)


def _load_file(chunk: TableChunk) -> _LoadedFile:
    with translate_read_errors(chunk.locator.name):
        return _LoadedFile(chunk, chunk.load_columns(list(chunk.columns)))


def _concatenate_files(files: list[_LoadedFile], spill_store: SpillStore) -> TableChunk:
    spans, offset = [], 0
    for chunk, frame in files:
        spans.append(FileSpan(chunk.locator.name, chunk.locator.first_row_number, offset))
        offset += frame.height
    load_frame = spill_store.put(pl.concat(frame for _, frame in files).rechunk())
    first_chunk = files[0].chunk
    locator = first_chunk.locator._replace(merged_files=tuple(spans))
    return replace(first_chunk, locator=locator, load_columns=partial(load_all_columns, load_frame))
