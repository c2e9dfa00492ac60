"""The table of roles: the usual column names of each, and the checks that an inferred column must pass.

A column that the user specifies is not checked. An inferred column is the first one that has a usual name
and passes `Role.is_plausible`. If its values then contradict the role, reading fails with an error that names
the option to set. `sample_checks` examine the first rows, for properties of a column as a whole. `row_checks`
examine every row of the log, while its episodes are assembled.
"""

from collections.abc import Callable
from typing import NamedTuple

from stateworth.logs import row_checks, sample_checks
from stateworth.logs.sample import LogSample
from stateworth.tables.table import find_column


class Role(NamedTuple):
    """How the column of one role is inferred.

    Attributes:
        names: The usual names, separated by spaces, in order of precedence. Matching ignores letter case,
            spaces and punctuation.
        is_plausible: Chooses between several columns with usual names. It receives the sample, a column and
            the episode columns. If it accepts none, the first is used.
        sample_checks: Each raises `InputError` if the sample contradicts the role.
        row_checks: Each finds the rows that contradict the role.
    """

    names: str
    is_plausible: Callable[[LogSample, str, tuple[str, ...]], bool] | None = None
    sample_checks: tuple[sample_checks.SampleCheck, ...] = ()
    row_checks: tuple[row_checks.RowCheck, ...] = ()


def _add_id_suffixes(names: str) -> str:
    return " ".join(f"{name} {name}_id {name}_index {name}_no" for name in names.split())


def _add_flag_affixes(names: str) -> str:
    variants = (f"{name}s is_{name} episode_{name} {name}_flag" for name in names.split())
    return " ".join([names, *variants])


_SIMULATED_EPISODE = "episode trajectory traj ep rollout game"
_EPISODE = "episode case session trajectory traj journey ep trace rollout ticket game case:concept:name"
_CUSTOMER = "customer patient visitor"
_PERSON = f"user {_CUSTOMER} subscriber"
_TRACKED_SESSION = "ga_session_id domain_sessionid visit_id"
_TRACKED_PERSON = "user_pseudo_id distinct_id domain_userid anonymous_id"
_TRACKED_CASE = "issue_key issue_id incident_id documentkey"

_STEP = "step timestep step_id step_index step_no step_number t seq sequence"
_TIMESTAMP = "start_timestamp timestamp time:timestamp event_time datetime event_timestamp derived_tstamp"
_OTHER_TIME = (
    "time ts start_time created_at date event_date changed_at updated_at occurred_at logged_at logged_on "
    "recorded_at started_at complete_timestamp collector_tstamp sys_created_on created"
)
_GENERIC_STATE = "state current_state from_state state_id s observation obs from states observations"
_DOMAIN_STATE = (
    "activity activity_name concept:name status stage page channel event_name event path activity_id "
    "event_type from_status old_status from_stage from_string old_value"
)
_COUNT = "count frequency freq"
_WEIGHT = "weight weights sample_weight episode_weight case_weight frequency_weight"

ROLES = {
    "episode": Role(
        f"{_add_id_suffixes(_EPISODE)} {_TRACKED_SESSION} {_add_id_suffixes(_PERSON)} {_TRACKED_PERSON} "
        f"{_TRACKED_CASE}",
        sample_checks=(sample_checks.check_ids_are_not_per_person,),
        row_checks=(row_checks.IDS_RESTART_IN_FILES,),
    ),
    "order": Role(
        f"{_STEP} {_TIMESTAMP} order {_OTHER_TIME}",
        is_plausible=sample_checks.can_order_rows,
        sample_checks=(sample_checks.check_clock_counts_up,),
        row_checks=(row_checks.ORDER_CONTRADICTS_TIME,),
    ),
    "state": Role(
        f"{_GENERIC_STATE} {_DOMAIN_STATE}", sample_checks=(sample_checks.check_changes_are_of_one_field,)
    ),
    "next_state": Role(
        "next_state to_state new_state s' s_next next_s s_prime next_observation next_obs next next_states"
    ),
    "path": Role("path paths journey sequence trace"),
    "action": Role("action action_id a act treatment decision actions"),
    "reward": Role(
        "reward rewards r rew payoff converted conversion next_reward",
        sample_checks=(sample_checks.check_reward_is_not_total,),
        row_checks=(row_checks.REWARD_IS_OUTCOME,),
    ),
    "successes": Role("total_conversions successes conversions"),
    "failures": Role("total_null total_nulls failures non_conversions nulls"),
    "terminated": Role(
        _add_flag_affixes("terminated done terminal ended termination") + " next_done game_over is_last",
        row_checks=row_checks.make_flag_checks("terminated"),
    ),
    "truncated": Role(
        _add_flag_affixes("truncated timeout censored cut_off truncation") + " time_limit_truncated is_last",
        row_checks=row_checks.make_flag_checks("truncated"),
    ),
    "weight": Role(_WEIGHT, sample_checks=(sample_checks.check_weight_is_frequency,)),
    "propensity": Role(
        "propensity action_probability action_prob pscore propensity_score propensities action_probs "
        "behavior_probability behavior_prob logging_probability logging_prob",
        sample_checks=(sample_checks.check_propensity_is_of_action_taken,),
    ),
    "cluster": Role(f"{_add_id_suffixes(_PERSON)} {_TRACKED_PERSON}"),
    # The remaining entries are not options. They classify the columns that the roles above depend on.
    "time": Role(f"{_TIMESTAMP} {_OTHER_TIME}", is_plausible=sample_checks.can_order_rows),
    "step": Role(_STEP),
    "play_number": Role(
        "order_sequence play_id play_no play_number event_no event_number event_num event_index action_number"
    ),
    "game_period": Role("period quarter qtr half inning match_period period_id"),
    "calendar_period": Role("month week day period quarter year wave months weeks days years"),
    "panel_period": Role("day week month year_month quarter period wave year"),
    "changed_field": Role("field field_name field_id"),
    "count": Role(_COUNT),
    "aggregate_weight": Role(f"{_WEIGHT} {_COUNT} n"),
    "customer": Role(_add_id_suffixes(_CUSTOMER)),
    "simulated_episode": Role(_add_id_suffixes(_SIMULATED_EPISODE)),
    "generic_state": Role(_GENERIC_STATE),
    "done": Role("done dones is_done next_done"),
}


def has_usual_name(column: str, category: str) -> bool:
    """Return whether `column` has one of the names of `ROLES[category]`."""
    return find_column([column], ROLES[category].names.split(), "") is not None
