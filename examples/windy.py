"""Sutton and Barto, example 6.5: Sarsa in the windy gridworld."""

import polars as pl
from plotting import report_curves

import stateworth as sw

VARIANTS = {
    "four moves": "windy",
    "king's moves": "windy:king=true",
    "king's moves and stochastic wind": "windy:king=true,stochastic=true",
}
CHECKPOINT_INTERVAL = 10  # in episodes
CHECKPOINTS = range(CHECKPOINT_INTERVAL, 201, CHECKPOINT_INTERVAL)

curves = []
for variant, problem in VARIANTS.items():
    # Every step has a reward of -1, so the length of an episode is the negative of its return.
    optimal_length = -sw.solve(problem, optimal=True).overall["value"].item()
    print(f"With {variant}, the optimal policy takes {optimal_length:.2f} steps.")

    study = sw.compare(problem, "sarsa:step=0.5,epsilon=0.1", runs=200, at=CHECKPOINTS)
    # The column "return" is the mean over the episodes since the previous checkpoint.
    cumulative_steps = -CHECKPOINT_INTERVAL * pl.col("return").cum_sum()
    curves.append(study.table.select("episodes", variant=pl.lit(variant), steps=cumulative_steps))

report_curves(pl.concat(curves), title="Cumulative steps, by episode", x="episodes", y="steps", by="variant")
