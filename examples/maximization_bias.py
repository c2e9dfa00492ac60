"""Sutton and Barto, figure 6.5: Q-learning has maximization bias, and Double Q-learning does not.

In state A, "left" is the worse action. It leads to many actions with noisy rewards, and the maximum of their
estimates is biased upward. An optimal epsilon-greedy policy takes "left" with probability 0.05.
"""

from plotting import report_curves

import stateworth as sw

study = sw.compare(
    "maximization-bias", ["q-learning", "double-q"], runs=10_000, at=range(1, 301), by_action=True
)
report_curves(
    study.table.filter(state="A", action="left"),
    title="Frequency of the worse action (optimal: 0.05)",
    x="episodes",
    y="share",
    by="method",
    ylim=(0, 1),
)
