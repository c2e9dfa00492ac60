"""Sutton and Barto, figure 9.2 (right): n-step TD with 20 groups on the 1,000-state random walk."""

import numpy as np
import polars as pl
from plotting import report_curves

import stateworth as sw

sweep = sw.TD(features="aggregate", groups=20, n=[1, 2, 4, 8, 16, 64], step=np.linspace(0, 1, 21))
study = sw.compare("random-walk:states=1000,jump=100", sweep, runs=100, at=range(1, 11), sweep_score="mean")

table = study.sweep.select("step", pl.col("n").cast(pl.String), error="score")
title = "RMS error over the first 10 episodes"
report_curves(table, title=title, x="step", y="error", by="n", ylim=(0.2, 0.55))
