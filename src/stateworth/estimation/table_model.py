"""The model of a tabular estimate, which looks up the labels of each row in the estimate's table."""

from dataclasses import asdict, dataclass
from typing import ClassVar, Self

import polars as pl

from stateworth.estimation.label_lookup import find_table_rows
from stateworth.estimation.row_labels import RowLayout, read_row_labels
from stateworth.logs.schema import LogSchema
from stateworth.messages import truncate_repr
from stateworth.results.base import Finding
from stateworth.results.estimate import Estimate
from stateworth.results.value_model import ModelData, ModelOutput, RowOptions, find_estimate_column
from stateworth.tables.archives import decode_frame, encode_frame
from stateworth.tables.table import Table


@dataclass(frozen=True, eq=False)
class TableModel:
    """A `ValueModel` with one row for each combination of group, state and, optionally, action.

    Attributes:
        table: The table of the estimate.
        label_columns: The columns of `table` that identify a row: the groups, the state, then any action.
        predicted_columns: The columns of `table` that `predict` returns.
        layout: The columns of the log from which the labels were read.
    """

    kind: ClassVar[str] = "table"

    table: pl.DataFrame
    label_columns: tuple[str, ...]
    predicted_columns: tuple[str, ...]
    layout: RowLayout

    @classmethod
    def from_estimate(cls, estimate: Estimate, schema: LogSchema, *, by_action: bool = False) -> Self:
        """Return the model of `estimate`, whose table has a row for each state of a log with `schema`."""
        columns = estimate.table.columns
        # The first columns are labels. Those that are not state columns come from `by` or `versus`.
        state_columns = estimate.state_columns
        label_columns = columns[: len(schema.by) + len(state_columns)]
        group_columns = [name for name in label_columns if name not in state_columns]
        label_columns = [*group_columns, *state_columns, *["action"] * by_action]
        other_columns = tuple(name for name in columns if name not in label_columns)
        predicted_columns = ("value", "low", "high") if "value" in other_columns else other_columns
        layout = RowLayout.from_schema(schema, state_columns, by_action=by_action)
        return cls(estimate.table, tuple(label_columns), predicted_columns, layout)

    @property
    def needs_whole_episodes(self) -> bool:
        return bool(self.layout.history and not self.layout.path)

    def predict(self, rows: Table, options: RowOptions) -> ModelOutput:
        known_labels = [self.table[name] for name in self.label_columns]
        labels = read_row_labels(rows, self.layout, options.date_format)
        indices = find_table_rows(labels, known_labels, options.similar_labels or self.layout.similar_labels)
        columns = self.table[list(self.predicted_columns)].select(pl.all().gather(indices))

        findings = []
        if unseen_count := indices.null_count():
            row_index = indices.is_null().arg_true()[0]
            example = ", ".join(
                f"{name} {truncate_repr(column[row_index])}"
                for name, column in zip(self.label_columns, labels, strict=True)
            )
            message = f"the state is unseen, so the prediction is null. The first is {example}."
            advice = (
                "The table of the estimate lists the known labels, without terminal states or a baseline."
            )
            findings.append(Finding("unseen", message, advice, unseen_count))
        estimate_column = find_estimate_column(self.predicted_columns)
        if undetermined_count := columns[estimate_column].null_count() - unseen_count:
            message = f"the log did not determine the {estimate_column}, so the prediction is null."
            advice = "The findings of the estimate give the reason."
            findings.append(Finding("undetermined", message, advice, undetermined_count))
        return ModelOutput(columns, tuple(findings))

    def to_data(self) -> ModelData:
        metadata = {
            "label_columns": self.label_columns,
            "predicted_columns": self.predicted_columns,
            "layout": asdict(self.layout),
        }
        return ModelData(metadata, {"table": encode_frame(self.table)})

    @classmethod
    def from_data(cls, data: ModelData) -> Self:
        metadata: dict = dict(data.metadata)
        model = cls(
            decode_frame(data.arrays["table"]),
            tuple(metadata["label_columns"]),
            tuple(metadata["predicted_columns"]),
            RowLayout(**metadata["layout"]),
        )
        if not {*model.label_columns, *model.predicted_columns} <= set(model.table.columns):
            raise ValueError("the table lacks a column")
        if not (model.predicted_columns and model.layout.is_valid(len(model.label_columns))):
            raise ValueError("the columns do not match the layout")
        return model
