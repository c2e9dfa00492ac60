"""The implementation of `compare` for games: learning curves of the points against an opponent."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise, product

import numpy as np
import polars as pl

from stateworth import progress
from stateworth.api.games import (
    build_settings,
    create_value_function,
    describe_opponent,
    diagnose_truncation,
    parse_match_length,
)
from stateworth.array_types import FloatArray
from stateworth.games.game import Game
from stateworth.games.matches import Strategy, StreamKeys, play_match
from stateworth.games.moves import select_best_moves
from stateworth.games.self_play import TrainingSettings, train_by_self_play
from stateworth.messages import format_count
from stateworth.methods.grid import MethodGrid
from stateworth.results.player import Player, resolve_strategy
from stateworth.results.study import Study
from stateworth.runtime.parallel import map_ordered
from stateworth.studies.accumulators import MomentSums, PairedScoreSums
from stateworth.studies.config import EPISODE_RETURN, StudyConfig, StudyTables
from stateworth.studies.metrics import Columns, TableBuilder, build_sweep_scores, compute_mean_columns
from stateworth.studies.parameter_sweeps import select_best_settings
from stateworth.studies.ranking import build_difference_table, compute_paired_differences, format_ranking

DEFAULT_MATCH_LENGTH = 500


def compare_on_game(
    game: Game,
    grids: Sequence[MethodGrid],
    config: StudyConfig,
    opponent: object,
    evaluation_episodes: object,
) -> Study:
    """Implement `compare`, which documents the arguments. `config.methods` is the expansion of `grids`."""
    match_length = parse_match_length(evaluation_episodes, DEFAULT_MATCH_LENGTH)
    config = replace(config, objective=EPISODE_RETURN)
    if callable(opponent) and not isinstance(opponent, Player):  # It might not be thread-safe.
        config = replace(config, worker_count=1)
    run_study = partial(_run_study, game, resolve_strategy("opponent", opponent, game), match_length)
    tables = run_study(config)
    sweeps = select_best_settings(grids, config, tables, rerun_study=run_study)
    return Study(
        command="compare",
        title=f"Method comparison on {game.name}: {config.budget}, {format_count(len(config.runs), 'run')}",
        summary=(
            *((*sweeps.summary, *tables.summary[:1]) if sweeps.summary else tables.summary),
            f"The return is the mean points in {match_length:,} games against {describe_opponent(opponent)}.",
        ),
        findings=tables.findings + sweeps.findings,
        table=tables.curves,
        budget=config.budget.unit,
        curves=tables.curves,
        measure=EPISODE_RETURN.column,
        build_state_table=None,
        differences=tables.differences,
        sweep=sweeps.table,
        runs=tables.run_table,
    )


def _run_study(game: Game, opponent: Strategy, match_length: int, config: StudyConfig) -> StudyTables:
    checkpoints = config.budget.checkpoints
    all_settings = [build_settings(game, method, config.budget.size) for method in config.methods]
    runs = list(product(all_settings, config.runs))
    with progress.track_task("Training", len(runs) * config.budget.size) as report_progress:
        is_remote = config.executor is not None
        report_games = progress.ignore_progress if is_remote else report_progress
        task = partial(
            _train_and_evaluate_run, game, opponent, match_length, checkpoints, config.seed, report_games
        )
        results = []
        for result in map_ordered(task, runs, config.worker_count, config.executor):
            report_progress(is_remote * config.budget.size)
            results.append(result)
    run_scores, truncated_counts = zip(*results, strict=True)
    scores = np.reshape(run_scores, (len(all_settings), len(config.runs), -1)).transpose(2, 0, 1)
    return _build_tables(config, scores)._replace(
        findings=tuple(diagnose_truncation(game, sum(truncated_counts)))
    )


def _train_and_evaluate_run(
    game: Game,
    opponent: Strategy,
    match_length: int,
    checkpoints: Sequence[int],
    seed: int,
    report_progress: progress.ProgressCallback,
    run: tuple[TrainingSettings, int],
) -> tuple[list[float], int]:
    """Return the mean points of one run at each checkpoint, and the number of truncated games."""
    settings, run_index = run
    keys = StreamKeys.from_seed(seed, run_index)
    value_function = create_value_function(game, settings, keys)
    scores, truncated_count = [], 0
    for start, stop in pairwise((0, *checkpoints)):
        train_by_self_play(value_function, settings, keys.training, range(start, stop), report_progress)
        points = play_match(
            game, partial(select_best_moves, value_function), opponent, keys.matches, match_length
        )
        scores.append(float(np.nan_to_num(points).mean()))
        truncated_count += int(np.isnan(points).sum())
    return scores, truncated_count


@np.errstate(all="ignore")  # One run has no variance.
def _build_tables(config: StudyConfig, scores: FloatArray) -> StudyTables:
    """Return the tables for `scores`, which is indexed by checkpoint, method and run."""
    run_count = len(config.runs)

    def compute_columns(values: FloatArray) -> Columns:
        sums = MomentSums(values.sum(axis=-1), np.square(values).sum(axis=-1))
        return compute_mean_columns(sums, run_count, EPISODE_RETURN)

    ones = np.ones_like(scores)
    factor_pairs = [(ones, ones), (scores, ones), (scores**2, ones), (scores, scores)]
    sums = PairedScoreSums(*(np.einsum("cir,cjr->cij", *factors) for factors in factor_pairs))
    mean_scores, curve_columns = scores.mean(axis=2), compute_columns(scores)
    differences = compute_paired_differences(sums, mean_scores)
    builder = TableBuilder(config.method_labels, config.budget)
    run_keys = pl.DataFrame({"run": config.runs})
    return StudyTables(
        score_metric=EPISODE_RETURN,
        curves=builder.build_table(curve_columns),
        sweep_scores=build_sweep_scores(config, curve_columns, compute_columns(scores.mean(axis=0))),
        differences=build_difference_table(config, differences, mean_scores),
        summary=format_ranking(config, differences, mean_scores),
        build_state_table=None,
        run_table=builder.build_table({EPISODE_RETURN.column: scores}, run_keys)
        if config.keep_runs
        else None,
    )
