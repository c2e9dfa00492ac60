"""Test the intervals and the finding for heavy-tailed rewards."""

import numpy as np
import polars as pl
import pytest
from estimation.helpers import get_finding_kinds, get_intervals
from numpy.testing import assert_allclose

from stateworth import estimate


def build_one_step_log(rewards):
    return pl.DataFrame({"state": 0, "reward": rewards}).with_row_index("episode")


@pytest.mark.parametrize(("sign", "baseline"), [(1, 0), (-1, 0), (-1, 100)])
def test_intervals_cover_lognormal_rewards_in_mid_episode(sign, baseline):
    """Test about 13 orders per log, as gains and as losses."""
    rng = np.random.default_rng(0)
    log_count, episode_count, order_probability, sigma = 500, 200, 0.065, 1.5
    rewards = np.full((log_count * episode_count, 2), float(baseline))
    is_order = rng.random(len(rewards)) < order_probability
    rewards[:, 0] += sign * is_order * rng.lognormal(0, sigma, len(rewards))
    steps = np.arange(rewards.size)
    columns = {"log_index": steps // (2 * episode_count), "episode": steps // 2, "state": steps % 2}

    overall = estimate(pl.DataFrame(columns | {"reward": rewards.ravel()}), by="log_index").overall

    exact_value = 2 * baseline + sign * order_probability * np.exp(sigma**2 / 2)
    assert overall.select(pl.lit(exact_value).is_between("low", "high").mean()).item() >= 0.9
    assert np.isfinite(get_intervals(overall)).all()


def test_capped_rewards_get_no_tail_allowance():
    rewards = np.sort(np.random.default_rng(0).lognormal(0, 2, 100))
    capped = np.minimum(rewards, rewards[-2])
    nearly_capped = np.append(capped[:-1], capped[-1] * 1.001)

    bounded, unbounded = (estimate(build_one_step_log(r)).overall for r in (capped, nearly_capped))

    assert bounded["low"].item() == pytest.approx(unbounded["low"].item(), rel=0.01)
    assert unbounded["high"].item() > 1.2 * bounded["high"].item()


def test_tail_allowance_treats_weights_as_repetitions():
    rewards = np.sort(np.random.default_rng(0).lognormal(0, 2, 100))
    weights = 1 + np.arange(1, 101) % 2
    actual = estimate(build_one_step_log(rewards).with_columns(copies=weights), weight="copies").overall
    expected = estimate(build_one_step_log(np.repeat(rewards, weights))).overall
    assert_allclose(get_intervals(actual), get_intervals(expected))


def test_finding_exempts_only_binary_returns():
    rewards = np.random.default_rng(0).lognormal(0, 2.5, 1000)
    normalized_rewards = rewards / rewards.max()
    assert "outsized" in get_finding_kinds(estimate(build_one_step_log(normalized_rewards)))
    assert "outsized" not in get_finding_kinds(estimate(build_one_step_log(1.0 * (normalized_rewards > 0.1))))


@pytest.mark.parametrize("method", ["auto", "mc"])
@pytest.mark.parametrize("sign", [1, -1])
def test_intervals_cover_state_whose_skewness_opposes_pooled_skewness(method, sign):
    """Test 30 gamma-distributed refunds with mean 1 among 300 lognormal payments."""
    rng = np.random.default_rng(0)
    log_count, refund_count, payment_count = 1000, 30, 300
    refunds = -rng.gamma(0.5, 2, (log_count, refund_count))
    rewards = np.hstack([refunds, rng.lognormal(-0.5, 1.2, (log_count, payment_count))])
    log_indices, episode_indices = np.indices(rewards.shape).reshape(2, -1)
    states = np.where(episode_indices < refund_count, "refund", "payment")
    log = pl.DataFrame({"log_index": log_indices, "state": states, "reward": sign * rewards.ravel()})

    table = estimate(log.with_row_index("episode"), method, by="log_index").table.filter(state="refund")

    coverage = table.select(pl.lit(-sign).is_between("low", "high").mean()).item()
    assert coverage >= 0.95 - 3 * np.sqrt(0.95 * 0.05 / log_count)
