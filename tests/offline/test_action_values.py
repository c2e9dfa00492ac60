"""Test `sw.estimate` with `by_action=True` under the behavior policy."""

import pytest
from offline.log_builders import (
    build_bandit_episodes,
    build_log,
    build_non_markov_log,
    get_finding_kinds,
    get_values,
)

import stateworth as sw


def test_monte_carlo_action_values_are_mean_returns():
    log = build_log([("A", "x", 1), ("A", "x", 2), ("A", "y", 4)], [("A", "y", 0)])

    first_visit = sw.estimate(log, "mc", gamma=0.5, by_action=True)
    every_visit = sw.estimate(log, "batch-mc", gamma=0.5, by_action=True)

    assert get_values(first_visit) == pytest.approx([3, 2])
    expected = [(pytest.approx(3.5), 2, 1), (pytest.approx(2), 2, 2)]
    assert every_visit.table.select("value", "visits", "episodes").rows() == expected


def test_action_values_are_null_for_unlogged_pairs():
    log = build_log(*build_bandit_episodes(a=[-1, -3]), *build_bandit_episodes("t", b=[5, 5]))

    result = sw.estimate(log, by_action=True)

    expected = [("s", "a", -2, 2), ("s", "b", None, 0), ("t", "a", None, 0), ("t", "b", 5, 2)]
    assert result.table.select("state", "action", "value", "visits").rows() == expected
    assert get_finding_kinds(result).count("assumption") == 1


def test_auto_action_values_correct_for_non_markov_state():
    table = sw.estimate(build_non_markov_log(), by_action=True).table

    actual = table.filter(action="go").drop_nulls("value")["value"].to_list()
    assert actual == pytest.approx([0.5, 0], abs=0.02)


def test_sparse_table_omits_unlogged_pairs():
    labels = list(range(1001))
    log = {"episode": labels, "state": labels, "action": labels[::-1], "reward": labels}

    result = sw.estimate(log, by_action=True)

    expected = [(label, 1000 - label, pytest.approx(label)) for label in labels]
    assert result.table.select("state", "action", "value").rows() == expected
