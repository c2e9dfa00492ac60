"""Parameter sweeps: the methods for every combination of several parameter values."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NoReturn

from stateworth.errors import InputError
from stateworth.methods.base import Method

type Sweepable[T] = T | str | Iterable[T]  # One value, or several: a list, or text such as "0.1|0.2".


@dataclass(frozen=True, repr=False)
class MethodGrid:
    """The Cartesian product of a method's parameter values, such as "td:step=0.1|0.2,n=1|4".

    Attributes:
        label: The name of the whole grid in result tables. If the user gave the label "fast", the methods
            have labels such as "fast:step=0.1".
        swept_values: Maps each parameter with multiple values to their text. Empty for a single method.
        methods: One method for each combination of values. The last parameter varies fastest.
    """

    label: str
    swept_values: dict[str, list[str]] = field(hash=False)
    methods: tuple[Method, ...]

    @classmethod
    def from_method(cls, method: Method) -> MethodGrid:
        """Return the grid that contains only `method`."""
        return cls(method.label, {}, (method,))

    def expand_sweep(self) -> list[Method]:
        """Return one method for each combination of the swept values."""
        return list(self.methods)

    def learner(self, gamma: float = 0.99, *, actions: object = None, seed: int = 0) -> NoReturn:
        """Raise `InputError`, because an online learner runs a single method."""
        raise InputError(
            f"{self.label} is a parameter sweep, and a learner runs one method. "
            "Give one value for each parameter."
        )

    def __repr__(self) -> str:
        return f"MethodGrid({self.label!r})"
