"""Parsing and validation of one chunk of a log, independently of the other chunks."""

from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.array_types import BoolArray, IntArray
from stateworth.logs.cells import (
    encode_actions,
    parse_end_timestamps,
    parse_episode_ids,
    parse_path_rows,
    parse_step_rows,
    parse_timestamps,
)
from stateworth.logs.encoding import (
    Codebook,
    encode_labels,
)
from stateworth.logs.paths import parse_paths
from stateworth.logs.rows import Rows
from stateworth.logs.schema import LogSchema
from stateworth.logs.selection import load_table
from stateworth.tables.table import RowLocator, TableChunk

ID_SAMPLE_STRIDE = 256  # The episode id of one row in this many is used to choose partition boundaries.


class ParsedChunk(NamedTuple):
    """The rows of a chunk, and the codebooks that their state and action codes refer to."""

    rows: Rows
    state_codebook: Codebook
    action_codebook: Codebook | None


class EpisodeBoundaries(NamedTuple):
    """The positions of the episodes in a chunk. A *run* is a maximal sequence of rows with one episode id.

    Attributes:
        is_contiguous: Whether no two runs have the same id. It is true if the rows have no ids.
        last_start_index: The index of the last row that is known to start an episode, or 0. It is meaningful
            only if `is_contiguous`.
        run_ids: The id of each run, if the rows have ids and `is_contiguous`. Otherwise it is empty.
        id_sample: The id of one row in `ID_SAMPLE_STRIDE`. It is empty if the rows have no ids.
    """

    is_contiguous: bool
    last_start_index: int
    run_ids: IntArray
    id_sample: IntArray


class FileStart(NamedTuple):
    """The first parsed row of a file within a chunk."""

    name: str
    row_index: int
    key: tuple[float, ...]  # The row's episode id and sort keys. It is empty if the rows have no ids.


class ChunkSummary(NamedTuple):
    """What the reader needs to know about a chunk to partition the log and to locate its rows.

    Attributes:
        row_count: The number of parsed rows.
        locator: Describes the location of a row of the table in its source. `locate_row` also accepts the
            steps of paths.
        is_temporal_sort_key: For each order column, whether it holds dates or times, as opposed to numbers.
        file_starts: The first row of each file that has rows in the chunk.
        boundaries: The positions of the episodes.
        latest_timestamp: The latest start or end time, or negative infinity if the rows have none.
    """

    row_count: int
    locator: RowLocator
    is_temporal_sort_key: tuple[bool, ...]
    file_starts: list[FileStart]
    boundaries: EpisodeBoundaries
    latest_timestamp: float


class ChunkLabels(NamedTuple):
    """The distinct labels of a chunk, and how each state is used.

    Attributes:
        states: The labels of the states and the next states, with the group columns first.
        has_outgoing_step: For each label, whether it is the state of some row.
        is_unterminated_successor: For each label with no outgoing step, whether it is the next state of a row
            that is not terminated.
        is_unflagged_successor: The same, for a row that is neither terminated nor truncated.
        actions: The labels of the actions, if they were read.
        has_termination_marker: Whether the chunk has a `terminated` column or an empty next state.
    """

    states: pl.DataFrame
    has_outgoing_step: BoolArray
    is_unterminated_successor: BoolArray
    is_unflagged_successor: BoolArray
    actions: pl.DataFrame | None
    has_termination_marker: bool


def parse_chunk(schema: LogSchema, chunk: TableChunk) -> tuple[ParsedChunk, tuple[ChunkSummary, ChunkLabels]]:
    """Read, validate and encode `chunk`. This is a task for `StageRunner`.

    Raises:
        InputError: If a cell is invalid. The message gives its row and column.
    """
    table = load_table(chunk, schema)
    parse_layout = parse_path_rows if schema.path else parse_step_rows
    values, state_columns = parse_layout(table, schema)
    row_count = len(values.terminated)
    states = encode_labels(state_columns)
    actions = encode_actions(table, schema.action) if schema.action else None
    episode_id = parse_episode_ids(table, schema)
    with schema.explain_inference("order"):
        key_columns = {name: table.parse_sort_key(name, schema.date_formats[name]) for name in schema.order}
    timestamp = parse_timestamps(table, schema, schema.timestamp, key_columns) if schema.timestamp else None
    end_timestamp = parse_end_timestamps(table, schema) if schema.end_time else None
    time_columns = [times for times in (timestamp, end_timestamp) if times is not None and row_count]

    rows = Rows(
        state=states.codes[:row_count],
        next_state=states.codes[row_count:] if schema.next_state else None,
        action=actions.codes if actions else None,
        episode_id=episode_id,
        sort_keys=tuple(table.refine_sort_key(name, key) for name, key in key_columns.items()),
        timestamp=timestamp,
        end_timestamp=end_timestamp,
        **values._asdict(),
    )
    parsed = ParsedChunk(rows, states.codebook, actions.codebook if actions else None)
    summary = ChunkSummary(
        row_count=row_count,
        locator=table.locator,
        is_temporal_sort_key=tuple(key_columns[name].dtype == pl.Duration for name in schema.order),
        file_starts=_find_file_starts(rows, table.locator, has_paths=bool(schema.path)),
        boundaries=_find_episode_boundaries(rows),
        latest_timestamp=float(np.fmax.reduce([-np.inf, *map(np.fmax.reduce, time_columns)])),
    )
    return parsed, (summary, _summarize_labels(parsed, states.first_row_index, schema))


def locate_row(chunk: TableChunk, schema: LogSchema, summary: ChunkSummary, row_index: int) -> str:
    """Return the location in the source of the parsed row `row_index`. A chunk of paths is read again."""
    if schema.path:
        row_index = parse_paths(load_table(chunk, schema), schema.path, schema.path_separator).path_index[
            row_index
        ]
    return summary.locator(row_index)


def _find_file_starts(rows: Rows, locator: RowLocator, *, has_paths: bool) -> list[FileStart]:
    # A path cannot span files, so merged files of paths count as one file.
    starts = [0] if has_paths else locator.find_file_starts().tolist()
    key_columns = () if rows.episode_id is None else (rows.episode_id, *rows.sort_keys)
    return [
        FileStart(file.name, start, tuple(column[start] for column in key_columns))
        for file, start, stop in zip(locator.files, starts, [*starts[1:], len(rows)], strict=False)
        if start < stop
    ]


def _summarize_labels(chunk: ParsedChunk, first_row_index: IntArray, schema: LogSchema) -> ChunkLabels:
    rows, codebook = chunk.rows, chunk.state_codebook
    # The next states were encoded after the states, so a label that first occurs there is no row's state.
    has_outgoing_step = first_row_index < len(rows)

    def find_successors(next_codes: IntArray) -> BoolArray:
        is_successor = np.zeros(codebook.local_codes.max() + 1, bool)
        is_successor[next_codes] = True
        return is_successor[codebook.local_codes]

    terminated = rows.terminated if rows.complete is None else rows.terminated | rows.complete
    if rows.next_state is None or has_outgoing_step.all() or not (terminated.any() or rows.truncated.any()):
        is_unterminated_successor = is_unflagged_successor = ~has_outgoing_step
    else:
        is_unterminated_successor = find_successors(rows.next_state[~terminated])
        is_unflagged_successor = find_successors(rows.next_state[~(terminated | rows.truncated)])
    return ChunkLabels(
        states=codebook.labels,
        has_outgoing_step=has_outgoing_step,
        is_unterminated_successor=is_unterminated_successor,
        is_unflagged_successor=is_unflagged_successor,
        actions=chunk.action_codebook.labels if chunk.action_codebook else None,
        has_termination_marker=bool(schema.terminated or schema.complete or rows.terminated.any()),
    )


def _find_episode_boundaries(rows: Rows) -> EpisodeBoundaries:
    no_ids = np.empty(0, int)
    if (episode_id := rows.episode_id) is None:
        # An episode ends at a flag, or where the next state is not the state of the next row.
        is_episode_end = (rows.terminated | rows.truncated)[:-1]
        if rows.next_state is not None:
            state_key, next_state_key = rows.get_transition_keys()
            is_episode_end = is_episode_end | (next_state_key[:-1] != state_key[1:])
        last_end_index = int(np.flatnonzero(is_episode_end).max(initial=-1))
        return EpisodeBoundaries(
            is_contiguous=True, last_start_index=last_end_index + 1, run_ids=no_ids, id_sample=no_ids
        )

    id_change_indices = np.flatnonzero(episode_id[1:] != episode_id[:-1]) + 1
    run_ids = np.concatenate([episode_id[:1], episode_id[id_change_indices]])
    is_contiguous = are_distinct(run_ids)
    return EpisodeBoundaries(
        is_contiguous=is_contiguous,
        last_start_index=int(id_change_indices.max(initial=0)),
        run_ids=run_ids if is_contiguous else no_ids,
        id_sample=episode_id[::ID_SAMPLE_STRIDE].copy(),  # A view would keep the whole column in memory.
    )


def are_distinct(ids: IntArray) -> bool:
    """Return whether no two `ids` are equal. Increasing ids, the usual case, are not sorted again."""
    is_increasing = (ids[1:] > ids[:-1]).all()
    return bool(is_increasing or np.diff(np.sort(ids)).all())
