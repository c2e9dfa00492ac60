"""Inference of a log's layout (paths, events or transitions), and of the columns that link its rows."""

import re
from dataclasses import replace

import polars as pl

from stateworth.errors import InputError
from stateworth.logs import time_columns
from stateworth.logs.columns import ColumnResolver, format_column_names
from stateworth.logs.paths import find_path_separator
from stateworth.logs.schema import LogSchema

PREVIOUS_STATE_PREFIX = r"(?i)^(from|old|previous|prev)"


def infer_layout(resolver: ColumnResolver) -> LogSchema:
    """Return a schema with only the path column, or the episode, order, state and next-state columns."""
    return _infer_path_columns(resolver) or _infer_step_columns(resolver)


def _infer_path_columns(resolver: ColumnResolver) -> LogSchema | None:
    """Return a schema with the path column, or None if the log has another layout."""
    options, sample = resolver.options, resolver.sample
    has_step_columns = options.state or options.features
    path = "" if has_step_columns and options.path is None else resolver.resolve_column("path")
    if not path:
        return None
    separator = find_path_separator(sample.read_table(path).get_raw_column(path))
    episode = resolver.resolve_columns("episode")
    if options.path is None and (episode or resolver.resolve_columns("state") not in [(), (path,)]):
        # Beside an episode or state column, a column named "path" may hold URL paths, some with commas.
        has_one_row_per_id = bool(episode) and not sample.read_ids(episode).is_duplicated().any()
        is_url = sample.read_first_cell(path).cast(pl.String).str.contains("^(/|https?:)").any()
        has_other_state = resolver.resolve_columns("state") not in [(), (path,)]
        if not separator or (separator != ">" and (has_other_state or (is_url and not has_one_row_per_id))):
            return None
    return LogSchema(path=path, state=("state",), path_separator=separator or ">")


def _infer_step_columns(resolver: ColumnResolver) -> LogSchema:
    """Return a schema with the episode, order, state and next state of a log of events or transitions."""
    options = resolver.options
    features = resolver.resolve_columns("features")
    state = () if features else resolver.resolve_columns("state")
    episode = resolver.resolve_columns("episode")
    if not (state or features):
        raise resolver.make_missing_column_error("state", "For paths such as a > b > c, use `path` instead.")

    if options.order is not None:
        order = resolver.resolve_columns("order")
    else:
        # With no episode column, sorting by a step number would interleave the episodes.
        order = time_columns.infer_order(resolver, episode) if episode else ()

    if options.next_state is None:
        next_state = _find_next_state_columns(resolver, state or features)
    else:
        next_state = resolver.resolve_columns("next_state")
    schema = LogSchema(episode=episode, order=order, state=state, features=features, next_state=next_state)
    if len(next_state) in (0, len(state or features)):
        return schema
    can_use_following_row = features and episode and options.next_state is None
    if can_use_following_row and (options.outcome or add_end_flags(schema, resolver).has_end_flag):
        return replace(schema, next_state=())
    raise InputError(
        f"`next_state` must have one column for each column of `{'features' if features else 'state'}`, but "
        f"the state is {format_column_names(state or features)} and the next state is "
        f"{format_column_names(next_state)}. A column that does not change may be listed in both."
        + (" To take the next state from the next row, use `next_state=''`." if can_use_following_row else "")
    )


def _find_next_state_columns(resolver: ColumnResolver, state: tuple[str, ...]) -> tuple[str, ...]:
    """Return the columns named after those of `state`, such as "next_page", or with a usual name."""
    next_state = []
    generic_state = resolver.find_usual_column("generic_state")  # Such as "state", as opposed to "page".
    for name in state:
        stem = re.sub(f"{PREVIOUS_STATE_PREFIX}|^current", "", name)
        names = [f"next {stem}", f"{stem} next", f"to {stem}", f"{name}'"]
        column = resolver.find_column(*names, *([f"new {stem}"] if stem != name else []))
        is_only_state = len(state) == 1 and not (generic_state or resolver.options.features)
        if not column and (name == generic_state or is_only_state):
            column = resolver.find_usual_column("next_state")
        if column and column not in state:
            next_state.append(column)
    return tuple(next_state)


def add_end_flags(schema: LogSchema, resolver: ColumnResolver) -> LogSchema:
    """Add the `terminated`, `truncated` and `complete` flags."""
    options = resolver.options
    complete = resolver.resolve_expression("complete")
    # `complete` replaces the inferred flags, unless they are the only boundaries between episodes.
    uses_inferred_flags = not complete or not (schema.episode or schema.path)
    terminated, truncated = (
        resolver.resolve_expression(role) if uses_inferred_flags or getattr(options, role) is not None else ""
        for role in ("terminated", "truncated")
    )
    if terminated == truncated and None in (options.terminated, options.truncated):
        terminated, truncated = ("", truncated) if options.truncated else (terminated, "")
    is_done_flag = options.terminated is None and terminated in resolver.list_usual_columns("done")
    return replace(
        schema, terminated=terminated, truncated=truncated, complete=complete, is_done_flag=is_done_flag
    )
