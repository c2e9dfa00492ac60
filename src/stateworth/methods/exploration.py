"""Action selection: epsilon-greedy, softmax and upper-confidence-bound (UCB) exploration.

`q` holds the action values of one state, with minus infinity for unavailable actions. Ties are broken
uniformly at random. The caller supplies the random bits, so these functions are deterministic, and run
unchanged in compiled code and in the online learners.

A `fill_*_policy` function defines a policy by storing its action probabilities in `pi`. With probability
`epsilon`, each of these policies takes a uniformly random action. `counts` holds the number of times that
each action was taken in the state. `sample_epsilon_greedy` and `expected` are shortcuts that need no `pi`.
"""

import math
import sys
from collections.abc import Callable, MutableSequence, Sequence

from stateworth.array_types import FloatArray
from stateworth.validation import parse_float

type Probabilities = MutableSequence[float] | FloatArray
type PolicyFunction = Callable[[Sequence[float], Sequence[float], float, float, Probabilities], None]

SAMPLE_BIT_COUNT = 31  # The number of random bits in one uniform sample.
EPSILON_GREEDY_BIT_COUNT = 2 * SAMPLE_BIT_COUNT

SAMPLE_RANGE = 2.0**SAMPLE_BIT_COUNT
SAMPLE_MASK = 2**SAMPLE_BIT_COUNT - 1
_MAX_SHORT_ROW_LENGTH = 16  # In a longer row, a branch costs less than a second pass.
_MIN_AVAILABLE_VALUE = -sys.float_info.max  # Only an unavailable action has a lower value.


def is_available(action_value: float) -> bool:
    """Return whether `action_value` belongs to an action that its state has."""
    return action_value >= _MIN_AVAILABLE_VALUE


def sample_epsilon_greedy(q: Sequence[float], epsilon: float, random_bits: int) -> int:
    """Return the index of an epsilon-greedy action.

    The upper 31 of the 62 `random_bits` decide whether to explore, and the lower 31 select the action.
    """
    is_exploring = random_bits >> SAMPLE_BIT_COUNT < int(epsilon * SAMPLE_RANGE)
    max_value = max(q)
    threshold = _MIN_AVAILABLE_VALUE if is_exploring else max_value
    return _sample_action_at_least(q, threshold, random_bits & SAMPLE_MASK)


def greedy(q: Sequence[float], luck: int) -> int:
    """Return the index of an action with the maximum value.

    Args:
        q: The action values of one state.
        luck: 31 random bits, which break ties. A control rule can declare a `luck` parameter to get them.
    """
    return _sample_action_at_least(q, max(q), luck)


def _sample_action_at_least(q: Sequence[float], threshold: float, random_bits: int) -> int:
    """Return a uniform sample from `[a for a in range(len(q)) if q[a] >= threshold]`.

    Counting the candidates, instead of building that list, compiles to branchless vector code.
    """
    candidate_count = index_sum = 0
    for index in range(len(q)):
        candidate_count += q[index] >= threshold
        index_sum += index * (q[index] >= threshold)
    if len(q) > _MAX_SHORT_ROW_LENGTH and candidate_count == 1:
        return index_sum
    skip_count = (random_bits * candidate_count) >> SAMPLE_BIT_COUNT
    action = 0
    for value in q:
        if value >= threshold:
            skip_count -= 1
        if skip_count >= 0:
            action += 1
    return action if candidate_count else 0  # There is no candidate if the values have diverged to NaN.


def expected(q: Sequence[float], epsilon: float) -> float:
    """Return the expected action value under the epsilon-greedy policy: (1 - epsilon) max q + epsilon mean q.

    Args:
        q: The action values of one state. The mean excludes unavailable actions.
        epsilon: The exploration probability.
    """
    value_sum = 0.0
    available_count = 0
    for value in q:
        value_sum += value if value >= _MIN_AVAILABLE_VALUE else 0.0
        available_count += value >= _MIN_AVAILABLE_VALUE
    return (1 - epsilon) * max(q) + epsilon * value_sum / (available_count or 1)


def action_probabilities(q: Sequence[float], epsilon: float) -> list[float]:
    """Return the probability of each action under the epsilon-greedy policy.

    Args:
        q: The action values of one state.
        epsilon: The exploration probability.

    Raises:
        InputError: If `epsilon` is not a number from 0 to 1.
    """
    pi = [0.0] * len(q)
    fill_greedy_policy(q, (), parse_float("epsilon", epsilon, 0, 1), 0.0, pi)
    return pi


def fill_greedy_policy(
    q: Sequence[float], counts: Sequence[float], epsilon: float, scale: float, pi: Probabilities
) -> None:
    """Store the epsilon-greedy policy in `pi`. `counts` and `scale` are unused."""
    max_value = max(q)
    for A in range(len(q)):
        pi[A] = 1.0 if q[A] == max_value else 0.0
    _normalize_policy(q, epsilon, pi)


def fill_softmax_policy(
    q: Sequence[float], counts: Sequence[float], epsilon: float, temperature: float, pi: Probabilities
) -> None:
    """Store in `pi` the probabilities proportional to exp(q(a) / temperature). `counts` is unused."""
    max_value = max(q)  # Subtracting the maximum prevents overflow.
    for A in range(len(q)):
        pi[A] = math.exp((q[A] - max_value) / temperature)
    _normalize_policy(q, epsilon, pi)


def fill_ucb_policy(
    q: Sequence[float], counts: Sequence[float], epsilon: float, c: float, pi: Probabilities
) -> None:
    """Store in `pi` the policy that maximizes q(a) + c sqrt(ln t / N(a)) (Sutton and Barto, section 2.7).

    N is `counts`, and t numbers the visits to the state from 1. An untried action has an infinite bound.
    """
    t = 1.0
    for count in counts:
        t += count
    log_t = math.log(t)
    max_bound = -math.inf
    for A in range(len(q)):
        if not is_available(q[A]):
            pi[A] = -math.inf
        else:
            pi[A] = q[A] + c * math.sqrt(log_t / counts[A]) if counts[A] else math.inf
        max_bound = max(max_bound, pi[A])
    for A in range(len(q)):
        pi[A] = 1.0 if pi[A] == max_bound and is_available(q[A]) else 0.0
    _normalize_policy(q, epsilon, pi)


def _normalize_policy(q: Sequence[float], epsilon: float, pi: Probabilities) -> None:
    """Scale the weights in `pi` to sum to 1 - epsilon, and divide epsilon among the available actions."""
    weight_sum = 0.0
    available_count = 0
    for A in range(len(q)):
        weight_sum += pi[A]
        available_count += is_available(q[A])
    for A in range(len(q)):  # The divisors are 0 only if the values have diverged to NaN.
        uniform_probability = epsilon * is_available(q[A]) / (available_count or 1)
        pi[A] = uniform_probability + (1 - epsilon) * pi[A] / (weight_sum or 1)


def sample_action(pi: Probabilities, random_bits: int) -> int:
    """Return the index of an action that is sampled from the probabilities `pi`, using 62 `random_bits`."""
    remainder = random_bits / SAMPLE_RANGE**2
    action = 0
    for A in range(len(pi)):
        if remainder >= 0 and pi[A] > 0:  # A rounding error in the sum cannot select an impossible action.
            action = A
        remainder -= pi[A]
    return action
