"""The budget of a run: its length in episodes or steps, and the checkpoints at which it is evaluated."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

import numpy as np

from stateworth import limits
from stateworth.engine.rollout import BudgetUnit
from stateworth.errors import InputError
from stateworth.messages import format_count, truncate_repr
from stateworth.validation import parse_int

DEFAULT_EPISODE_COUNT = 1000

# For a run of length `size`, the default checkpoints are the terms of 1, 2, 5, 10, 20, ... that lie between
# size / ratio and size * fraction, followed by `size` itself.
_CHECKPOINT_LEADING_DIGITS = (1, 2, 5)
_MAX_BUDGET_TO_CHECKPOINT_RATIO = 100
_MAX_CHECKPOINT_FRACTION = 0.75  # A later checkpoint would nearly duplicate the final checkpoint.


class Budget(NamedTuple):
    """The increasing episode or step totals at which a run is evaluated. The last total ends the run."""

    unit: BudgetUnit
    checkpoints: tuple[int, ...]
    change_counts: tuple[int, ...] = ()  # the increasing totals after which the problem is replaced

    @property
    def size(self) -> int:
        """The number of episodes or steps in a run."""
        return self.checkpoints[-1]

    @property
    def problem_indices(self) -> list[int]:
        """For each checkpoint, the number of changes before it: the index of the problem that scores it."""
        return [bisect_left(self.change_counts, checkpoint) for checkpoint in self.checkpoints]

    def format_amount(self, count: int) -> str:
        """Return `count` with the unit: "1,000 episodes"."""
        return format_count(count, self.unit.removesuffix("s"))

    def __str__(self) -> str:
        return self.format_amount(self.size)


def parse_budget(
    episodes: object, steps: object, at: object = None, change_counts: tuple[int, ...] = ()
) -> Budget:
    """Return the budget that the arguments of a public function specify.

    Args:
        episodes: The number of episodes, or None.
        steps: The number of steps, or None.
        at: The checkpoints, as an integer, an iterable or comma-separated text. None selects the default.
        change_counts: The increasing totals after which the problem is replaced. Each is also a default
            checkpoint.

    Raises:
        InputError: If both `episodes` and `steps` are given, or a count is out of range.
    """
    if episodes is not None and steps is not None:
        raise InputError(
            f"Give `episodes` or `steps`, not both. Received {truncate_repr(episodes)} episodes and "
            f"{truncate_repr(steps)} steps."
        )
    unit: BudgetUnit = "episodes" if steps is None else "steps"
    requested_size = episodes if steps is None else steps
    size = None if requested_size is None else parse_int(unit, requested_size, 1, limits.MAX_TOTAL_STEPS)
    if at is None:
        checkpoints = _make_default_checkpoints(size or DEFAULT_EPISODE_COUNT)
    else:
        checkpoints = _parse_checkpoints(at, size or limits.MAX_TOTAL_STEPS)
    if change_counts and change_counts[-1] >= checkpoints[-1]:
        raise InputError(
            f"A count in `changes` must be below the last checkpoint, {checkpoints[-1]:,}, not "
            f"{change_counts[-1]:,}. Increase `{unit if at is None else 'at'}`."
        )
    if at is None:
        checkpoints = tuple(sorted({*checkpoints, *change_counts}))
    return Budget(unit, checkpoints, change_counts)


def _make_default_checkpoints(size: int) -> tuple[int, ...]:
    digit_count = len(str(size))
    candidates = [digit * 10**power for power in range(digit_count) for digit in _CHECKPOINT_LEADING_DIGITS]
    minimum = size / _MAX_BUDGET_TO_CHECKPOINT_RATIO
    maximum = size * _MAX_CHECKPOINT_FRACTION
    return (*(candidate for candidate in candidates if minimum <= candidate <= maximum), size)


def _parse_checkpoints(at: object, maximum: int) -> tuple[int, ...]:
    items: Iterable[object]
    if isinstance(at, str):
        items = at.split(",")
    elif np.iterable(at):
        items = at
    else:
        items = [at]
    items = list(islice(items, limits.MAX_CHECKPOINT_COUNT + 1))  # The iterable may be huge or infinite.
    if not 0 < len(items) <= limits.MAX_CHECKPOINT_COUNT:
        raise InputError(
            f"`at` must list 1 to {limits.MAX_CHECKPOINT_COUNT:,} checkpoints, such as `at='10,100,1000'`, "
            f"not {truncate_repr(at)}."
        )
    return tuple(sorted({parse_int("A checkpoint in `at`", item, 1, maximum) for item in items}))
