"""Rendering of a report as a self-contained HTML page, or as an HTML fragment for a notebook."""

import re
from base64 import b64encode
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import jinja2
import polars as pl
from markupsafe import Markup

from stateworth.messages import escape_control_characters
from stateworth.report.formatting import compute_decimal_padding, format_columns, format_label
from stateworth.report.plots.figure import render_default_plot, render_plot
from stateworth.report.reproduction import format_reproduction_command
from stateworth.report.row_selection import limit_rows
from stateworth.report.slider import build_slider_content
from stateworth.report.spec import PlotSpec, ReportSpec, TableSection
from stateworth.version import __version__

MAX_PAGE_ROW_COUNT = 5_000  # Per table.
MAX_PAGE_TABLE_BYTES = 2_000_000  # For all tables together.
MAX_NOTEBOOK_ROW_COUNT = 20

_ESTIMATED_BYTES_PER_CELL = 32


class _Cell(NamedTuple):
    text: str
    padding: int | None  # Right padding, in digit widths, that aligns the decimal points. None for text.


class _Heading(NamedTuple):
    text: str
    is_numeric: bool


class _FormattedTable(NamedTuple):
    title: str
    truncation_note: str
    headings: list[_Heading]
    rows: list[tuple[_Cell, ...]]


class _InlinePlot(NamedTuple):
    title: str
    svg: Markup
    width_inches: float


def render_page(spec: ReportSpec) -> str:
    """Return `spec` as a complete HTML page that makes no network requests."""
    slider = spec.build_slider()
    return _render_template(
        "page.html",
        report=spec,
        tables=_render_page_tables(spec),
        plots=[_render_inline_plot(plot) for plot in spec.iter_plots()],
        slider=None if slider is None else build_slider_content(slider),
        reproduction_command=format_reproduction_command(spec.command, spec.arguments),
        version=__version__,
    )


def render_notebook_view(spec: ReportSpec) -> str:
    """Return `spec` as an HTML fragment. It omits CSS and JavaScript, which could affect the notebook."""
    return _render_template(
        "notebook.html",
        report=spec,
        tables=_render_tables(spec.build_main_sections(MAX_NOTEBOOK_ROW_COUNT), spec.label_columns),
        base64_svg=b64encode(render_default_plot(spec, "svg")).decode(),
    )


def _render_page_tables(spec: ReportSpec) -> Markup:
    """Render all tables of `spec`, halving the row limit until they fit in `MAX_PAGE_TABLE_BYTES`."""
    column_count = max(next(spec.iter_batches()).width, 1)
    estimated_row_capacity = MAX_PAGE_TABLE_BYTES // _ESTIMATED_BYTES_PER_CELL // column_count
    max_row_count = max(1, min(MAX_PAGE_ROW_COUNT, estimated_row_capacity))
    while True:
        sections = [*spec.build_main_sections(max_row_count), *spec.build_detail_sections(max_row_count)]
        if spec.overall is not None:
            sections.append(limit_rows(spec.overall, max_row_count))
        markup = _render_tables(sections, spec.label_columns)
        if len(markup.encode()) <= MAX_PAGE_TABLE_BYTES or max_row_count == 1:
            return markup
        max_row_count //= 2


def _render_tables(sections: Sequence[TableSection], label_columns: Sequence[str]) -> Markup:
    tables = [_format_table(section, label_columns) for section in sections]
    return Markup(_render_template("tables.html", tables=tables))


def _format_table(section: TableSection, label_columns: Sequence[str]) -> _FormattedTable:
    schema = section.table.schema
    texts_by_column = format_columns(section.table, label_columns, section.interval_columns)
    columns = [_build_cells(texts, schema[name]) for name, texts in texts_by_column.items()]
    return _FormattedTable(
        title=section.title,
        truncation_note=section.truncation_note,
        headings=[_Heading(format_label(name), dtype.is_numeric()) for name, dtype in schema.items()],
        rows=list(zip(*columns, strict=True)),
    )


def _build_cells(texts: list[str], dtype: pl.DataType) -> list[_Cell]:
    paddings = compute_decimal_padding(texts) if dtype.is_numeric() else [None] * len(texts)
    return list(map(_Cell, texts, paddings, strict=True))


def _render_inline_plot(plot: PlotSpec) -> _InlinePlot:
    document = render_plot(plot, "svg", transparent=True).decode()
    element = document[document.index("<svg") :]
    # Matplotlib's style rule has a universal selector, which would apply to the whole page.
    element = re.sub(r"<style.*?</style>", "", element, count=1)
    return _InlinePlot(plot.title, Markup(element), round(plot.width, 2))


def _render_template(template_name: str, **variables: object) -> str:
    return _get_jinja_environment().get_template(template_name).render(variables)


@cache
def _get_jinja_environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("stateworth.report")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["escape_controls"] = escape_control_characters
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment
