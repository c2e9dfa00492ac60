"""The rows of a log with the TD error of each step: R + gamma * V(S') - V(S)."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.array_types import FloatArray
from stateworth.episodes import TruncationMode, apply_truncation_mode
from stateworth.logs.assembly import Partition
from stateworth.logs.feature_columns import FeatureColumn
from stateworth.logs.paths import parse_paths
from stateworth.logs.schema import LogSchema
from stateworth.logs.selection import load_table
from stateworth.tables.table import TableChunk, append_columns


class StateValues(NamedTuple):
    """The value of each state. NaN marks an undetermined value, which becomes null in a table.

    Attributes:
        V: The values. In a two-player game, they are for the player to move.
        V_opponent: In a two-player game, the values for the other player.
    """

    V: FloatArray
    V_opponent: FloatArray


def build_td_error_table(
    chunks: list[TableChunk],
    schema: LogSchema,
    partitions: Iterable[Partition],
    values: StateValues,
    gamma: float,
    truncation_mode: TruncationMode,
) -> pl.DataFrame:
    """Return the rows of the log in their original order, with "value", "next_value" and "td_error".

    Args:
        chunks: The source of the log, which is read again with all of its columns.
        schema: The schema of the log.
        partitions: The episodes of the log.
        values: The value of each state. All three columns are for the row's player.
        gamma: The discount factor.
        truncation_mode: With "end", the last step of a truncated episode has a next value of 0.
    """
    rows = read_original_rows(chunks, schema)
    value, next_value, td_error = np.full((3, rows.height), np.nan)
    V = values.V
    for partition in partitions:
        episodes = partition.episodes
        if truncation_mode == "end":  # With "drop", truncated episodes still have rows in the table.
            episodes = apply_truncation_mode(episodes, "end")
        V_current = V[episodes.state]
        V_next = np.where(episodes.terminated, 0.0, V[episodes.next_state])
        value[partition.truncation_row_index] = V_next[partition.truncated_step_index]
        if episodes.changes_player is not None:
            is_change = episodes.changes_player & ~episodes.terminated
            V_next[is_change] = values.V_opponent[episodes.next_state[is_change]]
        discounted_next = gamma * V_next if gamma else 0.0  # With gamma = 0, V_next may be undetermined.

        indices = partition.step_row_index
        step_rows = slice(indices.start, indices.stop) if isinstance(indices, range) else indices
        value[step_rows] = V_current
        next_value[step_rows] = V_next
        td_error[step_rows] = episodes.reward + discounted_next - V_current

    columns = {"value": value, "next_value": next_value, "td_error": td_error}
    return append_columns(
        rows, [pl.Series(name, column, nan_to_null=True) for name, column in columns.items()]
    )


def read_original_rows(chunks: list[TableChunk], schema: LogSchema) -> pl.DataFrame:
    """Read all columns of the selected rows, with numeric rewards and weights. Split paths into steps."""
    frames = [_read_chunk_rows(chunk, schema) for chunk in chunks]
    return pl.concat(frames, how="diagonal_relaxed", rechunk=False)


def _read_chunk_rows(chunk: TableChunk, schema: LogSchema) -> pl.DataFrame:
    table = load_table(chunk, schema, include_other_columns=True)
    rows = table.frame.drop(pl.selectors.by_name(*schema.expressions))
    label_columns = {*schema.state, *schema.by}
    for name in {schema.reward, schema.weight}:
        if name in rows.columns and name not in label_columns:
            rows = rows.with_columns(table.parse_optional_numbers(name).alias(name))
    typed_columns = {column.name: column for column in schema.feature_columns if column.kind != "category"}
    if schema.outcome in rows.columns and schema.outcome not in label_columns:
        typed_columns[schema.outcome] = FeatureColumn(schema.outcome, "number")
    rows = rows.with_columns(
        column.parse_cells(table) for name, column in typed_columns.items() if rows[name].dtype == pl.String
    )
    if not schema.path:
        return rows
    states, path_index = parse_paths(table, schema.path, schema.path_separator)
    path_start_index = np.searchsorted(path_index, path_index)
    step = pl.Series("step", np.arange(len(path_index)) - path_start_index)
    return append_columns(rows[path_index], [step, states.alias("state")])
