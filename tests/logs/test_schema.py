"""The inference of columns, SQL expressions as columns, and the errors for invalid logs."""

import numpy as np
import pytest

from stateworth import InputError, estimate
from stateworth.logs.options import LogOptions
from stateworth.logs.reader import read_log


def test_schema_reads_url_paths_as_states(read_csv_episodes):
    assert read_csv_episodes("session,path,reward 1,/a,0 1,/b,1") == [[("/a", 0, "/b"), ("/b", 1, None)]]


def test_schema_allows_several_users_per_case_and_multiline_cells(read_csv_episodes):
    text = 'case,user,state,r,note\n1,ann,a,0,"to:\n12 High St, Flat 2, Leeds, LS1, UK"\n1,bob,b,1,x\n'
    assert read_csv_episodes(text) == [[("a", 0, "b"), ("b", 1, None)]]


def test_expressions_read_state_columns_as_text_or_numbers(read_csv_episodes):
    text = "id,bases,outs,runs,next_bases,next_outs 1,001,2,1,010,2 1,010,2,2,000,3"
    options = {"episode": "id", "state": "bases,outs", "terminated": "next_outs = 3"}
    expected = [[(("001", "2"), -1, ("010", "2")), (("010", "2"), -2, None)]]
    assert read_csv_episodes(text, reward="-runs", **options) == expected

    steps = read_csv_episodes(text, reward="bases = '001' and OUTS > 1", **options)[0]
    assert [reward for _, reward, _ in steps] == [1, 0]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("closed > due", [1, 0]),
        ("closed >= '2024-03-14'", [1, 1]),
        ("closed > '2024-03-14'", [0, 1]),
        ("due between '4/13/2024' and '2024-12-31' and state = 'a'", [0, 1]),
        ("due = '3/9/2024'", [1, 0]),
        ("state < 'b'", [1, 1]),
        ("'2024-04-01' < due or due like '3/%'", [1, 1]),
        ("length(due) > 8", [0, 1]),
        ("closed - due > interval '2 days'", [1, 0]),
        ("extract(month from due)", [3, 10]),
        ("'due > closed' = 'due > ' || 'closed'", [1, 1]),
    ],
)
def test_expressions_compare_dates_by_value(read_csv_episodes, expression, expected):
    text = "case,state,due,closed 1,a,3/9/2024,3/14/2024 2,a,10/13/2024,9/30/2024"
    episodes = read_csv_episodes(text, reward=expression)
    actual = [reward for [(_, reward, _)] in episodes]
    assert actual == expected


@pytest.mark.parametrize(
    ("text", "options", "expected_message"),
    [
        ("episode,state,reward 1,a,0 ,b,0", {}, "row 3 of .*'episode'.*empty"),
        ("episode,state,reward 1,a,0 1,b,", {}, "row 3 of .*'reward'.*empty"),
        ("episode,state,reward 1,a,1e300", {}, "row 2 of .*overflow"),
        ("episode,state,reward 1,a,nan", {}, "row 2 of .*finite"),
        ("episode,state,reward 1,a,0", {"state": "stat"}, "Did you mean 'state'"),
        ("episode,state,reward 1,a,0", {"reward": "rewrd"}, "Did you mean 'reward'"),
        ("episode,state,reward 1,a,0", {"state": 3}, "name of a column"),
        ("episode,state,reward 1,a,0", {"by": "state"}, "part of the state"),
        ("episode,state,reward 1,a,0", {"actions": True}, "`action`"),
        ("episode,state,reward 1,a,0", {"history": -1}, "history"),
        ("episode,state,reward", {}, "no rows"),
        ("episode,state 1,a", {}, "`reward`"),
        ("who,state,reward 1,a,0", {}, "`episode`"),
        ("episode,state,reward,weight 1,a,0,1 1,b,0,2", {}, "weight changes .* row 3"),
        ("path,reward,weight a,0,-1", {}, "row 2 .*negative"),
        ("path,reward a>>b,0", {}, "row 2 .*missing"),
        ("path,reward a>b,1 Total,1", {}, "row 3 .*totals"),
    ],
)
def test_read_log_rejects_invalid_log(read_csv_log, text, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_csv_log(text, **options)


@pytest.mark.parametrize(
    ("text", "options", "expected_message"),
    [
        ("path,count,converted a>b,100,7 a,9,1", {}, "total over each path"),
        ("user,session,state,r 1,1,a,0 1,2,a,0 2,1,a,1", {}, "`episode='user,session'`"),
        ("case,state,r,away 1,a,10,9 2,a,NA,NA", {"reward": "r > away"}, "row 3.*'NA'"),
        ("case,state,r 1,a,1 2,a,NaN", {"reward": "r > 0"}, "row 3"),
        ('case,state,r,note 1,a,0,"red 2,a,1,x 3,a,1,32"', {}, "quot.*row 2|row 2.*quot"),
    ],
)
def test_read_log_rejects_ambiguous_log(read_csv_log, text, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_csv_log(text, **options)


def test_files_gain_file_column_and_must_share_roles(tmp_path, decode_episodes):
    glob = tmp_path / "*.csv"
    (tmp_path / "1.csv").write_text("episode,state,reward\n1,a,1\n\n")
    (tmp_path / "2.csv").write_text("Reward;State;Episode\n2;b;1")
    assert decode_episodes(read_log(glob, LogOptions())) == [[("a", 1, "b"), ("b", 2, None)]]

    log = read_log(glob, LogOptions(episode="file,episode"))
    assert decode_episodes(log) == [[("a", 1, None)], [("b", 2, None)]]
    td_errors = log.compute_td_errors(np.zeros(2), gamma=1)
    assert td_errors.select("state", "td_error").rows() == [("a", 1), ("b", 2)]

    (tmp_path / "3.csv").write_text("episode,state,reward,truncated\n2,a,1,1")
    with pytest.raises(InputError, match=r"3\.csv has a column for `truncated`"):
        read_log(glob, LogOptions())


@pytest.mark.parametrize("header", ["episode,state,r,x", "episode,state,r,step"])
def test_files_that_reuse_episode_ids_are_not_merged_by_default(tmp_path, header):
    glob = tmp_path / "*.csv"
    for state in ("x", "y"):
        (tmp_path / f"{state}.csv").write_text(f"{header}\n1,{state},0,0\n1,b,1,1\n2,{state},1,0\n")
    with pytest.raises(InputError, match="`episode='file,episode'`"):
        estimate(glob)
    assert estimate(glob, order="").overall["value"].item() == 2
    assert estimate(glob, episode="file,episode").overall["value"].item() == 1
