"""`compare`: run methods many times on one problem, and measure their learning curves."""

from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from stateworth import limits
from stateworth.api.arguments import record_arguments
from stateworth.api.backends import select_backend
from stateworth.api.changes import Changes, load_problem_sequence, parse_changes
from stateworth.api.game_options import select_game
from stateworth.api.problem import create_problem
from stateworth.errors import InputError
from stateworth.messages import format_count, truncate_repr
from stateworth.methods.base import Method
from stateworth.methods.catalog import parse_method_grid
from stateworth.methods.grid import MethodGrid
from stateworth.results.study import Study
from stateworth.runtime.parallel import TaskExecutor, resolve_worker_count
from stateworth.studies.budget import parse_budget
from stateworth.studies.config import StudyConfig, StudyTables, SweepScore
from stateworth.studies.parameter_sweeps import select_best_settings
from stateworth.tables.label_order import number_repeated_labels
from stateworth.validation import parse_choice, parse_int, parse_seed
lazy from stateworth.api.game_study import compare_on_game

_SWEEP_SCORES: tuple[SweepScore, ...] = ("final", "mean")


@record_arguments
def compare(
    problem: object,
    methods: object = ("mc", "td"),
    *,
    runs: int | range = 100,
    episodes: int | None = None,
    steps: int | None = None,
    at: int | str | Iterable[int] | None = None,
    policy: object = None,
    gamma: float | None = None,
    start: object = None,
    time_limit: int | None = None,
    changes: Changes | None = None,
    sweep_score: SweepScore = "final",
    by_state: bool = False,
    by_action: bool = False,
    exact: bool = False,
    keep_runs: bool = False,
    opponent: object = None,
    evaluation_episodes: int | None = None,
    seed: int = 0,
    workers: int | None = None,
    executor: TaskExecutor | None = None,
) -> Study:
    """Run each of `methods` many times on `problem`, and measure how well it has learned at each checkpoint.

    Prediction methods all learn from the same episodes, and are scored by their RMS error against the exact
    values. Control methods are scored by their mean return since the previous checkpoint, at the problem's
    discount. In a continuing task, they are scored by their reward per step. In a game, "td" and "mc" learn
    by self-play, and are scored by their points per game against `opponent`.

    Args:
        problem: Anything that `stateworth.problem` accepts, such as "slippery-grid" or "gym:Taxi-v4", or a
            game.
        methods: One method or an iterable of them, either all for prediction or all for control. Each is a
            method object, text such as "td:step=0.1", or an update rule. A parameter with several values, as
            in "td:step=0.1|0.2", is swept.
        runs: The number of independent runs, or a range of run indices. `range(38, 39)` repeats run 38.
        episodes: The number of episodes in a run. The default is 1,000.
        steps: The number of steps in a run, as an alternative to `episodes`.
        at: The checkpoints, in episodes or steps. A run stops at the last one. By default they are 1, 2, 5,
            10, ... from a hundredth of the budget, followed by the budget itself.
        policy: The policy that prediction methods evaluate, in place of the problem's own.
        gamma: The discount, from 0 to 1, in place of the problem's own.
        start: The initial state or its distribution, in place of the problem's own.
        time_limit: The number of steps after which an episode is truncated.
        changes: A mapping such as `{500: problem}`, or a list of its items. After that many episodes or
            steps, the problem is replaced by one with the same states and discount. A checkpoint is scored
            against the problem in force before it. `policy`, `gamma`, `start` and `time_limit` apply to
            every problem.
        sweep_score: What selects the best setting of a sweep: "final" for the score at the last checkpoint,
            or "mean" for the mean of the scores at all checkpoints.
        by_state: Whether the result's table has a row for each state, with percentiles over the runs.
        by_action: Whether it has a row for each state and action. This requires control methods.
        exact: Whether to compute the curves in closed form, without sampling. This supports first-visit Monte
            Carlo with the step size 1/n, and TD(0) with a constant step size.
        keep_runs: Whether to keep the metrics of each run, in the result's `runs`.
        opponent: For a game, the opponent at each checkpoint. See `train`.
        evaluation_episodes: The number of games against `opponent` at each checkpoint of each run. The
            default is 500.
        seed: The random seed. The results do not depend on `workers` or `executor`.
        workers: The number of threads. By default there is one for each core, as far as memory allows.
        executor: A `concurrent.futures` executor or a Dask client that executes the runs.

    Returns:
        The learning curves with 95% confidence intervals, the paired differences between the methods, and a
        summary of their ranking.

    Raises:
        InputError: If an argument is invalid, an episode may never end, or the study exceeds a limit.
    """
    game = select_game(
        problem,
        game_only={"opponent": opponent, "evaluation_episodes": evaluation_episodes},
        not_for_games={
            "steps": steps, "policy": policy, "gamma": gamma, "start": start, "time_limit": time_limit,
            "changes": changes, "by_state": by_state, "by_action": by_action, "exact": exact,
        },
    )  # fmt: skip
    grids = _parse_method_grids(methods)
    expanded_methods = _expand_method_grids(grids)
    _check_methods(expanded_methods, has_policy=policy is not None, by_action=by_action)
    source_by_count = parse_changes(changes)
    config = StudyConfig(
        methods=_make_labels_unique(expanded_methods),
        budget=parse_budget(episodes, steps, at, tuple(source_by_count)),
        runs=_parse_runs(runs),
        seed=parse_seed(seed),
        by_state=bool(by_state),
        by_action=bool(by_action),
        keep_runs=bool(keep_runs),
        sweep_score=parse_choice("sweep_score", sweep_score, _SWEEP_SCORES),
        worker_count=None if workers is None else resolve_worker_count(workers),
        executor=executor,
    )
    if config.sweep_score == "mean" and not any(grid.swept_values for grid in grids):
        raise InputError(
            "`sweep_score='mean'` requires a sweep: a method with several values, such as 'td:step=0.1|0.2'."
        )
    if game:
        return compare_on_game(game, grids, config, opponent, evaluation_episodes)
    problems = load_problem_sequence(
        [problem, *source_by_count.values()],
        lambda source: create_problem(
            source, config.seed, gamma=gamma, policy=policy, start=start, time_limit=time_limit
        ),
    )
    loaded_problem = problems[0]
    backend = select_backend(*problems)
    backend.check_config(config)

    run_study = backend.run_analytic_study if exact else backend.run_simulated_study
    tables = run_study(config)
    sweeps = select_best_settings(grids, config, tables, rerun_study=None if exact else run_study)

    # The ranking among many similar settings changes often, so a sweep reports only the final ranking.
    summary = (*sweeps.summary, *tables.summary[:1]) if sweeps.summary else tables.summary
    source = "exact curves" if exact else format_count(len(config.runs), "run")
    change_notes = [
        f"After {config.budget.format_amount(count)}, the problem changes to {changed_problem.name}."
        for count, changed_problem in zip(source_by_count, problems[1:], strict=True)
    ]
    problem_notes = dict.fromkeys(note for each in problems for note in each.notes)
    return Study(
        command="compare",
        title=f"Method comparison on {loaded_problem.name}: {config.budget}, {source}",
        summary=(*summary, *change_notes, *problem_notes),
        findings=tables.findings + sweeps.findings,
        table=_select_main_table(tables, config),
        budget=config.budget.unit,
        curves=tables.curves,
        measure=tables.score_metric.column,
        change_counts=config.budget.change_counts,
        build_state_table=tables.build_state_table,
        differences=tables.differences,
        sweep=sweeps.table,
        runs=tables.run_table,
        layout=loaded_problem.layout,
    )


def _parse_runs(runs: object) -> range:
    if not isinstance(runs, range):
        return range(parse_int("runs", runs, 1, limits.MAX_RUN_COUNT))
    if runs.step != 1 or not 0 <= runs.start < runs.stop <= limits.MAX_RUN_COUNT:
        raise InputError(
            "A range of `runs` must be non-empty, have the step 1, and hold indices from 0 to "
            f"{limits.MAX_RUN_COUNT - 1:,}, not {truncate_repr(runs)}."
        )
    return runs


def _parse_method_grids(methods: object) -> list[MethodGrid]:
    if np.iterable(methods) and not isinstance(methods, str):
        return [parse_method_grid(method) for method in methods]
    return [parse_method_grid(methods)]


def _expand_method_grids(grids: Sequence[MethodGrid]) -> list[Method]:
    methods: list[Method] = []
    for grid in grids:
        methods += grid.expand_sweep()
        if len(methods) > limits.MAX_METHOD_COUNT:
            raise InputError(
                f"A study can compare at most {limits.MAX_METHOD_COUNT:,} methods, counting each setting of "
                f"a sweep, but `methods` has at least {len(methods):,}. Split it into several studies."
            )
    return methods


def _check_methods(methods: Sequence[Method], has_policy: bool, by_action: bool) -> None:
    """Raise `InputError` unless `methods` are compatible with each other and with the other arguments."""
    if not methods:
        raise InputError("`methods` is empty, so there is no method to compare. Give one, such as 'td'.")
    first = methods[0]
    for method in methods:
        if method.is_log_only:
            raise InputError(
                f"{method.label} is a method for logs, which only estimate accepts. "
                "To compare batch estimators, use 'batch-td' and 'batch-mc'."
            )
        if method.is_control != first.is_control:
            raise InputError(
                f"{first.label} and {method.label} cannot be compared, because one is a prediction method "
                "and the other a control method. Run them in two studies."
            )
    if first.is_control and has_policy:
        raise InputError(
            f"{first.label} is a control method, which chooses its own actions and takes no policy. "
            "Omit `policy`."
        )
    if by_action and not first.is_control:
        raise InputError(
            f"`by_action=True` requires control methods, but {first.label} learns no action values. "
            "Use `by_state=True`, or a control method."
        )


def _make_labels_unique(methods: Sequence[Method]) -> list[Method]:
    """Return `methods` with " (2)", " (3)", ... appended to each repeated label."""
    labels = number_repeated_labels(method.label for method in methods)
    return [
        method if method.label == label else method.with_label(label)
        for method, label in zip(methods, labels, strict=True)
    ]


def _select_main_table(tables: StudyTables, config: StudyConfig) -> pl.DataFrame:
    if tables.action_table is not None:
        return tables.action_table
    if config.by_state and tables.build_state_table is not None:
        return tables.build_state_table()
    return tables.curves
