"""Planning rules, which apply the Q-learning update to steps that a learned `model` predicts.

Section numbers refer to Sutton and Barto, Reinforcement Learning: An Introduction, second edition. Each real
step goes to a `learn_*` function, in place of an update rule. After that, a Dyna agent calls its `simulate_*`
function `planning` times, and applies Q-learning to each step that the function returns.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from stateworth.methods.control import q_learning
from stateworth.methods.exploration import SAMPLE_BIT_COUNT, SAMPLE_MASK, is_available
from stateworth.methods.model import (
    Model,
    PairRecord,
    add_pair,
    get_model_index,
    is_stochastic,
    record_step,
    sample_outcome,
)
from stateworth.methods.priority_queue import pop_pair, push_pair
from stateworth.methods.signature import ActionValues, Rule

type Step = tuple[int, int, float, int, float, float]  # S, A, R, S_next, discount, alpha


class Planner(NamedTuple):
    """The functions of a planning algorithm. `simulate` is None if `learn` performs the planning updates."""

    learn: Rule
    simulate: Callable[[Model, int], Step] | None


class PlanningConfig(NamedTuple):
    """A planning algorithm and its parameters."""

    planner: Planner
    update_count: int  # The number of planning updates after each real step.
    window: int  # The model's estimates have a step size of at least 1 / window.
    bonus: float = 0.0  # The kappa of Dyna-Q+.
    threshold: float = 0.0  # The theta of prioritized sweeping.


def learn_dyna_q(
    Q: ActionValues, S: int, A: int, R: float, S_next: int, discount: float, alpha: float, model: Model
) -> None:
    """Apply Q-learning to a real step, and record the step in the model (section 8.2)."""
    q_learning(Q, S, A, R, S_next, discount, alpha)
    record_step(model, S, A, R, S_next, discount, alpha)


def simulate_dyna_q(model: Model, random_bits: int) -> Step:
    """Return a simulated step of a uniformly random pair of the model, from 62 bits (section 8.2)."""
    return _simulate_step(model, _sample_pair(model, random_bits), random_bits)


def learn_dyna_q_plus(
    Q: ActionValues, S: int, A: int, R: float, S_next: int, discount: float, alpha: float, model: Model
) -> None:
    """Learn like Dyna-Q, and model each untried action of S as a step to S with reward 0 (section 8.3)."""
    if not get_model_index(model, S, A):
        for action in range(len(Q[S])):
            if is_available(Q[S][action]) and not get_model_index(model, S, action):
                pair = model.pairs[add_pair(model, S, action)]
                pair.next_state, pair.discount, pair.alpha = S, model.gamma, alpha
    learn_dyna_q(Q, S, A, R, S_next, discount, alpha, model)
    model.totals[0].time += 1
    model.pairs[get_model_index(model, S, A)].latest_time = model.totals[0].time


def simulate_dyna_q_plus(model: Model, random_bits: int) -> Step:
    """Simulate like Dyna-Q with the reward R + kappa sqrt(tau), tau steps after the pair was last tried."""
    pair = _sample_pair(model, random_bits)
    S, A, R, S_next, discount, alpha = _simulate_step(model, pair, random_bits)
    tau = model.totals[0].time - pair.latest_time
    return S, A, R + model.bonus * math.sqrt(tau), S_next, discount, alpha


def _sample_pair(model: Model, random_bits: int) -> PairRecord:
    """Return a uniformly random pair of the model, using the upper 31 of the 62 `random_bits`."""
    index = (random_bits >> SAMPLE_BIT_COUNT) * model.totals[0].pair_count >> SAMPLE_BIT_COUNT
    return model.pairs[1 + index]


def _simulate_step(model: Model, pair: PairRecord, random_bits: int) -> Step:
    """Return a step of `pair` that is sampled with the lower 31 `random_bits`."""
    if is_stochastic(pair):
        outcome = sample_outcome(model, pair, random_bits & SAMPLE_MASK)
        return pair.state, pair.action, outcome.reward, outcome.next_state, outcome.discount, pair.alpha
    return pair.state, pair.action, pair.reward, pair.next_state, pair.discount, pair.alpha


def learn_prioritized_sweeping(
    Q: ActionValues, S: int, A: int, R: float, S_next: int, discount: float, alpha: float, model: Model
) -> None:
    """Apply an expected update to (S, A), and then to the pairs with the highest priority (section 8.4)."""
    pair_index = record_step(model, S, A, R, S_next, discount, alpha)
    for planned_count in range(model.update_count + 1):
        _apply_expected_update(Q, model, pair_index)
        if planned_count == model.update_count or not model.totals[0].queue_length:
            break
        pair_index = pop_pair(model)


def _apply_expected_update(Q: ActionValues, model: Model, pair_index: int) -> None:
    """Move the pair's value toward its expected target, and queue the pairs whose error may have changed."""
    pair = model.pairs[pair_index]
    S = pair.state
    previous_max = max(Q[S])
    # The expected target includes the value of the next state, so it is passed as a reward with discount 0.
    q_learning(Q, S, pair.action, _compute_expected_target(Q, model, pair_index), S, 0.0, pair.alpha)
    if pair.alpha < 1:
        _queue_by_error(Q, model, pair_index)
    outcome_index = model.first_incoming[S] if max(Q[S]) != previous_max else 0
    while outcome_index:
        outcome = model.outcomes[outcome_index]
        _queue_by_error(Q, model, outcome.pair_index)
        outcome_index = outcome.next_incoming


def _queue_by_error(Q: ActionValues, model: Model, pair_index: int) -> None:
    """Queue the pair with the priority |expected target - Q(S, A)|, if that exceeds `model.threshold`."""
    pair = model.pairs[pair_index]
    priority = abs(_compute_expected_target(Q, model, pair_index) - Q[pair.state][pair.action])
    if priority > model.threshold:
        push_pair(model, pair_index, priority)


def _compute_expected_target(Q: ActionValues, model: Model, pair_index: int) -> float:
    """Return the model's expectation of R + gamma max_a Q(S', a) for the pair."""
    pair = model.pairs[pair_index]
    if not is_stochastic(pair):
        return pair.reward + pair.discount * max(Q[pair.next_state])
    target = 0.0
    outcome_index = pair.first_outcome
    while outcome_index:
        outcome = model.outcomes[outcome_index]
        target += outcome.probability * (outcome.reward + outcome.discount * max(Q[outcome.next_state]))
        outcome_index = outcome.next_outcome
    return target


DYNA_Q = Planner(learn_dyna_q, simulate_dyna_q)
DYNA_Q_PLUS = Planner(learn_dyna_q_plus, simulate_dyna_q_plus)
PRIORITIZED_SWEEPING = Planner(learn_prioritized_sweeping, None)
