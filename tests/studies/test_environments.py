"""`train`, `compare` and `simulate` on environments that have no transition model."""

from functools import partial
from itertools import product

import gymnasium as gym
import numpy as np
import pytest

import stateworth as sw
from stateworth import limits
from stateworth.engine.tabular import env_agent
from stateworth.studies import env_trainer

CORRIDOR_LENGTH = 4
RIGHT = 1
CORRIDOR_VALUES = [0.125, 0.25, 0.5, 1]  # of always moving right, at gamma 0.5


class Corridor(gym.Env):
    """A row of cells, with array observations. Moving right from the last gives reward 1 and terminates."""

    action_space = gym.spaces.Discrete(2)
    observation_space = gym.spaces.MultiDiscrete([CORRIDOR_LENGTH, 1])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = np.zeros(2, np.int64)
        return self.position, {}

    def step(self, action):
        last_cell = CORRIDOR_LENGTH - 1
        terminated = self.position[0] == last_cell and action == RIGHT
        move = 1 if action == RIGHT else -1
        self.position[0] = np.clip(self.position[0] + move, 0, last_cell)
        return self.position, float(terminated), terminated, False, {}


class EndlessCorridor(Corridor):
    """Every step moves right and gives reward 1, and none terminates."""

    def step(self, action):
        self.position[0] += 1
        return self.position, 1.0, False, False, {}


class DeterministicMaze(gym.Env):
    """Arbitrary deterministic transitions among enough states that an agent's tables grow several times."""

    observation_space = gym.spaces.Discrete(700)
    action_space = gym.spaces.Discrete(40)

    @staticmethod
    def get_transition(state, action):
        next_state = (state * 41 + action * 17 + 1) % 700
        reward = (state + 3 * action) % 7 - 4.0
        terminated = (state + action) % 23 == 22
        return next_state, reward, terminated

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return self.state, {}

    def step(self, action):
        self.state, reward, terminated = self.get_transition(self.state, action)
        return self.state, reward, terminated, False, {}


class EmptyMiniGrid(gym.Env):
    """The dynamics of MiniGrid-Empty-5x5, in which the reward at the goal falls with the unobserved time."""

    observation_space = gym.spaces.MultiDiscrete([3, 3, 4])
    action_space = gym.spaces.Discrete(7)  # Turn left, turn right, move forward, and four without effect.
    MOVES = ((1, 0), (0, 1), (-1, 0), (0, -1))

    def reset(self, *, seed=None, options=None):
        self.state, self.step_count = (0, 0, 0), 0
        return self.state, {}

    def step(self, action):
        x, y, direction = self.state
        self.step_count += 1
        if action < 2:
            direction = (direction + 2 * action - 1) % 4
        elif action == 2:
            dx, dy = self.MOVES[direction]
            x, y = min(max(x + dx, 0), 2), min(max(y + dy, 0), 2)
        self.state = (x, y, direction)
        terminated = (x, y) == (2, 2)
        return self.state, terminated * (1 - 0.009 * self.step_count), terminated, self.step_count == 100, {}


def make_model_free_lake(**options):
    """Return FrozenLake in a wrapper. A wrapper may change the dynamics, so the model is not used."""
    return gym.Wrapper(gym.make("FrozenLake-v1", **options))


def get_finding_kinds(result):
    return [finding.kind for finding in result.findings]


@pytest.mark.parametrize(
    "method_prefix",
    [
        "q-learning:",
        "sarsa:",
        "expected-sarsa:",
        "double-q:",
        "mc-control:",
        "sarsa:n=2,",
        "sarsa:lambda=0.5,",
        "q-learning:lambda=0.5,",
    ],
)
def test_train_learns_optimal_policy(method_prefix):
    method = f"{method_prefix}step=0.1,epsilon=n^-0.5"
    policy = sw.train(Corridor(), method, steps=6000, gamma=0.5, time_limit=9)
    expected_actions = [(f"({cell}, 0)", RIGHT) for cell in range(CORRIDOR_LENGTH)]
    assert policy.table["state", "action"].rows() == expected_actions
    assert policy.table["value"].to_list() == pytest.approx(CORRIDOR_VALUES, rel=0.15)
    assert policy.overall["value"].item() == pytest.approx(CORRIDOR_VALUES[0], abs=1e-15)
    assert policy.act(np.array([2, 0])) == RIGHT


@pytest.mark.parametrize(
    "method",
    ["q-learning:initial=3", "sarsa:epsilon=n^-0.5", "double-q:initial=1", "mc-control", "sarsa:lambda=0.8"],
)
def test_compare_on_environment_matches_transition_model(method, monkeypatch):
    monkeypatch.setattr(env_agent, "_Q_ENTRIES_PER_GENERATOR", 1000)
    env = DeterministicMaze()
    P = {
        state: {action: [(1.0, *env.get_transition(state, action))] for action in range(env.action_space.n)}
        for state in range(env.observation_space.n)
    }
    run_study = partial(
        sw.compare, methods=method, runs=2, at=[3000, 9000], steps=9000, time_limit=30, by_action=True
    )
    actual = run_study(env)
    expected = run_study(sw.problem(P, start=0))

    assert actual.measure == expected.measure == "discounted_return"
    for column in ("return", "discounted_return", "episode_length", "reward_per_step"):
        assert actual.curves[column].to_list() == pytest.approx(expected.curves[column].to_list(), rel=1e-12)
    joined = actual.table.join(expected.table, on=["steps", "state", "action"], suffix="_expected")
    assert joined["state"].n_unique() > 500
    assert joined["mean"].equals(joined["mean_expected"])
    assert joined["taken"].equals(joined["taken_expected"])
    assert actual.curves["greedy_value"][0] is None
    assert actual.table["exact"].is_null().all()
    assert "no-answer-key" in get_finding_kinds(actual)


@pytest.mark.parametrize("seed", [0, 5, 9])
def test_train_default_finds_shortest_path_despite_time_dependent_reward(seed, monkeypatch):
    monkeypatch.setattr(env_trainer, "_DEFAULT_STEP_COUNT", 50_000)
    policy = sw.train(EmptyMiniGrid(), seed=seed)
    assert policy.overall["value"].item() == pytest.approx(0.955 * 0.99**4)
    assert policy.episode_return["value"].item() == pytest.approx(0.955)


def test_environment_without_termination_is_ranked_by_reward_per_step():
    study = sw.compare(EndlessCorridor(), "q-learning", runs=2, steps=20, at=[20])
    assert study.measure == "reward_per_step"
    assert study.table["reward_per_step"].item() == 1
    assert "no-episode" not in get_finding_kinds(study)


@pytest.mark.parametrize(("run_count", "step_count"), [(10**6, 1), (100, 2000)])
def test_compare_on_environment_checks_memory(run_count, step_count, monkeypatch):
    monkeypatch.setattr(limits, "get_total_memory", lambda: 1e6)
    with pytest.raises(sw.InputError, match="This study needs about"):
        sw.compare(EndlessCorridor(), "td", runs=run_count, steps=step_count, at=[step_count])


def test_train_checks_indices_of_user_rule():
    def write_invalid_action(Q, S, A, R, S_next, discount):
        Q[S][A + 2] = R

    with pytest.raises(sw.InputError, match=r"write_invalid_action.*(past the end|out of (bounds|range))"):
        sw.train(Corridor(), write_invalid_action, steps=10)


def test_simulate_and_compare_follow_policy_mapping():
    policy = {(cell, 0): RIGHT for cell in range(CORRIDOR_LENGTH)}
    log = sw.simulate(Corridor(), episodes=2, policy=policy).table
    expected_rows = [
        (episode, step, float(step == CORRIDOR_LENGTH - 1))
        for episode, step in product(range(2), range(CORRIDOR_LENGTH))
    ]
    assert log["episode", "step", "reward"].rows() == expected_rows

    study = sw.compare(Corridor(), "mc", runs=2, at=[3], policy=policy, gamma=0.5, by_state=True)
    assert study.table["mean"].to_list() == CORRIDOR_VALUES
    assert study.curves["rms"].is_null().all()


def test_simulate_accepts_boolean_actions_and_state_components():
    def should_hit(observation):
        player_total, _, _ = observation
        return player_total < 20

    observations = product(range(32), range(11), (False, True))  # player total, dealer card, usable ace
    policy_mapping = {observation: int(should_hit(observation)) for observation in observations}
    function_log = sw.simulate("gym:Blackjack-v1", episodes=50, policy=should_hit).table
    mapping_log = sw.simulate("gym:Blackjack-v1", episodes=50, policy=policy_mapping).table
    assert function_log.equals(mapping_log)
    assert set(function_log["action"]) == {0, 1}


def test_callable_policy_receives_original_observation():
    env = gym.wrappers.TransformObservation(Corridor(), lambda position: {"x": position[0]}, None)
    log = sw.simulate(env, policy=lambda observation: int(observation["x"] < 9), episodes=1).table
    assert log.height == CORRIDOR_LENGTH


@pytest.mark.parametrize("gamma", [0.99, 1])
def test_estimated_policy_value_is_unbiased_by_time_limit(gamma):
    policy = sw.train(make_model_free_lake(), gamma=gamma)
    expected = sw.solve("gym:FrozenLake-v1", gamma=gamma, policy=policy).overall["value"].item()
    actual, low, high = policy.overall.row(0)
    assert abs(actual - expected) < 0.75 * (high - low) < 0.06
    assert "never-ends" not in get_finding_kinds(policy)


def test_train_leaves_zero_reward_cycle_at_gamma_one():
    env = make_model_free_lake(is_slippery=False)
    method = "q-learning:step=1,epsilon=1"
    policies = [sw.train(env, method, gamma=1, steps=8000, seed=seed) for seed in range(3)]
    assert [policy.overall["value"].item() for policy in policies] == [1, 1, 1]
    assert any("discounted" in get_finding_kinds(policy) for policy in policies)


def test_nonterminating_policy_value_stops_at_time_limit():
    policy = sw.train(gym.wrappers.TimeLimit(EndlessCorridor(), 3), gamma=0.9, steps=100)
    assert policy.overall["value"].item() == pytest.approx(1 + 0.9 + 0.9**2)


@pytest.mark.parametrize(
    ("env", "options", "expected_message"),
    [
        (gym.wrappers.TransformReward(Corridor(), lambda reward: [reward]), {}, "one number for the reward"),
        (gym.wrappers.TimeLimit(Corridor(), 5), {"time_limit": 9}, "max_episode_steps=9"),
    ],
)
def test_train_rejects_incompatible_environment(env, options, expected_message):
    with pytest.raises(sw.InputError, match=expected_message):
        sw.train(env, steps=10, **options)
