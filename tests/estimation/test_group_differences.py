"""Differences between groups, against separate estimates, paired t intervals and simulated chains."""

import numpy as np
import polars as pl
import pytest
from estimation.helpers import get_finding_kinds
from reference.attribution import assign_customers, compute_values, make_chain, sample_log, stack_groups
from scipy import stats

import stateworth as sw

CHAIN = make_chain()


def build_one_step_log(groups, states, rewards, **columns):
    columns = {"arm": groups, "state": states, "reward": rewards, **columns}
    return pl.DataFrame(columns).with_row_index("episode")


@pytest.mark.parametrize("options", [{}, {"history": 1}, {"method": "mc", "gamma": 0.9, "weight": 2}])
def test_versus_subtracts_values_of_separate_groups(options):
    rng = np.random.default_rng(0)
    log = stack_groups(**{name: sample_log(make_chain(3), 300, rng, truncation=0.1) for name in "cab"})
    log = log.with_columns(region=pl.col("episode") // 3 % 2)
    result = sw.estimate(log, versus="arm", by="region", **options)
    by_group = sw.estimate(log, by="region,arm", **options)

    for actual, values in [(result.table, by_group.table), (result.overall, by_group.overall)]:
        keys = actual.columns[:-5]
        assert actual.columns == [*keys, "arm", "baseline", "difference", "low", "high"]
        assert actual["baseline"].unique().to_list() == ["a"]
        baseline = values.filter(arm="a").select(*keys, baseline_value="value")
        expected = values.filter(pl.col("arm") != "a").join(baseline, on=keys, nulls_equal=True)
        rows = actual.join(expected, on=[*keys, "arm"], nulls_equal=True)
        assert rows.height == expected.height > 0
        assert rows["difference"].to_numpy() == pytest.approx(rows["value"] - rows["baseline_value"])


def test_versus_is_null_for_state_that_one_group_lacks():
    log = build_one_step_log(["10", "10", "9", "9"] * 5, ["x", "y", "y", "z"] * 5, [1, 5, 2, 1] * 5)
    result = sw.estimate(log, versus="arm")
    expected = [("x", "10", "9", None), ("y", "10", "9", 3), ("z", "10", "9", None)]
    assert result.table.cast({"arm": str, "baseline": str}).drop("low", "high").rows() == expected
    assert result.table["low"].is_null().to_list() == [True, False, True]
    assert "absent-state" in get_finding_kinds(result)


@pytest.mark.parametrize("sign", [1, -1])
def test_versus_with_shared_customers_matches_paired_t_interval(sign):
    rng, customer_count = np.random.default_rng(1), 200
    customer_effects = rng.normal(size=customer_count) * np.array([[1], [sign]])
    rewards = customer_effects + 0.5 * rng.normal(size=(2, 2, customer_count))  # repeat, group, customer
    _, groups, customers = np.indices(rewards.shape).reshape(3, -1)
    log = build_one_step_log(groups, "x", rewards.ravel(), customer=customers)

    expected = stats.ttest_rel(*rewards.mean(axis=0)[::-1]).confidence_interval()
    actual = sw.estimate(log, versus="arm").overall.select("low", "high").row(0)
    assert actual == pytest.approx(tuple(expected), abs=0.05 * (expected.high - expected.low))


def test_versus_with_horizon_and_shared_customers_matches_paired_t_interval():
    rng, customer_count = np.random.default_rng(7), 50
    # The rewards are bounded, so that the intervals have no allowance for heavy tails.
    rewards = 6 * rng.integers(2, size=customer_count) + rng.integers(4, size=(2, 2, 2, customer_count))
    steps, repeats, groups, customers = np.indices(rewards.shape).reshape(4, -1)
    log = pl.DataFrame(
        {
            "episode": (repeats * 2 + groups) * customer_count + customers,
            "step": steps,
            "state": steps,
            # The second step, which is beyond the horizon, has no customer effect.
            "reward": np.where(steps == 0, rewards.ravel(), rng.integers(20, size=len(steps))),
            "arm": groups,
            "customer": customers,
        }
    )
    expected = stats.ttest_rel(*rewards[0].mean(axis=0)[::-1]).confidence_interval()
    low, high = sw.estimate(log, versus="arm", horizon=1).overall.select("low", "high").row(0)
    # Ignoring the correlation would make the interval about five times as wide.
    assert 0.7 < (high - low) / (expected.high - expected.low) < 1.6


def test_versus_with_player_and_shared_clusters_uses_correlation():
    rng, match_count = np.random.default_rng(8), 50
    points = 6 * rng.choice([-1, 1], match_count) + rng.integers(4, size=(2, 2, match_count))
    repeats, groups, matches, steps = np.indices((*points.shape, 2)).reshape(4, -1)
    log = pl.DataFrame(
        {
            "episode": (repeats * 2 + groups) * match_count + matches,
            "state": steps,
            "side": steps,
            "reward": -points.repeat(2) * steps,  # The second player loses the first player's points.
            "arm": groups,
            "match": matches,
        }
    )
    expected = stats.ttest_rel(*points.mean(axis=0)[::-1]).confidence_interval()
    result = sw.estimate(log, versus="arm", player="side", cluster="match")
    difference, low, high = result.overall.select("difference", "low", "high").row(0)
    assert difference == pytest.approx(np.mean(expected))
    assert result.table["difference"].to_list() == pytest.approx([difference, -difference])
    # A game's limits allow for unobserved rewards. That part of the width does not cancel between groups.
    unpaired = stats.ttest_ind(*points.mean(axis=0)).confidence_interval()
    assert expected.high - expected.low < high - low < (unpaired.high - unpaired.low) / 2


@pytest.mark.parametrize("lift", [1, 2])
def test_versus_intervals_cover_exact_differences_of_rare_rewards_in_unequal_groups(lift):
    """Each of the 300 strata is an independent log."""
    rng, stratum_count = np.random.default_rng(2), 300
    chains = [make_chain(conversion=0.02), make_chain(conversion=0.02 * lift)]
    log = stack_groups(
        a=sample_log(chains[0], 500 * stratum_count, rng), b=sample_log(chains[1], 100 * stratum_count, rng)
    )
    result = sw.estimate(
        log.with_columns(stratum=pl.col("episode") // 2 % stratum_count), versus="arm", by="stratum"
    )
    exact = compute_values(chains[1]) - compute_values(chains[0])
    table = result.table.drop_nulls()
    for rows, expected in [(table, exact[table["state"]]), (result.overall, exact[-1])]:
        assert ((rows["low"].to_numpy() <= expected) & (expected <= rows["high"].to_numpy())).mean() >= 0.93


def test_versus_summary_reports_only_differences_that_survive_multiple_comparisons():
    rng, state_count = np.random.default_rng(3), 200
    _, groups, states = np.indices((50, 2, state_count)).reshape(3, -1)
    log = build_one_step_log(groups, states, rng.normal(size=len(states)))
    result = sw.estimate(log, versus="arm")
    assert result.table.filter((pl.col("low") > 0) | (pl.col("high") < 0)).height >= 4
    assert result.summary[0].startswith("The expected return of an episode, for arm 1 minus 0, is")
    assert "no difference by state" in result.summary[2]

    log = log.with_columns(reward=pl.col("reward") + 2 * pl.col("arm") * (pl.col("state") == 7))
    assert (
        "1 difference by state is statistically significant: 7." in sw.estimate(log, versus="arm").summary[2]
    )


def test_versus_inherits_infinite_limits():
    rng = np.random.default_rng(4)
    many = assign_customers(sample_log(CHAIN, 200, rng), 50, np.zeros(50))
    few = assign_customers(sample_log(CHAIN, 200, rng), 2, np.zeros(2))
    log = stack_groups(a=many, b=few).with_columns(reward=pl.col("reward") + 1)
    overall = sw.estimate(log, versus="arm").overall
    assert overall["high"].item() == np.inf
    assert np.isfinite(overall["low"].item())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"versus": ""}, "`versus` must be the name of one column"),
        ({"versus": "arm,region"}, "`versus` must be one column"),
        ({"versus": "ar"}, "Unknown column 'ar'"),
        ({"versus": "region"}, "needs at least two groups"),
        ({"versus": "arm", "by": "Arm"}, "is also in `by`"),
        ({"versus": "state"}, "`versus` cannot group by 'state'"),
    ],
)
def test_versus_rejects_invalid_column(options, message):
    log = sample_log(CHAIN, 50, np.random.default_rng(5)).select("episode", "state", "reward")
    with pytest.raises(sw.InputError, match=message):
        sw.estimate(stack_groups(a=log, b=log).with_columns(region=pl.lit("north")), **options)


def test_versus_finding_names_versus_if_group_changes_within_episode():
    log = sample_log(CHAIN, 50, np.random.default_rng(5)).select("episode", "state", "reward")
    assert any("instead of `versus`" in item.advice for item in sw.estimate(log, versus="reward").findings)


def test_versus_report_labels_comparison(tmp_path):
    rng = np.random.default_rng(6)
    result = sw.estimate(
        stack_groups(a=sample_log(CHAIN, 99, rng), b=sample_log(CHAIN, 99, rng)), versus="arm"
    )
    assert result.plot().get_xlabel() == "b minus a"
    result.save(tmp_path / "report.html")
    assert "Difference from the start" in (tmp_path / "report.html").read_text()
