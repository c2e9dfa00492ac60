from datetime import date, datetime, time, timedelta
from itertools import pairwise

import polars as pl
import pytest

from stateworth.errors import InputError
from stateworth.logs.options import LogOptions
from stateworth.logs.reader import read_log


def decode_steps(log):
    """Return each episode as a list of (first feature, reward, first feature of the next state or "end")."""
    features = log.read_features()
    x = features.frame.to_series().to_list()
    decoded = []
    for episodes, rows, next_rows in (load() for load in features.partitions):
        steps = [
            (x[row], reward, "end" if terminated else x[next_row])
            for row, reward, next_row, terminated in zip(
                rows, episodes.reward, next_rows, episodes.terminated, strict=True
            )
        ]
        decoded += [steps[start:stop] for start, stop in pairwise(episodes.offsets)]
    return decoded


def test_columns_get_types_and_missing_values(read_csv_log):
    text = "episode,x,flag,team,bases,quarter,reward 1,1.5,yes,b,001,1,0 1,NA,,a,100,OT,0 1,,no,,000,2,1"
    log = read_csv_log(text, features="x,flag,team,bases,quarter")
    frame = log.read_features().frame
    assert frame.dtypes[:3] == [pl.Float64, pl.Boolean, pl.Enum(["a", "b"])]
    assert frame.rows() == [
        (1.5, True, "b", "001", "1"),
        (None, None, "a", "100", "OT"),
        (None, False, None, "000", "2"),
    ]
    assert log.read_rows()["x"].to_list() == [1.5, None, None]


@pytest.mark.parametrize(("suffix", "store"), [("", "17"), (".parquet", "17"), (".csv", 17.0)])
def test_digits_are_categories_only_in_typed_sources(tmp_path, suffix, store):
    source = rows = pl.DataFrame({"episode": 1, "store": ["17", "4"], "price": ["1.5", "2"], "reward": 1})
    if suffix:
        source = tmp_path / f"log{suffix}"
        (rows.write_csv if suffix == ".csv" else rows.write_parquet)(source)
    assert read_log(source, LogOptions(features="store,price")).read_features().frame.row(0) == (store, 1.5)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (date(2024, 1, 31), datetime(2024, 1, 31)),
        ("2024-01-31T02:00:00+02:00", datetime(2024, 1, 31)),
        ("31/01/2024", datetime(2024, 1, 31)),
        ("01/02/2024", "01/02/2024"),
        ("3-4-3", "3-4-3"),
        (time(1, 2, 3), 3723),
        (timedelta(seconds=1.5), 1.5),
        ("01:02:03", 3723),
        ("12:30", 750),
    ],
)
def test_dates_and_times_are_on_time_scale(cell, expected):
    rows = pl.DataFrame({"episode": 1, "x": [cell, None], "reward": 1})
    assert read_log(rows, LogOptions(features="x")).read_features().frame["x"].to_list() == [expected, None]


def test_events_link_to_next_selected_row(read_csv_log):
    text = "episode,step,x,reward,truncated 2,2,22,0,1 1,2,12,5,0 3,1,-1,9,0 2,1,21,3,0 1,1,11,4,0"
    log = read_csv_log(text, features="x", where="x > 0")
    assert decode_steps(log) == [[(11, 4, 12), (12, 5, "end")], [(21, 3, 22)]]
    assert log.read_features().source_row_count == log.read_rows().height == 4


def test_transitions_without_ids_are_split_at_chain_breaks(read_csv_log):
    log = read_csv_log("x,next_x,reward 1,2.0,0 2,,1 5,6,2 7,8,3 8,9,4", features="x")
    assert decode_steps(log) == [[(1, 0, 2), (2, 1, "end")], [(5, 2, 6)], [(7, 3, 8), (8, 4, 9)]]


def test_one_missing_next_feature_is_not_termination(read_csv_log):
    log = read_csv_log("episode,x,y,next_x,next_y,reward 1,1,1,2,,0 1,2,,,,1", features="x,y")
    assert decode_steps(log) == [[(1, 0, 2), (2, 1, "end")]]


def test_transitions_with_no_end_marker_require_one(read_csv_log):
    text = "episode,x,next_x,reward 1,1,2,0 1,2,3,1"
    with pytest.raises(InputError, match="complete='true'"):
        read_csv_log(text, features="x")
    assert decode_steps(read_csv_log(text, features="x", complete="true")) == [[(1, 0, 2), (2, 1, "end")]]


def test_open_case_waits_in_its_last_row(read_csv_log):
    text = "case,time,x,done 1,2024-01-01,1,0 1,2024-01-03,2,0 2,2024-01-08,3,1"
    log = read_csv_log(text, features="x", elapsed="days")
    assert decode_steps(log) == [[(1, 2, 2), (2, 5, 2)], [(3, 0, "end")]]


def test_tied_rows_with_different_features_are_not_duplicates(read_csv_log):
    log = read_csv_log("episode,step,x,reward 1,1,1,0 1,1,2,0 1,1,2,0", features="x", duplicates="drop")
    assert decode_steps(log) == [[(1, 0, 2), (2, 0, "end")]]


def test_state_code_is_group_index(tmp_path):
    for index, (arm, x) in enumerate([("b", "u"), ("a", "v")]):
        rows = pl.DataFrame({"episode": index, "arm": arm, "x": [x, x], "reward": 1})
        rows.write_parquet(tmp_path / f"{index}.parquet")
    log = read_log(tmp_path / "*.parquet", LogOptions(features=["x"], by="arm"))
    features = log.read_features()
    assert log.states["arm"].to_list() == ["a", "b"]
    assert features.partitions[0]().episodes.state.tolist() == [1, 1, 0, 0]
    assert features.frame["x"].to_list() == ["u", "u", "v", "v"]


@pytest.mark.parametrize("option", [{"state": "x"}, {"path": "x"}, {"history": 1}])
def test_options_of_discrete_states_are_rejected(read_csv_log, option):
    with pytest.raises(InputError, match="`features` cannot be combined"):
        read_csv_log("episode,x,reward 1,1,0", features="x", **option)


def test_date_format_applies_to_features():
    rows = pl.DataFrame({"episode": 1, "x": ["01/02/2024"], "reward": 1})
    log = read_log(rows, LogOptions(features="x", date_format="%d/%m/%Y"))
    assert log.read_features().frame["x"].to_list() == [datetime(2024, 2, 1)]
