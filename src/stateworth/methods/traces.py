"""Eligibility traces with lazy updates, so that the cost of a step is independent of the number of states.

Textbook TD(lambda) performs V += delta z and z *= gamma lambda for every state at every step. All traces
decay by the same factor, so two scalars in `memory.trace_state` summarize those operations:

    decay product      D = the product of the decay factors so far
    cumulative error   E = the sum of delta D over the steps so far

For each state S, `scaled_traces` holds z / D, which is constant between visits to S, and `applied_error`
holds the value of E when V(S) was last updated. The pending update of S is (z / D) (E - applied_error).
Flushing S adds the pending update to V(S), and must precede any use of V(S).

`memory.states`, the step buffer, lists the states that have a trace. Before D is small enough to lose
precision, all these states are flushed, and D and E are reset to 1 and 0.

Unlike the textbook's trace, z includes the step size of each visit, so step sizes may differ between states.
"""

from stateworth.array_types import FloatArray
from stateworth.methods.memory import Memory, get_pair_index, remember
from stateworth.methods.signature import State, StateValues

# Indices into `memory.trace_state`.
DECAY_PRODUCT = 0
CUMULATIVE_ERROR = 1

_MIN_DECAY_PRODUCT = 1e-4  # Cancellation in E - applied_error then costs at most about four digits.
_NEGLIGIBLE_TRACE = 1e-15  # A reset drops smaller traces, whose updates are at the level of rounding error.
_MIN_SCALED_TRACE = 1e-300  # Exactly 0 is reserved for states that are not in the step buffer.


def compute_pending_update[T: (float, FloatArray)](
    scaled_trace: T, applied_error: T, cumulative_error: T
) -> T:
    """Return the sum of the updates delta z that have not yet been added to a value."""
    return scaled_trace * (cumulative_error - applied_error)


def flush_value(V: StateValues, memory: Memory, S: State) -> float:
    """Add the pending update to V(S), and return V(S)."""
    V[S] += compute_pending_update(
        memory.scaled_traces[S], memory.applied_error[S], memory.trace_state[CUMULATIVE_ERROR]
    )
    memory.applied_error[S] = memory.trace_state[CUMULATIVE_ERROR]
    return V[S]


def flush_action_values(memory: Memory, S: int, action_count: int) -> None:
    """Add the pending update to Q(S, A) for every action A, as required before action selection in S."""
    for A in range(action_count):
        flush_value(memory.pair_values, memory, get_pair_index(memory, S, A))


def get_trace(memory: Memory, S: State) -> float:
    """Return the eligibility trace z(S)."""
    return memory.scaled_traces[S] * memory.trace_state[DECAY_PRODUCT]


def set_trace(memory: Memory, S: State, z: float) -> None:
    """Set the eligibility trace of S to `z`. V(S) must have been flushed."""
    if not memory.scaled_traces[S]:
        remember(memory, S, 0.0)
    memory.scaled_traces[S] = max(z / memory.trace_state[DECAY_PRODUCT], _MIN_SCALED_TRACE)


def apply_td_error(V: StateValues, memory: Memory, delta: float, ended: bool) -> None:
    """Perform V += delta z for all states. Then decay z by gamma lambda, or clear it if `ended`."""
    memory.trace_state[CUMULATIVE_ERROR] += delta * memory.trace_state[DECAY_PRODUCT]
    memory.trace_state[DECAY_PRODUCT] *= 0.0 if ended else memory.gamma * memory.lambda_
    if memory.trace_state[DECAY_PRODUCT] < _MIN_DECAY_PRODUCT:
        # Flush every state that has a trace, and keep in the buffer only states with a non-negligible trace.
        traced_state_count = memory.buffer_length[0]
        memory.buffer_length[0] = 0
        for index in range(traced_state_count):
            S = memory.states[index]
            flush_value(V, memory, S)
            z = get_trace(memory, S)
            memory.scaled_traces[S] = z if z > _NEGLIGIBLE_TRACE else 0.0
            memory.applied_error[S] = 0.0
            if z > _NEGLIGIBLE_TRACE:
                remember(memory, S, 0.0)
        memory.trace_state[DECAY_PRODUCT] = 1.0
        memory.trace_state[CUMULATIVE_ERROR] = 0.0
