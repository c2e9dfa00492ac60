import numpy as np
import pandas as pd
import pytest

import stateworth as sw

GRID = "slippery-grid"


def test_policy_array_indexes_text_actions():
    grid = sw.problem(GRID)
    Q = np.zeros((len(grid.states), len(grid.actions)))
    for state, action, value in sw.solve(grid, optimal=True, by_action=True).table.rows():
        Q[state, ["up", "right", "down", "left"].index(action)] = value
    action_indices = Q.argmax(axis=1)
    expected = sw.solve(grid, optimal=True).table["value"].to_list()
    for policy in (
        action_indices,
        action_indices.tolist(),
        action_indices[grid.nonterminal_states],
        np.eye(4)[action_indices],
        pd.Series(action_indices),
    ):
        assert sw.solve(GRID, policy=policy).table["value"].to_list() == pytest.approx(expected)


def test_policy_array_indexes_text_states():
    table = {
        "state": ["a", "a"],
        "action": ["x", "y"],
        "next_state": ["b", "b"],
        "p": [1, 1],
        "reward": [1, 5],
    }
    assert sw.solve(table, policy=[1]).overall.item() == 5
    assert sw.solve(table, policy=[[0.75, 0.25], [0, 0]]).overall.item() == 2


@pytest.mark.parametrize(
    ("policy", "expected_message"), [(np.full(16, 4), "action '4'"), (np.ones((16, 2)) / 2, "has 4 actions")]
)
def test_policy_array_rejects_invalid_entries(policy, expected_message):
    with pytest.raises(sw.InputError, match=expected_message):
        sw.solve(GRID, policy=policy)
