"""Sutton and Barto, figure 10.2: learning curves of semi-gradient Sarsa with tile coding on Mountain Car."""

from plotting import report_curves

import stateworth as sw

# `step` is divided by the number of tilings, so these are the book's step sizes 0.1/8, 0.2/8 and 0.5/8.
sweep = sw.Sarsa(features="tiles", tilings=8, tiles=8, epsilon=0, step=[0.1, 0.2, 0.5], label="sarsa")
study = sw.compare("mountain-car", sweep, runs=30, at=range(5, 501, 5))
report_curves(
    study.curves,
    title="Steps per episode on Mountain Car",
    x="episodes",
    y="episode_length",
    by="method",
    ylim=(100, 1000),
)
