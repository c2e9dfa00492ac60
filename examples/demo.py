"""Compare Monte Carlo with TD on a small slippery grid, by their errors from the exact values."""

import stateworth as sw

METHOD_NAMES = {
    "mc": "Monte Carlo",
    "td:step=n^-0.7": "TD, step n^-0.7",
    "td:step=n^-0.85": "TD, step n^-0.85",
    "td:step=n^-0.5,average=true": "TD, averaged",
}
CHECKPOINTS = [10, 100, 1000, 6000]
RUN_COUNT = 1000

print("An agent follows these arrows, and slips sideways on one move in five.")
print("The reward is -1 for a move, +10 for reaching the goal G and -20 for falling into the pit P.\n")
print(sw.solve("slippery-grid"))

print(
    "\nFour methods estimate those values from episodes alone. (The first run compiles them.)\n", flush=True
)
study = sw.compare("slippery-grid", list(METHOD_NAMES), runs=RUN_COUNT, at=CHECKPOINTS)

print(f"Root-mean-square error of the estimates, averaged over {RUN_COUNT:,} runs. Lower is better.\n")
print(f"{'Episodes':20}", *(f"{episode_count:7,}" for episode_count in CHECKPOINTS))
for method, name in METHOD_NAMES.items():
    errors = study.table.filter(method=method)["rms"]
    print(f"{name:20}", *(f"{error:7.3f}" for error in errors))

print("\nTD bootstraps: it learns from its own estimate of the next cell, which lowers its early error.")
print("Its later error depends on its step size, and averaging its estimates gives the lowest error here.")
