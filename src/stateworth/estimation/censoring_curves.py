"""Product-limit estimates of the joint distribution of a right-censored duration and its outcome.

A *stratum* is a set of durations with one distribution, such as the waiting times of one state. An *outcome*
is a next state, `TERMINATED` or `CENSORED`, and a duration that is not censored is an *event*. Durations are
counted in a *histogram*, whose size is bounded however long the log is. It has a row for each stratum,
logarithmic bin and outcome, with these columns:

    key         the stratum and the bin, from `encode_keys`
    outcome     the outcome
    count       the sum of the frequency weights
    weight      the sum of the analysis weights
    exposure    the sum of weight * duration
    reward_sum  the sum of weight * reward

The estimator is that of Aalen and Johansen (1978), written with the inverse probability of censoring weights
of Satten and Datta (2001). Within a bin, events precede censorings.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.array_types import FloatArray, IntArray

TERMINATED = -1
CENSORED = -2

# A bin is the top 16 bits of a positive float32: 256 bins for each doubling, at most 0.4% wide.
BIN_BITS = 16
_DISCARDED_BITS = 31 - BIN_BITS

# The *tail* of a stratum is the range of its longest durations that contains this many events. It is fitted
# with a constant hazard rate, whose relative standard error is 1 / sqrt(10), or 32%. A larger tail is more
# biased if the true rate is not constant.
TAIL_EVENT_COUNT = 10

_PROBABILITY_DECIMALS = 12  # Rounding keeps a probability of 0 exact.
_IS_EVENT = pl.col("outcome") != CENSORED
_STRATUM = (pl.col("key") // 2**BIN_BITS).alias("stratum")


class WaitDistribution(NamedTuple):
    """The estimated distributions of waiting times and outcomes.

    Attributes:
        bins: The result of `compute_inverse_survival`, in which the tail of each stratum is its last bin. It
            also has the columns stratum, is_tail, tail_start, and risk_ratio, which is the weight of the tail
            divided by that of its events, or 1 in other bins.
        events: A row for each key and outcome of an event, in order of key, with the columns stratum,
            bin_index (a row of `bins`), outcome, reward (the mean) and probability (within the stratum).
        strata: A row for each stratum, with the columns stratum, count, weight, extrapolated_wait (the
            part of the mean wait that lies beyond the longest observed wait) and unknown_probability (the
            Kaplan-Meier probability that a wait outlasts the longest event).
    """

    bins: pl.DataFrame
    events: pl.DataFrame
    strata: pl.DataFrame


def encode_keys(stratum: IntArray, duration: FloatArray) -> IntArray:
    """Return int64 keys that sort by `stratum`, and then by the bin of the non-negative `duration`."""
    # Rounding to the nearest bin keeps durations such as 9.99999 and 10 together.
    bits = duration.astype(np.float32).view(np.int32) + (1 << _DISCARDED_BITS - 1)
    return stratum.astype(np.int64) << BIN_BITS | bits >> _DISCARDED_BITS


def build_histogram(
    stratum: IntArray,
    duration: FloatArray,
    outcome: IntArray,
    count: FloatArray,
    weight: FloatArray,
    reward: FloatArray,
) -> pl.DataFrame:
    """Return the histogram of the durations. Each argument has one element per duration."""
    key = encode_keys(stratum, duration)
    columns = {"key": key, "outcome": outcome, "count": count, "weight": weight}
    return merge_histograms(
        pl.DataFrame(columns | {"exposure": weight * duration, "reward_sum": weight * reward})
    )


def merge_histograms(*histograms: pl.DataFrame) -> pl.DataFrame:
    """Return the sum of `histograms`, sorted by key and outcome."""
    return pl.concat(histograms).group_by("key", "outcome").sum().sort("key", "outcome")


def compute_inverse_survival(histogram: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each key of `histogram`, in order, with the columns key, stratum and inverse_survival.

    inverse_survival is 1 / P(not censored before the bin), by the Kaplan-Meier estimator of censoring times.
    """
    weight = pl.col("weight")
    bins = histogram.group_by("key").agg(weight.sum(), censored=weight.filter(~_IS_EVENT).sum()).sort("key")
    factor = 1 + pl.col("censored").shift(fill_value=0) / weight.cum_sum(reverse=True)
    return bins.with_columns(_STRATUM).select(
        "key", "stratum", inverse_survival=factor.cum_prod().over("stratum")
    )


def compute_outlasting_probability(histogram: pl.DataFrame) -> pl.DataFrame:
    """Return each stratum and its Kaplan-Meier probability that a duration outlasts the longest event."""
    rows = histogram.join(compute_inverse_survival(histogram), "key", maintain_order="left")
    event_mass = (pl.col("weight") * pl.col("inverse_survival")).filter(_IS_EVENT).sum()
    probability = (1 - event_mass / pl.sum("weight")).round(_PROBABILITY_DECIMALS)
    return rows.group_by("stratum", maintain_order=True).agg(probability=probability)


def fit_wait_distribution(histogram: pl.DataFrame, is_reward_wait: bool) -> WaitDistribution:
    """Estimate the distribution of each stratum of `histogram`. Every stratum must have an event.

    If `is_reward_wait`, the reward of an event is its wait, which is fitted in the tail.
    """
    rows = _add_tail_columns(histogram)
    weight, is_tail = pl.col("weight"), pl.col("is_tail")

    bins = compute_inverse_survival(rows)
    tail_columns = rows.unique("key", maintain_order=True).select("is_tail", "tail_start", "risk_ratio")
    bins = bins.hstack(tail_columns)
    rows = rows.with_columns(bin_index=pl.col("key").rle_id())
    rows = rows.with_columns(mass=weight * bins["inverse_survival"].gather(rows["bin_index"]))

    event_mass = pl.col("mass") * pl.col("risk_ratio")
    wait = pl.when(is_tail).then(pl.col("tail_start") + pl.col("mean_excess")).otherwise("wait")
    events = rows.filter(_IS_EVENT).select(
        "stratum",
        "bin_index",
        "outcome",
        reward=wait if is_reward_wait else pl.col("reward_sum") / weight,
        probability=event_mass / event_mass.sum().over("stratum"),
    )

    # For an exponential excess with mean m, E[max(W - longest, 0) | W > wait] = m exp((wait - longest) / m).
    # Many tied events at the start of the tail say nothing of the later rate, so they do not reduce m here.
    tail_event_count = pl.col("count").filter(is_tail & _IS_EVENT).sum()
    m = pl.col("mean_excess") * (tail_event_count / TAIL_EVENT_COUNT).clip(lower_bound=1)
    extrapolation = pl.col("mass") * m * ((pl.col("wait") - pl.col("wait").max()) / m).exp()
    is_extrapolated = is_tail & ~_IS_EVENT & (pl.col("mean_excess") > 0)
    strata = rows.group_by("stratum", maintain_order=True).agg(
        pl.col("count", "weight").sum(),
        extrapolated_wait=extrapolation.filter(is_extrapolated).sum() / weight.sum(),
    )
    strata = strata.with_columns(unknown_probability=compute_outlasting_probability(histogram)["probability"])
    return WaitDistribution(bins, events, strata)


def _add_tail_columns(histogram: pl.DataFrame) -> pl.DataFrame:
    """Return `histogram` with one key for the whole tail of each stratum, and the tail's exponential fit.

    The added columns are stratum, wait (the row's mean), is_tail, tail_start, risk_ratio, and mean_excess,
    the maximum-likelihood estimate of E[wait - tail_start | wait >= tail_start].
    """
    key, weight = pl.col("key"), pl.col("weight")
    rows = histogram.with_columns(_STRATUM, wait=pl.col("exposure") / weight)

    remaining_count = (pl.col("count") * _IS_EVENT).cum_sum(reverse=True)
    can_start_tail = _IS_EVENT & (remaining_count >= remaining_count.max().clip(upper_bound=TAIL_EVENT_COUNT))
    rows = rows.with_columns(tail_key=key.filter(can_start_tail).max().over("stratum"))

    is_tail, is_first_tail_bin = key >= pl.col("tail_key"), key == pl.col("tail_key")
    rows = rows.with_columns(
        is_tail=is_tail,
        tail_start=_sum_in_stratum(pl.col("exposure") * (is_first_tail_bin & _IS_EVENT))
        / _sum_in_stratum(weight * (is_first_tail_bin & _IS_EVENT)),
    )
    excess = (pl.col("wait") - pl.col("tail_start")) * (is_tail & ~is_first_tail_bin)
    tail_event_weight = _sum_in_stratum(weight * (is_tail & _IS_EVENT))
    return rows.with_columns(
        key=pl.min_horizontal("key", "tail_key"),
        mean_excess=_sum_in_stratum(weight * excess) / tail_event_weight,
        risk_ratio=pl.when(is_tail).then(_sum_in_stratum(weight * is_tail) / tail_event_weight).otherwise(1),
    )


def _sum_in_stratum(expression: pl.Expr) -> pl.Expr:
    return expression.sum().over("stratum")
