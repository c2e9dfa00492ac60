"""The columns of the tables of a study (a comparison of methods), computed from its sums over runs.

A run's score at a checkpoint is its value of the metric that ranks the methods, `StudyConfig.score_metric`.
Arrays are indexed by checkpoint and method, and then by state or state-action pair where they have one.
A statistic that is undefined is NaN, which becomes null in a table.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
lazy from scipy.special import stdtrit

from stateworth.array_types import FloatArray, IntArray
from stateworth.exact.variance_bound import compute_variance_bound
from stateworth.problems.mdp import Problem
from stateworth.studies.accumulators import MomentSums, StudyAccumulator
from stateworth.studies.budget import Budget
from stateworth.studies.config import ScoreMetric, StudyConfig

type Columns = dict[str, FloatArray | IntArray | float]

SIGNIFICANCE_LEVEL = 0.05  # Intervals have 95% confidence.


@dataclass(frozen=True)
class TableBuilder:
    """Converts arrays that are indexed by checkpoint and method to tables in long format."""

    method_labels: Sequence[str]
    budget: Budget

    def build_table(
        self, columns: Mapping[str, FloatArray | IntArray | float], keys: pl.DataFrame | None = None
    ) -> pl.DataFrame:
        """Return a table that is ordered by method, then by checkpoint, then by the rows of `keys`.

        Args:
            columns: The values of each column, which are broadcast. Non-finite values become null.
            keys: The key columns of the arrays' third axis, with one row for each index. None for 2-D arrays.
        """
        checkpoint_count = len(self.budget.checkpoints)
        method_count = len(self.method_labels)
        key_count = 1 if keys is None else keys.height
        row_indices = np.indices((method_count, checkpoint_count, key_count), np.int32)
        method_index, checkpoint_index, key_index = row_indices.reshape(3, -1)
        table: dict[str, pl.Series | FloatArray | IntArray] = {
            "method": pl.Series(self.method_labels).gather(method_index),
            self.budget.unit: np.array(self.budget.checkpoints)[checkpoint_index],
        }
        if keys is not None:
            table |= keys[key_index].to_dict()
        for name, values in columns.items():
            array = np.atleast_3d(values) if keys is None else np.asarray(values)
            array = np.broadcast_to(array, (checkpoint_count, method_count, key_count))
            column = array.swapaxes(0, 1).ravel()
            table[name] = (
                column if column.dtype.kind == "i" else np.where(np.isfinite(column), column, np.nan)
            )
        return pl.DataFrame(table, nan_to_null=True)


def compute_sample_variance(
    count: int | FloatArray, total: FloatArray, square_total: FloatArray
) -> FloatArray:
    """Return (sum(x^2) - sum(x)^2 / n) / (n - 1) for samples of size `count`, or NaN where n < 2."""
    return np.maximum(square_total - total**2 / count, 0) / np.where(count > 1, count - 1, np.nan)


def compute_half_width(
    count: int | FloatArray,
    total: FloatArray,
    square_total: FloatArray,
    significance_level: float = SIGNIFICANCE_LEVEL,
) -> FloatArray:
    """Return the half-width of Student's t interval for a mean: t(1 - a / 2, n - 1) * s / sqrt(n).

    Args:
        count: The sample size n.
        total: The sum of the sample.
        square_total: The sum of the squared values.
        significance_level: The probability a that the interval misses the mean.
    """
    distinct_counts, inverse_indices = np.unique(count, return_inverse=True)  # The quantile function is slow.
    t_quantile = stdtrit(distinct_counts - 1, 1 - significance_level / 2)[inverse_indices]
    return t_quantile * np.sqrt(compute_sample_variance(count, total, square_total) / count)


def get_method_diagonal(paired_sums: FloatArray) -> FloatArray:
    """Return `paired_sums[c, i, i]`, the unpaired sums of method i, from a field of `PairedScoreSums`."""
    return np.diagonal(paired_sums, axis1=1, axis2=2)


def compute_mean_columns(sums: MomentSums, run_count: int, metric: ScoreMetric) -> Columns:
    """Return the mean over runs and its confidence interval, named after `metric`.

    They are NaN where any run has no value, because the remaining runs are a biased sample.
    """
    mean = sums.total / run_count
    half_width = compute_half_width(run_count, sums.total, sums.square_total)
    low = np.maximum(mean - half_width, 0) if metric.is_nonnegative else mean - half_width
    return {metric.column: mean, f"{metric.column}_low": low, f"{metric.column}_high": mean + half_width}


def build_sweep_scores(config: StudyConfig, curve_columns: Columns, mean_columns: Columns) -> pl.DataFrame:
    """Return the table `StudyTables.sweep_scores`.

    Args:
        config: The options of the study.
        curve_columns: The score and its confidence limits, by checkpoint and method.
        mean_columns: The same columns by method, for the mean of the score over the checkpoints.
    """
    column = config.score_metric.column
    names = {"score": column, "low": f"{column}_low", "high": f"{column}_high"}
    columns = mean_columns if config.sweep_score == "mean" else curve_columns
    scores = {name: np.atleast_2d(columns[source])[-1] for name, source in names.items()}
    return pl.DataFrame({"method": config.method_labels, **scores}, nan_to_null=True)


def compute_bias_variance_columns(accumulator: StudyAccumulator, run_count: int) -> Columns:
    """Return the bias and the standard deviation across runs, each as a root mean square over states.

    The mean error of n runs has the sampling variance sd^2 / n, so the unbiased estimate of the squared bias
    is (mean error)^2 - sd^2 / n.
    """
    error_sums = accumulator.state_sums.error
    config = accumulator.config
    state_count = np.isfinite(config.reference_values).sum(axis=1)[config.problem_indices, None]
    squared_mean_error = np.einsum("cms,cms->cm", error_sums, error_sums) / state_count / run_count**2
    # A run's score is its RMS error, so this is the mean over states of the sum of squared errors.
    squared_error_sum = get_method_diagonal(accumulator.score_sums.squared_score)
    rms_error_sum = run_count * np.sqrt(squared_mean_error)  # the RMS over states of `error_sums`
    variance = _mask_diverged(
        accumulator, compute_sample_variance(run_count, rms_error_sum, squared_error_sum)
    )
    squared_bias = np.maximum(squared_mean_error - variance / run_count, 0)
    return {"bias": np.sqrt(squared_bias), "sd": np.sqrt(variance)}


def compute_greedy_policy_columns(accumulator: StudyAccumulator, run_count: int) -> Columns:
    """Return the mean exact value of the runs' greedy policies, and the non-terminating count."""
    sums = accumulator.greedy_sums
    return {
        "greedy_value": _mask_diverged(accumulator, sums.value / run_count),
        "never_ends": sums.nonterminating_count.astype(np.int64),
    }


def compute_state_columns(
    accumulator: StudyAccumulator, run_count: int, exact_values: FloatArray | float
) -> Columns:
    """Return `exact_values`, and the mean, sd and percentiles over runs of each state's estimate."""
    sums = accumulator.state_sums
    reference_values = accumulator.config.checkpoint_reference_values
    columns: Columns = {
        "exact": exact_values,
        "mean": reference_values + sums.error / run_count,
        "sd": np.sqrt(compute_sample_variance(run_count, sums.error, sums.squared_error)),
    }
    if accumulator.run_estimates:
        estimates = np.concatenate(accumulator.run_estimates, axis=2)
        columns["p10"], columns["p90"] = np.percentile(estimates, [10, 90], axis=2)
    columns["unvisited"] = sums.unvisited_count / run_count
    return {name: np.where(np.isnan(reference_values), np.nan, values) for name, values in columns.items()}


def compute_action_columns(
    accumulator: StudyAccumulator, run_count: int, exact_values: FloatArray | float, pair_state: IntArray
) -> Columns:
    """Return the mean and sd over runs of each action value, and how often the action was taken.

    Args:
        accumulator: The sums of all runs.
        run_count: The number of runs.
        exact_values: The optimal value of each state-action pair.
        pair_state: The state index of each pair, in non-decreasing order.

    Returns:
        Columns in which "taken" is the mean count per run since the previous checkpoint, and "share" is that
        count as a fraction of the state's visits.
    """
    sums = accumulator.action_sums
    _, first_pair_indices, state_indices = np.unique(pair_state, return_index=True, return_inverse=True)
    state_visit_counts = np.add.reduceat(sums.action_count, first_pair_indices, axis=2)
    return {
        "exact": exact_values,
        "mean": sums.value / run_count,
        "sd": np.sqrt(compute_sample_variance(run_count, sums.value, sums.squared_value)),
        "taken": sums.action_count / run_count,
        "share": sums.action_count / state_visit_counts[..., state_indices],
    }


def _mask_diverged(accumulator: StudyAccumulator, values: FloatArray) -> FloatArray:
    """Return `values` with NaN where any run diverged, since the other runs are a biased sample."""
    return np.where(accumulator.diverged_count, np.nan, values)


class ErrorFloor(NamedTuple):
    """The asymptotic lower bound on the error of any prediction method. NaN where it is unknown."""

    rms: FloatArray | float = np.nan  # by checkpoint: the root mean square of `state_sd` over states
    state_sd: FloatArray | float = np.nan  # by checkpoint and state: the standard deviation of batch TD
    td_gain: FloatArray | float = (
        np.nan
    )  # by checkpoint and state: Var(first-visit Monte Carlo) / Var(batch TD)

    @property
    def state_columns(self) -> Columns:
        return {"floor": self.state_sd, "td_gain": self.td_gain}


def compute_error_floor(problem: Problem, budget: Budget, states: IntArray) -> ErrorFloor:
    """Return the error floor of `states` at the checkpoints of `budget`.

    After n episodes, a state's variance is at least batch TD's asymptotic variance divided by n. The bound
    assumes a stationary problem, so it is NaN after a change of problem.
    """
    bound = compute_variance_bound(problem)
    if bound is None:
        return ErrorFloor()
    units_per_episode = bound.mean_episode_length if budget.unit == "steps" else 1
    episode_counts = np.array(budget.checkpoints) / units_per_episode
    is_stationary = np.array(budget.problem_indices)[:, None, None] == 0
    td_variance, mc_variance = np.full((2, len(problem.states)), np.nan)
    td_variance[problem.nonterminal_states] = bound.td_variance
    mc_variance[problem.nonterminal_states] = bound.mc_variance
    variance = td_variance[states] / episode_counts[:, None, None]
    with np.errstate(all="ignore"):
        state_sd = np.where(is_stationary, np.sqrt(variance), np.nan)
        td_gain = np.where(is_stationary, (mc_variance / td_variance)[states], np.nan)
    # An unreachable state has a variance of NaN, and contributes 0.
    mean_variance = np.nan_to_num(variance).sum(axis=2) / np.isin(states, problem.nonterminal_states).sum()
    rms = np.where(is_stationary[..., 0], np.sqrt(mean_variance), np.nan)
    return ErrorFloor(rms=rms, state_sd=state_sd, td_gain=td_gain)
