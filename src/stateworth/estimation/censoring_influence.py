"""Pseudo-observations of the TD target Y = reward + gamma * V(next state), for waits that may be censored.

A pseudo-observation is the product-limit estimate of E[Y], plus one wait's influence function on it. It is
the augmented inverse probability weighted target of Robins and Rotnitzky (1992). For the bins of a
`WaitDistribution`, let K[k] be the inverse survival of the censoring time, Q[k] = E[Y | bin >= k], and

    A[k] = the sum over j <= k of Q[j] (K[j] - K[j - 1]).

An event in bin k has the pseudo-observation K[k] Y - A[k], and a wait that is censored there has
K[k + 1] Q[k + 1] - A[k + 1]. The last bin is the tail, whose constant hazard rate starts at the wait t. A
wait in the tail has K Q - A + K * risk_ratio * (Y - Q). If it is censored, then Y = Q, plus wait - t if the
reward is the wait.

With no censoring, a pseudo-observation equals Y.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.estimation.censoring_curves import WaitDistribution


class InfluenceTable(NamedTuple):
    """The coefficients of the pseudo-observations, with one element per bin of a `WaitDistribution`.

    Attributes:
        key: The key of the bin.
        mean_target: E[Y] in the bin's stratum.
        remaining_target: Q, the mean of Y over this bin and the later bins of its stratum.
        mean_weight: The mean analysis weight in that stratum.
        slope: The coefficient of Y for an event, and of wait - `tail_start` for a censored wait in the tail.
        event_intercept: The constant term for an event.
        censored_intercept: The constant term for a censored wait.
        tail_start: The wait at which the tail of the stratum starts.
        first_event: The first row of `WaitDistribution.events` that can end a wait censored in the bin.
        last_event: The last such row.
    """

    key: IntArray
    mean_target: FloatArray
    remaining_target: FloatArray
    mean_weight: FloatArray
    slope: FloatArray
    event_intercept: FloatArray
    censored_intercept: FloatArray
    tail_start: FloatArray
    first_event: IntArray
    last_event: IntArray

    def find_bins(self, keys: IntArray) -> IntArray:
        """Return the bin index of each of `keys`, which must occur in the fitted histogram."""
        return np.searchsorted(self.key, keys, side="right") - 1

    def compute_pseudo_observations(
        self,
        keys: IntArray,
        bins: IntArray,
        target: FloatArray,
        accrued_reward: FloatArray | None,
        is_censored: BoolArray,
        weight: FloatArray,
    ) -> FloatArray:
        """Return the pseudo-observation of each wait, with its influence scaled by its analysis `weight`.

        Their mean in each stratum, with frequency weights alone, is `mean_target`. `target` is Y, which
        is ignored for a censored wait. `accrued_reward` is the wait if that is the reward, or else None.
        """
        slope = self.slope[bins]
        tail_excess = np.zeros(len(bins))
        if accrued_reward is not None:
            tail_excess = (accrued_reward - self.tail_start[bins]) * (keys > self.key[bins])
        unweighted = np.where(
            is_censored,
            self.censored_intercept[bins] + slope * tail_excess,
            self.event_intercept[bins] + slope * target,
        )
        mean_target = self.mean_target[bins]
        return mean_target + (unweighted - mean_target) * weight / self.mean_weight[bins]


def build_influence_table(distribution: WaitDistribution, discounted_value: FloatArray) -> InfluenceTable:
    """Return the coefficients for `distribution`. `discounted_value[outcome]` is gamma * V(outcome)."""
    events, bins = distribution.events, distribution.bins
    event_bin, probability = events["bin_index"].to_numpy(), events["probability"].to_numpy()
    target = events["reward"].to_numpy() + discounted_value[events["outcome"].to_numpy()]
    bins = bins.join(distribution.strata, "stratum", maintain_order="left").with_columns(
        probability=np.bincount(event_bin, probability, len(bins)),
        target_sum=np.bincount(event_bin, probability * target, len(bins)),
        event_end=np.bincount(event_bin, minlength=len(bins)).cumsum(),
        event_start=np.searchsorted(event_bin, np.arange(len(bins))),
    )

    K, Q, A = pl.col("inverse_survival"), pl.col("Q"), pl.col("A")
    remaining_mean = pl.col("target_sum").cum_sum(reverse=True) / pl.col("probability").cum_sum(reverse=True)
    bins = bins.with_columns(Q=remaining_mean.over("stratum"))
    bins = bins.with_columns(A=(Q * K.diff().fill_null(0)).cum_sum().over("stratum"))

    is_tail, risk_ratio = pl.col("is_tail"), pl.col("risk_ratio")
    columns = bins.select(
        "key",
        "tail_start",
        mean_target=Q.first().over("stratum"),
        remaining_target=Q,
        mean_weight=pl.col("weight") / pl.col("count"),
        slope=K * risk_ratio,
        event_intercept=K * Q * (1 - risk_ratio) - A,
        censored_intercept=pl.when(is_tail).then(K * Q - A).otherwise((K * Q - A).shift(-1)),
        first_event=pl.when(is_tail).then("event_start").otherwise("event_end"),
        last_event=pl.col("event_end").last().over("stratum") - 1,
    )
    return InfluenceTable(**{column.name: column.to_numpy() for column in columns})
