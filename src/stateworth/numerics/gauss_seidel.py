"""Gauss-Seidel iteration for Bellman equations.

    x(s) = max over the state-action pairs p of state s of [b(p) + sum over t of W(p, t) x(t)]

With one pair per state, this is the linear system x = b + W x. The states are reordered by their
breadth-first distance to a set of roots, usually the states that can terminate in one step.
A sweep updates the states in that order, which has two effects:

- One sweep propagates values from the roots to every state.
- W becomes banded, so a sweep needs to cover only the states within one bandwidth of the last changes.
"""

from typing import NamedTuple

import numpy as np

from stateworth import progress
from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.numerics.csr import CSRMatrix
from stateworth.numerics.graphs import compute_bfs_order, transpose_graph
from stateworth.runtime.kernel_inputs import as_contiguous_array, as_unsigned_indices
from stateworth.runtime.lazy_kernel import LazyKernel

ROUNDING_TOLERANCE = 2e-15  # About 9 machine epsilons. A smaller relative change is rounding error.

# A self-loop of weight w is eliminated by dividing by 1 - w, which is inaccurate if w is too close to 1.
_MAX_SELF_LOOP_WEIGHT = 1 - 1e-9

# Banded LU takes time proportional to states * bandwidth^2, and memory proportional to states * bandwidth.
_MAX_NARROW_BANDWIDTH = 64
_MAX_NARROW_BAND_ENTRIES = 10_000_000

# The limits on the state updates of `iterate_until_converged`, as multiples of the state count.
_LOW_SWEEP_LIMIT = 4
_HIGH_SWEEP_LIMIT = 400
_MIN_STATES_PER_BANDWIDTH = 16  # If states / bandwidth is lower, partial sweeps skip few states.
_SWEEP_OVERHEAD_STATES = 500  # One call of `run_sweep` costs as much as updating this many states.


class ReorderedSystem(NamedTuple):
    """The equations in breadth-first order, with self-loops eliminated. W has one CSR row per pair."""

    pair_indptr: IntArray  # uint32: state s has the pairs `pair_indptr[s]:pair_indptr[s + 1]`
    indptr: IntArray  # uint32: pair p has the entries `indptr[p]:indptr[p + 1]`
    indices: IntArray  # uint32, per entry: the next state
    data: FloatArray  # per entry: its weight in W
    state_order: IntArray  # per state: its original index
    pair_order: IntArray  # per pair: its original index
    row_scale: FloatArray  # per pair: 1 / (1 - self-loop weight). Callers must multiply b by it.
    bandwidth: int  # the largest difference between the indices of a state and its next state

    @property
    def is_narrow_band(self) -> bool:
        """Whether the bandwidth is small enough for banded LU factorization to be cheap."""
        band_entry_count = self.bandwidth * len(self.state_order)
        return self.bandwidth <= _MAX_NARROW_BANDWIDTH and band_entry_count <= _MAX_NARROW_BAND_ENTRIES


def reorder_system(pair_indptr: IntArray, W: CSRMatrix, root_mask: BoolArray) -> ReorderedSystem:
    """Reorder the states by breadth-first search along reversed transitions, and eliminate self-loops.

    Args:
        pair_indptr: State s has the rows `pair_indptr[s]:pair_indptr[s + 1]` of `W`.
        W: The weights, with one row per state-action pair and one column per state.
        root_mask: The states from which the search starts.
    """
    state_order = compute_bfs_order(
        *transpose_graph(W.indptr[pair_indptr], W.indices, W.data != 0), ~root_mask, visit_all=True
    )
    state_rank = np.empty(len(state_order), np.int32)
    state_rank[state_order] = np.arange(len(state_order), dtype=np.int32)
    new_pair_indptr = np.zeros(len(pair_indptr), np.uint32)
    indptr = np.zeros(len(W.indptr), np.uint32)
    indices = np.empty(len(W.indices), np.uint32)
    data = np.empty(len(W.indices))
    pair_order = np.empty(W.row_count, np.int32)
    row_scale = np.empty(W.row_count)
    bandwidth = _copy_reordered_rows(
        as_contiguous_array(pair_indptr, np.int64),
        as_contiguous_array(W.indptr, np.int64),
        as_unsigned_indices(W.indices),
        as_contiguous_array(W.data, np.float64),
        state_order,
        state_rank,
        new_pair_indptr,
        indptr,
        indices,
        data,
        pair_order,
        row_scale,
    )
    entry_count = indptr[-1]
    return ReorderedSystem(
        pair_indptr=new_pair_indptr,
        indptr=indptr,
        indices=indices[:entry_count],
        data=data[:entry_count],
        state_order=state_order,
        pair_order=pair_order,
        row_scale=row_scale,
        bandwidth=int(bandwidth),
    )


@LazyKernel
def _copy_reordered_rows(
    old_pair_indptr: IntArray,
    old_indptr: IntArray,
    old_indices: IntArray,
    old_data: FloatArray,
    state_order: IntArray,
    state_rank: IntArray,
    pair_indptr: IntArray,
    indptr: IntArray,
    indices: IntArray,
    data: FloatArray,
    pair_order: IntArray,
    row_scale: FloatArray,
) -> int:
    """Fill the output arguments, `pair_indptr` through `row_scale`, and return the bandwidth."""
    pair_count = entry_count = bandwidth = 0
    for state in range(len(state_order)):
        old_state = state_order[state]
        for old_pair in range(old_pair_indptr[old_state], old_pair_indptr[old_state + 1]):
            old_entries = range(np.uint64(old_indptr[old_pair]), np.uint64(old_indptr[old_pair + 1]))
            self_loop_weight = 0.0
            for entry in old_entries:
                if old_indices[entry] == old_state:
                    self_loop_weight += old_data[entry]
            is_loop_eliminated = 0 < self_loop_weight < _MAX_SELF_LOOP_WEIGHT
            pair_order[pair_count] = old_pair
            row_scale[pair_count] = 1 / (1 - self_loop_weight) if is_loop_eliminated else 1.0
            for entry in old_entries:
                next_state = state_rank[old_indices[entry]]
                if old_data[entry] != 0 and not (is_loop_eliminated and next_state == state):
                    indices[entry_count] = next_state
                    data[entry_count] = old_data[entry] * row_scale[pair_count]
                    bandwidth = max(bandwidth, abs(next_state - state))
                    entry_count += 1
            pair_count += 1
            indptr[pair_count] = entry_count
        pair_indptr[state + 1] = pair_count
    return bandwidth


def iterate_until_converged(
    system: ReorderedSystem, b: FloatArray, x: FloatArray, best_pairs: IntArray, tolerance: float
) -> bool:
    """Sweep until no value changes by more than `tolerance`, and return whether the sweeps converged.

    The arguments are those of `run_sweep`. Sweeps are the fastest method for grid-like systems. The limit on
    updates is low for a narrow band, where banded LU is faster, and for a very wide band, where BiCGSTAB is
    faster.
    """
    state_count = len(x)
    is_wide_band = _MIN_STATES_PER_BANDWIDTH * system.bandwidth > state_count
    sweep_limit = _LOW_SWEEP_LIMIT if system.is_narrow_band or is_wide_band else _HIGH_SWEEP_LIMIT
    remaining_update_count = state_count * sweep_limit
    start, stop = 0, state_count
    with progress.track_task("Solving"):
        while remaining_update_count > 0:
            first_changed, last_changed = run_sweep(system, b, x, best_pairs, start, stop, tolerance)
            if last_changed < 0:
                return True
            remaining_update_count -= max(stop, int(last_changed), start + _SWEEP_OVERHEAD_STATES) - start
            start = max(int(first_changed) - system.bandwidth, 0)
            stop = int(last_changed) + 1
    return False


def run_sweep(
    system: ReorderedSystem,
    b: FloatArray,
    x: FloatArray,
    best_pairs: IntArray,
    start: int,
    stop: int,
    tolerance: float,
) -> tuple[int, int]:
    """Update `x` in place by one Gauss-Seidel sweep.

    Args:
        system: The equations. All other arguments use its order of states and pairs.
        b: The right-hand side, per pair, multiplied by `system.row_scale`.
        x: The values, per state. For a linear system, `b` and `x` may have several columns.
        best_pairs: Receives the maximizing pair of each state that changes, if `x` is a vector.
        start: The first state to update.
        stop: The end of the range of states. It is extended to one bandwidth beyond each change.
        tolerance: A value is updated only if it changes by more than this.

    Returns:
        The first and the last state that changed. The last is -1 if no state changed.
    """
    indptr, indices, data, bandwidth = system.indptr, system.indices, system.data, system.bandwidth
    tolerance = float(tolerance)
    if x.ndim == 1:
        return _sweep_vector(
            system.pair_indptr, indptr, indices, data, b, x, best_pairs, start, stop, bandwidth, tolerance
        )
    new_row = np.empty(x.shape[1])
    return _sweep_columns(indptr, indices, data, b, x, new_row, start, stop, bandwidth, tolerance)


@LazyKernel
def _sweep_vector(
    pair_indptr: IntArray,
    indptr: IntArray,
    indices: IntArray,
    data: FloatArray,
    b: FloatArray,
    x: FloatArray,
    best_pairs: IntArray,
    start: int,
    stop: int,
    bandwidth: int,
    tolerance: float,
) -> tuple[int, int]:
    first_changed, last_changed = len(x), -1
    one = np.uint64(1)  # Adding a literal 1 would convert an index to a signed type.
    for state in range(np.uint64(start), np.uint64(len(x))):
        if np.int64(state) >= stop:
            break
        best_value = -np.inf
        best_pair = np.uint64(0)
        for pair in range(np.uint64(pair_indptr[state]), np.uint64(pair_indptr[state + one])):
            value = b[pair]
            entry, end = np.uint64(indptr[pair]), np.uint64(indptr[pair + one])
            while entry != end:
                value += data[entry] * x[indices[entry]]
                entry += one
            if value > best_value:
                best_value = value
                best_pair = np.uint64(pair)
        if best_value > -np.inf and (
            abs(best_value - x[state]) > tolerance + ROUNDING_TOLERANCE * abs(best_value)
        ):
            x[state] = best_value
            # The pair is recorded only when the value changes, so a tie cannot create a cycle in the policy.
            best_pairs[state] = best_pair
            last_changed = np.int64(state)  # type: ignore[assignment]
            first_changed = min(first_changed, last_changed)
            stop = max(stop, last_changed + bandwidth + 1)
    return first_changed, last_changed


@LazyKernel
def _sweep_columns(
    indptr: IntArray,
    indices: IntArray,
    data: FloatArray,
    b: FloatArray,
    x: FloatArray,
    new_row: FloatArray,
    start: int,
    stop: int,
    bandwidth: int,
    tolerance: float,
) -> tuple[int, int]:
    """Sweep a linear system with several right-hand sides, reading each entry of W once for all of them."""
    first_changed, last_changed = len(x), -1
    columns = range(np.uint64(len(new_row)))
    for state in range(start, len(x)):
        if state >= stop:
            break
        for column in columns:
            new_row[column] = b[state, column]
        for entry in range(np.uint64(indptr[state]), np.uint64(indptr[state + 1])):
            weight = data[entry]
            next_state = indices[entry]
            for column in columns:
                new_row[column] += weight * x[next_state, column]
        has_changed = False
        for column in columns:
            change = abs(new_row[column] - x[state, column])
            has_changed |= change > tolerance + ROUNDING_TOLERANCE * abs(new_row[column])
        if has_changed:
            for column in columns:
                x[state, column] = new_row[column]
            first_changed = min(first_changed, state)
            last_changed = state
            stop = max(stop, state + bandwidth + 1)
    return first_changed, last_changed
