"""Test the findings of `estimate`."""

import numpy as np
import polars as pl
import pytest
from estimation.helpers import METHODS_WITH_INTERVALS, build_log, get_finding_kinds, sample_episodes
from reference.estimators import Step
from reference.open_cases import CLOSED, WINDOW_DAYS, estimate_export

from stateworth import estimate


def test_auto_reports_non_markov_states_and_uses_monte_carlo():
    """Test a log in which the reward of M depends on the previous state."""
    log = build_log([[Step("X", 0, "M"), Step("M", 1)], [Step("Y", 0, "M"), Step("M", 0)]] * 500)

    auto = estimate(log)
    batch_td = estimate(log, "batch-td")

    assert auto.table["state"].to_list() == ["M", "X", "Y"]
    assert auto.table["value"].to_list() == pytest.approx([0.5, 1, 0], abs=0.01)
    assert batch_td.table["value"].to_list() == pytest.approx([0.5, 0.5, 0.5])
    (finding,) = auto.findings
    assert (finding.kind, set(finding.states)) == ("not-markov", {"X", "Y"})
    assert get_finding_kinds(estimate(log, history=1)) == []


def test_markov_test_corrects_for_number_of_groups():
    log = build_log(sample_episodes(6, 10_000)).with_columns(team=pl.col("episode") % 200)
    assert "not-markov" not in get_finding_kinds(estimate(log, by="team"))


@pytest.mark.parametrize("method", [*METHODS_WITH_INTERVALS, "td"])
@pytest.mark.parametrize("last_steps", [[Step("B", 1, "B")], []], ids=["self-loop", "no outgoing transition"])
def test_undetermined_values_are_null_and_reported(method, last_steps):
    actual = estimate(build_log([[Step("A", 1, "B"), *last_steps], [Step("C", 2)]]), method)
    assert actual.table["value"].to_list() == [None, None, 2]
    assert actual.table["low"][:2].to_list() == [None, None]
    assert (actual.findings[0].kind, actual.findings[0].states) == ("undetermined", ("A", "B"))


def test_value_that_is_null_for_long_waits_is_not_reported_as_undetermined():
    opened = pl.DataFrame({"case": range(1000), "state": 0, "day": np.linspace(0, WINDOW_DAYS - 5, 1000)})
    closed = opened.filter(pl.col("case") % 5 > 0).with_columns(pl.col("day") + 5, state=CLOSED)

    actual = estimate_export(pl.concat([opened, closed]))

    assert actual.overall["value"].item() is None
    assert {"long-waits", "undetermined"} & set(get_finding_kinds(actual)) == {"long-waits"}


def test_single_truncated_episode_is_reported_in_singular():
    findings = estimate(build_log([[Step("A", 1, "A")] * 5]), gamma=0.5).findings
    (message,) = (finding.message for finding in findings if finding.kind == "cut-off")
    assert message.startswith("1 of 1 episode (100.0%) was truncated before a terminal state. Its remaining")


def test_diverged_values_are_null_and_reported():
    log = build_log([[Step("A", 1, "A")] * 30 + [Step("A", 1)]] * 200)
    actual = estimate(log, "td:step=1,lambda=1,trace=accumulating")
    assert actual.table["value"].item() is None
    assert get_finding_kinds(actual)[0] == "diverged"


def test_zero_rewards_are_reported():
    assert "no-reward" in get_finding_kinds(estimate(build_log([[Step("A", 0)]] * 50)))


@pytest.mark.parametrize(("sigma", "expected"), [(0.2, False), (2.5, True)])
def test_heavy_tailed_returns_are_reported(sigma, expected):
    rewards = np.random.default_rng(0).lognormal(0, sigma, 1000)
    result = estimate({"episode": range(1000), "state": ["a"] * 1000, "reward": rewards})
    actual = "outsized" in get_finding_kinds(result)
    assert actual == expected
