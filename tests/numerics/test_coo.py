"""Test sums of sparse matrices in coordinate format."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stateworth.numerics.coo import COOMatrix, sum_matrices


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.integers(0, 2))))
def test_sum_matrices_matches_dense_sum(entries):
    rows, columns, values = np.array(entries, np.int32).reshape(-1, 3).T
    dense = np.zeros((4, 4))
    np.add.at(dense, (rows, columns), values)
    expected = [(row, column, dense[row, column]) for row, column in np.argwhere(dense)]

    actual = sum_matrices([COOMatrix(rows, columns, values.astype(float))], row_count=4)

    assert (np.diff(actual.row) >= 0).all()
    assert sorted(zip(actual.row, actual.column, actual.data, strict=True)) == expected
