"""Action masks, MultiDiscrete actions, seeding and the isolation of runs, on model-free environments."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest

import stateworth as sw


class MaskedChain(gym.Env):
    """Two steps. Action a has the reward -1 - a, and state s forbids action s. The optimal return is -3."""

    observation_space = gym.spaces.Discrete(3)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return self.state, self.draw_info()

    def step(self, action):
        assert self.mask[action]
        self.state += 1
        return self.state, -1.0 - action, self.state == 2, False, self.draw_info()

    def draw_info(self):
        self.mask = ((np.arange(3) != self.state) & (self.state < 2)).astype(np.int8)
        return {"action_mask": self.mask}


class RandomlyMaskedChain(MaskedChain):
    """Action 0 or action 1 is forbidden at random, so a step has the optimal mean reward -1.5."""

    def draw_info(self):
        self.mask = np.arange(3) != self.np_random.integers(2)
        return {"action_mask": self.mask}


class Dials(gym.Env):
    """One step, whose reward is the sum of the action's components. The mask forbids the value 3."""

    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.MultiDiscrete([2, 3], start=[0, 1])

    def reset(self, *, seed=None, options=None):
        return 0, {"action_mask": (np.array([1, 1], np.int8), np.array([1, 1, 0], np.int8))}

    def step(self, action):
        assert self.action_space.contains(action)
        return 0, action.sum(), True, False, {}


class NoisyBandit(gym.Env):
    """One step, whose reward is the result of `draw_reward`."""

    def __init__(self, draw_reward, seeds_numpy=False):
        self.observation_space = gym.spaces.Discrete(10**6)
        self.action_space = gym.spaces.Discrete(3)
        self.draw_reward = draw_reward
        self.seeds_numpy = seeds_numpy
        self.actions = []
        self.lock = threading.Lock()  # It cannot be copied.

    def reset(self, *, seed=None, options=None):
        if self.seeds_numpy and seed is not None:
            np.random.seed(seed)
        return 0, {}

    def step(self, action):
        self.actions.append(action)
        return 0, self.draw_reward(self), True, False, {}


@pytest.mark.parametrize(
    "method", ["q-learning:step=0.5", "double-q:step=0.5", "q-learning:step=0.5,lambda=0.5"]
)
def test_train_excludes_masked_actions_from_target_and_policy(method):
    policy = sw.train(MaskedChain(), method, steps=2000, gamma=1)
    assert policy.table["state", "action"].rows() == [(0, 1), (1, 0)]
    assert policy.table["value"].to_list() == pytest.approx([-3, -1])
    assert policy.overall["value"].item() == -3


def test_compare_lists_only_allowed_actions():
    study = sw.compare(
        MaskedChain(), "q-learning:step=0.5", runs=2, at=[2000], episodes=2000, gamma=1, by_action=True
    )
    assert study.table["state", "action"].rows() == [(0, 1), (0, 2), (1, 0), (1, 2)]
    assert study.table["mean"].to_list() == pytest.approx([-3, -4, -1, -3])


@pytest.mark.parametrize("policy", [None, np.full((2, 3), 1 / 3)])
def test_random_policy_samples_allowed_actions(policy):
    log = sw.simulate(MaskedChain(), episodes=50, policy=policy).table
    assert set(log["state", "action"].rows()) == {(0, 1), (0, 2), (1, 0), (1, 2)}


def test_prediction_ignores_mask_in_state():
    study = sw.compare(MaskedChain(), "td:step=1", runs=1, at=[3], policy=[1, 0], gamma=1, by_state=True)
    assert study.table["state", "mean"].rows() == [(0, -3), (1, -1)]


@pytest.mark.parametrize("policy", [[0, 0], lambda state: 0])
def test_policy_that_selects_masked_action_is_rejected(policy):
    with pytest.raises(sw.InputError, match=r"forbids in state 0\. Choose from: 1, 2"):
        sw.simulate(MaskedChain(), episodes=1, policy=policy)


def test_policy_depends_on_mask_that_varies_within_state(tmp_path):
    trained = sw.train(RandomlyMaskedChain(), steps=10_000, gamma=1)
    trained.save(tmp_path / "policy.csv")
    for policy in (trained, sw.Policy.load(tmp_path / "policy.csv")):
        with pytest.raises(sw.InputError, match="`action_mask`"):
            policy.act(0)
        assert policy.act(0, action_mask=np.array([0, 1, 1], np.int8)) == 1
        assert policy.act(0, action_mask=[1, 0, 1]) == 0
        assert set(sw.simulate(RandomlyMaskedChain(), episodes=20, policy=policy).table["action"]) == {0, 1}


def test_multidiscrete_actions_survive_simulate_train_save_and_load(tmp_path):
    log = sw.simulate(Dials(), episodes=50).table
    assert set(log["action", "reward"].rows()) == {("[0, 1]", 1), ("[0, 2]", 2), ("[1, 1]", 2), ("[1, 2]", 3)}
    trained = sw.train(Dials(), steps=200)
    trained.save(tmp_path / "policy.csv")
    loaded = sw.Policy.load(tmp_path / "policy.csv")
    assert trained.act(0).tolist() == loaded.act(0).tolist() == [1, 2]
    for policy in (trained, tmp_path / "policy.csv", loaded.act, {0: (1, 2)}, {0: {(1, 2): 1}}):
        assert sw.simulate(Dials(), episodes=1, policy=policy).table["reward"].item() == 3


@pytest.mark.parametrize(
    ("draw_reward", "seeds_numpy"),
    [
        (lambda env: np.random.normal(), True),
        (lambda env: np.random.normal(), False),
        (lambda env: random.random(), False),
        (lambda env: env.action_space.sample(), False),
        (lambda env: env.observation_space.sample(), False),
    ],
)
def test_seed_determines_draws_and_leaves_global_state(draw_reward, seeds_numpy):
    def sample_rewards(seed):
        env = NoisyBandit(draw_reward, seeds_numpy)
        return sw.simulate(env, episodes=20, seed=seed).table["reward"].to_list()

    np.random.seed(5)
    assert sample_rewards(1) == sample_rewards(1) != sample_rewards(2)
    assert np.random.random() == np.random.RandomState(5).random()


def test_each_run_starts_from_copy_of_environment_object():
    env = NoisyBandit(lambda env: len(env.actions))
    with ThreadPoolExecutor(2) as thread_pool:
        for executor in (None, thread_pool):
            study = sw.compare(env, "mc", runs=4, at=[3], by_state=True, executor=executor)
            assert study.table["mean", "sd"].rows() == [(2, 0)]
    assert env.actions == []


def test_wrapper_that_refers_to_environment_sees_its_steps():
    env = NoisyBandit(lambda env: 0)
    wrapped_env = gym.wrappers.TransformReward(env, lambda reward: len(env.actions))
    assert sw.simulate(wrapped_env, episodes=3).table["reward"].to_list() == [1, 2, 3]


def test_policy_returns_tuple_action_and_names_file_for_missing_state(tmp_path):
    policy = sw.train({0: {(0, 1): [(1, 1, 5, True)], (1, 0): [(1, 1, 0, True)]}}, steps=100)
    policy.save(tmp_path / "policy.csv")
    loaded = sw.Policy.load(tmp_path / "policy.csv")
    assert policy.act(0) == loaded.act(0) == (0, 1)
    with pytest.raises(sw.InputError, match="its file has no row"):
        loaded.act(7)


def test_invalid_workers_and_run_range_are_rejected():
    with pytest.raises(sw.InputError, match="`workers` must be an integer"):
        sw.train("cliff", workers=0)
    with pytest.raises(sw.InputError, match=r"have the step 1.*range\(0, 9, 2\)"):
        sw.compare("cliff", runs=range(0, 9, 2))
