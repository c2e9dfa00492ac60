"""Sutton and Barto, figure 6.3: the return during early learning on the cliff, by step size."""

import polars as pl
from plotting import report_curves

import stateworth as sw

STEP_SIZES = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0]

# A method with a list of step sizes is a sweep: it is run once for each of them.
sweeps = [sw.ExpectedSarsa(step=STEP_SIZES), sw.Sarsa(step=STEP_SIZES), sw.QLearning(step=STEP_SIZES)]
study = sw.compare("cliff", sweeps, runs=500, at=[100])

method_name = pl.col("sweep").str.extract("^(.*):")  # The label of a sweep is "name:parameters".
table = study.sweep.select("step", pl.col("score").alias("return"), method=method_name)
report_curves(table, title="Mean return of the first 100 episodes", x="step", y="return", by="method")
