"""The compiled learning loops of linear agents, one for each source of experience.

A kernel is a function that Numba compiles. Each `build_` function returns the source function of a kernel,
in which its arguments are compile-time constants. A checkpoint is a total of episodes or steps.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from stateworth.approximation.bases import Basis
from stateworth.array_types import FloatArray, RecordArray
from stateworth.engine.linear.agent_functions import build_agent_functions
from stateworth.engine.linear.agents import (
    FEATURE_ROW_COUNT,
    STEP_TABLE_SHAPE,
    AgentArrays,
    KernelConfig,
    Parameters,
)
from stateworth.engine.linear.stack_arrays import allocate_on_stack
from stateworth.engine.rollout import RolloutBlock
from stateworth.engine.tabular.control_kernel import CompiledMDP
from stateworth.numerics.alias_sampling import sample_initial_state, sample_outcome
from stateworth.problems.continuous import RANDOM_BIT_COUNT, takes_random_bits
from stateworth.runtime.jit import i64, u32, u64
from stateworth.runtime.rng import get_random_bits, sample_standard_normal

# Indices into the transition buffer of `build_env_generator`. The observation follows these entries.
REWARD, STEP_TYPE, OBSERVATION_OFFSET = range(3)
CONTINUING, TRUNCATED, TERMINATED, EPISODE_START = range(4)  # The values of its `STEP_TYPE` entry.

_START_POSITION = 2  # Positions 0 and 1 of the stream of `env_bits` give the reward noise.


class ContinuousModel(NamedTuple):
    """The run-time constants of a problem with a step function."""

    start_low: FloatArray
    start_high: FloatArray
    time_limit: int  # The largest integer if there is no limit.


class LoopShape(NamedTuple):
    """Array lengths that are compile-time constants, so that their loops are unrolled. 0 is any length."""

    dimension_count: int = 0
    action_count: int = 0
    tiling_count: int = 0


def build_prediction_loop(config: KernelConfig) -> Callable[..., None]:
    """Return the loop that learns from a block of steps, which are indices into `transitions`."""
    get_memory, encode_observation, begin_step, complete_step = build_agent_functions(config, False)

    def learn_block(
        arrays: AgentArrays,
        basis: Basis,
        parameters: Parameters,
        transitions: RecordArray,
        block: RolloutBlock,
    ) -> None:
        if arrays.Q.shape[2] != 1 or arrays.observations.shape[1] != 1:
            return  # Unreachable. The test lets the compiler treat the lengths as constants.
        for row in range(len(block.run_index)):
            run = u32(block.run_index[row])
            memory, observation = get_memory(arrays, run, parameters), arrays.observations[run]
            for t in range(block.step_count[row]):
                transition = transitions[block.transition_index[row, t]]
                R = transition.reward + (block.reward_noise[row, t] if len(block.reward_noise) else 0.0)
                observation[0] = transition.state
                x = encode_observation(arrays, basis, observation, 0)
                begin_step(arrays, run, parameters, memory, x, u64(0))
                observation[0] = transition.next_state
                x_next = encode_observation(arrays, basis, observation, 1)
                terminated, ended = transition.terminated, transition.ended
                complete_step(arrays, run, basis, parameters, memory, x, R, x_next, terminated, ended, u64(0))

    return learn_block


def build_control_loop(
    config: KernelConfig, step_function: Callable[..., object] | None, shape: LoopShape
) -> Callable[..., None]:
    """Return the loop that acts in the problem with `step_function` or, for None, in a `CompiledMDP`."""
    functions = build_agent_functions(config, step_function is None, shape.action_count)
    get_memory, encode_observation, begin_step, complete_step = functions
    reset: Callable[..., None] = _reset_mdp
    step: Callable[..., tuple[float, bool]] = _step_mdp
    if step_function is not None:
        reset, step = _reset_continuous, _adapt_step_function(step_function, shape.dimension_count)
    dimension_count, action_count, tiling_count = shape
    table_count, state_count = STEP_TABLE_SHAPE

    def run_agents(
        shared: AgentArrays, basis: Basis, parameters: Parameters, model: CompiledMDP | ContinuousModel,
        checkpoint: int, is_episode_unit: bool, max_step_count: int,
    ) -> None:  # fmt: skip
        """Advance each run to `checkpoint`, but by at most `max_step_count` steps."""
        if dimension_count and shared.observations.shape[1] != dimension_count:
            return  # Unreachable. The test lets the compiler treat the length as a constant.
        indices, Q = shared.feature_indices, shared.Q
        if tiling_count:
            indices = allocate_on_stack(indices, FEATURE_ROW_COUNT, tiling_count)
        if action_count:
            Q = allocate_on_stack(Q, table_count, state_count, action_count)
        arrays = AgentArrays(*shared[:-2], indices, Q)
        for run_index in range(len(arrays.records)):
            run = u32(run_index)
            agent, observation = arrays.records[run], arrays.observations[run]
            memory = get_memory(arrays, run, parameters)
            last_step = agent.step_count + max_step_count
            last_step = last_step if is_episode_unit else min(last_step, checkpoint)
            while agent.step_count < last_step and not (
                is_episode_unit and agent.episode_count >= checkpoint
            ):
                if agent.episode_step == 0:
                    reset(model, observation, get_random_bits(agent.key, agent.step_count))
                row = u32(0)
                x = encode_observation(arrays, basis, observation, row)
                ended = False
                while not ended and agent.step_count < last_step:
                    position = u64(agent.step_count + 1)
                    agent_bits = get_random_bits(agent.key, -position)
                    A = begin_step(arrays, run, parameters, memory, x, agent_bits)
                    R, terminated = step(model, observation, A, get_random_bits(agent.key, position))
                    ended = terminated or agent.episode_step + 1 >= model.time_limit
                    row = u32(row ^ 1)
                    x_next = encode_observation(arrays, basis, observation, row)
                    complete_step(
                        arrays, run, basis, parameters, memory, x, R, x_next, terminated, ended, agent_bits
                    )
                    x = x_next

    return run_agents


def _reset_mdp(mdp: CompiledMDP, observation: FloatArray, env_bits: np.uint64) -> None:
    observation[0] = sample_initial_state(mdp.initial_states, env_bits)


def _step_mdp(mdp: CompiledMDP, observation: FloatArray, A: int, env_bits: np.uint64) -> tuple[float, bool]:
    index = sample_outcome(mdp.transition_table, u32(observation[0]) * mdp.action_mask.shape[1] + A, env_bits)
    transition = mdp.transitions[index]
    observation[0] = transition.next_state
    noise = mdp.reward_sd[index] * sample_standard_normal(env_bits) if len(mdp.reward_sd) else 0.0
    return transition.reward + noise, transition.terminated


def _reset_continuous(model: ContinuousModel, observation: FloatArray, env_bits: np.uint64) -> None:
    for dimension in range(len(observation)):
        fraction = get_random_bits(env_bits, _START_POSITION + dimension) / 2.0**64
        low, high = model.start_low[dimension], model.start_high[dimension]
        observation[dimension] = low + fraction * (high - low)


def _adapt_step_function(
    function: Callable[..., object], dimension_count: int
) -> Callable[..., tuple[float, bool]]:
    """Return a function with the signature of `_step_mdp` that calls the user's step `function`."""
    # Numba can index a tuple of mixed types only with constants, so the wrapper is generated.
    dimensions = range(dimension_count)
    state = "".join(f"observation[{dimension}], " for dimension in dimensions)
    luck = f", i64(env_bits >> u64({64 - RANDOM_BIT_COUNT}))" if takes_random_bits(function) else ""
    lines = [
        "def step(model, observation, A, env_bits):",
        f"next_state, reward, terminated = function(({state}), A{luck})",
        *(f"observation[{dimension}] = next_state[{dimension}]" for dimension in dimensions),
        "return float(reward), bool(terminated)",
    ]
    namespace = {"function": function, "i64": i64, "u64": u64, "__name__": __name__}
    exec("\n    ".join(lines), namespace)
    return namespace["step"]


def build_env_generator(config: KernelConfig) -> Callable[..., Iterator[int]]:
    """Return the generator of one run's actions in an environment that is stepped from Python.

    Python writes each step into `transition_buffer`, and resumes the generator. That is much faster than a
    kernel call, which would unbox every array again. After the last step of an episode, the action is 0.
    """
    get_memory, encode_observation, begin_step, complete_step = build_agent_functions(config, True)

    def process_step(
        arrays: AgentArrays, basis: Basis, parameters: Parameters, transition_buffer: FloatArray
    ) -> int:
        run = u32(0)
        agent, observation = arrays.records[run], arrays.observations[run]
        memory = get_memory(arrays, run, parameters)
        step_type = transition_buffer[STEP_TYPE]
        x = encode_observation(arrays, basis, observation, 0)
        for dimension in range(len(observation)):
            observation[dimension] = transition_buffer[OBSERVATION_OFFSET + dimension]
        x_next = encode_observation(arrays, basis, observation, 1)
        if step_type != EPISODE_START:
            R, terminated, ended = transition_buffer[REWARD], step_type == TERMINATED, step_type != CONTINUING
            agent_bits = get_random_bits(agent.key, -u64(agent.step_count + 1))
            complete_step(arrays, run, basis, parameters, memory, x, R, x_next, terminated, ended, agent_bits)
            if ended:
                return 0
        agent_bits = get_random_bits(agent.key, -u64(agent.step_count + 1))
        return begin_step(arrays, run, parameters, memory, x_next, agent_bits)

    def generate_actions(
        arrays: AgentArrays,
        basis: Basis,
        parameters: Parameters,
        transition_buffer: FloatArray,
        step_count: int,
    ) -> Iterator[int]:
        for _ in range(step_count):
            yield process_step(arrays, basis, parameters, transition_buffer)

    return generate_actions
