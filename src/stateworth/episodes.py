"""Episodes in columnar form, and operations on whole episodes."""

from typing import Literal, NamedTuple, get_args

import numpy as np

from stateworth.array_types import BitsArray, BoolArray, FloatArray, IntArray

type TruncationMode = Literal["continue", "drop", "end"]
TRUNCATION_MODES: tuple[TruncationMode, ...] = get_args(TruncationMode.__value__)

_PER_EPISODE_FIELDS = ("weight", "id_hash", "cluster_hash")


class Episodes(NamedTuple):
    """Whole episodes, with states and actions as integer codes.

    Episode e consists of the steps `offsets[e]:offsets[e + 1]`. Only its last step can be terminated; if that
    step is not, the episode is truncated. The `next_state` of a terminated step is an arbitrary valid code.

    In a two-player game, `reward` is that of the player to move in `state`. The other player's reward is its
    negative, plus `ParsedLog.constant_sum` if the step is terminated.
    """

    state: IntArray  # int32, per step
    reward: FloatArray  # per step
    next_state: IntArray  # int32, per step
    terminated: BoolArray  # per step
    offsets: IntArray  # int64, per episode, followed by the step count
    action: IntArray | None = None  # int32, per step
    propensity: FloatArray | None = None  # per step: the behavior policy's probability of the action
    weight: FloatArray | None = None  # per episode: its frequency weight
    id_hash: BitsArray | None = None  # per episode: a hash of its id, independent of the order of the rows
    cluster_hash: BitsArray | None = None  # per episode: a hash of its cluster id. None means no clusters.
    changes_player: BoolArray | None = None  # per step: whether the other player is to move in `next_state`
    wait: FloatArray | None = None  # per step: its duration, if some are censored and it is not the reward
    follow_up: FloatArray | None = None  # per step: the time until the export, if terminations have no time


def get_episode_weights(episodes: Episodes) -> FloatArray:
    """Return the frequency weight of each episode, which is 1 if the log has no weights."""
    return np.ones(len(episodes.offsets) - 1) if episodes.weight is None else episodes.weight


def get_truncation_mask(episodes: Episodes) -> BoolArray:
    """Return whether each episode is truncated."""
    return ~episodes.terminated[episodes.offsets[1:] - 1]


def apply_truncation_mode(episodes: Episodes, mode: TruncationMode) -> Episodes:
    """Return `episodes` with each truncated episode handled according to `mode`.

    Args:
        episodes: Not modified.
        mode: "continue" keeps a truncated episode, so that estimators bootstrap from its last `next_state`.
            "drop" removes it. "end" marks its last step as terminated.
    """
    if mode == "continue" or not (is_truncated := get_truncation_mask(episodes)).any():
        return episodes
    if mode == "drop":
        return select_episodes(episodes, ~is_truncated)
    terminated = episodes.terminated.copy()
    terminated[episodes.offsets[1:] - 1] = True
    return episodes._replace(terminated=terminated)


def select_episodes(episodes: Episodes, episode_mask: BoolArray) -> Episodes:
    """Return the episodes for which `episode_mask` is true."""
    lengths = np.diff(episodes.offsets)
    return _select_steps(episodes, np.repeat(episode_mask, lengths), lengths * episode_mask)


def drop_last_steps(episodes: Episodes, episode_mask: BoolArray) -> Episodes:
    """Remove the last step of each episode in `episode_mask`, and the episode if it has no other step."""
    step_mask = np.ones(len(episodes.state), bool)
    step_mask[episodes.offsets[1:] - 1] = ~episode_mask
    return _select_steps(episodes, step_mask, np.diff(episodes.offsets) - episode_mask)


def _select_steps(episodes: Episodes, step_mask: BoolArray, lengths: IntArray) -> Episodes:
    """Return the steps in `step_mask`. `lengths` is the number of those steps in each episode."""
    episode_mask = lengths > 0
    columns = {
        name: column[episode_mask if name in _PER_EPISODE_FIELDS else step_mask]
        for name, column in episodes._asdict().items()
        if column is not None and name != "offsets"
    }
    return Episodes(offsets=np.concatenate([[0], np.cumsum(lengths[episode_mask])]), **columns)
