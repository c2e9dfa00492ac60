"""Compressed sparse row (CSR) storage, in which row r has the entries `indptr[r]:indptr[r + 1]`.

The same layout stores any ragged array, such as the actions of each state. These functions avoid
`scipy.sparse`, which takes longer to import than a small problem takes to solve.
"""

from typing import NamedTuple

import numpy as np

from stateworth.array_types import BoolArray, FloatArray, IntArray


class CSRMatrix(NamedTuple):
    """A square sparse matrix. Entries of one row that share a column index are summed."""

    indptr: IntArray
    indices: IntArray
    data: FloatArray

    @property
    def row_count(self) -> int:
        return len(self.indptr) - 1


def counts_to_indptr(counts: IntArray) -> IntArray:
    """Return the row pointers of rows that have `counts` entries."""
    indptr = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=indptr[1:])
    return indptr


def rows_to_indptr(row_indices: IntArray, row_count: int) -> IntArray:
    """Return the row pointers of entries that lie in the rows `row_indices`, once sorted by row."""
    return counts_to_indptr(np.bincount(row_indices, minlength=row_count))


def get_row_indices(indptr: IntArray) -> IntArray:
    """Return the row index of each entry."""
    return np.repeat(np.arange(len(indptr) - 1, dtype=np.int32), np.diff(indptr))


def gather_row_entries(indptr: IntArray, row_indices: IntArray) -> IntArray:
    """Return the indices of the entries in the rows `row_indices`, concatenated in that order."""
    starts = indptr[row_indices]
    counts = indptr[row_indices + 1] - starts
    output_starts = np.cumsum(counts) - counts
    return np.repeat(starts - output_starts, counts) + np.arange(counts.sum())


def make_uniform_rows(indptr: IntArray) -> FloatArray:
    """Return entries that are equal within each row and sum to 1 there."""
    counts = np.diff(indptr)
    return np.repeat(1 / np.maximum(counts, 1), counts)


def sum_rows(indptr: IntArray, data: FloatArray | BoolArray) -> FloatArray:
    """Return the sum of `data` over each row. An empty row sums to 0."""
    is_nonempty = indptr[1:] > indptr[:-1]
    if is_nonempty.all():
        return np.add.reduceat(data, indptr[:-1], dtype=np.float64)
    sums = np.zeros(len(is_nonempty))
    sums[is_nonempty] = np.add.reduceat(data, indptr[:-1][is_nonempty], dtype=np.float64)
    return sums


def to_dense_matrix(matrix: CSRMatrix) -> FloatArray:
    """Return `matrix` as a two-dimensional array."""
    size = matrix.row_count
    flat_indices = get_row_indices(matrix.indptr) * np.int64(size) + matrix.indices
    return np.bincount(flat_indices, matrix.data, size**2).reshape(size, size)
