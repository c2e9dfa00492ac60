"""`train`, `compare`, `simulate`, `predict` and `load` on games, in Python and in the command."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import polars as pl
import pytest

import stateworth as sw
from stateworth import cli
from stateworth.tables.archives import open_archive, write_archive

START = "4HPwATDgc/ABMA"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_command(capsys):
    def run_line(command_line, expected_exit_code=0):
        with pytest.raises(SystemExit) as exit_info:
            cli.main(command_line.split())
        output = capsys.readouterr()
        assert exit_info.value.code == expected_exit_code, output.err
        return output.out + output.err

    return run_line


def test_training_depends_only_on_seed():
    def train(**options):
        player = sw.train("backgammon", episodes=200, evaluation_episodes=20, **options)
        return player.predict(START)["value"].item(), player.overall.row(0)

    assert train(workers=1) == train(workers=2) != train(seed=1)


@pytest.mark.parametrize("fixture_name", ["backgammon_player", "tic_tac_toe_player"])
def test_saved_and_pickled_players_equal_original(fixture_name, request):
    player = request.getfixturevalue(fixture_name)
    player.save("player.npz")
    states = player.table["afterstate"]
    for copy in (sw.load("player.npz"), pickle.loads(pickle.dumps(player))):
        assert copy.game is player.game
        assert copy.predict(states).equals(player.predict(states))
        assert copy.overall.equals(player.overall)
    assert (
        sw.predict("player.npz", {"id": states.arg_sort(), "state": states})
        .drop("id")
        .equals(player.predict(states))
    )


def test_load_rejects_weights_of_wrong_shape(backgammon_player, tmp_path):
    backgammon_player.save("player.npz")
    with open_archive("player.npz") as (header, arrays), (tmp_path / "short.npz").open("wb") as stream:
        write_archive(stream, header, arrays | {"weights": arrays["weights"][:5]})
    with pytest.raises(sw.InputError, match="damaged"):
        sw.load("short.npz")


def test_resumed_table_equals_uninterrupted_training():
    first = sw.train("tic-tac-toe", "mc", episodes=3000)
    states = first.table["afterstate"]
    values_before = first.predict(states)
    resumed = sw.train("tic-tac-toe", "mc", episodes=2000, resume=first)
    assert resumed.episodes == 5000
    assert resumed.predict(states).equals(sw.train("tic-tac-toe", "mc", episodes=5000).predict(states))
    assert first.predict(states).equals(values_before)


def test_resumed_network_keeps_strength(backgammon_player):
    resumed = sw.train("backgammon", episodes=100, resume=backgammon_player, opponent=backgammon_player)
    assert resumed.overall["value"].item() == pytest.approx(0, abs=0.13)  # Four standard errors.
    assert not resumed.predict(START).equals(backgammon_player.predict(START))


def test_function_opponent_plays_like_its_player(backgammon_player):
    expected = backgammon_player.play_match(backgammon_player, episodes=10)
    assert backgammon_player.play_match(backgammon_player.act, episodes=10).equals(expected)


def test_compare_equals_train_on_any_executor():
    options = {"episodes": 2000, "at": [20, 2000], "runs": 3, "evaluation_episodes": 300, "keep_runs": True}
    study = sw.compare("tic-tac-toe", ["td:step=1", "mc"], workers=1, **options)
    assert sw.compare("tic-tac-toe", ["td:step=1", "mc"], workers=2, **options).runs.equals(study.runs)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        assert sw.compare("tic-tac-toe", ["td:step=1", "mc"], executor=executor, **options).runs.equals(
            study.runs
        )
    expected = sw.train("tic-tac-toe", "mc", episodes=2000, evaluation_episodes=300).overall["value"].item()
    assert study.runs.filter(method="mc", episodes=2000, run=0)["return"].item() == expected
    early, late = study.curves.filter(method="mc")["return"]
    assert late > early + 0.2
    scores = study.runs.filter(episodes=2000)["return"].to_numpy().reshape(2, 3)
    difference = study.differences.filter(method="mc", episodes=2000)["difference"].item()
    assert difference == pytest.approx(np.mean(scores[1] - scores[0]))


def test_estimate_recovers_value_of_random_play_from_simulation(run_command):
    run_command("simulate tic-tac-toe --episodes 4000 -o log.csv")
    _, low, high = (
        sw.estimate("log.csv", "mc", player="player", level=0.999).overall["value", "low", "high"].row(0)
    )
    assert low < 187 / 630 < high < low + 0.12  # X wins 737 and loses 363 of 1,260 random games.


def test_simulated_backgammon_log_is_consistent(backgammon_player):
    log = sw.simulate("backgammon", episodes=20, policy=backgammon_player, opponent="random").table
    assert log.filter(step=0)["state"].unique().to_list() == [START]
    assert log.filter("terminated")["player"].to_list() == ["player"] * 20
    assert (
        log.select((pl.col("state").shift(-1) == pl.col("next_state")) | pl.col("terminated"))
        .to_series()
        .all()
    )


def test_command_trains_resumes_predicts_and_compares(run_command, tmp_path):
    run_command(
        "train backgammon -m td:lambda=0.3,hidden=160 --episodes 1e3 --evaluation-episodes 10 -o a.npz"
    )
    output = run_command(
        "train backgammon --episodes 10 --resume a.npz --opponent a.npz --evaluation-episodes 10"
    )
    assert "1,010 games" in output
    assert "would overwrite" in run_command("train backgammon --resume a.npz -o a.npz", 2)
    assert "--resume" in run_command("train a.npz", 2)
    output = run_command(f"predict a.npz {START} --dice 3,1 --search -o moves.html")
    assert "X, to roll: 167 pips" in output
    assert "8/5 6/5" in output
    (tmp_path / "rows.csv").write_text(f"id,position\n7,{START}\n")
    expected = str(sw.load("a.npz").predict(START)["value"].item())
    assert f"7,{START},{expected}" in run_command("predict a.npz rows.csv --format csv")
    assert run_command(f"predict a.npz {START} {START} --format csv").count(expected) == 2
    output = run_command(
        "compare backgammon -m td:lambda=0|1 --at 50 --runs 2 --opponent a.npz --evaluation-episodes 10"
    )
    assert "best setting" in output


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        ("cliff", {"opponent": "random"}, "`opponent` applies only to a game"),
        ("tic-tac-toe", {"steps": 5}, "`steps` does not apply"),
        ("tic-tac-toe", {"gamma": 0.9}, "`gamma` does not apply"),
        ("tic-tac-toe", {"method": "sarsa"}, "must be 'td' or 'mc'"),
        ("tic-tac-toe", {"method": "td:n=3"}, "n does not apply"),
        ("tic-tac-toe", {"opponent": "perfect"}, "`opponent` must be 'random'"),
        ("tic-tac-toe", {"opponent": lambda state: state}, "not a legal move"),
        ("tic-tac-toe", {"opponent": lambda state: 4}, "must return the state after its move"),
        ("backgammon", {"method": "td:step=1/n"}, "step must be a number"),
        ("backgammon", {"method": "td:hidden=5000"}, "`hidden` must be an integer"),
    ],
)
def test_train_rejects_invalid_arguments(problem, options, message):
    with pytest.raises(sw.InputError, match=message):
        sw.train(problem, **options)


def test_train_rejects_incompatible_player(backgammon_player):
    backgammon_player.save("player.npz")
    for opponent in (backgammon_player, "player.npz"):
        with pytest.raises(sw.InputError, match=r"player of .?backgammon"):
            sw.train("tic-tac-toe", opponent=opponent)
    with pytest.raises(sw.InputError, match="Omit hidden"):
        sw.train("backgammon", "td:hidden=8", resume=backgammon_player)
