import pytest

from stateworth import problem, solve


def test_stochastic_wind_varies_only_in_windy_columns():
    transitions = problem("windy:stochastic=true").table.filter(action="right")
    state_with_wind, state_without_wind = 56, 50  # Columns 6 and 0 of row 5.
    assert transitions.filter(state=state_with_wind)["next_state"].to_list() == [47, 37, 27]
    assert set(transitions.filter(state=state_without_wind)["next_state"]) == {51}


def test_dyna_maze_shortest_path_has_14_steps():
    assert solve("dyna-maze", optimal=True).overall["value"].item() == pytest.approx(0.95**13)
