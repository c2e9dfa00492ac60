"""Test the coverage of `fit_tabular_values` on problems with exact values, and its invariances."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from estimation.helpers import NORMAL_QUANTILE
from numpy.testing import assert_allclose

from stateworth import methods
from stateworth.episodes import Episodes, select_episodes
from stateworth.estimation.tabular import fit_tabular_values
from stateworth.logs.dataset import EpisodeDataset

STATES = slice(None, -1)  # With one group, every node but the last is a state.


def make_uniform_episodes(rng, lengths, state_count, compute_rewards, is_terminated=True):
    """Return episodes with the given `lengths`, in which each state is uniformly random.

    `compute_rewards` receives the state and the episode index of every step.
    """
    offsets = np.r_[0, np.cumsum(lengths)]
    step_count = offsets[-1]
    path = rng.integers(state_count, size=step_count + 1, dtype=np.int32)
    episode_indices = np.repeat(np.arange(len(lengths)), lengths)
    return Episodes(
        state=path[:-1],
        reward=compute_rewards(path[:-1], episode_indices).astype(float),
        next_state=path[1:],
        terminated=np.isin(np.arange(step_count) + 1, offsets) & is_terminated,
        offsets=offsets,
        id_hash=np.arange(len(lengths), dtype=np.uint64),
    )


def fit_episodes(episodes, state_count, method, gamma=1.0):
    dataset = EpisodeDataset([lambda: episodes], np.zeros(state_count, np.int32))
    return fit_tabular_values(dataset, methods.method(method), gamma)


def assert_nominal_coverage(fits, exact_values):
    """Assert that the coverage is at most 3 standard errors below 95%. Each fit is one independent sample."""
    coverages = [
        ((fit.low[STATES] <= exact_values) & (exact_values <= fit.high[STATES])).mean() for fit in fits
    ]
    assert np.mean(coverages) > 0.95 - 3 * np.std(coverages) / np.sqrt(len(coverages))


@pytest.mark.parametrize("method", ["mc", "batch-td", "auto"])
@pytest.mark.parametrize(("episode_count", "reward_probability"), [(15, 0.3), (300, 0.3), (500, 0.005)])
def test_intervals_cover_small_samples_and_rare_rewards(method, episode_count, reward_probability):
    rng = np.random.default_rng(0)
    state_count, mean_length = 5, 4

    def sample_rewards(states, _):
        return rng.random(len(states)) < reward_probability

    logs = (
        make_uniform_episodes(rng, rng.geometric(1 / mean_length, episode_count), state_count, sample_rewards)
        for _ in range(150)
    )
    fits = [fit_episodes(episodes, state_count, method) for episodes in logs if episodes.reward.any()]

    assert_nominal_coverage(fits, mean_length * reward_probability)
    assert min(np.nanmin(fit.low) for fit in fits) >= 0
    if method == "auto":
        assert np.mean([fit.markov_z_squared.any() for fit in fits]) < 0.05


@pytest.mark.parametrize("method", ["batch-mc", "batch-td", "auto"])
def test_intervals_are_calibrated_for_single_nonterminating_episode(method):
    """Test a continuing task in which the reward is the state index, so the mean reward is 1."""
    rng = np.random.default_rng(1)
    state_count, gamma = 3, 0.8
    exact_values = np.arange(state_count) + gamma / (1 - gamma)
    logs = (
        make_uniform_episodes(rng, [4000], state_count, lambda states, _: states, is_terminated=False)
        for _ in range(100)
    )

    fits = [fit_episodes(episodes, state_count, method, gamma) for episodes in logs]

    assert_nominal_coverage(fits, exact_values)
    rms_error = np.sqrt(np.mean([(fit.value[STATES] - exact_values) ** 2 for fit in fits]))
    mean_width = np.mean([fit.high[STATES] - fit.low[STATES] for fit in fits])
    assert mean_width < 1.5 * 2 * NORMAL_QUANTILE * rms_error


def test_auto_covers_values_of_non_markov_states():
    """Test episodes whose first state, 3 or 4, sets the mean of the last reward. Later states omit that."""
    rng = np.random.default_rng(2)
    episode_count = 500
    fits = []
    for _ in range(100):
        lengths = rng.geometric(0.25, episode_count)
        episodes = make_uniform_episodes(rng, lengths, 3, lambda states, _: rng.normal(size=len(states)))
        hidden_bits = rng.integers(2, size=episode_count)
        episodes.state[episodes.offsets[:-1]] = 3 + hidden_bits
        episodes.reward[episodes.offsets[1:] - 1] += 4 * hidden_bits - 2
        fits.append(fit_episodes(episodes, 5, "auto"))

    assert_nominal_coverage(fits, np.array([0, 0, 0, -2, 2]))
    assert all(fit.markov_z_squared[3:5].all() for fit in fits)


@pytest.mark.parametrize("method", ["mc", "auto"])
def test_fit_is_invariant_to_partitions_and_workers(method):
    rng = np.random.default_rng(4)
    state_count, partition_count = 1200, 3

    def compute_rewards(states, episode_indices):
        return np.sin(states) + episode_indices % 2

    episodes = make_uniform_episodes(rng, rng.geometric(0.2, 3000), state_count, compute_rewards)
    episodes.terminated[rng.random(len(episodes.state)) < 0.2] = False
    partitions = [
        partial(select_episodes, episodes, (episodes.id_hash + shift) % partition_count == 0)
        for shift in range(partition_count)
    ]
    state_group = np.zeros(state_count, np.int32)
    expected = fit_episodes(episodes, state_count, method)

    with ThreadPoolExecutor(2) as executor:
        for dataset in [
            EpisodeDataset(partitions, state_group, workers=1),
            EpisodeDataset(partitions[::-1], state_group, workers=2),
            EpisodeDataset(partitions, state_group, workers=1, executor=executor),
        ]:
            actual = fit_tabular_values(dataset, methods.method(method), 1.0)
            assert_allclose(
                [actual.value, actual.low, actual.high],
                [expected.value, expected.low, expected.high],
                atol=1e-9,
            )
