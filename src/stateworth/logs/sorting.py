"""Sorting of the rows of a partition by episode and order."""

import numpy as np
import polars as pl

from stateworth.array_types import BoolArray, IntArray
from stateworth.logs.encoding import PACKED_KEY_BITS, pack_columns
from stateworth.logs.rows import PartitionRows, find_run_ends


def sort_rows(
    rows: PartitionRows, state_group: IntArray | None, is_contiguous: bool
) -> tuple[PartitionRows, BoolArray, bool]:
    """Sort `rows` stably by episode id, group and sort keys, unless they are already in that order.

    Args:
        rows: The rows of a partition.
        state_group: The group of each state, or None if the log has no groups.
        is_contiguous: Whether the rows of every episode are consecutive, so the episodes keep their order.

    Returns:
        The rows; whether each is the last with its episode id and group; and whether they were reordered.
    """
    if rows.episode_id is None:
        is_last_row = np.zeros(len(rows), bool)
        is_last_row[-1:] = True
        return rows, is_last_row, False

    group = None if state_group is None else state_group[rows.state]
    sort_keys = rows.sort_keys if group is None else (group, *rows.sort_keys)
    is_id_end = find_run_ends(rows.episode_id)
    needs_sorting = not (is_contiguous and _is_sorted_within_ids(sort_keys, is_id_end))
    if needs_sorting:
        # Sorting contiguous episodes by their position, not by their id, preserves their order.
        episode_key = np.cumsum(is_id_end) - is_id_end if is_contiguous else rows.episode_id
        order = _compute_stable_order([episode_key, *sort_keys])
        del episode_key, sort_keys  # They would keep unsorted columns in memory.
        rows = rows.select_rows(order)
        assert rows.episode_id is not None
        is_id_end = find_run_ends(rows.episode_id)
        group = None if group is None else group[order]
    if group is not None:
        is_id_end |= find_run_ends(group)
    return rows, is_id_end, needs_sorting


def _is_sorted_within_ids(sort_keys: tuple[np.ndarray, ...], is_id_end: BoolArray) -> bool:
    """Return whether the rows of each episode id are in the lexicographic order of `sort_keys`."""
    is_tied_with_next = ~is_id_end[:-1]
    for key in sort_keys:
        if (is_tied_with_next & (key[1:] < key[:-1])).any():
            return False
        is_tied_with_next &= key[1:] == key[:-1]
    return True


def _compute_stable_order(sort_keys: list[np.ndarray]) -> IntArray:
    """Return the indices that stably sort the rows by `sort_keys`, the most significant first.

    The keys go in the high bits of one integer and the row's index in its low bits, because sorting those
    integers is several times faster than any argsort.
    """
    row_count = len(sort_keys[0])
    index_bits = row_count.bit_length()
    index_mask = (1 << index_bits) - 1
    packed_keys, _ = pack_columns([pl.Series(key) for key in sort_keys], 1 << (PACKED_KEY_BITS - index_bits))
    return np.sort((packed_keys.astype(np.int64) << index_bits) | np.arange(row_count)) & index_mask
