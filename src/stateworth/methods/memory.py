"""The `memory` parameter of a rule: storage that persists between steps, and functions that operate on it.

The step buffer holds recent states and rewards, for rules that postpone an update until a return is known.
"""

from typing import Literal, NamedTuple

import numpy as np

from stateworth.methods.schedules import ScheduleTable, evaluate_schedule
from stateworth.methods.signature import State, StateValues, Table


class Memory(NamedTuple):
    """The parameters and the storage of one learner.

    Numba cannot assign to a field of a tuple, so a mutable scalar is a table with one entry. In control, each
    table that is indexed by state has an entry for each state-action pair instead. Pickles store the fields
    by position, so add new fields at the end, with defaults.
    """

    gamma: float
    n: int
    max_episode_steps: int  # The `patience` of Monte Carlo control.
    lambda_: float
    step_schedule: ScheduleTable
    table: Table[float]  # One number for each state, for the rule's own use.
    numbers: Table[float]  # Four more numbers, for the rule's own use.
    update_counts: Table[int]  # The number of calls to `step_size` for each state.
    buffer_length: Table[int]  # Entry 0 is the number of steps in the step buffer.
    states: Table[State]  # The step buffer consists of `states`, `rewards` and `returns`.
    rewards: Table[float]
    returns: Table[float]
    scaled_traces: Table[float]  # The `traces` module defines this field and the next two.
    applied_error: Table[float]
    trace_state: Table[float]
    pair_values: StateValues  # In control, a one-dimensional view of Q, indexed by `get_pair_index`.
    pair_stride: int  # The index of Q(S, A) in `pair_values` is S * pair_stride + A.


class BufferSpec(NamedTuple):
    """How to allocate one mutable field of `Memory`."""

    # "state": one entry for each state, initially 0. "step": one entry for each buffered step.
    # "fixed": a copy of `initial`.
    extent: Literal["state", "step", "fixed"]
    dtype: type[np.number]  # The element type in compiled code.
    initial: tuple[float, ...] = ()


# The online learners and the compiled engine both allocate and resize their storage from these entries.
MEMORY_BUFFERS = {
    "table": BufferSpec("state", np.float64),
    "numbers": BufferSpec("fixed", np.float64, (0.0, 0.0, 0.0, 0.0)),
    "update_counts": BufferSpec("state", np.int64),
    "buffer_length": BufferSpec("fixed", np.int64, (0,)),
    "states": BufferSpec("step", np.uint32),
    "rewards": BufferSpec("step", np.float64),
    "returns": BufferSpec("step", np.float64),
    "scaled_traces": BufferSpec("state", np.float64),
    "applied_error": BufferSpec("state", np.float64),
    "trace_state": BufferSpec("fixed", np.float64, (1.0, 0.0)),  # The decay product and cumulative error.
}


def get_pair_index(memory: Memory, S: int, A: int) -> int:
    """Return the index of Q(S, A) in `memory.pair_values`."""
    return S * memory.pair_stride + A


def step_size(memory: Memory, S: State) -> float:
    """Increment the update count of a state, and return the step size for that count.

    Args:
        memory: The rule's `memory` parameter.
        S: The state to be updated.
    """
    memory.update_counts[S] += 1
    return evaluate_schedule(memory.step_schedule, memory.update_counts[S])


def is_first_visit(memory: Memory, t: int) -> bool:
    """Return whether buffered step `t` is the first visit to its state. Call it for t = 0, 1, ... in order.

    `memory.numbers[0]` counts the episodes, and `memory.table[S]` is the last episode that visited S.
    """
    if t == 0:
        memory.numbers[0] += 1
    episode_number = memory.numbers[0]
    S = memory.states[t]
    is_first = memory.table[S] != episode_number
    memory.table[S] = episode_number
    return is_first


def remember(memory: Memory, S: State, R: float) -> int:
    """Append a step to `memory.states` and `memory.rewards`. Call it at most once in each call of the rule.

    Args:
        memory: The rule's `memory` parameter.
        S: The state of the step.
        R: The reward that followed it.

    Returns:
        The number of buffered steps, including this one.
    """
    t = memory.buffer_length[0]
    memory.states[t] = S
    memory.rewards[t] = R
    memory.buffer_length[0] = t + 1
    return t + 1


def forget(memory: Memory, count: int) -> None:
    """Remove the oldest steps from the buffer, and move the rest to its front.

    Args:
        memory: The rule's `memory` parameter.
        count: The number of steps to remove.
    """
    memory.buffer_length[0] -= count
    for t in range(memory.buffer_length[0]):
        memory.states[t] = memory.states[t + count]
        memory.rewards[t] = memory.rewards[t + count]


def work_out_returns(memory: Memory, tail: float) -> None:
    """Store the return of each buffered step in `memory.returns`.

    Args:
        memory: The rule's `memory` parameter.
        tail: The discounted bootstrap value after the last buffered step, usually `discount * V[S_next]`.
    """
    fill_returns(memory.returns, memory.rewards, memory.buffer_length[0], memory.gamma, tail)


def fill_returns(G: Table[float], R: Table[float], T: int, gamma: float, discounted_next: float) -> None:
    """Set G[t] = R[t] + gamma G[t + 1] for t from T - 1 down to 0. `discounted_next` is gamma G[T]."""
    for t in range(T - 1, -1, -1):
        G[t] = R[t] + discounted_next
        discounted_next = gamma * G[t]
