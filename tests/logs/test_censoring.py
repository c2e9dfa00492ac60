"""Truncated episodes in logs of events: `complete`, `as_of` and censored waiting times."""

from datetime import date

import pytest

import stateworth as sw

OPEN_CASES = "case,t,state 1,0,new 1,2,done 1,3,new 1,5,done 2,1,new 2,4,work 3,6,new"
OPTIONS = {"elapsed": "days", "complete": "state = 'done'"}


def test_truncated_episode_ends_with_censored_wait(read_csv_log, decode_episodes):
    log = read_csv_log(OPEN_CASES, as_of=10, **OPTIONS)
    assert log.has_censored_waits
    assert decode_episodes(log) == [
        [("new", 2, "done"), ("done", 1, "new"), ("new", 2, "done"), ("done", 0, None)],
        [("new", 3, "work"), ("work", 6, "work")],
        [("new", 4, "new")],
    ]


def test_censored_wait_is_signed_and_keeps_its_window(read_csv_episodes):
    episodes = read_csv_episodes(OPEN_CASES, history=1, **(OPTIONS | {"elapsed": "-days"}))
    assert episodes[1][-1] == (("work", "new"), -2, ("work", "new"))


@pytest.mark.parametrize("cut_off", ["drop", "end"])
def test_other_truncation_modes_add_no_wait(read_csv_log, decode_episodes, cut_off):
    log = read_csv_log(OPEN_CASES, cut_off=cut_off, **OPTIONS)
    assert not log.has_censored_waits
    assert sum(reward for _, reward, _ in decode_episodes(log)[1]) == 3


@pytest.mark.parametrize("as_of", ["2024-01-11", "2024-01-11 00:00", date(2024, 1, 11)])
def test_as_of_accepts_dates(read_csv_episodes, as_of):
    assert read_csv_episodes("case,date,state 1,2024-01-01,new", as_of=as_of, **OPTIONS) == [
        [("new", 10, "new")]
    ]


@pytest.mark.parametrize(("as_of", "message"), [(5, "1 days earlier"), ("soon", "not an unambiguous time")])
def test_invalid_as_of_is_rejected(read_csv_log, as_of, message):
    with pytest.raises(sw.InputError, match=message):
        read_csv_log(OPEN_CASES, as_of=as_of, **OPTIONS)


def test_complete_applies_to_transitions_and_paths(read_csv_episodes):
    transitions = "episode,state,next_state,reward 1,a,b,0 1,b,won,1 2,a,b,0"
    assert read_csv_episodes(transitions, complete="next_state = 'won'") == [
        [("a", 0, "b"), ("b", 1, None)],
        [("a", 0, "b")],
    ]
    assert read_csv_episodes("path,reward,closed a>b,1,1 a>b,0,0", complete="closed") == [
        [("a", 0, "b"), ("b", 1, None)],
        [("a", 0, "b")],
    ]


def test_cluster_is_constant_within_episode(read_csv_log):
    text = "episode,shop,state,reward 1,x,a,0 1,x,b,1 2,y,a,0 3,x,a,1"
    first, second, third = read_csv_log(text, cluster="shop").partitions[0]().cluster_hash
    assert first == third != second
    with pytest.raises(sw.InputError, match="cluster changes within an episode, in row 3"):
        read_csv_log(text, cluster="state")
    assert read_csv_log(text, cluster="").partitions[0]().cluster_hash is None
