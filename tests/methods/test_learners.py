import copy
import pickle

import numpy as np
import pytest

import stateworth as sw
from stateworth.methods import action_probabilities

TIED_PROBABILITIES = [0.475, 0.475, 0.025, 0.025]  # With epsilon 0.1, when two of four actions are greedy.


def test_update_does_not_bootstrap_after_termination():
    learner = sw.TD(step=1, initial=5).learner(gamma=0.9)
    learner.update("s", 1, "s", terminated=True)
    assert learner.values == {"s": 1}


@pytest.mark.parametrize(("visits", "expected"), [("first", 2), ("every", 1.5)])
def test_monte_carlo_handles_repeated_state(visits, expected):
    learner = sw.MonteCarlo(visits=visits).learner(gamma=1)
    learner.update("A", 1, "A")
    learner.update("A", 1, None, terminated=True)
    assert learner.table.rows() == [("A", expected)]


def test_update_keeps_double_precision_for_float32_rewards():
    learner = sw.MonteCarlo().learner(gamma=1)
    for reward in np.repeat(np.float32([1000, 1001]), 20_000):
        learner.update("s", reward, None)
    assert learner.value("s") == pytest.approx(1000.5, abs=1e-9)


@pytest.mark.parametrize("step", [0.1, "1/n"])
def test_update_rejects_text_reward(step):
    with pytest.raises(sw.InputError, match="must be a number"):
        sw.TD(step=step).learner().update("s", "3", None)


@pytest.mark.parametrize("step", [0.1, "1/n"])
@pytest.mark.parametrize("reward", [float("nan"), float("inf")])
def test_update_rejects_nonfinite_reward(step, reward):
    learner = sw.TD(step=step).learner()
    with pytest.raises(sw.InputError, match="'cart'"):
        learner.update("cart", reward, "checkout")
    assert learner.values == {}


@pytest.mark.parametrize("copy_learner", [copy.deepcopy, lambda learner: pickle.loads(pickle.dumps(learner))])
@pytest.mark.parametrize(
    ("method", "action"),
    [(sw.MonteCarlo(initial={"b": 1}), {}), (sw.Sarsa(step=1, n=2), {"action": 0})],
)
def test_copied_learner_is_independent(copy_learner, method, action):
    original = method.learner(1, actions=1)
    original.update("a", reward=1.0, next_state="b", **action)
    duplicate = copy_learner(original)
    original.update("b", reward=2.0, next_state=None, **action)
    duplicate.update("b", reward=5.0, next_state=None, **action)
    assert original.table.filter(state="a")["value"].item() == 3
    assert duplicate.table.filter(state="a")["value"].item() == 6


def test_action_probabilities_split_ties():
    assert action_probabilities([1, 1, 0, 0], 0.1) == pytest.approx(TIED_PROBABILITIES)


def test_act_samples_from_action_probabilities():
    sample_count = 20_000
    learner = sw.QLearning(step=1, epsilon=0.1).learner(gamma=1, actions="abcd")
    for action in "ab":
        learner.update("s", action, 1.0, None, terminated=True)
    samples = [learner.act("s") for _ in range(sample_count)]
    for action, expected in zip("abcd", TIED_PROBABILITIES, strict=True):
        standard_error = (expected * (1 - expected) / sample_count) ** 0.5
        assert learner.probabilities("s")[action] == pytest.approx(expected)
        assert abs(samples.count(action) / sample_count - expected) < 4 * standard_error


@pytest.mark.parametrize(("method", "message"), [(sw.BatchTD(), "whole log"), (sw.TD(n=[1, 2]), "sweep")])
def test_learner_requires_single_incremental_method(method, message):
    with pytest.raises(sw.InputError, match=message):
        method.learner()
