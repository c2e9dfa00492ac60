"""Sutton and Barto, figures 9.1 and 9.2 (left): state aggregation on the 1,000-state random walk.

Monte Carlo converges to the visit-weighted mean value of each group. TD(0) converges to a different point,
which is further from the exact values. LSTD (batch-td) solves for that point directly.
"""

import polars as pl
from plotting import report_curves

import stateworth as sw

methods = [
    sw.MonteCarlo(features="aggregate", groups=10, visits="every", label="Monte Carlo"),
    sw.TD(features="aggregate", groups=10, label="TD(0)"),
    sw.BatchTD(features="aggregate", groups=10, label="LSTD"),
]
study = sw.compare("random-walk:states=1000,jump=100", methods, runs=1, at=20_000, by_state=True)

estimates = study.table.select("method", "state", value="mean")
exact = study.table.filter(method=pl.lit("LSTD")).select(
    pl.lit("exact").alias("method"), "state", value="exact"
)
table = pl.concat([exact, estimates])
report_curves(table, title="Values with ten groups of states", x="state", y="value", by="method")
