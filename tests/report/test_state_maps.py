import dataclasses

import polars as pl
import pytest
from matplotlib.figure import Figure
from report.result_builders import build_policy, build_solution

from stateworth.report.html import render_page


def get_tick_labels(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def build_tuple_solution(states):
    return build_solution(table=pl.DataFrame({"state": states, "value": range(len(states))}), layout=None)


def test_value_map_orders_components_by_value():
    ax = build_tuple_solution(["(13, 10)", "(13, 2)", "(4, 10)"]).plot(Figure().add_subplot())
    assert (get_tick_labels(ax.yaxis), get_tick_labels(ax.xaxis)) == (["4", "13"], ["2", "10"])
    assert ax.images[0].get_array().tolist() == [[None, 2], [1, 0]]


def test_policy_map_has_panel_for_each_third_component():
    states = ["(4, 1, True)", "(4, 1, False)", "(5, 1, False)"]
    table = pl.DataFrame({"state": states, "action": ["stick", "hit", "stick"], "value": 0.5})
    policy = dataclasses.replace(build_policy(), table=table)
    ax = policy.plot(Figure().add_subplot())
    assert ax.images[0].get_array().tolist() == [[0, None, 1], [1, None, None]]
    assert [text.get_text() for text in ax.get_legend().texts] == ["action hit", "action stick"]
    assert "Value by state" in render_page(policy.build_report_spec())


@pytest.mark.parametrize(
    "states",
    [
        ["(1, 2)", "start"],
        ["(1, 2)", "(1, 2, 3)"],
        ["(1, 2, 3, 4)"],
        [f"({index}, {index})" for index in range(20)],
    ],
)
def test_states_that_fill_no_matrix_have_no_map(states):
    assert not build_tuple_solution(states).plot(Figure().add_subplot()).images
