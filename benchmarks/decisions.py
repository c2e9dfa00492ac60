"""Timings of `improve`, off-policy evaluation and action values, on logs the size of ICU-Sepsis."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import stateworth as sw
from benchmarks.harness import Case

STATE_COUNT, ACTION_COUNT, SUCCESSOR_COUNT = 713, 25, 40
SUCCESS_PROBABILITY, FAILURE_PROBABILITY = 0.085, 0.025  # The means for one step.


def build_icu_like_problem():
    """Return a problem whose episodes last about nine steps, and terminate with reward 1 or 0.

    Its policy is concentrated on a few actions in each state.
    """
    rng = np.random.default_rng(0)
    state, action, successor_index = np.indices((STATE_COUNT, ACTION_COUNT, SUCCESSOR_COUNT)).reshape(3, -1)
    successors = np.array(
        [rng.choice(STATE_COUNT, SUCCESSOR_COUNT, replace=False) for _ in range(STATE_COUNT)]
    )
    successors[:, :2] = STATE_COUNT, STATE_COUNT + 1  # The terminal states: success and failure.
    nonterminal_probabilities = np.full(SUCCESSOR_COUNT - 2, 0.89 / (SUCCESSOR_COUNT - 2))
    mean_probabilities = np.append([SUCCESS_PROBABILITY, FAILURE_PROBABILITY], nonterminal_probabilities)
    transitions = pl.DataFrame(
        {
            "state": state,
            "action": action,
            "next_state": successors[state, successor_index],
            "reward": (successor_index == 0).astype(float),
            "probability": rng.dirichlet(80 * mean_probabilities, STATE_COUNT * ACTION_COUNT).ravel(),
        }
    )
    policy = dict(enumerate(rng.dirichlet(np.full(ACTION_COUNT, 0.15), STATE_COUNT)))
    return sw.problem(transitions, gamma=1, policy=policy)


def ensure_log_file(episode_count):
    path = Path(tempfile.gettempdir()) / f"stateworth-decisions-{episode_count}.csv"
    if not path.exists():
        sw.simulate(build_icu_like_problem(), episodes=episode_count).save(path)
    return path


def prepare_call(function_name, episode_count, **options):
    return partial(getattr(sw, function_name), ensure_log_file(episode_count), workers=1, **options)


CASES = [
    Case(
        f"{name}, {episode_count:,} ICU-like episodes",
        partial(prepare_call, function_name, episode_count, **options),
    )
    for name, function_name, options in [
        ("improve", "improve", {}),
        ("estimate --policy", "estimate", {"policy": "uniform"}),
        ("estimate --by-action", "estimate", {"by_action": True}),
    ]
    for episode_count in (20_000, 200_000)
]
