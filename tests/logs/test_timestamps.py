"""Dates and times as the order of the rows, and elapsed time as the reward."""

import pandas as pd
import pytest

from stateworth import InputError, estimate


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("case,timestamp,activity 1,2024-03-02T06:00,b 1,2024-03-01T18:00,a", {}),
        ("case,date,time,activity 1,2024-03-02,06:00,b 1,2024-03-01,18:00,a", {}),
        ("case,step,time,activity 1,2,18:00,b 1,1,06:00,a", {}),
        ("case,time,activity 1,2,b 1,1.5,a", {}),
        ("case,time,activity 1,1700043200,b 1,1700000000,a", {"date_format": "seconds"}),
    ],
)
def test_elapsed_uses_time_until_next_row_as_reward(read_csv_episodes, text, options):
    assert read_csv_episodes(text, elapsed="days", **options) == [[("a", 0.5, "b"), ("b", 0, None)]]


@pytest.mark.parametrize(
    "months",
    [["2024-10", "2024-02"], pd.PeriodIndex(["2024-10", "2024-02"], freq="M")],
    ids=["text", "period"],
)
def test_order_accepts_months(months):
    log = pd.DataFrame({"customer": 1, "state": ["late", "early"], "month": months, "reward": 1})
    assert estimate(log, order="month").table["state", "value"].rows() == [("early", 2), ("late", 1)]


@pytest.mark.parametrize(
    ("header", "options"),
    [
        ("event_date,event_time", {}),
        ("Start_Date,Start_Time", {}),
        ("date,start_time", {}),
        ("opened_date,time", {"order": "opened_date,time"}),
        ("d,clock", {"order": "d,clock"}),
    ],
)
@pytest.mark.parametrize(
    ("first_day", "second_day"), [("2024-01-31", "2024-02-01"), ("20240131", "20240201")]
)
def test_elapsed_combines_time_of_day_with_date(read_csv_episodes, header, options, first_day, second_day):
    text = f"case,{header},state 1,{second_day},9:00,b 1,{first_day},16:00,a"
    assert read_csv_episodes(text, elapsed="hours", **options) == [[("a", 17, "b"), ("b", 0, None)]]


@pytest.mark.parametrize(
    ("text", "options", "expected_reward"),
    [
        ("case,date,state 1,20240131,a 1,20240201,b", {"elapsed": "days"}, 1),
        ("case,candidate,birth_date,time,state 1,7,x,9:00,a 1,3,x,10:00,b", {}, 1),
        (
            "case,half,time,state 1,1,0:40:00,a 1,2,0:50:00,b",
            {"order": "half,time", "elapsed": "minutes"},
            10,
        ),
        ("case,date,time,state 1,2024-01-01,5,a 1,2024-01-01,8,b", {}, 3),
        ("case,time,state 1,05:30.5,a 1,06:30,b", {"elapsed": "seconds"}, 59.5),
        ("case,time,state 1,200001,a 1,200105,b", {"elapsed": "milliseconds"}, 104),
        ("case,date,state 1,202312,a 1,202401,b", {"elapsed": "days"}, 31),
        ("case,time,state 1,05:30,a 1,95:10,b", {"elapsed": "seconds", "date_format": "%M:%S"}, 5380),
        ("case,time,state 1,05:30,a 1,11:10,b", {"elapsed": "minutes"}, 340),
        ("case,due_date,time,state 1,2024-01-09,2024-01-01T05:00,a 1,2024-01-08,2024-01-01T07:00,b", {}, 2),
        (
            "case,created_at,order_date,state 1,2023-01-01,2024-03-01,a 1,2023-01-01,2024-03-02,b",
            {"order": "order_date"},
            24,
        ),
    ],
)
def test_elapsed_selects_time_column_and_unit(read_csv_episodes, text, options, expected_reward):
    episodes = read_csv_episodes(text, **({"elapsed": "hours"} | options))
    assert episodes[0][0] == ("a", expected_reward, "b")


@pytest.mark.parametrize(
    ("text", "options", "expected_message"),
    [
        ("case,step,time,state 1,1,5,a 1,2,4,b", {"elapsed": "days"}, "backward after row 2"),
        ("case,time,state 1,1700000000,a", {"elapsed": "days"}, "`date_format='seconds'`"),
        ("case,time,state 1,1,a", {"elapsed": "moons"}, "unit of time"),
        ("case,time,state 1,05:30,a 1,11:10,b", {"elapsed": "seconds"}, "hours or minutes"),
        (
            "case,date,time,state 1,2024-01-01,0900,a 1,2024-01-02,0800,b",
            {"elapsed": "hours"},
            "Write it as 09:30",
        ),
        (
            "case,due_date,time,state,r 1,2024-01-01,9:00,a,1 1,2024-01-02,8:00,b,1",
            {},
            "only the time of day",
        ),
    ],
)
def test_read_log_rejects_invalid_or_ambiguous_times(read_csv_log, text, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_csv_log(text, **options)
