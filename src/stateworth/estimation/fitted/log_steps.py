"""The conversion of a parsed log to the steps that a value function is fitted to."""

import numpy as np

from stateworth.episodes import apply_truncation_mode, get_episode_weights, get_truncation_mask
from stateworth.errors import InputError
from stateworth.estimation.fitted.transitions import FeatureEpisodes
from stateworth.estimation.inputs import EstimationSettings
from stateworth.logs.features import FeatureLog, FeaturePartition
from stateworth.messages import format_argument


def collect_episodes(
    features: FeatureLog, constant_sum: float, settings: EstimationSettings
) -> FeatureEpisodes:
    """Return the episodes of all partitions, with `settings.truncation_mode` applied.

    Args:
        features: The feature rows and the partitions of the log.
        constant_sum: In a two-player game, the sum of the players' outcomes.
        settings: The discount factor and the truncation mode.

    Raises:
        InputError: If no episode remains, or if `constant_sum` is not 0 and gamma is below 1.
    """
    if constant_sum and settings.gamma < 1:
        raise InputError(
            f"With {format_argument('gamma', settings.gamma)}, the players' values do not sum to "
            f"{constant_sum:g} as their outcomes do, and `features` needs a constant sum. Use `gamma=1`, "
            "or an `outcome` that is 1 for a win and -1 for a loss."
        )
    parts = [_convert_partition(load(), constant_sum, settings) for load in features.partitions]
    lengths = np.concatenate([np.diff(part.offsets) for part in parts])
    if not len(lengths):
        raise InputError(
            "Every episode is truncated, so `cut_off='drop'` leaves none. Use `cut_off='continue'`."
        )
    fields = {name: getattr(parts[0], name) for name in ("has_clusters", "first_wait_row")}
    for name in set(FeatureEpisodes._fields) - {*fields, "offsets"}:
        fields[name] = np.concatenate([getattr(part, name) for part in parts])
    return FeatureEpisodes(offsets=np.append(0, np.cumsum(lengths)), **fields)


def _convert_partition(
    partition: FeaturePartition, constant_sum: float, settings: EstimationSettings
) -> FeatureEpisodes:
    episodes = partition.episodes._replace(
        state=partition.row_index.astype(np.int32), next_state=partition.next_row_index.astype(np.int32)
    )
    episodes = apply_truncation_mode(episodes, settings.truncation_mode)
    reward, discount = episodes.reward, np.where(episodes.terminated, 0, settings.gamma)
    if episodes.changes_player is not None:
        changes_player = episodes.changes_player & ~episodes.terminated
        reward = reward + constant_sum * changes_player
        discount[changes_player] *= -1
    cluster_hash = episodes.id_hash if episodes.cluster_hash is None else episodes.cluster_hash
    assert cluster_hash is not None  # The reader hashes every episode.
    return FeatureEpisodes(
        row=episodes.state,
        next_row=np.where(episodes.terminated, episodes.state, episodes.next_state),
        reward=reward,
        discount=discount,
        offsets=episodes.offsets,
        is_truncated=get_truncation_mask(episodes),
        weight=get_episode_weights(episodes),
        cluster_hash=cluster_hash,
        has_clusters=episodes.cluster_hash is not None,
    )
