"""Readers for in-memory tables: Polars, pandas, Arrow, mappings, lists of records or paths, and results."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Protocol, TypeGuard

import numpy as np
import polars as pl

from stateworth.errors import InputError
from stateworth.runtime.spill import SpillStore, make_memory_loader
from stateworth.tables.delimited import make_unique_column_names
from stateworth.tables.labels import format_labels
from stateworth.tables.table import IN_MEMORY_SOURCE_NAME, RowLocator, TableChunk, translate_read_errors

if TYPE_CHECKING:
    import pandas as pd

_IN_MEMORY_LOCATOR = RowLocator(IN_MEMORY_SOURCE_NAME, first_row_number=0)


class _BatchedResult(Protocol):
    """A result, such as a simulation. The `results` package is in a higher layer and cannot be imported."""

    def iter_batches(self) -> Iterable[pl.DataFrame]: ...


def open_memory_chunks(source: object, chunk_row_count: int) -> list[TableChunk]:
    """Return the in-memory table `source` as chunks of at most `chunk_row_count` rows.

    Raises:
        InputError: `source` has an unsupported type, or cannot be converted to Polars.
    """
    with translate_read_errors(IN_MEMORY_SOURCE_NAME):
        if isinstance(source, pl.LazyFrame):
            chunks = _store_batches(source.collect_batches(chunk_size=chunk_row_count), chunk_row_count)
            return chunks or split_frame(source.clear().collect(), _IN_MEMORY_LOCATOR, chunk_row_count)
        if is_batched_result(source):
            return _store_batches(source.iter_batches(), chunk_row_count)
        if _is_pandas_frame(source):
            return _split_pandas_frame(source, chunk_row_count)
        return split_frame(_to_polars_frame(source), _IN_MEMORY_LOCATOR, chunk_row_count)


def split_frame(frame: pl.DataFrame, locator: RowLocator, chunk_row_count: int) -> list[TableChunk]:
    """Return zero-copy slices of `frame` as chunks, numbered by `locator`. An empty frame gives one chunk."""
    return [
        TableChunk(
            RowLocator(locator.name, locator.first_row_number + start),
            tuple(frame.columns),
            partial(load_all_columns, make_memory_loader(frame.slice(start, chunk_row_count))),
        )
        for start in range(0, max(frame.height, 1), chunk_row_count)
    ]


def is_batched_result(source: object) -> TypeGuard[_BatchedResult]:
    """Return whether `source` is a result, whose table can be read any number of times."""
    # The class is tested because a pandas frame exposes its columns as instance attributes.
    return hasattr(type(source), "iter_batches") and hasattr(source, "command")


def _is_pandas_frame(source: object) -> TypeGuard[pd.DataFrame]:
    return hasattr(source, "iloc") and hasattr(source, "columns")


def _to_polars_frame(source: object) -> pl.DataFrame:
    if isinstance(source, pl.DataFrame):
        return source
    if isinstance(source, Mapping) or (
        isinstance(source, list) and source and isinstance(source[0], Mapping)
    ):
        return pl.DataFrame(source, strict=False, infer_schema_length=None)
    if isinstance(source, list | tuple) and source and all(map(_is_sequence, source)):
        return _convert_paths(source)
    if hasattr(source, "__arrow_c_stream__"):
        return pl.DataFrame(source)
    raise InputError(
        f"Expected a file path or a Polars, pandas or Arrow table, but received type {type(source).__name__}."
    )


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)


def _convert_paths(paths: Sequence[Sequence[object]]) -> pl.DataFrame:
    """Return a table whose column "path" has each of `paths` as a list. Labels of mixed types become text."""
    states = [state for path in paths for state in path]
    is_integer = all(isinstance(state, int | np.integer) and not isinstance(state, bool) for state in states)
    labels = pl.Series(states, dtype=pl.Int64) if is_integer else format_labels(states)
    path_indices = np.repeat(np.arange(len(paths)), [len(path) for path in paths])
    lists = pl.DataFrame({"index": path_indices, "path": labels}).group_by("index").agg("path")
    # An empty path becomes null, and so keeps its row number.
    all_indices = pl.DataFrame({"index": np.arange(len(paths))})
    return all_indices.join(lists, "index", "left", maintain_order="left").drop("index")


def _store_batches(batches: Iterable[pl.DataFrame], chunk_row_count: int) -> list[TableChunk]:
    """Consume `batches` and return them as chunks, which spill to disk if they exceed the memory limit."""
    spill_store = SpillStore()
    chunks = []
    start = 0
    for batch in batches:
        # An empty batch has no slices, but it still provides the column names.
        for frame in list(batch.iter_slices(chunk_row_count)) or [batch]:
            load = partial(load_all_columns, spill_store.put(frame))
            chunks.append(TableChunk(RowLocator(IN_MEMORY_SOURCE_NAME, start), tuple(frame.columns), load))
            start += frame.height
    return chunks


def load_all_columns(load_frame: Callable[[], pl.DataFrame], columns: list[str]) -> pl.DataFrame:
    """Return the whole frame. It needs no parsing, so selecting `columns` here would save nothing."""
    return load_frame()


def _split_pandas_frame(frame: pd.DataFrame, chunk_row_count: int) -> list[TableChunk]:
    """Return `frame` as chunks, with each named index level as a column."""
    index_names = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if index_names:
        frame = frame.reset_index(index_names)
    columns = make_unique_column_names([str(column) for column in frame.columns])
    frame = frame.set_axis(columns, axis=1)
    return [
        TableChunk(
            RowLocator(IN_MEMORY_SOURCE_NAME, start),
            columns,
            partial(_load_pandas_columns, frame.iloc[start : start + chunk_row_count]),
        )
        for start in range(0, max(len(frame), 1), chunk_row_count)
    ]


def _load_pandas_columns(frame: pd.DataFrame, columns: list[str]) -> pl.DataFrame:
    """Convert only `columns` to Polars, so that the other columns of `frame` may have any dtype."""
    return pl.DataFrame({column: _convert_pandas_series(frame[column]) for column in columns})


def _convert_pandas_series(series: pd.Series) -> pl.Series:
    try:
        value_dtype = series.dtype.categories.dtype if hasattr(series.dtype, "categories") else series.dtype
        is_period_or_interval = str(value_dtype).startswith(("period", "interval"))
        supported_series = series.astype("string") if is_period_or_interval else series
        # pandas is untyped here, so mypy selects the DataFrame overload.
        return pl.from_pandas(supported_series, rechunk=False)  # type: ignore[return-value]
    except TypeError, ValueError, ImportError:  # The series has mixed types, or PyArrow is not installed.
        values = series.astype(object)
        return pl.Series(values.where(values.notna(), None).tolist(), strict=False)
