import dataclasses
import re

import polars as pl
import pytest
from matplotlib.figure import Figure

import stateworth as sw
from stateworth.report.spec import PlotSpec, TableSection


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LossHistory(sw.Result):
    """A result class that the renderers know nothing about."""

    table: pl.DataFrame

    def build_report_spec(self):
        return dataclasses.replace(
            super().build_report_spec(),
            build_main_sections=lambda max_row_count: [TableSection("Losses", self.table)],
            iter_plots=lambda: iter([PlotSpec("Loss by epoch", lambda ax: ax.plot(self.table["loss"]))]),
        )


def test_renderers_support_new_result_class(tmp_path):
    result = LossHistory(command="fit", title="Training", table=pl.DataFrame({"loss": [2.5, 1.5]}))
    assert repr(result).split() == ["Training", "loss", "2.5", "1.5"]
    assert result.plot(Figure().add_subplot()).get_title() == "Loss by epoch"
    assert "<h2>Losses</h2>" in result._repr_html_()
    result.save(tmp_path / "report.html")
    assert "Loss by epoch" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    "result_class",
    [sw.Result, sw.Estimate, sw.Improvement, sw.Policy, sw.Simulation, sw.Solution, sw.Study, sw.Finding],
)
def test_result_class_documents_every_field(result_class):
    documented_names = set(re.findall(r"^    (\w+): ", result_class.__doc__, re.MULTILINE))
    assert documented_names >= {field.name for field in dataclasses.fields(result_class)}
