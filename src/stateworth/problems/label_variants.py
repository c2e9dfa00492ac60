"""Matching of next states that differ from a listed state only in case, spaces or Unicode form.

A state is listed if it has transitions of its own. An unmatched next state would be a terminal state.
"""

import polars as pl

from stateworth.errors import InputError
from stateworth.messages import format_list


def find_label_variants(next_states: pl.Series, states: pl.Series) -> dict[str, str]:
    """Return a mapping from each of `next_states` that is a variant of one of `states` to that state.

    Raises:
        InputError: A next state is a variant of several states.
    """
    if states.dtype != pl.String:
        return {}
    unlisted_states = next_states.filter(~next_states.is_in(states.implode())).unique()
    if unlisted_states.is_empty():
        return {}
    matches = _add_match_key(unlisted_states, "variant").join(_add_match_key(states.unique(), "state"), "key")
    variants = {}
    for variant, candidates in matches.group_by("variant").agg(pl.col("state").sort()).sort("variant").rows():
        if len(candidates) > 1:
            raise InputError(
                f"The next state {variant!r} has no rows, and differs from the states "
                f"{format_list(map(repr, candidates))} only in case, spaces or Unicode form. Write it as one "
                "of them, or give it another name if it is terminal."
            )
        variants[variant] = candidates[0]
    return variants


def describe_label_variants(variants: dict[str, str]) -> tuple[str, ...]:
    """Return the note that reports `variants` in a summary, or no note if there are none."""
    if not variants:
        return ()
    replacements = format_list(f"{variant!r} as {state!r}" for variant, state in variants.items())
    return (
        f"Next states that differ from a state in case, spaces or Unicode form were read: {replacements}.",
    )


def _add_match_key(labels: pl.Series, column: str) -> pl.DataFrame:
    # The class Cf holds invisible characters, such as the zero-width space.
    key = labels.str.normalize("NFKC").str.to_lowercase().str.replace_all(r"[\s\p{Cf}]", "")
    return pl.DataFrame({column: labels, "key": key})
