"""The tables of a simulated study (a comparison of methods), built from the statistics of its runs.

Both `model_study` and `env_study` call this module. A finding is a diagnostic that is attached to a result.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.array_types import FloatArray, IntArray
from stateworth.results.base import Finding
from stateworth.studies import metrics, ranking
from stateworth.studies.accumulators import StudyAccumulator
from stateworth.studies.config import StudyConfig, StudyTables
from stateworth.studies.findings import diagnose_runs
from stateworth.studies.metrics import Columns, ErrorFloor, TableBuilder

_COLUMNS_REQUIRING_MODEL = ("rms", "rms_low", "rms_high", "bias", "greedy_value", "never_ends")


class StateActionPairs(NamedTuple):
    """The state-action pairs that form the rows of `StudyTables.action_table`."""

    state_index: IntArray  # into `ProblemDescription.state_labels`
    action_labels: pl.Series
    optimal_values: FloatArray | float  # by checkpoint, method (length 1) and pair; NaN if unknown


@dataclass(frozen=True, kw_only=True)
class ProblemDescription:
    """The properties of a problem that a study's tables and findings need. It must be picklable."""

    has_model: bool
    gamma: float
    can_terminate: bool  # whether a terminating transition is known to exist
    state_labels: pl.Series  # per evaluated state
    findings: tuple[Finding, ...]
    error_floor: ErrorFloor = field(default_factory=ErrorFloor)  # for prediction
    # For control on a model: solves for the optimal values, by checkpoint, method (length 1) and state.
    compute_optimal_values: Callable[[], FloatArray | float] | None = None
    pairs: StateActionPairs | None = None  # if a table by action was requested


def build_study_tables(
    config: StudyConfig, accumulator: StudyAccumulator, description: ProblemDescription
) -> StudyTables:
    """Return the tables, the summary and the findings of a simulated study.

    Undefined statistics arise as NaN, so the caller must suppress NumPy's floating-point warnings.

    Args:
        config: The options of the study.
        accumulator: The statistics of all the runs.
        description: The labels and the exact values of the problem.
    """
    builder = TableBuilder(config.method_labels, config.budget)
    curve_columns = _compute_curve_columns(config, accumulator, description)
    mean_scores = np.asarray(curve_columns[config.score_metric.column])
    differences = ranking.compute_paired_differences(accumulator.score_sums, mean_scores)
    # The result stores this partial and must be picklable, so it excludes `config`, which holds the executor.
    build_state_table = partial(
        _build_state_table, builder, accumulator, description, len(config.runs), config.is_control
    )
    mean_columns = metrics.compute_mean_columns(
        accumulator.mean_score_sums, len(config.runs), config.score_metric
    )
    return StudyTables(
        score_metric=config.score_metric,
        sweep_scores=metrics.build_sweep_scores(
            config, curve_columns, _mask_model_columns(mean_columns, description)
        ),
        curves=builder.build_table(curve_columns),
        differences=ranking.build_difference_table(config, differences, mean_scores),
        summary=ranking.format_ranking(config, differences, mean_scores),
        build_state_table=build_state_table if accumulator.config.has_state_table else None,
        findings=(
            *description.findings,
            *diagnose_runs(config, accumulator, description.gamma, description.can_terminate),
        ),
        action_table=_build_action_table(builder, accumulator, description, len(config.runs)),
        run_table=_build_run_table(builder, accumulator, description, config) if config.keep_runs else None,
    )


def _compute_curve_columns(
    config: StudyConfig, accumulator: StudyAccumulator, description: ProblemDescription
) -> Columns:
    run_count = len(config.runs)
    columns, *other_metric_columns = (
        metrics.compute_mean_columns(sums, run_count, metric)
        for metric, sums in accumulator.metric_sums.items()
    )
    if config.is_control:
        columns |= metrics.compute_greedy_policy_columns(accumulator, run_count)
    else:
        columns |= metrics.compute_bias_variance_columns(accumulator, run_count)
        columns["floor"] = description.error_floor.rms
    for metric_columns in other_metric_columns:
        columns |= metric_columns
    return _mask_model_columns(columns, description)


def _mask_model_columns(columns: Columns, description: ProblemDescription) -> Columns:
    """Return `columns`, with NaN in those that require a transition model if the problem has none."""
    unavailable_names = () if description.has_model else columns.keys() & _COLUMNS_REQUIRING_MODEL
    return columns | {name: np.full_like(columns[name], np.nan, float) for name in unavailable_names}


@np.errstate(all="ignore")
def _build_state_table(
    builder: TableBuilder,
    accumulator: StudyAccumulator,
    description: ProblemDescription,
    run_count: int,
    is_control: bool,
) -> pl.DataFrame:
    if description.compute_optimal_values is not None:
        exact_values = description.compute_optimal_values()
    else:
        exact_values = accumulator.config.checkpoint_reference_values if description.has_model else np.nan
    columns = metrics.compute_state_columns(accumulator, run_count, exact_values)
    if not is_control:
        columns |= description.error_floor.state_columns
    return builder.build_table(columns, pl.DataFrame({"state": description.state_labels}))


def _build_action_table(
    builder: TableBuilder, accumulator: StudyAccumulator, description: ProblemDescription, run_count: int
) -> pl.DataFrame | None:
    pairs = description.pairs
    if pairs is None:
        return None
    columns = metrics.compute_action_columns(accumulator, run_count, pairs.optimal_values, pairs.state_index)
    keys = {"state": description.state_labels.gather(pairs.state_index), "action": pairs.action_labels}
    return builder.build_table(columns, pl.DataFrame(keys))


def _build_run_table(
    builder: TableBuilder, accumulator: StudyAccumulator, description: ProblemDescription, config: StudyConfig
) -> pl.DataFrame:
    columns: Columns = {
        metric.column: np.concatenate([group[metric] for group in accumulator.run_metrics], axis=2)
        for metric in config.metrics
    }
    return builder.build_table(_mask_model_columns(columns, description), pl.DataFrame({"run": config.runs}))
