"""Agreement with results from Sutton and Barto, from independent simulators and from exact solutions."""

import numpy as np
import polars as pl
import pytest

import stateworth as sw

MAX_STANDARD_ERRORS = 4


def assert_mean_close(samples, expected, rounding_error):
    """Assert that the mean of `samples` matches `expected`, the rounded mean of an equally large sample."""
    difference_standard_error = samples.std() * np.sqrt(2 / len(samples))
    assert abs(samples.mean() - expected) < MAX_STANDARD_ERRORS * difference_standard_error + rounding_error


def compute_run_scores(problem, method, checkpoints, run_count=2000):
    """Return each run's mean score over `checkpoints`."""
    study = sw.compare(problem, method, runs=run_count, at=checkpoints, keep_runs=True)
    return study.runs.group_by("run").agg(pl.col(study.measure).mean())[study.measure]


@pytest.mark.parametrize(
    ("method", "episode_count", "expected_rms", "rounding_error"),
    [
        ("td:step=0.05", 100, 0.0354, 5e-5),
        ("td:step=0.1", 100, 0.0552, 5e-5),
        ("td:step=0.15", 100, 0.0701, 5e-5),
        ("mc:visits=every,step=0.01", 100, 0.095, 0.008),  # read from a plot of 100 runs
        ("mc:visits=every,step=0.03", 100, 0.085, 0.008),
        ("batch-td:", 10, 0.1215, 5e-5),
        ("batch-td:", 30, 0.0683, 5e-5),
        ("batch-td:", 100, 0.0371, 5e-5),
        ("batch-mc:", 10, 0.1761, 5e-5),
        ("batch-mc:", 30, 0.1030, 5e-5),
        ("batch-mc:", 100, 0.0561, 5e-5),
    ],
)
def test_random_walk_error_matches_reference(method, episode_count, expected_rms, rounding_error):
    """Examples 6.2 and 6.3."""
    actual = compute_run_scores("random-walk", f"{method},initial=0.5", [episode_count])
    assert_mean_close(actual, expected_rms, rounding_error)


def test_batch_estimates_match_example_6_4():
    log = pl.DataFrame({"path": ["A > B", "B", "B"], "reward": [0, 1, 0], "weight": [1, 6, 1]})
    assert sw.estimate(log, "batch-td").table["value"].to_list() == pytest.approx([0.75, 0.75])
    assert sw.estimate(log, "batch-mc").table["value"].to_list() == pytest.approx([0, 0.75])


@pytest.mark.parametrize(
    ("parameters", "expected_rms"),
    [
        ("n=1,step=0.8", 0.345),
        ("n=2,step=0.6", 0.277),
        ("n=4,step=0.4", 0.264),
        ("n=8,step=0.2", 0.277),
        ("n=16,step=0.15", 0.312),
        ("lambda=0.8,step=0.3", 0.263),
        ("lambda=0.8,step=0.4,trace=true-online", 0.255),
    ],
)
def test_multistep_td_error_matches_reference(parameters, expected_rms):
    """The 19-state random walk of example 7.1, averaged over the first 10 episodes."""
    actual = compute_run_scores("random-walk:states=19", f"td:{parameters}", range(1, 11), run_count=500)
    assert_mean_close(actual, expected_rms, rounding_error=5e-4)


@pytest.mark.parametrize(
    ("method", "expected_return"),
    [
        ("expected-sarsa:step=0.1", -134.1),
        ("expected-sarsa:step=0.5", -56.0),
        ("sarsa:step=0.1", -139.4),
        ("sarsa:step=0.5", -71.6),
        ("q-learning:step=0.1", -150.0),
        ("q-learning:step=0.5", -80.5),
    ],
)
def test_cliff_interim_return_matches_reference(method, expected_return):
    """Figure 6.3: the mean return of the first 100 episodes."""
    actual = compute_run_scores("cliff", method, [100], run_count=500)
    assert_mean_close(actual, expected_return, rounding_error=0.05)


@pytest.mark.parametrize(
    ("problem", "method", "expected_return", "expected_greedy_value"),
    [
        ("cliff", "q-learning:step=1", -50.8, -13),
        ("cliff", "expected-sarsa:step=1", -20.7077, -15),
        ("windy", "q-learning:step=1", -17.053, -15),
    ],
)
def test_asymptotic_return_matches_reference(problem, method, expected_return, expected_greedy_value):
    study = sw.compare(problem, method, runs=40, at=[3000, 5000], keep_runs=True)
    assert_mean_close(study.runs.filter(episodes=5000)["return"], expected_return, rounding_error=5e-4)
    final_row = study.table.row(-1, named=True)
    assert final_row["greedy_value"] == pytest.approx(expected_greedy_value)
    assert final_row["never_ends"] == 0


@pytest.mark.parametrize(
    ("method", "expected_fractions"),
    [("q-learning", (0.822, 0.464, 0.117)), ("double-q", (0.138, 0.090, 0.075))],
)
def test_maximization_bias_matches_reference(method, expected_fractions):
    """Example 6.7: the fraction of runs that choose left in episodes 50, 100 and 300."""
    run_count = 10_000
    episodes = [50, 100, 300]
    # A checkpoint counts the actions since the previous one, so these isolate single episodes.
    checkpoints = [49, 50, 99, 100, 299, 300]
    table = sw.compare("maximization-bias", method, runs=run_count, at=checkpoints, by_action=True).table
    actual = table.filter(pl.col("episodes").is_in(episodes), state="A", action="left")["share"].to_numpy()
    expected = np.array(expected_fractions)
    difference_standard_error = np.sqrt(2 * expected * (1 - expected) / run_count)
    assert (abs(actual - expected) < MAX_STANDARD_ERRORS * difference_standard_error).all()


def test_averaged_td_approaches_error_floor():
    table = sw.compare("slippery-grid", "td:step=n^-0.5,average=true", runs=1000, at=[6000]).table
    assert table["rms"].item() <= 0.165
    assert round(table["floor"].item(), 3) == 0.167


def test_exact_td_curves_match_reference():
    grid_table = sw.compare("slippery-grid", "td:step=0.05", at=[100, 1000], exact=True).table
    assert grid_table["rms"].round(4).to_list() == [1.6148, 0.8945]
    walk_table = sw.compare("random-walk", "td:step=0.1,initial=0.5", at=[1, 10, 25, 100], exact=True).table
    assert (walk_table["rms"] ** 2).round(7).to_list() == [0.0493889, 0.0165507, 0.0036504, 0.0035924]


def test_exact_mc_curve_matches_reference():
    table = sw.compare("slippery-grid", "mc", at=[10, 50, 100, 1000], exact=True, by_state=True).table
    state_rows = table.filter(state=13)
    assert state_rows["sd"].round(3).to_list() == [5.369, 4.045, 2.698, 0.805]
    assert round(1 / state_rows["td_gain"][0], 4) == 0.1485


@pytest.mark.parametrize("seed", range(3))
def test_exact_curves_match_simulation(seed):
    rng = np.random.default_rng(seed)
    P = rng.dirichlet(np.ones(6), size=6)
    R = rng.normal(size=(6, 6))
    problem = sw.problem((P, R), terminal=[5], gamma=rng.uniform(0.5, 1))
    methods = ["mc:initial=1", "td:step=0.2,initial=-1"]
    checkpoints = [2, 30]
    run_count = 4000
    exact_curves = sw.compare(problem, methods, at=checkpoints, exact=True).table
    run_scores = sw.compare(problem, methods, at=checkpoints, runs=run_count, keep_runs=True).runs
    for method, episode_count, expected_rms in exact_curves["method", "episodes", "rms"].rows():
        squared_errors = run_scores.filter(method=method, episodes=episode_count)["rms"] ** 2
        standard_error = squared_errors.std() / np.sqrt(run_count)
        assert abs(squared_errors.mean() - expected_rms**2) < MAX_STANDARD_ERRORS * standard_error
