"""Counting of the distinct transitions of a log, with their rewards, for its maximum-likelihood model.

Each distinct reward of a transition is kept, so that a simulation samples the observed distribution. If the
rewards have too many distinct values, those that share their leading bits are merged into their weighted
mean. That bounds the memory, and it leaves every expected value unchanged.
"""

from bisect import bisect_left
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.episodes import Episodes, TruncationMode, get_episode_weights
from stateworth.errors import InputError
from stateworth.estimation.inputs import EstimationInput, EstimationSettings, load_estimation_input
from stateworth.logs.columns import ColumnResolver
from stateworth.logs.dataset import IndexedPartitions
from stateworth.logs.inference import infer_schema
from stateworth.logs.options import LogOptions
from stateworth.messages import format_count
from stateworth.offline.propensity_weights import PropensityWeighting, fit_propensity_weighting
from stateworth.offline.steps import iter_episodes
from stateworth.offline.transition_counts import fit_empirical_mdp
from stateworth.problems.builder import DEFAULT_ACTION
from stateworth.results.transition_counts import TERMINATED, TransitionCounts
from stateworth.tables.table import TableChunk

MAX_EXTRA_REWARD_COUNT = 2**17  # The distinct rewards beyond the first of each (state, action, next state).

_TRANSITION_COLUMNS = ("state", "action", "next_state")
_MANTISSA_BIT_COUNT = 52
_BITS_PER_MERGE = 4
_BYTES_PER_STATE = 2**8  # Approximate.


class _Histogram(NamedTuple):
    transitions: pl.DataFrame  # As in `TransitionCounts`.
    starts: pl.DataFrame
    ignored_bit_count: int  # Rewards that differ only in this many low bits have been merged.


def count_log_transitions(
    chunks: list[TableChunk], options: LogOptions, settings: EstimationSettings
) -> TransitionCounts:
    """Read the log in `chunks`, with its actions if it has any, and count its transitions.

    Raises:
        InputError: If the actions are invalid, or the rewards are waiting times and some are censored.
    """
    inputs = _load_log(chunks, options, settings)
    if inputs.log.has_censored_waits and inputs.log.reward_unit:
        raise InputError(
            "The log has open cases, whose last waiting times are censored, so it gives no distribution of "
            "rewards for a problem. Use `where` to select the cases that started early enough to have ended."
        )
    if inputs.censoring is not None:
        inputs = replace(inputs, dataset=inputs.censoring.imputed)
    actions = inputs.log.actions
    weighting = None
    if actions is not None and inputs.log.schema.propensity:
        weighting = fit_propensity_weighting(inputs, fit_empirical_mdp(inputs, len(actions), 1)[0])
    histogram = inputs.dataset.map_reduce(
        partial(_count_partitions, inputs.truncation_mode, weighting),
        _merge_histograms,
        _BYTES_PER_STATE * inputs.dataset.state_count,
        "Counting transitions",
    )

    step_count = format_count(histogram.transitions["count"].to_numpy().sum(), "step")
    notes = [f"The problem is the maximum-likelihood model of {step_count}, whose sampling error it ignores."]
    if actions is not None:
        notes.append(
            "Its optimal values are biased upward. To evaluate a policy on held-out data, use improve."
        )
    if inputs.censoring is not None:
        notes.append("The next state of each open case is sampled, given the time that the case has waited.")
    if weighting is not None:
        notes.append("Its transitions are weighted by inverse propensity.")
    if histogram.ignored_bit_count:
        notes.append("Similar rewards of each transition are merged into their mean.")
    return TransitionCounts(
        states=inputs.log.states,
        actions=(pl.Series("action", [DEFAULT_ACTION]) if actions is None else actions).to_frame(),
        transitions=histogram.transitions.sort(*_TRANSITION_COLUMNS, "reward"),
        starts=histogram.starts.sort("state"),
        gamma=inputs.gamma,
        notes=tuple(notes),
    )


def _load_log(chunks: list[TableChunk], options: LogOptions, settings: EstimationSettings) -> EstimationInput:
    schema = infer_schema(chunks, options, with_actions=False)
    action = "" if schema.path else ColumnResolver(chunks[0], options).resolve_column("action")
    if not action or (options.action is None and action in schema.state):
        return load_estimation_input(chunks, options, settings, with_actions=False)
    try:
        return load_estimation_input(chunks, options, settings, with_actions=True)
    except InputError as error:
        raise InputError(f"{error} For a problem without actions, estimate with `action=''`.") from None


def _count_partitions(
    truncation_mode: TruncationMode, weighting: PropensityWeighting | None, partitions: IndexedPartitions
) -> _Histogram:
    histograms = (
        _build_step_histogram(episodes, weighting) for episodes in iter_episodes(partitions, truncation_mode)
    )
    return reduce(_merge_histograms, histograms, _merge_histograms(next(histograms)))


def _build_step_histogram(episodes: Episodes, weighting: PropensityWeighting | None) -> _Histogram:
    """Return a histogram with a row for each step, and a row for each episode."""
    episode_weights = get_episode_weights(episodes)
    counts = np.repeat(episode_weights, np.diff(episodes.offsets))
    transitions = {
        "state": episodes.state,
        "action": np.zeros_like(episodes.state) if episodes.action is None else episodes.action,
        "next_state": np.where(episodes.terminated, TERMINATED, episodes.next_state),
        "reward": episodes.reward + 0.0,  # This turns -0.0, whose bits differ, into 0.0.
        "count": counts,
        "weight": counts if weighting is None else counts * weighting.compute_weights(episodes),
    }
    starts = {"state": episodes.state[episodes.offsets[:-1]], "count": episode_weights}
    return _Histogram(pl.DataFrame(transitions), pl.DataFrame(starts), ignored_bit_count=0)


def _merge_histograms(*histograms: _Histogram) -> _Histogram:
    """Sum `histograms`, and ignore as few bits of the rewards as `MAX_EXTRA_REWARD_COUNT` allows."""
    starts = pl.concat(histogram.starts for histogram in histograms).group_by("state").sum()
    transitions = pl.concat(histogram.transitions for histogram in histograms)
    max_row_count = transitions.n_unique(_TRANSITION_COLUMNS) + MAX_EXTRA_REWARD_COUNT
    reward_bits = transitions["reward"].to_numpy().view(np.int64)

    def count_bins(ignored_bit_count: int) -> int:
        bins = pl.Series("bin", reward_bits >> ignored_bit_count)
        return transitions.select(*_TRANSITION_COLUMNS, bins).n_unique()

    bit_counts = range(
        max(item.ignored_bit_count for item in histograms), _MANTISSA_BIT_COUNT, _BITS_PER_MERGE
    )
    # Use the smallest of `bit_counts` that gives at most `max_row_count` bins, or else the largest.
    bit_count = bit_counts[0]
    if transitions.height > max_row_count and count_bins(bit_count) > max_row_count:
        bit_count = bit_counts[
            bisect_left(bit_counts[:-1], True, key=lambda n: count_bins(n) <= max_row_count)
        ]

    reward, weight = pl.col("reward"), pl.col("weight")
    merged = transitions.group_by(*_TRANSITION_COLUMNS, pl.Series("bin", reward_bits >> bit_count)).agg(
        # The clip keeps the mean of equal rewards exact.
        ((reward * weight).sum() / weight.sum()).clip(reward.min(), reward.max()),
        pl.col("count", "weight").sum(),
    )
    return _Histogram(merged.drop("bin"), starts, bit_count)
