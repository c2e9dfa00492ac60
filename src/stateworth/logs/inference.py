"""Inference of a log's schema from its options, its column names and its first rows. See `roles`."""

import re
from dataclasses import replace

import polars as pl

from stateworth.errors import InputError
from stateworth.logs import time_columns
from stateworth.logs.columns import ColumnResolver, format_column_names
from stateworth.logs.feature_columns import infer_feature_columns
from stateworth.logs.layouts import PREVIOUS_STATE_PREFIX, add_end_flags, infer_layout
from stateworth.logs.options import LogOptions, validate_option_combinations
from stateworth.logs.roles import ROLES
from stateworth.logs.sample_checks import make_ambiguous_weight_error
from stateworth.logs.schema import EXPRESSION_ROLES, LogSchema
from stateworth.logs.timestamps import parse_elapsed_unit
from stateworth.messages import format_argument
from stateworth.tables.column_types import resolve_date_format
from stateworth.tables.expressions import compile_expression
from stateworth.tables.table import TableChunk, find_column
from stateworth.validation import parse_choice, parse_int

MAX_HISTORY = 32

_MAX_SHARED_EPISODE_FRACTION = 0.1  # A person column that changes in more episodes names staff, not owners.


def infer_schema(chunks: list[TableChunk], options: LogOptions, *, with_actions: bool) -> LogSchema:
    """Infer the schema that all `chunks` share. Their columns may differ in order and spelling.

    Args:
        chunks: The chunks of all files of the log.
        options: The columns that the user specified.
        with_actions: Whether the action column is required, and the propensity column is searched for.

    Raises:
        InputError: If a required column is missing, a column is ambiguous, or the files have different roles.
    """
    validate_option_combinations(options)
    resolver = ColumnResolver(chunks[0], options, is_only_chunk=len(chunks) == 1)
    schema = _infer_chunk_schema(resolver, with_actions)
    chunk_by_header = {chunk.columns: chunk for chunk in chunks if chunk.columns != resolver.columns}
    for chunk in chunk_by_header.values():
        other_schema = _infer_chunk_schema(ColumnResolver(chunk, options), with_actions)
        if unshared_roles := (set(schema.roles) ^ set(other_schema.roles)) - {"cluster"}:
            raise InputError(
                f"Only one of {resolver.source_name} and {chunk.locator.name} has a column for "
                f"`{min(unshared_roles)}`. Give the files the same columns."
            )
        if "cluster" in schema.inferred_roles and not find_column(chunk.columns, schema.cluster, ""):
            schema = replace(schema, cluster=())
        if schema.is_timestamp_optional and other_schema.timestamp != schema.timestamp:
            schema = replace(schema, timestamp=())
        if other_schema.deferred_timestamp != schema.deferred_timestamp:
            schema = replace(schema, deferred_timestamp=())

    def resolve_format(name: str) -> str | None:
        if name in resolver.list_usual_columns("step"):
            return resolver.date_format
        return resolve_date_format(chunks, name, resolver.sample.read_first_cell(name), resolver.date_format)

    time_names = {*schema.order, *schema.timestamp, *schema.deferred_timestamp, *schema.end_time}
    texts = {getattr(schema, role) for role in EXPRESSION_ROLES} - {"", *resolver.columns}
    return replace(
        schema,
        feature_columns=infer_feature_columns(chunks, schema.features, resolver.date_format),
        date_formats={name: resolve_format(name) for name in time_names},
        expressions={text: compile_expression(text, chunks, resolver.date_format) for text in sorted(texts)},
    )


def _infer_chunk_schema(resolver: ColumnResolver, with_actions: bool) -> LogSchema:
    options = resolver.options
    schema = replace(
        infer_layout(resolver),
        reward="" if options.outcome and options.reward is None else resolver.resolve_expression("reward"),
        outcome=resolver.resolve_expression("outcome"),
        action=resolver.resolve_column("action") if with_actions else "",
        propensity=resolver.resolve_expression("propensity") if with_actions else "",
        where=resolver.resolve_expression("where"),
        by=resolver.resolve_columns("by"),
        history=parse_int("history", options.history or 0, 0, MAX_HISTORY),
        duplicates=_parse_optional_choice("duplicates", options.duplicates, ("drop", "keep")),
        similar_labels=_parse_optional_choice("similar_labels", options.similar_labels, ("merge", "keep")),
    )
    for add_columns in (
        _add_player,
        add_end_flags,
        _add_weight,
        _add_outcome_counts,
        _add_times,
        _add_cluster,
    ):
        schema = add_columns(schema, resolver)
    _validate_schema(schema, resolver, with_actions)

    inferred_roles = [role for role in schema.roles if getattr(options, role, None) is None]
    alternatives = {
        role: name
        for role in inferred_roles
        for name in reversed(resolver.list_usual_columns(role))
        if name not in schema.get_columns(role) and role in ("state", "order", "reward", "action")
    }
    schema = replace(schema, inferred_roles=frozenset(inferred_roles), alternatives=alternatives)
    for role in inferred_roles:
        for check in ROLES[role].sample_checks if role in ROLES else ():
            check(schema, resolver)
    return schema


def _parse_optional_choice(name: str, value: str | None, choices: tuple[str, ...]) -> str | None:
    return None if value is None else parse_choice(name, value, choices)


def _add_player(schema: LogSchema, resolver: ColumnResolver) -> LogSchema:
    player = resolver.resolve_column("player")
    has_next_player = player and schema.next_state
    next_player = resolver.find_column(f"next {player}", f"{player} next") if has_next_player else ""
    return replace(schema, player=player, next_player=next_player)


def _add_weight(schema: LogSchema, resolver: ColumnResolver) -> LogSchema:
    """Add the weight. A column named "count" is one if each row is a distinct path or transition."""
    sample = resolver.sample
    may_be_count_table = bool(schema.next_state and not schema.episode)
    weight = resolver.resolve_expression(
        "weight", "aggregate_weight" if schema.path or may_be_count_table else ""
    )
    is_inferred = resolver.options.weight is None
    used_columns = {
        *schema.state,
        *schema.features,
        *schema.next_state,
        *schema.by,
        *schema.order,
        schema.reward,
        schema.outcome,
    }
    if is_inferred and weight in used_columns:
        weight = ""

    is_count_table = False
    if weight and may_be_count_table:
        other_columns = tuple(name for name in resolver.columns if name != weight)
        has_step_columns = bool(resolver.list_usual_columns("order"))
        has_state = sample.read_labels((schema.state or schema.features)[0]).is_not_null()
        row_ids = sample.read_ids(other_columns).filter(has_state)
        is_count_table = not (has_step_columns or row_ids.is_duplicated().any())
        if is_inferred and not is_count_table and weight not in resolver.list_usual_columns("weight"):
            raise make_ambiguous_weight_error(weight, resolver.source_name)
    elif is_inferred and not weight and schema.episode:
        count = resolver.find_usual_column("count")
        if count not in ("", *used_columns) and not sample.measure_variation(count, schema.episode):
            counts = sample.read_numbers(count)
            if counts.n_unique() > 1 and (counts > 0).all():
                raise make_ambiguous_weight_error(count, resolver.source_name)
    return replace(schema, weight=weight, is_count_table=is_count_table)


def _add_outcome_counts(schema: LogSchema, resolver: ColumnResolver) -> LogSchema:
    """Add the numbers of journeys that converted and that did not, in a log of paths."""
    options = resolver.options
    is_specified = bool(options.successes or options.failures)
    if not schema.path:
        if is_specified:
            raise InputError(
                "`successes` and `failures` require a log of paths. Specify its column with `path`."
            )
        return schema
    successes, failures = resolver.resolve_expression("successes"), resolver.resolve_expression("failures")
    if not is_specified and (
        options.weight or schema.outcome or not (successes and (failures or schema.weight))
    ):
        return schema
    if not is_specified and not failures and schema.reward:
        return schema
    if not (successes and (failures or schema.weight)):
        raise InputError(
            "Specify `successes` together with `failures`, or with `weight` as the number of all journeys."
        )
    reward = schema.reward if options.reward is not None and schema.reward != successes else ""
    if reward and not is_specified:
        raise InputError(
            f"{successes!r} in {resolver.source_name} appears to count the journeys that converted. "
            f"If so, use {format_argument('successes', successes)}, and give the reward of one such journey "
            f"as `reward`: divide a total by {successes!r}. If not, use `successes=''`."
        )
    weight = "" if failures else schema.weight
    return replace(schema, successes=successes, failures=failures, reward=reward, weight=weight)


def _add_times(schema: LogSchema, resolver: ColumnResolver) -> LogSchema:
    """Add the time of each row, for `elapsed`, for `as_of` and for the checks of a log of events."""
    options = resolver.options
    if options.elapsed is not None:
        schema = _use_elapsed_time_as_reward(schema, resolver)
    elif options.end_time:
        raise InputError("`end_time` requires `elapsed`, such as `elapsed='hours'`.")
    is_optional = options.elapsed is None and options.as_of is None
    if not is_optional:
        timestamp = time_columns.find_timestamp_columns(resolver, schema.episode, schema.order)
    elif schema.layout == "events" and schema.episode:
        timestamp = time_columns.find_calendar_columns(resolver, schema.episode, schema.order)
    else:
        timestamp = ()
    if not timestamp:
        return schema

    end_time = resolver.resolve_columns("end_time")
    if options.end_time is None and options.elapsed is not None:
        end_time = time_columns.find_end_columns(resolver, timestamp)
    has_dates = resolver.sample.classify_time(timestamp[0]) == "date"
    if is_optional and schema.has_end_flag and (timestamp == schema.order or options.order is not None):
        # No check of the rows would use it.
        return replace(schema, deferred_timestamp=timestamp, is_timestamp_optional=True, has_dates=has_dates)
    return replace(
        schema, timestamp=timestamp, is_timestamp_optional=is_optional, has_dates=has_dates, end_time=end_time
    )


def _use_elapsed_time_as_reward(schema: LogSchema, resolver: ColumnResolver) -> LogSchema:
    if schema.next_state and schema.state and re.match(PREVIOUS_STATE_PREFIX, schema.state[0]):
        # Each row records a change of status, so its time is when the case entered the next state.
        schema = replace(schema, entered_state=schema.next_state, next_state=())
    if resolver.options.reward or schema.layout != "events":
        advice = ""
        if schema.next_state and schema.features:
            advice = " To take the next state from the next row, use `next_state=''`."
        elif schema.next_state and not resolver.options.reward:
            advice = (
                f" If a row's time is when the episode entered {schema.state[0]!r}, use `next_state=''`. "
                f"If it is when the episode entered {schema.next_state[0]!r}, use "
                f"{format_argument('state', ','.join(schema.next_state))}."
            )
        raise InputError(
            "`elapsed` makes the reward the time until the episode's next row, so it requires a log of "
            f"events: no `reward`, no paths and no next-state column.{advice}"
        )
    elapsed = str(resolver.options.elapsed)
    unit = parse_elapsed_unit(elapsed)
    return replace(schema, reward="", elapsed_unit=unit, is_elapsed_cost=elapsed.startswith("-"))


def _add_cluster(schema: LogSchema, resolver: ColumnResolver) -> LogSchema:
    """Add the cluster. It is inferred from a person column if a person can have several episodes."""
    cluster = resolver.resolve_columns("cluster")
    if resolver.options.cluster is None and cluster:
        sample, (person,) = resolver.sample, cluster
        if (
            person in (*schema.by, schema.player)
            or set(schema.episode) - {"file"} == {person}
            or not (schema.episode or schema.path)
        ):
            return schema
        people = sample.read_labels(person)
        episode_ids = sample.read_ids(schema.episode) if schema.episode else pl.Series(range(len(people)))
        owners = pl.DataFrame({"person": people, "episode": episode_ids}).drop_nulls().unique()["person"]
        is_shared = (
            schema.episode and sample.measure_variation(person, schema.episode) > _MAX_SHARED_EPISODE_FRACTION
        )
        if is_shared or (sample.is_whole_log and not 1 < owners.n_unique() < len(owners)):
            return schema
    return replace(schema, cluster=cluster)


def _validate_schema(schema: LogSchema, resolver: ColumnResolver, with_actions: bool) -> None:
    options = resolver.options
    if not (schema.reward or schema.outcome or schema.elapsed_unit or schema.successes):
        raise resolver.make_missing_column_error(
            "reward", "It may be an SQL expression, as in `reward=1` or `reward=\"state = 'paid'\"`."
        )
    if not (schema.path or schema.episode or schema.next_state or schema.terminated):
        raise resolver.make_missing_column_error(
            "episode", "If each row has its next state, you can specify `next_state` instead."
        )
    if with_actions and (schema.path or not schema.action):
        raise resolver.make_missing_column_error(
            "action", "The log must have one row for each step, with the action taken."
        )
    if schema.path and (options.state or options.next_state or options.order):
        raise InputError(
            f"The paths in {schema.path!r} already give the states and their order. "
            "Remove `state`, `next_state` and `order`."
        )
    if schema.path and schema.player:
        raise InputError(f"`player` requires a row for each step, but {schema.path!r} holds whole paths.")
    if schema.duplicates == "drop" and not schema.order:
        raise InputError("`duplicates='drop'` requires `order`, which tells a copy from a repeated visit.")
    if shared_columns := tuple(name for name in schema.by if name in schema.state):
        raise InputError(
            f"`by` cannot group by {format_column_names(shared_columns)}, which is part of the state. "
            "Remove it from `by` or from `state`."
        )
