"""Adjustment of the episodes of a log for right-censored waiting times.

The *wait* of a step is the time until the next row of its episode. In such a log, a truncated episode ends
with a self-transition, whose wait is censored because observation ended first. Omitting that step would favor
short waits and their outcomes. The reward may be the wait, or any other number. This module rewrites the
episodes so that every estimator can treat them as uncensored:

1. Each step gets the *age weight* 1 / P(an episode is observed up to the step's start time). Without it, slow
   episodes would be underrepresented in late states. If the episodes have `follow_up`, the weights are
   those of `censoring_follow_up` instead.
2. `censoring_curves` estimates the distribution of the wait, the reward and the next state in each *stratum*,
   which is a state, or a state and an action if the log has actions. The Bellman equations give the values V.
3. The TD target Y = reward + gamma * V(next state) of each step is replaced by its *pseudo-observation* from
   `censoring_influence`: the mean of Y in the stratum, plus the step's influence function on that mean.
4. Each censored wait gets a next state, sampled from the estimated distribution. Each reward becomes the
   pseudo-observation minus gamma * V(next state).

Batch TD on the result gives exactly V, whichever next states were sampled, and its sandwich variance is that
of the product-limit estimator. Visit counts are unchanged.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.array_types import BitsArray, BoolArray, FloatArray, IntArray
from stateworth.episodes import Episodes, drop_last_steps, get_episode_weights, get_truncation_mask
from stateworth.estimation.bellman_system import BellmanSolution, solve_bellman_system
from stateworth.estimation.censoring_curves import (
    BIN_BITS,
    CENSORED,
    TERMINATED,
    WaitDistribution,
    build_histogram,
    compute_inverse_survival,
    compute_outlasting_probability,
    encode_keys,
    fit_wait_distribution,
    merge_histograms,
)
from stateworth.estimation.censoring_follow_up import compute_follow_up_weights
from stateworth.estimation.censoring_influence import InfluenceTable, build_influence_table
from stateworth.estimation.sufficient_statistics import TargetSums
from stateworth.logs.dataset import EpisodeDataset, IndexedPartitions, PartitionLoader
from stateworth.numerics.coo import COOMatrix, sum_matrices
from stateworth.runtime.rng import derive_run_keys, get_random_bits

# The variance of an inverse probability weight is unbounded as the probability approaches 0, so age weights
# are truncated. Steps that are observed with a lower probability rely on the Markov property.
MAX_AGE_WEIGHT = 5.0

_HISTOGRAM_BYTES_PER_STATE = 2**10  # Approximate.


@dataclass(frozen=True)
class CensoringAdjustment:
    """The adjusted episodes, and how much their values depend on extrapolation.

    Attributes:
        original: The episodes before the adjustment.
        adjusted: The episodes after the adjustment. A reward may have either sign.
        imputed: `original` with a sampled reward and next state for each censored wait. Its transition
            frequencies are consistent, but have more variance than the product-limit estimates.
        sign: -1 if the rewards of `original` are negated times, or else 1. The values in the following
            attributes are expected sums of sign * reward.
        strata: A row for each stratum, with its state, action, count of waits, value, tail_value (the mean
            target of its longest waits), and the other columns of `WaitDistribution.strata`.
        solution: The values of the estimated distributions.
        age_correction: For each state, the increase in its value due to the age weights.
        outlasting_fraction: For each group, the Kaplan-Meier estimate of the fraction of episodes that last
            longer than any observed episode.
    """

    original: EpisodeDataset
    adjusted: EpisodeDataset
    imputed: EpisodeDataset
    sign: float
    strata: pl.DataFrame
    solution: BellmanSolution
    age_correction: FloatArray
    outlasting_fraction: FloatArray


class _AgeWeights(NamedTuple):
    """The weight of each key of a histogram of episode durations by group, or of follow-ups by stratum."""

    action_count: int
    state_group: IntArray
    key: IntArray
    weight: FloatArray


class _AdjustmentConfig(NamedTuple):
    action_count: int
    gamma: float
    sign: float
    age_weights: _AgeWeights
    influence: InfluenceTable
    V: FloatArray  # per state, followed by a 0 at the index TERMINATED
    is_identified: BoolArray  # per node: whether it has a path to termination, or gamma is below 1
    event_outcome: IntArray
    event_reward: FloatArray
    cumulative_probability: FloatArray  # before each event, followed by the total
    unfinished_strata: IntArray  # the strata in which every wait is censored
    random_key: BitsArray


def adjust_for_censoring(
    dataset: EpisodeDataset, action_count: int, gamma: float, elapsed_sign: float | None, seed: int
) -> CensoringAdjustment:
    """Estimate the waiting time distributions of `dataset` in two passes, and adjust its episodes.

    Args:
        dataset: Episodes with censored waits, and with positive weights.
        action_count: The number of actions, or 1 if the episodes have none.
        gamma: The discount factor of a completed step.
        elapsed_sign: 1 if the rewards are the waits, -1 if they are the negated waits, or else None.
        seed: The seed for sampling the next states of censored waits.
    """
    durations = _sum_histograms(dataset, partial(_count_durations, dataset.state_group))
    has_follow_up = dataset.partitions[0]().follow_up is not None
    if has_follow_up:
        bins = compute_follow_up_weights(_sum_histograms(dataset, partial(_count_follow_ups, action_count)))
    else:
        weight = pl.col("inverse_survival").clip(upper_bound=MAX_AGE_WEIGHT)
        bins = compute_inverse_survival(durations).select("key", weight=weight)
    age_weights = _AgeWeights(
        action_count, dataset.state_group, bins["key"].to_numpy(), bins["weight"].to_numpy()
    )

    waits = _sum_histograms(dataset, partial(_count_waits, action_count, age_weights))
    # A stratum with no event has no product-limit estimate. If the reward is the wait, its self-transitions
    # still give a lower bound of the value. Otherwise they are dropped.
    is_reward_wait = elapsed_sign is not None
    stratum = pl.col("key") // 2**BIN_BITS
    is_unfinished = (pl.col("outcome") == CENSORED).all().over(stratum)
    unfinished_strata = waits.filter(is_unfinished).select(stratum.unique()).to_series().to_numpy()
    self_transition = pl.when(is_unfinished).then(stratum // action_count).otherwise("outcome")
    waits = waits.with_columns(outcome=self_transition) if is_reward_wait else waits.filter(~is_unfinished)
    distribution = fit_wait_distribution(waits, is_reward_wait)
    unweighted_sums = pl.col("exposure", "reward_sum") / pl.col("weight") * pl.col("count")
    unweighted_distribution = fit_wait_distribution(
        waits.with_columns(unweighted_sums, weight="count"), is_reward_wait
    )

    solution = _solve_values(dataset, distribution, action_count, gamma)
    unweighted_solution = (
        solution if has_follow_up else _solve_values(dataset, unweighted_distribution, action_count, gamma)
    )
    V = np.append(solution.value[: dataset.state_count], 0.0)
    config = _AdjustmentConfig(
        action_count=action_count,
        gamma=gamma,
        sign=elapsed_sign or 1.0,
        age_weights=age_weights,
        influence=build_influence_table(distribution, gamma * V),
        V=V,
        is_identified=solution.target_weight > 0,
        event_outcome=distribution.events["outcome"].to_numpy(),
        event_reward=distribution.events["reward"].to_numpy(),
        cumulative_probability=np.append(0, distribution.events["probability"].cum_sum()),
        unfinished_strata=unfinished_strata,
        random_key=derive_run_keys(seed, range(1, 2)),  # The residual sketch uses stream 0.
    )

    def build_dataset(
        load_episodes: Callable[[_AdjustmentConfig, PartitionLoader], Episodes],
    ) -> EpisodeDataset:
        partitions = [partial(load_episodes, config, load) for load in dataset.partitions]
        return replace(dataset, partitions=partitions, has_censored_waits=False)

    outlasting = compute_outlasting_probability(durations)
    return CensoringAdjustment(
        original=build_dataset(_load_original_partition),
        adjusted=build_dataset(_load_adjusted_partition),
        imputed=build_dataset(_load_imputed_partition),
        sign=config.sign,
        strata=_summarize_strata(distribution, config),
        solution=solution,
        age_correction=(solution.value - unweighted_solution.value)[: dataset.state_count],
        outlasting_fraction=np.bincount(
            outlasting["stratum"], outlasting["probability"], dataset.group_count
        ),
    )


def _sum_histograms(dataset: EpisodeDataset, count: Callable[[Episodes], pl.DataFrame]) -> pl.DataFrame:
    return dataset.map_reduce(
        partial(_accumulate_histograms, count),
        merge_histograms,
        _HISTOGRAM_BYTES_PER_STATE * dataset.state_count,
        "Counting waiting times",
    )


def _accumulate_histograms(
    count: Callable[[Episodes], pl.DataFrame], partitions: IndexedPartitions
) -> pl.DataFrame:
    terms: list[pl.DataFrame] = []
    for _, episodes in partitions:
        terms.append(count(episodes))
        # Merging only when the row count has doubled keeps the total time linear.
        if sum(map(len, terms)) > 2 * len(terms[0]):
            terms = [merge_histograms(*terms)]
    return merge_histograms(*terms)


def _get_waits(episodes: Episodes) -> FloatArray:
    return abs(episodes.reward) if episodes.wait is None else episodes.wait


def _compute_cumulative_waits(episodes: Episodes) -> FloatArray:
    """Return the sum of the waits before each step of the partition, followed by their total."""
    return np.append(0, _get_waits(episodes).cumsum())


def _count_durations(state_group: IntArray, episodes: Episodes) -> pl.DataFrame:
    """Return the histogram of the durations of whole episodes, with a stratum for each group."""
    group = state_group[episodes.state[episodes.offsets[:-1]]]
    duration = np.diff(_compute_cumulative_waits(episodes)[episodes.offsets])
    outcome = np.where(get_truncation_mask(episodes), CENSORED, TERMINATED)
    count = get_episode_weights(episodes)
    return build_histogram(group, duration, outcome, count, count, np.zeros(len(count)))


def _count_follow_ups(action_count: int, episodes: Episodes) -> pl.DataFrame:
    assert episodes.follow_up is not None
    outcome = np.full(len(episodes.state), TERMINATED)
    outcome[_find_censored_steps(episodes)] = CENSORED
    count = np.repeat(get_episode_weights(episodes), np.diff(episodes.offsets))
    strata = _encode_strata(episodes, action_count)
    return build_histogram(strata, episodes.follow_up, outcome, count, count, episodes.reward)


def _count_waits(action_count: int, age_weights: _AgeWeights, episodes: Episodes) -> pl.DataFrame:
    outcome = np.where(episodes.terminated, TERMINATED, episodes.next_state)
    outcome[_find_censored_steps(episodes)] = CENSORED
    count = np.repeat(get_episode_weights(episodes), np.diff(episodes.offsets))
    weight = count * _compute_age_weights(episodes, age_weights)
    return build_histogram(
        _encode_strata(episodes, action_count), _get_waits(episodes), outcome, count, weight, episodes.reward
    )


def _find_censored_steps(episodes: Episodes) -> IntArray:
    return episodes.offsets[1:][get_truncation_mask(episodes)] - 1


def _encode_strata(episodes: Episodes, action_count: int) -> IntArray:
    return episodes.state.astype(np.int64) * action_count + (
        0 if episodes.action is None else episodes.action
    )


def _compute_age_weights(episodes: Episodes, age_weights: _AgeWeights) -> FloatArray:
    if episodes.follow_up is None:
        cumulative_waits = _compute_cumulative_waits(episodes)
        age = cumulative_waits[:-1] - np.repeat(
            cumulative_waits[episodes.offsets[:-1]], np.diff(episodes.offsets)
        )
        keys = encode_keys(age_weights.state_group[episodes.state], age)
    else:
        keys = encode_keys(_encode_strata(episodes, age_weights.action_count), episodes.follow_up)
    return age_weights.weight[np.searchsorted(age_weights.key, keys)]


def _solve_values(
    dataset: EpisodeDataset, distribution: WaitDistribution, action_count: int, gamma: float
) -> BellmanSolution:
    """Solve the Bellman equations of the estimated distributions. The start nodes have no targets."""
    node_count = len(dataset.node_group)
    events = distribution.events.join(distribution.strata, "stratum", maintain_order="left")
    state = (events["stratum"].to_numpy() // action_count).astype(np.int32)
    outcome = events["outcome"].to_numpy().astype(np.int32)
    expected_count = (events["count"] * events["probability"]).to_numpy()
    transitions = COOMatrix(state, outcome.clip(0), gamma * expected_count * (outcome != TERMINATED))
    targets = TargetSums(
        target_count=np.bincount(state, expected_count, node_count),
        reward_sum=np.bincount(state, expected_count * events["reward"].to_numpy(), node_count),
        bootstrap_weights=sum_matrices([transitions], node_count),
        reward_scale=np.zeros(dataset.group_count),
    )
    return solve_bellman_system(targets, dataset.node_group)


def _summarize_strata(distribution: WaitDistribution, config: _AdjustmentConfig) -> pl.DataFrame:
    """Return `CensoringAdjustment.strata`."""
    stratum = pl.col("stratum")
    first_bins = np.searchsorted(distribution.bins["stratum"], distribution.strata["stratum"])
    means = distribution.events.group_by(stratum, maintain_order=True).agg(
        pl.col("reward").dot("probability")
    )
    # With no event, the mean wait is unbounded. One more event would make its estimate the total time waited.
    is_unfinished = stratum.is_in(config.unfinished_strata)
    return distribution.strata.select(
        "count",
        "unknown_probability",
        tail_value=config.influence.remaining_target[distribution.bins["is_tail"].to_numpy()],
        state=stratum // config.action_count,
        action=stratum % config.action_count,
        value=config.influence.mean_target[first_bins],
        extrapolated_wait=pl.when(is_unfinished)
        .then(means["reward"] * pl.col("count"))
        .otherwise("extrapolated_wait"),
    )


def _load_original_partition(config: _AdjustmentConfig, load_partition: PartitionLoader) -> Episodes:
    return _drop_unfinished_waits(config, load_partition())


def _load_imputed_partition(config: _AdjustmentConfig, load_partition: PartitionLoader) -> Episodes:
    episodes = load_partition()
    keys = encode_keys(_encode_strata(episodes, config.action_count), _get_waits(episodes))
    return _drop_unfinished_waits(config, _impute_outcomes(config, episodes, keys))


def _load_adjusted_partition(config: _AdjustmentConfig, load_partition: PartitionLoader) -> Episodes:
    episodes = load_partition()
    wait = _get_waits(episodes)
    stratum = _encode_strata(episodes, config.action_count)
    keys = encode_keys(stratum, wait)
    imputed = _impute_outcomes(config, episodes, keys)
    censored_steps = _find_censored_steps(episodes)
    is_censored = np.zeros(len(wait), bool)
    is_censored[censored_steps] = ~np.isin(stratum[censored_steps], config.unfinished_strata)

    discounted_next_value = (
        config.gamma * config.V[np.where(imputed.terminated, TERMINATED, imputed.next_state)]
    )
    target = config.influence.compute_pseudo_observations(
        keys,
        config.influence.find_bins(keys),
        config.sign * episodes.reward + discounted_next_value,
        wait if episodes.wait is None else None,
        is_censored,
        _compute_age_weights(episodes, config.age_weights),
    )
    # Batch TD imputes the value of an unidentified state. Monte Carlo must not add rewards to that value,
    # or the Markov test would report the difference.
    reward = np.where(config.is_identified[episodes.state], target - discounted_next_value, 0)
    return _drop_unfinished_waits(config, imputed._replace(reward=config.sign * reward))


def _drop_unfinished_waits(config: _AdjustmentConfig, episodes: Episodes) -> Episodes:
    """Remove the steps that are in `config.unfinished_strata`, unless the reward is the wait."""
    if episodes.wait is None or not len(config.unfinished_strata):
        return episodes
    last_strata = _encode_strata(episodes, config.action_count)[episodes.offsets[1:] - 1]
    return drop_last_steps(episodes, np.isin(last_strata, config.unfinished_strata))


def _impute_outcomes(config: _AdjustmentConfig, episodes: Episodes, keys: IntArray) -> Episodes:
    """Give each censored wait the outcome and the reward of a random longer wait, by inverse transform."""
    censored_steps = _find_censored_steps(episodes)
    bins = config.influence.find_bins(keys[censored_steps])
    bits = get_random_bits(config.random_key, _get_episode_ids(episodes)[get_truncation_mask(episodes)])
    first_event, last_event = config.influence.first_event[bins], config.influence.last_event[bins]
    low, high = config.cumulative_probability[first_event], config.cumulative_probability[last_event + 1]
    events = np.searchsorted(config.cumulative_probability, low + bits / 2.0**64 * (high - low), side="right")
    events = (events - 1).clip(first_event, last_event)

    outcome, reward = np.where(episodes.terminated, TERMINATED, episodes.next_state), episodes.reward.copy()
    outcome[censored_steps] = config.event_outcome[events]
    reward[censored_steps] = config.sign * config.event_reward[events]
    terminated = outcome == TERMINATED
    next_state = np.where(terminated, episodes.state, outcome).astype(np.int32)
    return episodes._replace(reward=reward, next_state=next_state, terminated=terminated)


def _get_episode_ids(episodes: Episodes) -> BitsArray:
    if episodes.id_hash is None:
        return np.arange(len(episodes.offsets) - 1, dtype=np.uint64)
    return episodes.id_hash
