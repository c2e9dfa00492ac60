"""The functions with which a compiled control agent acts, learns and plans.

A run is one independent repetition of the experiment, and a kernel is a function compiled by Numba.

Each run has a counter-based random stream: `get_random_bits(key, position)` returns 64 bits. At step t,
counted from 0, `agent_bits` come from position -(t + 1), and the environment's bits from position t + 1.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from stateworth.array_types import FloatArray
from stateworth.engine.tabular.agents import AgentRecord, ControlTables, KernelConfig
from stateworth.engine.tabular.buffers import (
    get_memory,
    get_no_memory,
)
from stateworth.engine.tabular.model_buffers import (
    get_model,
)
from stateworth.engine.unrolling import (
    specialize_function,
    specialize_row_function,
)
from stateworth.methods.exploration import (
    EPSILON_GREEDY_BIT_COUNT,
    SAMPLE_BIT_COUNT,
    sample_action,
    sample_epsilon_greedy,
)
from stateworth.methods.memory import Memory
from stateworth.methods.model import Model
from stateworth.methods.planning import Step
from stateworth.methods.schedules import ScheduleTable, evaluate_schedule
from stateworth.methods.signature import (
    TERMINAL_STATE,
    ControlStorage,
    Rule,
    SelectionFunction,
    adapt_to_full_signature,
    get_optional_parameters,
)
from stateworth.methods.traces import flush_action_values
from stateworth.methods.user_rules import adapt_selection_function
from stateworth.runtime.jit import i64, u32, u64
from stateworth.runtime.rng import get_random_bits

# A step's `agent_bits` are also the key of a second stream, which is read at these positions.
FIRST_ACTION_POSITION = 0  # Selects an episode's first action when `agent_bits` are used for A_next.
RULE_BITS_POSITION = 1  # Selects the Double Q table, and supplies the rule's `luck` argument.

# The planning updates of a step have their own stream: a linear congruential generator that is seeded with
# `agent_bits`, and needs one multiplication for a draw. The multiplier is that of Knuth's MMIX. The low bits
# are weak, but a simulated step depends almost only on the upper 48 bits.
_LCG_MULTIPLIER = np.uint64(6364136223846793005)

# Right shifts that reduce 64 random bits to 62 bits, to 31 bits, and to a Double Q table index.
_TWO_SAMPLES_SHIFT = 64 - EPSILON_GREEDY_BIT_COUNT
_ONE_SAMPLE_SHIFT = 64 - SAMPLE_BIT_COUNT
_TOP_BIT_SHIFT = 63


class AgentFunctions(NamedTuple):
    """The functions that the control kernels share.

    A kernel must bind each function to its own variable, because Numba cannot call a field of a tuple.
    """

    get_epsilon: Callable[..., float]
    select_epsilon_greedy: Callable[..., int]
    select_action: Callable[..., int]
    count_visit: Callable[..., None]
    update_agent: Callable[..., None]
    get_memory: Callable[..., Memory | None]
    flush_traces: Callable[..., None]


def build_agent_functions(rule: Rule, config: KernelConfig) -> AgentFunctions:
    """Return the agent's functions, specialized for `rule` and `config`."""
    # Numba treats these closure variables as constants, and removes the branches that they disable.
    counts_updates = config.counts_updates
    counts_actions = config.counts_actions
    is_step_varying = config.is_step_varying
    is_epsilon_varying = config.is_epsilon_varying
    is_epsilon_by_episode = config.is_epsilon_by_episode
    is_epsilon_greedy = config.is_epsilon_greedy
    is_user_rule = not config.is_builtin_rule
    has_select = config.select is not None
    has_planner = config.planner is not None
    optional_parameters = get_optional_parameters(rule, is_control=True)
    has_double_q = "Q1" in optional_parameters
    needs_next_action = "A_next" in optional_parameters
    has_tables = config.table_count > 0
    needs_policy = "pi" in optional_parameters

    fill_policy = config.fill_policy
    sample_row = specialize_row_function(sample_epsilon_greedy, config.unrolled_action_count)
    call_select: SelectionFunction = _select_first_action
    if config.select:
        call_select = adapt_selection_function(config.select, config.custom_parameters)
    if config.is_builtin_rule:
        rule = specialize_function(rule, config.unrolled_action_count)
    apply_rule = adapt_to_full_signature(rule, is_control=True, custom_parameters=config.custom_parameters)
    learn, simulate = config.planner or (_do_nothing, None)
    learn = specialize_function(learn, config.unrolled_action_count)
    plan = _build_planning_loop(rule, simulate) if simulate else _do_nothing

    def get_epsilon(
        agent: AgentRecord, tables: ControlTables, run_index: int, S: int, schedule: ScheduleTable
    ) -> float:
        if is_epsilon_varying:
            count = agent.episode_count if is_epsilon_by_episode else tables.visit_counts[run_index, S]
            return evaluate_schedule(schedule, count + 1)
        return schedule.scale

    def select_epsilon_greedy(q: Sequence[float], epsilon: float, agent_bits: np.uint64) -> int:
        return sample_row(q, epsilon, i64(agent_bits >> u64(_TWO_SAMPLES_SHIFT)))

    def compute_policy(tables: ControlTables, run_index: int, S: int, epsilon: float) -> None:
        """Store the action probabilities of S in `tables.pi`."""
        counts = tables.action_counts[run_index, S]
        fill_policy(tables.Q[run_index, S], counts, epsilon, tables.policy_scale, tables.pi)

    def select_action(
        tables: ControlTables, run_index: int, S: int, epsilon: float,
        memory: Memory | None, agent_bits: np.uint64,
    ) -> int:  # fmt: skip
        if is_epsilon_greedy:
            return select_epsilon_greedy(tables.Q[run_index, S], epsilon, agent_bits)
        if has_select:
            luck = i64(agent_bits >> u64(_ONE_SAMPLE_SHIFT))
            storage = _get_storage(tables, run_index)
            return call_select(
                tables.Q[run_index], i64(S), epsilon, luck, memory, storage, tables.parameter_values
            )
        compute_policy(tables, run_index, S, epsilon)
        return sample_action(tables.pi, i64(agent_bits >> u64(_TWO_SAMPLES_SHIFT)))

    def count_visit(agent: AgentRecord, tables: ControlTables, run_index: int, increment: bool) -> None:
        tables.visit_counts[run_index, agent.state] += increment
        if counts_actions:
            tables.action_counts[run_index, agent.state, agent.action] += increment

    def update_agent(
        agent: AgentRecord, tables: ControlTables, run_index: int,
        step_schedule: ScheduleTable, epsilon_schedule: ScheduleTable, memory: Memory | None,
        agent_bits: np.uint64, R: float, S_next: int, discount: float,
        terminated: bool, ended: bool, A_next: int,
    ) -> None:  # fmt: skip
        """Apply the rule to the agent's state and action, then set them to `S_next` and `A_next`."""
        Q = tables.Q[run_index]
        S, A = i64(agent.state), i64(agent.action)
        random_bits = get_random_bits(agent_bits, RULE_BITS_POSITION)
        table_index = i64(random_bits >> u64(_TOP_BIT_SHIFT)) if has_double_q else 0
        update_counts = tables.update_counts[table_index, run_index]
        pair_index = u64(S * Q.shape[1] + A)
        if counts_updates:
            update_counts[pair_index] += 1
        alpha = (
            evaluate_schedule(step_schedule, update_counts[pair_index])
            if is_step_varying
            else step_schedule.scale
        )
        epsilon = get_epsilon(agent, tables, run_index, S_next, epsilon_schedule)
        if needs_policy:
            compute_policy(tables, run_index, S_next, epsilon)
        luck = i64(u32(random_bits) >> 1)  # 31 bits of the lower half, independent of `table_index`.
        Q1 = tables.double_q_tables[table_index, run_index]
        Q2 = tables.double_q_tables[1 - table_index if has_double_q else 0, run_index]
        rule_next_state = S_next
        if is_user_rule and terminated:
            rule_next_state = TERMINAL_STATE
            # The rule may have written to the terminal state in an earlier step.
            for action in range(Q.shape[1]):
                Q[TERMINAL_STATE, action] = 0.0
                if has_double_q:
                    Q1[TERMINAL_STATE, action] = Q2[TERMINAL_STATE, action] = 0.0
            if has_tables:
                _clear_terminal_rows(tables.rule_tables[run_index])
        if has_planner and tables.models is not None:
            model = get_model(tables.models, run_index, Q.shape[1])
            learn(Q, S, A, R, S_next, discount, alpha, model)
            plan(Q, model, agent_bits)
        else:
            apply_rule(
                Q, S, A, R, rule_next_state, discount, alpha, ended, memory, A_next, epsilon, luck, Q1, Q2,
                _get_storage(tables, run_index), tables.parameter_values,
            )  # fmt: skip
        agent.state = S_next
        if needs_next_action:
            agent.action = A_next
        agent.step_count += 1

    return AgentFunctions(
        get_epsilon=get_epsilon,
        select_epsilon_greedy=select_epsilon_greedy,
        select_action=select_action,
        count_visit=count_visit,
        update_agent=update_agent,
        get_memory=get_memory if config.has_memory else get_no_memory,
        flush_traces=flush_action_values if config.has_traces else _do_nothing,
    )


def _build_planning_loop(rule: Rule, simulate: Callable[[Model, int], Step]) -> Callable[..., None]:
    def run_planning(Q: FloatArray, model: Model, random_bits: np.uint64) -> None:
        """Apply `rule` to the simulated steps that follow one real step."""
        for _ in range(model.update_count):
            random_bits = random_bits * _LCG_MULTIPLIER + u64(1)
            rule(Q, *simulate(model, i64(random_bits >> u64(_TWO_SAMPLES_SHIFT))))

    return run_planning


def _get_storage(tables: ControlTables, run_index: int) -> ControlStorage:
    return ControlStorage(tables.pi, tables.action_counts[run_index], tables.rule_tables[run_index])


def _clear_terminal_rows(rule_tables: FloatArray) -> None:
    """Set the terminal state's entries to 0 in each of a run's `rule_tables`.

    With two nested loops, LLVM maintains dozens of their addresses at every step, which triples its cost.
    """
    table_count, _, action_count = rule_tables.shape
    for index in range(table_count * action_count):
        rule_tables[index // action_count, TERMINAL_STATE, index % action_count] = 0.0


def _select_first_action(*arguments: object) -> int:
    """Replace the selection function of a method that has none."""
    return 0


def _do_nothing(*arguments: object) -> None:
    """Replace a function of a feature that the method does not use."""
