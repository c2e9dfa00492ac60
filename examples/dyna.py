"""Sutton and Barto, figure 8.2: planning with a learned model finds the path through a maze sooner.

The shortest path has 14 steps. The first episode is a random walk for every method, so it is omitted.
"""

from plotting import report_curves

import stateworth as sw

study = sw.compare("dyna-maze", ["dyna-q:planning=0|5|50", "prioritized-sweeping"], runs=30, at=range(1, 51))
report_curves(
    study.curves.filter(study.curves["episodes"] > 1),
    title="Steps per episode in the Dyna maze",
    x="episodes",
    y="episode_length",
    by="method",
)
