"""The random assignment of episodes to cross-fitting folds. A cluster is never split between folds."""

import numpy as np
lazy from scipy.stats import binom

from stateworth.array_types import BitsArray, FloatArray
from stateworth.episodes import Episodes, get_episode_weights
from stateworth.runtime.rng import derive_run_keys, get_random_bits

_MIN_REPEATED_WEIGHT = 1.5  # The smallest frequency weight that rounds to 2 episodes.
_MANTISSA_BIT_COUNT = 52


def derive_unit_keys(episodes: Episodes, seed: int) -> BitsArray:
    """Return a random key for each episode, which the episodes of a cluster share.

    A key depends on `seed` and on the id of the cluster or episode, and not on the order of the rows.
    """
    id_hash = episodes.id_hash if episodes.cluster_hash is None else episodes.cluster_hash
    assert id_hash is not None
    return get_random_bits(derive_run_keys(seed, range(1)), id_hash)


def assign_folds(episodes: Episodes, fold_count: int, seed: int) -> FloatArray:
    """Return the weight of each episode (column) in each fold (row)."""
    weights = get_episode_weights(episodes)
    if fold_count == 1:
        return weights[np.newaxis]
    keys = derive_unit_keys(episodes, seed)
    fold_weights = (keys % np.uint64(fold_count) == np.arange(fold_count)[:, np.newaxis]) * weights
    if episodes.cluster_hash is None and (is_repeated := weights >= _MIN_REPEATED_WEIGHT).any():
        fold_weights[:, is_repeated] = _split_repeats(weights[is_repeated], keys[is_repeated], fold_count)
    return fold_weights


def _split_repeats(weights: FloatArray, keys: BitsArray, fold_count: int) -> FloatArray:
    """Split each frequency weight among the folds by a multinomial draw from the stream of its key.

    The repeats are independent episodes. An even split would give every fold the same sampling error, so that
    no fold would be held out. The draw is a sequence of conditional binomials, each sampled by inversion.
    """
    repeat_counts = weights.round()
    remaining_counts = repeat_counts
    fold_weights = np.empty((fold_count, len(weights)))
    for fold_index in range(fold_count):
        mantissas = get_random_bits(keys, np.array([fold_index])) >> np.uint64(64 - _MANTISSA_BIT_COUNT)
        uniform_draws = (mantissas + 0.5) / 2**_MANTISSA_BIT_COUNT  # Strictly between 0 and 1.
        drawn_counts = binom.ppf(uniform_draws, remaining_counts, 1 / (fold_count - fold_index))
        fold_weights[fold_index] = drawn_counts * (weights / repeat_counts)
        remaining_counts = remaining_counts - drawn_counts
    return fold_weights
