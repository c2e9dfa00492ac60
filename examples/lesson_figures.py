"""The six figures of lesson.py. Each function plots the result of one of its experiments."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import polars as pl
from matplotlib.figure import Figure

import stateworth as sw

METHOD_NAMES = {"mc": "Monte Carlo", "td:step=n^-0.7": "TD"}
LINE_STYLE_BY_STEP_EXPONENT = {  # Colors of the Okabe-Ito palette.
    0.5: {"color": "#0072b2", "marker": "o"},
    0.7: {"color": "#d55e00", "marker": "s"},
    0.85: {"color": "#009e73", "marker": "^"},
    1: {"color": "#cc79a7", "marker": "D"},
}
PATH_ARROW_STYLE = {"arrowstyle": "simple", "facecolor": "white", "edgecolor": "black", "linewidth": 0.6}
REFERENCE_LINE_STYLE = {"color": "0.3", "linestyle": ":"}


def plot_one_episode(
    exact: sw.Solution, trajectory: Sequence[int], estimates: dict[str, dict[int, float]]
) -> Figure:
    """Plot each method's `estimates` on the grid of `exact`, with an arrow for each step of `trajectory`."""
    column_count = len(exact.layout.rows[0])
    centers = [np.array([cell % column_count, cell // column_count]) for cell in trajectory]
    figure, axes = plt.subplots(1, len(estimates), figsize=(10, 3.6), layout="constrained")
    for ax, (name, V) in zip(axes, estimates.items(), strict=True):
        image = sw.draw_grid(ax, exact.layout, V, limits=(-10, 10), key=None)
        ax.set_title(name)
        for center, next_center in pairwise(centers):
            # The arrow spans only the border between the cells, so that it covers no estimate.
            move = next_center - center
            ax.annotate("", center + 0.72 * move, center + 0.28 * move, arrowprops=PATH_ARROW_STYLE)
    figure.colorbar(image, ax=axes, label="estimate")
    figure.suptitle("One episode from cell 13, with a step size of 1")
    return figure


def plot_target_distributions(exact_value: float, mc_targets: np.ndarray, td_targets: pl.DataFrame) -> Figure:
    """Plot the distributions of the MC and TD targets at cell 13, with a line at its `exact_value`."""
    figure, axes = plt.subplots(3, 1, figsize=(7, 5.5), layout="constrained", sharex=True)
    mc_ax, exact_td_ax, initial_td_ax = axes

    probabilities = np.full(len(mc_targets), 1 / len(mc_targets))
    mc_ax.hist(mc_targets, bins=np.arange(-19, 4.1, 0.5), weights=probabilities)
    mc_ax.set_title("Monte Carlo target (the return)")
    exact_td_ax.bar(td_targets["target"], td_targets["probability"], width=0.15, color="C1")
    exact_td_ax.set_title("TD target, given the exact values")
    # While all estimates are 0, the TD target is always the step's reward of -1.
    initial_td_ax.bar([-1], [1], width=0.15, color="C1")
    initial_td_ax.set(title="TD target, given estimates of 0", xlabel="target at cell 13")

    for ax in axes:
        ax.axvline(exact_value, label="exact value", **REFERENCE_LINE_STYLE)
        ax.set_ylabel("probability")
    mc_ax.legend()
    return figure


def plot_sampling_distributions(exact_value: float, table: pl.DataFrame) -> Figure:
    """Plot the mean and the 10th to 90th percentiles of the estimates of cell 13 in `table`."""
    figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
    for method, name in METHOD_NAMES.items():
        rows = table.filter(method=method)
        ax.plot(rows["episodes"], rows["mean"], marker="o", label=name)
        ax.fill_between(rows["episodes"], rows["p10"], rows["p90"], alpha=0.2)
    ax.axhline(exact_value, label="exact value", **REFERENCE_LINE_STYLE)
    ax.set(
        xscale="log",
        xlabel="episodes",
        ylabel="V(13)",
        title="Cell 13: the mean and middle 80% of 1,000 runs",
    )
    ax.legend()
    return figure


def plot_error_ratios(study: sw.Study) -> Figure:
    """Plot the ratio of TD's RMS error to Monte Carlo's in `study`, for each step-size schedule."""
    figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
    mc = study.curves.filter(method="mc")
    for exponent, line_style in LINE_STYLE_BY_STEP_EXPONENT.items():
        td = study.curves.filter(method=f"td:step=n^-{exponent}")
        ax.plot(mc["episodes"], td["rms"] / mc["rms"], label=f"step size n^-{exponent}", **line_style)
    ax.axhline(1, **REFERENCE_LINE_STYLE)
    ax.set(
        xscale="log",
        xlabel="episodes",
        ylabel="RMS error of TD / RMS error of Monte Carlo",
        title="Ratio of RMS errors: below 1, TD is more accurate",
    )
    ax.legend()
    return figure


def plot_median_run(exact: sw.Solution, table: pl.DataFrame) -> Figure:
    """Plot the estimates in `table` on the grid of `exact`, for each method and checkpoint."""
    figure, axes = plt.subplots(2, 3, figsize=(10, 6.6), layout="constrained")
    snapshots = table.partition_by("method", "episodes", as_dict=True)
    for ax, ((method, episode_count), rows) in zip(axes.flat, snapshots.items(), strict=True):
        V = dict(rows.select("state", "mean").rows())
        image = sw.draw_grid(ax, exact.layout, V, limits=(-8, 8), key=None)
        ax.set_title(f"{METHOD_NAMES[method]}, {episode_count:,} episodes")
    figure.colorbar(image, ax=axes, label="estimate")
    return figure


def save_figures(
    output_directory: Path,
    *,
    exact: sw.Solution,
    trajectory: Sequence[int],
    one_episode_estimates: dict[str, dict[int, float]],
    mc_targets: np.ndarray,
    td_targets: pl.DataFrame,
    sampling_distributions: pl.DataFrame,
    study: sw.Study,
    median_run: pl.DataFrame,
) -> None:
    """Save the six figures as PNG files in `output_directory`. The keywords are the lesson's results."""
    plt.style.use("tableau-colorblind10")
    output_directory.mkdir(parents=True, exist_ok=True)
    exact.save(output_directory / "1-exact-values.png")

    exact_value = sampling_distributions["exact"][0]
    figures = {
        "2-one-episode": plot_one_episode(exact, trajectory, one_episode_estimates),
        "3-targets": plot_target_distributions(exact_value, mc_targets, td_targets),
        "4-cell-13": plot_sampling_distributions(exact_value, sampling_distributions),
        "5-error-ratio": plot_error_ratios(study),
        "6-typical-run": plot_median_run(exact, median_run),
    }
    for name, figure in figures.items():
        figure.savefig(output_directory / f"{name}.png", dpi=120)
