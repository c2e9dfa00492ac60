"""Precomputed schedule values for the compiled loops.

A schedule gives the step size or epsilon for a count n. Computing n^-p costs more than the rest of an update,
and a kernel (a function compiled by Numba) cannot call a Python function, so the values are tabulated.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from stateworth.array_types import FloatArray
from stateworth.errors import InputError
from stateworth.methods.schedules import Schedule, ScheduleTable

_MIN_TABULATED_COUNT = 1024
_MAX_FORMULA_TABLE_LENGTH = 2**18  # Kernels evaluate the formula for larger counts.
_MAX_FUNCTION_TABLE_LENGTH = 2**25

# The columns of `ScheduleArrays.coefficients`.
_SCALE, _OFFSET, _POWER, _DECAY = range(4)


class ScheduleArrays(NamedTuple):
    """The schedules of several methods, with one row for each method."""

    values: FloatArray  # By method and count.
    coefficients: FloatArray  # By method: the scale, offset, power and decay of the formula.


def get_schedule_table(schedules: ScheduleArrays, method_index: int) -> ScheduleTable:
    """Return the schedule in row `method_index` of `schedules`."""
    return ScheduleTable(
        schedules.values[method_index],
        schedules.values.shape[1],
        schedules.coefficients[method_index, _SCALE],
        schedules.coefficients[method_index, _OFFSET],
        schedules.coefficients[method_index, _POWER],
        schedules.coefficients[method_index, _DECAY],
    )


class ScheduleCache:
    """A table of the values of `schedules`, which grows when larger counts are requested.

    Attributes:
        is_varying: Whether any of the schedules depends on the count.
    """

    def __init__(self, schedules: Sequence[Schedule]) -> None:
        self._schedules = tuple(schedules)
        self._has_function = any(schedule.function for schedule in schedules)
        self.is_varying = any(schedule.constant is None for schedule in schedules)
        self._arrays = _tabulate_schedules(self._schedules, 0)

    def get_arrays(self, max_count: int) -> ScheduleArrays:
        """Return arrays from which a kernel can evaluate the schedules for counts up to `max_count`.

        Raises:
            InputError: If a schedule is a Python function and `max_count` is too large to tabulate.
        """
        if not self.is_varying:
            return self._arrays
        length = 1 << max(max_count + 1, _MIN_TABULATED_COUNT).bit_length()  # The next power of 2.
        if not self._has_function:
            length = min(length, _MAX_FORMULA_TABLE_LENGTH)
        elif length > _MAX_FUNCTION_TABLE_LENGTH:
            raise InputError(
                f"A Python function for `{self._schedules[0].parameter_name}` supports at most "
                f"{_MAX_FUNCTION_TABLE_LENGTH:,} visits to a state, or episodes. For longer runs, give a "
                "formula such as n^-0.7."
            )
        if length > self._arrays.values.shape[1]:
            # A function may read globals that change, so only formulas are cached between calls of the API.
            tabulate = _tabulate_schedules if self._has_function else _tabulate_schedules_cached
            self._arrays = tabulate(self._schedules, length)
        return self._arrays


def _tabulate_schedules(schedules: tuple[Schedule, ...], length: int) -> ScheduleArrays:
    values = np.zeros((len(schedules), length))
    n = np.arange(1, length)  # Counts start at 1, so column 0 is unused.
    for row, schedule in zip(values, schedules, strict=True):
        if schedule.function:
            row[1:] = [schedule[count] for count in range(1, length)]
        else:
            factors = (n + schedule.offset) ** -schedule.power if schedule.power else schedule.decay**n
            row[1:] = np.minimum(schedule.scale * factors, 1)
    coefficients = np.array([(item.scale, item.offset, item.power, item.decay) for item in schedules])
    return ScheduleArrays(values, coefficients)


_tabulate_schedules_cached = lru_cache(maxsize=8)(_tabulate_schedules)
