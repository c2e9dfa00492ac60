"""Removal effects, against their definition, the jackknife and the exact effects of simulated chains."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from estimation.helpers import compute_standard_errors, get_finding_kinds
from reference.attribution import (
    Chain,
    assign_customers,
    compute_removal_effects,
    make_chain,
    sample_log,
    stack_groups,
)

import stateworth as sw
from stateworth.estimation import removal, removal_influence

PATH_TOTALS = Path(__file__).parents[1] / "logs" / "inputs" / "path_totals.csv"
EFFECT_COLUMNS = ["removal_effect", "low", "high"]

# 'email' converts only after 'search', which a first-order chain cannot represent.
NON_MARKOV_PATHS = pl.DataFrame(
    {"path": ["search > email", "social > email"], "total_conversions": [500, 0], "total_null": [500, 1000]}
)


def estimate_effects(log, method="auto", **options):
    return sw.estimate(log, method, removal=True, **options).table.select(EFFECT_COLUMNS).to_numpy()


def fit_chain(log, state_count):
    """Return the maximum-likelihood chain of a log whose rewards are all on terminal steps."""
    state, next_state, reward, terminated = (
        log[name].to_numpy() for name in ("state", "next_state", "reward", "terminated")
    )
    counts = np.zeros((state_count, state_count))
    np.add.at(counts, (state, next_state), ~terminated)
    first_states = log.unique("episode", keep="first")["state"].to_numpy()
    return Chain(
        start=np.bincount(first_states, minlength=state_count) / len(first_states),
        transitions=counts / np.bincount(state)[:, None],
        conversion=np.bincount(state, reward) / np.bincount(state, terminated),
    )


def average_lost_returns(log, state_count, gamma):
    """Return the Monte Carlo removal effects by their definition."""
    episode, state, reward = (log[name].to_numpy() for name in ("episode", "state", "reward"))
    first_rows = np.searchsorted(episode, episode)
    discounted = reward * gamma ** (np.arange(len(log)) - first_rows)
    is_state = state == np.arange(state_count)[:, None]
    visit_counts = is_state.cumsum(axis=1)
    has_visited = visit_counts > (visit_counts - is_state)[:, first_rows]
    return has_visited @ discounted / discounted.sum()


@pytest.mark.parametrize("method", ["auto", "batch-td", "mc"])
def test_removal_of_path_totals_matches_hand_calculation(method):
    result = sw.estimate(PATH_TOTALS, method, removal=True)
    assert result.table.columns == ["state", "removal_effect", "low", "high", "share"]
    assert result.table["state"].to_list() == ["email", "search", "social"]
    expected = np.array([30, 38, 2]) / 40
    assert result.table["removal_effect"].to_numpy() == pytest.approx(expected)
    assert result.table["share"].to_numpy() == pytest.approx(expected / expected.sum())
    assert result.overall["value"].item() == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("method", "gamma", "truncation"), [("auto", 1, 0), ("auto", 0.8, 0.2), ("mc", 0.8, 0)]
)
def test_removal_effects_and_errors_match_definition_and_jackknife(method, gamma, truncation):
    customer_count = 60
    log = sample_log(make_chain(4, conversion=0.5), 10_000, np.random.default_rng(0), truncation)
    # A customer's reward is higher in one state, so the episodes of a customer are correlated.
    log = log.with_columns(customer=pl.col("episode") % customer_count).with_columns(
        reward=pl.col("reward") * pl.when(pl.col("customer") % 4 == pl.col("state")).then(3).otherwise(1)
    )

    def compute_expected(rows):
        if method == "mc":
            return average_lost_returns(rows, 4, gamma)
        return compute_removal_effects(fit_chain(rows, 4), gamma)

    table = sw.estimate(log, method, removal=True, gamma=gamma, cluster="customer").table
    assert table["removal_effect"].to_numpy() == pytest.approx(compute_expected(log))
    replicates = [
        compute_expected(log.filter(pl.col("customer") != index)) for index in range(customer_count)
    ]
    expected_errors = np.sqrt((customer_count - 1) * np.var(replicates, axis=0))
    # The score test extends only the limit on the side of 0.5. Student's t quantile is 2.0.
    effect, low, high = table.select(EFFECT_COLUMNS).to_numpy().T
    margins = np.where(effect < 0.5, effect - low, high - effect)
    assert margins == pytest.approx(2 * expected_errors, rel=0.1)


@pytest.mark.parametrize(
    ("chain", "episode_count"), [(make_chain(20, conversion=0.01), 1000), (make_chain(20, cost=0.02), 300)]
)
def test_removal_intervals_cover_exact_effects(chain, episode_count):
    """Each of the 60 groups is an independent log."""
    log = sample_log(chain, 60 * episode_count, np.random.default_rng(1))
    table = sw.estimate(
        log.with_columns(arm=pl.col("episode") % 60), removal=True, by="arm"
    ).table.drop_nulls()
    expected = compute_removal_effects(chain)[table["state"]]
    assert table.height > 1100
    assert ((table["low"].to_numpy() <= expected) & (expected <= table["high"].to_numpy())).mean() >= 0.92


def test_removal_with_history_removes_all_histories_together():
    first_order = sw.estimate(NON_MARKOV_PATHS, removal=True)
    assert first_order.table["removal_effect"].to_list() == pytest.approx([1, 0.5, 0.5])
    (finding,) = [finding for finding in first_order.findings if finding.kind == "not-markov"]
    assert "`history`" in finding.advice

    for options in ({"history": 1}, {"method": "mc"}):
        table = sw.estimate(NON_MARKOV_PATHS, removal=True, **options).table
        assert table.columns[:2] == ["state", "removal_effect"]
        assert table["removal_effect"].to_list() == pytest.approx([1, 1, 0])
        assert 0 < table["high"][2] < 0.02


def test_removal_with_full_history_equals_monte_carlo():
    log = sample_log(make_chain(3, termination=0.7), 300, np.random.default_rng(2))
    history = log["episode"].unique_counts().max()
    expected = estimate_effects(log, "mc", gamma=0.9)
    assert estimate_effects(log, gamma=0.9, history=history) == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize("options", [{}, {"history": 1}, {"method": "mc"}])
def test_removal_by_group_equals_separate_logs_with_shared_customers(options):
    rng = np.random.default_rng(3)
    logs = {
        name: assign_customers(sample_log(make_chain(state_count), 400, rng), 50, rng.random(50))
        for name, state_count in [("a", 3), ("b", 5)]
    }
    expected = np.vstack([estimate_effects(log, **options) for log in logs.values()])
    with ThreadPoolExecutor(2) as executor:
        actual = estimate_effects(stack_groups(**logs), by="arm", executor=executor, **options)
    assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("method", ["auto", "mc"])
def test_removal_weights_equal_repeated_episodes(method):
    log = sample_log(make_chain(), 200, np.random.default_rng(4))
    expected = estimate_effects(stack_groups(a=log, b=log, c=log), method)
    assert estimate_effects(log, method, weight=3) == pytest.approx(expected, abs=1e-4)


def test_removal_sampled_variances_match_exact_variances(monkeypatch):
    log = sample_log(make_chain(200, conversion=0.05), 30_000, np.random.default_rng(5))
    monkeypatch.setattr(removal_influence, "SAMPLED_UNIT_COUNT", 30_000)
    expected = compute_standard_errors(sw.estimate(log, removal=True).table)
    monkeypatch.setattr(removal_influence, "SAMPLED_UNIT_COUNT", 1000)
    actual = compute_standard_errors(sw.estimate(log, removal=True).table)
    assert not np.array_equal(actual, expected)
    assert actual == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("rewards", [[0, 0], [1, -1], [10, -9]])
def test_removal_is_null_if_start_value_may_be_zero(rewards):
    result = sw.estimate(pl.DataFrame({"path": ["a > b", "b"] * 20, "reward": rewards * 20}), removal=True)
    assert result.table.drop("state").null_count().row(0) == (2, 2, 2, 2)
    assert "zero-start-value" in get_finding_kinds(result)


def test_removal_is_null_for_state_with_no_transitions():
    log = sample_log(make_chain(3), 300, np.random.default_rng(6), truncation=0.01)
    log = log.with_columns(next_state=pl.when("truncated").then(9).otherwise("next_state"))
    assert sw.estimate(log, removal=True).table["removal_effect"].is_null().to_list() == [False] * 3 + [True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 3}, "cannot be combined with `horizon`"),
        ({"player": "state"}, "cannot be combined with `player`"),
        ({"method": "td"}, "cannot estimate removal effects"),
        ({"method": "mc"}, "need complete returns"),
    ],
)
def test_removal_rejects_undefined_combination(options, message):
    log = sample_log(make_chain(), 50, np.random.default_rng(7), truncation=0.3)
    with pytest.raises(sw.InputError, match=message):
        sw.estimate(log, removal=True, **options)


def test_removal_rejects_open_cases_unless_dropped():
    log = PATH_TOTALS.with_name("open_cases.csv")
    options = {"removal": True, "elapsed": "days", "complete": "activity = 'payment'"}
    with pytest.raises(sw.InputError, match="unfinished"):
        sw.estimate(log, **options)
    table = sw.estimate(log, cut_off="drop", **options).table
    assert table.filter(activity="create")["removal_effect"].item() == pytest.approx(1)


def test_removal_size_limit_applies_only_to_chain(monkeypatch):
    monkeypatch.setattr(removal, "MAX_MATRIX_CELL_COUNT", 8)
    with pytest.raises(sw.InputError, match="too many states"):
        sw.estimate(PATH_TOTALS, removal=True)
    assert len(estimate_effects(PATH_TOTALS, "mc")) == 3


def test_removal_report_lists_largest_effects_first(tmp_path):
    log = sample_log(make_chain(50), 2000, np.random.default_rng(8))
    result = pickle.loads(pickle.dumps(sw.estimate(log.with_columns(pl.col("^.*state$") * -1), removal=True)))
    assert "Only the 40 largest of 50 effects" in repr(result)
    assert result.plot().get_yticklabels()[0].get_text() == "0"
    result.save(tmp_path / "report.html")
    assert "removal_effect" in (tmp_path / "report.html").read_text()
