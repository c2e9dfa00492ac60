"""Application of a method's `FeatureSpec` to a problem, with defaults for the sizes that were not given."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array
lazy from scipy.sparse.linalg import lsqr

from stateworth import limits
from stateworth.approximation.bases import (
    HASH_TABLE_SIZE,
    MAX_TILED_DIMENSION_COUNT,
    Basis,
    BasisKind,
    build_basis,
    build_feature_matrix,
    build_row_basis,
    count_tiles,
)
from stateworth.array_types import BoolArray, FloatArray
from stateworth.engine.model_learners import build_initial_values
from stateworth.errors import InputError
from stateworth.messages import truncate_repr
from stateworth.methods.base import Method
from stateworth.methods.features import FeatureSpec, parse_feature_matrix
from stateworth.problems.mdp import Bounds, Problem

_DEFAULT_TILING_COUNT = 8
_DEFAULT_TILE_COUNT = 8
_DEFAULT_ORDER = 3
_DEFAULT_GROUP_COUNT = 10
_MAX_FOURIER_FEATURE_COUNT = 2**17
_MAX_LSTD_FEATURE_COUNT = 4096  # The time to solve its equations grows with the cube of the count.
_BYTES_PER_MATRIX_ENTRY = 40  # Includes the copies that are made during construction.
_LEAST_SQUARES_TOLERANCE = 1e-14
_MAX_LEAST_SQUARES_ITERATIONS = 5_000


class FeatureMap(NamedTuple):
    """The features of one method on one problem, and its initial weights."""

    kind: BasisKind
    basis: Basis
    dimension_count: int  # The length of the encoder's observation.
    max_squared_norm: float  # The maximum of x . x over the states.
    initial_weights: FloatArray  # By feature.
    matrix: csr_array | None = None  # For a problem with a transition model: the features of each state.
    # For the kind "identity": converts an environment's observation to the features.
    function: Callable[[object], object] | None = None

    @property
    def is_one_hot(self) -> bool:
        """Whether every state has at most one nonzero feature, whose value is 1."""
        if self.matrix is None:
            return self.kind != "fourier" and self.basis.max_active_count == 1 and self.function is None
        return bool(np.diff(self.matrix.indptr).max() <= 1 and (self.matrix.data == 1).all())


def build_state_features(method: Method, problem: Problem) -> FeatureMap:
    """Return the features of `method` for each state of `problem`. A terminal state has no features.

    The initial weights are the least-squares fit of the method's initial values.

    Raises:
        InputError: If a matrix has the wrong number of rows, or the features are invalid or too large.
    """
    assert method.features is not None
    states = problem.nonterminal_states
    rows = _build_nonterminal_rows(method.features, problem)
    # Dropping the features that are 0 in every state bounds the size of the weights.
    used_columns, column_indices = np.unique(rows.indices, return_inverse=True)
    row_lengths = np.zeros(len(problem.states) + 1, np.int64)
    row_lengths[states + 1] = np.diff(rows.indptr)
    shape = (len(problem.states), max(len(used_columns), 1))
    matrix = csr_array((rows.data, column_indices, row_lengths.cumsum()), shape)
    if not method.is_incremental and shape[1] > _MAX_LSTD_FEATURE_COUNT:
        raise InputError(
            f"{method.label} has {shape[1]:,} features, but LSTD supports at most "
            f"{_MAX_LSTD_FEATURE_COUNT:,}. Use fewer features, or td."
        )
    return FeatureMap(
        kind="rows",
        basis=build_row_basis(matrix),
        dimension_count=1,
        max_squared_norm=float(matrix.multiply(matrix).sum(axis=1).max()) or 1.0,
        initial_weights=fit_weights(matrix[states], build_initial_values(method, problem)[states]),
        matrix=matrix,
    )


def fit_weights(matrix: csr_array, values: FloatArray) -> FloatArray:
    """Return weights w that minimize the squared norm of `matrix` w - `values`."""
    norms = np.sqrt(matrix.multiply(matrix).sum(axis=0))
    scales = 1 / np.where(norms > 0, norms, 1)  # Columns of equal norm make the iteration converge faster.
    tolerance = _LEAST_SQUARES_TOLERANCE
    options = {"atol": tolerance, "btol": tolerance, "conlim": 0, "iter_lim": _MAX_LEAST_SQUARES_ITERATIONS}
    return scales * lsqr(matrix.multiply(scales).tocsr(), values, **options)[0]


def build_box_features(method: Method, bounds: Bounds, is_estimated: BoolArray) -> FeatureMap:
    """Return the tile coding, Fourier basis or state aggregation of `method` for continuous states.

    Args:
        method: Supplies the features and the initial value.
        bounds: The finite range that the features are scaled to.
        is_estimated: For each dimension, whether its bounds are an estimate, which tilings extend beyond.

    Raises:
        InputError: If the features are too large for the number of dimensions.
    """
    assert method.features is not None
    assert isinstance(method.initial, float)
    kind, basis = _build_box_basis(method.features, bounds, is_estimated)
    if kind == "fourier":  # Its first feature is the constant 1.
        initial_weights = np.where(np.arange(basis.feature_count) == 0, method.initial, 0.0)
    else:
        initial_weights = np.broadcast_to(method.initial / basis.max_active_count, basis.feature_count)
    return FeatureMap(kind, basis, len(bounds.low), basis.max_active_count, initial_weights)


def build_function_features(method: Method, observations: list[object]) -> FeatureMap:
    """Return the features of the user's function, whose size and norm are measured on `observations`."""
    assert method.features is not None
    assert method.features.function is not None
    matrix = _apply_feature_function(method.features.function, observations)
    feature_count = matrix.shape[1]
    return FeatureMap(
        kind="identity",
        basis=Basis(feature_count, max_active_count=feature_count),
        dimension_count=feature_count,
        max_squared_norm=float(matrix.multiply(matrix).sum(axis=1).max()) or 1.0,
        initial_weights=fit_weights(matrix, np.full(len(observations), method.initial)),
        function=method.features.function,
    )


def _build_box_basis(spec: FeatureSpec, bounds: Bounds, is_estimated: BoolArray) -> tuple[BasisKind, Basis]:
    dimension_count = len(bounds.low)
    if spec.kind == "fourier":
        order = _DEFAULT_ORDER if spec.order is None else spec.order
        if (order + 1) ** dimension_count > _MAX_FOURIER_FEATURE_COUNT:
            raise InputError(
                f"A Fourier basis with order={order} in {dimension_count:,} dimensions has {order + 1}^"
                f"{dimension_count} features, but the limit is {_MAX_FOURIER_FEATURE_COUNT:,}. Use a lower "
                "order, or features=tiles."
            )
        return "fourier", build_basis("fourier", *bounds, order, 1, is_estimated)
    if dimension_count > MAX_TILED_DIMENSION_COUNT:
        raise InputError(
            f"The states have {dimension_count:,} dimensions, which is too large for features={spec.kind}: "
            f"the limit is {MAX_TILED_DIMENSION_COUNT}. Reduce a state to fewer numbers, or give a function "
            "for `features`."
        )
    if spec.kind == "aggregate":
        tiling_count, tile_count = 1, spec.groups or _DEFAULT_GROUP_COUNT
    else:
        tiling_count, tile_count = spec.tilings or _DEFAULT_TILING_COUNT, spec.tiles or _DEFAULT_TILE_COUNT
    is_small = count_tiles(dimension_count, tiling_count, tile_count) <= HASH_TABLE_SIZE
    kind: BasisKind = "tiles" if is_small and not is_estimated.any() else "hashed-tiles"
    return kind, build_basis(kind, *bounds, tile_count, tiling_count, is_estimated)


def _build_nonterminal_rows(spec: FeatureSpec, problem: Problem) -> csr_array:
    """Return the features that `spec` gives to the non-terminal states of `problem`."""
    states = problem.nonterminal_states
    if spec.matrix is not None:
        if spec.matrix.shape[0] not in (len(states), len(problem.states)):
            raise InputError(
                f"`features` must have a row for each of the {len(problem.states):,} states of "
                f"{problem.name}, or for each of its {len(states):,} non-terminal states, not "
                f"{spec.matrix.shape[0]:,} rows."
            )
        return spec.matrix if spec.matrix.shape[0] == len(states) else spec.matrix[states]
    if spec.function is not None:
        return _apply_feature_function(spec.function, _list_state_keys(problem))
    coordinates = _compute_coordinates(problem)
    if spec.kind == "aggregate":
        ranks = np.lexsort(coordinates.T[::-1]).argsort()
        groups = ranks * (spec.groups or _DEFAULT_GROUP_COUNT) // len(states)
        return csr_array((np.ones(len(states)), groups, np.arange(len(states) + 1)))
    # Each of m evenly spaced values gets an interval of 1 / m of the range, and lies at its center.
    low, high = coordinates.min(axis=0), coordinates.max(axis=0)
    value_counts = np.array([len(np.unique(column)) for column in coordinates.T])
    margin = np.where(high > low, (high - low) / np.maximum(value_counts - 1, 1), 1) / 2
    kind, basis = _build_box_basis(spec, Bounds(low - margin, high + margin), np.zeros(len(low), bool))
    byte_count = _BYTES_PER_MATRIX_ENTRY * len(states) * basis.max_active_count
    limits.check_memory(byte_count, f"Storing the features of {len(states):,} states", "Use fewer features.")
    return build_feature_matrix(kind, basis, coordinates)


def _list_state_keys(problem: Problem) -> list[object]:
    """Return each non-terminal state as the user knows it: its label, or the key that it was made from."""
    keys = problem.original_keys or {}
    return [keys.get(label, label) for label in problem.states.gather(problem.nonterminal_states)]


def _compute_coordinates(problem: Problem) -> FloatArray:
    """Return the position of each non-terminal state, without the dimensions in which all states are equal.

    The position is the row and column in a grid, a number or a tuple of numbers that labels the state, or
    else the state's index.
    """
    states = problem.nonterminal_states
    if problem.layout is not None:
        coordinates = np.column_stack(np.divmod(states, len(problem.layout.rows[0]))).astype(float)
    else:
        try:
            coordinates = np.array(_list_state_keys(problem), float).reshape(len(states), -1)
        except TypeError, ValueError:
            coordinates = np.full((len(states), 1), np.nan)
    if not np.isfinite(coordinates).all() or not (is_varying := np.ptp(coordinates, axis=0) > 0).any():
        return np.arange(len(states), dtype=float)[:, None]
    return coordinates[:, is_varying]


def _apply_feature_function(function: Callable[[object], object], states: list[object]) -> csr_array:
    vectors = [np.ravel(np.array(function(state))) for state in states]
    return parse_feature_matrix(
        vectors, f"The results of the function {truncate_repr(function)} in `features`"
    )
