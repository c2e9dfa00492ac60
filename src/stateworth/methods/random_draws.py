"""Seeded random numbers for user-defined rules, derived from the 31 random bits of the `luck` parameter.

The arithmetic fits in signed 64-bit integers, so compiled code and Python give the same numbers.
"""

import math

_MASK = 2**32 - 1
_INCREMENT = 0x9E3779B9  # 2^32 divided by the golden ratio.
# The multipliers of a 32-bit hash with low avalanche bias, from Wellons's hash-prospector.
_FIRST_MULTIPLIER = 0x21F0AAAD
_SECOND_MULTIPLIER = 0x735A2D97


def draw_uniform(luck: int, index: int) -> float:
    """Return a uniform random number strictly between 0 and 1.

    Args:
        luck: The rule's `luck` parameter.
        index: Numbers the draws within one call of the rule, from 0. Each index gives an independent draw.
    """
    bits = (luck + (index + 1) * _INCREMENT) & _MASK
    bits = (bits ^ bits >> 16) * _FIRST_MULTIPLIER & _MASK
    bits = (bits ^ bits >> 15) * _SECOND_MULTIPLIER & _MASK
    return ((bits ^ bits >> 15) + 0.5) / 2**32


def draw_normal(luck: int, index: int) -> float:
    """Return a standard normal random number, by the Box-Muller transform.

    Args:
        luck: The rule's `luck` parameter.
        index: As for `draw_uniform`, whose draws are independent of these.
    """
    radius = math.sqrt(-2 * math.log(draw_uniform(luck, -2 * index - 2)))
    return radius * math.cos(2 * math.pi * draw_uniform(luck, -2 * index - 3))
