"""Coverage of 95% intervals in two-player games. Run `python -m benchmarks.two_player [LOG_COUNT]`."""

import sys

import numpy as np
import polars as pl

import stateworth as sw
from tests.reference.two_player import (
    compute_exact_values,
    make_game,
    merge_identical_games,
    simulate_games,
)

METHODS = ("mc", "batch-td", "auto")
GAME_COUNT = 300
SCENARIOS = (
    "win flag", "zero sum with points", "truncated", "gamma 0.9", "weights", "clusters", "by", "history",
    "30 games", "rare goals",
)  # fmt: skip


def measure_coverage(scenario: str, seed: int) -> list[tuple[float, float]]:
    """Return, for each method, the covered fraction of the state values and of the overall values."""
    has_points = scenario == "zero sum with points"
    end_probability = 0.5 if scenario == "weights" else 0.15
    game = make_game(
        seed, has_win_flag=not has_points, has_points=has_points, end_probability=end_probability
    )
    if scenario == "rare goals":
        probability = game.probability.copy()
        probability[:, -3:] = end_probability * np.array([0.02, 0.98, 0])
        game = game._replace(probability=probability, outcomes=np.array([1.0, 0, -1]))
    game_count = 30 if scenario == "30 games" else GAME_COUNT
    log = simulate_games(game, game_count, seed, max_steps=5 if scenario == "truncated" else 1000)
    if scenario == "weights":
        log = merge_identical_games(log)
    if scenario == "clusters":  # The two games of a cluster are identical.
        log = log.with_columns(match="game")
        log = pl.concat([log, log.with_columns(pl.col("game") + GAME_COUNT)])
    gamma = 0.9 if scenario == "gamma 0.9" else 1.0
    V, _ = compute_exact_values(game, gamma)

    def compute_fraction(table: pl.DataFrame, exact: np.ndarray) -> float:
        return float(np.mean((table["low"].to_numpy() <= exact) & (exact <= table["high"].to_numpy())))

    fractions = []
    for method in METHODS:
        result = sw.estimate(
            log.with_columns(league=pl.col("game") % 2),
            method=method,
            player="team",
            outcome="result",
            reward="points",
            gamma=gamma,
            cluster="match" if scenario == "clusters" else None,
            by="league" if scenario == "by" else None,
            history=int(scenario == "history"),
        )
        table = result.table.drop_nulls("value")
        fractions.append(
            (compute_fraction(table, V[table["state"]]), compute_fraction(result.overall, V[:2].mean()))
        )
    return fractions


if __name__ == "__main__":
    log_count = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    print("Coverage of the states / of the overall value:", *METHODS)
    for name in SCENARIOS:
        coverage = np.mean([measure_coverage(name, seed) for seed in range(log_count)], axis=0)
        print(f"| {name} |", *(f"{states:.1%} / {overall:.1%} |" for states, overall in coverage), flush=True)
