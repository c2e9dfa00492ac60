"""The three control loops, compared with reference implementations that use the same random bits."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from reference import control as reference
from reference.user_rules import maxmin_q, speedy_q

import stateworth as sw
from stateworth.engine.tabular.env_agent import EnvAgent
from stateworth.numerics.alias_sampling import build_alias_table
from stateworth.runtime.rng import get_random_bits

STATE_COUNT = 6
ACTION_COUNT = 3
STEP_COUNT = 1500
TIME_LIMIT = 12
GAMMA = 0.9
SEED = 5

DYNA_PARAMETERS = {"planning": reference.PLANNING_COUNT, "window": reference.WINDOW}
EXPLORATION_PARAMETERS = {
    "constant": {"epsilon": reference.CONSTANT_EPSILON},
    "visits": {"epsilon": f"n^-{reference.EPSILON_POWER}"},
    "episodes": {"epsilon": f"episode^-{reference.EPSILON_POWER}"},
    "softmax": {"epsilon": reference.CONSTANT_EPSILON, "temperature": reference.TEMPERATURE},
    "ucb": {"epsilon": reference.CONSTANT_EPSILON, "ucb": reference.UCB_SCALE},
}
ALGORITHM_COLUMNS = ("method_class", "parameters", "algorithm", "exploration")
ALGORITHMS = [
    (sw.Sarsa, {}, "sarsa", "ucb"),
    (sw.QLearning, {}, "q_learning", "constant"),
    (sw.ExpectedSarsa, {}, "expected_sarsa", "visits"),
    (sw.ExpectedSarsa, {}, "expected_sarsa", "softmax"),
    (sw.DoubleQ, {}, "double_q", "constant"),
    (sw.MonteCarloControl, {}, "monte_carlo", "constant"),
    (sw.Sarsa, {"n": reference.N_STEP_COUNT}, "n_step_sarsa", "visits"),
    (sw.Sarsa, {"lambda_": reference.LAMBDA}, "sarsa_lambda", "episodes"),
    (sw.QLearning, {"lambda_": reference.LAMBDA}, "watkins_q_lambda", "constant"),
    (sw.DynaQ, {**DYNA_PARAMETERS, "bonus": reference.BONUS}, "dyna_q_plus", "constant"),
    (partial(sw.ControlRule, maxmin_q), {"tables": reference.TABLE_COUNT}, "maxmin_q", "constant"),
]
for_each_algorithm = pytest.mark.parametrize(ALGORITHM_COLUMNS, ALGORITHMS)


def make_random_problem(action_counts):
    """Return an MDP with `action_counts[S]` actions in state S, and three transitions for each action."""
    rng = np.random.default_rng(1)
    rows = [
        (state, action, int(rng.integers(STATE_COUNT)), probability, rng.normal(), rng.random() < 0.15)
        for state, action_count in enumerate(action_counts)
        for action in range(action_count)
        for probability in rng.dirichlet([1, 1, 1])
    ]
    columns = ["state", "action", "next_state", "probability", "reward", "terminated"]
    return sw.problem(pl.DataFrame(rows, columns, orient="row"), gamma=GAMMA, time_limit=TIME_LIMIT)


def make_method(method_class, parameters, exploration):
    step = f"n^-{reference.STEP_POWER}"
    return method_class(
        step=step, initial=reference.INITIAL_VALUE, **EXPLORATION_PARAMETERS[exploration], **parameters
    )


@pytest.mark.parametrize(
    ALGORITHM_COLUMNS,
    [
        *ALGORITHMS,
        (sw.DynaQ, DYNA_PARAMETERS, "dyna_q", "constant"),
        (partial(sw.ControlRule, speedy_q), {}, "speedy_q", "constant"),
    ],
)
def test_control_kernel_matches_reference(method_class, parameters, algorithm, exploration):
    problem = make_random_problem([1, 2, 3, 1, 2, 3])
    method = make_method(method_class, parameters, exploration)
    agents = [
        reference.ReferenceAgent(problem, SEED, run_index, algorithm, exploration).run_steps(STEP_COUNT)
        for run_index in range(3)
    ]
    expected_values = np.mean([agent.Q[agent.mdp.action_mask] for agent in agents], axis=0)
    expected_return = np.mean([np.mean(agent.episode_returns) for agent in agents])
    study = sw.compare(problem, method, runs=3, steps=STEP_COUNT, at=[STEP_COUNT], seed=SEED, by_action=True)
    assert study.table["mean"].to_numpy() == pytest.approx(expected_values)
    assert study.curves["return"][0] == pytest.approx(expected_return)
    assert study.table["taken"].sum() == pytest.approx(STEP_COUNT)


class ScriptedRandom:
    """Replaces an online learner's generator, so that it draws the same bits as the kernels."""

    action_bits = 0
    rule_bits = 0

    def getrandbits(self, bit_count):
        bits_by_count = {62: self.action_bits >> 2, 31: self.rule_bits % 2**32 >> 1, 1: self.rule_bits >> 63}
        return bits_by_count[bit_count]


@for_each_algorithm
def test_control_loops_are_equivalent(method_class, parameters, algorithm, exploration):
    """The kernel, the environment agent and the online learner each implement the order act, step, update."""
    problem = make_random_problem([ACTION_COUNT] * STATE_COUNT)
    method = make_method(method_class, parameters, exploration)
    expected = reference.ReferenceAgent(problem, SEED, 0, algorithm, exploration).run_steps(STEP_COUNT)

    env_agent = EnvAgent(method, SimpleNamespace(actions=range(ACTION_COUNT), gamma=GAMMA), SEED, 0)
    learner = method.learner(GAMMA, actions=ACTION_COUNT)
    learner._random = scripted_random = ScriptedRandom()
    planning_bits = []
    if learner._planning_state:
        planning_random = SimpleNamespace(getrandbits=lambda _: planning_bits.pop(0) >> 2)
        learner._planning_state = learner._planning_state[0], planning_random
    for step in expected.recorded_steps:
        planning_bits[:] = reference.generate_planning_bits(step.next_action_bits)
        scripted_random.action_bits = step.action_bits
        assert env_agent.act(step.state) == learner.act(step.state) == step.action
        scripted_random.action_bits = step.next_action_bits
        scripted_random.rule_bits = step.rule_bits
        for agent in (env_agent, learner):
            agent.update(
                step.state, step.action, step.reward, step.next_state, step.terminated, step.truncated
            )
    study = sw.compare(problem, method, runs=1, steps=STEP_COUNT, at=[STEP_COUNT], seed=SEED, by_action=True)

    env_rows = [env_agent.state_indices[S] for S in range(STATE_COUNT)]
    online_values = np.array([list(learner.action_values(S).values()) for S in range(STATE_COUNT)])
    assert study.table["mean"].to_numpy() == pytest.approx(expected.Q.ravel())
    assert env_agent.agents.get_action_values()[0, env_rows] == pytest.approx(expected.Q)
    assert online_values == pytest.approx(expected.Q)


def test_random_bits_match_published_splitmix64():
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert get_random_bits(np.uint64(1234567), np.arange(3)).tolist() == expected
    assert [reference.compute_splitmix64(1234567, position) for position in range(3)] == expected


@pytest.mark.parametrize("outcome_count", [1, 2, 7, 300])
def test_alias_table_preserves_tiny_probabilities(outcome_count):
    expected = np.random.default_rng(outcome_count).dirichlet(np.full(outcome_count, 0.2)) + 1e-14
    expected /= expected.sum()
    table = build_alias_table(np.array([0, outcome_count]), expected)
    primary_fraction = table.threshold / 2.0**64
    weights = np.column_stack([primary_fraction, 1 - primary_fraction]).ravel() / outcome_count
    actual = np.bincount(table.outcomes, weights)
    assert actual == pytest.approx(expected, rel=1e-4, abs=0)
