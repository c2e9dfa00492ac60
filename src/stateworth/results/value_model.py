"""The interface of a model: the part of an estimate that gives the values of new rows.

To add a kind of model, implement `ValueModel`, set it as the `model` of the `Estimate`, and list the class
in `api/predict.py`. Prediction, saving and loading then work in Python and in the command.
"""

from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, Protocol, Self

import numpy as np
import polars as pl

from stateworth.results.base import Finding
from stateworth.tables.table import Table


class RowOptions(NamedTuple):
    """The arguments of `predict` that a model applies. None selects the setting of the estimate."""

    date_format: str | None = None
    similar_labels: str | None = None


class ModelOutput(NamedTuple):
    """The predictions for a table of rows.

    Attributes:
        columns: The columns to append to the rows, usually value, low and high. Null is undetermined.
        findings: The diagnostics. Each has the `count` of its rows, and a `message` that continues the words
            "In 3 of 10 rows, ". The counts of each kind are summed over the chunks of a large input.
    """

    columns: pl.DataFrame
    findings: tuple[Finding, ...] = ()


class ModelData(NamedTuple):
    """The state of a model as plain data.

    Attributes:
        metadata: A mapping that is valid JSON.
        arrays: Numeric arrays. `tables.archives.encode_frame` converts a table of labels to such an array.
    """

    metadata: Mapping[str, object]
    arrays: Mapping[str, np.ndarray]


class ValueModel(Protocol):
    """A function from the rows of a table to their values. An implementation must be picklable."""

    kind: ClassVar[str]  # Identifies the class in a model file.

    @property
    def table(self) -> pl.DataFrame:
        """The table of a loaded estimate: the value of each state, or a description of the function."""

    @property
    def needs_whole_episodes(self) -> bool:
        """Whether a value depends on other rows. If not, `predict` is called on chunks, in parallel."""

    def predict(self, rows: Table, options: RowOptions) -> ModelOutput:
        """Return one prediction for each of `rows`, which may be empty.

        Raises:
            InputError: If a required column is missing, or a cell is invalid.
        """

    def to_data(self) -> ModelData:
        """Return the state of the model, or raise `InputError` if it is not plain data."""

    @classmethod
    def from_data(cls, data: ModelData) -> Self:
        """Invert `to_data`. `data` comes from a file, and any exception is reported as a damaged file."""


def find_estimate_column(columns: Sequence[str]) -> str:
    """Return the column that the interval is for, such as "difference", which precedes the column "low"."""
    return columns[columns.index("low") - 1] if "low" in columns else "value"
