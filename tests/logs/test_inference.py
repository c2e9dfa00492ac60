"""Logs whose columns or ids are easy to misread give the right values, or an error whose advice does."""

import ast
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import stateworth as sw
from stateworth.logs.options import LogOptions
from stateworth.logs.reader import read_log

INPUTS = Path(__file__).parent / "inputs"
FOOTBALL = {"episode": "game_id,drive", "state": "down", "reward": "points"}
GA4 = {"elapsed": "hours", "date_format": "microseconds"}
DOWNS = {"1": 5, "2": 5, "3": 5}


@pytest.fixture
def make_source(tmp_path):
    """Return a function that turns text into a source.

    The text is the names of files in `INPUTS`, or CSV with " " between rows and " | " between files.
    """

    def write_files(text):
        if text.endswith(".csv"):
            return [INPUTS / name for name in text.split()]
        for file_index, content in enumerate(text.split(" | ")):
            (tmp_path / f"{file_index}.csv").write_text("\n".join(content.split()))
        return tmp_path / "*.csv"

    return write_files


def assert_values(source, options, expected):
    fit = sw.estimate(source, "batch-td", **options)
    labels = fit.table.select(fit.state_columns).iter_rows()
    actual = {
        " ".join(map(str, label)): value for label, value in zip(labels, fit.table["value"], strict=True)
    }
    assert {label: actual[label] for label in expected} == pytest.approx(expected)


def get_advice(source, options):
    """Return the keyword arguments that the error for `source` advises, in order."""
    with pytest.raises(sw.InputError) as error:
        sw.estimate(source, **options)
    pairs = re.findall(r"""`(\w+)=('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")`""", str(error.value))
    return [{name: ast.literal_eval(literal)} for name, literal in pairs]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("football_countdown.csv", FOOTBALL, DOWNS),
        ("football_timeout_rows.csv", FOOTBALL | {"where": "down IS NOT NULL"}, {"1": 5, "2": 5}),
        ("game,period,time,state,r 1,1,10:00,a,1 1,1,30:00,b,1 1,2,05:00,c,1", {}, {"a": 3, "b": 2, "c": 1}),
        ("game,half,step,state,r 1,2,1,c,1 1,1,1,a,1 1,1,2,b,1", {}, {"a": 3, "b": 2, "c": 1}),
        ("minari_plural_columns.csv", {}, {"0": 1, "1": 1}),
        ("episode,state,next_state,r,dones,timeouts 1,a,b,0,1,1 2,b,c,1,1,0", {}, {"a": 1}),
        ("transition_counts.csv", {"reward": "\"to\" = 'paid'"}, {"trial": 0.64, "active": 0.9}),
        ("from,to,count,r a,b,3,1 a,c,1,0 ,,, ,,,", {}, {"a": 0.75}),
        ("path_commas.csv", {}, {"Start": 0.5, "Search": 0.5, "Email": 1, "Social": 0}),
        ("path_totals.csv", {}, {"email": 0.3, "social": 0.02}),
        ("path_totals.csv", {"reward": "total_conversions"}, {"email": 0.3}),
        (
            "path,won,lost,sum a,2,2,10 b,0,1,0",
            {"successes": "won", "failures": "lost", "reward": '"sum" / won'},
            {"a": 2.5},
        ),
        ("CaseID,ActivityID,CompleteTimestamp 1,8,2024-01-03 1,7,2024-01-01", {"elapsed": "days"}, {"7": 2}),
        (
            "status_changelog_no_creation.csv",
            {"elapsed": "days", "state": "from_status"},
            {"doing": 17, "review": 2},
        ),
        ("status_changelog_no_creation.csv", {"elapsed": "days"}, {"doing": 17, "review": 2}),
        ("ga4_microseconds.csv", GA4, {"open": 7}),
        ("interval_activities.csv", {"elapsed": "hours"}, {"pack": 7, "ship": 4}),
        (
            "msm_panel.csv",
            {
                "episode": "ID",
                "order": "years",
                "elapsed": "years",
                "complete": "state = 4",
                "cut_off": "drop",
            },
            {"1": 5, "2": 2},
        ),
        ("case,t,state 1,0,a 1,2,b", {"elapsed": "months", "date_format": "years"}, {"a": 24}),
        (
            "open_cases.csv",
            {"elapsed": "days", "complete": "activity = 'payment'", "cut_off": "drop"},
            {"create": 20},
        ),
        (
            "case,created_at,date,state 1,2024-01-01,2024-01-02,a 1,2024-01-01,2024-01-05,b",
            {"elapsed": "days"},
            {"a": 3},
        ),
        # Newest-first logs, and episodes that span files.
        ("case,time,state,r 2,7,b,1 2,5,a,1 1,3,b,1 1,1,a,1", {}, {"a": 2}),
        ("case,time,state,r 1,3,b,1 1,1,a,1 2,7,b,1 2,5,a,1", {}, {"a": 2}),
        ("case,time,state,r 1,3,b,1 1,0,a,1 2,2,b,1 2,0,a,1", {}, {"a": 2}),
        ("case,t,state,r 1,0,a,1 1,1,b,1 2,0,a,1 | case,t,state,r 1,2,c,1 2,1,b,1 2,2,c,1", {}, {"a": 3}),
        ("case,t,state,r 1,0,a,1 2,0,b,1 | case,t,state,r 1,1,a,1 2,1,b,1", {}, {"a": 2}),
    ],
)
def test_log_gives_right_values(make_source, text, options, expected):
    assert_values(make_source(text), options, expected)


@pytest.mark.parametrize(
    ("text", "options", "advice_index", "expected"),
    [
        ("game,time,state,r 1,15:00,a,1 1,14:20,b,1 2,12:00,a,1 2,11:30,b,1", {}, 0, {"a": 2}),
        ("game,time,state,r 1,900,a,1 1,860,b,1 2,720,a,1 2,690,b,1", {}, 0, {"a": 2}),
        ("game,time,state,r 1,15:00,a,1 1,14:20,b,1", {}, 1, {"b": 2}),
        ("game,half,time,state,r 1,1,10,a,1 1,2,5,c,1 1,1,30,b,1", {}, 0, {"a": 3, "b": 2}),
        ("game,half,time,state,r 1,1H,10,a,1 1,1H,30,b,1 1,2H,5,c,1", {}, 0, {"a": 3, "b": 2}),
        ("bupar_order_column.csv", {"state": "activity,lifecycle", "reward": 1}, 0, {"intake complete": 3}),
        ("bupar_order_column.csv", {"state": "activity,lifecycle", "reward": 1}, 1, {"intake complete": 2}),
        ("football_timeout_column.csv", FOOTBALL | {"order": "play_id"}, 0, DOWNS),
        ("case,state,r,timeout 1,a,1,30 1,b,1,60", {}, 0, {"a": 2}),
        ("case,state,r,censored 1,a,1,0 1,b,1,0 2,a,1,1 2,b,0,1", {}, 0, {"a": 2}),
        ("case,state,r,done 1,a,1,1 1,b,1,1 2,a,1,0 2,b,0,0", {}, 0, {"a": 2}),
        ("case,state,activity,r 1,new,a,1 1,,b,1", {}, 0, {"a": 2}),
        ("case,state,r,count 1,a,1,3 2,a,5,1", {}, 0, {"a": 2}),
        ("case,state,r,count 1,a,1,3 2,a,5,1", {}, 1, {"a": 3}),
        ("path,count,converted a>b,100,7 c,10,1", {}, 0, {"a": 0.07}),
        ("ga4_microseconds.csv", {"elapsed": "hours"}, 0, {"open": 7}),
        ("case,t,state,next_state 1,0,a,b 1,2,b,c 1,3,c,d", {"elapsed": "days"}, 1, {"b": 3}),
        ("case,start_time,end_time,state 1,0,1,a 1,5,2,b", {"elapsed": "days"}, 0, {"a": 5}),
        ("mon.csv tue.csv", {}, 0, {"a": 2}),
        ("mon.csv tue.csv", {}, 1, {"a": 4}),
        ("export1.csv export2.csv", {}, 0, {"home": 10}),
        ("case,t,state,r 1,0,a,1 | case,t,state,r 1,0,a,1 1,1,b,1", {}, 2, {"a": 2}),
        ("case,state,r 1,cart,1 2,cart.,3", {}, 0, {"cart": 2}),
        ("labels2.csv", {}, 0, {"home": 10}),
        ("case,state,r 1,Cart,1 2,cart,3", {}, 0, {"Cart": 2}),
        ("case,state,r 1,Cart,1 2,cart,3", {}, 1, {"Cart": 1, "cart": 3}),
    ],
)
def test_advice_of_error_gives_right_values(make_source, text, options, advice_index, expected):
    source = make_source(text)
    assert_values(source, options | get_advice(source, options)[advice_index], expected)


JIRA = (
    "issue_key,created,author,field,fromString,toString "
    "A-1,2024-03-01T09:00:00.000+0100,ann,status,Todo,Doing "
    "A-1,2024-03-02T09:00:00.000+0100,bob,assignee,ann,bob "
    "A-1,2024-03-04T08:00:00.000+0000,bob,status,Doing,Done"
)
SERVICENOW = (
    "documentkey,fieldname,oldvalue,newvalue,sys_created_on,user d1,state,2,6,2024-03-04T09:00,ann "
    "d1,priority,3,2,2024-03-02T09:00,bob d1,state,,2,2024-03-01T09:00,ann"
)
AMPLITUDE = "user_id,session_id,event_id,event_type,event_time " + " ".join(
    f"u{user},{session},{hour},{name},2024-03-0{user}T0{hour}:00:00.000000"
    for user in range(1, 6)
    for session in (-1, 1709280000000 + user)
    for hour, name in ((1, "open"), (3, "buy"))
)
SNOWPLOW = (
    "collector_tstamp,event,event_id,user_id,domain_userid,domain_sessionid,derived_tstamp,event_name "
    "2024-03-01T12:00,unstruct,e2,ann,d1,s1,2024-03-01T11:00,buy "
    "2024-03-01T12:00,page_view,e1,,d1,s1,2024-03-01T09:00,view"
)
NFLFASTR = (
    "play_id,game_id,game_date,drive,qtr,down,time,timeout,order_sequence,start_time,points "
    "40,g,2023-09-10,1,1,1,00:20,0,40,13:02:00,0 55,g,2023-09-10,1,1,,00:09,1,55,13:02:00,0 "
    "90,g,2023-09-10,1,2,2,15:00,0,60,13:02:00,0 70,g,2023-09-10,1,2,3,14:30,0,70,13:02:00,7"
)
RLDS = "is_first,is_last,is_terminal,observation,reward 1,0,0,a,0 0,1,1,b,1 1,0,0,a,0 0,1,0,b,0"
D4RL = "observations,actions,rewards,next_observations,terminals,timeouts a,0,0,b,0,1 b,1,1,c,1,0"


@pytest.mark.parametrize(
    ("text", "options", "needs_advice", "expected"),
    [
        (JIRA, {"elapsed": "days"}, True, {"Doing": 3}),
        (SERVICENOW, {"elapsed": "days"}, True, {"2": 3}),
        (AMPLITUDE, {"elapsed": "hours"}, True, {"open": 2}),
        (SNOWPLOW, {"elapsed": "hours"}, False, {"view": 2}),
        (
            NFLFASTR,
            FOOTBALL | {"where": "down IS NOT NULL", "reward": "points + 1"},
            False,
            {"1": 10, "2": 9},
        ),
        (RLDS, {}, False, {"a": 1}),
        (D4RL, {}, False, {"a": 1}),
    ],
    ids=["Jira", "ServiceNow", "Amplitude", "Snowplow", "nflfastR", "RLDS", "D4RL"],
)
def test_public_export_formats_give_right_values(make_source, text, options, needs_advice, expected):
    source = make_source(text)
    assert_values(source, options | (get_advice(source, options)[0] if needs_advice else {}), expected)


def test_group_that_changes_within_episodes_is_rejected():
    devices = [device for episode in range(20) for device in ("phone", "desktop" if episode % 2 else "phone")]
    columns = {"episode": np.arange(40) // 2, "step": [0, 1] * 20, "device": devices}
    log = pl.DataFrame(columns | {"state": ["home", "cart"] * 20, "reward": [0, 10] * 20})
    for rows in (log, log.sample(fraction=1, shuffle=True, seed=0)):
        assert_values(rows, get_advice(rows, {"by": "device"})[1], {"phone home": 10})


def test_rounded_ids_are_rejected():
    with pytest.raises(sw.InputError, match=r"row 2 .* rounded"):
        sw.estimate(INPUTS / "scientific_ids.csv")


def test_outcome_counts_give_intervals_of_journeys():
    counts = pl.read_csv(INPUTS / "path_totals.csv")
    journeys = [(path, reward) for path, won, lost in counts.rows() for reward in [1] * won + [0] * lost]
    expected = sw.estimate(pl.DataFrame(journeys, ["path", "reward"], orient="row"))
    actual = sw.estimate(counts)
    assert actual.overall["value"].item() == pytest.approx(0.1)
    limits = ["value", "low", "high"]
    np.testing.assert_allclose(actual.table[limits], expected.table[limits], rtol=0.02)
    assert sw.estimate(counts, credit=True).table["journey_count"].to_list() == [
        30,
        30,
        70,
        70,
        2,
        98,
        8,
        192,
    ]


def test_labels_that_differ_in_normalization_or_spaces_are_one_state():
    labels = ["caf\u00e9", "cafe\u0301", "in progress", "in  progress", "in\u00a0progress"]
    log = {"case": range(5), "state": labels, "reward": [1, 3, 1, 2, 6]}
    assert_values(log, {}, {"caf\u00e9": 2, "in progress": 3})
    boards = {"case": [1, 2], "state": ["X  O", "X O "], "reward": [1, 3]}
    assert_values(boards, {}, {"X  O": 1, "X O ": 3})


def test_float32_states_match_float64_next_states():
    log = pl.DataFrame(
        {"state": pl.Series([0.1, 0.2], dtype=pl.Float32), "next_state": [0.2, None], "r": [1, 1]}
    )
    assert sw.estimate(log).table["value"].to_list() == [2, 1]


@pytest.mark.parametrize("name", ["pscore", "propensity_score"])
def test_propensity_has_other_usual_names(read_csv_log, name):
    log = read_csv_log(f"episode,state,action,{name},r 1,a,x,0.25,0", actions=True)
    assert log.partitions[0]().propensity.tolist() == [0.25]


def test_propensity_of_one_fixed_action_is_rejected():
    is_treated = np.random.default_rng(0).random(1000) < 0.2
    columns = {"episode": range(1000), "state": "a", "treatment": is_treated.astype(int)}
    log = pl.DataFrame(columns | {"propensity_score": 0.2, "reward": 1})
    advice = get_advice(log, {"by_action": True})[0]
    episodes = read_log(log, LogOptions(**advice), with_actions=True).partitions[0]()
    np.testing.assert_allclose(episodes.propensity, np.where(is_treated, 0.2, 0.8))


def test_person_column_is_default_cluster(read_csv_log):
    log = read_csv_log("session,user,state,r 1,,a,0 1,ann,b,0 2,ann,a,0 3,bob,a,0 4,,a,0 5,,a,0", reward="r")
    assert "reward: r; cluster: user*" in log.description
    first, second, *others = log.partitions[0]().cluster_hash
    assert first == second
    assert len({first, *others}) == 4
    staff = read_csv_log("case,user,state,r 1,ann,a,0 1,bob,b,0 2,ann,a,0 2,cy,b,0")
    assert staff.partitions[0]().cluster_hash is None


def test_finding_in_paths_locates_path_row(read_csv_log):
    log = read_csv_log("path,reward,truncated a>b>c,0,0 a>b,1,1")
    assert "row 3 of" in log.findings[0].message


def test_history_respects_state_limit(read_csv_log, monkeypatch):
    monkeypatch.setattr("stateworth.limits.MAX_STATE_COUNT", 2)
    with pytest.raises(sw.InputError, match="limit is 2"):
        read_csv_log("case,state,r 1,a,0 1,b,0 1,a,0", history=1)


def test_where_selects_credit_rows_and_may_select_none(make_source):
    source = make_source("case,state,r 1,a,1 1,x,5 1,b,1")
    assert sw.estimate(source, where="state <> 'x'", credit=True).table["value"].to_list() == [2, 1]
    with pytest.raises(sw.InputError, match=r"no rows .* satisfy"):
        sw.estimate(source, where="r > 9")


def test_order_of_day_and_month_is_shared_by_all_files(make_source):
    source = make_source("case,date,state 1,01/02/2024,a 1,03/02/2024,b | case,date,state 2,13/02/2024,b")
    assert_values(source, {"elapsed": "days"}, {"a": 2})
