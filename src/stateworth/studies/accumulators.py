"""The sufficient statistics of a study: sums over runs, which workers compute and the caller merges.

A study compares methods over independent runs. A run's score at a checkpoint is its value of the metric that
ranks the methods, `StudyConfig.score_metric`. A group is a range of runs that a worker executes together.

To add a statistic, add a `_Sums` subclass to `StudyAccumulator`, update the sums in `RunGroupMetrics`, and
compute the table columns in `metrics`.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from stateworth import limits
from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.engine.learner_records import ActionValues, Snapshot
from stateworth.engine.tabular.control import IntervalTotals
from stateworth.runtime.jit import nonallocating_kernel
from stateworth.studies.config import (
    DISCOUNTED_RETURN,
    EPISODE_LENGTH,
    EPISODE_RETURN,
    REWARD_PER_STEP,
    RMS_ERROR,
    ScoreMetric,
    StudyConfig,
)

_MAX_DEFAULT_STATE_TABLE_ROWS = 200_000  # A larger table by state requires `by_state=True`.
_MAX_PERCENTILE_ESTIMATES = 25_000_000  # The number of individual estimates that are kept for percentiles.
_MIN_PERCENTILE_RUNS = 10


@dataclass(frozen=True, kw_only=True)
class MetricsConfig:
    """Which statistics to accumulate, and the values that errors are measured against."""

    checkpoint_count: int
    method_count: int
    evaluated_states: IntArray
    # By problem and evaluated state: the exact value, or 0 for control and environments. It is NaN for a
    # state that only the other problems of the study evaluate.
    reference_values: FloatArray
    problem_indices: list[int]  # per checkpoint: the row of `reference_values`
    metrics: tuple[ScoreMetric, ...]
    score_metric: ScoreMetric
    has_state_table: bool  # whether to accumulate `StateSums.squared_error` and `unvisited_count`
    pair_count: int  # the number of action values to accumulate; 0 for none
    percentile_runs: range  # the first runs of the study, whose individual estimates are kept
    keep_scores: bool
    divergence_threshold: float  # A run has diverged if its RMS error is NaN or at least this value.

    @property
    def checkpoint_reference_values(self) -> FloatArray:
        """`reference_values` by checkpoint, method and evaluated state. The method axis has length 1."""
        return self.reference_values[self.problem_indices, None]


def make_metrics_config(
    config: StudyConfig,
    evaluated_states: IntArray,
    pair_count: int,
    reference_values: FloatArray | None = None,
    divergence_threshold: float = limits.DIVERGENCE_THRESHOLD,
) -> MetricsConfig:
    """Return the `MetricsConfig` that selects the statistics for the tables of a study.

    Args:
        config: The options of the study.
        evaluated_states: The indices of the states to measure.
        pair_count: The number of state-action pairs in the problem.
        reference_values: See `MetricsConfig`. The default is 0 for every problem and state.
        divergence_threshold: The RMS error at which a run counts as diverged.
    """
    state_table_row_count = config.curve_point_count * max(len(evaluated_states), 1)
    percentile_run_count = max(_MAX_PERCENTILE_ESTIMATES // state_table_row_count, _MIN_PERCENTILE_RUNS)
    if reference_values is None:
        reference_values = np.zeros((len(config.budget.change_counts) + 1, len(evaluated_states)))
    return MetricsConfig(
        checkpoint_count=len(config.budget.checkpoints),
        method_count=len(config.methods),
        evaluated_states=evaluated_states,
        reference_values=reference_values,
        problem_indices=config.budget.problem_indices,
        metrics=config.metrics,
        score_metric=config.score_metric,
        has_state_table=config.by_state or state_table_row_count <= _MAX_DEFAULT_STATE_TABLE_ROWS,
        pair_count=pair_count if config.by_action else 0,
        percentile_runs=config.runs[:percentile_run_count] if config.by_state else range(0),
        keep_scores=config.keep_runs,
        divergence_threshold=divergence_threshold,
    )


class _Sums:
    """A record whose fields are all arrays of sums over runs."""

    def add_sums(self, other: Self) -> None:
        for name, array in vars(self).items():
            array += getattr(other, name)


@dataclass(frozen=True)
class StateSums(_Sums):
    """Sums by checkpoint, method and evaluated state. An error is an estimate minus its reference value."""

    error: FloatArray
    # Unless `MetricsConfig.has_state_table`, the state axis of the next two fields has length 0.
    squared_error: FloatArray
    unvisited_count: FloatArray


@dataclass(frozen=True)
class ActionSums(_Sums):
    """Sums by checkpoint, method and state-action pair."""

    value: FloatArray
    squared_value: FloatArray
    action_count: FloatArray  # since the previous checkpoint


@dataclass(frozen=True)
class MomentSums(_Sums):
    """The sums of a quantity and of its square. They are NaN if any run has no value or has diverged."""

    total: FloatArray
    square_total: FloatArray

    def add_runs(self, values: FloatArray) -> None:
        """Add `values`, whose last axis is the run."""
        # The summation order is that of `_add_pairwise_products`, so both give the same rounding error.
        ones = np.ones(values.shape[-1])
        self.total[...] += np.einsum("...r,r->...", values, ones)
        self.square_total[...] += np.einsum("...r,r->...", values * values, ones)


@dataclass(frozen=True)
class PairedScoreSums(_Sums):
    """Sums by checkpoint, method i and method j, over the runs in which both methods have a score.

    The diagonal, where i equals j, holds the sums of each method alone.
    """

    run_count: FloatArray
    score: FloatArray  # of method i
    squared_score: FloatArray  # of method i
    score_product: FloatArray  # of method i and method j


@dataclass(frozen=True)
class GreedyPolicySums(_Sums):
    """Sums by checkpoint and method, which describe the exact value of each run's greedy policy."""

    value: FloatArray  # NaN if the policy of any run has no value
    nonterminating_count: FloatArray


class StudyAccumulator:
    """The statistics of a set of runs, which are initially zero.

    Args:
        config: Which statistics to accumulate.
    """

    def __init__(self, config: MetricsConfig) -> None:
        def make_zeros(*trailing_shape: int) -> FloatArray:
            return np.zeros((config.checkpoint_count, config.method_count, *trailing_shape))

        state_count = len(config.evaluated_states)
        table_state_count = state_count if config.has_state_table else 0
        self.config = config
        self.state_sums = StateSums(
            error=make_zeros(state_count),
            squared_error=make_zeros(table_state_count),
            unvisited_count=make_zeros(table_state_count),
        )
        self.action_sums = ActionSums(
            value=make_zeros(config.pair_count),
            squared_value=make_zeros(config.pair_count),
            action_count=make_zeros(config.pair_count),
        )
        self.score_sums = PairedScoreSums(
            run_count=make_zeros(config.method_count),
            score=make_zeros(config.method_count),
            squared_score=make_zeros(config.method_count),
            score_product=make_zeros(config.method_count),
        )
        self.greedy_sums = GreedyPolicySums(value=make_zeros(), nonterminating_count=make_zeros())
        # By checkpoint and method.
        self.metric_sums = {metric: MomentSums(make_zeros(), make_zeros()) for metric in config.metrics}
        # By method: the sums of each run's mean score over the checkpoints.
        self.mean_score_sums = MomentSums(np.zeros(config.method_count), np.zeros(config.method_count))
        self.diverged_count = make_zeros()
        # Each list has one item for each group of runs.
        self.run_estimates: list[FloatArray] = []  # by checkpoint, method, run and evaluated state
        self.run_metrics: list[dict[ScoreMetric, FloatArray]] = []  # by checkpoint, method and run

    @np.errstate(all="ignore")  # The sums of diverged runs overflow.
    def merge_statistics(self, other: Self) -> Self:
        """Add the statistics of `other`, which must hold the runs that come next, and return `self`."""
        self.state_sums.add_sums(other.state_sums)
        self.action_sums.add_sums(other.action_sums)
        self.score_sums.add_sums(other.score_sums)
        self.greedy_sums.add_sums(other.greedy_sums)
        for metric, sums in self.metric_sums.items():
            sums.add_sums(other.metric_sums[metric])
        self.mean_score_sums.add_sums(other.mean_score_sums)
        self.diverged_count += other.diverged_count
        self.run_estimates += other.run_estimates
        self.run_metrics += other.run_metrics
        return self


class RunGroupMetrics:
    """Adds one group of runs to an accumulator. Record every snapshot, and then call `finalize_scores`.

    The scores of individual runs are buffered, because pairing them requires the scores of all methods.

    Args:
        accumulator: The statistics to add to.
        runs: The indices of the group's runs.
    """

    def __init__(self, accumulator: StudyAccumulator, runs: range) -> None:
        config = accumulator.config
        shape = (config.checkpoint_count, config.method_count)
        self._accumulator = accumulator
        self._percentile_run_count = len(range(runs.start, min(runs.stop, config.percentile_runs.stop)))
        self._estimates = np.empty((*shape, self._percentile_run_count, len(config.evaluated_states)))
        self._rms_errors = np.empty((*shape, len(runs)))
        self._run_metrics: dict[ScoreMetric, FloatArray] = {
            metric: self._rms_errors if metric == RMS_ERROR else np.empty_like(self._rms_errors)
            for metric in config.metrics
        }

    def record_snapshot(self, checkpoint_index: int, snapshot: Snapshot) -> None:
        """Record the estimates and the returns in `snapshot`, which was taken at `checkpoint_index`."""
        self._record_state_values(checkpoint_index, snapshot)
        method_index = snapshot.method_indices[0]
        if snapshot.totals is not None:
            for metric, values in _compute_control_metrics(snapshot.totals).items():
                self._run_metrics[metric][checkpoint_index, method_index] = values
        if snapshot.action_values is not None:
            self._record_action_values(checkpoint_index, method_index, snapshot.action_values)

    def record_greedy_values(
        self, checkpoint_index: int, method_index: int, values: FloatArray, is_terminating: BoolArray
    ) -> None:
        """Record the exact `values` of the runs' greedy policies, and whether each `is_terminating`."""
        sums = self._accumulator.greedy_sums
        sums.value[checkpoint_index, method_index] += values.sum()
        sums.nonterminating_count[checkpoint_index, method_index] += (~is_terminating).sum()

    @np.errstate(all="ignore")  # The scores of diverged runs overflow.
    def finalize_scores(self) -> None:
        """Add the buffered metrics of the runs to the accumulator."""
        accumulator = self._accumulator
        is_diverged = ~(self._rms_errors < accumulator.config.divergence_threshold)  # includes NaN
        accumulator.diverged_count += is_diverged.sum(axis=2)
        for metric, values in self._run_metrics.items():
            values[is_diverged] = np.nan
            accumulator.metric_sums[metric].add_runs(values)
        scores = self._run_metrics[accumulator.config.score_metric]
        accumulator.mean_score_sums.add_runs(scores.mean(axis=0))

        has_score = np.isfinite(scores)
        indicators = has_score.astype(float)
        masked_scores = np.where(has_score, scores, 0)
        sums = accumulator.score_sums
        _add_pairwise_products(sums.run_count, indicators, indicators)
        _add_pairwise_products(sums.score, masked_scores, indicators)
        _add_pairwise_products(sums.squared_score, masked_scores * masked_scores, indicators)
        _add_pairwise_products(sums.score_product, masked_scores, masked_scores)

        if self._estimates.size:
            accumulator.run_estimates.append(self._estimates)
        if accumulator.config.keep_scores:
            accumulator.run_metrics.append(self._run_metrics)

    def _record_state_values(self, checkpoint_index: int, snapshot: Snapshot) -> None:
        config = self._accumulator.config
        sums = self._accumulator.state_sums
        _accumulate_errors(
            snapshot.V,
            snapshot.visit_counts,
            snapshot.method_indices,
            config.evaluated_states,
            config.reference_values[config.problem_indices[checkpoint_index]],
            self._rms_errors[checkpoint_index],
            sums.error[checkpoint_index],
            sums.squared_error[checkpoint_index],
            sums.unvisited_count[checkpoint_index],
        )
        if self._percentile_run_count:
            estimates = snapshot.V[: self._percentile_run_count, :, config.evaluated_states]
            self._estimates[checkpoint_index, snapshot.method_indices] = estimates.swapaxes(0, 1)

    @np.errstate(all="ignore")  # The values of diverged runs overflow.
    def _record_action_values(self, checkpoint_index: int, method_index: int, values: ActionValues) -> None:
        sums = self._accumulator.action_sums
        sums.value[checkpoint_index, method_index] += values.Q.sum(axis=0)
        sums.squared_value[checkpoint_index, method_index] += (values.Q**2).sum(axis=0)
        sums.action_count[checkpoint_index, method_index] += values.action_counts.sum(axis=0)


@np.errstate(invalid="ignore", divide="ignore")
def _compute_control_metrics(totals: IntervalTotals) -> dict[ScoreMetric, FloatArray]:
    """Return each run's metrics. The means over episodes are NaN for a run that finished no episode."""
    return {
        EPISODE_RETURN: totals.return_sum / totals.episode_count,
        DISCOUNTED_RETURN: totals.discounted_return_sum / totals.episode_count,
        EPISODE_LENGTH: totals.length_sum / totals.episode_count,
        REWARD_PER_STEP: totals.reward_sum / totals.step_count,
    }


def _add_pairwise_products(sums: FloatArray, left: FloatArray, right: FloatArray) -> None:
    """Add the sum over runs r of `left[c, i, r] * right[c, j, r]` to `sums[c, i, j]`."""
    # With `@`, the summation order, and so a method's rounding error, would depend on the number of methods.
    sums += np.einsum("cir,cjr->cij", left, right)


@nonallocating_kernel
def _accumulate_errors(
    V: FloatArray,
    visit_counts: IntArray,
    method_indices: IntArray,
    evaluated_states: IntArray,
    reference_values: FloatArray,
    rms_errors: FloatArray,
    error_sums: FloatArray,
    squared_error_sums: FloatArray,
    unvisited_counts: FloatArray,
) -> None:
    """Write `rms_errors`, by method and run. Add to the last three arrays, by method and evaluated state."""
    has_state_table = squared_error_sums.shape[1] > 0
    measured_state_count = 0
    for reference_value in reference_values:
        measured_state_count += not np.isnan(reference_value)
    for run in range(len(V)):
        for k in range(len(method_indices)):
            method_index = method_indices[k]
            estimates = V[run, k]
            method_error_sums = error_sums[method_index]
            method_squared_error_sums = squared_error_sums[method_index]
            method_unvisited_counts = unvisited_counts[method_index]
            total_squared_error = 0.0
            for index in range(len(evaluated_states)):
                state = np.uint64(evaluated_states[index])
                reference_value = reference_values[index]
                error = 0.0 if np.isnan(reference_value) else estimates[state] - reference_value
                total_squared_error += error * error
                method_error_sums[index] += error
                if has_state_table:
                    method_squared_error_sums[index] += error * error
                    method_unvisited_counts[index] += visit_counts[run, state] == 0
            rms_errors[method_index, run] = np.sqrt(total_squared_error / measured_state_count)
