"""Semi-gradient updates of a linear value function, q(s, a) = w_a . x(s) (Sutton and Barto, chapters 9-12).

The target of each update comes from the method's tabular rule, in `prediction` or `control`. This module
only moves the weights toward that target. A is the index of a weight vector: the action, or 0 in prediction.

Eligibility traces z are applied lazily, so a step costs time in proportion to the nonzero features alone.
As in `traces`, z includes the step size, D is the product of the decay factors so far, and E is the sum of
delta D over the steps so far. Each weight is stored as two numbers, such that

    w = base + scaled_trace E,    where scaled_trace = z / D.

The textbook's w += delta z and z *= gamma lambda then change only E and D.
"""

from typing import NamedTuple, Protocol

import numpy as np

from stateworth.approximation.bases import Features, get_feature_value
from stateworth.array_types import IntArray, RecordArray
from stateworth.methods.schedules import ScheduleTable, evaluate_schedule
from stateworth.methods.signature import Table
from stateworth.runtime.intrinsics import select_branchless

WEIGHT_DTYPE = np.dtype([("base", "f8"), ("scaled_trace", "f8")])

_MIN_DECAY_PRODUCT = 1e-6  # Cancellation in base + scaled_trace E then costs at most about six digits.
_NEGLIGIBLE_TRACE = 1e-11  # Rescaling drops smaller traces, whose updates are as small as that error.
_MIN_SCALED_TRACE = 1e-150  # Exactly 0 is reserved for weights that are not in `traced_indices`.


class UpdateState(Protocol):
    """The scalars that the updates keep between steps."""

    step_scale: float  # Multiplies the step size.
    decay_product: float  # D
    cumulative_error: float  # E
    traced_count: int  # The number of entries in `traced_indices`.
    old_value: float  # The previous step's value of its next state, for true online TD(lambda).


class LinearMemory(NamedTuple):
    """The weights of one learner, and the parameters of their updates."""

    weights: RecordArray  # Of `WEIGHT_DTYPE`. The weight of feature i is at i * `vector_count` + A.
    vector_count: int
    step_schedule: ScheduleTable
    is_step_varying: bool
    update_counts: IntArray  # By weight, if `is_step_varying`.
    traced_indices: IntArray  # The weights whose trace is not 0.
    trace_decay: float  # gamma lambda
    states: Table[UpdateState]  # By run. Compiled code cannot return a tuple that holds the record itself.
    run: int


def compute_value(memory: LinearMemory, x: Features, A: int) -> float:
    """Return w_A . x."""
    base_sum = trace_sum = -0.0  # Unlike adding 0.0, adding -0.0 can be omitted by the compiler.
    for position in range(len(x.indices)):
        weight = memory.weights[_get_weight_index(memory, x, position, A)]
        base_sum += weight.base * get_feature_value(x, position)
        trace_sum += weight.scaled_trace * get_feature_value(x, position)
    return base_sum + trace_sum * memory.states[memory.run].cumulative_error


def descend_gradient(memory: LinearMemory, x: Features, A: int, error: float) -> None:
    """Perform w_A += alpha error x (equation 9.7), where `error` is the target minus w_A . x."""
    step_scale = memory.states[memory.run].step_scale
    for position in range(len(x.indices)):
        index = _get_weight_index(memory, x, position, A)
        alpha = _count_step_size(memory, index) * step_scale
        memory.weights[index].base += alpha * error * get_feature_value(x, position)


def add_accumulating_trace(memory: LinearMemory, x: Features, A: int, value: float) -> float:
    """Perform z += alpha x (equation 12.5).

    Each trace function receives the `value` w_A . x, and returns a term to add to the TD error.
    """
    _update_traces(memory, x, A, 1.0, 1.0, 0.0)
    return 0.0


def add_replacing_trace(memory: LinearMemory, x: Features, A: int, value: float) -> float:
    """Perform z_i = alpha x_i for each nonzero feature (equation 12.12)."""
    _update_traces(memory, x, A, 0.0, 1.0, 0.0)
    return 0.0


def add_dutch_trace(memory: LinearMemory, x: Features, A: int, value: float) -> float:
    """Perform z += alpha (1 - z . x) x and w -= alpha (V - V_old) x, for true online TD (section 12.5)."""
    trace_sum = 0.0
    for position in range(len(x.indices)):
        weight = memory.weights[_get_weight_index(memory, x, position, A)]
        trace_sum += weight.scaled_trace * get_feature_value(x, position)
    value_change = value - memory.states[memory.run].old_value
    _update_traces(memory, x, A, 1.0, 1 - trace_sum * memory.states[memory.run].decay_product, -value_change)
    return value_change


# The function for each value of the `trace` parameter.
TRACE_FUNCTIONS = {
    "accumulating": add_accumulating_trace,
    "replacing": add_replacing_trace,
    "true-online": add_dutch_trace,
}


def apply_td_error(memory: LinearMemory, delta: float, clears_traces: bool) -> None:
    """Perform w += delta z. Then decay z by gamma lambda, or set it to 0 if `clears_traces`."""
    state = memory.states[memory.run]
    state.cumulative_error += delta * state.decay_product
    state.decay_product *= 0.0 if clears_traces else memory.trace_decay
    if state.decay_product < _MIN_DECAY_PRODUCT:
        # Restart from D = 1 and E = 0, and keep in `traced_indices` only the traces that are not negligible.
        decay_product, cumulative_error = state.decay_product, state.cumulative_error
        retained_count = np.uint32(0)
        for index in memory.traced_indices[: state.traced_count]:
            weight = memory.weights[index]
            weight.base += weight.scaled_trace * cumulative_error
            z = weight.scaled_trace * decay_product
            is_retained = abs(z) > _NEGLIGIBLE_TRACE
            weight.scaled_trace = select_branchless(is_retained, z, 0.0)
            memory.traced_indices[retained_count] = index
            retained_count += np.uint32(is_retained)
        state.traced_count = np.int64(retained_count)  # type: ignore[assignment]
        state.decay_product, state.cumulative_error = 1.0, 0.0


def _update_traces(
    memory: LinearMemory, x: Features, A: int, retention: float, trace_factor: float, weight_factor: float
) -> None:
    """Perform z = `retention` z + `trace_factor` alpha x and w += `weight_factor` alpha x, where x != 0."""
    state = memory.states[memory.run]
    step_scale, cumulative_error = state.step_scale, state.cumulative_error
    scaled_factor = trace_factor / state.decay_product
    traced_count = np.uint64(state.traced_count)
    for position in range(len(x.indices)):
        index = _get_weight_index(memory, x, position, A)
        increment = _count_step_size(memory, index) * step_scale * get_feature_value(x, position)
        weight = memory.weights[index]
        old_trace, base = weight.scaled_trace, weight.base
        new_trace = scaled_factor * increment + old_trace if retention else scaled_factor * increment
        new_trace += _MIN_SCALED_TRACE
        if weight_factor:
            base += weight_factor * increment
        weight.base = base + (old_trace - new_trace) * cumulative_error  # This leaves w unchanged.
        weight.scaled_trace = new_trace
        # A branchless append: the entry is always written, but it is kept only for a new trace.
        memory.traced_indices[traced_count] = index
        traced_count += np.uint64(old_trace == 0)
    state.traced_count = np.int64(traced_count)  # type: ignore[assignment]


def _get_weight_index(memory: LinearMemory, x: Features, position: int, A: int) -> np.uint64:
    return np.uint64(x.indices[position] * memory.vector_count + A)


def _count_step_size(memory: LinearMemory, index: np.uint64) -> float:
    """Count an update of the weight `index`, and return the schedule's value for that count."""
    if not memory.is_step_varying:
        return memory.step_schedule.scale
    memory.update_counts[index] += 1
    return evaluate_schedule(memory.step_schedule, memory.update_counts[index])
