"""Counter-based random streams, using SplitMix64 (Steele, Lea and Flood, 2014).

Draw t of a stream depends only on the stream's key and on t. Results are therefore independent of block sizes
and of the number of workers, and a loop over t can be vectorized.

Any change to these formulas changes every seeded result.
"""

from typing import Any

import numpy as np

from stateworth.array_types import BitsArray, IntArray

# The constants of SplitMix64. The increment is 2^64 divided by the golden ratio.
_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
_SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)


def get_random_bits(key: int | np.integer | IntArray, position: int | np.integer | IntArray) -> Any:
    """Return the 64 random bits at `position` in the stream identified by `key`.

    It works in kernels and in Python. The result is a uint64, or an array of them if an argument is an array.
    """
    return _apply_finalizer(key + (np.uint64(position) + np.uint64(1)) * _INCREMENT)


def derive_run_keys(seed: int, runs: range) -> BitsArray:
    """Return the stream key of each run index in `runs`, for the given `seed`."""
    root_key = get_random_bits(np.array([seed], np.uint64), np.zeros(1, np.uint64))
    return get_random_bits(root_key, np.arange(runs.start, runs.stop, dtype=np.uint64))


def sample_standard_normal(bits: int | np.integer) -> float:
    """Sample a standard normal by the Box-Muller transform, from the stream whose key is `bits`."""
    radius = np.sqrt(-2 * np.log((get_random_bits(bits, 0) + 1.0) / 2.0**64))
    angle = 2 * np.pi * (get_random_bits(bits, 1) / 2.0**64)
    return radius * np.cos(angle)


def hash_integer_pairs(first: IntArray, second: IntArray) -> BitsArray:
    """Return a 64-bit hash of each pair `(first[i], second[i])`."""
    hashes = np.zeros(len(first), np.uint64)
    for integers in (first, second):
        hashes += integers.astype(np.uint64) + _INCREMENT
        hashes = _apply_finalizer(hashes)
    return hashes


def _apply_finalizer(bits: Any) -> Any:
    """Mix `bits`, a uint64 or an array of them, with the SplitMix64 finalizer. An array is overwritten."""
    bits ^= bits >> np.uint64(30)
    bits *= _FIRST_MULTIPLIER
    bits ^= bits >> np.uint64(27)
    bits *= _SECOND_MULTIPLIER
    bits ^= bits >> np.uint64(31)
    return bits
