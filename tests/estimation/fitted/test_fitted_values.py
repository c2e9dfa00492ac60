"""Tests of `estimate` with `features`, on logs whose values are known in closed form."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import numpy as np
import polars as pl
import pytest

import stateworth as sw

pytestmark = pytest.mark.usefixtures("short_training")

WALK_FEATURES = ["position", "team", "step", "noise"]


class LeastSquares:
    """A regressor that is much faster than the network, and has no `sample_weight`."""

    def fit(self, X, y):
        self.coefficients = np.linalg.lstsq(np.column_stack([X, np.ones(len(X))]), y)[0]

    def predict(self, X):
        return X @ self.coefficients[:-1] + self.coefficients[-1]


class PicklingExecutor(ThreadPoolExecutor):
    """An executor that pickles tasks and results, as a process pool does, and records the result types."""

    def __init__(self):
        super().__init__(2)
        self.result_types = []

    def submit(self, task, item):
        def run_task():
            result = pickle.loads(pickle.dumps(task))(item)
            self.result_types.append(type(result).__name__)
            return pickle.loads(pickle.dumps(result))

        return super().submit(run_task)


def make_log(**matrices):
    """Return a log of events, from arrays that broadcast to the shape (episode count, step count)."""
    arrays = np.broadcast_arrays(*matrices.values())
    episode, step = np.indices(arrays[0].shape)
    columns = {"episode": episode, "step": step, **dict(zip(matrices, arrays, strict=True))}
    return pl.DataFrame({name: array.ravel() for name, array in columns.items()})


def fit_log(log, features, method="auto", **options):
    return sw.estimate(log, method, features=features, **{"workers": 1, **options})


def compute_rms_error(table):
    return ((table["value"] - table["exact"]) ** 2).mean() ** 0.5


def compute_coverage(table):
    return table["exact"].is_between(table["low"], table["high"]).mean()


def get_kinds(fit):
    return {finding.kind for finding in fit.findings}


@pytest.fixture(scope="module")
def walk():
    """A martingale whose final position, plus a bonus for the team, is the outcome."""
    rng = np.random.default_rng(0)
    position, team = rng.normal(size=(1000, 9)).cumsum(axis=1), rng.integers(3, size=(1000, 1))
    exact = position + np.array([0, 3, -2])[team]
    log = make_log(
        position=position[:, :8],
        team=np.array(["a", "b", ""])[team],
        noise=np.where(rng.random((1000, 8)) < 0.2, np.nan, rng.lognormal(0, 3, (1000, 8))),
        result=exact[:, 8:],
        exact=exact[:, :8],
    )
    return log.with_columns(pl.col("team").replace("", None))


@pytest.fixture(scope="module")
def walk_fit(walk):
    """A fit with the default amount of training, because it precedes `short_training`."""
    return fit_log(walk, WALK_FEATURES, outcome="result")


def test_estimate_recovers_exact_values(walk, walk_fit):
    table = walk_fit.table
    assert table.columns == [*walk.columns, "value", "low", "high"]
    assert compute_rms_error(table) < 0.33  # A team's mean has a standard error of sqrt(3.2 / 250) = 0.11.
    assert compute_coverage(table) > 0.9
    assert (table["high"] - table["low"]).mean() / 2 < 4 * compute_rms_error(table)
    errors, importances = dict(walk_fit.errors.rows()), dict(walk_fit.importances.drop("type").rows())
    assert errors["model"] == pytest.approx(np.sqrt(4.5), rel=0.07)
    assert errors["constant"] > 1.5 * errors["model"]
    assert min(importances["position"], importances["team"]) > 0.3 > 100 * importances["noise"]
    assert not walk_fit.findings


def test_overall_is_mean_return_with_t_interval(walk, walk_fit):
    results = walk.filter(step=0)["result"]
    value, low, high = walk_fit.overall.row(0)
    assert value == pytest.approx(results.mean())
    assert (high - low) / 2 == pytest.approx(1.962 * results.std() / 1000**0.5, rel=0.01)


def test_estimate_is_independent_of_workers_and_executor(walk):
    with PicklingExecutor() as executor:
        expected, *tables = (
            fit_log(walk[:400], "position", "mc", outcome="result", **options).table
            for options in ({}, {"workers": 3}, {"executor": executor})
        )
    assert all(table.equals(expected) for table in tables)
    assert executor.result_types.count("NetworkPredictor") == 4


def test_estimate_ignores_irrelevant_categories_of_episodes(walk):
    log = walk.with_columns(
        name=pl.col("episode").cast(pl.String), city=(pl.col("episode") % 100).cast(pl.String)
    )
    table = fit_log(log, "position,team,name,city", "mc", outcome="result").table
    assert compute_rms_error(table) < 0.33  # The mean return of one city has a standard error of 0.65.


def test_estimate_is_independent_of_unit_of_fractional_weights(walk):
    log = walk.with_columns(share=0.001)
    table = fit_log(log, "position,team", "mc", outcome="result", weight="share").table
    assert compute_rms_error(table) < 0.33


@pytest.mark.parametrize("sign", [1, -1])
def test_estimate_multiplies_effects_if_rewards_have_one_sign(sign):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(-2, 2, (2, 4000, 1))
    exact = sign * np.exp(x + y)
    table = fit_log(
        make_log(x=x, y=y, exact=exact, reward=rng.gamma(25, 0.04, x.shape) * exact), "x,y", "mc"
    ).table
    assert (table["value"] / table["exact"] - 1).abs().quantile(0.9) < 0.2


def test_estimate_interpolates_dates(tmp_path):
    day = np.arange(0, 800, 2)[:, None]
    log = make_log(day=day, reward=day / 100).with_columns(day=pl.date(2020, 1, 1) + pl.duration(days="day"))
    log.write_csv(tmp_path / "log.csv", date_format="%d/%m/%Y")
    fit = fit_log(tmp_path / "log.csv", "day", "mc")
    fit.save(tmp_path / "model.npz")
    model = sw.load(tmp_path / "model.npz")
    for cell in (date(2021, 2, 3), "2021-02-03", "03/02/2021"):  # Day 399, which is not in the log.
        assert model.predict({"day": [cell]})["value"].item() == pytest.approx(3.99, abs=0.1)
    actual = model.predict({"day": ["02/03/2021"]}, date_format="%m/%d/%Y")
    assert actual["value"].item() == pytest.approx(3.99, abs=0.1)
    with pytest.raises(sw.InputError, match="Expected a date"):
        model.predict({"day": [399]})
    assert fit.partial_dependence["day"]["value"].is_sorted()
    assert fit.table["day"][1] == "03/01/2020"


def test_saved_model_predicts_same_bits(walk, walk_fit, tmp_path):
    walk_fit.save(tmp_path / "model.npz")
    walk.write_csv(tmp_path / "rows.csv")
    expected = walk_fit.predict(walk).select("value", "low", "high")
    for restored in (sw.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(walk_fit))):
        assert restored.predict(walk[5:]).select(expected.columns).equals(expected[5:])
    assert walk_fit.predict(tmp_path / "rows.csv").select(expected.columns).equals(expected)
    with np.load(tmp_path / "model.npz") as arrays:
        for embeddings in (arrays["model/embeddings"][:, 1:], arrays["model/embeddings"] * np.nan):
            np.savez(tmp_path / "copy.npz", **{**arrays, "model/embeddings": embeddings})
            with pytest.raises(sw.InputError, match="damaged"):
                sw.load(tmp_path / "copy.npz")


def test_predict_flags_outliers_and_gives_them_whole_range(walk, walk_fit):
    rows = pl.DataFrame({"position": [0, 1000, 0], "team": ["a", "a", "new"], "step": 3, "noise": 1.0})
    with pytest.warns(UserWarning, match="In 2 of 3 rows"):
        actual = walk_fit.predict(rows)
    assert (actual["low"] == walk["result"].min()).to_list() == [False, True, True]
    assert (actual["high"] == walk["result"].max()).to_list() == [False, True, True]
    with pytest.raises(sw.InputError, match="'noise'"):
        walk_fit.predict(rows.drop("noise"))


def test_report_shows_dependence_calibration_and_episode(walk_fit, tmp_path):
    dependence, calibration = walk_fit.partial_dependence["position"], walk_fit.calibration
    assert np.polyfit(*dependence, 1)[0] == pytest.approx(1, abs=0.1)
    assert calibration["value"].is_between(calibration["low"], calibration["high"]).sum() >= 8
    assert walk_fit.example_episode["value"].equals(walk_fit.table["value"][:8])
    walk_fit.save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(title in page for title in ("Mean value by team", "Calibration on", "through one episode"))


def test_estimate_uses_monte_carlo_if_features_are_not_markov():
    rng = np.random.default_rng(0)
    probability = rng.choice([0.1, 0.9], (2000, 1))
    log = make_log(hint=(probability - 0.5) * (np.arange(4) == 0), won=rng.random((2000, 1)) < probability)
    rows = pl.DataFrame({"hint": [-0.4, 0.4]})
    fit = fit_log(log, "hint", outcome="won")
    np.testing.assert_allclose(fit.predict(rows)["value"], [0.1, 0.9], atol=0.04)  # 4 standard errors
    assert get_kinds(fit) == {"not-markov"}
    assert 0 <= fit.table["low"].min() <= fit.table["high"].max() <= 1
    fit = fit_log(log, "hint", "td:lambda=0.5", outcome="won", regressor=LeastSquares())
    np.testing.assert_allclose(fit.predict(rows)["value"], [0.45, 0.55], atol=0.04)  # 0.5 +- 0.4 lambda^3


@pytest.mark.parametrize("regressor", [None, LeastSquares()])
def test_estimate_bootstraps_but_is_not_confident_beyond_short_episodes(regressor, tmp_path):
    level = np.random.default_rng(0).choice([1.0, 2.0, 3.0], (400, 1)).repeat(4, axis=1)
    log = make_log(level=level, exact=10 * level)
    fit = fit_log(log, "level", "mc", reward="level", gamma=0.9, truncated="step = 3", regressor=regressor)
    np.testing.assert_allclose(fit.table["value"], log["exact"], rtol=0.03)
    assert (fit.table["low"] < 0.3 * log["exact"]).all()  # The steps beyond the log have a weight of 0.81.
    assert fit.overall["low"].item() < 0.5 * fit.overall["value"].item()
    assert "extrapolated" in get_kinds(fit)
    if regressor is None:
        fit.save(tmp_path / "model.npz")
        with pytest.warns(UserWarning, match="beyond the longest"):
            assert sw.load(tmp_path / "model.npz").predict(log).equals(fit.predict(log))


def test_estimate_leaves_only_rarely_terminating_rows_unbounded():
    is_loyal = np.arange(600)[:, None] < 60
    length = np.where(is_loyal, 99, np.random.default_rng(0).geometric(0.5, (600, 1)))
    length[:2] = 3
    log = make_log(loyal=is_loyal, length=length, reward=np.ones(15)).filter(
        pl.col("step") < pl.col("length")
    )
    table = fit_log(log, "loyal", "td", truncated="step = 14").table
    assert table.filter("loyal")["high"].is_infinite().all()
    assert table.filter(loyal=False)["high"].is_finite().all()


def test_estimate_reads_transitions_of_one_long_episode():
    rng = np.random.default_rng(0)
    x = np.convolve(rng.normal(size=5001), 0.5 ** np.arange(40))[:5001]  # An AR(1) process.
    log = pl.DataFrame({"x": x[:-1], "next_x": x[1:], "reward": rng.normal(x[:-1]), "exact": x[:-1] / 0.6})
    fit = fit_log(log.with_columns(done=False), "x", "td", gamma=0.8)
    assert compute_rms_error(fit.table) < 0.3  # The mean has a standard error of 5 * sqrt(2.8 / 5000) = 0.12.
    assert compute_coverage(fit.table) > 0.9
    assert (fit.table["high"] - fit.table["low"]).median() < 2


def test_estimate_gives_values_of_player_to_move():
    rng = np.random.default_rng(0)
    advantage, is_second = rng.choice([-0.3, 0.3], (2000, 1)), np.array([False, True, True, False])
    has_first_won = rng.random((2000, 1)) < 0.5 + advantage
    advantage = np.where(is_second, -advantage, advantage)
    log = make_log(advantage=advantage, side=is_second, won=has_first_won != is_second, exact=0.5 + advantage)
    options = {"outcome": "won", "player": "side"}
    fit = fit_log(log, "advantage", "td", credit=True, **options)
    assert compute_rms_error(fit.table) < 0.04  # 3 standard errors
    assert fit.example_episode["value"].std() < 0.04
    first_steps, last_steps = fit.table.filter(step=0), fit.table.filter(step=3)
    np.testing.assert_allclose(first_steps["next_value"], 1 - fit.table.filter(step=1)["value"])
    np.testing.assert_allclose(
        first_steps["td_error"], first_steps["next_value"] - first_steps["value"], atol=1e-12
    )
    np.testing.assert_allclose(last_steps["td_error"], last_steps["won"].cast(float) - last_steps["value"])
    with pytest.raises(sw.InputError, match=r"`gamma=0\.9`.*-1 for a loss"):
        fit_log(log, "advantage", gamma=0.9, **options)


@pytest.mark.parametrize("regressor", [None, LeastSquares()])
def test_estimate_treats_weight_as_repeated_episodes(regressor):
    log = pl.DataFrame(
        {"episode": range(4), "x": [*"aabb"], "reward": [1, 0, 1, 0], "n": [900, 100, 300, 700]}
    )
    fit = fit_log(log, "x", "mc", weight="n", regressor=regressor)
    np.testing.assert_allclose(
        fit.table["value"], [0.9, 0.9, 0.3, 0.3], atol=0.035
    )  # A fold's error is 0.008.
    assert (fit.table["high"] - fit.table["low"]).max() < 0.2
    assert fit.overall.row(0) == pytest.approx((0.6, 0.5785, 0.6215), abs=0.001)


def test_estimate_widens_intervals_for_clusters(walk):
    log = pl.concat(
        walk.head(800).with_columns(episode=pl.col("episode") + 100 * i, shop="episode") for i in range(9)
    )
    fits = [
        fit_log(log, "position", outcome="result", cluster=name, regressor=LeastSquares())
        for name in ("", "shop")
    ]
    widths = [(fit.overall["high"] - fit.overall["low"]).item() for fit in fits]
    assert widths[1] / widths[0] == pytest.approx(3, rel=0.05)
    assert fits[1].table.group_by("shop", "step").agg(pl.col("value").std())["value"].max() < 1e-9
    fit = fit_log(
        log.with_columns(pl.col("shop") % 3),
        "position",
        outcome="result",
        cluster="shop",
        regressor=LeastSquares(),
    )
    assert fit.table["high"].is_infinite().all()
    assert "thin" in get_kinds(fit)


def test_estimate_handles_open_cases_with_weibull_waits():
    rng = np.random.default_rng(0)
    size, opened = rng.choice([1.0, 2.0], 3000), rng.uniform(0, 60, 3000)
    duration = size * 5 * rng.weibull(3, 3000)
    log = make_log(size=size[:, None], closed=[False, True], day=np.column_stack([opened, opened + duration]))
    log = log.filter(pl.col("day") < 60).with_columns(
        time=pl.from_epoch((pl.col("day") * 864e8).cast(int), "us")
    )
    fit = fit_log(log, "size,closed", order="time", elapsed="days", complete="closed", credit=True)
    actual = fit.predict(pl.DataFrame({"size": [1.0, 2.0], "closed": False}))
    expected = np.array([duration[size == 1].mean(), duration[size == 2].mean()])
    np.testing.assert_allclose(actual["value"], expected, rtol=0.03)  # 3 standard errors
    assert ((actual["low"] < pl.Series(expected)) & (pl.Series(expected) < actual["high"])).all()
    assert fit.overall["low"].item() < duration.mean() < fit.overall["high"].item()
    assert fit.table["td_error"].null_count() == (opened + duration >= 60).sum()


def test_estimate_widens_interval_of_rare_category():
    rng = np.random.default_rng(0)
    shop = np.where(np.arange(1000) < 2, "rare", rng.choice(["a", "b"], 1000))
    table = fit_log(make_log(shop=shop[:, None], reward=rng.normal(size=(1000, 1))), "shop", "mc").table
    half_widths = (table["high"] - table["low"]) / 2
    assert half_widths[:2].min() > 1  # Two rewards of variance 1 give 1.96 / sqrt(2) = 1.4.
    assert half_widths[2:].max() < 0.3


@pytest.mark.parametrize(("win_count", "side", "limit"), [(100, "low", 0.9705), (1, "high", 0.05)])
def test_estimate_covers_binomial_limit_of_rare_outcome(win_count, side, limit):
    log = make_log(x=np.arange(100)[:, None] % 2, reward=(np.arange(100)[:, None] < win_count) * 1.0)
    fit = fit_log(log, "x", "mc", regressor=LeastSquares())
    for table in (fit.table, fit.overall):
        assert abs(table[side].mean() - win_count / 100) >= 0.7 * abs(limit - win_count / 100)


def test_estimate_gives_null_limits_if_every_reward_is_zero(walk):
    fit = fit_log(walk.head(80), "position", reward="0 * result", regressor=LeastSquares())
    assert fit.table["low"].null_count() == 80
    assert fit.overall.row(0) == (0, None, None)
    assert "no-reward" in get_kinds(fit)


@pytest.mark.parametrize("cut_off", ["continue", "drop", "end"])
def test_estimate_applies_truncation_mode_with_empty_column(walk, cut_off):
    log = walk.head(160).with_columns(empty=pl.lit(None, float))
    options = {"reward": "position", "truncated": "step = 7 and episode < 5", "regressor": LeastSquares()}
    fit = fit_log(log, "position,empty", "mc", cut_off=cut_off, credit=True, **options)
    assert fit.table["value"].is_finite().sum() == 160
    assert fit.table["td_error"].null_count() == {"continue": 5, "drop": 40, "end": 0}[cut_off]


def test_estimate_accepts_scikit_learn_regressors(walk, tmp_path):
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    log = walk.with_columns(n=1 + pl.col("episode") % 2)
    for regressor in (Ridge(), make_pipeline(StandardScaler(), Ridge())):
        fit = fit_log(log, WALK_FEATURES, "td:lambda=0.7", outcome="result", weight="n", regressor=regressor)
        assert compute_rms_error(fit.table) < 0.33
        assert not hasattr(regressor, "n_features_in_")
    with pytest.raises(sw.InputError, match="`regressor` cannot be saved"):
        fit.save(tmp_path / "model.npz")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "team"}, "List the group columns in `features`"),
        ({"horizon": 3}, "`horizon=3`"),
        ({"method": "td:step=0.1"}, "only sets lambda"),
        ({"method": "td:n=3"}, "only sets lambda"),
        ({"regressor": LeastSquares}, "`regressor` must be"),
        ({"truncated": "step = 7"}, "`gamma=1`"),
        ({"truncated": "step = 7", "cut_off": "drop"}, "`cut_off='drop'`"),
        ({"where": "episode = 0 and step < 3"}, "at least 4 steps"),
    ],
)
def test_estimate_rejects_invalid_arguments(walk, options, message):
    with pytest.raises(sw.InputError, match=message):
        fit_log(walk, "position", reward="result", **options)
