"""A direct implementation of first-visit weighted importance sampling, for logs without truncation."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

START_NODE = "start"  # The key of the estimate for a whole episode.


class WeightedMean(NamedTuple):
    value: float
    effective_sample_size: float


def compute_weighted_importance(log, target_policy, propensity_column, gamma):
    """Return the `WeightedMean` of the returns from each state and from `START_NODE`.

    `target_policy[state][action]` is the probability of an action under the target policy.
    """
    samples = defaultdict(list)
    for _, episode in log.group_by("episode"):
        G = 0
        weight = 1
        first_visits = {}
        # The steps are read in reverse, so an earlier visit overwrites a later one.
        for step in reversed(episode.rows(named=True)):
            G = step["reward"] + gamma * G
            weight *= target_policy[step["state"]][step["action"]] / step[propensity_column]
            first_visits[step["state"]] = first_visits[START_NODE] = (G, weight)
        for node, sample in first_visits.items():
            samples[node].append(sample)

    estimates = {}
    for node, node_samples in samples.items():
        returns, weights = np.array(node_samples).T
        estimates[node] = WeightedMean(
            value=np.average(returns, weights=weights),
            effective_sample_size=weights.sum() ** 2 / (weights**2).sum(),
        )
    return estimates
