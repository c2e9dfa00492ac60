"""The compiled functions with which a linear agent selects actions and learns from a step.

To obtain a method's target, `compute_target` copies the action values of S' into a table of two states,
and applies the method's tabular rule to that table with the step size 1.

The order of operations and the use of random bits are those of `engine.tabular`. One-hot features therefore
give the same results as a table.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stateworth.approximation.bases import ENCODERS, Basis, Features
from stateworth.array_types import FloatArray
from stateworth.engine.linear.agents import AgentArrays, KernelConfig, Parameters, has_double_q
from stateworth.engine.tabular.agent_functions import FIRST_ACTION_POSITION, RULE_BITS_POSITION
from stateworth.engine.tabular.schedule_cache import get_schedule_table
from stateworth.engine.unrolling import specialize_function, specialize_row_function
from stateworth.methods import control
from stateworth.methods.exploration import (
    EPSILON_GREEDY_BIT_COUNT,
    fill_greedy_policy,
    sample_action,
    sample_epsilon_greedy,
)
from stateworth.methods.linear import (
    TRACE_FUNCTIONS,
    LinearMemory,
    apply_td_error,
    compute_value,
    descend_gradient,
)
from stateworth.methods.memory import fill_returns
from stateworth.methods.schedules import evaluate_schedule
from stateworth.methods.signature import ControlStorage, adapt_to_full_signature, get_optional_parameters
from stateworth.runtime.jit import i64, u32, u64
from stateworth.runtime.rng import get_random_bits

_BUFFERED_STEP_ROW = 2  # In `AgentArrays.feature_indices`.
_CURRENT, _NEXT = 0, 1  # The states of `AgentArrays.Q`.
_SELECTION_SHIFT = 64 - EPSILON_GREEDY_BIT_COUNT


class AgentFunctions(NamedTuple):
    """The functions that the learning loops share. Each takes the arguments `arrays` and `run`.

    A loop must bind each function to its own variable, because Numba cannot call a field of a tuple.
    """

    get_memory: Callable[..., LinearMemory]
    encode_observation: Callable[..., Features]
    begin_step: Callable[..., int]
    complete_step: Callable[..., None]


def build_agent_functions(
    config: KernelConfig, has_action_mask: bool, action_count: int = 0
) -> AgentFunctions:
    """Return the agent's functions, specialized for `config`.

    Args:
        config: The method's compile-time constants.
        has_action_mask: Whether an action can be unavailable.
        action_count: The number of actions, if it is a compile-time constant, and otherwise 0.
    """
    # Numba treats these closure variables as constants, and removes the branches that they disable.
    is_control, is_buffered, is_first_visit = config.is_control, config.is_buffered, config.is_first_visit
    is_step_varying, is_epsilon_varying = config.is_step_varying, config.is_epsilon_varying
    has_states = config.basis_kind == "rows"
    has_traces = config.trace is not None
    is_true_online = config.trace == "true-online"
    is_watkins = has_traces and config.rule is control.q_learning
    is_double = has_double_q(config)
    is_epsilon_greedy = config.fill_policy is None
    optional_parameters = get_optional_parameters(config.rule, is_control)
    needs_next_action = is_watkins or "A_next" in optional_parameters
    needs_policy = "pi" in optional_parameters
    table_count = 2 if is_double else 1

    encode = ENCODERS[config.basis_kind]
    sample_row = specialize_row_function(sample_epsilon_greedy, action_count)
    fill_policy = config.fill_policy or fill_greedy_policy
    add_trace = TRACE_FUNCTIONS[config.trace or "accumulating"]
    apply_rule = adapt_to_full_signature(specialize_function(config.rule, action_count), is_control)

    def get_memory(arrays: AgentArrays, run: int, parameters: Parameters) -> LinearMemory:
        return LinearMemory(
            arrays.weights[run], table_count * arrays.Q.shape[2],
            get_schedule_table(parameters.step_schedules, 0), is_step_varying, arrays.update_counts[run],
            arrays.traced_indices[run], parameters.gamma * parameters.lambda_, arrays.records, run,
        )  # fmt: skip

    def encode_observation(arrays: AgentArrays, basis: Basis, observation: FloatArray, row: int) -> Features:
        return encode(basis, observation, arrays.feature_indices[row], arrays.feature_values[row])

    def fill_action_values(arrays: AgentArrays, memory: LinearMemory, x: Features, S: int, row: int) -> None:
        """Store in `arrays.Q[:, row]` the action values of the state S, whose features are x."""
        Q = arrays.Q
        for A in range(Q.shape[2]):
            value = compute_value(memory, x, A)
            if has_action_mask and not arrays.action_mask[S, A]:
                value = -np.inf
            if is_double:
                second_value = compute_value(memory, x, Q.shape[2] + A) if value > -np.inf else value
                Q[1, row, A], Q[2, row, A] = value, second_value
                value = (value + second_value) / 2
            Q[0, row, A] = value

    def get_epsilon(arrays: AgentArrays, run: int, parameters: Parameters, S: int) -> float:
        agent = arrays.records[run]
        schedule = get_schedule_table(parameters.epsilon_schedules, 0)
        fraction = _get_remaining_fraction(arrays, run, parameters)
        if is_epsilon_varying:
            count = (
                agent.episode_count
                if parameters.is_epsilon_by_episode
                else arrays.action_counts[run, S].sum()
            )
            return evaluate_schedule(schedule, count + 1) * fraction
        return schedule.scale * fraction

    def select_action(
        arrays: AgentArrays, run: int, parameters: Parameters, S: int, row: int, agent_bits: np.uint64
    ) -> int:
        """Sample an action for the values in `arrays.Q[0, row]`."""
        epsilon = get_epsilon(arrays, run, parameters, S)
        bits = i64(agent_bits >> u64(_SELECTION_SHIFT))
        if is_epsilon_greedy:
            return sample_row(arrays.Q[0, row], epsilon, bits)
        fill_policy(
            arrays.Q[0, row], arrays.action_counts[run, S], epsilon, parameters.policy_scale, arrays.pi
        )
        return sample_action(arrays.pi, bits)

    def begin_step(
        arrays: AgentArrays, run: int, parameters: Parameters, memory: LinearMemory,
        x: Features, agent_bits: np.uint64,
    ) -> int:  # fmt: skip
        """Return the action for the run's current observation, whose features are x, and count it."""
        agent, observation = arrays.records[run], arrays.observations[run]
        S = u32(observation[0]) if has_states else u32(0)
        if is_control and (not needs_next_action or agent.episode_step == 0):
            fill_action_values(arrays, memory, x, S, _CURRENT)
            bits = get_random_bits(agent_bits, FIRST_ACTION_POSITION) if needs_next_action else agent_bits
            agent.action = select_action(arrays, run, parameters, S, _CURRENT, bits)
        A = u32(agent.action)
        arrays.action_counts[run, S, A] += 1
        if is_buffered:
            for dimension in range(len(observation)):
                arrays.buffered_observations[run, agent.buffer_length, dimension] = observation[dimension]
            arrays.buffered_actions[run, agent.buffer_length] = A
        return i64(A)

    def compute_target(
        arrays: AgentArrays, run: int, parameters: Parameters, R: float, S_next: int, discount: float,
        A_next: int, table_index: int, luck: int,
    ) -> float:  # fmt: skip
        """Return the one-step target, from the action values in `arrays.Q[:, _NEXT]`."""
        Q = arrays.Q
        updated = Q[1 + table_index] if is_double else Q[0]
        updated[_CURRENT, 0] = 0.0
        if is_control:
            epsilon = get_epsilon(arrays, run, parameters, S_next)
            if needs_policy:
                counts = arrays.action_counts[run, S_next]
                fill_policy(Q[0, _NEXT], counts, epsilon, parameters.policy_scale, arrays.pi)
            apply_rule(
                Q[0], _CURRENT, 0, R, _NEXT, discount, 1.0, False, None, A_next, epsilon, luck,
                updated, Q[2 - table_index], ControlStorage(arrays.pi, None, None), None,  # type: ignore[arg-type]
            )  # fmt: skip
        else:
            apply_rule(Q[0, :, 0], _CURRENT, R, _NEXT, discount, 1.0, False, None, None)
        return updated[_CURRENT, 0]

    def update_buffered_steps(
        arrays: AgentArrays, run: int, basis: Basis, parameters: Parameters, memory: LinearMemory,
        R: float, discounted_next: float, ended: bool,
    ) -> None:  # fmt: skip
        """Buffer R, and update each step whose n-step or Monte Carlo return is now known (section 9.4)."""
        agent = arrays.records[run]
        observations, actions = arrays.buffered_observations[run], arrays.buffered_actions[run]
        rewards, G = arrays.buffered_rewards[run], arrays.buffered_returns[run]
        rewards[agent.buffer_length] = R
        agent.buffer_length = T = agent.buffer_length + 1
        ended = ended or parameters.max_episode_steps == T
        if not (ended or parameters.n == T):
            return
        fill_returns(G, rewards, T, parameters.gamma, discounted_next)
        update_count = T if ended else 1
        agent.batch_count += 1
        for t in range(update_count):
            if is_first_visit:
                S = u32(observations[t, 0])
                if arrays.visit_batches[run, S, actions[t]] == agent.batch_count:
                    continue
                arrays.visit_batches[run, S, actions[t]] = agent.batch_count
            x = encode_observation(arrays, basis, observations[t], _BUFFERED_STEP_ROW)
            error = G[t] - compute_value(memory, x, actions[t])
            agent.error_sum += abs(error)
            descend_gradient(memory, x, actions[t], error)
        agent.buffer_length = T - update_count
        for t in range(T - update_count):
            actions[t], rewards[t] = actions[t + 1], rewards[t + 1]
            for dimension in range(observations.shape[1]):
                observations[t, dimension] = observations[t + 1, dimension]

    def complete_step(
        arrays: AgentArrays, run: int, basis: Basis, parameters: Parameters, memory: LinearMemory,
        x: Features, R: float, x_next: Features, terminated: bool, ended: bool, agent_bits: np.uint64,
    ) -> None:  # fmt: skip
        """Learn from the step that `begin_step` began. The run's observation must now be that of S'."""
        agent = arrays.records[run]
        A = u32(agent.action)
        S_next = u32(arrays.observations[run, 0]) if has_states else u32(0)
        discount = 0.0 if terminated else parameters.gamma
        agent.step_scale = parameters.step_scale * _get_remaining_fraction(arrays, run, parameters)
        fill_action_values(arrays, memory, x_next, S_next, _NEXT)
        A_next = u32(0)
        if needs_next_action:
            agent.action = A_next = u32(select_action(arrays, run, parameters, S_next, _NEXT, agent_bits))
        table_index = luck = 0
        if is_double:
            rule_bits = get_random_bits(agent_bits, RULE_BITS_POSITION)
            table_index, luck = i64(rule_bits >> u64(63)), i64(u32(rule_bits) >> 1)
        known_reward = 0.0 if is_buffered else R  # The step buffer adds the rewards to the target.
        target = compute_target(
            arrays, run, parameters, known_reward, S_next, discount, A_next, table_index, luck
        )
        if is_buffered:
            update_buffered_steps(arrays, run, basis, parameters, memory, R, target, ended)
        else:
            vector_index = table_index * arrays.Q.shape[2] + A
            value = compute_value(memory, x, vector_index)
            delta = target - value
            agent.error_sum += abs(delta)
            if has_traces:
                delta += add_trace(memory, x, vector_index, value)
                next_value = max(arrays.Q[0, _NEXT]) if is_watkins else arrays.Q[0, _NEXT, A_next]
                clears_traces = ended or (is_watkins and arrays.Q[0, _NEXT, A_next] < next_value)
                apply_td_error(memory, delta, clears_traces)
                if is_true_online:
                    agent.old_value = 0.0 if clears_traces else next_value
            else:
                descend_gradient(memory, x, vector_index, delta)
        _record_step(arrays, run, R, discount, terminated, ended)

    return AgentFunctions(get_memory, encode_observation, begin_step, complete_step)


def _get_remaining_fraction(arrays: AgentArrays, run: int, parameters: Parameters) -> float:
    """Return the factor of an annealed step size or epsilon. It is 1 without annealing."""
    agent = arrays.records[run]
    return (
        1
        - agent.step_count * parameters.annealing_per_step
        - agent.episode_count * parameters.annealing_per_episode
    )


def _record_step(
    arrays: AgentArrays, run: int, R: float, discount: float, terminated: bool, ended: bool
) -> None:
    agent = arrays.records[run]
    agent.step_count += 1
    agent.episode_step += 1
    agent.episode_return += R
    agent.reward_magnitude_sum += abs(R)
    agent.discounted_return += agent.discount_product * R
    agent.discount_product *= discount
    if ended:
        agent.episode_count += 1
        agent.termination_count += terminated
        agent.return_sum += agent.episode_return
        agent.discounted_return_sum += agent.discounted_return
        agent.episode_step = 0
        agent.episode_return = agent.discounted_return = 0.0
        agent.discount_product = 1.0
