"""Parsing of the argument `changes` of `compare`: the problems that replace the first one during a run."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from stateworth.errors import InputError
from stateworth.messages import truncate_repr
from stateworth.problems.mdp import EnvProblem, Problem
from stateworth.validation import parse_int

type Changes = Mapping[int, object] | Sequence[tuple[int, object]]


def parse_changes(changes: Changes | None) -> dict[int, object]:
    """Return the source of each problem in `changes`, by increasing count of episodes or steps.

    Raises:
        InputError: If `changes` has another structure, or a count is invalid or repeated.
    """
    pairs = list(changes.items()) if isinstance(changes, Mapping) else () if changes is None else changes
    if not (
        isinstance(pairs, list | tuple) and all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs)
    ):
        raise InputError(
            "`changes` must map a number of episodes or steps to a problem, as in {500: 'cliff'}, "
            f"not {truncate_repr(changes)}."
        )
    sources: dict[int, object] = {}
    for requested_count, source in pairs:
        count = parse_int("A count in `changes`", requested_count)
        if count in sources:
            raise InputError(f"`changes` has two problems for the count {count:,}. Give one.")
        sources[count] = source
    return dict(sorted(sources.items()))


def load_problem_sequence(
    sources: Iterable[object], load_source: Callable[[object], Problem | EnvProblem]
) -> list[Problem | EnvProblem]:
    """Load each of `sources`, and raise `InputError` unless all have the same discount."""
    first, *later_problems = map(load_source, sources)
    for problem in later_problems:
        if problem.gamma != first.gamma:
            raise InputError(
                f"The problems in `changes` must have the same discount, but {first.name} has "
                f"{first.gamma:g} and {problem.name} has {problem.gamma:g}. Set `gamma` for all of them."
            )
    return [first, *later_problems]
