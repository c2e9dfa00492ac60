"""Inverse propensity weights, for a log whose propensity varies within a state-action pair.

Such a propensity depends on a *hidden variable* that is not in the state, such as a deployment stage.
If the hidden variable also affects the rewards, the unweighted means of the pairs are confounded. The weights
remove this dependence, as in a marginal structural model (Robins, Hernan and Brumback, 2000). With b(a | s)
the action frequencies and mu the logged propensity,

    ratio(t) = b(a_t | s_t) / mu_t
    weight(t) = ratio(t) * ratio(t - 1) * ...

The earlier ratios are needed because the earlier actions decide which episodes reach a state. In a state
whose propensities are constant within every pair, the ratio is 1. Two limits bound the variance:

- A pair with n steps has ratios that sum to n in expectation. Each ratio is truncated at the larger of
  sqrt(n) (Ionides, 2008) and n - (the sum of the pair's ratios that are at most sqrt(n)).
- The product runs backward from step t, and includes no earlier ratio once the product of the second moments
  of the included ratios exceeds sqrt(episode count).

Finally, the weights of each pair are scaled so that their sum is Kish's effective sample size.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.episodes import Episodes, TruncationMode, get_episode_weights
from stateworth.estimation.inputs import EstimationInput
from stateworth.logs.dataset import IndexedPartitions
from stateworth.numerics.arrays import divide_or_default
from stateworth.offline.calibration import MAX_CONSTANT_PROPENSITY_VARIATION, POSITIVITY_TEST_ERROR_RATE
from stateworth.offline.empirical_mdp import EmpiricalMDP
from stateworth.offline.steps import PairIndex, iter_episodes

MIN_PROPENSITY = 1e-100  # A smaller propensity is raised to this, so that 1 / propensity cannot overflow.
_MAX_ABS_LOG_WEIGHT = 100  # It keeps the squares of the weights finite and positive.
_RESULT_BYTES_PER_PAIR = 24

# Given episodes and the pair index of each step, it returns quantities with an entry for each step.
type _StepTerms = Callable[[Episodes, IntArray], list[FloatArray]]


@dataclass(frozen=True, eq=False)
class PropensityWeighting:
    """The parameters of the weights. Each array has an entry for each pair.

    Attributes:
        pair_index: Finds the pair of each step.
        frequency: b(a | s), the numerator of the ratio.
        is_weighted: Whether the propensity varies within any pair of the pair's state.
        max_ratio: The limit at which a ratio is truncated.
        log_second_moment: ln(E[ratio^2] / E[ratio]^2) over the steps of the pair's state.
        max_log_second_moment: The sum of `log_second_moment` at which the product of ratios stops.
        scale: The factor that makes the weights of the pair sum to its effective sample size.
        unsupported_fraction: The fraction of the state's visits in which the action had a propensity of 0, or
            one too small to appear in the log. It is 0 unless it is statistically significant.
    """

    pair_index: PairIndex
    frequency: FloatArray
    is_weighted: BoolArray
    max_ratio: FloatArray
    log_second_moment: FloatArray
    max_log_second_moment: FloatArray
    scale: FloatArray
    unsupported_fraction: FloatArray

    def compute_ratios(self, episodes: Episodes, pairs: IntArray) -> FloatArray:
        """Return the truncated ratio of each step. `pairs` has the pair index of each step."""
        ratios = np.minimum(self.frequency[pairs] / _get_propensities(episodes), self.max_ratio[pairs])
        return np.where(self.is_weighted[pairs], ratios, 1.0)

    def compute_weights(self, episodes: Episodes) -> FloatArray:
        """Return the weight of each step, excluding the frequency weight of its episode."""
        pairs = self.pair_index.find_pairs(episodes)
        # Entry t of each prefix sum covers the steps before step t.
        log_ratio_sums = np.cumulative_sum(np.log(self.compute_ratios(episodes, pairs)), include_initial=True)
        log_moment_sums = np.cumulative_sum(self.log_second_moment[pairs], include_initial=True)

        # The product begins with the step at which the second moment exceeds its limit.
        first_steps = np.searchsorted(
            log_moment_sums, log_moment_sums[1:] - self.max_log_second_moment[pairs]
        )
        episode_starts = np.repeat(episodes.offsets[:-1], np.diff(episodes.offsets))
        first_steps = np.clip(first_steps - 1, episode_starts, np.arange(len(pairs)))
        log_weights = log_ratio_sums[1:] - log_ratio_sums[first_steps]
        return self.scale[pairs] * np.exp(np.clip(log_weights, -_MAX_ABS_LOG_WEIGHT, _MAX_ABS_LOG_WEIGHT))


class _PairPass(NamedTuple):
    """A pass over the log that sums step quantities by state-action pair."""

    inputs: EstimationInput
    pair_index: PairIndex

    def sum_by_pair(self, compute_terms: _StepTerms) -> FloatArray:
        """Return a row for each quantity of the picklable `compute_terms`, with its sum over each pair."""
        return self.inputs.dataset.map_reduce(
            partial(_sum_partitions, self.pair_index, self.inputs.truncation_mode, compute_terms),
            np.add,
            _RESULT_BYTES_PER_PAIR * len(self.pair_index.pair_codes),
            "Computing propensity weights",
        )


def fit_propensity_weighting(
    inputs: EstimationInput, mdp: EmpiricalMDP, *, uses_earlier_ratios: bool = True
) -> PropensityWeighting | None:
    """Return the weighting of a log, or None if no propensity varies within a pair.

    Args:
        inputs: The log.
        mdp: The unweighted empirical MDP of the log.
        uses_earlier_ratios: Whether a weight includes the ratios of the earlier steps of its episode.
    """
    if not inputs.log.schema.propensity:
        return None
    counts = mdp.pair_counts
    frequency = mdp.behavior_policy
    pair_pass = _PairPass(inputs, PairIndex(mdp.pair_codes, mdp.action_count))
    propensity_sums, inverse_sums, small_ratio_sums = pair_pass.sum_by_pair(
        partial(_compute_propensity_terms, frequency, np.sqrt(counts))
    )
    # E[mu] E[1 / mu] - 1 is 0 for a constant mu, and is otherwise about its squared coefficient of variation.
    is_varying = propensity_sums * inverse_sums / counts**2 - 1 > MAX_CONSTANT_PROPENSITY_VARIATION**2
    if not is_varying.any():
        return None

    zeros = np.zeros(len(counts))
    weighting = PropensityWeighting(
        pair_index=pair_pass.pair_index,
        frequency=frequency,
        is_weighted=(mdp.sum_by_state(is_varying) > 0)[mdp.pair_state],
        max_ratio=np.maximum(np.sqrt(counts), counts - small_ratio_sums),
        log_second_moment=zeros,
        max_log_second_moment=np.log(np.maximum(mdp.episode_counts, 1))[mdp.pair_group] / 2,
        scale=zeros + 1,
        unsupported_fraction=zeros,
    )
    ratio_sums, squared_ratio_sums = pair_pass.sum_by_pair(partial(_compute_ratio_terms, weighting))
    second_moment = divide_or_default(
        mdp.visit_counts * mdp.sum_by_state(squared_ratio_sums), mdp.sum_by_state(ratio_sums) ** 2
    )
    weighting = replace(
        weighting,
        log_second_moment=np.log(np.maximum(second_moment, 1))[mdp.pair_state],
        unsupported_fraction=_estimate_unsupported_fraction(mdp, ratio_sums, squared_ratio_sums),
    )
    if not uses_earlier_ratios:
        weighting = replace(weighting, max_log_second_moment=zeros - 1)
    weight_sums, squared_weight_sums = pair_pass.sum_by_pair(partial(_compute_weight_terms, weighting))
    return replace(weighting, scale=weight_sums / squared_weight_sums)


def _estimate_unsupported_fraction(
    mdp: EmpiricalMDP, ratio_sums: FloatArray, squared_ratio_sums: FloatArray
) -> FloatArray:
    """Return 1 - the mean ratio of each pair where a score test rejects a mean of 1, and 0 elsewhere.

    The mean ratio estimates the probability that the action has a positive propensity in a visit to the
    state. If that probability is 1, the mean has the variance (E[ratio^2] - b(a | s)) / n(s, a).
    """
    deficit = 1 - ratio_sums / mdp.pair_counts
    variance = np.maximum(squared_ratio_sums / ratio_sums - mdp.behavior_policy, 0) / mdp.pair_counts
    critical_z = -NormalDist().inv_cdf(POSITIVITY_TEST_ERROR_RATE / len(deficit))
    # A deficit that is no larger than the rounding of the propensities is ignored.
    is_significant = deficit > critical_z * np.sqrt(variance) + MAX_CONSTANT_PROPENSITY_VARIATION
    return np.where(is_significant, deficit, 0.0)


def _get_propensities(episodes: Episodes) -> FloatArray:
    assert episodes.propensity is not None
    return np.maximum(episodes.propensity, MIN_PROPENSITY)


def _compute_propensity_terms(
    frequency: FloatArray, ratio_threshold: FloatArray, episodes: Episodes, pairs: IntArray
) -> list[FloatArray]:
    """Return the propensity, its inverse, and the ratio if it is at most `ratio_threshold`."""
    propensities = _get_propensities(episodes)
    ratios = frequency[pairs] / propensities
    return [propensities, 1 / propensities, ratios * (ratios <= ratio_threshold[pairs])]


def _compute_ratio_terms(
    weighting: PropensityWeighting, episodes: Episodes, pairs: IntArray
) -> list[FloatArray]:
    ratios = weighting.compute_ratios(episodes, pairs)
    return [ratios, ratios**2]


def _compute_weight_terms(
    weighting: PropensityWeighting, episodes: Episodes, _pairs: IntArray
) -> list[FloatArray]:
    weights = weighting.compute_weights(episodes)
    return [weights, weights**2]


def _sum_partitions(
    pair_index: PairIndex,
    truncation_mode: TruncationMode,
    compute_terms: _StepTerms,
    partitions: IndexedPartitions,
) -> FloatArray:
    def sum_episodes(episodes: Episodes) -> FloatArray:
        pairs = pair_index.find_pairs(episodes)
        frequency_weights = np.repeat(get_episode_weights(episodes), np.diff(episodes.offsets))
        return np.array(
            [
                np.bincount(pairs, frequency_weights * terms, len(pair_index.pair_codes))
                for terms in compute_terms(episodes, pairs)
            ]
        )

    return reduce(np.add, map(sum_episodes, iter_episodes(partitions, truncation_mode)))
