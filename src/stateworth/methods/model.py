"""The model of the environment that a planning method estimates from its own steps.

A pair is a state with one of its actions. An outcome is a next state, or termination. For each pair, the
model estimates the probability and the mean reward of each outcome. The step size of these estimates is
1 / min(n, window) at the pair's n-th step, so they are sample averages until n reaches `window`.

A switch is a step whose outcome or reward differs from that of the pair's previous step. A change of a
deterministic environment causes one switch, whereas a stochastic pair keeps switching. Until its second
switch, the model therefore predicts a pair's latest step, like the model of Sutton and Barto, section 8.2.

The records are NumPy records in compiled code, and instances of the classes below in an online learner.
They are numbered from 1, so that the index 0 means "none".
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stateworth.methods.exploration import SAMPLE_RANGE
from stateworth.methods.signature import Table

_STOCHASTIC_SWITCH_COUNT = 2


@dataclass(slots=True)
class PairRecord:
    """A pair, its latest step, and its entry in the priority queue."""

    state: int = 0
    action: int = 0
    next_state: int = 0
    switch_count: int = 0
    reward: float = 0.0
    discount: float = 0.0
    alpha: float = 0.0  # The step size of the latest step.
    latest_time: float = 0.0  # The value of `ModelTotals.time` at the latest step.
    sample_count: int = 0  # min(n, window)
    first_outcome: int = 0  # The head of a linked list through `OutcomeRecord.next_outcome`.
    queue_position: int = 0


@dataclass(slots=True)
class OutcomeRecord:
    """One outcome of a pair."""

    probability: float = 0.0
    reward: float = 0.0
    discount: float = 0.0
    next_state: int = 0
    pair_index: int = 0
    next_outcome: int = 0  # The next outcome of the same pair.
    next_incoming: int = 0  # The next outcome with the same `next_state`.


@dataclass(slots=True)
class QueueEntry:
    """A pair in the priority queue."""

    priority: float = 0.0
    pair_index: int = 0


@dataclass(slots=True)
class ModelTotals:
    """The counters of one model."""

    time: float = 0.0  # The number of real steps. Only Dyna-Q+ counts them.
    pair_count: int = 0
    outcome_count: int = 0
    queue_length: int = 0


class Model(NamedTuple):
    """The parameters and the storage of one agent's model. `PlanningConfig` describes the parameters."""

    gamma: float
    update_count: int
    window: int
    bonus: float
    threshold: float
    pair_stride: int
    totals: Sequence[ModelTotals]  # It has one entry, because Numba cannot return a record in a tuple.
    pair_indices: Table[int]  # Entry S * pair_stride + A is the index of the pair (S, A) in `pairs`.
    pairs: Table[PairRecord]
    outcomes: Table[OutcomeRecord]
    first_incoming: Table[int]  # By state: the head of a linked list through `OutcomeRecord.next_incoming`.
    queue: Table[QueueEntry]  # See `priority_queue`.


def get_model_index(model: Model, S: int, A: int) -> int:
    """Return the index of the pair (S, A) in `model.pairs`, or 0 if the model does not contain it."""
    return model.pair_indices[S * model.pair_stride + A]


def add_pair(model: Model, S: int, A: int) -> int:
    """Add the pair (S, A) to `model`, and return its index."""
    model.totals[0].pair_count += 1
    pair_index = model.pair_indices[S * model.pair_stride + A] = model.totals[0].pair_count
    pair = model.pairs[pair_index]
    pair.state, pair.action = S, A
    return pair_index


def record_step(model: Model, S: int, A: int, R: float, S_next: int, discount: float, alpha: float) -> int:
    """Update `model` with a real step, and return the index of the pair (S, A)."""
    pair_index = get_model_index(model, S, A) or add_pair(model, S, A)
    pair = model.pairs[pair_index]
    is_first = pair.sample_count == 0
    is_switch = (pair.next_state != S_next) | (pair.reward != R) | (pair.discount != discount)
    pair.sample_count = min(pair.sample_count + 1, model.window)
    pair.alpha = alpha
    if is_first or is_switch or pair.switch_count:  # Otherwise the pair's only outcome is unchanged.
        pair.switch_count = min(pair.switch_count + (is_switch & (not is_first)), _STOCHASTIC_SWITCH_COUNT)
        pair.next_state, pair.reward, pair.discount = S_next, R, discount
        _update_outcomes(model, pair_index)
    return pair_index


def _update_outcomes(model: Model, pair_index: int) -> None:
    """Move the estimates of the pair's outcomes toward its latest step."""
    pair = model.pairs[pair_index]
    weight = 1 / pair.sample_count
    observed_index = 0
    outcome_index = pair.first_outcome
    while outcome_index:
        outcome = model.outcomes[outcome_index]
        outcome.probability *= 1 - weight
        if outcome.next_state == pair.next_state and outcome.discount == pair.discount:
            observed_index = outcome_index
        outcome_index = outcome.next_outcome
    observed = model.outcomes[observed_index or _add_outcome(model, pair_index)]
    observed.probability += weight
    observed.reward += weight / observed.probability * (pair.reward - observed.reward)


def _add_outcome(model: Model, pair_index: int) -> int:
    """Add the outcome of the pair's latest step, with probability 0, and return its index."""
    pair = model.pairs[pair_index]
    model.totals[0].outcome_count += 1
    outcome_index = model.totals[0].outcome_count
    outcome = model.outcomes[outcome_index]
    outcome.next_state, outcome.discount, outcome.pair_index = pair.next_state, pair.discount, pair_index
    outcome.next_outcome = pair.first_outcome
    pair.first_outcome = outcome_index
    if pair.discount:  # With discount 0, the pair's value does not depend on the next state.
        outcome.next_incoming = model.first_incoming[pair.next_state]
        model.first_incoming[pair.next_state] = outcome_index
    return outcome_index


def is_stochastic(pair: PairRecord) -> bool:
    """Return whether the model predicts `pair` from its outcome probabilities, not from its latest step."""
    return pair.switch_count == _STOCHASTIC_SWITCH_COUNT


def sample_outcome(model: Model, pair: PairRecord, random_bits: int) -> OutcomeRecord:
    """Sample one of the outcomes of `pair` according to their probabilities, using 31 `random_bits`."""
    outcome = model.outcomes[pair.first_outcome]
    remainder = random_bits / SAMPLE_RANGE - outcome.probability
    while remainder >= 0 and outcome.next_outcome:
        outcome = model.outcomes[outcome.next_outcome]
        remainder -= outcome.probability
    return outcome
