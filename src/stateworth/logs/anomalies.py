"""Detection of anomalous rows in a sorted partition. `findings` turns their counts into messages."""

from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from stateworth.array_types import BoolArray, IntArray
from stateworth.logs.rows import NO_CLUSTER, PartitionRows, find_run_ends, find_run_starts, shift_to_next_row
from stateworth.logs.schema import LogSchema

type AnomalyKind = Literal[
    "after-end",
    "backward-time",
    "broken-chain",
    "dropped-duplicates",
    "duplicates",
    "end-before-start",
    "imputed-player",
    "no-next-player",
    "open-episodes",
    "overlap",
    "shared-id",
    "third-player",
    "ties",
    "uneven-cluster",
    "uneven-weight",
    "unordered-overlap",
    "unused-reward",
]
type AnomalyMasks = dict[AnomalyKind, BoolArray]  # Whether each row has the anomaly.
type AnomalyCounts = dict[AnomalyKind, AnomalyCount]


class AnomalyCount(NamedTuple):
    """The number of rows that have an anomaly, and the index in the log of the first of them."""

    row_count: int
    first_row_index: int


def count_anomalies[Kind](masks: dict[Kind, BoolArray], row_index: IntArray) -> dict[Kind, AnomalyCount]:
    """Count each anomaly that occurs in `masks`. `row_index` is the index of each row in the log."""
    return {
        kind: AnomalyCount(row_count=int(mask.sum()), first_row_index=int(row_index[mask].min()))
        for kind, mask in masks.items()
        if mask.any()
    }


def find_repeated_rows(
    rows: PartitionRows, is_id_end: BoolArray, file_index: IntArray | None, schema: LogSchema
) -> AnomalyMasks:
    """Find the rows that tie with the previous row in the order, and those that duplicate an earlier row.

    Args:
        rows: The sorted rows of a partition.
        is_id_end: Whether each row is the last with its episode id and group.
        file_index: The index of each row's file, or None if the log is one file.
        schema: The schema of the log.
    """
    if rows.sort_keys:
        compared_columns = rows.sort_keys
        is_tied_with_next = ~is_id_end
    elif schema.episode and rows.next_state is not None:
        # With no order column, only a self-transition can validly occur twice in succession.
        compared_columns = rows.get_transition_keys()
        is_tied_with_next = ~is_id_end & np.not_equal(*compared_columns)
    else:
        return {}
    for column in compared_columns:
        is_tied_with_next &= ~find_run_ends(column)
    if not is_tied_with_next.any():
        return {}

    is_tied_with_previous = shift_to_next_row(is_tied_with_next)
    is_tied = is_tied_with_next | is_tied_with_previous
    tied_rows = rows.select_rows(is_tied)
    columns = tied_rows.get_named_columns()
    del columns["row_index"]
    columns |= {f"sort_key_{key_index}": key for key_index, key in enumerate(tied_rows.sort_keys)}
    if not rows.sort_keys:
        # The same transition may validly recur later in the episode, so only adjacent rows are compared.
        columns["run_index"] = np.cumsum(~is_tied_with_previous)[is_tied]

    def find_duplicates() -> BoolArray:
        is_duplicate = np.zeros_like(is_tied)
        is_duplicate[is_tied] = ~pl.DataFrame(columns).to_struct().is_first_distinct().to_numpy()
        return is_duplicate

    masks: AnomalyMasks = {"duplicates": find_duplicates()}
    if file_index is not None and rows.sort_keys and schema.duplicates is None:
        columns["file_index"] = file_index[is_tied]
        is_repeated_in_file = find_duplicates()
        is_copied = masks["duplicates"] & ~is_repeated_in_file
        if is_copied.sum() > is_repeated_in_file.sum():  # Otherwise, equal rows are normal in this log.
            masks["overlap"] = is_copied
    if rows.sort_keys:
        masks["ties"] = is_tied_with_previous
    return masks


def find_copied_episodes(
    rows: PartitionRows, is_id_end: BoolArray, file_index: IntArray | None, schema: LogSchema
) -> AnomalyMasks:
    """Find the episodes that several files contain, in a log with no order column.

    A *piece* is the rows of one episode id in one file. Without an order, an equal row may be a repeated
    visit, so only a whole piece that changes state and equals the previous piece of its id counts as a copy.
    The files overlap if at least half of the pieces that follow another piece are copies. The arguments are
    those of `find_repeated_rows`.
    """
    if file_index is None or rows.sort_keys or not schema.episode or schema.duplicates:
        return {}
    is_piece_end = is_id_end | find_run_ends(file_index)
    is_continued = ~is_id_end[is_piece_end]
    if not is_continued.any():
        return {}
    first_rows = find_run_starts(is_piece_end)
    columns = rows.get_named_columns()
    del columns["row_index"]
    columns["index_in_piece"] = np.arange(len(rows)) - np.repeat(
        first_rows, np.diff(first_rows, append=len(rows))
    )
    piece_hash = np.add.reduceat(pl.DataFrame(columns).hash_rows().to_numpy(), first_rows)
    state_key = rows.state if rows.feature_hash is None else rows.feature_hash
    changes_state = np.logical_or.reduceat(find_run_ends(state_key) & ~is_piece_end, first_rows)
    is_copy = shift_to_next_row(is_continued & changes_state & ~find_run_ends(piece_hash))
    if 2 * is_copy.sum() < is_continued.sum():
        return {}
    starts_copy = np.zeros(len(rows), bool)
    starts_copy[first_rows[is_copy]] = True
    return {"unordered-overlap": starts_copy}


def find_inconsistent_rows(
    rows: PartitionRows, is_id_end: BoolArray, is_episode_end: BoolArray, schema: LogSchema
) -> AnomalyMasks:
    """Find the rows whose episode id or weight is inconsistent with the previous row.

    Args:
        rows: The sorted rows of a partition.
        is_id_end: Whether each row is the last with its episode id and group.
        is_episode_end: Whether each row is the last of its episode.
        schema: The schema of the log.
    """
    masks: AnomalyMasks = {}
    if schema.episode and rows.episode_id is not None:
        masks["after-end"] = shift_to_next_row(is_episode_end & ~is_id_end)
        if schema.by:
            masks["shared-id"] = shift_to_next_row(is_id_end & ~find_run_ends(rows.episode_id))
    if rows.cluster_id is not None and "cluster" not in schema.inferred_roles:
        known_rows = np.flatnonzero(rows.cluster_id != NO_CLUSTER)
        episode_index = (np.cumsum(is_episode_end) - is_episode_end)[known_rows]
        is_change = find_run_ends(rows.cluster_id[known_rows]) & ~find_run_ends(episode_index)
        masks["uneven-cluster"] = np.zeros(len(rows), bool)
        masks["uneven-cluster"][known_rows] = shift_to_next_row(is_change)
    if rows.weight is not None:
        masks["uneven-weight"] = shift_to_next_row(~is_episode_end & find_run_ends(rows.weight))
    return masks
