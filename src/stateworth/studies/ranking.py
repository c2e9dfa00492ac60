"""Paired differences between the scores of methods, and the ranking that they support.

A run's score at a checkpoint is its value of the metric that ranks the methods, `StudyConfig.score_metric`.

Run r of every method uses the same random stream (common random numbers), so differences are taken run by
run. The ranking examines every pair of methods at every checkpoint, so the intervals have a Bonferroni
correction, which gives them 95% simultaneous coverage.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.array_types import FloatArray
from stateworth.messages import format_list
from stateworth.studies.accumulators import PairedScoreSums
from stateworth.studies.config import ScoreMetric, StudyConfig
from stateworth.studies.metrics import SIGNIFICANCE_LEVEL, TableBuilder, compute_half_width

_RELATIVE_ROUNDING_ERROR = 1e-9  # Scores that differ by less than this fraction are equal.
_MAX_METHODS_FOR_ALL_PAIRS = 16  # With more methods, the only baseline is the best at the last checkpoint.
_MAX_NAMED_METHODS = 4  # The number of method labels in a sentence about a tie.
_MAX_RANKING_COUNT = 8  # A summary with more rankings omits the rankings in the middle.
_RANKINGS_KEPT_AT_EACH_END = 3


class ScoreDifferences(NamedTuple):
    """By checkpoint, method i and method j: the score of i minus the score of j."""

    mean: FloatArray
    half_width: FloatArray  # of the confidence interval


class _CheckpointRange(NamedTuple):
    """Consecutive checkpoints at which the same methods are best."""

    best_labels: list[str]  # more than one label if the methods tie
    has_null_scores: bool  # whether any method has no score, and is therefore not ranked
    first: int  # the first checkpoint, in episodes or steps
    last: int  # the last checkpoint, inclusive


def compute_paired_differences(sums: PairedScoreSums, mean_scores: FloatArray) -> ScoreDifferences:
    """Return the paired t intervals for the differences between all methods.

    Args:
        sums: The sums over runs. For scores x and y, sum((x - y)^2) = sum(x^2) + sum(y^2) - 2 sum(x y).
        mean_scores: By checkpoint and method. A difference is NaN where either mean score is NaN.
    """
    total = sums.score - sums.score.swapaxes(1, 2)
    square_total = sums.squared_score + sums.squared_score.swapaxes(1, 2) - 2 * sums.score_product
    checkpoint_count, method_count = mean_scores.shape
    comparison_count = max(checkpoint_count * method_count * (method_count - 1) / 2, 1)
    half_width = compute_half_width(
        sums.run_count, total, square_total, SIGNIFICANCE_LEVEL / comparison_count
    )
    rounding_error = compute_exact_differences(mean_scores).half_width
    return ScoreDifferences(
        mean=np.where(np.isnan(rounding_error), np.nan, total / sums.run_count),
        half_width=np.maximum(half_width, rounding_error),
    )


def compute_exact_differences(scores: FloatArray) -> ScoreDifferences:
    """Return the pairwise differences of noise-free `scores`. The half-widths cover rounding error only."""
    left = scores[:, :, None]
    right = scores[:, None, :]
    return ScoreDifferences(mean=left - right, half_width=_RELATIVE_ROUNDING_ERROR * (abs(left) + abs(right)))


def find_best_index(scores: FloatArray, metric: ScoreMetric) -> int:
    """Return the index of the best of `scores` under `metric`. NaN ranks last."""
    oriented_scores = scores if metric.is_higher_better else -scores
    return int(np.argmax(np.nan_to_num(oriented_scores, nan=-np.inf)))


def build_difference_table(
    config: StudyConfig, differences: ScoreDifferences, mean_scores: FloatArray
) -> pl.DataFrame:
    """Return `differences` with one row for each ordered pair of distinct methods and each checkpoint.

    The column "difference" is the score of "method" minus the score of "against", the baseline method.
    """
    labels = config.method_labels
    if len(labels) <= _MAX_METHODS_FOR_ALL_PAIRS:
        baseline_indices = list(range(len(labels)))
    else:
        baseline_indices = [find_best_index(mean_scores[-1], config.score_metric)]
    mean = differences.mean[:, :, baseline_indices]
    half_width = differences.half_width[:, :, baseline_indices]
    columns = {"difference": mean, "low": mean - half_width, "high": mean + half_width}
    baselines = pl.DataFrame({"against": [labels[index] for index in baseline_indices]})
    table = TableBuilder(labels, config.budget).build_table(columns, baselines)
    table = table.filter(table["method"] != table["against"])
    return table["method", "against", config.budget.unit, *columns]


def format_ranking(
    config: StudyConfig, differences: ScoreDifferences, mean_scores: FloatArray
) -> tuple[str, ...]:
    """Describe which methods are best: first at the end of the study, and then at the earlier checkpoints.

    Args:
        config: The options of the study.
        differences: The intervals that decide whether a difference is significant.
        mean_scores: By checkpoint and method.

    Returns:
        One item for each range of checkpoints with the same best methods. With only one method, the item
        states its final score. The result is empty if there are no scores.
    """
    if len(config.methods) == 1:
        return _format_single_score(config, mean_scores[-1, 0])
    rankings = list(_format_checkpoint_ranges(config, _group_checkpoints(config, differences, mean_scores)))
    if not rankings:
        return ()
    if len(rankings) > _MAX_RANKING_COUNT:
        omitted = slice(_RANKINGS_KEPT_AT_EACH_END, -_RANKINGS_KEPT_AT_EACH_END)
        omitted_count = len(rankings[omitted])
        rankings[omitted] = [f"The ranking changes {omitted_count} more times. See the paired differences."]
    *earlier_rankings, final_ranking = rankings
    return (final_ranking, *earlier_rankings)


def _format_single_score(config: StudyConfig, score: float) -> tuple[str, ...]:
    if not np.isfinite(score):
        return ()
    (label,) = config.method_labels
    return (f"{label} has a mean {config.score_metric.description} of {score:.4g} after {config.budget}.",)


def _group_checkpoints(
    config: StudyConfig, differences: ScoreDifferences, mean_scores: FloatArray
) -> Iterator[_CheckpointRange]:
    """Yield the maximal ranges of checkpoints with the same best methods, omitting ranges with no scores."""

    def find_best_labels(checkpoint_index: int) -> list[str]:
        """Return the labels of the best method and of every method that is not significantly worse."""
        scores = mean_scores[checkpoint_index]
        best_index = find_best_index(scores, config.score_metric)
        difference = differences.mean[checkpoint_index, best_index]
        is_significant = abs(difference) > differences.half_width[checkpoint_index, best_index]
        is_best = np.isfinite(scores) & ~is_significant
        return [config.methods[index].label for index in np.flatnonzero(is_best).tolist()]

    checkpoints = config.budget.checkpoints
    has_nulls = np.isnan(mean_scores).any(axis=1).tolist()
    groups = groupby(range(len(checkpoints)), lambda index: (find_best_labels(index), has_nulls[index]))
    for (best_labels, has_null_scores), group in groups:
        indices = list(group)
        if best_labels:
            yield _CheckpointRange(
                best_labels, has_null_scores, first=checkpoints[indices[0]], last=checkpoints[indices[-1]]
            )


def _format_checkpoint_ranges(config: StudyConfig, ranges: Iterator[_CheckpointRange]) -> Iterator[str]:
    metric = config.score_metric
    best_score = f"the {'highest' if metric.is_higher_better else 'lowest'} mean {metric.description}"
    previous: _CheckpointRange | None = None  # the latest range that had a single best method
    for current in ranges:
        end = config.budget.format_amount(current.last)
        period = f"at {end}" if current.first == current.last else f"from {current.first:,} to {end}"
        if current.has_null_scores:
            period += ", among the methods that have a score in every run"
        if len(current.best_labels) > 1:
            tied_methods = _format_tied_methods(current.best_labels)
            yield f"{tied_methods} tie for {best_score} {period} (no significant difference)."
            continue
        text = f"{current.best_labels[0]} has {best_score} {period}."
        if (
            previous is not None
            and previous.best_labels != current.best_labels
            and not previous.has_null_scores
        ):
            start = config.budget.format_amount(current.first)
            text += f" It overtakes {previous.best_labels[0]} between {previous.last:,} and {start}."
        yield text
        previous = current


def _format_tied_methods(labels: Sequence[str]) -> str:
    if len(labels) <= _MAX_NAMED_METHODS:
        return f"{format_list(labels[:-1])} and {labels[-1]}"
    named_count = _MAX_NAMED_METHODS - 1
    return f"{format_list(labels[:named_count])} and {len(labels) - named_count} other methods"
