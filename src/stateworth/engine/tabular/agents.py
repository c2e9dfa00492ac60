"""The state of a control method's agents, one for each run. `agent_functions` operates on it.

A run is one independent repetition of the experiment, and a kernel is a function compiled by Numba.
"""

from functools import cache
from typing import NamedTuple, Protocol

import numpy as np

from stateworth import limits
from stateworth.array_types import FloatArray, IntArray, RecordArray
from stateworth.engine.tabular.buffers import (
    RuleBuffers,
    add_pending_updates,
    create_rule_buffers,
    reserve_step_capacity,
    resize_state_buffers,
)
from stateworth.engine.tabular.model_buffers import (
    ModelBuffers,
    create_model_buffers,
    reserve_outcome_capacity,
)
from stateworth.engine.tabular.schedule_cache import ScheduleArrays, ScheduleCache
from stateworth.engine.unrolling import (
    get_unrolled_action_count,
    specialize_row_function,
)
from stateworth.methods.base import Method
from stateworth.methods.exploration import (
    SAMPLE_BIT_COUNT,
    PolicyFunction,
    greedy,
)
from stateworth.methods.planning import Planner
from stateworth.methods.signature import CustomParameter, SelectionFunction
from stateworth.runtime.jit import Kernel, i64, nonallocating_kernel, u32, u64
from stateworth.runtime.rng import derive_run_keys, get_random_bits

_TIE_BREAK_POSITION = 2**62  # A position in the run's random stream that no step reaches.
_GREEDY_SHIFT = 64 - SAMPLE_BIT_COUNT  # Reduces 64 random bits to those that `greedy` needs.


class AgentRecord(Protocol):
    """One element of an array of `AGENT_DTYPE`, as a kernel sees it."""

    key: np.uint64  # The key of the run's random stream.
    step_count: int  # Steps in all episodes so far.
    episode_step: int  # Steps in the current episode.
    episode_count: int  # Finished episodes.
    episode_return: float  # The undiscounted return of the current episode so far.
    return_sum: float  # The sum of the returns of the episodes finished since the last checkpoint.
    discount_product: float  # gamma^episode_step, the weight of the next reward in `discounted_return`.
    discounted_return: float  # The discounted return of the current episode so far.
    discounted_return_sum: float  # Like `return_sum`, for the discounted returns.
    state: int
    action: int
    transition_index: int  # The transition sampled for the current step.
    is_active: bool  # Whether the run has yet to reach the next checkpoint.


AGENT_DTYPE = np.dtype(
    [
        ("key", "u8"),
        ("step_count", "i8"),
        ("episode_step", "i8"),
        ("episode_count", "i8"),
        ("episode_return", "f8"),
        ("return_sum", "f8"),
        ("discount_product", "f8"),
        ("discounted_return", "f8"),
        ("discounted_return_sum", "f8"),
        ("state", "u4"),
        ("action", "u4"),
        ("transition_index", "u4"),
        ("is_active", "?"),
    ],
    align=True,
)


class ControlTables(NamedTuple):
    """The arrays that the control kernels update, and the parameters of the method.

    For a user's rule, the state axis has one more entry at its end, which is `TERMINAL_STATE`.
    """

    Q: FloatArray  # By run, state and action.
    pair_values: FloatArray  # A view of Q by run and state-action pair.
    double_q_tables: FloatArray  # Q1 and Q2, stacked. If the rule declares no Q1, the view `Q[None]`.
    update_counts: IntArray  # By Double Q table, run and pair. Empty unless `KernelConfig.counts_updates`.
    visit_counts: IntArray  # By run and state.
    action_counts: IntArray  # In the shape of Q. Empty unless `KernelConfig.counts_actions`.
    rule_tables: FloatArray  # The `tables` of a user's rule: by run, table, state and action.
    models: ModelBuffers | None
    pi: FloatArray  # Scratch space for the action probabilities of one state.
    policy_scale: float
    parameter_values: FloatArray


class KernelConfig(NamedTuple):
    """The compile-time constants of a control kernel, other than its rule. See also `RuleConfig`."""

    is_builtin_rule: bool
    unrolled_action_count: int  # 0 for a kernel that accepts any number of actions.
    counts_updates: bool  # Whether the kernel maintains `ControlTables.update_counts`.
    counts_actions: bool  # Whether the kernel maintains `ControlTables.action_counts`.
    is_step_varying: bool
    is_epsilon_varying: bool
    is_epsilon_by_episode: bool
    is_epsilon_greedy: bool
    table_count: int  # The number of `tables` of a user's rule, or 0 if it declares none.
    has_memory: bool
    has_traces: bool
    fill_policy: PolicyFunction
    select: SelectionFunction | None
    planner: Planner | None
    custom_parameters: tuple[CustomParameter, ...]


class AgentArrays(NamedTuple):
    """The arguments that every control kernel takes, in order."""

    records: RecordArray
    tables: ControlTables
    step_schedules: ScheduleArrays
    epsilon_schedules: ScheduleArrays
    buffers: RuleBuffers


class TabularAgents:
    """The agents of one control method, one for each run.

    Args:
        method: The control method.
        initial: The initial action values, by state and action, with minus infinity for unavailable actions.
        gamma: The discount factor.
        seed: The seed from which each run's random stream is derived.
        runs: The run numbers.
        counts_actions: Whether `get_action_counts` will be called.
    """

    def __init__(
        self, method: Method, initial: FloatArray, gamma: float, seed: int, runs: range, counts_actions: bool
    ) -> None:
        config = method.rule_config
        declared = method.optional_parameters
        self.method = method
        self._table_initial = config.table_initial
        self.state_count, action_count = initial.shape
        self.records = np.zeros(len(runs), AGENT_DTYPE)
        self.records["key"] = derive_run_keys(seed, runs)
        self.records["discount_product"] = 1
        self._gamma = gamma
        self._step_schedule = ScheduleCache([config.step])
        self._epsilon_schedule = ScheduleCache([config.epsilon])
        self._has_schedule_function = bool(config.step.function or config.epsilon.function)
        self.kernel_config = KernelConfig(
            is_builtin_rule=not method.is_user_defined,
            unrolled_action_count=get_unrolled_action_count(action_count),
            counts_updates=counts_actions or self._step_schedule.is_varying,
            counts_actions="counts" in declared or config.ucb > 0,
            is_step_varying=self._step_schedule.is_varying,
            is_epsilon_varying=self._epsilon_schedule.is_varying,
            is_epsilon_by_episode=config.epsilon.counts_episodes,
            is_epsilon_greedy=config.is_epsilon_greedy,
            table_count=config.table_count if "tables" in declared else 0,
            has_memory="memory" in declared,
            has_traces=config.lambda_ > 0 and "memory" in declared,
            fill_policy=config.fill_policy,
            select=config.select,
            planner=config.planning.planner if config.planning else None,
            custom_parameters=config.custom_parameters,
        )
        self.tables = self._create_tables(action_count)
        self.initialize_states(slice(self.state_count), initial)
        self.buffers = create_rule_buffers([method], len(runs), self.tables.Q[0].size, gamma)

    def _create_tables(self, action_count: int) -> ControlTables:
        """Return tables of zeros for `state_count` states."""
        config, declared = self.method.rule_config, self.method.optional_parameters
        run_count, row_count = len(self.records), self.state_count + self.method.is_user_defined
        Q = np.zeros((run_count, row_count, action_count))
        double_q_tables = np.stack([Q, Q]) if "Q1" in declared else Q[None]
        counted_pair_count = row_count * action_count if self.kernel_config.counts_updates else 0
        table_count = self.kernel_config.table_count
        if table_count:
            limits.check_memory(
                table_count * Q.nbytes, f"Storing {table_count:,} tables", "Use fewer tables."
            )
        return ControlTables(
            Q=Q,
            pair_values=Q.reshape(run_count, -1),
            double_q_tables=double_q_tables,
            update_counts=np.zeros((len(double_q_tables), run_count, counted_pair_count), np.int64),
            visit_counts=np.zeros((run_count, row_count), np.int64),
            action_counts=np.zeros(
                Q.shape if self.kernel_config.counts_actions else (*Q.shape[:2], 0), np.int64
            ),
            rule_tables=np.zeros((run_count, table_count, row_count, action_count)),
            models=config.planning and create_model_buffers(config.planning, self._gamma, Q.shape),
            pi=np.zeros(action_count),
            policy_scale=config.policy_scale,
            parameter_values=np.array(config.parameter_values, float),
        )

    def initialize_states(self, states: int | slice | IntArray, initial: FloatArray) -> None:
        """Set the action values of `states` to `initial` in every run and table."""
        tables, table_initial = self.tables, self._table_initial
        tables.Q[:, states] = initial
        if len(tables.double_q_tables) > 1:
            tables.double_q_tables[:, :, states] = initial
        if tables.rule_tables.size:
            tables.rule_tables[:, :, states] = initial if table_initial is None else table_initial

    def resize_tables(self, state_count: int) -> None:
        """Extend the tables to `state_count` states. The new action values are 0."""
        old_tables = self.tables
        self.state_count = state_count
        self.tables = self._create_tables(old_tables.Q.shape[2])
        if old_tables.models and self.tables.models:
            models = self.tables.models._replace(outcomes=old_tables.models.outcomes)
            self.tables = self.tables._replace(models=models)
            _copy_arrays(old_tables.models, models)
        _copy_arrays(old_tables, self.tables)
        self.buffers = resize_state_buffers(self.buffers, self.tables.Q[0].size)

    def prepare_arrays(self, step_count: int, buffered_step_count: int) -> AgentArrays:
        """Return the kernel's arguments, after extending the schedules and the step buffers.

        Args:
            step_count: The maximum number of steps that each run will take in the kernel call.
            buffered_step_count: The number of additional steps that each step buffer and model must fit.
        """
        self.buffers = reserve_step_capacity(self.buffers, buffered_step_count)
        if self.tables.models:
            models = reserve_outcome_capacity(self.tables.models, buffered_step_count)
            self.tables = self.tables._replace(models=models)
        # Bound the count at which a schedule can be evaluated. The step count is a cheap but loose bound.
        # Tabulating a Python function is slow, so in that case scan the tables for the largest actual count.
        if self._has_schedule_function:
            current_count = max(
                self.tables.update_counts.max(initial=0),
                self.tables.visit_counts.max(initial=0),
                self.records["episode_count"].max(initial=0) * self.kernel_config.is_epsilon_by_episode,
            )
        else:
            current_count = self.records["step_count"].max(initial=0)
        max_count = int(current_count) + step_count + 1
        return AgentArrays(
            self.records,
            self.tables,
            self._step_schedule.get_arrays(max_count),
            self._epsilon_schedule.get_arrays(max_count),
            self.buffers,
        )

    def get_action_values(self) -> FloatArray:
        """Return Q, by run, state and action."""
        return add_pending_updates(self.buffers, self.tables.Q)[:, : self.state_count]

    def get_action_counts(self) -> IntArray:
        """Return the number of times each action was taken, by run, state and action."""
        counts_by_table = self.tables.update_counts
        counts = counts_by_table[0] if len(counts_by_table) == 1 else counts_by_table.sum(axis=0)
        return counts.reshape(self.tables.Q.shape)[:, : self.state_count]

    def compute_greedy_policy(self) -> tuple[FloatArray, IntArray, IntArray]:
        """Return the maximum action value, a greedy action's index and the visit count, by run and state."""
        Q = np.ascontiguousarray(self.get_action_values())
        V, greedy_actions = select_greedy_actions(Q, self.records, self.kernel_config.unrolled_action_count)
        return V, greedy_actions, self.tables.visit_counts[:, : self.state_count]


def select_greedy_actions(
    Q: FloatArray, records: RecordArray, unrolled_action_count: int = 0
) -> tuple[FloatArray, IntArray]:
    """Return the maximum of `Q` and a greedy action, by run and state. The keys of `records` break ties."""
    V = np.empty(Q.shape[:2])
    greedy_actions = np.empty(Q.shape[:2], np.int32)
    _build_greedy_kernel(unrolled_action_count)(Q, records, V, greedy_actions)
    return V, greedy_actions


def _copy_arrays(source: tuple[object, ...], destination: tuple[object, ...]) -> None:
    """Copy each array of `source` into the start of the corresponding larger array of `destination`."""
    for old_array, new_array in zip(source, destination, strict=True):
        if isinstance(old_array, np.ndarray) and isinstance(new_array, np.ndarray):
            new_array[tuple(map(slice, old_array.shape))] = old_array


@cache
def _build_greedy_kernel(unrolled_action_count: int) -> Kernel:
    select_greedy_action = specialize_row_function(greedy, unrolled_action_count)

    def fill_greedy_policy(
        Q: FloatArray, agents: RecordArray, V: FloatArray, greedy_actions: IntArray
    ) -> None:
        if unrolled_action_count and Q.shape[2] != unrolled_action_count:
            return  # Unreachable. The test lets the compiler treat the action count as a constant.
        for run_index in range(len(Q)):
            tie_break_key = get_random_bits(agents[run_index].key, _TIE_BREAK_POSITION)
            run_Q = Q[run_index]
            for S in range(len(run_Q)):
                random_bits = i64(get_random_bits(tie_break_key, S) >> u64(_GREEDY_SHIFT))
                greedy_actions[run_index, S] = select_greedy_action(run_Q[S], random_bits)
            for S in range(len(run_Q)):
                V[run_index, S] = run_Q[S, u32(greedy_actions[run_index, S])]

    return nonallocating_kernel(fill_greedy_policy)
