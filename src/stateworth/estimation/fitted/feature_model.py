"""The model of an estimate with `features`: it parses the feature columns of rows, and predicts."""

from dataclasses import dataclass
from typing import ClassVar, Self, cast

import polars as pl

from stateworth.errors import InputError
from stateworth.estimation.fitted.censored_waits import add_piece_column
from stateworth.estimation.fitted.findings import diagnose_predictions
from stateworth.estimation.fitted.model import Predictions, ValueFunction
from stateworth.estimation.fitted.serialization import ModelMetadata, from_arrays, to_arrays
from stateworth.logs.columns import format_column_names
from stateworth.logs.feature_columns import FeatureColumn, parse_features
from stateworth.results.value_model import ModelData, ModelOutput, RowOptions
from stateworth.tables.archives import decode_frame, encode_frame
from stateworth.tables.table import Table

FEATURE_SCHEMA = dict.fromkeys(["feature", "type", "date_format"], pl.String)


@dataclass(frozen=True)
class FeatureModel:
    """A `ValueModel` of feature columns.

    Its `table` has a row for each feature: the fields of `FeatureColumn`, and the importance.
    """

    kind: ClassVar[str] = "features"

    value_function: ValueFunction
    table: pl.DataFrame

    @property
    def needs_whole_episodes(self) -> bool:
        return False

    def predict(self, rows: Table, options: RowOptions) -> ModelOutput:
        columns = [FeatureColumn(*row) for row in self.table.drop("importance").iter_rows()]
        if options.date_format:
            columns = [column._replace(date_format=options.date_format) for column in columns]
        for column in columns:
            if rows.find_column(column.name) is None:
                raise InputError(
                    f"The model needs the column {column.name!r}, which its estimate used for `features`, "
                    f"but {rows.name} has only {format_column_names(tuple(rows.frame.columns))}. Add or "
                    "rename a column."
                )
        predictions = self.predict_features(parse_features(rows, columns))
        return ModelOutput(
            pl.DataFrame(to_value_columns(predictions)), tuple(diagnose_predictions(predictions))
        )

    def predict_features(self, frame: pl.DataFrame) -> Predictions:
        """Return the predictions for `frame`, which has exactly the parsed feature columns."""
        has_piece_column = len(self.value_function.encoder.columns) > frame.width
        return self.value_function.predict(add_piece_column(frame) if has_piece_column else frame)

    def to_data(self) -> ModelData:
        arrays, metadata = to_arrays(self.value_function)
        return ModelData(metadata, {"features": encode_frame(self.table), **arrays})

    @classmethod
    def from_data(cls, data: ModelData) -> Self:
        value_function = from_arrays(data.arrays, cast(ModelMetadata, data.metadata))
        table = decode_frame(data.arrays["features"]).select(*FEATURE_SCHEMA, "importance")
        names = [column.name for column in value_function.encoder.columns]
        if names[: table.height] != table["feature"].to_list():
            raise ValueError("its table of features does not match its encoder")
        return cls(value_function, table)


def to_value_columns(predictions: Predictions) -> list[pl.Series]:
    """Return the columns value, low and high, with null in place of NaN."""
    return [
        pl.Series(name, getattr(predictions, name), nan_to_null=True) for name in ("value", "low", "high")
    ]
