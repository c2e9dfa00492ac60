"""Sampling of a log from a problem under its policy, in batches of rows."""

from collections.abc import Callable, Hashable, Iterator
from functools import partial

import numpy as np
import polars as pl

from stateworth import progress
from stateworth.engine.env_policies import make_policy_sampler
from stateworth.engine.env_runner import (
    TransitionRecorder,
    make_state_labels,
    open_env_run,
)
from stateworth.engine.rollout import BudgetUnit, RolloutSampler, build_policy_chain, find_policy_transitions
from stateworth.observations import list_observation_columns, strip_action_mask
from stateworth.problems.mdp import EnvProblem, Problem
from stateworth.runtime.parallel import TaskExecutor, map_ordered
from stateworth.studies.budget import Budget

type BatchSource = Callable[[], Iterator[pl.DataFrame]]

# A pilot run counts the episodes in this many steps, and each run of the log has a multiple of that count.
# Changing either constant changes every log that has more than one run.
_PILOT_STEP_COUNT = 2**16
_PILOTS_PER_RUN = 4

_ENV_BATCH_SIZE = 10_000  # in episodes or steps


def add_episode_columns(source: BatchSource, budget: Budget) -> Iterator[pl.DataFrame]:
    """Yield the batches of `source` with "episode" and "step" columns in front.

    Args:
        source: Yields consecutive transitions. An episode may span several batches.
        budget: The length of the log. If it is in steps, an unfinished last episode is marked as truncated.
    """
    row_count = 0
    episode_index = 0  # of the next row
    step_index = 0  # of the next row, within its episode
    with progress.track_task("Simulating", budget.size) as report_progress:
        for batch in source():
            row_count += batch.height
            if budget.unit == "steps" and row_count == budget.size:
                batch = _truncate_last_row(batch)
            # The episode ends divide the batch into segments. The last segment is unfinished, or empty.
            end_offsets = np.flatnonzero((batch["terminated"] | batch["truncated"]).to_numpy()) + 1
            segment_lengths = np.diff(end_offsets, prepend=0, append=batch.height)
            episode_start_offsets = np.append(-step_index, end_offsets)
            episodes = np.repeat(episode_index + np.arange(len(segment_lengths)), segment_lengths)
            steps = np.arange(batch.height) - np.repeat(episode_start_offsets, segment_lengths)
            episode_index += len(end_offsets)
            step_index = batch.height - episode_start_offsets[-1]
            report_progress(batch.height if budget.unit == "steps" else len(end_offsets))
            yield pl.DataFrame({"episode": episodes, "step": steps}).hstack(batch)


def _truncate_last_row(batch: pl.DataFrame) -> pl.DataFrame:
    is_last = pl.int_range(pl.len()) == batch.height - 1
    return batch.with_columns(pl.col("truncated") | (is_last & ~pl.col("terminated")))


class ModelLogSampler:
    """Samples transitions from a transition model.

    A log of many episodes is the concatenation of several runs, so that workers can sample it in parallel.
    The length of a run does not depend on the budget, so a longer log starts with a shorter one.

    Args:
        problem: The model and the policy.
        seed: The seed from which each run's random stream is derived.
    """

    def __init__(self, problem: Problem, seed: int) -> None:
        self._chain = build_policy_chain(problem)
        self._seed = seed
        transitions = self._chain.transitions
        transition_indices, pair_indices = find_policy_transitions(problem)
        # With a time limit the chain lists each transition twice, and `np.resize` repeats the indices.
        transition_indices = np.resize(transition_indices, len(transitions))
        pair_indices = np.resize(pair_indices, len(transitions))
        terminated = problem.terminated[transition_indices]
        self._transition_rows = pl.DataFrame(
            {
                "state": problem.states.gather(transitions["state"]),
                "action": problem.actions.gather(problem.pair_action[pair_indices]),
                "reward": problem.reward[transition_indices],
                "next_state": problem.states.gather(problem.next_state[transition_indices]),
                "terminated": terminated,
                "truncated": transitions["ended"] & ~terminated,
            }
        )

    def sample_log(
        self, budget: Budget, worker_count: int, executor: TaskExecutor | None
    ) -> Iterator[pl.DataFrame]:
        """Return batches with the transitions of `budget`, from `worker_count` threads or from `executor`."""
        episodes_per_run = _PILOTS_PER_RUN * self._count_pilot_episodes()
        if budget.unit == "steps" or episodes_per_run == 0:
            return self._sample_run(0, budget.size, budget.unit)
        run_count = (budget.size + episodes_per_run - 1) // episodes_per_run
        task = partial(self._sample_partition, episodes_per_run, budget.size)
        return map_ordered(task, range(run_count), worker_count, executor)

    def _count_pilot_episodes(self) -> int:
        (block,) = RolloutSampler(self._chain, self._seed, range(1)).sample_blocks(_PILOT_STEP_COUNT, "steps")
        return int((self._chain.successor[block.transition_index] < 0).sum())

    def _sample_partition(self, episodes_per_run: int, total_episodes: int, run_index: int) -> pl.DataFrame:
        episode_count = min(episodes_per_run, total_episodes - run_index * episodes_per_run)
        return pl.concat(self._sample_run(run_index, episode_count, "episodes"))

    def _sample_run(self, run_index: int, target_count: int, unit: BudgetUnit) -> Iterator[pl.DataFrame]:
        sampler = RolloutSampler(self._chain, self._seed, range(run_index, run_index + 1))
        for block in sampler.sample_blocks(target_count, unit):
            (step_count,) = block.step_count
            batch = self._transition_rows[block.transition_index[0, :step_count]]
            if block.reward_noise.size:
                batch = batch.with_columns(batch["reward"] + block.reward_noise[0, :step_count])
            yield batch


def sample_env_log(problem: EnvProblem, budget: Budget, seed: int) -> Iterator[pl.DataFrame]:
    """Yield batches with the transitions of `budget`, from one run of `problem` under `seed`."""
    with open_env_run(problem, seed, run_index=0) as env_run:
        select_action = make_policy_sampler(problem, env_run)
        for completed_count in range(0, budget.size, _ENV_BATCH_SIZE):
            recorder = TransitionRecorder()
            target_count = min(completed_count + _ENV_BATCH_SIZE, budget.size)
            env_run.run_until(target_count, budget.unit, select_action, recorder.record_transition)
            terminated = np.array(recorder.terminated, bool)
            yield pl.DataFrame(
                {
                    **_build_state_columns(problem, recorder.state, prefix=""),
                    "action": recorder.action,
                    "reward": recorder.reward,
                    **_build_state_columns(problem, recorder.next_state, prefix="next_"),
                    "terminated": terminated,
                    "truncated": np.array(recorder.truncated, bool) & ~terminated,
                }
            )


def _build_state_columns(problem: EnvProblem, states: list[Hashable], prefix: str) -> dict[str, pl.Series]:
    """Return the column "state" or, for continuous `states`, a column for each component, after `prefix`."""
    if problem.bounds is None:
        return {f"{prefix}state": make_state_labels(states)}
    components = np.array(list(map(strip_action_mask, states)), float).T
    names = list_observation_columns(len(components))
    return {prefix + name: pl.Series(column) for name, column in zip(names, components, strict=True)}
