"""Square sparse matrices in coordinate (COO) format, and sums of many of them."""

from typing import NamedTuple

import numpy as np

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.runtime.jit import nonallocating_kernel
from stateworth.runtime.kernel_inputs import as_readonly_inputs


class COOMatrix(NamedTuple):
    """A sparse matrix whose entry i has the non-negative value `data[i]` at `(row[i], column[i])`."""

    row: IntArray  # int32
    column: IntArray  # int32
    data: FloatArray  # float64

    @property
    def entry_count(self) -> int:
        return len(self.data)


def allocate_matrix(entry_count: int) -> COOMatrix:
    """Return a matrix with `entry_count` uninitialized entries."""
    return COOMatrix(np.empty(entry_count, np.int32), np.empty(entry_count, np.int32), np.empty(entry_count))


def select_entries(matrix: COOMatrix, entry_mask: BoolArray) -> COOMatrix:
    """Return the entries of `matrix` for which `entry_mask` is true."""
    return COOMatrix(matrix.row[entry_mask], matrix.column[entry_mask], matrix.data[entry_mask])


def sum_matrices(terms: list[COOMatrix], row_count: int) -> COOMatrix:
    """Return the sum of `terms`, sorted by row, with no duplicate coordinates and no entries of 0.

    Args:
        terms: One or more matrices, whose entries may be unsorted and may repeat coordinates.
        row_count: The number of rows and of columns.
    """
    entries = terms[0] if len(terms) == 1 else _concatenate_entries(terms)
    output = allocate_matrix(entries.entry_count)
    entry_count = _sum_duplicates(
        COOMatrix(*as_readonly_inputs(*entries)),
        np.zeros(row_count + 1, np.uint64),
        np.zeros(row_count, np.uint64),
        output._replace(column=output.column.view(np.uint32)),
    )
    # Copies release the unused end of each buffer.
    return COOMatrix(
        row=output.row[:entry_count].copy(),
        column=output.column[:entry_count].copy(),
        data=output.data[:entry_count].copy(),
    )


def append_terms(terms: list[COOMatrix], new_terms: list[COOMatrix], row_count: int) -> None:
    """Append `new_terms` to the non-empty list `terms`, which represents a running sum.

    The list is replaced by its sum whenever the entry count has about doubled since the previous sum. That
    bounds the memory, and each sum costs O(entries appended), so the total time is linear.
    """
    terms.extend(new_terms)
    if sum(term.entry_count for term in terms) > 2 * terms[0].entry_count + row_count:
        terms[:] = [sum_matrices(terms, row_count)]


def _concatenate_entries(matrices: list[COOMatrix]) -> COOMatrix:
    return COOMatrix(
        row=np.concatenate([matrix.row for matrix in matrices]),
        column=np.concatenate([matrix.column for matrix in matrices]),
        data=np.concatenate([matrix.data for matrix in matrices]),
    )


@nonallocating_kernel
def _sum_duplicates(
    entries: COOMatrix, row_cursors: IntArray, column_positions: IntArray, output: COOMatrix
) -> np.uint64:
    """Write `entries` to `output`, sorted by row and with duplicates summed, and return the entry count.

    Args:
        entries: The unsorted entries.
        row_cursors: Workspace of zeros, one per row and one more.
        column_positions: Workspace of zeros, one per column. It holds 1 + the output index of the column's
            latest entry.
        output: A matrix with as many entries as `entries`.
    """
    one = np.uint64(1)
    row_count = len(column_positions)

    # Counting sort by row. Each cursor moves from the start of its row to the end.
    for row in entries.row:
        row_cursors[row + one] += one
    for row_index in range(row_count):
        row_cursors[row_index + 1] += row_cursors[row_index]
    for entry_index in range(len(entries.row)):
        output_index = row_cursors[entries.row[entry_index]]
        row_cursors[entries.row[entry_index]] = output_index + one
        output.column[output_index] = entries.column[entry_index]
        output.data[output_index] = entries.data[entry_index]

    # Compact each row in place.
    read_index = write_index = np.uint64(0)
    for row_index in range(row_count):
        row_start = write_index
        while read_index < row_cursors[row_index]:
            column = output.column[read_index]
            value = output.data[read_index]
            read_index += one
            if column_positions[column] > row_start:  # This row already has an entry in the column.
                output.data[column_positions[column] - one] += value
            elif value > 0:
                output.row[write_index] = row_index
                output.column[write_index] = column
                output.data[write_index] = value
                write_index += one
                column_positions[column] = write_index
    return write_index
