"""Construction of logs, and access to results, for the tests of this directory."""

import numpy as np
import polars as pl
from reference.estimators import Step

NORMAL_QUANTILE = 1.96  # for a two-sided 95% interval
BATCH_METHODS = ["mc", "batch-mc", "batch-td"]
METHODS_WITH_INTERVALS = [*BATCH_METHODS, "auto"]


def sample_episodes(
    seed, episode_count=200, state_count=5, termination_probability=0.3, truncation_probability=0.0
):
    """Return episodes of a random Markov reward process. Both probabilities apply after each step."""
    rng = np.random.default_rng(seed)
    transition_matrix = rng.dirichlet(np.ones(state_count), state_count)
    mean_rewards = rng.normal(size=state_count)
    episodes = []
    for _ in range(episode_count):
        state = int(rng.integers(state_count))
        episode = []
        while True:
            is_terminal = rng.random() < termination_probability
            next_state = None if is_terminal else int(rng.choice(state_count, p=transition_matrix[state]))
            episode.append(Step(state, float(mean_rewards[state] + rng.normal()), next_state))
            if is_terminal or rng.random() < truncation_probability:
                break
            state = next_state
        episodes.append(episode)
    return episodes


def build_log(episodes):
    """Return a table with one row for each `Step` of `episodes`."""
    rows = [
        (episode_index, step_index, step.state, step.reward, step.next_state, step.next_state is None)
        for episode_index, episode in enumerate(episodes)
        for step_index, step in enumerate(episode)
    ]
    columns = ["episode", "step", "state", "reward", "next_state", "terminated"]
    log = pl.DataFrame(rows, columns, orient="row", infer_schema_length=None)
    return log.with_columns(pl.col("next_state").fill_null(pl.col("state")))


def build_subscriptions(lengths, time_limit):
    """Return one episode per element of `lengths`, with a reward of 1 per step, truncated at `time_limit`."""
    observed_lengths = np.minimum(lengths, time_limit)
    episode = np.repeat(np.arange(len(lengths)), observed_lengths)
    step = np.arange(len(episode)) - (observed_lengths.cumsum() - observed_lengths)[episode]
    columns = {"episode": episode, "step": step, "terminated": step == lengths[episode] - 1}
    return pl.DataFrame(columns | {"state": "active", "next_state": "active", "reward": 1.0})


def get_intervals(table):
    """Return the columns value, low and high of `table` as a matrix."""
    return table.select("value", "low", "high").to_numpy()


def compute_standard_errors(table):
    """Return the standard errors that the widths of the 95% intervals in `table` imply."""
    return ((table["high"] - table["low"]) / (2 * NORMAL_QUANTILE)).to_numpy()


def get_finding_kinds(result):
    return [finding.kind for finding in result.findings]
