"""Sutton and Barto, example 6.6: cliff walking.

Q-learning learns the shortest path, along the edge of the cliff. Sarsa learns a safer path, so it has the
higher return while both are exploring.
"""

from plotting import report_curves

import stateworth as sw

EPISODE_COUNT = 500

checkpoints = range(20, EPISODE_COUNT + 1, 20)
study = sw.compare("cliff", ["sarsa:step=0.5", "q-learning:step=0.5"], runs=1000, at=checkpoints)
report_curves(
    study.table,
    title="Return per episode on the cliff",
    x="episodes",
    y="return",
    by="method",
    ylim=(-100, 0),
)

final_results = study.table.filter(episodes=EPISODE_COUNT)
for method, value, never_ends in final_results.select("method", "greedy_value", "never_ends").rows():
    if never_ends:
        print(f"The greedy policy of {method} never reaches the goal in {never_ends} runs.")
    else:
        print(f"The greedy policy of {method} has an expected return of {value:.1f}.")
