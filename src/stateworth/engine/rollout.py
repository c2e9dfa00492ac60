"""Sampling of episodes under a fixed policy, in blocks of steps for many runs.

A run is one independent sequence of episodes, with its own random stream. The compiled sampler interleaves
the steps of `LANE_COUNT` runs, and a lane is a run's index among the interleaved runs, as in SIMD.

A sampled step is stored as an index into the table of possible transitions. That keeps a block small enough
to stay in the CPU cache while every prediction method learns from it.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple, Protocol

import numpy as np

from stateworth import limits
from stateworth.array_types import BitsArray, FloatArray, IntArray, RecordArray
from stateworth.engine.transitions import build_start_alias_table, build_transition_records
from stateworth.errors import InputError
from stateworth.numerics.alias_sampling import (
    AliasTable,
    build_alias_table,
    sample_initial_state,
    sample_outcome,
)
from stateworth.numerics.csr import get_row_indices
from stateworth.problems.mdp import Problem
from stateworth.runtime.intrinsics import select_branchless
from stateworth.runtime.jit import i64, nonallocating_kernel, u32
from stateworth.runtime.parallel import raise_if_cancelled
from stateworth.runtime.rng import derive_run_keys, get_random_bits, sample_standard_normal

type BudgetUnit = Literal["episodes", "steps"]  # The unit in which the length of a run is specified.

LANE_COUNT = 8  # Interleaving this many runs lets the processor overlap their memory reads.
_DRAWS_PER_LANE = 128  # Random bits are generated this many at a time, in a loop that vectorizes.
_BLOCK_SIZE = 2**20  # The maximum number of steps in a block, over all its runs.

# To complete k episodes, a block samples factor * k * (mean episode length) + `_OVERSAMPLING_STEPS` steps.
_OVERSAMPLING_FACTOR = 1.1
_OVERSAMPLING_STEPS = 16

# The scratch array of `_sample_block` has three sections, each by lane: random bits, states, episode steps.
_SCRATCH_STATE_OFFSET = LANE_COUNT * _DRAWS_PER_LANE
_SCRATCH_EPISODE_STEP_OFFSET = _SCRATCH_STATE_OFFSET + LANE_COUNT
_SCRATCH_SIZE = _SCRATCH_EPISODE_STEP_OFFSET + LANE_COUNT

_EPISODE_END = -1  # The successor of a transition that is terminated or truncated.


class PolicyChain(NamedTuple):
    """The Markov chain that a problem's policy induces.

    With a time limit, each per-transition array is doubled: the second half is a copy of the first, with
    every transition marked as ended. The last step of a truncated episode is an index into the second half.
    """

    transitions: RecordArray  # per transition, with TRANSITION_DTYPE
    successor: IntArray  # per transition: the next state, or _EPISODE_END
    reward_sd: FloatArray  # per transition; empty if rewards have no noise
    transition_table: AliasTable  # one row per state
    initial_state_table: AliasTable
    time_limit: int  # 0 for no limit


class RolloutBlock(NamedTuple):
    """Consecutive steps of several runs, with one row for each run.

    Row r continues run `run_index[r]` with the transitions `transition_index[r, :step_count[r]]`.
    """

    run_index: IntArray
    transition_index: IntArray
    step_count: IntArray
    reward_noise: FloatArray  # added to the rewards; in the shape of `transition_index`, or empty


class _RunRecord(Protocol):
    """An element of an array with `_RUN_DTYPE`, as compiled code accesses it."""

    key: np.uint64  # identifies the run's random stream
    step_count: int
    episode_step: int  # the number of steps taken in the current episode
    episode_count: int  # maintained only if the `BudgetUnit` is "episodes"
    state: int  # valid if `episode_step` is positive


_RUN_DTYPE = np.dtype(
    [("key", "u8"), ("step_count", "i8"), ("episode_step", "i8"), ("episode_count", "i8"), ("state", "i8")]
)


def find_policy_transitions(problem: Problem) -> tuple[IntArray, IntArray]:
    """Return the indices of the transitions that the policy can take, and of their state-action pairs."""
    pair_indices = get_row_indices(problem.transition_indptr)
    transition_indices = np.flatnonzero((problem.policy > 0)[pair_indices])
    return transition_indices, pair_indices[transition_indices]


def build_policy_chain(problem: Problem) -> PolicyChain:
    """Return the Markov chain of `problem` under its policy, with the alias tables that sample it."""
    transition_indices, pair_indices = find_policy_transitions(problem)
    states = problem.pair_state[pair_indices]
    transition_table = build_alias_table(
        np.bincount(states, minlength=len(problem.states)),
        problem.policy[pair_indices] * problem.probability[transition_indices],
    )
    transitions = build_transition_records(
        states,
        problem.reward[transition_indices],
        problem.next_state[transition_indices],
        problem.terminated[transition_indices],
        problem.gamma,
    )
    reward_sd = np.empty(0) if problem.reward_sd is None else problem.reward_sd[transition_indices]
    if problem.time_limit:
        transitions = np.tile(transitions, 2)
        transitions["ended"][len(transition_indices) :] = True
        reward_sd = np.tile(reward_sd, 2)
    return PolicyChain(
        transitions=transitions,
        successor=np.where(transitions["ended"], _EPISODE_END, transitions["next_state"].astype(np.int32)),
        reward_sd=reward_sd,
        transition_table=transition_table,
        initial_state_table=build_start_alias_table(problem),
        time_limit=problem.time_limit or 0,
    )


class RolloutSampler:
    """A resumable sampler of several runs of one Markov chain.

    Args:
        chain: The chain to sample.
        seed: The seed from which each run's random stream is derived.
        runs: The indices of the runs. A run's steps depend only on `seed` and its index.
    """

    def __init__(self, chain: PolicyChain, seed: int, runs: range) -> None:
        self._chain = chain
        self._records = np.zeros(len(runs), _RUN_DTYPE)
        self._records["key"] = derive_run_keys(seed, runs)
        self._index_buffer = np.empty(_BLOCK_SIZE, np.uint32)
        self._scratch = np.zeros(_SCRATCH_SIZE, np.uint64)

    def replace_chain(self, chain: PolicyChain) -> None:
        """Sample the following steps from `chain`, which has the same states. Open episodes continue."""
        self._chain = chain

    def get_completed_counts(self, unit: BudgetUnit) -> IntArray:
        """Return a view of the number of episodes or steps that each run has completed."""
        return self._records["episode_count" if unit == "episodes" else "step_count"]

    def sample_blocks(self, target_count: int, unit: BudgetUnit) -> Iterator[RolloutBlock]:
        """Yield blocks until every run has completed `target_count` episodes or steps in total.

        The blocks share a buffer, so each is valid only until the next one is requested.

        Raises:
            InputError: If `unit` is "episodes" and an episode exceeds `limits.MAX_EPISODE_STEPS`.
        """
        completed_counts = self.get_completed_counts(unit)
        episode_limit = target_count if unit == "episodes" else 0
        while len(unfinished_runs := np.flatnonzero(completed_counts < target_count)):
            raise_if_cancelled()
            remaining_count = target_count - int(completed_counts[unfinished_runs[0]])
            step_count = self._estimate_step_count(remaining_count) if episode_limit else remaining_count
            block = self._allocate_block(unfinished_runs, step_count)
            _sample_block(self._chain, self._records, block, episode_limit, self._scratch)
            if episode_limit:
                check_episode_length(self._records["episode_step"].max(), limits.MAX_EPISODE_STEPS)
            yield block

    def _estimate_step_count(self, episode_count: int) -> int:
        """Estimate the steps in `episode_count` episodes, from the mean episode length so far.

        The estimate affects only speed: surplus steps are discarded, and sampled again identically later.
        """
        total_steps = self._records["step_count"].sum() + 1
        total_episodes = self._records["episode_count"].sum() + 1
        return int(episode_count * _OVERSAMPLING_FACTOR * total_steps / total_episodes) + _OVERSAMPLING_STEPS

    def _allocate_block(self, run_indices: IntArray, step_count: int) -> RolloutBlock:
        """Return an unfilled block of up to `step_count` steps, for as many of `run_indices` as fit."""
        row_length = min(step_count, _BLOCK_SIZE // LANE_COUNT)
        max_row_count = _BLOCK_SIZE // row_length // LANE_COUNT * LANE_COUNT
        run_indices = run_indices[:max_row_count]
        transition_index = self._index_buffer[: len(run_indices) * row_length].reshape(-1, row_length)
        return RolloutBlock(
            run_index=run_indices,
            transition_index=transition_index,
            step_count=np.full(len(run_indices), row_length),
            reward_noise=np.empty(transition_index.shape if len(self._chain.reward_sd) else (0, 0)),
        )


def check_episode_length(step_count: int, limit: int) -> None:
    """Raise `InputError` if `step_count`, the length of an unfinished episode, exceeds `limit`."""
    if step_count > limit:
        raise InputError(
            f"An episode has not terminated within the limit of {limit:,} steps. "
            "Truncate episodes with `time_limit`, or use a budget of `steps`."
        )


@nonallocating_kernel
def _sample_block(
    chain: PolicyChain, records: RecordArray, block: RolloutBlock, episode_limit: int, scratch: BitsArray
) -> None:
    """Fill `block`, and advance the `records` of its runs. An `episode_limit` of 0 means no limit.

    Draw 0 of a run's random stream selects the first initial state. Draw t + 1 selects the transition of
    step t and, if that transition ends the episode, also the next initial state.
    """
    states = scratch[_SCRATCH_STATE_OFFSET:]
    episode_steps = scratch[_SCRATCH_EPISODE_STEP_OFFSET:]
    row_count, row_length = block.transition_index.shape
    for first_row in range(0, row_count, LANE_COUNT):
        lane_count = min(LANE_COUNT, row_count - first_row)
        for lane in range(lane_count):
            run = records[block.run_index[first_row + lane]]
            states[lane] = (
                run.state
                if run.episode_step
                else sample_initial_state(chain.initial_state_table, get_random_bits(run.key, run.step_count))
            )
            episode_steps[lane] = run.episode_step
        for first_step in range(0, row_length, _DRAWS_PER_LANE):
            draw_count = min(_DRAWS_PER_LANE, row_length - first_step)
            for lane in range(lane_count):
                run = records[block.run_index[first_row + lane]]
                key = run.key
                first_draw = run.step_count + first_step + 1
                for t in range(draw_count):
                    scratch[lane * _DRAWS_PER_LANE + t] = get_random_bits(key, first_draw + t)
            for t in range(draw_count):
                for lane in range(lane_count):
                    random_bits = scratch[lane * _DRAWS_PER_LANE + t]
                    transition_index = sample_outcome(chain.transition_table, i64(states[lane]), random_bits)
                    if chain.time_limit:
                        transition_index = _apply_time_limit(chain, episode_steps, lane, transition_index)
                    block.transition_index[u32(first_row + lane), u32(first_step + t)] = transition_index
                    successor = chain.successor[u32(transition_index)]
                    initial_state = sample_initial_state(chain.initial_state_table, random_bits)
                    states[lane] = select_branchless(successor < 0, initial_state, u32(successor))
        for row in range(first_row, first_row + lane_count):
            _finalize_row(chain, records[block.run_index[row]], block, row, episode_limit)


def _apply_time_limit(chain: PolicyChain, episode_steps: BitsArray, lane: int, transition_index: int) -> int:
    """Update `episode_steps[lane]`. Return `transition_index`, or its truncated copy at the time limit."""
    episode_step = i64(episode_steps[lane]) + 1
    if episode_step >= chain.time_limit:  # `replace_chain` can lower the limit during an episode.
        transition_index = u32(transition_index + len(chain.transition_table.threshold))
    episode_steps[lane] = select_branchless(chain.successor[transition_index] < 0, i64(0), episode_step)
    return transition_index


def _finalize_row(
    chain: PolicyChain, run: _RunRecord, block: RolloutBlock, row: int, episode_limit: int
) -> None:
    """Discard the steps of `row` beyond `episode_limit`, sample its reward noise, and advance `run`."""
    transition_indices = block.transition_index[row]
    step_count = block.step_count[row]
    if episode_limit:
        episode_count = run.episode_count
        for t in range(step_count):
            episode_count += chain.successor[transition_indices[t]] < 0
            if episode_count == episode_limit:
                step_count = block.step_count[row] = t + 1
                break
        run.episode_count = episode_count
    if len(chain.reward_sd):
        for t in range(step_count):
            noise = sample_standard_normal(get_random_bits(run.key, run.step_count + t + 1))
            block.reward_noise[row, t] = chain.reward_sd[transition_indices[t]] * noise
    # Count the steps that follow the row's last episode end.
    trailing_count = 0
    last_step = step_count - 1
    while (
        trailing_count < step_count and chain.successor[transition_indices[last_step - trailing_count]] >= 0
    ):
        trailing_count += 1
    run.episode_step = trailing_count if trailing_count < step_count else run.episode_step + trailing_count
    run.step_count += step_count
    run.state = chain.successor[transition_indices[last_step]]
