import numpy as np
import pytest

import stateworth as sw


def test_returns_are_discounted():
    assert sw.returns([0, 0, 1], gamma=0.5) == [0.25, 0.5, 1]


def test_td_errors_sum_to_monte_carlo_error():
    gamma = 0.9
    rewards, values = np.random.default_rng(0).normal(size=(2, 9))
    expected = np.array(sw.returns(rewards, gamma)) - values
    actual = sw.returns(sw.td_errors(rewards, values, gamma), gamma)
    assert actual == pytest.approx(expected)
