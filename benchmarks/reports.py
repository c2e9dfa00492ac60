"""Timings of HTML reports on 100,000 states."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import stateworth as sw
from benchmarks.harness import Case

STATE_COUNT = 100_000


def build_estimate():
    """Return an estimate with text labels, from five one-step episodes for each state."""
    rng, episode_count = np.random.default_rng(0), 5 * STATE_COUNT
    log = pl.DataFrame({"episode": np.arange(episode_count), "reward": rng.normal(size=episode_count)})
    return sw.estimate(log.with_columns(state=pl.format("page {}", pl.col("episode") % STATE_COUNT)))


def build_grid_solution():
    return sw.solve(f"slippery-grid:size={int(STATE_COUNT**0.5) + 1}", optimal=True)


def prepare_report(build_result):
    return partial(build_result().save, Path(tempfile.gettempdir()) / "stateworth-benchmark.html")


CASES = [
    Case("HTML report, estimate of 100,000 states", partial(prepare_report, build_estimate)),
    Case("HTML report, grid of 100,000 states", partial(prepare_report, build_grid_solution)),
]
