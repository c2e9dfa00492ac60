"""Labels and episode ids keep their identity and their type."""

import uuid
from datetime import UTC, datetime

import pandas as pd
import polars as pl
import pytest

from stateworth import estimate
from stateworth.logs.options import LogOptions
from stateworth.logs.reader import read_log


def test_episode_ids_are_not_normalized(read_csv_episodes):
    assert len(read_csv_episodes("episode,state,reward 1,a,0 01,a,0 v1,a,0 v1.0,a,0")) == 4


def test_labels_are_not_normalized_and_sort_naturally(read_csv_log):
    expected = ["001", "01", "1", "9", "10", "NA", "null", "s9", "s10"]
    log = read_csv_log("episode,state,reward " + " ".join(f"1,{label},0" for label in reversed(expected)))
    actual = log.states["state"].to_list()
    assert sorted(actual) == sorted(expected)
    assert actual[3:] == expected[3:]  # The first three are numerically equal.


def test_integer_states_match_float_next_states(read_csv_episodes, decode_episodes):
    # pandas stores an integer column with a missing value as floats.
    frame = pd.DataFrame({"state": [1, 2], "reward": [0, 1], "next_state": [2, None], "other": [{}, 3]})
    log = read_log(frame, LogOptions())
    assert decode_episodes(log) == [[(1, 0, 2), (2, 1, None)]]
    assert log.states["state"].dtype == pl.Int64
    assert read_csv_episodes(frame.to_csv()) == [[("1", 0, "2"), ("2", 1, None)]]


def test_float_states_match_integer_next_states(read_csv_episodes):
    expected = [[("1.0", 1, "2.0"), ("2.0", 1, None)]]
    actual = read_csv_episodes("state,next_state,r 1.0,2,1 2.0,3,1")
    assert actual == expected


def test_labels_accept_intervals_and_uuids():
    episode_ids = [uuid.UUID(int=number) for number in range(3)]
    age_bins = pd.cut([20, 30, 50], [0, 40, 90])
    table = estimate(pd.DataFrame({"episode": episode_ids, "state": age_bins, "reward": [1, 0, 1]})).table
    assert table["state", "value"].rows() == [("(0, 40]", 0.5), ("(40, 90]", 1)]


@pytest.mark.parametrize(
    "labels", [[0.0, 1.0], [1e-7, 2.0], [False, True], [datetime(2024, 1, day, tzinfo=UTC) for day in (1, 2)]]
)
def test_policy_labels_match_log_after_csv_round_trip(tmp_path, labels):
    log = pl.DataFrame({"episode": range(400), "state": labels * 200, "action": sorted(labels * 200)})
    log = log.with_columns(reward=pl.col("state") == pl.col("action"))
    policy = pl.DataFrame({"state": labels, "action": labels})
    policy.write_csv(tmp_path / "polars.csv")
    policy.to_pandas().to_csv(tmp_path / "pandas.csv")
    for path in tmp_path.iterdir():
        assert estimate(log, policy=path).overall["value"].item() == pytest.approx(1, abs=0.02)
