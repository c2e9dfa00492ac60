"""Logs that resemble a fault but must be read, each beside the fault that it resembles."""

import numpy as np
import polars as pl
import pytest

import stateworth as sw
from stateworth.errors import InputError


def build_log(episodes):
    """Return a log of events from a sequence of (states, rewards) for each episode."""
    rows = [
        (episode, state, reward)
        for episode, (states, rewards) in enumerate(episodes)
        for state, reward in zip(states, rewards, strict=True)
    ]
    return pl.DataFrame(rows, schema=["episode", "state", "reward"], orient="row")


def estimate_values(log, **options):
    return dict(sw.estimate(log, "batch-mc", **options).table.select("state", "value").iter_rows())


def write_files(directory, *logs):
    paths = [directory / f"{file_index}.csv" for file_index in range(len(logs))]
    for path, log in zip(paths, logs, strict=True):
        log.write_csv(path)
    return paths


def test_step_cost_with_rare_final_reward_reads_as_reward():
    log = build_log([("abc", [-1, -1, -1])] * 19 + [("abc", [-1, -1, 19]), ("c", [19])])
    assert estimate_values(log)["a"] == pytest.approx((19 * -3 + 17) / 20)


def test_price_of_plan_reads_as_reward():
    log = build_log([("abc", [5, 5, 5]), ("xyz", [20, 20, 20])] * 5)
    assert estimate_values(log) == pytest.approx({"a": 15, "b": 10, "c": 5, "x": 60, "y": 40, "z": 20})


@pytest.mark.parametrize("loss", [("abd", [0, 0, 0]), ("a", [0])])
def test_repeated_outcome_raises(loss):
    log = build_log([("abc", [1, 1, 1]), loss] * 10)
    with pytest.raises(InputError, match="`outcome='reward'`"):
        sw.estimate(log)
    assert estimate_values(log, outcome="reward")["a"] == pytest.approx(0.5)


@pytest.mark.parametrize(
    "columns",
    [
        {"board": [f"board {index}" for index in range(400)]},
        {"sku": range(400)},
        {"x": np.arange(400) // 20, "y": np.arange(400) % 20},
        {"sku": range(400), "rating": np.arange(400) % 5 + 0.5},
    ],
)
def test_unique_discrete_states_are_read(columns):
    log = pl.DataFrame({"episode": range(400), "reward": range(400), **columns})
    assert sw.estimate(log, "batch-mc", state=list(columns)).table["value"].to_list() == list(range(400))


def test_many_numeric_state_columns_raises():
    columns = dict(zip("wxyz", np.random.default_rng(0).integers(50, size=(4, 400)), strict=True))
    with pytest.raises(InputError, match="`features='w,x,y,z'`"):
        sw.estimate(pl.DataFrame({"episode": range(400), "reward": 1, **columns}), state="w,x,y,z")


@pytest.mark.parametrize("episode", [None, "episode"])
def test_overlap_without_order_raises(tmp_path, episode):
    log = build_log([("abc", [1, 2, 4])] * 8)
    paths = write_files(tmp_path, log[:17], log[9:])
    with pytest.raises(InputError, match=r"overlap.*row 2 of .*1\.csv"):
        sw.estimate(paths, episode=episode)


def test_episodes_whose_step_numbers_continue_across_files_are_joined(tmp_path):
    log = build_log([("abab", [1, 2, 3, 4])] * 6).with_columns(step=pl.int_range(24) % 4)
    paths = write_files(tmp_path, log.filter(pl.col("step") < 2), log.filter(pl.col("step") >= 2))
    assert sw.estimate(paths, "batch-mc").overall["value"].item() == pytest.approx(10)


def test_episodes_that_stay_in_one_state_across_files_are_joined(tmp_path):
    log = build_log([("aa", [1, 1])] * 4)
    paths = write_files(tmp_path, log, log.reverse())
    assert sw.estimate(paths, "batch-mc").overall["value"].item() == pytest.approx(4)


@pytest.mark.parametrize(("next_side", "changes_player"), [("x", False), ("o", True)])
def test_empty_next_player_is_read_from_next_row(read_csv_log, next_side, changes_player):
    rows = f"1,x,,a,b,0 1,{next_side},,b,,1"
    log = read_csv_log(f"game,side,next_side,state,next_state,reward {rows}", player="side")
    assert log.partitions[0]().changes_player.tolist() == [changes_player, False]


def test_empty_next_player_of_truncated_episode_is_imputed(read_csv_log):
    rows = "1,x,x,a,b,0 1,x,,b,,1 2,x,,a,b,0"
    log = read_csv_log(f"game,side,next_side,state,next_state,reward {rows}", player="side")
    assert not log.partitions[0]().changes_player.any()


@pytest.mark.filterwarnings("error")
def test_tiny_propensity_does_not_overflow(read_csv_log):
    text = "episode,state,action,reward,propensity 1,a,x,1,1e-300 2,a,y,0,0.5 3,a,x,0,0.5"
    assert read_csv_log(text, actions=True).schema.propensity == "propensity"


def test_group_and_state_names_are_not_patterns():
    log = pl.DataFrame({"episode": range(3), "*": list("ggh"), "^.*$": list("aba"), "reward": [1, 3, 8]})
    overall = sw.estimate(log, "batch-mc", by="*", state="^.*$").overall
    assert overall["*"].to_list() == ["g", "h"]
    assert overall["value"].to_list() == pytest.approx([2, 8])


def build_panel(months):
    """Return a panel of one customer. At gamma 0.5, the values of its states are 3, 4 and 4."""
    return build_log([("abc", [1, 2, 4])]).with_columns(month=pl.Series(months))


@pytest.mark.parametrize("row_order", [[0, 1, 2], [2, 1, 0], [1, 0, 2]])
def test_panel_is_ordered_by_dated_period(row_order):
    log = build_panel(["2024-11", "2024-12", "2025-01"])[row_order]
    assert estimate_values(log, gamma=0.5) == {"a": 3, "b": 4, "c": 4}


def test_panel_out_of_numbered_period_order_raises_and_advice_sorts_it():
    log = build_panel([1, 2, 3]).reverse()
    with pytest.raises(InputError, match="`order='month'`"):
        estimate_values(log)
    assert estimate_values(log, gamma=0.5, order="month") == {"a": 3, "b": 4, "c": 4}


def test_panel_keeps_file_order_if_numbered_period_restarts():
    log = build_log([("abcd", [1, 2, 4, 0])]).with_columns(month=pl.Series([11, 12, 1, 2]))
    assert estimate_values(log, gamma=0.5) == {"a": 3, "b": 4, "c": 4, "d": 0}


def test_episode_column_is_not_inferred_as_order():
    log = build_log([("abc", [1, 2, 4])]).rename({"episode": "sequence"})
    assert "order: as in the file" in sw.estimate(log, episode="sequence").reading
