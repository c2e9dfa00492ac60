"""Solvers for x = b + W x, where W is a sparse, non-negative matrix with spectral radius below 1.

This is the Bellman equation of a Markov chain. No single method is fastest for every chain, so the first
of these methods that applies and converges is used:

1. Dense LU factorization, for a small system.
2. Gauss-Seidel sweeps.
3. Banded LU if the bandwidth is small, and otherwise BiCGSTAB, preconditioned by Gauss-Seidel.
4. Sparse LU.
"""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
lazy from scipy import sparse
lazy from scipy.linalg import lapack
lazy from scipy.sparse.linalg import LinearOperator, bicgstab, splu

from stateworth import progress
from stateworth.array_types import FloatArray, IntArray
from stateworth.errors import InputError
from stateworth.numerics.csr import CSRMatrix, get_row_indices, rows_to_indptr, sum_rows, to_dense_matrix
from stateworth.numerics.gauss_seidel import (
    ROUNDING_TOLERANCE,
    ReorderedSystem,
    iterate_until_converged,
    reorder_system,
    run_sweep,
)
from stateworth.numerics.graphs import find_ancestors
from stateworth.runtime.kernel_inputs import as_contiguous_array

type SolveFunction = Callable[[FloatArray], FloatArray]  # Maps b to x.

MAX_DENSE_STATE_COUNT = 800  # Up to this size, dense LU is used, which needs neither Numba nor SciPy.

# For `solve_linear_systems`.
_MAX_BATCHED_DENSE_STATE_COUNT = 100
_MAX_BATCH_ENTRIES = 500_000  # Bounds the memory of the systems that are solved together.
_MAX_TERMINATING_ROW_SUM = 1 - 1e-12  # A larger row sum is 1, apart from rounding.

# Bounds on the block of right-hand sides that share one sweep.
_MAX_BLOCK_COLUMNS = 32
_MAX_BLOCK_ENTRIES = 4_000_000

_ROW_SUM_TOLERANCE = 1e-9  # Row sums that differ by less are treated as equal.
_GUESS_SAMPLE_SIZE = 500
_MIN_GUESS_DECAY_RATE = 1e-4  # The initial guess divides by 1 - row sum, so it is unreliable near 0.

# BiCGSTAB is restarted for as long as each round reduces the residual by this factor.
_MIN_RESIDUAL_REDUCTION = 10
_MAX_BICGSTAB_ITERATIONS = 200  # Per round.
_MIN_BICGSTAB_TOLERANCE = 1e-10  # Per round, relative to its initial residual.
_BICGSTAB_TOLERANCE_MARGIN = 8  # BiCGSTAB tests the 2-norm, but the target applies to the maximum norm.
_STALLED_RESIDUAL_FACTOR = 250  # A stalled iteration is accepted if residual / target is at most this.

_SINGULAR_SYSTEM_MESSAGE = (
    "The Bellman equations are numerically singular, because episodes terminate too rarely. "
    "Use a smaller `gamma`."
)


def solve_linear_system(matrix: CSRMatrix, b: FloatArray) -> FloatArray:
    """Solve x = b + W x to near machine precision, for W = `matrix` and `b` of shape (n,) or (n, k)."""
    return LinearSolver(matrix).solve(b)


def solve_linear_systems(
    indptr: IntArray, indices: IntArray, weights: FloatArray, b: FloatArray
) -> FloatArray:
    """Solve x = b + W x for many matrices W that have the same sparsity pattern.

    Args:
        indptr: The CSR row pointers of the pattern.
        indices: The column index of each entry.
        weights: The entries of W, with one row per system.
        b: The right-hand sides, with one row per system.

    Returns:
        x, with the shape of `b`. It is NaN for a state from which termination is not certain.
    """
    state_count = len(indptr) - 1
    is_dense = state_count <= _MAX_BATCHED_DENSE_STATE_COUNT
    entries_per_system = max(1, len(indices), state_count**2 if is_dense else state_count)
    batch_size = max(1, _MAX_BATCH_ENTRIES // entries_per_system)
    x = np.empty(b.shape)
    for start in range(0, len(b), batch_size):
        batch = slice(start, start + batch_size)
        x[batch] = _solve_block_diagonal(indptr, indices, weights[batch], b[batch], is_dense)
    return x


def _solve_block_diagonal(
    indptr: IntArray, indices: IntArray, weights: FloatArray, b: FloatArray, is_dense: bool
) -> FloatArray:
    """Solve a batch of `solve_linear_systems` as one system, with a diagonal block for each matrix W."""
    state_count = len(indptr) - 1
    system_indices, entry_indices = np.nonzero(weights)
    rows = get_row_indices(indptr)[entry_indices] + system_indices * state_count
    columns = indices[entry_indices] + system_indices * state_count
    batch_indptr = rows_to_indptr(rows, b.size)
    data = weights[system_indices, entry_indices]

    has_terminal_transition = sum_rows(batch_indptr, data) < _MAX_TERMINATING_ROW_SUM
    can_terminate = find_ancestors(batch_indptr, columns, has_terminal_transition)
    is_undetermined = find_ancestors(batch_indptr, columns, ~can_terminate)
    data = data * ~is_undetermined[rows]  # The rows of these states would make the system singular.

    if is_dense:
        W = np.bincount(rows * state_count + indices[entry_indices], data, b.size * state_count)
        x = _solve_dense(np.eye(state_count) - W.reshape(-1, state_count, state_count), b[..., None])[..., 0]
    else:
        x = solve_linear_system(CSRMatrix(batch_indptr, columns, data), b.ravel()).reshape(b.shape)
    x[is_undetermined.reshape(b.shape)] = np.nan
    return x


def _solve_dense(matrix: FloatArray, b: FloatArray) -> FloatArray:
    try:
        return np.linalg.solve(matrix, b)
    except np.linalg.LinAlgError:
        raise InputError(_SINGULAR_SYSTEM_MESSAGE) from None


class LinearSolver:
    """Solves x = b + W x for W = `matrix`, reusing its ordering, factorization and method for every b."""

    def __init__(self, matrix: CSRMatrix) -> None:
        self._matrix = matrix
        self._state_count = matrix.row_count
        self._use_gauss_seidel = True
        self._use_bicgstab = True

    def solve(self, b: FloatArray, precision: float = ROUNDING_TOLERANCE) -> FloatArray:
        """Return x, with the shape of `b`.

        Args:
            b: The right-hand side, of shape (n,) or (n, k).
            precision: The target residual of the iterative methods, relative to the largest entry in each
                column of `b`.

        Raises:
            InputError: If the system is numerically singular.
        """
        if self._state_count <= MAX_DENSE_STATE_COUNT:
            return _solve_dense(np.eye(self._state_count) - to_dense_matrix(self._matrix), b)
        system = self._system
        b_columns = b.reshape(self._state_count, -1)
        x = np.empty(b_columns.shape)
        block_width = min(_MAX_BLOCK_COLUMNS, max(1, _MAX_BLOCK_ENTRIES // self._state_count))
        for start in range(0, x.shape[1], block_width):
            columns = slice(start, start + block_width)
            block = b_columns[:, columns]
            # Scaling each column by a power of 2 equalizes their magnitudes without rounding error.
            _, exponent = np.frexp(abs(block).max(axis=0))
            scale = np.ldexp(1.0, exponent - 1)
            scaled_b = as_contiguous_array(
                block[system.state_order] * system.row_scale[:, None] / scale, np.float64
            )
            initial_x = np.tile(self._compute_initial_guess(block) / scale, (self._state_count, 1))
            scaled_x = self._solve_reordered(scaled_b.squeeze(), initial_x.squeeze(), precision)
            x[system.state_order, columns] = scaled_x.reshape(block.shape) * scale
        return x.reshape(b.shape)

    @cached_property
    def _row_sums(self) -> FloatArray:
        return sum_rows(self._matrix.indptr, self._matrix.data)

    @cached_property
    def _system(self) -> ReorderedSystem:
        has_terminal_transition = self._row_sums < min(float(self._row_sums.max()), 1) - _ROW_SUM_TOLERANCE
        return reorder_system(np.arange(self._state_count + 1), self._matrix, has_terminal_transition)

    def _compute_initial_guess(self, b: FloatArray) -> FloatArray:
        """Return median(b) / (1 - median row sum) for each column of `b`.

        If most states have the same b and row sum, that is the solution at states far from termination.
        Gauss-Seidel sweeps then skip those states, because their values do not change.
        """
        sample = slice(None, None, 1 + self._state_count // _GUESS_SAMPLE_SIZE)
        decay_rate = 1 - np.median(self._row_sums[sample])
        if decay_rate > _MIN_GUESS_DECAY_RATE:
            return np.median(b[sample], axis=0) / decay_rate
        return np.zeros(b.shape[1])

    def _solve_reordered(self, b: FloatArray, x: FloatArray, tolerance: float) -> FloatArray:
        """Solve the reordered system from the guess `x`. A method that has failed once is not tried again."""
        system = self._system
        if self._use_gauss_seidel:
            unused_best_pairs = np.empty(self._state_count, np.int64)
            if iterate_until_converged(system, b, x, unused_best_pairs, tolerance):
                return x
            self._use_gauss_seidel = False
        with progress.track_task("Solving"):
            if self._use_bicgstab and not system.is_narrow_band:
                if _run_bicgstab(system, b, x, tolerance):
                    return x
                self._use_bicgstab = False
            x = self._solve_by_lu(b)
            return x + self._solve_by_lu(b + self._scipy_matrix @ x - x)  # One step of iterative refinement.

    @cached_property
    def _scipy_matrix(self) -> sparse.csr_array:
        system = self._system
        W = sparse.csr_array(
            (system.data, system.indices.view(np.int32), system.indptr.view(np.int32)),
            shape=(self._state_count, self._state_count),
            copy=True,
        )
        W.sum_duplicates()
        return W

    @cached_property
    def _solve_by_lu(self) -> SolveFunction:
        if self._system.is_narrow_band:
            return _factorize_banded(self._system)
        return factorize_sparse(self._scipy_matrix)


def _run_bicgstab(system: ReorderedSystem, b: FloatArray, x: FloatArray, tolerance: float) -> bool:
    """Improve `x` in place by restarted BiCGSTAB, and return whether it converged.

    The residual is the change that one Gauss-Seidel sweep makes, so the sweep is the preconditioner.
    """
    unused_best_pairs = np.empty(len(x), np.int64)

    def compute_residual(b: FloatArray, x: FloatArray) -> FloatArray:
        next_x = x.reshape(b.shape).copy()
        run_sweep(system, b, next_x, unused_best_pairs, start=0, stop=len(b), tolerance=-np.inf)
        return np.subtract(next_x.ravel(), x.ravel(), out=next_x.ravel())

    # The residual is affine in x. With b = 0, only its linear part remains.
    operator = LinearOperator(
        (x.size, x.size), partial(compute_residual, np.zeros(x.shape)), dtype=np.float64
    )
    previous_norm = np.inf
    while True:
        residual = compute_residual(b, x)
        norm = abs(residual).max()
        target_norm = tolerance + 2 * ROUNDING_TOLERANCE * abs(x).max()
        has_stalled = not norm < previous_norm / _MIN_RESIDUAL_REDUCTION  # Also true for NaN.
        if norm <= target_norm or has_stalled:
            return bool(norm <= _STALLED_RESIDUAL_FACTOR * target_norm)
        previous_norm = float(norm)
        rtol = max(target_norm / norm / _BICGSTAB_TOLERANCE_MARGIN, _MIN_BICGSTAB_TOLERANCE)
        with np.errstate(all="ignore"):
            correction, _ = bicgstab(operator, residual / norm, rtol=rtol, maxiter=_MAX_BICGSTAB_ITERATIONS)
            x -= norm * correction.reshape(x.shape)
        del correction  # Free it before the next round allocates its work arrays.


def _factorize_banded(system: ReorderedSystem) -> SolveFunction:
    """Return a function that solves `system` by the banded LU factorization of I - W."""
    state_count, bandwidth = len(system.state_order), system.bandwidth
    # In LAPACK's band storage, entry (i, j) is at row `diagonal_row + i - j` of column j. The first
    # `bandwidth` rows are space for the fill-in from pivoting.
    storage_height = 3 * bandwidth + 1
    diagonal_row = 2 * bandwidth
    columns = system.indices.astype(np.int64)
    flat_indices = columns * (storage_height - 1) + get_row_indices(system.indptr) + diagonal_row
    flat_storage = np.bincount(flat_indices, -system.data, state_count * storage_height)
    band_storage = flat_storage.reshape(state_count, storage_height)
    band_storage[:, diagonal_row] += 1
    factors, pivots, error_code = lapack.dgbtrf(band_storage.T, bandwidth, bandwidth, overwrite_ab=True)
    if error_code:
        raise InputError(_SINGULAR_SYSTEM_MESSAGE)

    def solve_banded(b: FloatArray) -> FloatArray:
        x, _ = lapack.dgbtrs(factors, bandwidth, bandwidth, b, pivots)
        return x

    return solve_banded


def factorize_sparse(W: sparse.csr_array) -> SolveFunction:
    """Return a function that solves x = b + W x by the sparse LU factorization of I - W.

    Raises:
        InputError: If I - W is numerically singular.
    """
    matrix = (sparse.eye_array(W.shape[0]) - W).tocsc()
    try:
        # No pivoting is needed, which allows the symmetric ordering with the least fill-in.
        # A small panel size reduces the memory use.
        factors = splu(
            matrix,
            permc_spec="MMD_AT_PLUS_A",
            diag_pivot_thresh=0,
            panel_size=4,
            options={"SymmetricMode": True},
        )
    except RuntimeError:
        raise InputError(_SINGULAR_SYSTEM_MESSAGE) from None
    return factors.solve
