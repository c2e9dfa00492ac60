"""Values in two-player games, against value iteration and hand-computed returns."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from estimation.helpers import METHODS_WITH_INTERVALS, NORMAL_QUANTILE, get_intervals
from reference.two_player import compute_exact_values, make_game, merge_identical_games, simulate_games

import stateworth as sw
from stateworth.estimation.inputs import load_estimation_input, parse_estimation_settings
from stateworth.logs.options import LogOptions

COLUMNS = {"player": "team", "outcome": "result", "reward": "points"}
MAX_STANDARD_ERRORS = 3.5


def assert_near(table, expected):
    value, low, high = get_intervals(table).T
    standard_error = (high - low) / (2 * NORMAL_QUANTILE)
    assert (abs(value - expected) <= MAX_STANDARD_ERRORS * standard_error).all()
    assert (standard_error < 0.1).all()


@pytest.mark.parametrize("method", METHODS_WITH_INTERVALS)
def test_change_of_possession_negates_value(method):
    log = {"game": [1, 1, 2, 2], "team": list("ABBA"), "state": ["punt", "attack"] * 2, "r": [0, 7, 0, 3]}
    result = sw.estimate(log, player="team", method=method)
    assert result.table.select("state", "value", "visits").rows() == [("attack", 5, 2), ("punt", -5, 2)]
    assert result.overall["value"].to_list() == [-5]


@pytest.mark.parametrize("method", METHODS_WITH_INTERVALS)
@pytest.mark.parametrize(
    ("has_win_flag", "gamma", "max_steps"), [(True, 1, 6), (True, 0.8, 99), (False, 1, 99)]
)
def test_values_match_value_iteration(method, has_win_flag, gamma, max_steps):
    game = make_game(0, has_win_flag=has_win_flag, has_points=not has_win_flag)
    log = simulate_games(game, 4000, seed=0, max_steps=max_steps)
    result = sw.estimate(log, method=method, gamma=gamma, **COLUMNS)
    V, _ = compute_exact_values(game, gamma)
    assert_near(result.table, V)
    assert_near(result.overall, V[:2].mean())
    assert "not-markov" not in {finding.kind for finding in result.findings}


def test_events_groups_and_history():
    games = [make_game(seed) for seed in (1, 2)]
    logs = [simulate_games(game, 2000, seed=1).with_columns(league=i) for i, game in enumerate(games)]
    with ThreadPoolExecutor(1) as executor:
        result = sw.estimate(
            pl.concat(logs).drop("next_state"), by="league", history=1, executor=executor, **COLUMNS
        )
    V = np.array([compute_exact_values(game)[0] for game in games])
    table = result.table.filter(pl.col("episodes") > 100)
    assert_near(table, V[table["league"], table["state"]])
    assert_near(result.overall, V[:, :2].mean(axis=1))


def test_monte_carlo_standard_error_counts_games():
    log = simulate_games(make_game(3), 2000, seed=3)
    result = sw.estimate(log, method="mc", **COLUMNS)
    first_outcomes = log.filter(step=0)["result"]
    value, low, high = get_intervals(result.overall)[0]
    assert value == pytest.approx(first_outcomes.mean())
    assert (high - low) / (2 * NORMAL_QUANTILE) == pytest.approx(first_outcomes.std() / 2000**0.5, rel=0.03)


def test_weights_equal_repeated_games():
    log = simulate_games(make_game(4, end_probability=0.6), 1000, seed=4)
    merged = merge_identical_games(log)
    assert merged.height < log.height / 1.5
    expected, actual = (sw.estimate(rows, method="batch-td", **COLUMNS).table for rows in (log, merged))
    np.testing.assert_allclose(get_intervals(actual), get_intervals(expected), atol=1e-3)
    assert actual["visits"].to_list() == expected["visits"].to_list()


def test_clustered_copies_add_no_information():
    log = simulate_games(make_game(5), 500, seed=5).with_columns(match="game")
    doubled = pl.concat([log, log.with_columns(pl.col("game") + 500)])
    expected = sw.estimate(log, method="batch-td", **COLUMNS).table
    actual = sw.estimate(doubled, method="batch-td", cluster="match", **COLUMNS).table
    np.testing.assert_allclose(get_intervals(actual), get_intervals(expected), atol=2e-3)


@pytest.mark.parametrize("gamma", [1, 0.8])
def test_td_errors_of_batch_td_have_mean_zero_in_each_state(gamma):
    game = make_game(6)
    settings = parse_estimation_settings(gamma, "continue", 0.95, 0, 1)
    log = simulate_games(game, 2000, seed=6)
    inputs = load_estimation_input(log, LogOptions(**COLUMNS), settings, with_actions=False)
    steps = inputs.compute_td_errors(inputs.fit_values(sw.method("batch-td")))
    np.testing.assert_allclose(steps.group_by("state").agg(pl.mean("td_error"))["td_error"], 0, atol=1e-9)
    changes = steps.filter(~pl.col("done"), pl.col("team") != pl.col("team").shift(-1))
    _, V_opponent = compute_exact_values(game, gamma)
    np.testing.assert_allclose(changes["next_value"], V_opponent[changes["next_state"]], atol=0.03)


def test_incremental_method_approaches_exact_values():
    game = make_game(7)
    result = sw.estimate(simulate_games(game, 4000, seed=7), method="td:step=0.005", **COLUMNS)
    np.testing.assert_allclose(result.table["value"], compute_exact_values(game)[0], atol=0.05)
