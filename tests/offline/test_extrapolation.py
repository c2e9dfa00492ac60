"""Test offline estimates on logs whose episodes stop before most of the return is observed."""

import numpy as np
import polars as pl
import pytest
from offline.log_builders import get_finding_kinds

import stateworth as sw


def build_subscription_log():
    """Return 12 months of each subscription. Half of the customers leave 30 times as fast as the others."""
    rng = np.random.default_rng(0)
    month_count, customer_count = 12, 3000
    lifetimes = rng.geometric(rng.choice([0.3, 0.01], customer_count))
    log = pl.DataFrame({"episode": np.arange(customer_count), "lifetime": lifetimes})
    log = log.join(pl.DataFrame({"step": np.arange(1, month_count + 1)}), how="cross")
    log = log.filter(pl.col("step") <= pl.col("lifetime"))
    actions = rng.integers(2, size=len(log))
    return log.select(
        "episode",
        "step",
        state=0,
        next_state=0,
        action=actions,
        reward=pl.Series(1.0 + actions),
        terminated=pl.col("step") == pl.col("lifetime"),
    )


@pytest.mark.parametrize(
    "options",
    [
        {"policy": {0: 1}},
        {"policy": {0: 1}, "method": "wis"},
        {"policy": {0: 1}, "by_action": True},
        {"by_action": True},
    ],
)
def test_offline_limit_is_infinite_where_that_of_behavior_policy_is(options):
    log = build_subscription_log()
    behavior_result = sw.estimate(log)
    assert behavior_result.overall["high"].item() == np.inf

    result = sw.estimate(log, **options)

    for table in (result.overall, result.table):
        assert (table["high"] == np.inf).all()
        assert np.isfinite(table.select("value", "low").to_numpy()).all()
    assert get_finding_kinds(behavior_result)[0] in get_finding_kinds(result)


def test_improve_shows_no_gain_if_behavior_value_is_unbounded():
    result = sw.improve(build_subscription_log())

    assert result.overall["high"].to_list() == [np.inf, np.inf]
    assert result.summary[0].startswith("No gain is shown")
    assert "nan" not in str(result).lower()
