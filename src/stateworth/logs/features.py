"""The feature values of a log that was read with `features`, and the rows that each step links.

Features are not encoded as discrete states. The reader gives all rows of a `by` group the same state code,
and `read_feature_log` reads the feature columns from the source again.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.array_types import IntArray
from stateworth.episodes import Episodes
from stateworth.logs.assembly import Partition
from stateworth.logs.encoding import build_positional_frame
from stateworth.logs.feature_columns import FeatureColumn, parse_features
from stateworth.logs.pipeline import Loader
from stateworth.logs.schema import LogSchema
from stateworth.logs.selection import load_table
from stateworth.runtime.parallel import map_ordered
from stateworth.tables.table import TableChunk


class FeaturePartition(NamedTuple):
    """Whole episodes, whose states are rows of `FeatureLog.frame`.

    Attributes:
        episodes: The rewards, flags, offsets, weights and hashes. Its `state` and `next_state` are the index
            of the step's `by` group in `ParsedLog.states`, or 0 if the log has no groups.
        row_index: For each step, the row of its state.
        next_row_index: For each step, the row of its next state. It equals `row_index` for a terminated step
            and for a censored waiting time.
    """

    episodes: Episodes
    row_index: IntArray
    next_row_index: IntArray


class FeatureLog(NamedTuple):
    """The feature values of a log.

    Attributes:
        frame: A column for each of `columns`: Float64 for a number or a duration, Boolean, Datetime, or an
            Enum with sorted categories. A missing value is null. For i < `source_row_count`, row i belongs to
            row i of `ParsedLog.read_rows()`. Some of those rows are not steps: the last event of a truncated
            episode, a dropped duplicate, or a row of weight 0. In a log of transitions, further rows hold the
            next states that differ from the state of the following row.
        columns: The name and type of each feature. `parse_features` applies them to other tables.
        source_row_count: The number of rows of the log that satisfy `where`.
        partitions: A picklable function for each partition, which returns the same steps on every call.
    """

    frame: pl.DataFrame
    columns: tuple[FeatureColumn, ...]
    source_row_count: int
    partitions: list[Loader[FeaturePartition]]


class _ChunkFeatures(NamedTuple):
    """The features of a chunk's rows, and the next states that differ from the following row's state."""

    states: pl.DataFrame
    extra_states: pl.DataFrame
    extra_state_rows: IntArray  # per row of `extra_states`: the row of the chunk whose next state it is


def read_feature_log(
    chunks: list[TableChunk], schema: LogSchema, partitions: list[Loader[Partition]], workers: int | None
) -> FeatureLog:
    """Read the feature columns of `chunks` into memory, and link the steps of `partitions` to their rows."""
    parts = list(map_ordered(partial(_read_chunk_features, schema), chunks, workers))
    offsets = np.cumsum([0, *(part.states.height for part in parts)])
    frames = [part.states for part in parts] + [part.extra_states for part in parts]
    frame = pl.concat(frames, rechunk=False)
    frame = pl.DataFrame({name: _to_enum(frame[name]) for name in frame.columns})

    extra_state_rows = None
    if schema.next_state:
        extra_state_rows = np.concatenate(
            [offset + part.extra_state_rows for offset, part in zip(offsets, parts, strict=False)]
        )
    row_count = int(offsets[-1])
    loaders: list[Loader[FeaturePartition]] = [
        partial(_link_rows, load_partition, extra_state_rows, row_count) for load_partition in partitions
    ]
    return FeatureLog(frame, schema.feature_columns, row_count, loaders)


def _read_chunk_features(schema: LogSchema, chunk: TableChunk) -> _ChunkFeatures:
    table = load_table(chunk, schema)
    states = parse_features(table, schema.feature_columns)
    extra_states, extra_state_rows = states.clear(), np.empty(0, int)
    if schema.next_state:
        next_states = parse_features(table, schema.feature_columns, schema.next_state)
        hashes, next_hashes = (build_positional_frame(list(f)).hash_rows() for f in (states, next_states))
        extra_state_rows = np.flatnonzero(next_hashes.ne_missing(hashes.shift(-1)))
        extra_states = next_states[extra_state_rows]
    to_categorical = pl.col(pl.String).cast(pl.Categorical)  # A code needs a quarter of a string's memory.
    return _ChunkFeatures(
        states.with_columns(to_categorical), extra_states.with_columns(to_categorical), extra_state_rows
    )


def _to_enum(column: pl.Series) -> pl.Series:
    if column.dtype != pl.Categorical:
        return column
    return column.cast(pl.Enum(column.unique().drop_nulls().cast(pl.String).sort()))


def _link_rows(
    load_partition: Loader[Partition], extra_state_rows: IntArray | None, source_row_count: int
) -> FeaturePartition:
    partition = load_partition()
    episodes, indices = partition.episodes, partition.step_row_index
    row_index = np.arange(indices.start, indices.stop) if isinstance(indices, range) else indices
    if extra_state_rows is None:
        next_row_index = np.roll(row_index, -1)
        last_steps = episodes.offsets[1:] - 1
        next_row_index[last_steps] = row_index[last_steps]
        next_row_index[partition.truncated_step_index] = partition.truncation_row_index
    else:
        # The last row of the log is in `extra_state_rows`, so each position is in range.
        positions = np.searchsorted(extra_state_rows, row_index)
        is_extra = extra_state_rows[positions] == row_index
        next_row_index = np.where(is_extra, source_row_count + positions, row_index + 1)
    return FeaturePartition(episodes, row_index, np.where(episodes.terminated, row_index, next_row_index))
