"""Values of exports with open cases whose reward is not the waiting time, against exact values."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from estimation.helpers import METHODS_WITH_INTERVALS, NORMAL_QUANTILE, get_intervals
from scipy import stats

import stateworth as sw

EXPORT_DAY = 200
MAX_STANDARD_ERRORS = 3.5
OPTIONS = {"order": "day", "reward": "state = 'won'", "complete": "state IN ('won', 'lost')"}
STAGES = ("lead", "offer")
EXACT_VALUES = [0.6 * 0.5, 0.5]
WAIT_FACTORS = {
    "constant": lambda rng, count: np.ones(count),
    "exponential": lambda rng, count: rng.exponential(1, count),
    "gamma": lambda rng, count: rng.gamma(4, 0.25, count),
    "lognormal": lambda rng, count: rng.lognormal(-0.32, 0.8, count),
}


def simulate_deals(
    case_count=10_000, seed=0, waits="gamma", loss_days=36, win_probability=0.5, export_day=EXPORT_DAY
):
    """Return deals that go from "lead" to "offer" to "won" in 6 days each, or to "lost" in `loss_days`."""
    rng = np.random.default_rng(seed)
    case, day = np.arange(case_count), rng.uniform(0, EXPORT_DAY, case_count)
    frames = [pl.DataFrame({"case": case, "day": day, "state": "lead"})]
    for next_state, probability in (("offer", 0.6), ("won", win_probability)):
        advances = rng.random(len(case)) < probability
        day = day + np.where(advances, 6, loss_days) * WAIT_FACTORS[waits](rng, len(case))
        frames.append(
            pl.DataFrame({"case": case, "day": day, "state": np.where(advances, next_state, "lost")})
        )
        case, day = case[advances], day[advances]
    return pl.concat(frames).filter(pl.col("day") <= export_day).sort("case", "day")


def select_stages(table):
    return table.filter(pl.col("state").is_in(STAGES)).sort("state", maintain_order=True)


def assert_near(table, expected, max_width=0.08):
    value, low, high = get_intervals(table).T
    assert (abs(value - expected) <= MAX_STANDARD_ERRORS * (high - low) / (2 * NORMAL_QUANTILE)).all()
    assert (high - low < max_width).all()


def estimate_without_times(log, **options):
    rows = log.with_columns(day=None, step=pl.int_range(pl.len()).over("case")).drop("day")
    return sw.estimate(rows, **(OPTIONS | options | {"order": "step"}))


def test_single_wait_matches_aalen_johansen():
    rng = np.random.default_rng(0)
    start, is_won = rng.integers(0, 41, 3000), rng.random(3000) < 0.4
    wait = np.where(is_won, rng.integers(1, 8, 3000), rng.integers(1, 21, 3000))
    opened = pl.DataFrame({"case": np.arange(3000), "day": start, "state": "lead"})
    closed = opened.with_columns(day=start + wait, state=pl.Series(np.where(is_won, "won", "lost")))
    log = pl.concat([opened, closed]).filter(pl.col("day") <= 40)

    is_open, observed = start + wait > 40, np.minimum(wait, 40 - start)
    survival = stats.ecdf(stats.CensoredData.right_censored(observed, is_open)).sf
    days = np.arange(1, 21)[:, None]
    win_hazard = ((observed == days) & is_won & ~is_open).sum(axis=1) / (observed >= days).sum(axis=1)
    expected = survival.evaluate(days[:, 0] - 1) @ win_hazard
    assert sw.estimate(log, method="batch-td", **OPTIONS).overall["value"].item() == pytest.approx(expected)


@pytest.mark.parametrize("waits", WAIT_FACTORS)
@pytest.mark.parametrize("method", METHODS_WITH_INTERVALS)
def test_win_probability_is_consistent(waits, method):
    result = sw.estimate(simulate_deals(waits=waits), method=method, **OPTIONS)
    assert_near(select_stages(result.table), EXACT_VALUES)
    assert_near(result.overall, EXACT_VALUES[0])
    assert result.table["low"].min() >= 0 and result.table["high"].max() <= 1


def test_intervals_cover():
    log_count = 30
    overall = [sw.estimate(simulate_deals(500, seed), **OPTIONS).overall for seed in range(log_count)]
    value, low, high = get_intervals(pl.concat(overall)).T
    is_covered = (low <= EXACT_VALUES[0]) & (EXACT_VALUES[0] <= high)
    assert is_covered.sum() >= stats.binom.ppf(0.001, log_count, 0.95)
    assert np.median(high - low) < 1.6 * 2 * NORMAL_QUANTILE * value.std()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"gamma": 0.8}, 0.3 * 0.8**2),
        ({"history": 1}, 0.3),
        ({"horizon": 3}, 0.3),
        ({"horizon": 2}, 0),
        ({"as_of": EXPORT_DAY}, 0.3),
        ({"complete": None}, 0.3),
        ({"complete": None, "terminated": OPTIONS["complete"]}, 0.3),
        ({"reward": None, "outcome": "is_won"}, 0.3),
        ({"order": "step"}, 0.3),
        ({"order": "date"}, 0.3),
        ({"cluster": "account"}, 0.3),
        ({"weight": "copies"}, 0.3),
    ],
)
def test_options(options, expected):
    log = simulate_deals().with_columns(
        is_won=(pl.col("state") == "won").any().over("case"),
        step=pl.int_range(pl.len()).over("case"),
        date=pl.datetime(2024, 1, 1) + pl.duration(seconds=(86_400 * pl.col("day")).cast(int)),
        account=pl.col("case") // 4,
        copies=pl.col("case") % 3,
    )
    assert_near(sw.estimate(log, episode="case", **(OPTIONS | options)).overall, expected)


def test_horizon_without_terminations():
    # Every step after the first has a mean reward of 0.5, and a wait that ends in "down" is slow.
    rng = np.random.default_rng(0)
    is_up = rng.random((3000, 12)) < 0.5
    day = rng.uniform(0, 60, (3000, 1)) + (np.where(is_up, 2, 16) * rng.gamma(4, 0.25, is_up.shape)).cumsum(1)
    log = pl.DataFrame({"case": np.arange(3000).repeat(12), "day": day.ravel(), "state": is_up.ravel()})
    log = log.filter(pl.col("day") <= 60)
    result = sw.estimate(log, order="day", state="state", reward="state", complete="false", horizon=3)
    assert_near(result.table, [1, 2], max_width=0.25)


def test_termination_flag_on_non_final_state():
    # A customer cancels at 20% of the orders. The last order of an open customer is not a cancellation.
    rng = np.random.default_rng(0)
    case = np.arange(5000).repeat(rng.geometric(0.2, 5000))
    log = pl.DataFrame({"case": case, "state": "order", "reward": 1, "wait": rng.gamma(4, 5, len(case))})
    log = log.with_columns(
        day=pl.col("wait").cum_sum().over("case") + rng.uniform(0, 400, 5000)[case],
        cancelled=pl.col("case").is_last_distinct(),
    ).filter(pl.col("day") <= 400)
    assert_near(sw.estimate(log, order="day", complete="cancelled").overall, 5, max_width=0.6)


@pytest.mark.parametrize("waits", ["gamma", "lognormal"])
@pytest.mark.parametrize("stages", [STAGES, STAGES[:1]])
def test_outcome_without_closing_rows(stages, waits):
    is_won, is_closed = ((pl.col("state").is_in(states)).any() for states in (["won"], ["won", "lost"]))
    log = simulate_deals(30_000, waits=waits).with_columns(
        result=pl.when(is_closed).then(is_won).over("case")
    )
    log = log.filter(pl.col("state").is_in(stages))
    result = sw.estimate(log, order="day", outcome="result", complete="result IS NOT NULL")
    assert_near(result.table, EXACT_VALUES[: len(stages)], max_width=0.045)
    np.testing.assert_allclose(result.table["value"], EXACT_VALUES[: len(stages)], rtol=0.04)


def test_groups_and_their_difference():
    logs = [
        simulate_deals(seed=index, loss_days=days).with_columns(pl.col("case") * 2 + index, team=index)
        for index, days in enumerate([2, 36])
    ]
    log = pl.concat(logs).with_columns(account=pl.col("case") // 4)
    assert_near(sw.estimate(log, by="team", **OPTIONS).overall, 0.3)
    differences = sw.estimate(log, versus="team", cluster="account", episode="case", **OPTIONS).overall
    assert (
        abs(differences["difference"].item()) < differences["high"].item() - differences["low"].item() < 0.06
    )


def test_actions_are_compared_by_outcome_and_not_by_speed():
    # Without the waits, "slow" appears to win more often.
    logs = [
        simulate_deals(20_000, index, loss_days=days, win_probability=probability).with_columns(
            pl.col("case") * 2 + index,
            action=pl.when(state="offer").then(pl.lit(name)).otherwise(pl.lit("call")),
        )
        for index, (name, days, probability) in enumerate([("fast", 2, 0.53), ("slow", 50, 0.5)])
    ]
    log = pl.concat(logs)
    assert_near(
        sw.estimate(log, by_action=True, **OPTIONS).table.filter(pl.col("visits") > 0, state="offer"),
        [0.53, 0.5],
    )
    policy = {"lead": "call", "offer": "slow", "won": "call", "lost": "call"}
    assert_near(sw.estimate(log, policy=policy, **OPTIONS).overall, 0.3)
    assert_near(sw.improve(log, **OPTIONS).overall, [0.6 * 0.515, 0.6 * 0.53])


def test_two_players():
    log = simulate_deals().with_columns(side=pl.col("state") == "offer")
    log = log.with_columns(result=(pl.col("state") == "won").any().over("case") != pl.col("side"))
    result = sw.estimate(log, player="side", outcome="result", **(OPTIONS | {"reward": None}))
    assert_near(select_stages(result.table), [0.3, 0.5])
    assert_near(result.overall, 0.3)


def test_removal_effects_and_problem():
    # Half of the cases skip "lead", so its removal loses 0.3 / (0.3 + 0.5) of the wins.
    direct = simulate_deals(16_667, 1, export_day=np.inf).filter(
        (pl.col("state") == "offer").any().over("case"), pl.col("state") != "lead"
    )
    direct = direct.with_columns(
        pl.col("case") + 10_000, pl.col("day") - pl.min("day").over("case") + pl.col("case") % EXPORT_DAY
    )
    log = pl.concat([simulate_deals(), direct.filter(pl.col("day") <= EXPORT_DAY)])
    effects = select_stages(sw.estimate(log, removal=True, **OPTIONS).table)
    assert_near(effects.rename({"removal_effect": "value"}), [0.375, 1])
    values = select_stages(sw.solve(sw.problem(sw.estimate(log, **OPTIONS))).table)["value"]
    np.testing.assert_allclose(values, EXACT_VALUES, atol=0.02)


def test_credit_and_predictions():
    log = simulate_deals(500)
    result = sw.estimate(log, credit=True, **OPTIONS)
    is_open_row = pl.col("case").is_last_distinct() & pl.col("state").is_in(STAGES)
    assert result.table.select((pl.col("td_error").is_null() == is_open_row).all()).item()
    assert result.table.select((pl.col("next_value").is_null() == is_open_row).all()).item()
    np.testing.assert_allclose(result.predict(log)["value"], result.table["value"])


@pytest.mark.parametrize("loss_days", [2, 10_000])
def test_interval_allows_for_waits_that_outlast_every_finished_wait(loss_days):
    # No loss of a case with an odd id is ever logged.
    log = simulate_deals(2000, loss_days=loss_days).filter(
        (pl.col("state") != "lost") | (pl.col("case") % 2 == 0)
    )
    result = sw.estimate(log, **OPTIONS)
    value, low, high = result.overall.row(0)
    assert "long-waits" in {finding.kind for finding in result.findings}
    assert value is None if loss_days > EXPORT_DAY else low < 0.3 < high


@pytest.mark.parametrize("gamma", [1.0, 0.9])
def test_null_for_state_without_finished_waits(gamma):
    log = pl.concat([simulate_deals(500), pl.DataFrame({"case": 500, "day": 150.0, "state": "legal"})])
    table = sw.estimate(log, gamma=gamma, **OPTIONS).table
    assert table.filter(pl.col("value").is_null())["state"].to_list() == ["legal"]


def test_result_is_independent_of_files_and_executor(tmp_path):
    log = simulate_deals(1000)
    for index in range(3):
        log.filter(pl.col("case") % 3 == index).write_parquet(tmp_path / f"{index}.parquet")
    with ThreadPoolExecutor(2) as executor:
        actual = sw.estimate(str(tmp_path / "*.parquet"), episode="case", executor=executor, **OPTIONS)
    np.testing.assert_allclose(actual.table["value"], sw.estimate(log, **OPTIONS).table["value"])


def build_step_limit_log(has_extra_final_row):
    rng = np.random.default_rng(0)
    case = np.arange(500).repeat(rng.geometric(0.3, 500) + 1)
    log = pl.DataFrame({"case": case, "day": case + rng.random(len(case))}).sort("case", "day")
    is_last, step = pl.col("case").is_last_distinct(), pl.int_range(pl.len()).over("case")
    state = pl.when(is_last).then(pl.Series(rng.choice(["won", "lost"], len(case)))).otherwise(pl.lit("lead"))
    return log.with_columns(state=state).filter(step < 4 + (is_last & has_extra_final_row))


@pytest.mark.parametrize(
    "log",
    [
        build_step_limit_log(has_extra_final_row=False),
        build_step_limit_log(has_extra_final_row=True),
        simulate_deals(500, waits="constant", loss_days=6),
    ],
    ids=["step-limit", "step-limit-before-final-row", "regular-panel"],
)
def test_uninformative_times_are_ignored(log):
    assert sw.estimate(log, **OPTIONS).table.equals(estimate_without_times(log).table)


def test_dropouts_with_terminated_flag_ignore_times():
    log = simulate_deals(1000, loss_days=1, export_day=np.inf)
    log = log.filter((pl.col("case") % 3 > 0) | pl.col("state").is_in(STAGES))
    options = {"complete": None, "terminated": OPTIONS["complete"]}
    assert sw.estimate(log, **(OPTIONS | options)).table.equals(estimate_without_times(log, **options).table)
