"""Timings of self-play on one core. In the column of steps per second, a step is one training game."""

from functools import partial

import stateworth as sw
from benchmarks.commands import EXECUTABLE, prepare_cold_run, prepare_warm_run
from benchmarks.harness import Case

METHOD = "td:lambda=0.3,hidden=80"
GAME_COUNT = 200_000
COMMAND = (EXECUTABLE, "train", "backgammon", "-m", METHOD, "--episodes")


def prepare_training(game, method):
    return partial(sw.train, game, method, episodes=GAME_COUNT, evaluation_episodes=2)


CASES = [
    Case(
        f"train backgammon, 80 hidden units, {GAME_COUNT:,} games",
        partial(prepare_training, "backgammon", METHOD),
        step_count=GAME_COUNT,
        repeat_count=1,
    ),
    Case(
        "The same as a command, with 2,000 games against a random player (warm)",
        partial(prepare_warm_run, *COMMAND, str(GAME_COUNT)),
        step_count=GAME_COUNT,
        repeat_count=1,
    ),
    Case("The command with 1 training game (cold)", partial(prepare_cold_run, *COMMAND, "1"), repeat_count=0),
    Case(
        f"train tic-tac-toe, {GAME_COUNT:,} games",
        partial(prepare_training, "tic-tac-toe", None),
        step_count=GAME_COUNT,
    ),
]
