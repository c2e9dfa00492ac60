import numpy as np
import polars as pl
import pytest

from stateworth import InputError, problem, solve


@pytest.mark.parametrize("start", [2, "2", 2.0, {2: 1}, [0, 1, 0, 0, 0], np.eye(7)[2]])
def test_start_accepts_label_mapping_or_array(start):
    expected = [0, 0, 1, 0, 0, 0, 0]
    actual = problem("random-walk", start=start).start.tolist()
    assert actual == expected


def test_policy_accepts_result_table_mapping_or_array(tmp_path):
    state_count, action_count = 16, 4
    solution = solve("gym:FrozenLake-v1", optimal=True)
    policy_path = tmp_path / "policy.csv"
    solution.table.write_csv(policy_path)
    action_by_state = dict(solution.table.select("state", "action").rows())
    action_array = np.array([action_by_state.get(state, 0) for state in range(state_count)])
    probability_array = np.eye(action_count)[action_array]
    equivalent_policies = [
        solution,
        solution.table.to_pandas(),
        policy_path,
        action_by_state,
        {state: {action: 1.0} for state, action in action_by_state.items()},
        action_array,
        probability_array,
    ]
    for policy in equivalent_policies:
        frozen_lake = problem("gym:FrozenLake-v1", policy=policy)
        expected = probability_array[frozen_lake.nonterminal_states].ravel().tolist()
        assert frozen_lake.policy.tolist() == expected


def test_policy_accepts_function():
    assert problem("random-walk", policy=lambda state: "right").policy.tolist() == [0, 1] * 5


def test_policy_may_omit_states_unreachable_from_start():
    random_walk = problem("random-walk", policy=dict.fromkeys([3, 4, 5], "right"))
    assert random_walk.policy.tolist() == [0.5, 0.5] * 2 + [0, 1] * 3
    with pytest.raises(InputError, match="no action for states 1, 2 "):
        problem(random_walk, start=2)
    assert problem(random_walk, start=2, policy="uniform").policy.tolist() == [0.5, 0.5] * 5


def test_policy_may_omit_only_rarely_visited_states():
    def make_transition_table(probability_of_b):
        return pl.DataFrame(
            {
                "state": ["a", "a", "b"],
                "action": "go",
                "next_state": ["b", "end", "end"],
                "probability": [probability_of_b, 1 - probability_of_b, 1.0],
                "reward": 1,
            }
        )

    actual = problem(make_transition_table(0.01), start="a", policy={"a": "go"})
    assert actual.unlisted_states.tolist() == [1]
    with pytest.raises(InputError, match="no action for state b"):
        problem(make_transition_table(0.5), start="a", policy={"a": "go"})


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"start": 0}, "terminal state 0"),
        ({"start": "middle"}, "Unknown state 'middle'"),
        ({"start": {1: 0.5}}, "sum to 1"),
        ({"start": {1: 1.5, 2: -0.5}}, "at least 0, not -0.5"),
        ({"start": [1, 0]}, "each of the 7 states"),
        ({"policy": "unifrom"}, "Did you mean 'uniform'"),
        ({"policy": 3}, "unsupported type int"),
        ({"policy": {}}, "no action"),
        ({"policy": {9: "left"}}, "Unknown state '9'"),
        ({"policy": {3: "up"}}, "'up' in state '3'.*left, right"),
        ({"policy": {3: "left"}}, "no action for states 1, 2 "),
        ({"policy": {3: {"left": 0.9}}}, "'3'.*sum to 0.9"),
        ({"policy": {3: {"left": 1.5, "right": -0.5}}}, "below 0"),
        ({"policy": pl.DataFrame({"state": [3, 3], "action": "left"})}, "twice"),
        ({"policy": pl.DataFrame({"state": [3], "move": "left"})}, "no 'action' column"),
    ],
)
def test_problem_rejects_invalid_override(overrides, expected_message):
    with pytest.raises(InputError, match=expected_message):
        problem("random-walk", **overrides)


def test_env_problem_rejects_start():
    with pytest.raises(InputError, match="`start` cannot be set"):
        problem("gym:Blackjack-v1", start=0)
