"""`train` on problems that have a transition model."""

from functools import partial

import gymnasium as gym
import polars as pl
import pytest
from scipy.stats import poisson

import stateworth as sw


def make_transition_table(rows):
    return pl.DataFrame(rows, ["state", "action", "next_state", "probability", "reward"], orient="row")


def get_overall_value(result):
    return result.overall["value"].item()


def get_finding_kinds(result):
    return [finding.kind for finding in result.findings]


@pytest.mark.parametrize(
    ("problem", "optimal_value"),
    [
        ("gym:FrozenLake-v1", 0.5420259),
        ("gym:FrozenLake8x8-v1", 0.4146404),
        ("gym:CliffWalking-v1", -12.2478977),
        ("gym:Taxi-v4", 6.3274643),
    ],
)
def test_train_default_is_near_optimal_and_reports_exact_value(problem, optimal_value, tmp_path):
    policy = sw.train(problem)
    actual = get_overall_value(policy)
    assert abs(actual - optimal_value) < 0.02 * abs(optimal_value)
    path = tmp_path / "policy.csv"
    policy.save(path)
    assert get_overall_value(sw.solve(problem, policy=path)) == pytest.approx(actual)


def test_saved_policy_acts_in_gymnasium_loop(tmp_path):
    shortest_path_length = 13
    path = tmp_path / "policy.csv"
    sw.train("gym:CliffWalking-v1", steps=200_000).save(path)
    policy = sw.Policy.load(path)
    env = gym.make("CliffWalking-v1")
    observation, _ = env.reset()
    for _ in range(shortest_path_length):
        observation, _, terminated, _, _ = env.step(policy.act(observation))
    assert terminated


def test_policy_with_unreachable_states_can_be_evaluated():
    policy = sw.train("windy", steps=500_000)
    assert policy.table["value"].has_nulls()
    assert get_overall_value(sw.solve("windy", policy=policy)) == pytest.approx(-15)
    study = sw.compare("windy", "mc", policy=policy, runs=2, at=[3], by_state=True)
    initial_state = 30
    assert study.table.filter(state=initial_state)["exact", "mean"].row(0) == pytest.approx((-15, -15))
    assert get_finding_kinds(study) == ["unreachable"]


def test_train_leaves_zero_reward_cycle_at_gamma_one():
    policy = sw.train("gym:FrozenLake-v1", gamma=1)
    assert get_overall_value(policy) == pytest.approx(14 / 17, rel=0.02)


def test_train_selects_only_available_actions():
    rows = [("a", "x", "end", 1.0, -1.0), ("b", "y", "end", 1.0, -3.0), ("b", "z", "end", 1.0, -2.0)]
    policy = sw.train(make_transition_table(rows), steps=1000)
    assert policy.table.rows() == [("a", "x", -1), ("b", "z", -2)]


def test_train_rejects_prediction_method():
    with pytest.raises(sw.InputError, match="td only predicts"):
        sw.train("cliff", "td")


@pytest.mark.parametrize("seed", [0, 1])
def test_train_default_handles_nonterminating_states(seed):
    problem = make_transition_table(
        [
            ("a", "safe", "end", 1.0, 1),
            ("a", "risk", "won", 0.5, 10),
            ("a", "risk", "lost", 0.5, 0),
            ("won", "stay", "won", 1.0, 0),
            ("lost", "stay", "lost", 1.0, 0),
        ]
    )
    assert sw.train(problem, start="a", seed=seed).act("a") == "risk"


def test_train_default_solves_gamblers_problem():
    """Example 4.3 of Sutton and Barto. With half the goal, the optimal policy stakes everything once."""
    goal = 100
    win_probability = 0.4
    rows = []
    for capital in range(1, goal):
        for stake in range(1, min(capital, goal - capital) + 1):
            rows.append((capital, stake, capital + stake, win_probability, int(capital + stake == goal)))
            rows.append((capital, stake, capital - stake, 1 - win_probability, 0))
    train_gambler = partial(sw.train, make_transition_table(rows), gamma=1, start=goal // 2)

    policy = train_gambler()
    assert get_overall_value(policy) == pytest.approx(win_probability, rel=0.02)
    assert "exploring-starts" in get_finding_kinds(policy)
    assert "not-optimal" in get_finding_kinds(train_gambler(steps=10_000))


def test_train_default_solves_inventory_problem_with_gamma_near_one():
    capacity, mean_demand = 20, 5

    def order_stock(stock, order):
        level = stock + order
        probabilities = [*poisson.pmf(range(level), mean_demand), poisson.sf(level - 1, mean_demand)]
        for sold, probability in enumerate(probabilities):
            yield (
                probability,
                level - sold,
                4 * sold - 2 * order - 10 * (order > 0) - (level - sold) / 2,
                False,
            )

    problem = sw.problem(
        order_stock, start=0, actions=lambda stock: range(capacity - stock + 1), gamma=0.9999
    )
    policy = sw.train(problem)
    assert get_overall_value(policy) > 0.99 * get_overall_value(sw.solve(problem, optimal=True))
    assert policy.episode_return["value"].item() is None


def test_train_reports_undiscounted_return_up_to_time_limit():
    problem = make_transition_table([("a", "go", "a", 0.5, 1), ("a", "go", "end", 0.5, 1)])
    train_chain = partial(sw.train, problem, steps=10, gamma=0.5)
    assert train_chain().episode_return["value"].item() == pytest.approx(2)
    assert train_chain(time_limit=3).episode_return["value"].item() == pytest.approx(1 + 1 / 2 + 1 / 4)


def test_train_by_action_table_is_valid_policy(tmp_path):
    rows = [("a", "x", "end", 1.0, -3), ("a", "y", "end", 1.0, -2), ("unreachable", "x", "end", 1.0, 1)]
    problem = sw.problem(make_transition_table(rows), start="a")
    policy = sw.train(problem, steps=1000, by_action=True)
    assert policy.table.rows() == [("a", "x", -3, 0), ("a", "y", -2, 1), ("unreachable", "x", None, 1)]
    policy.save(tmp_path / "policy.html")
    policy.save(path := tmp_path / "policy.csv")
    assert policy.act("a") == sw.Policy.load(path).act("a") == "y"
    assert get_overall_value(sw.solve(problem, policy=path)) == -2


def test_callable_policy_receives_original_state_keys():
    P = {
        (0, 1): {"L": [(1, (1, 0), 0, False)], "R": [(1, (1, 0), 1, False)]},
        (1, 0): {"L": [(1, (2, 2), 5, True)]},
    }

    def select_action(rewarded_state, state):
        return "R" if state == rewarded_state else "L"

    policy = partial(select_action, (0, 1))  # a callable that is not a plain function
    assert get_overall_value(sw.solve(P, policy=policy, start=(0, 1), gamma=0.5)) == 3.5


@pytest.mark.parametrize(
    ("worse_action", "better_action", "expected_action"),
    [(0.5, 2.0, 2.0), (False, True, True), ("01", "1", 1)],
)
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_saved_policy_preserves_action_labels(tmp_path, worse_action, better_action, expected_action, suffix):
    problem = make_transition_table([(1.0, worse_action, 1.5, 1.0, 0), (1.0, better_action, 1.5, 1.0, 1)])
    path = tmp_path / f"policy.{suffix}"
    sw.train(problem, steps=100).save(path)
    assert get_overall_value(sw.solve(problem, policy=path)) == 1
    assert sw.Policy.load(path).act(1.0) == expected_action
