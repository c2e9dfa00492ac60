"""Parallel execution of a study (a comparison of methods over independent runs) on a transition model.

A task is a range of runs that one worker executes. A task is divided into groups: the runs of a group have
their value tables in memory at the same time, and the compiled loops process them in the same calls.
The sampler interleaves `LANE_COUNT` runs, so it is fastest if a group's size is a multiple of `LANE_COUNT`.

The division depends only on the problem size, the run count, the run length and the checkpoint count, not on
the workers or the methods. The sums are thus always added in the same order, and results are bit-identical.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import pairwise

from stateworth import limits, progress
from stateworth.engine.learner import CompiledProblem, compile_problem, run_learners
from stateworth.engine.learner_records import LearnerConfig, Snapshot
from stateworth.engine.model_learners import MAX_ENTRIES_PER_LEARNER
from stateworth.engine.rollout import LANE_COUNT
from stateworth.exact.batch_evaluation import evaluate_deterministic_policies
from stateworth.problems.mdp import Problem
from stateworth.progress import ignore_progress
from stateworth.runtime.parallel import map_ordered, resolve_worker_count
from stateworth.studies.accumulators import MetricsConfig, RunGroupMetrics, StudyAccumulator
from stateworth.studies.budget import Budget
from stateworth.studies.config import StudyConfig
lazy from stateworth.engine.linear.feature_maps import FeatureMap

# Changing the size of tasks or of groups changes the order of summation, and so the rounding of results.
_TARGET_STEPS_PER_TASK = 8_000_000
_ASSUMED_STEPS_PER_EPISODE = 10
_MAX_TASK_COUNT = 1024

_TARGET_ENTRIES_PER_GROUP = 2**18  # Value-table entries of one method, over all runs of a group.
_MIN_ENTRIES_PER_RUN = 64  # Bounds the number of runs in a group when the value tables are small.
# A group buffers one error or return for each run and checkpoint. To limit that buffer, this many checkpoints
# count as one value-table entry.
_CHECKPOINTS_PER_ENTRY = 16
# A group with large tables is enlarged toward `LANE_COUNT` runs, but only while the tables of this many
# methods fit in `MAX_ENTRIES_PER_LEARNER`.
_MIN_METHODS_PER_LEARNER = 4

# By default, the threads together use at most this fraction of the machine's memory, by these estimates.
_MAX_MEMORY_FRACTION = 0.04
_THREAD_BYTES_PER_TRANSITION = 100
_THREAD_BYTES_PER_ACCUMULATOR_ENTRY = 16  # For each combination of checkpoint, method and evaluated state.


@dataclass(frozen=True)
class StudyTask:
    """A picklable callable that executes a range of runs in a worker, and returns their statistics."""

    compiled_problems: Sequence[CompiledProblem] = field(repr=False)  # in the order in which they take effect
    learner_config: LearnerConfig
    metrics_config: MetricsConfig
    budget: Budget

    def __call__(self, runs: range) -> StudyAccumulator:
        accumulator = StudyAccumulator(self.metrics_config)
        simulators = dict(zip((0, *self.budget.change_counts), self.compiled_problems, strict=True))
        group_count = math.ceil(len(runs) / self._compute_group_size())
        for group_runs in _split_runs(runs, group_count):
            metrics = RunGroupMetrics(accumulator, group_runs)
            group_config = replace(self.learner_config, runs=group_runs)
            run_learners(
                simulators, group_config, self.budget.checkpoints, partial(self._record_snapshot, metrics)
            )
            metrics.finalize_scores()
        return accumulator

    def _compute_group_size(self) -> int:
        """Return the maximum number of runs in a group."""
        table_size = self.compiled_problems[0].table_size
        checkpoint_entries = len(self.budget.checkpoints) // _CHECKPOINTS_PER_ENTRY
        entries_per_run = max(table_size, checkpoint_entries, _MIN_ENTRIES_PER_RUN)
        preferred_run_count = _TARGET_ENTRIES_PER_GROUP // entries_per_run
        max_runs_per_learner = MAX_ENTRIES_PER_LEARNER // _MIN_METHODS_PER_LEARNER // table_size
        return max(preferred_run_count, min(LANE_COUNT, max_runs_per_learner), 1)

    def _record_snapshot(self, metrics: RunGroupMetrics, checkpoint_index: int, snapshot: Snapshot) -> None:
        metrics.record_snapshot(checkpoint_index, snapshot)
        if snapshot.greedy_actions is not None:
            problem = self.compiled_problems[self.metrics_config.problem_indices[checkpoint_index]].problem
            values, is_terminating = evaluate_deterministic_policies(problem, snapshot.greedy_actions)
            metrics.record_greedy_values(checkpoint_index, snapshot.method_indices[0], values, is_terminating)


def accumulate_runs(
    problems: Sequence[Problem],
    config: StudyConfig,
    metrics_config: MetricsConfig,
    feature_maps: Mapping[int, FeatureMap],
) -> StudyAccumulator:
    """Execute the runs of `config`, and return the statistics that `metrics_config` selects.

    Args:
        problems: The initial problem and one for each change, all with the same non-terminal states.
        config: The options of the study.
        metrics_config: Which statistics to accumulate.
        feature_maps: The features of each linear method, by its index in `config.methods`.
    """
    compiled_problems = [compile_problem(problem, config.is_control) for problem in problems]
    task_runs = list(_split_runs(config.runs, _compute_task_count(problems[0], config)))
    thread_count = config.worker_count or _compute_default_thread_count(
        compiled_problems[0], config, metrics_config
    )
    with progress.track_task("Learning", len(config.runs) * config.work_per_run) as report_progress:
        # A local thread reports progress while it runs. An executor's task may be in another process, so its
        # progress is reported here when it finishes.
        is_local = config.executor is None
        learner_config = config.make_learner_config(
            report_progress if is_local else ignore_progress, feature_maps
        )
        task = StudyTask(compiled_problems, learner_config, metrics_config, config.budget)

        def run_tasks() -> Iterator[StudyAccumulator]:
            accumulators = map_ordered(task, task_runs, thread_count, config.executor)
            for runs, accumulator in zip(task_runs, accumulators, strict=True):
                if not is_local:
                    report_progress(len(runs) * config.work_per_run)
                yield accumulator

        return reduce(StudyAccumulator.merge_statistics, run_tasks())


def _compute_task_count(problem: Problem, config: StudyConfig) -> int:
    """Return the smallest power of 2 that gives each task at most `_TARGET_STEPS_PER_TASK` estimated steps.

    The result is capped at `_MAX_TASK_COUNT`, and at ceil(run count / `LANE_COUNT`).
    """
    budget = config.budget
    learning_steps = budget.size * (1 if budget.unit == "steps" else _ASSUMED_STEPS_PER_EPISODE)
    evaluation_steps = len(problem.states) * len(budget.checkpoints)
    total_steps = len(config.runs) * (learning_steps + evaluation_steps)
    exponent = max(math.ceil(math.log2(total_steps / _TARGET_STEPS_PER_TASK)), 0)
    return min(2**exponent, _MAX_TASK_COUNT, math.ceil(len(config.runs) / LANE_COUNT))


def _compute_default_thread_count(
    compiled_problem: CompiledProblem, config: StudyConfig, metrics_config: MetricsConfig
) -> int:
    accumulator_entry_count = config.curve_point_count * len(metrics_config.evaluated_states)
    bytes_per_thread = (
        _THREAD_BYTES_PER_TRANSITION * len(compiled_problem.model.transitions)
        + _THREAD_BYTES_PER_ACCUMULATOR_ENTRY * accumulator_entry_count
    )
    max_thread_count = _MAX_MEMORY_FRACTION * limits.get_total_memory() / bytes_per_thread
    return max(int(min(resolve_worker_count(None), max_thread_count)), 1)


def _split_runs(runs: range, part_count: int) -> Iterator[range]:
    """Split `runs` into nearly equal parts, at multiples of `LANE_COUNT` if the parts are large enough."""
    alignment = LANE_COUNT if len(runs) >= part_count * LANE_COUNT else 1
    starts = [len(runs) * index // part_count // alignment * alignment for index in range(part_count)]
    return (runs[start:stop] for start, stop in pairwise([*starts, len(runs)]))
