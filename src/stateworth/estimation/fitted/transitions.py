"""The steps of a log with feature rows, their division into folds, and their lambda-returns.

A cluster is a set of episodes that may be correlated. By default, each episode is a cluster.
"""

from typing import NamedTuple

import numpy as np

from stateworth.array_types import BitsArray, BoolArray, FloatArray, IntArray
from stateworth.errors import InputError
from stateworth.runtime.jit import nonallocating_kernel
from stateworth.runtime.kernel_inputs import as_contiguous_array
from stateworth.runtime.rng import derive_run_keys, get_random_bits

FOLD_COUNT = 4
MAX_SEGMENT_LENGTH = 128

_TIME_BLOCK_COUNT = 20  # A log with fewer clusters than folds is divided into this many step ranges.
_MAX_COPY_COUNT = 1e12  # This count fits in an int64, and its sampling error is negligible.


class FeatureEpisodes(NamedTuple):
    """Whole episodes whose states are rows of a frame of features.

    Episode e consists of the steps `offsets[e]:offsets[e + 1]`, and has at least one. The return of step t is

        G[t] = reward[t] + discount[t] * G[t + 1]

    where G[t + 1] is the value of `next_row[t]` at the last step of a truncated episode. In a two-player game
    whose outcomes sum to c, a step that passes the turn has a negative discount, and c in its reward.
    """

    row: IntArray  # per step
    next_row: IntArray  # per step. For a terminated step it equals `row`.
    reward: FloatArray  # per step
    discount: FloatArray  # per step, from -1 to 1, including gamma. It is 0 for a terminated step.
    offsets: IntArray  # per episode, followed by the step count
    is_truncated: BoolArray  # per episode
    weight: FloatArray  # per episode: its positive frequency weight
    cluster_hash: BitsArray  # per episode: the hash of its cluster's id, or else of its own id
    has_clusters: bool  # If False, an episode of weight w is w independent copies.
    first_wait_row: int | None = None  # The first row that `censored_waits` added, if the log has such waits.

    @property
    def is_logged(self) -> BoolArray:
        """Whether each step starts at a row of the log, as opposed to a row that `censored_waits` added."""
        return self.row < (self.first_wait_row or np.inf)


class Transitions(NamedTuple):
    """The steps as contiguous arrays, for the functions compiled by Numba.

    A segment is a run of at most `MAX_SEGMENT_LENGTH` steps of one episode. Training samples segments, so
    that its work does not depend on the length of an episode.
    """

    row: IntArray  # per step
    next_row: IntArray  # per step
    reward: FloatArray  # per step
    discount: FloatArray  # per step
    offsets: IntArray  # per segment, followed by the step count
    is_last: BoolArray  # per segment: whether it ends its episode
    is_truncated: BoolArray  # per segment: whether its episode is truncated
    weight: FloatArray  # per segment
    cluster: IntArray  # per segment: the index of its cluster, in a random order
    fold: IntArray  # per segment
    copy_count: FloatArray  # per cluster: the number of independent copies that its weight stands for
    independent_count: float  # The number of independent observations of a return.


def build_transitions(episodes: FeatureEpisodes, row_count: int, seed: int) -> Transitions:
    """Divide `episodes` into segments, and assign each cluster to one of `FOLD_COUNT` folds.

    If there are fewer clusters than folds, ranges of consecutive steps are used as the clusters.

    Raises:
        InputError: If there are fewer steps than folds.
        IndexError: If a step refers to a row outside `range(row_count)`.
    """
    for rows in (episodes.row, episodes.next_row):
        if rows.min() < 0 or rows.max() >= row_count:
            raise IndexError(f"`row` and `next_row` must be in range({row_count}).")
    step_count, episode_count = len(episodes.row), len(episodes.weight)
    random_keys = get_random_bits(derive_run_keys(seed, range(1)), episodes.cluster_hash)
    cluster = np.unique(random_keys, return_inverse=True)[1]
    copy_count = np.ones(cluster.max() + 1)
    if not episodes.has_clusters:
        copy_count[cluster] = episodes.weight.clip(1, _MAX_COPY_COUNT)
    independent_count = float(copy_count.sum())
    uses_time_blocks = independent_count < FOLD_COUNT
    if uses_time_blocks and step_count < FOLD_COUNT:
        raise InputError(f"`features` needs at least {FOLD_COUNT} steps, but the log has {step_count}.")

    max_length = MAX_SEGMENT_LENGTH
    if uses_time_blocks:
        max_length = min(max(step_count // _TIME_BLOCK_COUNT, 1), MAX_SEGMENT_LENGTH)
    segment_counts = -(-np.diff(episodes.offsets) // max_length)
    episode = np.repeat(np.arange(episode_count), segment_counts)
    index_in_episode = np.arange(len(episode)) - (np.cumsum(segment_counts) - segment_counts)[episode]
    starts = episodes.offsets[episode] + max_length * index_in_episode
    if uses_time_blocks:
        if len(copy_count) == episode_count:  # Otherwise the episodes of a cluster are known to be dependent.
            # Returns that are 1 / (1 - gamma) steps apart share few rewards.
            independent_count = float((1 - np.abs(episodes.discount)).sum())
        cluster = np.unique(starts * _TIME_BLOCK_COUNT // step_count, return_inverse=True)[1]
        copy_count = np.ones(cluster.max() + 1)
    else:
        cluster = cluster[episode]
    return Transitions(
        row=as_contiguous_array(episodes.row, np.int32),
        next_row=as_contiguous_array(episodes.next_row, np.int32),
        reward=as_contiguous_array(episodes.reward, np.float64),
        discount=as_contiguous_array(episodes.discount, np.float64),
        offsets=np.append(starts, step_count).astype(np.int64),
        is_last=index_in_episode == segment_counts[episode] - 1,
        is_truncated=episodes.is_truncated[episode],
        weight=episodes.weight[episode].astype(float),
        cluster=cluster,
        fold=(cluster % FOLD_COUNT).astype(np.int8),
        copy_count=copy_count,
        independent_count=independent_count,
    )


def compute_training_weights(transitions: Transitions, held_out_fold: int, seed: int) -> FloatArray:
    """Return the weight of each segment outside `held_out_fold`.

    The first copy of a cluster is in the cluster's own fold, and each other copy is in a random fold. A log
    with frequency weights therefore has the same folds, in distribution, as the log with repeated episodes.
    """
    copy_count, cluster = transitions.copy_count, transitions.cluster
    other_count = np.floor(copy_count - 1).astype(np.int64)
    fold_counts = np.random.default_rng(seed).multinomial(other_count, np.full(FOLD_COUNT, 1 / FOLD_COUNT))
    own_count = (copy_count - other_count)[cluster] * (transitions.fold == held_out_fold)
    weights = transitions.weight * (
        1 - (fold_counts[cluster, held_out_fold] + own_count) / copy_count[cluster]
    )
    return weights if weights.any() else transitions.weight


def sum_by_cluster(transitions: Transitions, per_step: FloatArray | BoolArray) -> FloatArray:
    """Return the weighted sum of `per_step` over each cluster, including all of its copies."""
    return np.bincount(transitions.cluster, transitions.weight * sum_by_segment(transitions, per_step))


def repeat_for_steps(transitions: Transitions, per_segment: np.ndarray) -> np.ndarray:
    """Return the element of `per_segment` that belongs to each step."""
    return np.repeat(per_segment, np.diff(transitions.offsets))


def sum_by_segment(transitions: Transitions, per_step: FloatArray | BoolArray) -> FloatArray:
    """Return the unweighted sum of `per_step` over each segment."""
    return np.add.reduceat(per_step, transitions.offsets[:-1], dtype=float)


def compute_step_mean(transitions: Transitions, per_step: FloatArray | BoolArray) -> float:
    """Return the weighted mean of `per_step`."""
    total_weight = (transitions.weight * np.diff(transitions.offsets)).sum()
    return float((transitions.weight * sum_by_segment(transitions, per_step)).sum() / total_weight)


def write_segment_returns(
    transitions: Transitions,
    segment: int,
    values: FloatArray,
    lambda_: float,
    segment_returns: FloatArray,
    output: FloatArray,
) -> None:
    """Write the lambda-return of each step of `segment` to the start of `output`.

    G[t] = reward[t] + discount[t] * ((1 - lambda) * V(next_row[t]) + lambda * G[t + 1])

    Args:
        transitions: The steps.
        segment: The index of the segment.
        values: V for each row. Only the next rows of the segment are read.
        lambda_: The trace decay.
        segment_returns: The latest lambda-return of the first step of each segment. If the episode continues,
            the element of the following segment is read. The element of `segment` is updated.
        output: An array that is at least as long as the segment.
    """
    start, stop = transitions.offsets[segment], transitions.offsets[segment + 1]
    is_last = transitions.is_last[segment]
    G = values[transitions.next_row[stop - 1]] if is_last else segment_returns[segment + 1]
    for step in range(stop - 1, start - 1, -1):
        next_value = (1 - lambda_) * values[transitions.next_row[step]] + lambda_ * G
        G = transitions.reward[step] + transitions.discount[step] * next_value
        output[step - start] = G
    segment_returns[segment] = G


def compute_lambda_returns(transitions: Transitions, values: FloatArray, lambda_: float) -> FloatArray:
    """Return the lambda-return of every step, given the finite `values` of all rows."""
    returns = np.empty(len(transitions.row))
    _write_all_returns(transitions, values, float(lambda_), np.empty(len(transitions.is_last)), returns)
    return returns


@nonallocating_kernel
def _write_all_returns(
    transitions: Transitions,
    values: FloatArray,
    lambda_: float,
    segment_returns: FloatArray,
    returns: FloatArray,
) -> None:
    for segment in range(len(segment_returns) - 1, -1, -1):
        output = returns[transitions.offsets[segment] :]
        write_segment_returns(transitions, segment, values, lambda_, segment_returns, output)
