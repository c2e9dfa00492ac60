"""Sutton and Barto, figure 10.1: the cost-to-go, -max_a q(s, a), during one run on Mountain Car."""

import matplotlib.pyplot as plt
import numpy as np
from plotting import parse_output_directory

import stateworth as sw

METHOD = "sarsa:features=tiles,tilings=8,tiles=8,step=0.3,epsilon=0,anneal=false"
BUDGETS = [("steps", 428), ("episodes", 12), ("episodes", 104), ("episodes", 1000), ("episodes", 9000)]

positions, velocities = np.meshgrid(np.linspace(-1.2, 0.5, 50), np.linspace(-0.07, 0.07, 50))
states = np.column_stack([positions.ravel(), velocities.ravel()])
# A discount below 1 stops `train` from repeating a run whose greedy policy does not reach the goal yet.
problem = sw.problem("mountain-car", gamma=1 - 1e-9)

figure = plt.figure(figsize=(12, 7), layout="constrained")
for index, (unit, count) in enumerate(BUDGETS, start=1):
    # With the same seed and no annealing, each run continues the previous run.
    policy = sw.train(problem, METHOD, **{unit: count})
    costs = -policy.predict(states)["value"].to_numpy().reshape(positions.shape)
    statistics = f"minimum {costs.min():.1f}, mean {costs.mean():.1f}, maximum {costs.max():.1f}"
    print(f"Cost-to-go after {count:,} {unit}: {statistics}")
    ax = figure.add_subplot(2, 3, index, projection="3d")
    ax.plot_surface(positions, velocities, costs, cmap="viridis")
    ax.set(title=f"After {count:,} {unit}", xlabel="position", ylabel="velocity", yticks=[-0.07, 0, 0.07])

if output_directory := parse_output_directory():
    output_directory.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_directory / "mountain_car_values.png", dpi=120)
