"""Linear methods on problems with a transition model, against tabular results and closed-form limits."""

import pickle

import numpy as np
import pytest

import stateworth as sw

LONG_WALK = "random-walk:states=1000,jump=100"
GRID = "slippery-grid"


def get_final_means(study, method_index=0):
    rows = study.by_state.filter(method=study.curves["method"].unique(maintain_order=True)[method_index])
    return rows.filter(rows[study.budget] == rows[study.budget].max())["mean"].to_numpy()


@pytest.mark.parametrize(
    "method",
    ["mc", "td:n=3,initial=1", "td:step=0.1,lambda=0.7,trace=true-online,initial=1", "batch-td:initial=2"],
)
def test_one_hot_prediction_matches_table(method):
    one_hot = f"{method}{',' if ':' in method else ':'}groups=14"
    study = sw.compare(GRID, [method, one_hot], runs=3, episodes=40, time_limit=6)
    assert get_final_means(study, 1) == pytest.approx(get_final_means(study, 0), abs=1e-8)


@pytest.mark.parametrize(
    "method",
    [
        "sarsa:lambda=0.8,trace=replacing,epsilon=1/n",
        "q-learning:lambda=0.6",
        "expected-sarsa:temperature=1",
        "double-q:step=0.3",
    ],
)
def test_one_hot_control_matches_table(method):
    # The rewards are noisy, so that no rounding error decides a tie. The states have different actions.
    study = sw.compare("maximization-bias", [method, f"{method},groups=2"], runs=4, at=60, by_action=True)
    tabular, linear = study.table.partition_by("method")
    assert linear["taken"].to_list() == tabular["taken"].to_list()
    assert linear["mean"].to_numpy() == pytest.approx(tabular["mean"].to_numpy(), abs=1e-8)


def solve_example_9_1():
    """Return the exact values, and the Monte Carlo and TD limits with ten groups, from the book's text."""
    P, r = np.zeros((1000, 1000)), np.zeros(1000)
    for state in range(1000):
        destinations = state + np.r_[-100:0, 1:101]
        P[state, destinations[(destinations >= 0) & (destinations < 1000)]] = 1 / 200
        r[state] = ((destinations >= 1000).sum() - (destinations < 0).sum()) / 200
    visit_counts = np.linalg.inv(np.eye(1000) - P)
    V, X = visit_counts @ r, np.repeat(np.eye(10), 100, axis=0)
    weighted = X.T * visit_counts[499]
    mc_weights = np.linalg.solve(weighted @ X, weighted @ V)
    return V, X @ mc_weights, X @ np.linalg.solve(weighted @ (X - P @ X), weighted @ r)


def test_example_9_1_reaches_its_limits():
    V, mc_limit, td_limit = solve_example_9_1()
    methods = ["mc:visits=every,groups=10", "td:groups=10", "batch-td:groups=10"]
    study = sw.compare(LONG_WALK, methods, runs=8, at=10_000)
    for rows, limit in zip(
        study.by_state.partition_by("method"), (mc_limit, td_limit, td_limit), strict=True
    ):
        assert rows["exact"].to_numpy() == pytest.approx(V, abs=1e-8)
        assert (abs(rows["mean"] - limit) < 5 * rows["sd"] / np.sqrt(8)).all()
    assert abs(mc_limit - td_limit).max() > 0.1
    assert study.curves["floor"].to_list() == pytest.approx(
        [np.sqrt(V.reshape(10, -1).var(axis=1).mean())] * 3
    )


def test_dense_features_follow_textbook_td_lambda():
    X, rewards, gamma = np.array([[1, -2], [0.5, 1], [0, 3]]), [1, -1, 2], 0.9
    problem = sw.problem((np.eye(4, k=1) + np.diag([0, 0, 0, 1]), [*rewards, 0]), terminal=[3], start=0)
    w = np.zeros(2)
    for _ in range(5):
        z = np.zeros(2)
        for x, R, x_next in zip(X, rewards, [*X[1:], np.zeros(2)], strict=True):
            z = gamma * 0.6 * z + x
            w = w + 0.05 * (R + gamma * w @ x_next - w @ x) * z
    methods = [sw.TD(step=0.05, lambda_=0.6, features=source) for source in (X, lambda state: X[state])]
    study = sw.compare(problem, methods, runs=1, at=5, gamma=gamma)
    assert get_final_means(study, 0) == pytest.approx(X @ w)
    assert get_final_means(study, 1) == pytest.approx(X @ w)


def test_floor_of_fourier_sweep_is_least_squares_error():
    study = sw.compare("random-walk:states=19", "batch-td:features=fourier,order=1|3", runs=2, at=50)
    positions, V = (np.arange(19) + 0.5) / 19, np.linspace(-0.9, 0.9, 19)
    bases = (np.cos(np.pi * np.outer(positions, range(order + 1))) for order in (1, 3))
    expected = [np.sqrt(np.linalg.lstsq(X, V)[1][0] / 19) for X in bases]
    assert study.curves["floor"].to_list() == pytest.approx(expected)
    assert study.sweep["order"].to_list() == [1, 3]


def test_divergence_is_reported_and_not_averaged():
    method = sw.TD(step=1, lambda_=0.6, features=np.full((5, 1), 3.0))
    study = sw.compare("random-walk", method, runs=4, at=200)
    assert study.curves["rms"].to_list() == [None]
    assert [finding.kind for finding in study.findings] == ["diverged"]


def test_train_with_tiles_finds_optimal_path():
    policy = sw.train("windy", "q-learning:lambda=0.6,tilings=2,tiles=10,trace=accumulating", steps=200_000)
    assert policy.overall["value"].item() == -15


def test_method_with_matrix_is_compared_by_value():
    method = sw.TD(features=np.eye(3))
    assert pickle.loads(pickle.dumps(method)) == method != sw.TD(features=2 * np.eye(3))


@pytest.mark.parametrize(
    ("create_result", "expected_message"),
    [
        (lambda: sw.method("td:features=fourier,tiles=4"), "tiles applies only to features=tiles"),
        (lambda: sw.method("td:features=tile"), "tiles"),
        (lambda: sw.method("dyna-q:features=tiles"), "features"),
        (lambda: sw.TD(features=[[1, np.nan]]), "finite numbers"),
        (lambda: sw.compare("random-walk", sw.TD(features=np.eye(6))), "7 states .* 5 non-terminal"),
        (lambda: sw.method("sarsa:tiles=4").learner(actions=2), "online learner requires a tabular"),
        (lambda: sw.estimate(sw.simulate(GRID), method="batch-td:groups=2"), "a log requires a tabular"),
        (lambda: sw.compare("gym:Blackjack-v1", "sarsa:tiles=4"), "requires a tabular"),
        (lambda: sw.compare("random-walk", "td:step=0.1,groups=2", exact=True), "groups=2"),
    ],
)
def test_invalid_features_are_rejected(create_result, expected_message):
    with pytest.raises(sw.InputError, match=expected_message):
        create_result()
