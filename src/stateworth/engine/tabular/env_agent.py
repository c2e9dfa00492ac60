"""A compiled control agent for an environment that runs in Python, through `env.step`.

The agent is a compiled generator. Python writes each step into a shared buffer and resumes the generator,
which yields the next action. That costs a small fraction of a kernel call, in which Numba would type-check
and unbox every array again.
"""

from collections.abc import Callable, Hashable, Iterator
from math import isfinite

import numpy as np

from stateworth import limits
from stateworth.array_types import FloatArray, RecordArray
from stateworth.engine.rule_compiler import compile_learning_loop, translate_index_errors
from stateworth.engine.tabular.agent_functions import FIRST_ACTION_POSITION, build_agent_functions
from stateworth.engine.tabular.agents import AgentRecord, ControlTables, KernelConfig, TabularAgents
from stateworth.engine.tabular.buffers import RuleBuffers
from stateworth.engine.tabular.schedule_cache import ScheduleArrays, get_schedule_table
from stateworth.methods.base import Method
from stateworth.methods.dictionaries import KeyDefaultDict
from stateworth.methods.signature import Rule, get_optional_parameters
from stateworth.methods.step_validation import make_reward_error
from stateworth.observations import MaskedState, strip_action_mask
from stateworth.problems.mdp import Action, EnvProblem
from stateworth.runtime.jit import i64, u64
from stateworth.runtime.rng import get_random_bits

# Indices into the transition buffer.
_STATE, _REWARD, _STEP_TYPE = range(3)
# Values of its `_STEP_TYPE` entry. The generator resets the entry to `_CONTINUING` after reading it.
_CONTINUING, _TRUNCATED, _TERMINATED, _EPISODE_START = range(4)

# The tables can be reallocated only between generators. Each step may add a state, so this bounds the spare
# entries of Q that one generator needs, and with that its number of steps.
_Q_ENTRIES_PER_GENERATOR = 2**15
_RESIZE_BYTES_PER_Q_ENTRY = 100  # An estimate of the memory for all tables after doubling their size.


class EnvAgent:
    """One run of a control method on an environment whose states are unknown until they are visited.

    Args:
        method: The control method.
        problem: Supplies the actions and the discount factor.
        seed: The seed from which the run's random stream is derived.
        run: The run number.

    Attributes:
        agents: The tables of the run, which may have more rows than there are visited states.
        state_indices: The row of each state in those tables, in order of first visit.
    """

    def __init__(self, method: Method, problem: EnvProblem, seed: int, run: int) -> None:
        self._actions = problem.actions
        self._steps_per_generator = _Q_ENTRIES_PER_GENERATOR // len(self._actions) + 1
        empty_Q = np.zeros((2 * self._steps_per_generator, len(self._actions)))
        runs = range(run, run + 1)
        self.agents = TabularAgents(method, empty_Q, problem.gamma, seed, runs, counts_actions=True)
        self.state_indices = KeyDefaultDict(self._register_state)
        # Item assignment is faster on a memoryview than on an array.
        self._transition_buffer = np.zeros(3).data.cast("B").cast("d")
        self._action_generator = self._generate_actions()
        self._next_action_index: int | None = None  # None between episodes.

    def act(self, state: Hashable) -> Action:
        """Return the action for `state`. Within an episode, the preceding `update` has selected it."""
        if self._next_action_index is None:
            self._transition_buffer[_STATE] = self.state_indices[state]
            self._transition_buffer[_STEP_TYPE] = _EPISODE_START
            self._next_action_index = next(self._action_generator)
        return self._actions[self._next_action_index]

    def update(
        self, state: Hashable, action: Action, reward: float, next_state: Hashable,
        terminated: bool, truncated: bool,
    ) -> None:  # fmt: skip
        """Learn from the step that followed the last `act`, and select the next action.

        Raises:
            InputError: If `reward` is not finite.
        """
        if not isfinite(reward):
            raise make_reward_error(strip_action_mask(state), reward)
        transition_buffer = self._transition_buffer
        transition_buffer[_STATE] = self.state_indices[state if terminated else next_state]
        transition_buffer[_REWARD] = reward
        if terminated or truncated:
            transition_buffer[_STEP_TYPE] = _TERMINATED if terminated else _TRUNCATED
            self._next_action_index = None
            next(self._action_generator)
        else:
            self._next_action_index = next(self._action_generator)

    def _register_state(self, state: Hashable) -> int:
        """Initialize the next free row of the tables for `state`, and return its index."""
        S = len(self.state_indices)
        initial = np.full(len(self._actions), -np.inf)  # Minus infinity marks an unavailable action.
        if type(state) is MaskedState:
            initial[list(state.action_indices)] = self.agents.method.get_initial_value(state.state)
        else:
            initial[:] = self.agents.method.get_initial_value(state)
        self.agents.initialize_states(S, initial)
        return S

    def _generate_actions(self) -> Iterator[int]:
        """Yield the actions of successive compiled generators, and extend the tables between them."""
        agents = self.agents
        step_count = self._steps_per_generator
        # The environment dominates the time of a step, so one kernel without unrolling serves all problems.
        config = agents.kernel_config._replace(unrolled_action_count=0)
        start_generator = compile_learning_loop(_build_agent_generator, agents.method, config, nogil=False)
        while True:
            state_capacity, action_count = agents.state_count, len(self._actions)
            if len(self.state_indices) + step_count >= state_capacity:
                limits.check_memory(
                    _RESIZE_BYTES_PER_Q_ENTRY * state_capacity * action_count,
                    f"Storing action values for more than {state_capacity:,} states",
                    "Wrap the environment so that it has fewer states.",
                )
                agents.resize_tables(2 * state_capacity)
            # The compiled generator has no reference counting, so these variables must keep its arrays alive.
            transition_buffer = np.asarray(self._transition_buffer)
            arrays = agents.prepare_arrays(step_count, step_count)
            with translate_index_errors(agents.method):
                yield from start_generator(step_count, transition_buffer, *arrays)


def _build_agent_generator(rule: Rule, config: KernelConfig) -> Callable[..., Iterator[int]]:
    """Return the generator's source function. The arguments become compile-time constants."""
    functions = build_agent_functions(rule, config)
    get_epsilon = functions.get_epsilon
    select_action = functions.select_action
    count_visit = functions.count_visit
    update_agent = functions.update_agent
    get_memory = functions.get_memory
    flush_traces = functions.flush_traces
    needs_next_action = "A_next" in get_optional_parameters(rule, is_control=True)

    def process_step(
        transition_buffer: FloatArray, agent: AgentRecord, tables: ControlTables,
        step_schedules: ScheduleArrays, epsilon_schedules: ScheduleArrays, buffers: RuleBuffers,
    ) -> int:  # fmt: skip
        """Learn from the step in `transition_buffer`, and return the index of the next action."""
        S_next = i64(transition_buffer[_STATE])
        step_type = transition_buffer[_STEP_TYPE]
        transition_buffer[_STEP_TYPE] = _CONTINUING
        run_index = u64(0)
        action_count = tables.Q.shape[2]
        step_schedule = get_schedule_table(step_schedules, 0)
        epsilon_schedule = get_schedule_table(epsilon_schedules, 0)
        memory = get_memory(buffers, run_index, 0, step_schedule, tables.pair_values[run_index], action_count)
        agent_bits = _get_agent_bits(agent)
        if step_type == _EPISODE_START:
            agent.state = S_next
            if needs_next_action:
                agent_bits = get_random_bits(agent_bits, FIRST_ACTION_POSITION)
        else:
            count_visit(agent, tables, run_index, True)
            flush_traces(memory, S_next, action_count)
            A_next = 0
            if needs_next_action:
                epsilon = get_epsilon(agent, tables, run_index, S_next, epsilon_schedule)
                A_next = select_action(tables, run_index, S_next, epsilon, memory, agent_bits)
            terminated = step_type == _TERMINATED
            ended = step_type != _CONTINUING
            update_agent(
                agent, tables, run_index, step_schedule, epsilon_schedule, memory, agent_bits,
                transition_buffer[_REWARD], S_next, 0.0 if terminated else buffers.gamma,
                terminated, ended, A_next,
            )  # fmt: skip
            agent.episode_count += ended
            agent_bits = _get_agent_bits(agent)  # The update has advanced the step count.
        if step_type == _EPISODE_START or (step_type == _CONTINUING and not needs_next_action):
            epsilon = get_epsilon(agent, tables, run_index, S_next, epsilon_schedule)
            agent.action = select_action(tables, run_index, S_next, epsilon, memory, agent_bits)
        return i64(agent.action)

    def generate_actions(
        step_count: int, transition_buffer: FloatArray, agents: RecordArray, tables: ControlTables,
        step_schedules: ScheduleArrays, epsilon_schedules: ScheduleArrays, buffers: RuleBuffers,
    ) -> Iterator[int]:  # fmt: skip
        for _ in range(step_count):
            yield process_step(
                transition_buffer, agents[0], tables, step_schedules, epsilon_schedules, buffers
            )

    return generate_actions


def _get_agent_bits(agent: AgentRecord) -> np.uint64:
    return get_random_bits(agent.key, -u64(agent.step_count + 1))
