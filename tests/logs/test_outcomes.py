import re

import numpy as np
import polars as pl
import pytest

import stateworth as sw
from stateworth.errors import InputError

GAMES = "game,state,won 1,a,1 1,b,1 1,c,1 2,a,0 2,b,0 2,b,0 3,b,1 3,a,1 3,c,1"


def get_rewards(episodes):
    return [[reward for _, reward, _ in episode] for episode in episodes]


def get_advice(error, name):
    """Return the value that the message of `error` advises for the parameter `name`."""
    return re.search(rf"`{name}=(['\"])(.*?)\1`", str(error.value))[2]


def test_outcome_rewards_last_step(read_csv_episodes):
    assert get_rewards(read_csv_episodes(GAMES, outcome="won")) == [[0, 0, 1], [0, 0, 0], [0, 0, 1]]


def test_outcome_adds_to_specified_reward_only(read_csv_episodes):
    text = "game,state,reward,won 1,a,2, 1,b,3,yes"
    assert get_rewards(read_csv_episodes(text, outcome="won")) == [[0, 1]]
    assert get_rewards(read_csv_episodes(text, outcome="10 * reward / reward", reward="reward")) == [[2, 13]]


def test_truncated_episode_has_no_outcome(read_csv_episodes):
    text = "game,state,next_state,done,won 1,a,b,0,1 1,b,a,0,1 2,a,b,0,NA 3,a,b,1,1"
    assert get_rewards(read_csv_episodes(text, outcome="won")) == [[0, 0], [0], [1]]
    assert get_rewards(read_csv_episodes(text, outcome="won", cut_off="end")) == [[0, 1], [0], [1]]


def test_outcome_finishes_transitions_that_mark_no_termination(read_csv_episodes):
    text = "game,state,next_state,won 1,a,b,1 1,b,a,1"
    assert read_csv_episodes(text, outcome="won") == [[("a", 0, "b"), ("b", 1, None)]]


def test_path_outcome(read_csv_episodes):
    assert get_rewards(read_csv_episodes("path,won a>b,1 b,0", outcome="won")) == [[0, 1], [0]]


def test_missing_outcome_advice(read_csv_episodes):
    text = "game,state,won 1,a,1 1,b,1 2,a, 2,b,"
    with pytest.raises(InputError, match="row 5") as error:
        read_csv_episodes(text, outcome="won")
    unfinished = read_csv_episodes(text, outcome="won", complete=get_advice(error, "complete"))
    assert unfinished[1] == [("a", 0, "b")]
    assert get_rewards(read_csv_episodes(text, outcome="coalesce(won, 0)")) == [[0, 1], [0, 0]]


@pytest.mark.parametrize("column", ["reward", "converted"])
def test_repeated_inferred_reward_raises(read_csv_episodes, column):
    text = GAMES.replace("won", column)
    with pytest.raises(InputError) as error:
        read_csv_episodes(text)
    assert get_rewards(read_csv_episodes(text, outcome=get_advice(error, "outcome")))[0] == [0, 0, 1]
    assert get_rewards(read_csv_episodes(text, reward=get_advice(error, "reward")))[0] == [1, 1, 1]


@pytest.mark.parametrize(
    "rewards", [[-1] * 150, [0] * 147 + [0, 0, 1], [0] * 144 + [0, 0, 1] * 2], ids=["cost", "rare", "sparse"]
)
def test_ordinary_rewards_are_not_taken_for_outcomes(rewards):
    log = pl.DataFrame({"episode": np.arange(150) // 3, "state": [0, 1, 2] * 50, "reward": rewards})
    assert sw.estimate(log, method="mc").overall["value"][0] == pytest.approx(sum(rewards) / 50)


def test_mirrored_inferred_reward_raises(read_csv_log):
    text = "game,side,state,reward 1,x,a,1 1,o,b,-1 1,x,c,1 2,x,a,-1 2,o,b,1 2,o,c,1"
    with pytest.raises(InputError, match="`outcome='reward'`"):
        read_csv_log(text, player="side")


@pytest.mark.parametrize(
    ("rows", "constant_sum"),
    [
        ("1,x,a,1 1,o,b,0 2,p,a,0.5 2,q,b,0.5", 1),
        ("1,x,a,2 1,o,b,-2 2,p,a,0 2,q,b,0", 0),
        ("1,x,a, 1,o,b,-1", 0),
        ("1,x,a, 1,o,b,0.5", 1),
    ],
)
def test_constant_sum_is_inferred(read_csv_log, rows, constant_sum):
    log = read_csv_log(f"game,side,state,won {rows}", outcome="won", player="side")
    assert log.constant_sum == constant_sum
    assert log.partitions[0]().changes_player[:2].tolist() == [True, False]


@pytest.mark.parametrize(
    ("rows", "player", "message"),
    [
        ("1,x,a,1 1,o,b,0", None, "changes within an episode.*add `player`"),
        ("1,x,a,1 1,o,b,0 1,x,a,0", "side", "changes for one player"),
        ("1,x,a,1 1,o,b,1", "side", "must sum to 0 or to 1"),
        ("1,x,a,1 1,o,b,0 2,x,a,0 2,o,b,0", "side", "0.5 for a draw"),
        ("1,x,a, 1,o,b,1 2,x,a, 2,o,b,0", "side", "a loss or a draw"),
        ("1,x,a,1 1,o,b,0 1,z,a,0", "side", "more than two values"),
    ],
)
def test_inconsistent_outcomes_and_players_are_errors(read_csv_log, rows, player, message):
    with pytest.raises(InputError, match=message):
        read_csv_log(f"game,side,state,won {rows}", outcome="won", player=player)


def test_ended_game_requires_outcome(read_csv_log):
    with pytest.raises(InputError, match="`cut_off='continue'`"):
        read_csv_log("game,side,state,won 1,x,a, 1,o,b,", outcome="won", player="side", cut_off="end")


def test_next_player_of_separate_transitions(read_csv_log):
    text = "side,next_side,state,next_state,reward x,o,a,b,0 x,x,a,b,0 o,,a,,1"
    assert read_csv_log(text, player="side").partitions[0]().changes_player.tolist() == [True, False, False]
    with pytest.raises(InputError, match="player to move in the next state"):
        read_csv_log(text.replace("next_side", "other"), player="side")


def test_unknown_next_player_is_imputed(read_csv_log):
    rows = "1,x,a,b,0 1,o,b,b,0 1,o,b,,1 2,x,a,b,0 3,x,b,b,0"
    log = read_csv_log(f"game,side,state,next_state,reward {rows}", player="side")
    assert log.partitions[0]().changes_player.tolist() == [True, False, False, True, False]
    assert not log.findings


def test_unique_states_offer_features():
    x = np.random.default_rng(0).random(400)
    log = pl.DataFrame({"episode": np.arange(400) // 4, "state": x, "reward": x})
    with pytest.raises(InputError, match=r"400 distinct values in 400 rows.*`features='state'`"):
        sw.estimate(log)
    assert sw.estimate(log, features="").table.height == 400
    assert sw.estimate(log.with_columns(state=pl.int_range(400))).table.height == 400


def test_ranges_sort_by_value(read_csv_log):
    log = read_csv_log("episode,state,reward 1,10+,0 1,other,0 1,5-9,0 1,<2,0 1,2-4,1")
    assert log.states["state"].to_list() == ["<2", "2-4", "5-9", "10+", "other"]
