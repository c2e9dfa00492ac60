import numpy as np
import pytest

from stateworth.estimation.fitted.transitions import (
    FeatureEpisodes,
    build_transitions,
    compute_lambda_returns,
    compute_training_weights,
)


def make_transitions(reward, **fields):
    """Return a truncated episode for each row of the matrix `reward`. Each ends in an extra feature row."""
    episode_count, length = reward.shape
    row = np.arange(episode_count * (length + 1)).reshape(episode_count, -1)[:, :-1].ravel()
    episodes = FeatureEpisodes(
        row=row,
        next_row=row + 1,
        reward=reward.ravel(),
        discount=np.full(reward.size, 0.9),
        offsets=length * np.arange(episode_count + 1),
        is_truncated=np.ones(episode_count, bool),
        weight=np.ones(episode_count),
        cluster_hash=np.arange(episode_count, dtype=np.uint64),
        has_clusters=False,
    )
    return build_transitions(episodes._replace(**fields), row[-1] + 2, seed=0)


@pytest.mark.parametrize("lambda_", [0, 0.7, 1])
def test_lambda_returns_match_weighted_n_step_returns(lambda_):
    rng = np.random.default_rng(0)
    reward, values, discount = (
        rng.normal(size=(4, 300)),
        rng.normal(size=1204),
        rng.choice([-0.99, 0.99], 1200),
    )
    transitions = make_transitions(reward, discount=discount)
    products = np.cumprod(discount[:300])
    n_step_returns = np.cumsum(reward[0] * np.append(1, products[:-1])) + products * values[1:301]
    weights = np.append((1 - lambda_) * lambda_ ** np.arange(299), lambda_**299)
    assert compute_lambda_returns(transitions, values, lambda_)[0] == pytest.approx(weights @ n_step_returns)


def test_folds_keep_clusters_whole():
    cluster_hash = np.arange(40, dtype=np.uint64) % 8
    folds = make_transitions(np.ones((40, 2)), cluster_hash=cluster_hash, has_clusters=True).fold
    assert (folds.reshape(5, 8) == folds[:8]).all()
    assert np.bincount(folds).tolist() == [10] * 4


def test_folds_hold_out_each_copy_of_weighted_episode_once():
    weight = np.array([0.5, 1, 2.5, 40_000])
    transitions = make_transitions(np.ones((4, 1)), weight=weight)
    held_out = np.array([weight - compute_training_weights(transitions, fold, 0) for fold in range(4)])
    np.testing.assert_allclose(held_out.sum(axis=0), weight)
    np.testing.assert_allclose(held_out[:, 3], 10_000, atol=4 * 87)  # The binomial standard error is 87.
