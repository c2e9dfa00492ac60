"""Compiled prediction: one update rule applied to blocks of steps, for many runs and methods at once.

A run is one independent repetition of the experiment. A block (`RolloutBlock`) has one row of consecutive
steps for each of several runs. The kernel is the loop over a block, compiled by Numba.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stateworth import limits, progress
from stateworth.array_types import FloatArray, IntArray, RecordArray
from stateworth.engine.rollout import RolloutBlock
from stateworth.engine.rule_compiler import compile_learning_loop
from stateworth.engine.tabular.buffers import (
    RuleBuffers,
    add_pending_updates,
    create_rule_buffers,
    get_memory,
    get_no_memory,
    get_step_capacity,
    reserve_step_capacity,
)
from stateworth.engine.tabular.schedule_cache import ScheduleArrays, ScheduleCache, get_schedule_table
from stateworth.engine.transitions import build_transition_records
from stateworth.episodes import Episodes
from stateworth.errors import InputError
from stateworth.methods.base import Method
from stateworth.methods.schedules import evaluate_schedule
from stateworth.methods.signature import (
    TERMINAL_STATE,
    CustomParameter,
    Rule,
    adapt_to_full_signature,
    get_optional_parameters,
)
from stateworth.numerics.csr import counts_to_indptr
from stateworth.runtime.jit import i64, u64
from stateworth.runtime.parallel import raise_if_cancelled

_OPERATIONS_PER_CALL = 2**25  # Keeps each kernel call short, because a kernel cannot be interrupted.
_MIN_FREE_BUFFER_STEPS = 128  # The step buffer capacity that is reserved before each kernel call.
_LOG_BLOCK_STEPS = 2**20


class PredictionTables(NamedTuple):
    """The arrays that the prediction kernel updates.

    For a user's rule, the state axis of `V` has one more entry at its end, which is `TERMINAL_STATE`.
    """

    V: FloatArray  # By run, method and state.
    visit_counts: IntArray  # By run and state.
    # For averaging, in the shape of V: the sum of the estimates after each visit, excluding the latest visit.
    value_sums: FloatArray
    parameter_values: FloatArray  # By method and custom parameter.


def get_kernel_key(method: Method) -> Hashable:
    """Return a key that is equal for methods that can share a `TabularPredictor`."""
    config = method.rule_config
    return config.rule, config.average, config.step.constant is None, config.custom_parameters


class TabularPredictor:
    """The state values of several runs of several methods, which all learn from the same steps.

    Args:
        methods: Prediction methods with the same `get_kernel_key`.
        initial: The initial values, by method and state.
        runs: The number of runs.
        gamma: The discount factor.

    Attributes:
        visit_counts: The number of steps from each state, by run and state.
    """

    def __init__(self, methods: Sequence[Method], initial: FloatArray, runs: int, gamma: float) -> None:
        state_count = initial.shape[1]
        self._is_averaged = methods[0].rule_config.average
        self._max_n = max(method.rule_config.n for method in methods)
        self._step_schedules = ScheduleCache([method.step for method in methods])
        self.visit_counts = np.zeros((runs, state_count), np.int64)
        is_user_rule = methods[0].is_user_defined
        V = np.tile(np.pad(initial, ((0, 0), (0, 1))) if is_user_rule else initial, (runs, 1, 1))
        # The kernel adds V before each update. Starting at -V cancels the first term, the initial value.
        value_sums = -V if self._is_averaged else np.empty((0, 0, 0))
        parameter_values = np.array([method.rule_config.parameter_values for method in methods], float)
        self._tables = PredictionTables(V, self.visit_counts, value_sums, parameter_values)
        self._buffers = create_rule_buffers(methods, runs, V.shape[2], gamma)
        self._kernel = compile_learning_loop(
            _build_prediction_loop, methods[0], self._is_averaged, self._step_schedules.is_varying,
            is_user_rule, methods[0].rule_config.custom_parameters,
        )  # fmt: skip

    def update(self, steps: RecordArray, block: RolloutBlock) -> None:
        """Learn from the steps of `block`, which holds indices into the transition records `steps`.

        `steps` may differ between calls, if it describes a problem with the same states and discount factor.
        """
        max_visit_count = 0
        if self._step_schedules.is_varying:
            max_visit_count = int(self.visit_counts.max()) + block.transition_index.shape[1]
        schedules = self._step_schedules.get_arrays(max_visit_count)
        method_count = self._tables.V.shape[1]
        row = t = 0
        while row < len(block.run_index):
            raise_if_cancelled()
            self._buffers = reserve_step_capacity(self._buffers, _MIN_FREE_BUFFER_STEPS)
            # An n-step rule recomputes the return of each buffered step.
            operations_per_update = max(min(self._max_n, get_step_capacity(self._buffers)), 1)
            max_step_count = _OPERATIONS_PER_CALL // (method_count * operations_per_update) + 1
            row, t = self._kernel(
                steps, block, self._tables, schedules, self._buffers, row, t, max_step_count
            )

    def get_values(self) -> FloatArray:
        """Return the estimates, by run, method and state."""
        state_count = self.visit_counts.shape[1]
        V = add_pending_updates(self._buffers, self._tables.V)[..., :state_count]
        if not self._is_averaged:
            return np.ascontiguousarray(V)
        visit_counts = self.visit_counts[:, None]
        with np.errstate(all="ignore"):
            return np.where(
                visit_counts > 0, (self._tables.value_sums[..., :state_count] + V) / visit_counts, V
            )


def _build_prediction_loop(
    rule: Rule,
    is_averaged: bool,
    is_step_varying: bool,
    is_user_rule: bool,
    custom_parameters: Sequence[CustomParameter],
) -> Callable[..., tuple[int, int]]:
    """Return the Python function to compile as the kernel. The arguments become compile-time constants."""
    apply_rule = adapt_to_full_signature(rule, is_control=False, custom_parameters=custom_parameters)
    has_memory = "memory" in get_optional_parameters(rule, is_control=False)
    get_rule_memory = get_memory if has_memory else get_no_memory

    def build_row_update(is_single_method: bool) -> Callable[..., None]:
        def update_row(
            transitions: RecordArray,
            block: RolloutBlock,
            row: int,
            step_range: range,
            tables: PredictionTables,
            schedules: ScheduleArrays,
            buffers: RuleBuffers,
        ) -> None:
            """Apply the rule, for each method, to the steps `step_range` in one row of `block`."""
            run_index = u64(block.run_index[row])
            transition_indices = block.transition_index[row]
            method_count = 1 if is_single_method else tables.V.shape[1]
            V = tables.V[run_index]
            visit_counts = tables.visit_counts[run_index]
            for t in step_range:
                transition = transitions[transition_indices[t]]
                S = i64(transition.state)
                S_next = i64(transition.next_state)
                if is_user_rule:
                    S_next = TERMINAL_STATE if transition.terminated else S_next
                discount = transition.discount
                ended = transition.ended
                R = (
                    transition.reward + block.reward_noise[row, t]
                    if len(block.reward_noise)
                    else transition.reward
                )
                visit_count = visit_counts[S] = visit_counts[S] + 1
                for method_index in range(method_count):
                    if is_averaged:
                        tables.value_sums[run_index, method_index, S] += V[method_index, S]
                    schedule = get_schedule_table(schedules, method_index)
                    alpha = evaluate_schedule(schedule, visit_count) if is_step_varying else schedule.scale
                    buffer_row = u64(i64(run_index) * method_count + method_index)
                    memory = get_rule_memory(buffers, buffer_row, method_index, schedule, V[method_index], 1)
                    if is_user_rule:  # The rule may have written to the terminal state.
                        V[method_index, TERMINAL_STATE] = 0.0
                    values = tables.parameter_values[method_index]
                    apply_rule(V[method_index], S, R, S_next, discount, alpha, ended, memory, values)

        return update_row

    # For TD(0), the overhead of the loop over methods equals the cost of the rule. The single-method version
    # has a constant iteration count of 1, so the compiler removes that loop.
    update_all_methods = build_row_update(is_single_method=False)
    update_single_method = build_row_update(is_single_method=True)

    def update_block(
        transitions: RecordArray,
        block: RolloutBlock,
        tables: PredictionTables,
        schedules: ScheduleArrays,
        buffers: RuleBuffers,
        row: int,
        start: int,
        remaining_steps: int,
    ) -> tuple[int, int]:
        """Process up to `remaining_steps` steps, from step `start` of `row`. Stop at a full step buffer.

        Returns:
            The row and the step at which to resume.
        """
        method_count = tables.V.shape[1]
        while row < len(block.run_index):
            stop = min(block.step_count[row], start + remaining_steps)
            if has_memory:
                for method_index in range(method_count):
                    buffer_row = block.run_index[row] * method_count + method_index
                    free_capacity = buffers.states.shape[1] - buffers.buffer_length[buffer_row, 0]
                    stop = min(stop, start + free_capacity)
            if stop == start:
                break
            step_range = range(u64(start), u64(stop))
            if has_memory or method_count > 1:
                update_all_methods(transitions, block, row, step_range, tables, schedules, buffers)
            else:
                update_single_method(transitions, block, row, step_range, tables, schedules, buffers)
            remaining_steps -= stop - start
            row, start = (row + 1, 0) if stop == block.step_count[row] else (row, stop)
        return row, start

    return update_block


def learn_from_episodes(
    method: Method, partitions: Iterable[Episodes], states: int | Sequence[Hashable], gamma: float
) -> FloatArray:
    """Run an incremental prediction method over the episodes of a log, in order.

    Args:
        method: The prediction method.
        partitions: The partitions of the log. An episode with weight w is repeated w times.
        states: The state labels, or their number.
        gamma: The discount factor.

    Returns:
        The final estimate of each state.

    Raises:
        InputError: If a weight is not an integer, or a partition has too many weighted steps.
    """
    initial = method.get_initial_values(range(states) if isinstance(states, int) else states)
    predictor = TabularPredictor([method], np.array([initial]), 1, gamma)
    with progress.track_task("Learning"):
        for episodes in partitions:
            transitions = build_transition_records(
                episodes.state, episodes.reward, episodes.next_state, episodes.terminated, gamma
            )
            transitions["ended"][episodes.offsets[1:] - 1] = True
            for step_indices in _generate_step_indices(episodes):
                block = RolloutBlock(
                    run_index=np.zeros(1, np.int64),
                    transition_index=step_indices[None],
                    step_count=np.array([len(step_indices)]),
                    reward_noise=np.empty((0, 0)),
                )
                predictor.update(transitions, block)
    return predictor.get_values()[0, 0]


def _generate_step_indices(episodes: Episodes) -> Iterator[IntArray]:
    """Yield the step indices of `episodes` in blocks, with each episode repeated according to its weight."""
    if episodes.weight is not None:
        offsets, repeat_counts = episodes.offsets, episodes.weight
    else:  # Without weights, treat all the steps as a single segment with a repeat count of 1.
        offsets, repeat_counts = episodes.offsets[[0, -1]], np.ones(1)
    lengths = np.diff(offsets)
    if (repeat_counts % 1).any() or repeat_counts @ lengths > limits.MAX_INCREMENTAL_STEPS:
        raise InputError(
            "An incremental method repeats each episode according to its `weight`, so it needs whole-number "
            f"weights and at most {limits.MAX_INCREMENTAL_STEPS:,} steps in total. "
            "Use `method='auto'`, `method='mc'` or `method='batch-td'`."
        )
    repeated_offsets = counts_to_indptr(repeat_counts.astype(np.int64) * lengths)
    total_steps = repeated_offsets[-1]
    for start in range(0, total_steps, _LOG_BLOCK_STEPS):
        t = np.arange(start, min(start + _LOG_BLOCK_STEPS, total_steps))
        segment = np.searchsorted(repeated_offsets, t, side="right") - 1
        yield (offsets[segment] + (t - repeated_offsets[segment]) % lengths[segment]).astype(np.uint32)
