"""Timings of `predict` on a table in memory, against the Polars join that an analyst would write."""

from functools import partial

import numpy as np
import polars as pl

import stateworth as sw
from benchmarks.harness import Case

ROW_COUNT = 10_000_000
EPISODES_PER_STATE = 3


def build_inputs(state_count, has_text_labels):
    """Return an estimate from one-step episodes, and rows with an id and a random state."""
    rng, episode_count = np.random.default_rng(0), EPISODES_PER_STATE * state_count
    log = pl.DataFrame({"episode": np.arange(episode_count), "reward": rng.normal(size=episode_count)})
    log = log.with_columns(state=pl.col("episode") % state_count)
    rows = pl.DataFrame({"id": np.arange(ROW_COUNT), "state": rng.integers(state_count, size=ROW_COUNT)})
    if has_text_labels:
        log, rows = (frame.with_columns(state=pl.format("page {}", "state")) for frame in (log, rows))
    return sw.estimate(log), rows


def prepare_predict(state_count, has_text_labels):
    estimate, rows = build_inputs(state_count, has_text_labels)
    return partial(estimate.predict, rows)


def prepare_join(state_count, has_text_labels):
    estimate, rows = build_inputs(state_count, has_text_labels)
    values = estimate.table.select("state", "value", "low", "high")
    return partial(rows.join, values, on="state", how="left", maintain_order="left")


CASES = [
    Case(
        f"predict, 10M rows, {state_count:,} {'text' if has_text_labels else 'integer'} states",
        partial(prepare_predict, state_count, has_text_labels),
        {"Polars join": partial(prepare_join, state_count, has_text_labels)},
        step_count=ROW_COUNT,
    )
    for state_count, has_text_labels in [(1_000, False), (1_000, True), (100_000, True)]
]
