"""A constant step size tracks a problem that changes, and the step size 1/n does not (section 2.5).

After 1,000 episodes, the grid becomes three times as slippery. The step size 1/n gives every episode the same
weight, so it is more accurate before the change, but still averages the outdated episodes after it.
"""

from plotting import report_curves

import stateworth as sw

study = sw.compare(
    "slippery-grid:slip=0.2",
    ["mc:step=1/n", "mc:step=0.05", "td:step=0.05"],
    changes={1000: "slippery-grid:slip=0.6"},
    runs=200,
    at=range(100, 3001, 100),
)
report_curves(study.table, title="RMS error before and after a change", x="episodes", y="rms", by="method")
