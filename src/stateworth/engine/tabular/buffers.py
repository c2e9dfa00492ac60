"""The `Memory` of many learners at once, stored in arrays for the compiled loops.

A learner here is one run of one method. Its step buffer holds the steps whose updates are deferred.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stateworth import limits
from stateworth.array_types import FloatArray, IntArray
from stateworth.methods import traces
from stateworth.methods.base import Method
from stateworth.methods.memory import MEMORY_BUFFERS, BufferSpec, Memory
from stateworth.methods.schedules import ScheduleTable
from stateworth.methods.signature import StateValues

_BYTES_PER_BUFFERED_STEP = sum(
    np.dtype(spec.dtype).itemsize for spec in MEMORY_BUFFERS.values() if spec.extent == "step"
)


class RuleBuffers(NamedTuple):
    """The fields of `Memory` for several learners. Numba requires them to be declared one by one.

    `n` and `lambda_` have an entry for each method. `MEMORY_BUFFERS` lists the other arrays, which have a
    row for each learner: row `run_index * method_count + method_index`.
    """

    gamma: float
    n: IntArray
    max_episode_steps: int
    lambda_: FloatArray
    table: FloatArray
    numbers: FloatArray
    update_counts: IntArray
    buffer_length: IntArray
    states: IntArray
    rewards: FloatArray
    returns: FloatArray
    scaled_traces: FloatArray
    applied_error: FloatArray
    trace_state: FloatArray


def create_rule_buffers(
    methods: Sequence[Method], run_count: int, entry_count: int, gamma: float
) -> RuleBuffers:
    """Return the initial buffers for `run_count` runs of each of `methods`.

    Args:
        methods: Methods with the same rule. If the rule has no `memory` parameter, the arrays have no rows.
        run_count: The number of runs.
        entry_count: The number of states, or in control the number of state-action pairs.
        gamma: The discount factor.
    """
    configs = [method.rule_config for method in methods]
    row_count = run_count * len(methods) if "memory" in methods[0].optional_parameters else 0
    arrays = {name: _create_array(spec, row_count, entry_count) for name, spec in MEMORY_BUFFERS.items()}
    if methods[0].is_user_defined:  # A user's rule may store the negative index `TERMINAL_STATE`.
        arrays["states"] = arrays["states"].astype(np.int32)
    return RuleBuffers(
        gamma=gamma,
        n=np.array([config.n for config in configs]),
        max_episode_steps=configs[0].max_episode_steps,
        lambda_=np.array([config.lambda_ for config in configs]),
        **arrays,
    )


def _create_array(spec: BufferSpec, row_count: int, entry_count: int) -> np.ndarray:
    if spec.extent == "fixed":
        return np.full((row_count, len(spec.initial)), spec.initial, spec.dtype)
    return np.zeros((row_count, entry_count if spec.extent == "state" else 0), spec.dtype)


def get_step_capacity(buffers: RuleBuffers) -> int:
    """Return the number of steps that each learner's step buffer can hold."""
    return buffers.states.shape[1]


def reserve_step_capacity(buffers: RuleBuffers, step_count: int) -> RuleBuffers:
    """Return `buffers`, reallocated if necessary so that each learner can buffer `step_count` more steps."""
    row_count = len(buffers.buffer_length)
    max_length = int(buffers.buffer_length.max(initial=0))
    if max_length + step_count <= get_step_capacity(buffers) or not row_count:
        return buffers
    capacity = 2 * (max_length + step_count)
    limits.check_memory(
        row_count * capacity * _BYTES_PER_BUFFERED_STEP,
        f"Buffering episodes of {max_length:,} steps",
        "Truncate them with `time_limit`.",
    )
    return _reallocate_arrays(buffers, "step", capacity, max_length)


def resize_state_buffers(buffers: RuleBuffers, entry_count: int) -> RuleBuffers:
    """Return `buffers` with the arrays that are indexed by state extended to `entry_count` entries."""
    return _reallocate_arrays(buffers, "state", entry_count, buffers.table.shape[1])


def _reallocate_arrays(
    buffers: RuleBuffers, extent: str, column_count: int, copied_count: int
) -> RuleBuffers:
    """Resize the arrays of this `extent` to `column_count` columns, copying the first `copied_count`."""
    allocate = np.empty if extent == "step" else np.zeros  # A buffered step is written before it is read.
    arrays: dict[str, Any] = {}
    for name, spec in MEMORY_BUFFERS.items():
        if spec.extent == extent:
            old_array = getattr(buffers, name)
            arrays[name] = allocate((len(old_array), column_count), old_array.dtype)
            arrays[name][:, :copied_count] = old_array[:, :copied_count]
    return buffers._replace(**arrays)


def add_pending_updates(buffers: RuleBuffers, values: FloatArray) -> FloatArray:
    """Return `values` plus the pending trace updates of all learners. Neither argument is modified."""
    if not buffers.lambda_.any() or not len(buffers.buffer_length):
        return values
    cumulative_error = buffers.trace_state[:, traces.CUMULATIVE_ERROR, None]
    with np.errstate(all="ignore"):  # Diverged runs overflow.
        pending = traces.compute_pending_update(
            buffers.scaled_traces, buffers.applied_error, cumulative_error
        )
        return values + pending.reshape(values.shape)


def get_memory(
    buffers: RuleBuffers,
    row: int,
    method_index: int,
    step_schedule: ScheduleTable,
    pair_values: StateValues,
    pair_stride: int,
) -> Memory:
    """Return the memory of the learner in `row`, as views of `buffers`."""
    return Memory(
        gamma=buffers.gamma,
        n=buffers.n[method_index],
        max_episode_steps=buffers.max_episode_steps,
        lambda_=buffers.lambda_[method_index],
        step_schedule=step_schedule,
        table=buffers.table[row],
        numbers=buffers.numbers[row],
        update_counts=buffers.update_counts[row],
        buffer_length=buffers.buffer_length[row],
        states=buffers.states[row],
        rewards=buffers.rewards[row],
        returns=buffers.returns[row],
        scaled_traces=buffers.scaled_traces[row],
        applied_error=buffers.applied_error[row],
        trace_state=buffers.trace_state[row],
        pair_values=pair_values,
        pair_stride=pair_stride,
    )


def get_no_memory(
    buffers: RuleBuffers,
    row: int,
    method_index: int,
    step_schedule: ScheduleTable,
    pair_values: StateValues,
    pair_stride: int,
) -> None:
    """Return None. For a rule without `memory`, this replaces `get_memory` and compiles faster."""
