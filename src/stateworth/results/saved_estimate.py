"""Reading of an estimate from a model file. `Estimate.write_model` writes the file."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import override

import numpy as np
import polars as pl

from stateworth.errors import InputError
from stateworth.messages import truncate_repr
from stateworth.report.row_selection import limit_rows
from stateworth.report.spec import IntervalColumns, PlotSpec, TableSection
from stateworth.results.base import Finding
from stateworth.results.estimate import Estimate
from stateworth.results.transition_counts import decode_counts
from stateworth.results.value_model import ModelData, ValueModel, find_estimate_column
from stateworth.results.value_tables import iter_value_plots
from stateworth.tables.archives import decode_frame


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LoadedEstimate(Estimate):
    """An estimate from a model file. Its `table` is that of its model, and has no rows of the log."""

    @override
    def _build_main_sections(self, max_row_count: int) -> list[TableSection]:
        estimates = (find_estimate_column(self.table.columns), "mc", "td")
        section = TableSection("Values", self.table, IntervalColumns("low", "high", estimates))
        return [limit_rows(section, max_row_count, self._get_visit_counts())]

    @override
    def _iter_plots(self) -> Iterator[PlotSpec]:
        """Plot the estimates in `table`, or those in `overall` if `table` only describes a function."""
        if "value" in self.table.columns:
            yield from super()._iter_plots()
            return
        table = self.table if "low" in self.table.columns else self.overall
        estimate_column = find_estimate_column(table.columns)
        labels = table[:, : table.columns.index(estimate_column)]
        if not labels.width:
            labels = pl.DataFrame({"state": ["start"]})
        values = table.select("low", "high", value=estimate_column)
        title = self.title if table is self.table else "Expected return from the start"
        yield from iter_value_plots(title, labels.hstack(values), labels.columns)


def read_estimate(
    path: str | os.PathLike[str],
    header: dict,
    arrays: Mapping[str, np.ndarray],
    model_readers: Mapping[str, Callable[[ModelData], ValueModel]],
) -> Estimate:
    """Return the estimate in the model file `path`. `model_readers` has the reader of each kind of model."""
    if header["kind"] not in model_readers:
        raise InputError(
            f"{path} holds a model of the kind {truncate_repr(header['kind'])}, which this release does "
            "not know. Upgrade stateworth to load this newer file."
        )
    model = model_readers[header["kind"]](ModelData(header["model"], _select_arrays(arrays, "model/")))
    fields = header["estimate"]
    return LoadedEstimate(
        command="estimate",
        title=str(fields["title"]),
        summary=tuple(map(str, fields["summary"])),
        findings=tuple(
            Finding(str(kind), str(message), str(advice), count)
            for kind, message, advice, count in fields["findings"]
        ),
        # An argument that was not saved, such as a table, becomes a placeholder in a report's command.
        arguments={name: object() if value is None else value for name, value in fields["arguments"].items()},
        table=model.table,
        overall=decode_frame(arrays["overall"]),
        state_columns=tuple(map(str, fields["state_columns"])),
        group_columns=tuple(map(str, fields["group_columns"])),
        level=float(fields["level"]),
        reading=str(fields["reading"]),
        model=model,
        transition_counter=decode_counts(header["problem"], _select_arrays(arrays, "problem/")),
    )


def _select_arrays(arrays: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
