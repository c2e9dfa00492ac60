import pickle
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from estimation.test_real_logs import estimate_real_log
from numpy.testing import assert_allclose

import stateworth as sw


def solve_values(problem, **options):
    return pytest.approx(dict(sw.solve(problem, **options).table["state", "value"].iter_rows()))


def test_problem_has_frequencies_of_log(log):
    problem = sw.problem(sw.estimate(log, gamma=0.5))
    assert problem.table.rows() == [
        ("a", "x", "b", 0.5, 0, False),
        ("a", "x", "b", 0.5, 2, False),
        ("b", "x", "(end)", 1, 2, True),
        ("b", "y", "(end)", 0.5, 4, True),
        ("b", "y", "(end)", 0.5, 9, True),
    ]
    assert solve_values(problem) == {"a": 3.5, "b": 5}
    assert solve_values(problem, optimal=True) == {"a": 4.25, "b": 6.5}
    assert sw.solve(problem).overall.item() == pytest.approx((2 * 3.5 + 5) / 3)


def test_simulate_and_compare_accept_estimate(log):
    estimate = sw.estimate(log)
    assert set(sw.simulate(estimate, episodes=200).table["reward"]) == {0, 2, 4, 9}
    assert sw.compare(estimate, "mc", runs=2, episodes=5).table.height > 0


def test_problem_applies_weights(log):
    log = log.with_columns(weight=pl.Series([1, 1, 0, 0, 3])).drop("action")
    solution = sw.solve(sw.estimate(log))
    assert solution.table["value"].to_list() == pytest.approx([29 / 4, 29 / 4])
    assert sw.problem(sw.estimate(log)).start.tolist() == [0.25, 0.75, 0]


def test_problem_labels_groups_as_tuples(log):
    estimate = sw.estimate(log, by="device")
    assert solve_values(estimate) == {"('desktop', 'b')": 9, "('phone', 'a')": 4, "('phone', 'b')": 3}
    policy = {"device": ["phone", "phone", "desktop"], "state": ["a", "b", "b"], "action": ["x", "y", "y"]}
    solution = sw.solve(estimate, start=("phone", "a"), policy=pl.DataFrame(policy))
    assert solution.overall.item() == pytest.approx(5)


def test_problem_accepts_policy_of_improve_with_history(log):
    solution = sw.solve(sw.estimate(log, history=1), policy=sw.improve(log, history=1))
    assert solution.overall.item() == pytest.approx(17 / 3)  # So small a log keeps its behavior policy.


@pytest.mark.parametrize(
    ("last_state", "reason"), [("c", "end of a truncated episode: c"), ("b", "cycles.*: b")]
)
def test_problem_rejects_undetermined_state(last_state, reason):
    log = {
        "episode": [1, 2, 2],
        "state": ["a", "a", "b"],
        "next_state": [None, "b", last_state],
        "reward": [4, 1, 0],
        "truncated": [False, False, True],
    }
    with pytest.raises(sw.InputError, match=reason):
        sw.problem(sw.estimate(log))
    assert solve_values(sw.estimate(log, cut_off="drop")) == {"a": 4}
    assert solve_values(sw.estimate(log, cut_off="end")) == {"a": 2.5, "b": 0}


@pytest.mark.parametrize(("name", "value"), [("horizon", 2), ("player", "action")])
def test_problem_rejects_horizon_and_player(log, name, value):
    estimate = sw.estimate(log, **{name: value})
    with pytest.raises(sw.InputError, match=f"`{name}` cannot be a problem"):
        sw.problem(estimate)


def test_problem_rejects_open_cases():
    estimate = sw.estimate(
        Path(__file__).parents[2] / "examples/data/support.csv", elapsed="hours", complete="done"
    )
    with pytest.raises(sw.InputError, match="open cases"):
        sw.problem(estimate)
    estimate.save("model.npz")
    with pytest.raises(sw.InputError, match="open cases"):
        sw.problem("model.npz")


def test_problem_removes_confounding_by_propensity():
    # In each period, "y" gives 1 more than "x", but it is mostly taken in the period with low rewards.
    rows = [("x", 10, 0.9)] * 900 + [("y", 11, 0.1)] * 100 + [("x", 0, 0.1)] * 100 + [("y", 1, 0.9)] * 900
    log = pl.DataFrame(rows, ["action", "reward", "propensity"], orient="row").with_row_index("episode")
    solution = sw.solve(sw.estimate(log.with_columns(state=0)), by_action=True)
    assert solution.table["value"].to_list() == pytest.approx([5, 6])


def test_problem_merges_rewards_without_changing_their_mean(monkeypatch):
    monkeypatch.setattr("stateworth.offline.transition_histogram.MAX_EXTRA_REWARD_COUNT", 300)
    monkeypatch.setattr("stateworth.tables.readers.CHUNK_ROW_COUNT", 1000)
    rewards = np.random.default_rng(0).normal(1e6, 1, 3000)
    problem = sw.problem(sw.estimate({"episode": range(3000), "state": [0] * 3000, "reward": rewards}))
    solution = sw.solve(problem).table
    assert problem.table.height <= 301
    assert_allclose(solution["value"], rewards.mean(), rtol=1e-13)
    assert_allclose(solution["return_sd"], rewards.std(), rtol=0.02)


def test_problem_uses_log_as_it_was_estimated(log, monkeypatch, working_directory):
    log.write_csv("log.csv")
    file_estimate = pickle.loads(pickle.dumps(sw.estimate("log.csv")))
    table_estimates = [sw.estimate(log), sw.estimate(pl.scan_csv("log.csv"))]
    monkeypatch.chdir(working_directory.parent)
    assert solve_values(file_estimate) == {"a": 6, "b": 5}

    log[0, "reward"] = 8
    log.write_csv(working_directory / "log.csv")
    with pytest.raises(sw.InputError, match=r"log\.csv has changed"):
        sw.problem(file_estimate)
    for estimate in table_estimates:
        assert solve_values(estimate) == {"a": 6, "b": 5}


def test_baseball_problem_gives_certainty_equivalence_values(real_logs):
    table = sw.solve(sw.problem(estimate_real_log(real_logs / "baseball"))).table
    table = table.with_columns(pl.col("state").str.replace_all(r"[(),']", ""))
    expected = pl.read_csv(real_logs / "baseball" / "expected.csv").join(table, "state")
    assert expected.height == 24
    assert_allclose(expected["value"], expected["ce_cut_kept"], rtol=0, atol=1e-9)


def test_estimate_and_improve_use_gamma_of_simulation():
    table = {"state": ["a", "b"], "next_state": ["b", None], "probability": [1, 1], "reward": [0, 8]}
    simulation = sw.simulate(table, gamma=0.5, start="a", episodes=10)
    assert sw.estimate(simulation).overall["value"].item() == pytest.approx(4)
    assert sw.improve(simulation).overall["value"].to_list() == pytest.approx([4, 4])
    assert sw.estimate(simulation, gamma=1).overall["value"].item() == pytest.approx(8)
    assert sw.estimate(simulation.table).overall["value"].item() == pytest.approx(8)
