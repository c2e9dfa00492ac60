"""Selection of the rows to display from a table that is too long."""

from dataclasses import replace

import numpy as np
import polars as pl

from stateworth.report.spec import TableSection


def limit_rows(
    section: TableSection, max_row_count: int, visit_counts: pl.Series | None = None
) -> TableSection:
    """Return `section` with at most `max_row_count` rows, and a note if any are omitted.

    The most visited rows are kept if `visit_counts` is given, and otherwise the first rows.
    """
    row_count = section.table.height
    if row_count <= max_row_count:
        return section
    if visit_counts is None:
        table = section.table.head(max_row_count)
        note = f"Only the first {max_row_count:,} of {row_count:,} rows are shown."
    else:
        table = section.table[find_largest_indices(visit_counts, max_row_count)]
        note = f"Only the {max_row_count:,} most visited of {row_count:,} rows are shown."
    return replace(section, table=table, truncation_note=note)


def limit_checkpoints(section: TableSection, checkpoint_column: str, max_row_count: int) -> TableSection:
    """Return `section` with at most `max_row_count` rows, at evenly spaced checkpoints including the last.

    A checkpoint is a number of episodes or steps at which `compare` evaluates the methods.
    """
    table = section.table
    if table.height <= max_row_count:
        return section
    checkpoints = table[checkpoint_column].unique().sort()
    selected = select_evenly_spaced(checkpoints, max_row_count * len(checkpoints) // table.height)
    table = table.filter(pl.col(checkpoint_column).is_in(selected.implode()))
    section = limit_rows(replace(section, table=table), max_row_count)  # One checkpoint can exceed the limit.
    if len(selected) == len(checkpoints):
        return section
    note = f"The table shows {len(selected):,} of {len(checkpoints):,} checkpoints. {section.truncation_note}"
    return replace(section, truncation_note=note.strip())


def find_largest_indices(values: pl.Series, max_count: int) -> pl.Series:
    """Return the indices of the `max_count` largest `values`, in ascending order of index."""
    return values.arg_sort(descending=True, nulls_last=True).head(max_count).sort()


def select_evenly_spaced(items: pl.Series, max_count: int) -> pl.Series:
    """Return at most `max_count` evenly spaced `items`. The last item is always included."""
    indices = np.linspace(len(items) - 1, 0, max(1, max_count)).round().astype(np.int64)
    return items[np.unique(indices)]
