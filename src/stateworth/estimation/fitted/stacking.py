"""The weights of the candidate lambdas, from their errors on held-out episodes.

The *blend* is the weighted mean of the candidates so far, which are added in order of increasing lambda. The
least-squares weight w of the next candidate is the slope in the regression

    return - blend = w * (candidate - blend) + noise

on out-of-fold values. Returns are noisy, so the estimate of w is combined with a prior. If the standard error
of w is large, the weight is near the prior mean. If the blend is clearly biased, the weight is near 1.
"""

import numpy as np

from stateworth.array_types import FloatArray
from stateworth.estimation.fitted.transitions import Transitions, sum_by_cluster

_WEIGHT_GRID = np.linspace(0, 1, 51)
_PRIOR_PROBABILITY_OF_ONE = 0.05  # The prior's point mass at w = 1, which discards the blend.
_PRIOR_CONCENTRATION = 6  # The rest of the prior is Beta(alpha, beta), with this alpha + beta.


def compute_candidate_weights(
    transitions: Transitions,
    returns: FloatArray,
    candidate_values: FloatArray,
    prior_weights: FloatArray,
) -> FloatArray:
    """Return the weight of each candidate. The weights are non-negative and sum to 1.

    Args:
        transitions: The steps.
        returns: The Monte Carlo return of each step.
        candidate_values: For each candidate in order of increasing lambda, the out-of-fold value of each
            feature row.
        prior_weights: The weights to use if the returns have no information.
    """
    weights, blend = np.ones(1), candidate_values[0, transitions.row]
    prior_means = prior_weights / np.cumsum(prior_weights)
    for values, prior_mean in zip(candidate_values[1:], prior_means[1:], strict=True):
        difference = values[transitions.row] - blend
        weight = _estimate_weight(transitions, returns - blend, difference, prior_mean)
        weights, blend = np.append((1 - weight) * weights, weight), blend + weight * difference
    return weights


def _estimate_weight(
    transitions: Transitions, residuals: FloatArray, difference: FloatArray, prior_mean: float
) -> float:
    """Return the posterior mean of the slope of `residuals` on `difference`, with cluster-robust errors."""
    products, squares = (
        sum_by_cluster(transitions, factor * difference) for factor in (residuals, difference)
    )
    if squares.sum() == 0:
        return prior_mean
    slope = products.sum() / squares.sum()
    influences = (products - np.clip(slope, 0, 1) * squares) / squares.sum()
    variance = (influences**2 / transitions.copy_count).sum()
    log_likelihood = -0.5 * (_WEIGHT_GRID - slope) ** 2 / (variance + 1e-12)
    midpoints = _WEIGHT_GRID.clip(0.005, 0.995)  # The beta density may be 0 or infinite at 0 and 1.
    alpha, beta = _PRIOR_CONCENTRATION * prior_mean, _PRIOR_CONCENTRATION * (1 - prior_mean)
    prior = midpoints ** (alpha - 1) * (1 - midpoints) ** (beta - 1)
    prior *= (1 - _PRIOR_PROBABILITY_OF_ONE) / prior.sum()
    prior[-1] += _PRIOR_PROBABILITY_OF_ONE
    posterior = prior * np.exp(log_likelihood - log_likelihood.max())
    return float(np.average(_WEIGHT_GRID, weights=posterior))
