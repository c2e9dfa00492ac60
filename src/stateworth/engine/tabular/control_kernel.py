"""The compiled control loop for a known MDP.

A run is one independent agent. A group is up to `LANE_COUNT` consecutive runs, and a lane is a run's index
within its group, as in SIMD. A checkpoint is a count that every run must reach: episodes if
`is_episode_unit`, and otherwise steps.

Within one run, each memory read depends on the previous read. The loop therefore completes each phase of a
step for all lanes before it starts the next phase. The processor can then overlap the reads of different
lanes, and random number generation and action selection vectorize.

A rule that takes `A_next` needs the order: transition, select the next action, update. Other rules use:
select an action, transition, update. `env_agent` and `control_learner` implement the same two orders.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from stateworth.array_types import BitsArray, BoolArray, FloatArray, RecordArray
from stateworth.engine.tabular.agent_functions import FIRST_ACTION_POSITION, build_agent_functions
from stateworth.engine.tabular.agents import AgentRecord, ControlTables, KernelConfig
from stateworth.engine.tabular.buffers import RuleBuffers
from stateworth.engine.tabular.model_buffers import get_free_outcome_count
from stateworth.engine.tabular.schedule_cache import ScheduleArrays, get_schedule_table
from stateworth.engine.unrolling import MAX_UNROLLED_ACTION_COUNT
from stateworth.methods.memory import Memory
from stateworth.methods.schedules import ScheduleTable
from stateworth.methods.signature import Rule, get_optional_parameters
from stateworth.numerics.alias_sampling import AliasTable, sample_initial_state, sample_outcome
from stateworth.runtime.jit import i64, u32, u64
from stateworth.runtime.rng import get_random_bits, sample_standard_normal

LANE_COUNT = 32
_PLANNING_LANE_COUNT = 8  # Planning reads the whole model of each run, so fewer runs fit in the cache.
_LONG_ROW_LANE_COUNT = 2  # With many actions, reading the rows from the cache takes most of the time.
MAX_BLOCK_STEPS = 256  # A block is the steps between two checks of the checkpoint and the buffer capacity.
MAX_RUN_STEPS_PER_CALL = 2**16  # Bounds the counts for which the schedules must be tabulated.
_MIN_EPISODIC_BLOCK_STEPS = 8  # Amortizes the per-block checks when only a few episodes remain.
# Smaller weights are set to 0 between blocks. Otherwise a long episode's weight stays subnormal, because
# gamma * x rounds back to x there, and arithmetic on subnormal numbers is many times slower.
_MIN_DISCOUNT_PRODUCT = 1e-100


class CompiledMDP(NamedTuple):
    """An MDP as arrays. Each state's actions are numbered from 0, and padded to a common action count."""

    transitions: RecordArray  # Of `TRANSITION_DTYPE`.
    reward_sd: FloatArray  # By transition. Empty if rewards have no noise.
    transition_table: AliasTable  # Row S * action_count + A samples a transition index.
    is_deterministic: bool  # Whether every state-action pair has one transition.
    initial_states: AliasTable
    time_limit: int  # The largest integer if there is no limit.
    action_mask: BoolArray  # By state and action: whether the action is available.


class LaneBuffer(Protocol):
    """A record of `LANE_BUFFER_DTYPE`: the data of one step, with the lanes contiguous for vectorization."""

    key: BitsArray  # The key of the run's random stream.
    step_count: BitsArray  # The run's step count at the start of the block.
    env_bits: BitsArray
    agent_bits: BitsArray
    action: BitsArray  # The selected action's index. It has 64 bits, like the other fields.
    epsilon: FloatArray
    q: FloatArray  # By action and lane.


LANE_BUFFER_DTYPE = np.dtype(
    [
        ("key", "u8", LANE_COUNT),
        ("step_count", "u8", LANE_COUNT),
        ("env_bits", "u8", LANE_COUNT),
        ("agent_bits", "u8", LANE_COUNT),
        ("action", "u8", LANE_COUNT),
        ("epsilon", "f8", LANE_COUNT),
        ("q", "f8", (MAX_UNROLLED_ACTION_COUNT, LANE_COUNT)),
    ]
)


def build_control_loop(rule: Rule, config: KernelConfig, has_reward_noise: bool) -> Callable[..., None]:
    """Return the Python function for Numba to compile. The arguments become compile-time constants."""
    functions = build_agent_functions(rule, config)
    get_epsilon = functions.get_epsilon
    select_action = functions.select_action
    select_epsilon_greedy = functions.select_epsilon_greedy
    count_visit = functions.count_visit
    update_agent = functions.update_agent
    get_memory = functions.get_memory
    flush_traces = functions.flush_traces
    unrolled_action_count = config.unrolled_action_count
    needs_next_action = "A_next" in get_optional_parameters(rule, is_control=True)
    table_count = config.table_count
    has_memory = config.has_memory
    has_planner = config.planner is not None
    lane_count = _PLANNING_LANE_COUNT if has_planner else LANE_COUNT
    if not unrolled_action_count:
        lane_count = _LONG_ROW_LANE_COUNT
    is_selection_vectorized = config.is_epsilon_greedy and unrolled_action_count > 0

    def stage_action_values(lanes: LaneBuffer, lane: int, q: Sequence[float], epsilon: float) -> None:
        """Copy `q` and `epsilon` into `lanes`, for vectorized selection."""
        lanes.epsilon[lane] = epsilon
        for A in range(unrolled_action_count):
            lanes.q[A, lane] = q[A]

    def sample_transition(
        agent: AgentRecord, mdp: CompiledMDP, tables: ControlTables, run_index: int, env_bits: np.uint64
    ) -> None:
        """Set `agent.transition_index` for the agent's state and action, and count the visit."""
        pair_index = u32(agent.state * tables.Q.shape[2] + agent.action)
        agent.transition_index = (
            mdp.transition_table.indptr[pair_index]
            if mdp.is_deterministic
            else sample_outcome(mdp.transition_table, pair_index, env_bits)
        )
        count_visit(agent, tables, run_index, agent.is_active)

    def apply_transition(
        agent: AgentRecord, mdp: CompiledMDP, tables: ControlTables, run_index: int,
        step_schedule: ScheduleTable, epsilon_schedule: ScheduleTable, memory: Memory | None,
        lanes: LaneBuffer, lane: int,
    ) -> bool:  # fmt: skip
        """Update the agent with its sampled transition, and return whether the episode ended."""
        transition = mdp.transitions[agent.transition_index]
        episode_step = agent.episode_step + 1
        R, discount = transition.reward, transition.discount
        ended = transition.ended | (episode_step >= mdp.time_limit)
        A_next = u32(lanes.action[lane])
        if has_reward_noise:
            R += mdp.reward_sd[agent.transition_index] * sample_standard_normal(lanes.env_bits[lane])
        agent.episode_step = episode_step
        agent.episode_return += R
        discount_product = agent.discount_product
        agent.discounted_return += discount_product * R
        agent.discount_product = discount_product * discount
        update_agent(
            agent, tables, run_index, step_schedule, epsilon_schedule, memory, lanes.agent_bits[lane],
            R, i64(transition.next_state), discount, transition.terminated, ended, i64(A_next),
        )  # fmt: skip
        return ended

    def run_agents(
        mdp: CompiledMDP, agents: RecordArray, tables: ControlTables,
        step_schedules: ScheduleArrays, epsilon_schedules: ScheduleArrays, buffers: RuleBuffers,
        lane_buffers: RecordArray, checkpoint: int, is_episode_unit: bool, remaining_steps: int,
    ) -> None:  # fmt: skip
        """Advance each group to `checkpoint`. Return early after `remaining_steps` or at a full buffer."""
        action_count = tables.Q.shape[2]
        lanes = lane_buffers[0]
        if unrolled_action_count and action_count != unrolled_action_count:
            return  # Unreachable. The test lets the compiler treat the action count as a constant.
        if table_count and (
            tables.rule_tables.shape[1] != table_count or tables.rule_tables.shape[3] != action_count
        ):
            return  # Unreachable as well, for the same reason.
        step_schedule = get_schedule_table(step_schedules, 0)
        epsilon_schedule = get_schedule_table(epsilon_schedules, 0)
        for first_run in range(0, len(agents), lane_count):
            group = agents[first_run : first_run + lane_count]
            lane_range = range(len(group))
            group_steps = 0
            while True:
                block_steps = _prepare_lanes(mdp, group, lanes, checkpoint, is_episode_unit)
                if block_steps == 0:
                    break
                if has_memory:
                    for lane in lane_range:
                        free_capacity = buffers.states.shape[1] - buffers.buffer_length[first_run + lane, 0]
                        block_steps = min(block_steps, free_capacity)
                if has_planner and tables.models is not None:
                    for lane in lane_range:
                        if get_free_outcome_count(tables.models, first_run + lane) < block_steps:
                            return
                group_steps += block_steps
                if block_steps == 0 or group_steps > MAX_RUN_STEPS_PER_CALL or remaining_steps <= 0:
                    return
                remaining_steps -= block_steps * lane_count

                for t in range(block_steps):
                    # Generate the random bits.
                    for lane in lane_range:
                        position = lanes.step_count[lane] + u64(t + 1)
                        lanes.env_bits[lane] = get_random_bits(lanes.key[lane], position)
                        lanes.agent_bits[lane] = get_random_bits(lanes.key[lane], -position)

                    # Select an action, or stage the selection: in S_next if the rule needs A_next, else in S.
                    for lane in lane_range:
                        agent = group[lane]
                        if not is_selection_vectorized and not agent.is_active:
                            continue  # A user's selection function may have side effects.
                        run_index = u64(first_run + lane)
                        pair_values = tables.pair_values[run_index]
                        memory = get_memory(buffers, run_index, 0, step_schedule, pair_values, action_count)
                        S = agent.state
                        if needs_next_action:
                            if agent.episode_step == 0:
                                bits = get_random_bits(lanes.agent_bits[lane], FIRST_ACTION_POSITION)
                                epsilon = get_epsilon(agent, tables, run_index, S, epsilon_schedule)
                                agent.action = select_action(tables, run_index, S, epsilon, memory, bits)
                            sample_transition(agent, mdp, tables, run_index, lanes.env_bits[lane])
                            S = mdp.transitions[agent.transition_index].next_state
                            flush_traces(memory, S, action_count)
                        epsilon = get_epsilon(agent, tables, run_index, S, epsilon_schedule)
                        if is_selection_vectorized:
                            stage_action_values(lanes, lane, tables.Q[run_index, S], epsilon)
                        else:
                            bits = lanes.agent_bits[lane]
                            lanes.action[lane] = select_action(tables, run_index, S, epsilon, memory, bits)

                    # Complete the staged selections.
                    if is_selection_vectorized:
                        for lane in lane_range:
                            lanes.action[lane] = select_epsilon_greedy(
                                lanes.q[:, lane], lanes.epsilon[lane], lanes.agent_bits[lane]
                            )

                    # Sample the transitions, unless that was done above.
                    if not needs_next_action:
                        for lane in lane_range:
                            if not is_selection_vectorized and not group[lane].is_active:
                                continue
                            group[lane].action = lanes.action[lane]
                            run_index = u64(first_run + lane)
                            sample_transition(group[lane], mdp, tables, run_index, lanes.env_bits[lane])

                    # Update the action values.
                    for lane in lane_range:
                        agent = group[lane]
                        run_index = u64(first_run + lane)
                        pair_values = tables.pair_values[run_index]
                        memory = get_memory(buffers, run_index, 0, step_schedule, pair_values, action_count)
                        if agent.is_active and apply_transition(
                            agent, mdp, tables, run_index, step_schedule, epsilon_schedule, memory,
                            lanes, lane,
                        ):  # fmt: skip
                            _reset_episode(agent, mdp, lanes.env_bits[lane])
                            agent.is_active = not (is_episode_unit and agent.episode_count == checkpoint)

    return run_agents


def _reset_episode(agent: AgentRecord, mdp: CompiledMDP, env_bits: np.uint64) -> None:
    """Record the finished episode in `agent`, and sample the next initial state from `env_bits`."""
    agent.episode_count += 1
    agent.return_sum += agent.episode_return
    agent.discounted_return_sum += agent.discounted_return
    start_episode(agent, mdp, env_bits)


def start_episode(agent: AgentRecord, mdp: CompiledMDP, env_bits: np.uint64) -> None:
    """Reset the counters of the current episode, and sample its initial state from `env_bits`."""
    agent.episode_return = agent.discounted_return = 0.0
    agent.discount_product = 1.0
    agent.episode_step = 0
    agent.state = sample_initial_state(mdp.initial_states, env_bits)


def _prepare_lanes(
    mdp: CompiledMDP, group: RecordArray, lanes: LaneBuffer, checkpoint: int, is_episode_unit: bool
) -> int:
    """Activate the runs of `group` that have not reached `checkpoint`, and copy their keys to `lanes`.

    Returns:
        The number of steps in the next block, or 0 if no run is active.
    """
    block_steps = 0
    for lane in range(len(group)):
        agent = group[lane]
        lanes.key[lane] = agent.key
        lanes.step_count[lane] = agent.step_count
        completed_count = agent.episode_count if is_episode_unit else agent.step_count
        agent.is_active = completed_count < checkpoint
        if agent.is_active:
            block_steps = max(block_steps, min(MAX_BLOCK_STEPS, checkpoint - completed_count))
        if agent.discount_product < _MIN_DISCOUNT_PRODUCT:
            agent.discount_product = 0.0
        if agent.step_count == 0:
            agent.state = sample_initial_state(mdp.initial_states, get_random_bits(agent.key, 0))
    return max(block_steps, _MIN_EPISODIC_BLOCK_STEPS) if block_steps and is_episode_unit else block_steps
