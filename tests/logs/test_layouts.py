"""The episodes and findings that result from logs of transitions, events and paths."""

import polars as pl
import pytest

from stateworth import estimate
from stateworth.logs.options import LogOptions
from stateworth.logs.reader import read_log


def get_finding_counts(log):
    return {finding.kind: finding.count for finding in log.findings}


def test_transitions_infer_terminal_state_without_outgoing_step(read_csv_log, decode_episodes):
    log = read_csv_log("episode,state,reward,next_state 1,a,1,b 1,b,2,end 2,a,3,b")
    assert decode_episodes(log) == [[("a", 1, "b"), ("b", 2, None)], [("a", 3, "b")]]
    assert log.states["state"].to_list() == ["a", "b"]
    assert log.description.startswith("Read ")
    assert "as transitions, 3 rows" in log.description
    assert "terminal states: end" in log.description


@pytest.mark.parametrize(
    "text",
    [
        "episode,state,reward,next_state,done 1,a,1,x,yes 2,a,2,b,no",
        "episode,state,reward,next_state 1,a,1, 2,a,2,b",
        "episode,state,reward,next_state,truncated 1,a,1,x,0 2,a,2,b,1",
        "episode,state,reward,next_state,terminated,truncated 1,a,1,x,1,1 2,a,2,b,0,1",
    ],
)
def test_transitions_with_end_markers_truncate_at_state_without_outgoing_step(
    read_csv_log, decode_episodes, text
):
    log = read_csv_log(text)
    assert decode_episodes(log) == [[("a", 1, None)], [("a", 2, "b")]]
    assert log.states["state"].to_list() == ["a", "b"]


def test_transitions_without_episode_column_split_at_termination_or_chain_break(read_csv_episodes):
    expected = [[("a", 1, "b"), ("b", 2, None)], [("a", 3, "b")], [("a", 4, None)]]
    actual = read_csv_episodes("step,state,reward,next_state 0,a,1,b 1,b,2, 0,a,3,b 0,a,4,")
    assert actual == expected


def test_transitions_with_episode_column_continue_across_chain_break(read_csv_log, decode_episodes):
    log = read_csv_log("episode,state,reward,next_state 1,a,1,a 1,b,2,")
    assert decode_episodes(log) == [[("a", 1, "a"), ("b", 2, None)]]
    assert get_finding_counts(log) == {"broken-chain": 1}
    assert "row 2 of" in log.findings[0].message


def test_transitions_without_order_count_only_impossible_repeats_as_duplicates(read_csv_log):
    log = read_csv_log("episode,state,reward,next_state 1,a,0,a 1,a,0,a 1,a,0,b 1,a,0,b 1,b,0,")
    assert get_finding_counts(log) == {"duplicates": 1, "broken-chain": 1}


def test_events_after_termination_start_episode_with_distinct_hash(read_csv_log, decode_episodes):
    log = read_csv_log("episode,state,reward,done 1,a,1,1 1,b,2,1")
    assert decode_episodes(log) == [[("a", 1, None)], [("b", 2, None)]]
    assert get_finding_counts(log) == {"after-end": 1}
    assert len(set(log.partitions[0]().id_hash)) == 2


def test_events_are_grouped_by_id_and_sorted_numerically(read_csv_episodes):
    expected = [[("a", 1, "b"), ("b", 2, None)], [("c", 3, "a"), ("a", 4, None)]]
    actual = read_csv_episodes("Case_ID,Step,Activity,Reward 2,1,c,3 1,10,b,2 2,2,a,4 1,9,a,1")
    assert actual == expected


def test_events_use_truncation_row_only_as_next_state(read_csv_log, decode_episodes):
    text = "episode,state,reward,truncated 1,a,1,0 1,b,2,1 2,b,0,1 3,b,5,0"
    log = read_csv_log(text)
    assert decode_episodes(log) == [[("a", 1, "b")], [("b", 5, None)]]
    assert get_finding_counts(log) == {"unused-reward": 1}
    td_errors = log.compute_td_errors([6.0, 5.0], gamma=1)
    assert td_errors.select("value", "td_error").rows() == [(6, 0), (5, None), (None, None), (5, 0)]

    terminated_episodes = decode_episodes(read_csv_log(text, cut_off="end"))
    assert terminated_episodes[:2] == [[("a", 1, "b"), ("b", 2, None)], [("b", 0, None)]]


def test_events_with_tied_order_keep_file_order_and_count_duplicates(read_csv_log, decode_episodes):
    log = read_csv_log("episode,step,state,reward 1,2,d,0 1,1,b,0 1,1,a,0 1,1,b,0")
    assert [state for state, _, _ in decode_episodes(log)[0]] == ["b", "a", "b", "d"]
    assert get_finding_counts(log) == {"ties": 2, "duplicates": 1}


def test_paths_give_reward_on_last_step(read_csv_log, decode_episodes):
    log = read_csv_log("path,reward,count a>b,1,1 b->c,0,9 c,7,0")
    assert decode_episodes(log) == [[("a", 0, "b"), ("b", 1, None)], [("b", 0, "c"), ("c", 0, None)]]
    assert log.partitions[0]().weight.tolist() == [1, 9]
    td_errors = log.compute_td_errors([0.5, 0.25, 0.0], gamma=1)
    assert td_errors.select("state", "td_error").rows()[:2] == [("a", -0.25), ("b", 0.75)]


@pytest.mark.parametrize(
    ("paths", "expected_first_state"),
    [
        (["['a b', 'c']", "['c']"], "a b"),
        (["['a' 'c']", "['c']"], "a"),
        (["[7 3]", "[3]"], "7"),
        (["['1, 2', 'c']", "['c']"], "1, 2"),
    ],
)
def test_paths_accept_list_literals(paths, expected_first_state):
    table = estimate({"path": paths, "reward": [1, 0]}, "mc").table
    assert sorted(table["value"]) == [0.5, 1]
    assert table.filter(value=1)["state"].item() == expected_first_state


def test_paths_accept_categorical_column():
    log = pl.DataFrame({"user": [1], "path": pl.Series(["a > b"], dtype=pl.Categorical), "reward": [1]})
    assert estimate(log).table["state"].to_list() == ["a", "b"]


def test_groups_are_read_as_separate_logs(read_csv_log, decode_episodes):
    log = read_csv_log("year,episode,step,state,reward 1,1,0,a,1 2,1,0,a,2 1,1,1,b,3", by="year")
    expected = [[(("1", "a"), 1, ("1", "b")), (("1", "b"), 3, None)], [(("2", "a"), 2, None)]]
    assert decode_episodes(log) == expected
    assert log.group_columns == ("year",)
    assert log.state_columns == ("state",)
    assert get_finding_counts(log) == {"shared-id": 1}


def test_groups_share_evidence_that_state_is_nonterminal(read_csv_episodes):
    expected = [[(("x", "a"), 1, ("x", "b"))], [(("y", "b"), 2, None)]]
    actual = read_csv_episodes("g,state,reward,next_state x,a,1,b y,b,2,end", by="g")
    assert sorted(actual) == expected


def test_history_adds_preceding_states(read_csv_log, decode_episodes):
    log = read_csv_log("episode,state,reward 1,a,0 1,b,0 1,c,1 2,b,2", history=1)
    assert log.state_columns == ("state", "state_lag1")
    assert decode_episodes(log) == [
        [(("a", None), 0, ("b", "a")), (("b", "a"), 0, ("c", "b")), (("c", "b"), 1, None)],
        [(("b", None), 2, None)],
    ]


def test_read_log_reads_actions_and_propensities(read_csv_log):
    log = read_csv_log("episode,state,action,propensity,reward 1,a,10,0.25,0 1,b,9,1,1", actions=True)
    episodes = log.partitions[0]()
    assert log.actions.gather(episodes.action).to_list() == ["10", "9"]
    assert episodes.propensity.tolist() == [0.25, 1]


def test_read_log_reports_similar_labels(read_csv_log):
    log = read_csv_log("episode,state,reward 1,1,0 1,1.0,0 1,a,0 1,A,0")
    assert get_finding_counts(log) == {"similar-labels": 2}


def test_read_log_matches_known_counts_of_real_logs(real_logs):
    def count_contents(log):
        episodes = log.partitions[0]()
        episode_count = len(episodes.id_hash)
        truncated_count = episode_count - episodes.terminated.sum()
        return {"states": log.states.height, "episodes": episode_count, "truncated": truncated_count}

    soccer = read_log(real_logs / "soccer/actions.csv.gz", LogOptions())
    assert count_contents(soccer) == {"states": 192, "episodes": 13_413, "truncated": 3_648}
    assert get_finding_counts(soccer) == {"broken-chain": 2_682}

    options = LogOptions(
        episode="game,inning,home",
        order="event",
        state="bases,outs",
        reward="runs",
        terminated="next_outs = 3",
    )
    baseball = read_log(real_logs / "baseball/plays.csv.gz", options)
    assert count_contents(baseball) == {"states": 24, "episodes": 43_536, "truncated": 209}
    assert get_finding_counts(baseball) == {}
