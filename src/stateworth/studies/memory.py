"""The check that a study (a comparison of methods over independent runs) fits in memory."""

from stateworth import limits
from stateworth.studies.config import StudyConfig

# A study's peak memory for each method and checkpoint, in float64 values. It includes the result's tables.
_BYTES_PER_VALUE = 8
_VALUES_PER_TABLE_ROW = 12
_VALUES_PER_STATE_WITHOUT_TABLE = 3
_VALUES_PER_KEPT_RUN = 12

# A study on an environment also keeps a `Snapshot` of every run, until all states are known.
_VALUES_PER_SNAPSHOT = 100  # The Python objects of a snapshot.
_SNAPSHOT_VALUES_PER_STATE = 3
_SNAPSHOT_VALUES_PER_PAIR = 2


def check_study_memory(config: StudyConfig, state_count: int, pair_count: int, keeps_snapshots: bool) -> None:
    """Raise `InputError` if the sums and tables of a study would not fit in memory.

    Args:
        config: The options of the study.
        state_count: The number of states.
        pair_count: The number of state-action pairs.
        keeps_snapshots: Whether the estimates of every run are kept until the last run ends.
    """
    reported_pair_count = pair_count if config.by_action else 0
    values_per_state = _VALUES_PER_TABLE_ROW if config.by_state else _VALUES_PER_STATE_WITHOUT_TABLE
    # The table of differences has a row for each other method.
    value_count = (
        state_count * values_per_state + (len(config.methods) + reported_pair_count) * _VALUES_PER_TABLE_ROW
    )
    values_per_run = _VALUES_PER_KEPT_RUN if config.keep_runs else 0
    if keeps_snapshots:
        values_per_run += _VALUES_PER_SNAPSHOT + state_count * _SNAPSHOT_VALUES_PER_STATE
        values_per_run += reported_pair_count * _SNAPSHOT_VALUES_PER_PAIR
    value_count += len(config.runs) * values_per_run
    advice = f"Use fewer {'`runs`, ' if values_per_run else ''}methods or checkpoints."
    limits.check_memory(_BYTES_PER_VALUE * config.curve_point_count * value_count, "This study", advice)
