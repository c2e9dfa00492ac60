"""A lesson on Monte Carlo (MC) and TD prediction on the slippery grid, with one function per experiment.

Usage: python examples/lesson.py [--figures DIR]

The cells of the 4 x 4 grid are numbered 0 to 15, row by row. Most experiments follow the estimate of cell 13.
"""

import argparse
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl
lazy import lesson_figures

import stateworth as sw
from stateworth.methods.memory import forget, remember, step_size

GRID = sw.problem("slippery-grid")
EXACT = sw.solve(GRID)
GAMMA = GRID.gamma

CELL_COUNT = 16
GOAL = 3
PIT = 6
PIT_NEIGHBORS = (2, 5, 7, 10)
TRACKED_CELL = 13
EXAMPLE_TRAJECTORY = (TRACKED_CELL, 9, 5, 4, 0, 1, 2, GOAL)

GOAL_REWARD = 10
PIT_REWARD = -20
STEP_REWARD = -1

MC = "mc"
TD = "td:step=n^-0.7"  # n is the number of updates of the state.

# The size of the comparison over all cells.
RUN_COUNT = 100
EPISODE_COUNT = 6000

# The transitions of the policy that is being evaluated.
TRANSITIONS = GRID.table.join(EXACT.policy.select("state", "action"), on=["state", "action"])


def build_model() -> tuple[np.ndarray, np.ndarray]:
    """Return the policy's transition matrix P[S, S_next], and the reward for entering each cell."""
    probabilities = np.zeros((CELL_COUNT, CELL_COUNT))
    entry_rewards = np.zeros(CELL_COUNT)
    for row in TRANSITIONS.iter_rows(named=True):
        probabilities[row["state"], row["next_state"]] += row["probability"]
        entry_rewards[row["next_state"]] = row["reward"]
    return probabilities, entry_rewards


P, ENTRY_REWARDS = build_model()


# Variants of TD(0). `sw.compare` accepts such a function as a method, and calls it on every step.


def expected_td_near_pit(V, S, R, S_next, discount, alpha):
    """Apply TD(0), but use the model's expected target in the cells next to the pit."""
    if S in PIT_NEIGHBORS:
        target = 0.0
        for cell in range(CELL_COUNT):
            target += P[S, cell] * (ENTRY_REWARDS[cell] + GAMMA * V[cell])
    else:
        target = R + discount * V[S_next]
    V[S] += alpha * (target - V[S])


def backward_td(V, S, R, S_next, discount, ended, memory):
    """Apply the TD(0) updates of an episode at its end, from the last step to the first."""
    T = remember(memory, S, R)
    if ended:
        for t in range(T - 1, -1, -1):
            S = memory.states[t]
            V[S] += step_size(memory, S) * (memory.rewards[t] + discount * V[S_next] - V[S])
            S_next = S
            discount = memory.gamma
        forget(memory, T)


def two_phase_td(V, S, R, S_next, discount, ended, memory):
    """Apply TD(0) with the step size n^-0.7 for the first 1,000 episodes, and 1/n after that."""
    visit_counts = memory.table
    episode_count = memory.numbers[0]
    visit_counts[S] += 1
    alpha = visit_counts[S] ** -0.7 if episode_count < 1000 else 1 / visit_counts[S]
    V[S] += alpha * (R + discount * V[S_next] - V[S])
    if ended:
        memory.numbers[0] = episode_count + 1


# Helpers


def print_table(title: str, table: pl.DataFrame, decimals: int = 2) -> None:
    """Print `title`, and all of `table` with no borders."""
    with pl.Config(
        tbl_formatting="NOTHING",
        tbl_rows=-1,
        tbl_cols=-1,
        tbl_width_chars=200,
        fmt_str_lengths=60,
        float_precision=decimals,
        tbl_cell_numeric_alignment="RIGHT",
        tbl_hide_column_data_types=True,
        tbl_hide_dataframe_shape=True,
    ):
        print(f"\n{title}\n{table}")


def pivot_by_method(table: pl.DataFrame, columns: str, values: str) -> pl.DataFrame:
    """Return the column `values` with a row for each method, and a column for each value of `columns`."""
    return table.pivot(columns, index="method", values=values)


def compare_at_tracked_cell(
    methods: list, checkpoints: list[int], problem: sw.Problem = GRID
) -> pl.DataFrame:
    """Return the distribution of each method's estimate of the tracked cell, over 1,000 runs."""
    study = sw.compare(problem, methods, runs=1000, at=checkpoints, by_state=True)
    return study.table.filter(state=TRACKED_CELL)


def isolate_reward(reward: float) -> sw.Problem:
    """Return the grid with every reward other than `reward` replaced by 0."""
    isolated = pl.when(pl.col("reward") == reward).then("reward").otherwise(0)
    return sw.problem(TRANSITIONS.with_columns(isolated), gamma=GAMMA)


# Experiments


def learn_from_one_episode() -> dict[str, dict[int, float]]:
    """Apply MC and TD to one episode, with initial values of 0 and a step size of 1.

    MC updates every cell with the return. TD moves the goal's reward back by only one cell on each pass.

    Returns:
        For each method, its estimate of each cell.
    """
    trajectory = list(EXAMPLE_TRAJECTORY)
    cells = trajectory[:-1]
    rewards = ENTRY_REWARDS[trajectory[1:]]

    estimates = {}
    for name, method, pass_count in [("MC", MC, 1), ("TD", "td:step=1", 1), ("TD twice", "td:step=1", 2)]:
        learner = sw.method(method).learner(gamma=GAMMA)
        for _ in range(pass_count):
            for S, S_next in pairwise(trajectory):
                learner.update(S, ENTRY_REWARDS[S_next], S_next, terminated=S_next == GOAL)
        estimates[name] = learner.values

    # The discounted sum of the TD errors equals the MC error G - V(S): Sutton and Barto, equation 6.6.
    td_errors = sw.td_errors(rewards, np.zeros(len(cells)), GAMMA)
    columns = {
        "cell": cells,
        "reward": rewards,
        **{name: [V[cell] for cell in cells] for name, V in estimates.items()},
        "TD error": td_errors,
        "discounted sum of TD errors": sw.returns(td_errors, GAMMA),
    }
    print_table("Estimates after one episode", pl.DataFrame(columns))
    return estimates


def measure_revisits() -> None:
    """Measure how often an episode revisits a cell. Only then do first-visit and every-visit MC differ."""
    steps = sw.simulate(GRID, episodes=40_000, seed=1).table
    episodes = steps.group_by("episode").agg(has_revisit=pl.col("state").n_unique() < pl.len())
    print(f"\nFraction of episodes that revisit a cell: {episodes['has_revisit'].mean():.3f}")


def sample_mc_targets() -> np.ndarray:
    """Sample and summarize MC's target at the tracked cell, which is the return G."""
    steps = sw.simulate(GRID, episodes=50_000, start=TRACKED_CELL, seed=3).table
    episodes = steps.group_by("episode").agg(
        G=(pl.col("reward") * GAMMA ** pl.col("step")).sum(),
        ends_in_pit=pl.col("next_state").last() == PIT,
    )
    G = episodes["G"].to_numpy()
    print(
        f"\nReturns from cell {TRACKED_CELL}: mean {G.mean():.2f}, standard deviation {G.std():.2f}, "
        f"range {G.min():.2f} to {G.max():.2f}"
    )
    bin_counts, _ = np.histogram(G, bins=range(-19, 5))
    print("Fraction in each unit bin from -19 to 4:", *(bin_counts / len(G)).round(3))

    by_ending = episodes.group_by("ends_in_pit").agg(
        fraction=pl.len() / len(G), mean_return=pl.col("G").mean()
    )
    print_table("Returns by terminal state", by_ending.sort("ends_in_pit"), decimals=3)
    return G


def compute_td_targets() -> pl.DataFrame:
    """Compute the distribution of TD's target R + gamma * V(S') at the tracked cell, with the exact V."""
    outcomes = TRANSITIONS.filter(state=TRACKED_CELL).join(
        EXACT.table, left_on="next_state", right_on="state"
    )
    targets = outcomes.select("next_state", "probability", target=pl.col("reward") + GAMMA * pl.col("value"))
    print_table(f"TD targets from cell {TRACKED_CELL}, given the exact values", targets.sort("next_state"))
    return targets


def compare_sampling_distributions() -> pl.DataFrame:
    """Compare the distributions of the MC and TD estimates of the tracked cell across runs."""
    table = compare_at_tracked_cell([MC, TD], [10, 20, 50, 100, 200, 500, 1000])
    summary = table.select("method", "episodes", "mean", "sd", "p10", "p90", "unvisited")
    print_table(f"V({TRACKED_CELL}) over 1,000 runs", summary, decimals=3)
    return table


def locate_td_variance() -> None:
    """Show that TD's variance at the tracked cell is propagated from the cells next to the pit."""
    table = compare_at_tracked_cell([TD, expected_td_near_pit], [100])
    title = f"V({TRACKED_CELL}) at 100 episodes, with and without sampling error next to the pit"
    print_table(title, table.select("method", "mean", "sd"))


def explain_td_bias() -> None:
    """Show why TD's early estimates of the tracked cell are too low.

    Bootstrapping propagates a reward by one cell per update, so the negative rewards of the steps and the pit
    reach the tracked cell before the goal's reward does. Exact dynamic programming shows the same undershoot.
    """
    values_by_sweep = [
        sw.solve(GRID, sweeps=sweep_count).table.filter(state=TRACKED_CELL)["value"].item()
        for sweep_count in range(1, 13)
    ]
    print(f"\nV({TRACKED_CELL}) after each of 12 exact sweeps:", *np.round(values_by_sweep, 2))

    variants = {
        "all rewards": (GRID, TD),
        "goal reward only": (isolate_reward(GOAL_REWARD), TD),
        "pit reward only": (isolate_reward(PIT_REWARD), TD),
        "step reward only": (isolate_reward(STEP_REWARD), TD),
        "exact initial values": (GRID, sw.TD(initial=EXACT)),
        "initial values of 100": (GRID, sw.TD(initial=100)),
        "backward updates": (GRID, backward_td),
    }
    checkpoints = [10, 20, 50, 100, 200, 500]
    table = pl.concat(
        compare_at_tracked_cell([method], checkpoints, problem).with_columns(method=pl.lit(name))
        for name, (problem, method) in variants.items()
    )
    table = table.with_columns(bias=pl.col("mean") - pl.col("exact"))
    bias = pivot_by_method(table, columns="episodes", values="bias")
    reference_columns = table.filter(episodes=50).select("exact", sd_at_50="sd")
    print_table(f"Bias of TD at cell {TRACKED_CELL}, by episode count", bias.hstack(reference_columns))


def compare_over_all_cells() -> sw.Study:
    """Compare MC and TD, with several step sizes, by their RMS error over the non-terminal cells."""
    methods = [
        MC,
        "mc:visits=every",
        *(f"td:step=n^-{exponent}" for exponent in (0.5, 0.7, 0.85, 1)),
        "mc:step=0.05",
        "td:step=0.05",
        two_phase_td,
    ]
    checkpoints = [10, 20, 50, 100, 200, 500, 1000, 2000, 4000, EPISODE_COUNT]
    study = sw.compare(GRID, methods, runs=RUN_COUNT, at=checkpoints, keep_runs=True)

    errors = pivot_by_method(study.table, columns="episodes", values="rms")
    print_table(
        f"RMS error over the 14 cells, mean of {RUN_COUNT} runs, by episode count", errors, decimals=3
    )
    final = study.table.filter(episodes=EPISODE_COUNT).select("method", "bias", "sd")
    print_table(f"Bias and standard deviation at {EPISODE_COUNT:,} episodes", final, decimals=3)
    return study


def compare_variances(study: sw.Study) -> None:
    """Compare the variances of MC and TD across the runs of `study`, in total and for each cell."""
    mc = study.by_state.filter(method=MC)
    td = study.by_state.filter(method=TD)
    paired = td.with_columns(mc_sd=mc["sd"], sd_ratio=td["sd"] / mc["sd"])

    variance_ratio = (pl.col("sd") ** 2).sum() / (pl.col("mc_sd") ** 2).sum()
    totals = paired.group_by("method", "episodes").agg(variance_ratio=variance_ratio).sort("episodes")
    print_table(
        "Ratio of TD's variance to MC's, by episode count",
        pivot_by_method(totals, columns="episodes", values="variance_ratio"),
    )
    late = paired.filter(pl.col("episodes").is_in([1000, EPISODE_COUNT]))
    print_table(
        "Ratio of TD's standard deviation to MC's, by cell",
        late.pivot("state", index="episodes", values="sd_ratio"),
    )

    # Mean squared error = bias^2 + variance. The column "sd" has Bessel's correction, which is removed here.
    variance = pl.col("sd") ** 2 * (RUN_COUNT - 1) / RUN_COUNT
    mean_squared_error = (pl.col("mean") - pl.col("exact")) ** 2 + variance
    final = pl.concat([mc, td]).filter(episodes=EPISODE_COUNT).with_columns(rms=mean_squared_error.sqrt())
    print_table(
        f"RMS error at {EPISODE_COUNT:,} episodes, by cell",
        pivot_by_method(final, columns="state", values="rms"),
    )


def compare_final_step_sizes(cell: int) -> None:
    """Compare the step sizes of MC and TD at `cell` after the last episode. A larger one adds variance."""
    visits = sw.simulate(GRID, episodes=RUN_COUNT * EPISODE_COUNT).table.filter(state=cell)
    mc_update_count = visits["episode"].n_unique() / RUN_COUNT  # First-visit MC updates once per episode.
    td_update_count = visits.height / RUN_COUNT
    print(f"\nCell {cell} at {EPISODE_COUNT:,} episodes:")
    print(f"MC has made {mc_update_count:.0f} updates, and its step size is {1 / mc_update_count:.5f}.")
    print(f"TD has made {td_update_count:.0f} updates, and its step size is {td_update_count**-0.7:.5f}.")


def replay_median_run(study: sw.Study) -> pl.DataFrame:
    """Return the estimates of the run of `study` in which MC has its median error at 1,000 episodes."""
    runs_by_error = study.runs.filter(method=MC, episodes=1000).sort("rms")["run"]
    run_index = runs_by_error[RUN_COUNT // 2]
    single_run = range(run_index, run_index + 1)
    table = sw.compare(GRID, [MC, TD], runs=single_run, at=[100, 1000, EPISODE_COUNT], by_state=True).table
    estimates = table.pivot("state", index=["method", "episodes"], values="mean")
    print_table(f"Estimates of the median run (number {run_index}), by cell", estimates, decimals=1)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--figures", type=Path, metavar="DIR", help="also save the six figures in DIR")
    output_directory = parser.parse_args().figures

    one_episode_estimates = learn_from_one_episode()
    measure_revisits()
    print_table("Exact values, and the standard deviations of the targets", EXACT.table)
    mc_targets = sample_mc_targets()
    td_targets = compute_td_targets()
    sampling_distributions = compare_sampling_distributions()
    locate_td_variance()
    explain_td_bias()
    study = compare_over_all_cells()
    compare_variances(study)
    compare_final_step_sizes(cell=2)
    median_run = replay_median_run(study)

    if output_directory is not None:
        lesson_figures.save_figures(
            output_directory,
            exact=EXACT,
            trajectory=EXAMPLE_TRAJECTORY,
            one_episode_estimates=one_episode_estimates,
            mc_targets=mc_targets,
            td_targets=td_targets,
            sampling_distributions=sampling_distributions,
            study=study,
            median_run=median_run,
        )


if __name__ == "__main__":
    main()
