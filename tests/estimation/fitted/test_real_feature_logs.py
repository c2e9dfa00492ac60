"""Value functions of real logs. Each limit is below the error of tuned LightGBM on the same split."""

import polars as pl
import pytest

import stateworth as sw

pytestmark = pytest.mark.filterwarnings("ignore:In .* rows")  # A few new rows are outside the training range.


@pytest.mark.parametrize(("remainder", "max_brier_score"), [(0, 0.1530), (1, 0.1553)])
def test_baseball_win_probability(real_logs, remainder, max_brier_score, request):
    if remainder == 0:  # Only the other limit needs the default amount of training.
        request.getfixturevalue("short_training")
    plays = pl.read_csv(real_logs / "baseball" / "plays.csv.gz", schema_overrides={"bases": pl.String})
    home_runs = pl.col("runs") * (2 * pl.col("home") - 1)
    bases = {f"base_{index}": pl.col("bases").str.slice(index, 1).cast(int) for index in range(3)}
    plays = plays.sort("game", "inning", "home", "event").select(
        "game",
        "inning",
        "home",
        "outs",
        **bases,
        lead=(home_runs.cum_sum() - home_runs).over("game"),
        home_won=(home_runs.sum().over("game") > 0).cast(int),
    )
    is_training = pl.col("game").rank("dense") % 10 == remainder
    features = ["inning", "home", "outs", *bases, "lead"]
    fit = sw.estimate(plays.filter(is_training), episode="game", features=features, outcome="home_won")
    actual = fit.predict(plays.filter(~is_training))
    assert ((actual["value"] - actual["home_won"]) ** 2).mean() <= max_brier_score


@pytest.mark.usefixtures("short_training")
def test_hospital_billing_remaining_days(real_logs):
    events = pl.read_csv(real_logs / "hospital_billing" / "events.csv.gz", infer_schema=False)
    events = events.with_columns(pl.col("timestamp").str.to_datetime(), pl.col("case_id").rank("dense"))
    day = pl.col("timestamp").dt.epoch("s") / 86400
    columns = {
        **{name: pl.col(name).forward_fill() for name in ("casetype", "speciality", "closecode")},
        "previous": pl.col("activity").shift(),
        "age": day - day.min(),
        "gap": day.diff(),
        "event_index": pl.int_range(pl.len()),
        "weekday": pl.col("timestamp").dt.weekday(),
    }
    events = events.sort("case_id", "timestamp", maintain_order=True).select(
        "case_id",
        "timestamp",
        "activity",
        **{name: column.over("case_id") for name, column in columns.items()},
        days_left=(day.max() - day).over("case_id"),
    )
    is_held_out = pl.col("case_id") % 3 == 0
    fit = sw.estimate(events.filter(~is_held_out), features=["activity", *columns], elapsed="days")
    actual = fit.predict(events.filter(is_held_out))
    assert ((actual["value"] - actual["days_left"]) ** 2).mean() ** 0.5 <= 85


@pytest.mark.usefixtures("short_training")
def test_cdnow_lifetime_value_is_not_confident(real_logs):
    months = pl.read_parquet(real_logs / "cdnow" / "monthly.parquet")
    months = months.filter(pl.nth(0).rank("dense") % 20 == 0)
    fit = sw.estimate(
        months, "td", order="month", features="r,f", reward="spend", gamma=0.99, truncated="month = 17"
    )
    assert fit.overall["low"].item() < 223 < fit.overall["high"].item()  # The value of a BG/NBD model.
    assert (fit.table["low"] < 0.25 * fit.table["value"]).all()
