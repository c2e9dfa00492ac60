"""Test that `sw.improve` makes no change that depends on a few reward events."""

import numpy as np
import polars as pl
import pytest

import stateworth as sw
from stateworth.offline import policy_iteration


def build_steps(state, action, step_count, event_count=0, event_reward=0.0, mean_reward=0.0, reward_std=0.0):
    """Return one-step episodes with normal rewards, of which `event_count` also have `event_reward`."""
    rewards = np.random.default_rng(ord(action)).normal(mean_reward, reward_std, step_count)
    rewards[:event_count] += event_reward
    return pl.DataFrame({"state": state, "action": action, "reward": rewards, "terminated": True})


def get_changed_actions(*step_tables):
    changes = sw.improve(pl.concat(step_tables).with_row_index("episode")).changes
    return dict(changes.select("state", "action").iter_rows())


@pytest.mark.parametrize("reward_std", [0, 1])
@pytest.mark.parametrize(("event_reward", "better_action"), [(1000, "b"), (-1000, "a")])
@pytest.mark.parametrize(("event_count", "is_changed"), [(7, False), (60, True)])
def test_improve_requires_many_events(event_count, is_changed, event_reward, better_action, reward_std):
    actual = get_changed_actions(
        build_steps("s", "a", 2000, mean_reward=5, reward_std=reward_std),
        build_steps("s", "b", 2000, event_count, event_reward, mean_reward=5, reward_std=reward_std),
    )

    assert actual == ({"s": better_action} if is_changed else {})


def test_improve_ignores_few_events_in_one_state_of_log_with_many_events():
    actual = get_changed_actions(
        build_steps("common", "a", 1000, 200, 1),
        build_steps("common", "b", 1000, 600, 1),
        build_steps("rare", "a", 1000),
        build_steps("rare", "b", 1000, 5, 1),
    )

    assert actual == {"common": "b"}


def test_improve_keeps_change_that_few_events_cannot_cancel():
    actual = get_changed_actions(
        build_steps("s", "a", 2000, 2, -200, reward_std=1),
        build_steps("s", "b", 2000, 1, -200, mean_reward=3, reward_std=1),
    )

    assert actual == {"s": "b"}


def test_improve_returns_last_selection_at_iteration_limit(monkeypatch):
    monkeypatch.setattr(policy_iteration, "MAX_POLICY_ITERATION_COUNT", 1)

    actual = get_changed_actions(build_steps("s", "a", 200, 50, 1), build_steps("s", "b", 200, 150, 1))

    assert actual == {"s": "b"}


@pytest.mark.parametrize(("state_count", "is_changed"), [(3, False), (12, True)])
def test_improve_pools_rare_events_across_states(state_count, is_changed):
    # The state "common" gives the log enough events, so that only the minimum of each state can apply.
    step_tables = [build_steps("common", "a", 1000, 200, 1), build_steps("common", "b", 1000, 600, 1)]
    rare_states = [f"rare {index}" for index in range(state_count)]
    for state in rare_states:
        step_tables += [build_steps(state, "a", 1000), build_steps(state, "b", 1000, 6, 1)]

    actual = get_changed_actions(*step_tables)

    assert actual == dict.fromkeys(["common", *(rare_states if is_changed else [])], "b")
