"""An empirical Bayes prior for how much the choice of action affects the outcome of a step.

The *effect size* of a pair is the squared difference between its mean outcome and that of the other steps in
its state, divided by the variance in the state. A U-statistic over products of distinct steps estimates it
without bias. Under a prior effect size e, the advantage of a pair with n steps is multiplied by the shrinkage
factor n e / (n e + 1).

Two outcomes are measured: the next state, and the TD target r + gamma V(s'). An effect on the next state is
detectable with far fewer steps, so it sets the prior of each *stratum*: the pairs of a group whose step
counts lie between the same powers of 2. Only an effect on the TD target changes the value, so the prior is
clipped to the confidence interval of that effect. If neither effect is significant, the prior is 0.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy.special import chdtri

from stateworth.array_types import FloatArray, IntArray
from stateworth.numerics.arrays import divide_or_default
from stateworth.offline.calibration import ONE_SIGMA_TAIL_PROBABILITY, OUTLIER_THRESHOLD_OFFSET
from stateworth.offline.empirical_mdp import EmpiricalMDP

_ZERO_VARIANCE_TOLERANCE = 1e-9  # Smaller variation, relative to the outcome's magnitude, is rounding error.
_MIN_STEP_COUNT = 2  # A U-statistic needs two distinct steps in each of the samples that it compares.


class EffectPrior(NamedTuple):
    """The prior of each pair.

    Attributes:
        effect: The effect size that determines the shrinkage factor.
        conservative_effect: The larger of `effect` and the group's effect size, for bounding a possible loss.
        credibility: (The group's mean effect size on the TD target / its critical value)^2, with the ratio
            clipped to [0, 1]. It is 1 for a pair whose own effect size is an outlier.
    """

    effect: FloatArray
    conservative_effect: FloatArray
    credibility: FloatArray


class _EffectEstimates(NamedTuple):
    """The effect size of each pair. With no true effect, it is about (chi-squared(1) - 1) / `precision`."""

    effect: FloatArray
    precision: FloatArray  # 0 if the pair has no estimate.
    design_effect: FloatArray  # m / (m - 1), because the m pairs of a state give only m - 1 contrasts.


class _PooledEffect(NamedTuple):
    """For each pair, the mean effect size of its stratum, and the critical value for testing that it is 0."""

    mean: FloatArray
    critical_value: FloatArray

    @property
    def significant_mean(self) -> FloatArray:
        """The mean where it exceeds the critical value, and 0 elsewhere."""
        return self.mean * (self.mean > self.critical_value)


class _ProductSums(NamedTuple):
    """For each pair, sums of the product k(i, j) of the outcomes of steps i and j, over its own steps i."""

    within_pair: FloatArray  # j is any step of the pair, including i.
    within_state: FloatArray  # j is any step of the pair's state, including i.
    diagonal: FloatArray  # j = i.


def estimate_effect_prior(mdp: EmpiricalMDP, V: FloatArray, level: float) -> EffectPrior:
    """Estimate the prior effect size of each pair from the log itself.

    Args:
        mdp: The empirical MDP.
        V: The state values of the behavior policy.
        level: The confidence level. The significance level of the tests is 1 - `level`.

    Returns:
        The prior of each pair of `mdp`.
    """
    alpha = 1 - level
    groups = mdp.pair_group
    count_bins = np.log2(np.maximum(mdp.pair_counts, 1)).astype(int)
    bin_count = count_bins.max() + 1
    strata = groups * bin_count + count_bins

    target_effects = _estimate_target_effects(mdp, V)
    next_state_effects = _estimate_next_state_effects(mdp)
    group_target_effect = _pool_effects(target_effects, groups, alpha / 2)
    group_next_state_effect = _pool_effects(next_state_effects, groups, alpha).significant_mean
    group_effect = np.maximum(group_next_state_effect, group_target_effect.significant_mean)

    effect = np.where(
        group_next_state_effect > 0,
        _shrink_stratum_effects(next_state_effects, strata, group_next_state_effect),
        group_target_effect.significant_mean,
    )

    # The interval of the effect on the targets has a Bonferroni correction for the number of strata.
    mean, half_width = _pool_effects(target_effects, strata, alpha / 2 / bin_count)
    effect = np.clip(effect, mean - half_width, np.maximum(mean + half_width, 0)) * (group_effect > 0)

    # Pooling would hide one pair with a large effect among thousands with none, so each is also tested alone.
    outlier_threshold = 2 * np.log(len(strata)) + OUTLIER_THRESHOLD_OFFSET
    is_outlier = target_effects.effect * target_effects.precision > outlier_threshold
    effect = np.where(is_outlier, np.maximum(effect, target_effects.effect), effect)

    significance_ratio = divide_or_default(group_target_effect.mean, group_target_effect.critical_value)
    return EffectPrior(
        effect=effect,
        conservative_effect=np.maximum(effect, group_effect),
        credibility=np.where(is_outlier, 1.0, np.clip(significance_ratio, 0, 1) ** 2),
    )


def _shrink_stratum_effects(
    estimates: _EffectEstimates, strata: IntArray, group_effect: FloatArray
) -> FloatArray:
    """Return the mean effect size of each pair's stratum, shrunk toward `group_effect`.

    The standard deviation of the true effect among strata is assumed to equal `group_effect`.
    """
    mean, standard_error = _pool_effects(estimates, strata, ONE_SIGMA_TAIL_PROBABILITY)
    reliability = divide_or_default(group_effect**2, group_effect**2 + standard_error**2)
    return np.maximum(group_effect + reliability * (mean - group_effect), 0)


def _pool_effects(estimates: _EffectEstimates, strata: IntArray, alpha: float) -> _PooledEffect:
    """Return the inverse-variance weighted mean of each stratum, and its critical value at level `alpha`.

    With no true effect, the mean is a weighted sum of centered chi-squared variables. Satterthwaite's
    approximation gives its degrees of freedom.
    """
    weights = estimates.precision**2
    weight_sums = np.bincount(strata, weights)
    precision_sums = np.bincount(strata, estimates.precision)
    mean = divide_or_default(np.bincount(strata, weights * estimates.effect), weight_sums)

    dof = divide_or_default(precision_sums**2, np.bincount(strata, weights * estimates.design_effect))
    dof = np.maximum(dof, 1)
    null_scale = divide_or_default(precision_sums, weight_sums)
    critical_value = np.where(weight_sums > 0, null_scale * (chdtri(dof, alpha) / dof - 1), np.inf)
    return _PooledEffect(mean[strata], critical_value[strata])


def _estimate_target_effects(mdp: EmpiricalMDP, V: FloatArray) -> _EffectEstimates:
    """Estimate the effects on the TD target. k(i, j) is the product of the TD errors of the two steps."""
    td_errors = mdp.sum_residual_powers(V, baseline=V[mdp.pair_state])
    variance = divide_or_default(mdp.sum_by_state(td_errors.second), mdp.visit_counts - 1)
    variance[variance < (_ZERO_VARIANCE_TOLERANCE * V) ** 2] = 0
    products = _ProductSums(
        within_pair=td_errors.first**2,
        within_state=td_errors.first * mdp.sum_by_state(td_errors.first)[mdp.pair_state],
        diagonal=td_errors.second,
    )
    return _estimate_effects(mdp, products, variance, relative_product_std=np.ones(mdp.state_count))


def _estimate_next_state_effects(mdp: EmpiricalMDP) -> _EffectEstimates:
    """Estimate the effects on the next state.

    k(i, j) is 0 unless both steps reach the same next state. Then it is 1 / (m - 1), where m steps of the
    state reach that next state, so that agreement on a rare next state has more weight.
    """
    counts = mdp.transition_counts
    _, edge_indices = np.unique(
        mdp.transition_state * np.int64(mdp.state_count + 1) + mdp.next_state, return_inverse=True
    )
    edge_counts = np.bincount(edge_indices, counts)[edge_indices]  # m, for each transition
    product = 1 / np.maximum(edge_counts - 1, 1)
    products = _ProductSums(
        within_pair=mdp.sum_by_pair(product * counts * counts),
        within_state=mdp.sum_by_pair(product * counts * edge_counts),
        diagonal=mdp.sum_by_pair(product * counts),
    )

    match_counts = counts * np.maximum(edge_counts - 1, 0)

    def average_over_distinct_steps(per_transition: FloatArray) -> FloatArray:
        """Return each state's mean over all i != j of `per_transition`, taken as 0 if next states differ."""
        sums = mdp.sum_by_state(mdp.sum_by_pair(match_counts * per_transition))
        return divide_or_default(sums, mdp.visit_counts * (mdp.visit_counts - 1))

    mean_product = average_over_distinct_steps(product)
    product_std = np.sqrt(np.maximum(average_over_distinct_steps(product**2) - mean_product**2, 0))
    variance = divide_or_default(mdp.sum_by_state(products.diagonal), mdp.visit_counts) - mean_product
    variance[variance < _ZERO_VARIANCE_TOLERANCE * mean_product] = 0
    return _estimate_effects(mdp, products, variance, divide_or_default(product_std, variance))


def _estimate_effects(
    mdp: EmpiricalMDP, products: _ProductSums, variance: FloatArray, relative_product_std: FloatArray
) -> _EffectEstimates:
    """Compare each pair with the other steps of its state, by the unbiased squared maximum mean discrepancy.

        effect = (mean k in the pair - 2 mean k across + mean k in the other steps) / variance

    Args:
        mdp: The empirical MDP.
        products: The sums of k. The means exclude the terms with i = j.
        variance: The variance of the outcome in each state.
        relative_product_std: For each state, the standard deviation of k(i, j), divided by `variance`.
    """
    states = mdp.pair_state
    own_counts = mdp.pair_counts
    other_counts = mdp.visit_counts[states] - own_counts
    is_estimable = (
        (own_counts >= _MIN_STEP_COUNT)
        & (other_counts >= _MIN_STEP_COUNT)
        & (variance[states] > 0)
        & mdp.is_determined[states]
    )
    own_weight = divide_or_default(is_estimable, own_counts * (own_counts - 1))
    cross_weight = divide_or_default(is_estimable, own_counts * other_counts)
    other_weight = divide_or_default(is_estimable, other_counts * (other_counts - 1))

    own_sum = products.within_pair - products.diagonal
    cross_sum = products.within_state - products.within_pair
    state_sum = mdp.sum_by_state(products.within_state - products.diagonal)[states]
    other_sum = state_sum - 2 * products.within_state + products.within_pair + products.diagonal
    squared_difference = own_sum * own_weight - 2 * cross_sum * cross_weight + other_sum * other_weight

    null_scale = relative_product_std[states] * np.sqrt(own_weight + 2 * cross_weight + other_weight)
    logged_action_counts = mdp.sum_by_state(own_counts > 0)[states]
    return _EffectEstimates(
        effect=divide_or_default(squared_difference, variance[states]),
        precision=divide_or_default(is_estimable, null_scale),
        design_effect=divide_or_default(logged_action_counts, logged_action_counts - 1),
    )
