"""Compiled control on a known MDP: advances the runs of one method from checkpoint to checkpoint.

A run is one independent agent. A checkpoint is a total of episodes or steps that every run must reach.
The kernel is the loop of `control_kernel`, compiled by Numba.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from stateworth import limits
from stateworth.array_types import FloatArray, IntArray, RecordArray
from stateworth.engine.rollout import check_episode_length
from stateworth.engine.rule_compiler import compile_learning_loop
from stateworth.engine.tabular.agents import TabularAgents
from stateworth.engine.tabular.buffers import get_step_capacity
from stateworth.engine.tabular.control_kernel import (
    LANE_BUFFER_DTYPE,
    MAX_BLOCK_STEPS,
    MAX_RUN_STEPS_PER_CALL,
    CompiledMDP,
    build_control_loop,
    start_episode,
)
from stateworth.engine.transitions import build_start_alias_table, build_transition_records
from stateworth.numerics.alias_sampling import build_alias_table
from stateworth.problems.mdp import Problem
from stateworth.runtime.jit import nonallocating_kernel
from stateworth.runtime.parallel import raise_if_cancelled
from stateworth.runtime.rng import get_random_bits

_OPERATIONS_PER_CALL = 2**26  # Keeps each kernel call short, because a kernel cannot be interrupted.


class IntervalTotals(NamedTuple):
    """What each run experienced between two checkpoints. Each array has one entry for each run.

    An episode belongs, with all of its steps, to the interval in which it terminates or is truncated.
    """

    episode_count: IntArray  # The finished episodes.
    return_sum: FloatArray  # The sum of their undiscounted returns.
    discounted_return_sum: FloatArray  # The sum of their discounted returns.
    length_sum: IntArray  # The sum of their lengths.
    step_count: IntArray  # The steps taken in the interval, including those of an unfinished episode.
    reward_sum: FloatArray  # The sum of the rewards of those steps.


def compile_mdp(problem: Problem) -> CompiledMDP:
    """Convert `problem` to the arrays that the control kernel reads."""
    action_counts = np.diff(problem.pair_indptr)
    transition_counts = np.diff(problem.transition_indptr)
    action_mask = np.arange(action_counts.max()) < action_counts[:, None]
    padded_transition_counts = np.zeros(action_mask.shape, np.int64)  # By state and action.
    padded_transition_counts[action_mask] = transition_counts
    states = np.repeat(np.arange(len(action_counts), dtype=np.int32), padded_transition_counts.sum(axis=1))
    return CompiledMDP(
        transitions=build_transition_records(
            states, problem.reward, problem.next_state, problem.terminated, problem.gamma
        ),
        reward_sd=np.empty(0) if problem.reward_sd is None else np.array(problem.reward_sd),
        transition_table=build_alias_table(padded_transition_counts.ravel(), problem.probability),
        is_deterministic=bool(transition_counts.max() == 1),
        initial_states=build_start_alias_table(problem),
        time_limit=problem.time_limit or np.iinfo(np.int64).max,
        action_mask=action_mask,
    )


def create_checkpoint_runner(
    agents: TabularAgents, mdp: CompiledMDP, budget_unit: str, report_progress: Callable[[float], None]
) -> Callable[[int], IntervalTotals]:
    """Return a function that trains `agents` up to a checkpoint.

    All the state of the runs is in `agents`. To change the problem at a checkpoint, call
    `resample_start_states`, and then create another runner with the same `agents` and the new `mdp`. It must
    have the same states, actions and discount factor.

    Args:
        agents: The agents, which are updated in place.
        mdp: The MDP that they act in.
        budget_unit: The unit of a checkpoint: "episodes" or "steps".
        report_progress: Called with the number of episodes or steps completed since its previous call,
            summed over the runs.

    Returns:
        A function of the total number of episodes or steps that each run must reach, counted from the
        creation of `agents`. It returns the totals of the experience during the call.
    """
    # All checkpoints share one kernel, because creating a kernel for a user's rule hashes the rule's code.
    has_reward_noise = len(mdp.reward_sd) > 0
    kernel = compile_learning_loop(build_control_loop, agents.method, agents.kernel_config, has_reward_noise)
    return partial(_run_to_checkpoint, kernel, agents, mdp, budget_unit == "episodes", report_progress)


@nonallocating_kernel
def resample_start_states(mdp: CompiledMDP, agents: RecordArray) -> None:
    """Sample from `mdp` the start state of each of the records `agents` that is between episodes."""
    for agent in agents:
        if agent.episode_step == 0:
            start_episode(agent, mdp, get_random_bits(agent.key, agent.step_count))


def _run_to_checkpoint(
    kernel: Callable[..., None],
    agents: TabularAgents,
    mdp: CompiledMDP,
    is_episode_unit: bool,
    report_progress: Callable[[float], None],
    checkpoint: int,
) -> IntervalTotals:
    records = agents.records
    Q = agents.tables.Q
    config = agents.method.rule_config
    updates_per_step = 1 + (config.planning.update_count if config.planning else 0)
    # A view of `records`, so it reflects the kernel's updates.
    completed_counts = records["episode_count" if is_episode_unit else "step_count"]
    records["return_sum"] = records["discounted_return_sum"] = 0
    initial_records = records.copy()
    lane_buffers = np.zeros(1, LANE_BUFFER_DTYPE)
    remaining_count = checkpoint * len(records) - completed_counts.sum()
    while remaining_count:
        raise_if_cancelled()
        arrays = agents.prepare_arrays(MAX_RUN_STEPS_PER_CALL, MAX_BLOCK_STEPS)
        # An update scans the actions, and an n-step rule also scans its step buffer.
        operations_per_step = Q.shape[2] * updates_per_step + min(config.n, get_step_capacity(agents.buffers))
        max_step_count = _OPERATIONS_PER_CALL // operations_per_step + 1
        kernel(mdp, *arrays, lane_buffers, checkpoint, is_episode_unit, max_step_count)
        if is_episode_unit:
            # A run whose values have diverged may never finish an episode, so mark it as at the checkpoint.
            current_values = Q[np.arange(len(records)), records["state"], 0]
            has_diverged = ~(abs(current_values) < limits.DIVERGENCE_THRESHOLD)  # True for NaN as well.
            completed_counts[has_diverged] = checkpoint
            check_episode_length(records["episode_step"].max(), limits.MAX_EPISODE_STEPS)
        previous_remaining_count = remaining_count
        remaining_count = checkpoint * len(records) - completed_counts.sum()
        report_progress(previous_remaining_count - remaining_count)
    return compute_interval_totals(initial_records, records)


def compute_interval_totals(start: RecordArray, end: RecordArray) -> IntervalTotals:
    """Return the totals between the agent records `start` and `end`. The return sums of `start` are 0."""
    step_count = end["step_count"] - start["step_count"]
    return IntervalTotals(
        episode_count=end["episode_count"] - start["episode_count"],
        return_sum=end["return_sum"].copy(),
        discounted_return_sum=end["discounted_return_sum"].copy(),
        length_sum=step_count + start["episode_step"] - end["episode_step"],
        step_count=step_count,
        reward_sum=end["return_sum"] + end["episode_return"] - start["episode_return"],
    )
