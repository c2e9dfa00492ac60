import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stateworth.numerics.csr import counts_to_indptr
from stateworth.numerics.graphs import find_ancestors


@given(st.integers(0, 10**6))
def test_find_ancestors_matches_matrix_power(seed):
    rng = np.random.default_rng(seed)
    node_count = 12
    adjacency = rng.random((node_count, node_count)) < 0.12
    node_mask = rng.random(node_count) < 0.15
    expected = np.linalg.matrix_power(adjacency + np.eye(node_count), node_count) @ node_mask > 0

    _, indices = np.nonzero(adjacency)
    actual = find_ancestors(counts_to_indptr(adjacency.sum(axis=1)), indices, node_mask)
    assert actual.tolist() == expected.tolist()
