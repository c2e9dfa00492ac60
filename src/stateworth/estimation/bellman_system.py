"""The empirical Bellman equations V = b + W V, which set each value to the mean of its node's targets.

Here b is each node's mean observed reward or return, and W holds the mean discounts of its bootstrap states.

A node is *identified* if it has a path to a row of W that sums to less than 1, through termination or
discounting. A state with no outgoing transition is not identified, and at gamma = 1 neither is a cycle with
no exit. Such a node gets the mean value of its group as an *imputed* value for its predecessors.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.estimation.calibration import MAX_IMPUTED_WEIGHT
from stateworth.estimation.sufficient_statistics import TargetSums
from stateworth.numerics.arrays import divide_or_default
from stateworth.numerics.coo import COOMatrix, select_entries
from stateworth.numerics.csr import CSRMatrix, to_dense_matrix
from stateworth.numerics.graphs import find_ancestors
from stateworth.numerics.linear_solver import LinearSolver

type Propagator = Callable[[FloatArray], FloatArray]

_ROW_SUM_TOLERANCE = 1e-12  # A row sum of W within this of 1 differs only by rounding.
_IMPUTED_WEIGHT_TOLERANCE = 1e-9  # Rounding must not decide a weight that equals MAX_IMPUTED_WEIGHT.
_VARIANCE_SOLVE_PRECISION = 1e-7  # Variances have many right-hand sides, and need less precision than values.

# Dense elimination is the fastest solver for a small system with many right-hand sides.
_MAX_DENSE_NODE_COUNT = 2000
_MAX_NODES_PER_RIGHT_HAND_SIDE = 8


@dataclass(frozen=True)
class BellmanSolution:
    """The solution of V = b + W V, and the parts of the system that its variance depends on.

    Attributes:
        value: The value of each node.
        imputed_weight: The total weight of imputed values in each value, from 0 to 1.
        target_weight: The weight of one target in its node's mean, or 0 if the node is not identified.
        self_loop_weight: The diagonal of W.
        has_bootstrapping: Whether W has a nonzero entry.
        propagate: Returns (I - W)^-1 x for a vector or matrix x with one row per node.
    """

    value: FloatArray
    imputed_weight: FloatArray
    target_weight: FloatArray
    self_loop_weight: FloatArray
    has_bootstrapping: bool
    propagate: Propagator

    @property
    def is_determined(self) -> BoolArray:
        """Whether each value depends little enough on imputed values to be reported."""
        return has_low_imputed_weight(self.imputed_weight)


def has_low_imputed_weight(imputed_weight: FloatArray) -> BoolArray:
    """Return whether each element of `imputed_weight` is below `MAX_IMPUTED_WEIGHT`."""
    return imputed_weight < MAX_IMPUTED_WEIGHT - _IMPUTED_WEIGHT_TOLERANCE


def solve_bellman_system(targets: TargetSums, node_group: IntArray) -> BellmanSolution:
    """Return the values at which the targets of each identified node average to its value.

    Args:
        targets: The sums of the Monte Carlo or TD targets.
        node_group: The group index of each node. Values are imputed within a group.
    """
    node_count = len(node_group)
    is_identified = _find_identified_nodes(targets)
    target_weight = divide_or_default(is_identified, targets.target_count)

    W = targets.bootstrap_weights
    if not is_identified.all():
        W = select_entries(W, is_identified[W.row])
    W = W._replace(data=W.data * target_weight[W.row])
    propagate = _make_propagator(_to_csr_matrix(W, node_count))

    # V is linear in the imputed value, so solve with an imputed value of 0 and then add its contribution.
    observed_value = propagate(targets.reward_sum * target_weight)
    imputed_weight = 1.0 - is_identified
    if not is_identified[W.column].all():
        imputed_weight = propagate(imputed_weight)
    group_mean_value = divide_or_default(
        np.bincount(node_group, targets.target_count * observed_value),
        np.bincount(node_group, targets.target_count * (1 - imputed_weight)),
    )

    self_loops = select_entries(W, W.row == W.column)
    return BellmanSolution(
        value=observed_value + imputed_weight * group_mean_value[node_group],
        imputed_weight=imputed_weight,
        target_weight=target_weight,
        self_loop_weight=np.bincount(self_loops.row, self_loops.data, node_count),
        has_bootstrapping=W.entry_count > 0,
        propagate=propagate,
    )


def _find_identified_nodes(targets: TargetSums) -> BoolArray:
    node_count = len(targets.target_count)
    weights = targets.bootstrap_weights
    row_sums = np.bincount(weights.row, weights.data, node_count)
    is_substochastic = row_sums < targets.target_count * (1 - _ROW_SUM_TOLERANCE)
    if is_substochastic.all():
        return is_substochastic
    graph = _to_csr_matrix(weights, node_count)
    return find_ancestors(graph.indptr, graph.indices, is_substochastic)


def _to_csr_matrix(matrix: COOMatrix, row_count: int) -> CSRMatrix:
    # The entries are sorted by row, so a binary search is cheaper than counting them.
    indptr = np.searchsorted(matrix.row, np.arange(row_count + 1, dtype=matrix.row.dtype))
    return CSRMatrix(indptr, matrix.column, matrix.data)


def _make_propagator(W: CSRMatrix) -> Propagator:
    """Return a function that solves x = b + W x for a vector or matrix b."""
    solver = LinearSolver(W)
    node_count = W.row_count

    def solve_system(b: FloatArray) -> FloatArray:
        if not len(W.data):
            return b.copy()
        if node_count <= _MAX_DENSE_NODE_COUNT and b.size > node_count**2 / _MAX_NODES_PER_RIGHT_HAND_SIDE:
            return np.linalg.solve(np.eye(node_count) - to_dense_matrix(W), b)
        return solver.solve(b) if b.ndim == 1 else solver.solve(b, _VARIANCE_SOLVE_PRECISION)

    return solve_system
