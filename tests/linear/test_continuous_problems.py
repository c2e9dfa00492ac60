"""Linear control on continuous states: step functions, Gymnasium environments and saved policies."""

import json

import gymnasium as gym
import numpy as np
import polars as pl
import pytest
from gymnasium import spaces

import stateworth as sw
from stateworth.methods import draw_uniform

SARSA = "sarsa:features=tiles,tilings=8,tiles=8,step=0.5,lambda=0.9,epsilon=0"
UNIT = 1e-4


class CorridorEnv(gym.Env):
    """The goal is either end of a corridor. Action 5 moves left, 6 moves right, and 7 is masked.

    The observation is an unbounded float32 matrix, whose entries have very different scales.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2, 1), np.float32)
    action_space = spaces.Discrete(3, start=5)

    def get_observation(self):
        return np.float32([[self.position * UNIT], [1e6]]), {"action_mask": np.int8([1, 1, 0])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1)
        return self.get_observation()

    def step(self, action):
        assert action in (5, 6)
        self.position += 0.2 * (1 if action == 6 else -1)
        observation, info = self.get_observation()
        return observation, -1.0, abs(self.position) > 1, False, info


@pytest.fixture(scope="module")
def policy():
    return sw.train(CorridorEnv(), steps=10_000)


def test_mountain_car_follows_gymnasium():
    log = sw.simulate("mountain-car", episodes=3, policy=lambda state: 2 * (state[1] >= 0)).table
    assert log["next_observation_0"].min() == -1.2  # The episodes include the collision with the wall.
    env = gym.make("MountainCar-v0").unwrapped
    for episode in log.partition_by("episode"):
        env.state = episode["observation_0"][0], episode["observation_1"][0]
        for row in episode.rows(named=True):
            observation, reward, terminated, _, _ = env.step(row["action"])
            assert observation == pytest.approx(
                [row["next_observation_0"], row["next_observation_1"]], abs=1e-6
            )
            assert (reward, terminated) == (row["reward"], row["terminated"])


def test_sarsa_lambda_learns_mountain_car_reproducibly():
    studies = [sw.compare("mountain-car", SARSA, runs=20, at=[200, 300], workers=count) for count in (1, 2)]
    assert studies[0].curves.equals(studies[1].curves)
    assert (
        studies[0].curves["return"][-1] > -120
    )  # The optimum is near -98, and the first episode near -1000.


def step_toward_edge(state, action, luck):
    position = state[0] + (action - 0.5) * 0.4 + 0.01 * draw_uniform(luck, 0)
    return (position, 0), -1, abs(position) > 1


def test_step_function_is_compiled_and_learned():
    problem = sw.problem(step_toward_edge, start=[(-1, 1), 0], actions=2, bounds=[(-1, 1), (-1, 1)])
    learned = sw.train(problem, "expected-sarsa:features=fourier,order=5", steps=50_000)
    assert [learned.act((-0.5, 0)), learned.act((0.5, 0))] == [0, 1]


def test_default_training_handles_unbounded_matrix_observations(policy):
    observations = [[[position * UNIT], [1e6]] for position in (-0.7, -0.3, 0.3, 0.7)]
    assert [policy.act(observation, [1, 1, 0]) for observation in observations] == [5, 5, 6, 6]
    # The distance to the nearer end is uniform from 0 to 5 moves, so an optimal episode has 3 on average.
    assert policy.episode_return["value"].item() == pytest.approx(-3, abs=0.6)


def test_saved_policy_acts_and_predicts_identically(policy, tmp_path):
    policy.save(tmp_path / "policy.npz")
    observations = np.column_stack([np.linspace(-2, 2, 30) * UNIT, np.full(30, 1e6)])
    expected = policy.predict(observations)
    assert sw.predict(tmp_path / "policy.npz", observations).equals(expected)
    assert sw.predict(policy, pl.DataFrame(observations, ["x", "y"]))["value"].equals(expected["value"])
    for loaded in (sw.load(tmp_path / "policy.npz"), sw.Policy.load(tmp_path / "policy.npz")):
        assert list(map(loaded.act, observations)) == expected["action"].to_list()
        assert loaded.overall.equals(policy.overall)
    assert "evaluation episode" in str(loaded)


@pytest.mark.parametrize(
    "changes",
    [
        {"weights": np.zeros((5, 3))},
        {"bounds": np.ones((2, 2))},
        {"is_estimated": np.ones(3)},
        {"tilings": 0},
        {"basis": "rows"},
        {"actions": []},
    ],
    ids=str,
)
def test_load_rejects_inconsistent_policy(changes, tmp_path):
    path = tmp_path / "policy.npz"
    sw.train("mountain-car", SARSA, steps=1, time_limit=1).save(path)
    arrays = dict(np.load(path))
    header = json.loads(arrays["header"].tobytes())
    for name, value in changes.items():
        (arrays if name in arrays else header["model"])[name] = value
    np.savez(path, **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    with pytest.raises(sw.InputError, match="damaged"):
        sw.load(path)


@pytest.mark.parametrize("observation", [[0.0], [0.0, np.nan], "left"])
def test_act_rejects_invalid_observation(policy, observation):
    with pytest.raises(sw.InputError, match="2 finite numbers"):
        policy.act(observation)


def test_predict_rejects_extra_components(policy):
    with pytest.raises(sw.InputError, match="has 2 components, but the table has 3"):
        policy.predict(np.zeros((4, 3)))


@pytest.mark.parametrize(
    ("space", "expected_message"),
    [
        (spaces.Box(0, 255, (84, 84, 3), np.uint8), "image"),
        (spaces.Box(0, 1, (32, 32)), "image"),
        (spaces.Box(0, 1, (100,)), "100 dimensions, which is too large"),
        (spaces.Dict(position=spaces.Box(0, 1, (2,))), "FlattenObservation"),
    ],
)
def test_train_rejects_unsuitable_space(space, expected_message):
    env = gym.wrappers.TransformObservation(CorridorEnv(), lambda _: space.sample(), space)
    with pytest.raises(sw.InputError, match=expected_message):
        sw.train(env)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"methods": "td"}, "no exact values"),
        ({"methods": "dyna-q"}, "learns only a table"),
        ({"methods": "sarsa:ucb=1"}, "ucb"),
        ({"methods": "sarsa", "by_state": True}, "no table by state"),
        ({"methods": "sarsa", "start": [0]}, "each of the 2 components"),
    ],
)
def test_compare_rejects_tabular_options(arguments, expected_message):
    with pytest.raises(sw.InputError, match=expected_message):
        sw.compare("mountain-car", **arguments)


@pytest.mark.parametrize(
    ("function", "expected_message"),
    [
        (lambda state, action: (state[0], 0, False), "tuple of length 1"),
        (lambda state, action: ((np.random.random(),), 0, False), "luck"),
        (lambda state: (state, 0, False), r"step\(state, action\)"),
    ],
)
def test_invalid_step_function_is_rejected(function, expected_message):
    with pytest.raises(sw.InputError, match=expected_message):
        sw.problem(function, start=[0], actions=2, bounds=[(0, 1)])
