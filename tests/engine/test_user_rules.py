"""User-defined update rules, compiled and online."""

import inspect

import numpy as np
import polars as pl
import pytest

import stateworth as sw
from stateworth.methods import draw_normal

SCALE = 1.0


def user_td0(V, s, r, s2, gamma, alpha):
    V[s] += alpha * (r + gamma * V[s2] - V[s])


def user_q_learning(Q, S, A, R, S_next, discount, alpha):
    Q[S, A] += alpha * (R + discount * Q[S_next].max() - Q[S, A])


@pytest.mark.parametrize(
    ("problem", "user_rule", "builtin_name"),
    [("slippery-grid", user_td0, "td"), ("cliff", user_q_learning, "q-learning")],
)
def test_user_rule_matches_builtin_rule_exactly(problem, user_rule, builtin_name):
    table = sw.compare(problem, [user_rule, builtin_name], runs=9, episodes=50).table
    expected = table.filter(method=builtin_name).drop("method")
    actual = table.filter(method=user_rule.__name__).drop("method")
    assert actual.equals(expected)


@pytest.mark.parametrize("method", [sw.ControlRule(user_q_learning), sw.QLearning()])
def test_online_learner_supports_array_indexing(method):
    learner = method.learner(0.9, actions=2)
    learner.update("b", 1, 5.0, None, terminated=True)
    learner.update("a", 0, 1.0, "b")
    assert learner.values == {"b": {0: 0, 1: 0.5}, "a": {0: 0.1 * (1.0 + 0.9 * 0.5), 1: 0}}


def test_compiled_rule_reads_changed_global(monkeypatch):
    def assign_constant(V, S, R, S_next, discount):
        V[S] = SCALE * np.ones(2).sum()

    for scale in (1.0, 3.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        table = sw.compare("random-walk", assign_constant, runs=1, at=[50], by_state=True).table
        assert set(table["mean"].round(9)) == {2 * scale}


def test_compilation_error_names_line():
    def read_missing_attribute(V, S, R, S_next, discount):
        V[S] += R
        V[S] += R.missing_attribute

    _, first_line = inspect.getsourcelines(read_missing_attribute)
    with pytest.raises(sw.InputError, match=f"line {first_line + 2}.*missing_attribute"):
        sw.compare("random-walk", read_missing_attribute, runs=1)


def test_out_of_bounds_index_raises_input_error():
    def write_out_of_bounds(V, S, R, S_next, discount):
        V[S + 10**9] = R

    with pytest.raises(sw.InputError, match="past the end"):
        sw.compare("random-walk", write_out_of_bounds, runs=1)


def return_new_value(V, S, R, S_next, discount):
    if discount:
        return R + discount * V[S_next]
    return None


@pytest.mark.parametrize(
    ("rule", "expected_message"),
    [
        (lambda V, S: None, "must be V, S, R"),
        (lambda V, S, R, S_next, discount, *, alpha: None, "keyword-only"),
        (lambda V, S, R, S_next, discount, alfa: None, "'alpha'"),
        (lambda V, S, R, S_next, discount: V[S] + R, "not used"),
        (return_new_value, "not used"),
        (len, "plain Python function"),
    ],
)
def test_prediction_rule_rejects_invalid_function(rule, expected_message):
    with pytest.raises(sw.InputError, match=expected_message):
        sw.PredictionRule(rule)


def test_prediction_rule_accepts_return_in_nested_function():
    def update_with_helper(V, S, R, S_next, discount):
        def compute_target():
            return R + discount * V[S_next]

        V[S] = compute_target()

    assert sw.PredictionRule(update_with_helper).label == "update_with_helper"


def test_prediction_rule_accepts_function_without_source():
    namespace = {}
    exec("def assign_reward(V, S, R, S_next, discount):\n    V[S] = R", namespace)
    learner = sw.PredictionRule(namespace["assign_reward"]).learner()
    learner.update("s", 3.0, None)
    assert learner.values == {"s": 3}


def td_with_gamma(V, S, R, S_next, discount, alpha, memory, scale=1):
    V[S] += scale * alpha * (R + memory.gamma * V[S_next] - V[S])
    if not discount:
        V[S_next] = 99.0  # The next terminating step must not see this value.


def q_learning_with_gamma(Q, S, A, R, S_next, discount, alpha, memory):
    Q[S][A] += alpha * (R + memory.gamma * max(Q[S_next]) - Q[S][A])
    if not discount:
        Q[S_next][A] = 99.0


def select_by_thompson_sampling(Q, S, luck, counts, sd=1.0):
    best_action, best_sample = 0, -np.inf
    for A in range(len(Q[S])):
        sample = Q[S][A] + sd * draw_normal(luck, A) / np.sqrt(counts[S][A] + 1)
        if sample > best_sample:
            best_action, best_sample = A, sample
    return best_action


def test_terminal_value_is_zero_and_custom_parameter_is_swept():
    methods = [
        sw.PredictionRule(td_with_gamma, step=0.2, initial=5, scale=[1.0, 0.5]),
        "td:step=0.2|0.1,initial=5",
    ]
    table = sw.compare("slippery-grid", methods, runs=3, at=[50], by_state=True).table
    actual, expected = np.split(table["mean"].to_numpy(), 2)
    assert table["method"][0] == "td_with_gamma:step=0.2,initial=5,scale=1"
    assert actual == pytest.approx(expected)


def test_terminal_value_is_zero_in_estimate():
    log = sw.simulate("slippery-grid", episodes=50).table
    actual, expected = (
        sw.estimate(log, method=method, gamma=0.9).table["value"].to_list()
        for method in (sw.PredictionRule(td_with_gamma, step=0.2, initial=5), "td:step=0.2,initial=5")
    )
    assert actual == pytest.approx(expected)


def test_terminal_value_is_zero_online():
    learner = sw.PredictionRule(td_with_gamma, step=1, initial=5).learner(0.5)
    agent = sw.ControlRule(q_learning_with_gamma, step=1, initial=5).learner(0.5, actions=1)
    for state, terminated in [("a", True), ("b", True), ("c", False)]:
        learner.update(state, 1, state, terminated, truncated=True)
        agent.update(state, 0, 1, state, terminated, truncated=True)
    assert learner.values == {"a": 1, "b": 1, "c": 3.5}
    assert agent.values == {"a": {0: 1}, "b": {0: 1}, "c": {0: 3.5}}


def test_selection_function_is_seeded_and_receives_its_parameter():
    """In a bandit with sure rewards 0 and 1, the values are exact although `initial` is not 0."""
    rows = [("s", "bad", "end", 1.0, 0.0, True), ("s", "good", "end", 1.0, 1.0, True)]
    columns = ["state", "action", "next_state", "probability", "reward", "terminated"]
    problem = sw.problem(pl.DataFrame(rows, columns, orient="row"))
    method = sw.ControlRule(
        q_learning_with_gamma, select=select_by_thompson_sampling, step=1, initial=3, sd=[0, 50]
    )
    first, second = (sw.compare(problem, method, runs=5, at=[200], by_action=True).table for _ in range(2))
    assert first.equals(second)
    assert first["mean"].to_list() == [0, 1, 0, 1]
    greedy_count, exploring_count = first.filter(action="bad")["taken"]
    assert greedy_count == 1 and exploring_count > 50


@pytest.mark.parametrize("action", [-1, 2, 0.5])
def test_selection_function_rejects_invalid_action(action):
    learner = sw.ControlRule(user_q_learning, select=lambda Q, S: action).learner(actions=2)
    with pytest.raises(sw.InputError, match="action that the state does not have"):
        learner.act("s")


@pytest.mark.parametrize(
    ("rule", "keywords", "expected_message"),
    [
        (lambda Q, S, A, R, S_next, discount, beta: None, {}, "needs a default number"),
        (lambda Q, S, A, R, S_next, discount, beta=1: None, {"bet": 2}, "Did you mean 'beta'"),
        (lambda Q, S, A, R, S_next, discount, beta=1: None, {"beta": "x"}, "`beta` must be"),
        (lambda Q, S, A, R, S_next, discount, temperature=1: None, {}, "Rename"),
        (user_q_learning, {"tables": 2}, "no parameter named tables"),
        (user_q_learning, {"select": lambda Q, S: 0, "ucb": 1}, "replaces"),
        (user_q_learning, {"select": lambda Q, S: 0, "epsilon": 0.5}, "no effect"),
    ],
)
def test_control_rule_rejects_invalid_parameters(rule, keywords, expected_message):
    with pytest.raises(sw.InputError, match=expected_message):
        sw.ControlRule(rule, **keywords)
