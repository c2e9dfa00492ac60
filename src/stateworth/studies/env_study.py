"""A simulated study on an environment that has no transition model.

Each run observes its own set of states. So all snapshots are collected first, and then aligned on the union
of those sets before their statistics are accumulated.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from stateworth import progress
from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.engine.action_masks import build_availability_matrix
from stateworth.engine.env_runner import make_distinct_state_labels, sort_states
from stateworth.engine.learner import run_learners
from stateworth.engine.learner_records import ActionValues, LearnerConfig, Snapshot
from stateworth.engine.tabular.control import IntervalTotals
from stateworth.methods.base import Method
from stateworth.observations import strip_action_mask
from stateworth.problems.mdp import EnvProblem
from stateworth.progress import ignore_progress
from stateworth.runtime.parallel import map_ordered
from stateworth.studies.accumulators import RunGroupMetrics, StudyAccumulator, make_metrics_config
from stateworth.studies.config import StudyConfig, StudyTables
from stateworth.studies.findings import make_model_free_finding
from stateworth.studies.memory import check_study_memory
from stateworth.studies.simulated import ProblemDescription, StateActionPairs, build_study_tables

# The snapshots of one run, by checkpoint and learner.
type RunSnapshots = list[list[Snapshot]]


@np.errstate(all="ignore")  # Diverged runs overflow, and undefined statistics are NaN.
def run_env_study(problems: Sequence[EnvProblem], config: StudyConfig) -> StudyTables:
    """Execute the runs of `config`, and return the study's tables.

    Args:
        problems: The initial environment, followed by one for each of `config.budget.change_counts`.
        config: The options of the study.
    """
    problem = problems[0]
    runs = _execute_runs(problems, config)
    has_terminated = any(snapshot.has_terminated for run in runs for snapshot in run[-1])
    config = config.with_objective(problem.gamma, is_continuing=not has_terminated)
    # The last checkpoint covers every state that a run has observed.
    states = sort_states(
        {state for run in runs for snapshot in run[-1] for state in snapshot.observed_states}
    )
    check_env_study_memory(problem, config, len(states))
    is_available = build_availability_matrix(states, len(problem.actions))
    accumulator = _accumulate_snapshots(config, runs, states, is_available)
    return build_study_tables(config, accumulator, _describe_problem(problem, config, states, is_available))


def check_env_study_memory(problem: EnvProblem, config: StudyConfig, state_count: int) -> None:
    """Raise `InputError` if the study would not fit in memory once it has observed `state_count` states."""
    check_study_memory(config, state_count, state_count * len(problem.actions), keeps_snapshots=True)


def _execute_runs(problems: Sequence[EnvProblem], config: StudyConfig) -> list[RunSnapshots]:
    simulators = dict(zip((0, *config.budget.change_counts), problems, strict=True))
    with progress.track_task("Learning", len(config.runs) * config.work_per_run) as report_progress:
        # An executor's task may be in another process, and cannot report progress.
        is_local = config.executor is None
        learner_config = config.make_learner_config(report_progress if is_local else ignore_progress)
        task = partial(_execute_run, simulators, learner_config, config.budget.checkpoints)
        thread_count = 1  # Stepping an environment holds the GIL.
        runs = []
        for run in map_ordered(task, config.runs, thread_count, config.executor):
            state_count = max(len(snapshot.observed_states) for snapshot in run[-1])
            check_env_study_memory(problems[0], config, state_count)
            runs.append(run)
        return runs


def _execute_run(
    simulators: Mapping[int, EnvProblem], config: LearnerConfig, checkpoints: Sequence[int], run_index: int
) -> RunSnapshots:
    snapshots: RunSnapshots = [[] for _ in checkpoints]

    def store_snapshot(checkpoint_index: int, snapshot: Snapshot) -> None:
        snapshots[checkpoint_index].append(snapshot)

    run_learners(
        simulators, replace(config, runs=range(run_index, run_index + 1)), checkpoints, store_snapshot
    )
    return snapshots


def _accumulate_snapshots(
    config: StudyConfig, runs: Sequence[RunSnapshots], states: Sequence[Hashable], is_available: BoolArray
) -> StudyAccumulator:
    metrics_config = make_metrics_config(config, np.arange(len(states)), int(is_available.sum()))
    accumulator = StudyAccumulator(metrics_config)
    metrics = RunGroupMetrics(accumulator, config.runs)
    aligner = _SnapshotAligner(config.methods, states, is_available)
    for checkpoint_index in range(len(config.budget.checkpoints)):
        for learner_snapshots in zip(*(run[checkpoint_index] for run in runs), strict=True):
            metrics.record_snapshot(checkpoint_index, aligner.stack_runs(learner_snapshots))
    metrics.finalize_scores()
    return accumulator


class _SnapshotAligner:
    """Stacks single-run snapshots on one state axis. A state that a run never saw has its initial value."""

    def __init__(
        self, methods: Sequence[Method], states: Sequence[Hashable], is_available: BoolArray
    ) -> None:
        self._index_by_state = {state: index for index, state in enumerate(states)}
        self._is_available = is_available  # By state and action.
        self._action_count = is_available.shape[1]
        self._initial_values = np.array(
            [[method.get_initial_value(strip_action_mask(state)) for state in states] for method in methods],
            float,
        )

    def stack_runs(self, snapshots: Sequence[Snapshot]) -> Snapshot:
        """Return one snapshot of all runs, from the `snapshots` of one learner at one checkpoint."""
        method_indices = snapshots[0].method_indices
        initial_values = self._initial_values[method_indices]
        V = np.tile(initial_values, (len(snapshots), 1, 1))
        visit_counts = np.zeros((len(snapshots), len(self._index_by_state)), np.int64)
        state_indices = [self._get_state_indices(snapshot) for snapshot in snapshots]
        for run, snapshot in enumerate(snapshots):
            V[run][:, state_indices[run]] = snapshot.V[0]
            visit_counts[run, state_indices[run]] = snapshot.visit_counts[0]
        stacked = Snapshot(method_indices, V, visit_counts)

        totals = [snapshot.totals for snapshot in snapshots if snapshot.totals is not None]
        if totals:
            stacked = stacked._replace(
                totals=IntervalTotals._make(map(np.concatenate, zip(*totals, strict=True)))
            )
        action_values = [
            snapshot.action_values for snapshot in snapshots if snapshot.action_values is not None
        ]
        if action_values:
            stacked = stacked._replace(
                action_values=self._stack_action_values(action_values, state_indices, initial_values[0])
            )
        return stacked

    def _get_state_indices(self, snapshot: Snapshot) -> IntArray:
        return np.array([self._index_by_state[state] for state in snapshot.observed_states], np.int64)

    def _stack_action_values(
        self, runs: Sequence[ActionValues], state_indices: Sequence[IntArray], initial_values: FloatArray
    ) -> ActionValues:
        Q = np.tile(initial_values[:, None], (len(runs), 1, self._action_count))
        action_counts = np.zeros(Q.shape, np.int64)
        for run, values in enumerate(runs):
            Q[run, state_indices[run]] = values.Q.reshape(-1, self._action_count)
            action_counts[run, state_indices[run]] = values.action_counts.reshape(-1, self._action_count)
        return ActionValues(
            np.ascontiguousarray(Q[:, self._is_available]),
            np.ascontiguousarray(action_counts[:, self._is_available]),
        )


def _describe_problem(
    problem: EnvProblem, config: StudyConfig, states: Sequence[Hashable], is_available: BoolArray
) -> ProblemDescription:
    if config.is_control:
        advice = f"The methods are ranked by their {config.score_metric.description}."
    else:
        advice = "Errors cannot be measured. To see the estimates, use `by_state=True`."
    pairs = None
    if config.by_action:
        state_indices, action_indices = np.nonzero(is_available)
        pairs = StateActionPairs(
            state_index=state_indices,
            action_labels=pl.Series(problem.actions).gather(action_indices),
            optimal_values=np.nan,
        )
    return ProblemDescription(
        has_model=False,
        gamma=problem.gamma,
        can_terminate=False,
        state_labels=make_distinct_state_labels(states),
        findings=(make_model_free_finding(problem, advice),),
        pairs=pairs,
    )
