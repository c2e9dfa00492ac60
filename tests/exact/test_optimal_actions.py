"""The list of all optimal actions."""

import pickle

import pytest

import stateworth as sw


def test_optimal_actions_match_textbook_gridworld():
    solution = pickle.loads(pickle.dumps(sw.solve("gridworld", optimal=True)))
    actions = solution.optimal_actions.group_by("state", maintain_order=True).agg("action")["action"]
    # Figure 3.5 of Sutton and Barto.
    assert actions.list.len().to_list() == [1, 4, 1, 4, 1, 2, 1, 2, 1, 1, *[2, 1, 2, 2, 2] * 3]
    assert actions.list.first().equals(solution.table["action"])
    assert sw.solve("gridworld").optimal_actions is None


def test_all_ties_selects_main_table_and_keeps_grid():
    solution = sw.solve("gridworld", optimal=True, all_ties=True)
    assert solution.table.filter(state=5)["action"].to_list() == ["up", "right"]
    assert "24.4 ↑→↓←" in repr(solution)


@pytest.mark.parametrize("options", [{}, {"optimal": True, "by_action": True}])
def test_all_ties_rejects_conflicting_options(options):
    with pytest.raises(sw.InputError, match="all_ties"):
        sw.solve("gridworld", all_ties=True, **options)
