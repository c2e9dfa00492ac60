"""Confidence intervals of differences, by the method of variance estimates recovery (MOVER).

A *margin* is the distance from a value to one of its confidence limits. The lower margin of A - B combines
the lower margin a of A with the upper margin b of B. For the upper margin of A - B, a is the upper margin of
A and b is the lower margin of B:

    margin^2 = a^2 + b^2 - 2 correlation a b        (Newcombe, 1998; Zou and Donner, 2008)

So a difference inherits the skewness, the allowances and the infinite limits of both intervals. Only sampling
errors are correlated, so in the last term, a b is at most the product of the margins t * standard error.
"""

from statistics import NormalDist

import numpy as np

from stateworth.array_types import IntArray
from stateworth.estimation.group_correlation import Correlation
from stateworth.estimation.tabular import TabularFit
from stateworth.numerics.intervals import IntervalEstimate, approximate_t_quantile


def compute_normal_quantile(level: float) -> float:
    """Return z, such that the interval -z to z has the probability `level` in a normal distribution."""
    return -NormalDist().inv_cdf((1 - level) / 2)


@np.errstate(all="ignore")
def subtract_values(
    fit: TabularFit, nodes: IntArray, baseline_nodes: IntArray, correlation: Correlation | None, level: float
) -> IntervalEstimate:
    """Return `fit.value[nodes] - fit.value[baseline_nodes]` with its limits, or NaN where a node is -1.

    Args:
        fit: The values and their limits.
        nodes: The first node of each difference.
        baseline_nodes: The node that is subtracted.
        correlation: The correlation of each pair of nodes, or None if they are independent.
        level: The confidence level of `fit`.
    """
    margins = np.array([fit.value - fit.low, fit.high - fit.value])
    squared_margins = margins[:, nodes] ** 2 + margins[::-1, baseline_nodes] ** 2
    if correlation is not None and fit.sampling_error is not None:
        z = compute_normal_quantile(level)
        variance, _, dof = fit.sampling_error
        t_margin = approximate_t_quantile(z, dof) * np.sqrt(variance)
        products = correlation.coefficient * np.fmin(
            margins[:, nodes] * margins[::-1, baseline_nodes], t_margin[nodes] * t_margin[baseline_nodes]
        )
        squared_margins = np.maximum(squared_margins - 2 * products, 0)
        if np.isfinite(correlation.dof):
            squared_margins *= (approximate_t_quantile(z, np.array([correlation.dof])) / z) ** 2
    is_paired = (nodes >= 0) & (baseline_nodes >= 0)
    difference = np.where(is_paired, fit.value[nodes] - fit.value[baseline_nodes], np.nan)
    lower_margin, upper_margin = np.sqrt(squared_margins)
    return IntervalEstimate(difference, difference - lower_margin, difference + upper_margin)
