"""Diagnostics of a fitted value function, and of its predictions."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from stateworth.estimation.calibration import MIN_EPISODE_COUNT
from stateworth.estimation.fitted.fitting import ValueFit
from stateworth.estimation.fitted.model import Predictions
from stateworth.estimation.fitted.transitions import FOLD_COUNT, FeatureEpisodes
from stateworth.messages import format_count
from stateworth.results.base import Finding

# The prior weight of Monte Carlo is 0.1, so its weight exceeds this only if held-out returns contradict TD.
_NON_MARKOV_WEIGHT = 0.75


def diagnose_predictions(predictions: Predictions) -> Iterator[Finding]:
    """Yield the findings about `predictions`. The caller prefixes each with "In 3 of 10 rows, "."""
    if count := int(predictions.is_outlier.sum()):
        message = (
            "the features are far outside those of the training rows, or have an unseen category or missing "
            "value. The interval is therefore the whole range of the returns."
        )
        advice = "Check the units and the spelling, or estimate from a log that has such rows."
        yield Finding("unseen", message, advice, count)
    if count := int(predictions.is_extrapolated.sum()):
        message = (
            "the value depends on steps beyond the longest episodes of the log, which are truncated. The "
            "interval therefore allows for any return after those episodes."
        )
        yield Finding("extrapolated", message, "Log longer episodes, or lower `gamma`.", count)


def diagnose_fit(
    fit: ValueFit, episodes: FeatureEpisodes, predictions: Predictions, *, is_automatic: bool
) -> Iterator[Finding]:
    """Yield the findings about `fit`, given the `predictions` for the rows of the log."""
    if is_automatic and fit.lambda_weights.get(1.0, 0) > _NON_MARKOV_WEIGHT:
        yield Finding(
            "not-markov",
            "The features may not be Markov: Monte Carlo predicts held-out returns better than TD, so it has "
            "most of the weight.",
            "For more precise values, add columns that summarize the earlier steps to `features`.",
        )
    for finding in diagnose_predictions(predictions):
        prefix = f"In {finding.count:,} of {format_count(len(predictions.value), 'row')}, "
        yield replace(finding, message=prefix + finding.message)
    if count := round(float(episodes.weight[episodes.is_truncated].sum())):
        yield Finding(
            "cut-off",
            f"The log truncates {count:,} of {format_count(float(episodes.weight.sum()), 'episode')}. The "
            "fitted value of the last state completes each of their returns.",
            "If those episodes have in fact ended, use `cut_off='end'`.",
            count,
        )
    if (independent_count := fit.value_function.independent_count) < MIN_EPISODE_COUNT:
        effect = "unbounded" if independent_count < FOLD_COUNT else "rough"
        sample = format_count(max(round(independent_count), 1), "independent return")
        message = f"The log has only about {sample}, so the intervals are {effect}."
        yield Finding("thin", message, "Log more episodes or clusters.")
    if np.isnan(predictions.low).all():
        message = "Every return is 0, so the scale of the rewards is unknown and the intervals are null."
        yield Finding("no-reward", message, "Check `reward` or `outcome`.")
