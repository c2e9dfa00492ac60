"""Selection of the best setting in each parameter sweep.

A sweep is a method with several values for a parameter, and a setting is one combination of the values.
A setting's score is the mean over runs of the metric that ranks the methods, either at the last checkpoint or
averaged over all checkpoints.

The best of several noisy scores has selection bias, so the selected setting is scored again on independent
runs. The sweep table reports this second score in the column "fresh".
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.messages import format_estimate
from stateworth.methods.base import Method
from stateworth.methods.grid import MethodGrid
from stateworth.results.base import Finding
from stateworth.studies.config import StudyConfig, StudyTables
from stateworth.studies.ranking import find_best_index
from stateworth.tables.label_order import number_repeated_labels

type StudyRunner = Callable[[StudyConfig], StudyTables]

_RERUN_FINDING_PREFIX = "The best setting was scored again on independent runs."
_INTEGER_PARAMETERS = ("n", "hidden", "tilings", "tiles", "order", "groups")  # Other numbers are Float64.


class SweepResults(NamedTuple):
    """The outcome of all the sweeps in a study."""

    table: pl.DataFrame | None  # one row for each swept setting; None if nothing was swept
    summary: tuple[str, ...]  # one sentence for each sweep that has scores
    findings: tuple[Finding, ...] = ()  # those of the independent runs, unless the study already has them


class _Score(NamedTuple):
    """A method's mean score, and its confidence interval."""

    score: float | None
    low: float | None
    high: float | None


def select_best_settings(
    grids: Sequence[MethodGrid], config: StudyConfig, study: StudyTables, rerun_study: StudyRunner | None
) -> SweepResults:
    """Select the setting of each sweep that has the best score.

    Args:
        grids: The methods as the user listed them. `config.methods` is the concatenation of their expansions.
        config: The options of the study.
        study: The results of the study.
        rerun_study: Simulates a study, to score a selected setting again. None if `study` is exact.
    """
    if not any(grid.swept_values for grid in grids):
        return SweepResults(None, ())
    config = replace(config, objective=study.score_metric)  # The independent runs must use the same metric.
    findings: list[Finding] = []
    tables = []
    summary = []
    stop = 0
    for grid, label in zip(grids, number_repeated_labels(grid.label for grid in grids), strict=True):
        start = stop
        stop += len(grid.expand_sweep())
        if not grid.swept_values:
            continue
        scores = study.sweep_scores[start:stop]
        best_index = find_best_index(scores["score"].to_numpy(), config.score_metric)
        best_score = _get_score(scores, best_index)
        if best_score.score is not None:
            best_method = config.methods[start + best_index]
            if rerun_study is not None:
                rerun = rerun_study(_make_rerun_config(best_method, config))
                best_score = _get_score(rerun.sweep_scores, 0)
                findings += [
                    replace(finding, message=f"{_RERUN_FINDING_PREFIX} {finding.message}")
                    for finding in rerun.findings
                    if finding not in study.findings
                ]
            summary.append(_format_best_setting(best_method, best_score, config, rerun_study is not None))
        tables.append(_build_sweep_table(replace(grid, label=label), scores, best_index, best_score))
    return SweepResults(pl.concat(tables, how="diagonal_relaxed"), tuple(summary), tuple(findings))


def _get_score(scores: pl.DataFrame, row_index: int) -> _Score:
    return _Score(**scores.drop("method").row(row_index, named=True))


def _make_rerun_config(method: Method, config: StudyConfig) -> StudyConfig:
    """Return the study of `method` on as many new runs, whose indices start at `config.runs.stop`."""
    next_runs = range(config.runs.stop, config.runs.stop + len(config.runs))
    return replace(config, methods=[method], runs=next_runs, by_state=False, by_action=False, keep_runs=False)


def _format_best_setting(method: Method, score: _Score, config: StudyConfig, is_rerun: bool) -> str:
    estimate = format_estimate(score.score, score.low, score.high)
    source = " on independent runs" if is_rerun else ""
    period = " over all checkpoints" if config.sweep_score == "mean" else ""
    return (
        f"{method.label} is the best setting of its sweep. "
        f"Its mean {config.score_metric.description}{period}{source} is {estimate}."
    )


def _build_sweep_table(
    grid: MethodGrid, scores: pl.DataFrame, best_index: int, best_score: _Score
) -> pl.DataFrame:
    """Return the `scores` of the settings of `grid`. The best row has `best_score` in its "fresh" columns."""
    settings = pl.DataFrame(list(product(*grid.swept_values.values())), list(grid.swept_values), orient="row")
    parameter_columns = [_cast_parameter_column(column) for column in settings]
    is_best = pl.lit(pl.Series(np.arange(scores.height) == best_index)) & pl.col("score").is_not_null()

    def fill_best_row(value: float | None) -> pl.Expr:
        return pl.when("best").then(pl.lit(value, pl.Float64))

    return scores.select(
        pl.lit(grid.label).alias("sweep"), "method", *parameter_columns, "score", "low", "high", best=is_best
    ).with_columns(
        fresh=fill_best_row(best_score.score),
        fresh_low=fill_best_row(best_score.low),
        fresh_high=fill_best_row(best_score.high),
    )


def _cast_parameter_column(texts: pl.Series) -> pl.Series:
    """Return `texts` cast to a numeric type, or unchanged if any value is not a number."""
    numbers = texts.cast(pl.Float64, strict=False)
    if numbers.has_nulls():
        return texts
    return numbers.cast(pl.Int64) if texts.name in _INTEGER_PARAMETERS else numbers
