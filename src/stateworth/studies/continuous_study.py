"""A simulated study (a comparison of control methods over independent runs) on continuous states.

A group is a range of runs that one worker executes together. Its size does not depend on the workers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from stateworth import progress
from stateworth.engine.learner import run_learners, runs_compiled
from stateworth.engine.learner_records import LearnerConfig, Snapshot
from stateworth.problems.mdp import EnvProblem
from stateworth.runtime.parallel import map_ordered, resolve_worker_count
from stateworth.studies.accumulators import RunGroupMetrics, StudyAccumulator, make_metrics_config
from stateworth.studies.config import StudyConfig, StudyTables
from stateworth.studies.continuous_setup import (
    build_continuous_features,
    make_empty_probe,
    probe_problem,
    with_default_features,
)
from stateworth.studies.simulated import ProblemDescription, build_study_tables

_MAX_RUNS_PER_GROUP = 16
_MAX_WEIGHTS_PER_GROUP = 2**22


@np.errstate(all="ignore")  # Diverged runs overflow, and undefined statistics are NaN.
def run_continuous_study(problems: Sequence[EnvProblem], config: StudyConfig) -> StudyTables:
    """Execute the runs of `config`, and return the study's tables.

    Args:
        problems: The initial problem, followed by one for each of `config.budget.change_counts`.
        config: The options of the study.
    """
    problem = problems[0]
    config = replace(config, methods=[with_default_features(method) for method in config.methods])
    is_compiled = all(runs_compiled(problem, method) for method in config.methods)
    probe = make_empty_probe(problem) if is_compiled else probe_problem(problem, config.seed)
    feature_maps = dict(enumerate(build_continuous_features(method, probe) for method in config.methods))
    group_size, thread_count = 1, 1  # Stepping an environment from Python holds the GIL.
    if is_compiled:
        weight_count = len(problem.actions) * max(each.basis.feature_count for each in feature_maps.values())
        group_size = min(max(_MAX_WEIGHTS_PER_GROUP // weight_count, 1), _MAX_RUNS_PER_GROUP)
        thread_count = resolve_worker_count(config.worker_count)
    groups = [config.runs[start : start + group_size] for start in range(0, len(config.runs), group_size)]
    simulators = dict(zip((0, *config.budget.change_counts), problems, strict=True))
    with progress.track_task("Learning", len(config.runs) * config.work_per_run) as report_progress:
        # An executor's task may be in another process, and cannot report progress.
        callback = report_progress if config.executor is None else progress.ignore_progress
        learner_config = config.make_learner_config(callback, feature_maps)
        task = partial(_execute_group, simulators, learner_config, config.budget.checkpoints)
        group_snapshots = list(map_ordered(task, groups, thread_count, config.executor))

    # The metric that ranks the methods is known only after the runs, so they are accumulated last.
    has_terminated = any(snapshot.has_terminated for group in group_snapshots for _, snapshot in group)
    config = config.with_objective(problem.gamma, is_continuing=not has_terminated)
    accumulator = StudyAccumulator(make_metrics_config(config, evaluated_states=np.arange(1), pair_count=0))
    for runs, snapshots in zip(groups, group_snapshots, strict=True):
        metrics = RunGroupMetrics(accumulator, runs)
        for checkpoint_index, snapshot in snapshots:
            metrics.record_snapshot(checkpoint_index, snapshot)
        metrics.finalize_scores()
    description = ProblemDescription(
        has_model=False, gamma=problem.gamma, can_terminate=False, state_labels=pl.Series([0]), findings=()
    )
    return build_study_tables(config, accumulator, description)._replace(build_state_table=None)


def _execute_group(
    simulators: Mapping[int, EnvProblem], config: LearnerConfig, checkpoints: Sequence[int], runs: range
) -> list[tuple[int, Snapshot]]:
    """Return each snapshot of `runs` with the index of its checkpoint."""
    snapshots: list[tuple[int, Snapshot]] = []
    run_learners(simulators, replace(config, runs=runs), checkpoints, lambda *pair: snapshots.append(pair))
    return snapshots
