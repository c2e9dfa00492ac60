"""Softmax, upper-confidence and episode-dependent exploration. `engine/test_control` covers the kernels."""

import math
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import stateworth as sw
from stateworth.methods import draw_normal, draw_uniform


def create_learner(method, rewards):
    """Return a learner that has taken action A once for each of `rewards[A]`."""
    learner = sw.method(method).learner(actions=len(rewards))
    for action, action_rewards in enumerate(rewards):
        for reward in action_rewards:
            learner.update("s", action, reward, None)
    return learner


@pytest.mark.parametrize(
    ("parameters", "rewards", "expected"),
    [
        ("temperature=2", [[0], [2 * math.log(3)]], [0.25, 0.75]),
        ("temperature=2,epsilon=0.5", [[0], [2 * math.log(3)]], [0.375, 0.625]),
        ("temperature=1e-300", [[1e6], [1e6], [0]], [0.5, 0.5, 0]),
        ("temperature=0", [[1], [0]], [1, 0]),
        ("ucb=1", [[9], [], []], [0, 0.5, 0.5]),
        # The bounds are 1 + c sqrt(ln 6 / 4) and c sqrt(ln 6), which are equal at c = 1.494.
        ("ucb=1.48", [[1] * 4, [0]], [1, 0]),
        ("ucb=1.51", [[1] * 4, [0]], [0, 1]),
        ("epsilon=1/episode", [[1] * 2, [0]], [0.875, 0.125]),
        ("epsilon=0.8*0.5^episode", [[1], [0]], [0.95, 0.05]),
    ],
)
def test_actions_match_stated_probabilities(parameters, rewards, expected):
    learner = create_learner(f"q-learning:step=1,{parameters}", rewards)
    assert list(learner.probabilities("s").values()) == pytest.approx(expected)
    counts = Counter(learner.act("s") for _ in range(4000))
    for action, p in enumerate(expected):
        assert abs(counts[action] / 4000 - p) <= 4 * math.sqrt(p * (1 - p) / 4000)


def test_epsilon_function_of_episode_counts_episodes():
    learner = sw.QLearning(step=1, epsilon=lambda episode: 1 / episode).learner(actions=2)
    for truncated in (False, False, True, False):
        learner.update("s", 0, 1, "t", truncated=truncated)
    assert learner.probabilities("s") == {0: 0.75, 1: 0.25}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("sarsa:temperature=1,ucb=1", "only one"),
        ("sarsa:temperature=-1", "`temperature` must be"),
        ("sarsa:step=1/episode", "Only `epsilon`"),
        ("sarsa:epsilon=2^episode", "base in `epsilon`"),
        ("dyna-q:planning=-1", "`planning` must be"),
    ],
)
def test_invalid_exploration_raises_input_error(text, expected_message):
    with pytest.raises(sw.InputError, match=expected_message):
        sw.method(text)


@pytest.mark.parametrize(("problem", "expected"), [("slippery-grid", 1.6089), ("cliff", -13)])
def test_sarsa_recipe_in_manual_reaches_optimum(problem, expected):
    manual = (Path(__file__).parents[2] / "docs" / "methods.md").read_text(encoding="utf-8")
    method, steps = re.search(rf"compare {problem} -m '(sarsa.*)' --steps (\S+)", manual).groups()
    study = sw.compare(problem, method, runs=8, steps=float(steps))
    assert study.curves["greedy_value"][-1] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("draw", "distribution"), [(draw_uniform, "uniform"), (draw_normal, "norm")])
def test_draws_have_their_distribution_and_are_uncorrelated(draw, distribution):
    draws = np.array([[draw(luck, index) for index in range(2)] for luck in range(5000)])
    assert stats.kstest(draws.ravel(), distribution).pvalue > 0.001
    assert abs(np.corrcoef(draws.T)[0, 1]) < 4 / math.sqrt(len(draws))
