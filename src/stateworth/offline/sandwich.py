"""Sandwich variances, for a log with clusters or with propensity weights.

The variances of `target_variance` assume that the TD errors are uncorrelated, and that their size does not
depend on their weight. The sandwich variance of a sum over steps assumes neither. It is the sum of the
squared totals of the independent *units*: the clusters or, in a log without clusters, the episodes.

Each unit adds its total, with a random sign, to one column of a CountSketch. The squared norm of a row then
estimates the variance of that row's sum, and this also holds for any linear combination of rows.
"""

import operator
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from stateworth.array_types import FloatArray, IntArray
from stateworth.episodes import Episodes, TruncationMode
from stateworth.logs.dataset import IndexedPartitions
from stateworth.numerics.arrays import divide_or_default, dot_rows
from stateworth.offline.calibration import MAX_PROBE_COUNT, MIN_PROBE_COUNT, PROBE_MATRIX_ENTRY_COUNT
from stateworth.offline.dataset import OfflineDataset
from stateworth.offline.folds import assign_folds, derive_unit_keys
from stateworth.offline.propensity_weights import PropensityWeighting
from stateworth.offline.steps import encode_transitions, iter_episodes
from stateworth.runtime.rng import get_random_bits

_BYTES_PER_CELL = 8
_MIN_CORRECTED_UNIT_COUNT = 2  # The small-sample correction m / (m - 1) is infinite for one unit.


class LinearTerms(NamedTuple):
    """What a step, and the start of an episode, add to a sum. A step adds `scale` * reward + `shift`."""

    scale: FloatArray  # per transition
    shift: FloatArray  # per transition
    start: FloatArray  # per state


class ErrorSketch(NamedTuple):
    """The sampling errors of the mean TD target of each pair, and of the mean start value of each group.

    Attributes:
        pair_errors: The sketch, with a row for each pair.
        start_errors: The sketch, with a row for each group.
        pair_unit_counts: The effective number of units of each pair, sum(k)^2 / sum(k^2), where k is the
            weighted step count of a unit.
        group_unit_counts: The effective number of units of each group, where k is a unit's episode count.
    """

    pair_errors: FloatArray
    start_errors: FloatArray
    pair_unit_counts: FloatArray
    group_unit_counts: FloatArray


class SampleSize(NamedTuple):
    """The amount of independent data in each group.

    Attributes:
        unit_counts: The effective number of clusters or, without clusters, the number of episodes.
        design_effect: The sandwich variance of the advantages, divided by their variance if the steps were
            independent. It is at least 1.
    """

    unit_counts: FloatArray
    design_effect: FloatArray


class _SketchConfig(NamedTuple):
    terms: list[list[LinearTerms]]  # for each fold and each sketch
    transition_codes: IntArray
    transition_row: IntArray
    start_row: IntArray  # per state
    row_count: int
    column_count: int
    action_count: int
    weighting: PropensityWeighting | None
    truncation_mode: TruncationMode
    seed: int


def choose_column_count(row_count: int) -> int:
    """Return the number of columns for a sketch, or a matrix of random probes, with `row_count` rows."""
    return int(np.clip(PROBE_MATRIX_ENTRY_COUNT // row_count, MIN_PROBE_COUNT, MAX_PROBE_COUNT))


def sketch_target_errors(data: OfflineDataset, V: FloatArray) -> ErrorSketch:
    """Sketch the sampling errors of the empirical MDP, for TD targets that bootstrap from `V`."""
    mdp = data.mdp
    pair_count = len(mdp.pair_state)
    Q = mdp.compute_action_values(V)
    step_share = 1 / mdp.pair_counts[mdp.transition_pair]
    start_share = divide_or_default(np.ones(mdp.state_count), mdp.episode_counts[mdp.state_group])
    residual_terms = LinearTerms(
        scale=step_share,
        shift=step_share * (mdp.transition_discount * V[mdp.bootstrap_state] - Q[mdp.transition_pair]),
        start=start_share * (V - mdp.average_over_starts(V)[mdp.state_group]),
    )
    share_terms = LinearTerms(scale=0 * step_share, shift=step_share, start=start_share)
    errors, shares = _sketch_sums(
        data, [[residual_terms, share_terms]], mdp.transition_pair, pair_count + mdp.state_group
    )
    unit_counts = np.maximum(divide_or_default(np.ones(len(shares)), dot_rows(shares, shares)), 1)
    corrected_counts = np.maximum(unit_counts, _MIN_CORRECTED_UNIT_COUNT)
    errors *= np.sqrt(corrected_counts / (corrected_counts - 1))[:, np.newaxis]
    return ErrorSketch(
        errors[:pair_count], errors[pair_count:], unit_counts[:pair_count], unit_counts[pair_count:]
    )


def estimate_sample_size(data: OfflineDataset) -> SampleSize:
    """Measure how much clusters and weights reduce the information about advantages in each group."""
    mdp = data.mdp
    if not data.needs_sandwich_variance:
        return SampleSize(mdp.episode_counts, design_effect=np.ones(len(mdp.episode_counts)))
    mu = mdp.behavior_policy
    V = mdp.evaluate_policy(mu)
    sketch = sketch_target_errors(data, V)
    errors = sketch.pair_errors - (mdp.build_policy_matrix(mu) @ sketch.pair_errors)[mdp.pair_state]

    squares = mdp.sum_residual_powers(V, baseline=mdp.compute_action_values(V)).second
    mean_variance = divide_or_default(squares, mdp.pair_counts * (mdp.pair_counts - 1))
    design_effect = divide_or_default(
        mdp.sum_pairs_by_group(mdp.pair_counts * dot_rows(errors, errors)),
        mdp.sum_pairs_by_group(mdp.pair_counts * mdp.compute_advantage_variance(mean_variance)),
    )
    unit_counts = sketch.group_unit_counts if data.dataset.is_grouped_by_cluster else mdp.episode_counts
    return SampleSize(unit_counts, np.maximum(design_effect, 1))


def estimate_group_variances(data: OfflineDataset, terms: list[list[LinearTerms]]) -> FloatArray:
    """Return the sandwich variances of several sums, with a row for each sum and a column for each group.

    `terms[k][i]` defines sum i on the episodes of fold k. Each term must have an expected value of 0.
    """
    mdp = data.mdp
    sketches = _sketch_sums(data, terms, mdp.pair_group[mdp.transition_pair], mdp.state_group)
    return np.square(sketches).sum(axis=2)


def _sketch_sums(
    data: OfflineDataset, terms: list[list[LinearTerms]], transition_row: IntArray, start_row: IntArray
) -> FloatArray:
    """Return a sketch for each element of `terms[0]`, in an array with the axes (sketch, row, column)."""
    row_count = int(start_row.max()) + 1
    config = _SketchConfig(
        terms=terms,
        transition_codes=data.mdp.transition_codes,
        transition_row=transition_row,
        start_row=start_row,
        row_count=row_count,
        column_count=choose_column_count(row_count),
        action_count=data.mdp.action_count,
        weighting=data.weighting,
        truncation_mode=data.truncation_mode,
        seed=data.seed,
    )
    result_bytes = _BYTES_PER_CELL * len(terms[0]) * row_count * config.column_count
    sketches: FloatArray = data.dataset.map_reduce(
        partial(_sketch_partitions, config), operator.add, result_bytes, "Computing robust standard errors"
    )
    return sketches.reshape(-1, row_count, config.column_count)


def _sketch_partitions(config: _SketchConfig, partitions: IndexedPartitions) -> FloatArray:
    return reduce(
        np.add, map(partial(_sketch_episodes, config), iter_episodes(partitions, config.truncation_mode))
    )


def _sketch_episodes(config: _SketchConfig, episodes: Episodes) -> FloatArray:
    """Return the sketches of `episodes`, each flattened to one row."""
    codes = encode_transitions(episodes, len(config.start_row), config.action_count)
    transitions = np.searchsorted(config.transition_codes, codes)
    step_episode = np.repeat(np.arange(len(episodes.offsets) - 1), np.diff(episodes.offsets))
    start_states = episodes.state[episodes.offsets[:-1]]
    step_weights = config.weighting.compute_weights(episodes) if config.weighting else np.ones(len(codes))
    unit_keys = derive_unit_keys(episodes, config.seed)
    fold_count = len(config.terms)

    cell_count = config.row_count * config.column_count
    sketches = np.zeros((len(config.terms[0]), cell_count))
    for fold_index, fold_weights in enumerate(assign_folds(episodes, fold_count, config.seed)):
        # The first `fold_count` positions in the stream of a key are used by `assign_folds`.
        bits = get_random_bits(unit_keys, np.array([fold_count + fold_index]))
        columns = (bits % np.uint64(config.column_count)).astype(np.int64)
        # The repeats of an episode are independent units, unless they belong to one cluster.
        multiplicity = np.sqrt(fold_weights) if episodes.cluster_hash is None else fold_weights
        signed_weights = np.where(bits >> np.uint64(63), -multiplicity, multiplicity)
        start_cells = config.start_row[start_states] * np.int64(config.column_count) + columns

        steps = np.flatnonzero(fold_weights[step_episode])
        fold_transitions = transitions[steps]
        step_cells = config.transition_row[fold_transitions] * np.int64(config.column_count)
        step_cells += columns[step_episode[steps]]
        signed_step_weights = signed_weights[step_episode[steps]] * step_weights[steps]
        for sketch, (scale, shift, start) in zip(sketches, config.terms[fold_index], strict=True):
            step_terms = scale[fold_transitions] * episodes.reward[steps] + shift[fold_transitions]
            sketch += np.bincount(step_cells, signed_step_weights * step_terms, cell_count)
            sketch += np.bincount(start_cells, signed_weights * start[start_states], cell_count)
    return sketches
