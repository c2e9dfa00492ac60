from contextlib import nullcontext
from datetime import date
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import stateworth as sw
from stateworth.api.estimate import _INCOMPATIBLE_PARAMETERS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def predict_values(estimate, rows, **options):
    return pytest.approx(estimate.predict(rows, **options)["value"].to_list())


def estimate_labels(labels, **options):
    """Return an estimate in which the value of `labels[i]` is i."""
    indices = range(len(labels))
    return sw.estimate({"episode": indices, "state": labels, "reward": indices}, **options)


@pytest.mark.parametrize("credit", [False, True])
def test_predict_appends_values_to_rows_in_order(log, credit):
    rows = pl.DataFrame({"value": [7, 8, 9], " STATE": ["b", "a", "b"]})
    actual = sw.predict(sw.estimate(log, "batch-td", credit=credit), rows)
    assert actual.columns == ["value_", " STATE", "value", "low", "high"]
    assert actual["value_"].to_list() == [7, 8, 9]
    assert actual["value"].to_list() == pytest.approx([5, 6, 5])
    assert_frame_equal(actual["low", "high"], sw.estimate(log, "batch-td").table[[1, 0, 1]]["low", "high"])


def test_predict_counts_unseen_states_across_chunks(log, monkeypatch):
    monkeypatch.setattr("stateworth.tables.readers.CHUNK_ROW_COUNT", 2)
    with pytest.warns(UserWarning, match="In 3 of 5 rows, the state is unseen.*'c'") as records:
        assert predict_values(sw.estimate(log, "batch-td"), {"state": ["a", "c", None, "b", "d"]}) == [
            6,
            None,
            None,
            5,
            None,
        ]
    assert [record.filename for record in records] == [__file__]


@pytest.mark.parametrize(
    ("known_labels", "labels"),
    [
        ([1, 2], [2.0, 1.0]),
        ([1, 2], ["2.0", "1"]),
        (["1", "2"], pl.Series([2, 1], dtype=pl.UInt8)),
        (["1.0", "2.0"], [2, 1]),
        (["01", "1"], ["1", "01"]),
        ([0.1, 0.2], pl.Series([0.2, 0.1], dtype=pl.Float32)),
        (["False", "True"], [True, False]),
        ([False, True], ["TRUE", "FALSE"]),
        ([date(2024, 1, 1), date(2024, 1, 2)], ["2024-01-02", "2024-01-01 00:00:00"]),
        (["a", "b"], pl.Series(["b", "a"], dtype=pl.Categorical)),
        (["a", "b"], pl.Series(["b", "a"], dtype=pl.Enum(["z", "b", "a"]))),
        (["caf\u00e9", "my cart"], ["my\u00a0cart ", "cafe\u0301"]),
    ],
)
def test_predict_matches_equivalent_labels(known_labels, labels):
    assert predict_values(estimate_labels(known_labels), {"state": labels}) == [1, 0]


@pytest.mark.parametrize(
    ("known_labels", "label"),
    [([1, 2], 1.5), (["01", "02"], 1), ([1, 2], "01"), (["a", "b"], "A"), ([300, 301], 44)],
)
def test_predict_does_not_match_different_labels(known_labels, label):
    with pytest.warns(UserWarning, match="unseen"):
        assert predict_values(estimate_labels(known_labels), {"state": [label]}) == [None]


def test_predict_applies_similar_labels():
    rows = {"state": ["CART", "Home"]}
    assert predict_values(estimate_labels(["home", "cart"], similar_labels="merge"), rows) == [1, 0]
    assert predict_values(estimate_labels(["Home", "CART", "cart"], similar_labels="keep"), rows) == [1, 0]
    estimate = estimate_labels(["home", "cart"])
    with pytest.raises(sw.InputError, match="`similar_labels='merge'`"):
        estimate.predict(rows)
    assert predict_values(estimate, rows, similar_labels="merge") == [1, 0]


def test_predict_uses_groups_and_actions(log):
    rows = {"Device": ["desktop", "phone"], "state": ["b", "b"], "action": ["y", "x"]}
    assert predict_values(sw.estimate(log, "batch-td", by="device"), rows) == [9, 3]
    assert predict_values(sw.estimate(log, "batch-td", by_action=True), rows) == [6.5, 2]
    assert predict_values(sw.estimate(log, "batch-td", policy={"a": "x", "b": "y"}), rows) == [6.5, 6.5]
    with pytest.warns(UserWarning, match="did not determine"):
        assert predict_values(sw.estimate(log, by_action=True), {"state": ["a"], "action": ["y"]}) == [None]
    with pytest.raises(sw.InputError, match=r"'device'.*`by`"):
        sw.estimate(log, by="device").predict({"state": ["a"]})


def test_predict_reads_state_column_named_value(log):
    estimate = sw.estimate(log.rename({"state": "value"}), "batch-td", state="value")
    assert predict_values(estimate, {"value": ["b", "a"]}) == [5, 6]


def test_predict_gives_value_of_last_state_of_path():
    paths = {"path": ["a > b", "b", "c > b"], "converted": [1, 0, 0]}
    assert predict_values(sw.estimate(paths, "batch-td"), {"path": ["c -> b", "a"]}) == [1 / 3, 1 / 3]
    assert predict_values(sw.estimate(paths, "mc"), {"state": ["a", "c"]}) == [1, 0]
    assert predict_values(sw.estimate(paths, "mc", history=1), [["a", "b"], ["b"], ["a"]]) == [1, 0, 1]


@pytest.mark.parametrize(
    ("dropped_columns", "options"),
    [
        (["next_state", "terminated"], {}),
        (["next_state", "terminated"], {"where": "step != 1", "state": "state,action"}),
        (["next_state", "terminated"], {"terminated": "state = 2 AND action = 'up'", "cut_off": "end"}),
        ([], {}),
        (["episode", "step"], {}),
    ],
)
def test_predict_with_history_matches_states_of_estimate(dropped_columns, options):
    log = sw.simulate("slippery-grid:size=3", episodes=40, policy="uniform").table.drop(
        "truncated", *dropped_columns
    )
    if "episode" in log:
        log = log.sample(fraction=1, shuffle=True, seed=0)
    log = log.with_row_index("row")
    estimate = sw.estimate(log, "batch-td", gamma=0.9, history=2, credit=True, **options)
    with pytest.warns(UserWarning, match="unseen") if "where" in options else nullcontext():
        actual = estimate.predict(log.drop("reward"))
    assert_frame_equal(actual[estimate.table["row"]]["row", "value"], estimate.table["row", "value"])


def test_predict_with_history_accepts_previous_states_and_duplicates(log):
    estimate = sw.estimate(log, "batch-td", history=1, duplicates="drop")
    assert predict_values(estimate, {"state": ["b", "b"], "state_lag1": ["a", None]}) == [3, 9]
    assert predict_values(estimate, pl.concat([log, log])) == [4, 3, 4, 3, 9] * 2
    assert estimate.predict(log.clear()).is_empty()
    with pytest.raises(sw.InputError, match=r"'episode', 'step'.*'state_lag1'"):
        estimate.predict({"state": ["b"]})


def test_predict_with_history_follows_episodes_across_files(log):
    Path("1.csv").write_text("episode,step,state\n7,10,b\n\n")
    Path("2.csv").write_text("State,Step,Episode\na,9,7\nb,1,8\n")
    assert predict_values(sw.estimate(log, "batch-td", history=1), "?.csv") == [3, 4, 9]


@pytest.mark.parametrize("options", [{}, {"history": 1}])
def test_predict_joins_removal_effects(options):
    paths = {"path": ["a > b", "b", "a"], "converted": [1, 1, 0]}
    sw.estimate(paths, "mc", removal=True, **options).save("model.npz")
    actual = sw.predict("model.npz", {"state": ["b", "a"]})
    assert actual.columns == ["state", "removal_effect", "low", "high", "share"]
    assert actual["removal_effect"].to_list() == pytest.approx([1, 0.5])
    sw.load("model.npz").save("report.html")


def test_predict_joins_group_differences(log):
    estimate = sw.estimate(log, "batch-td", versus="device")
    estimate.save("model.npz")
    actual = sw.predict("model.npz", {"state": ["b"], "device": ["phone"]})
    assert actual["baseline", "difference"].row(0) == ("desktop", pytest.approx(3 - 9))
    assert "difference" in repr(sw.load("model.npz"))
    assert sw.solve(estimate, start=("phone", "b")).overall.item() == pytest.approx(3)


def test_predict_rejects_other_results(log):
    with pytest.raises(sw.InputError, match="not a Solution"):
        sw.predict(sw.solve("cliff"), log)


ARGUMENTS = {"policy": "uniform", "horizon": 2, "versus": "device", "features": "step", "player": "device"}


@pytest.mark.parametrize(
    ("name", "other_name"),
    [(name, other) for name, (other_names, _) in _INCOMPATIBLE_PARAMETERS.items() for other in other_names],
)
def test_estimate_rejects_incompatible_parameters(log, name, other_name):
    with pytest.raises(sw.InputError, match=f"`{name}` cannot be combined with `{other_name}`, because"):
        sw.estimate(log, **{key: ARGUMENTS.get(key, True) for key in (name, other_name)})
