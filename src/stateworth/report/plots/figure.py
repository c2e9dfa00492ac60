"""Drawing of a `PlotSpec` on Matplotlib axes, and its encoding as PNG, SVG or PDF."""

import io
import textwrap
import warnings

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
lazy from matplotlib import pyplot

from stateworth.errors import InputError
from stateworth.report.formatting import format_label
from stateworth.report.plots import style
from stateworth.report.spec import PlotSpec, ReportSpec

_DOTS_PER_INCH = 180
_PADDING_INCHES = 0.08
_TITLE_FONT_SIZE = 11
_TITLE_POINTS_PER_CHARACTER = 6.6  # The mean width of a bold character at that font size.
_MIN_TITLE_LINE_LENGTH = 24
_OMITTED_METADATA_KEYS = {  # Dates and version numbers would make the output differ between runs.
    "png": (),
    "svg": ("Date", "Creator", "Format", "Type"),
    "pdf": ("CreationDate", "Creator", "Producer"),
}
_MISSING_GLYPH_WARNING = "Glyph .* missing|Matplotlib currently does not support"


def draw_default_plot(spec: ReportSpec, ax: Axes | None = None) -> Axes:
    """Draw the first plot of `spec` on `ax`, or on a new figure if `ax` is None, and return the axes."""
    plot = next(spec.iter_plots())
    if ax is None:
        # Only a figure that pyplot manages is displayed by notebooks and by pyplot.show().
        ax = pyplot.figure(figsize=(plot.width, plot.height), layout="constrained").add_subplot()
    elif not isinstance(ax, Axes):
        raise InputError(f"`ax` must be a single Matplotlib Axes, not {type(ax).__name__}.")
    _draw_plot(plot, ax)
    return ax


def render_default_plot(spec: ReportSpec, image_format: str) -> bytes:
    """Return the first plot of `spec` encoded in `image_format`, which is "png", "svg" or "pdf"."""
    return render_plot(next(spec.iter_plots()), image_format)


def render_plot(plot: PlotSpec, image_format: str, *, transparent: bool = False) -> bytes:
    """Return `plot` encoded in `image_format`: "png", "svg" or "pdf". The output is deterministic."""
    settings = matplotlib.rc_context(
        {
            "pdf.fonttype": 42,  # Embed TrueType fonts, because many publishers reject Type 3 fonts.
            "svg.fonttype": "none",  # Write text as text elements, not as paths.
            "svg.hashsalt": plot.title.encode().hex(),  # Element ids are stable, and differ between plots.
        }
    )
    omitted_metadata = dict.fromkeys(_OMITTED_METADATA_KEYS[image_format])
    stream = io.BytesIO()
    with settings, warnings.catch_warnings():
        warnings.filterwarnings("ignore", _MISSING_GLYPH_WARNING)
        layout = ConstrainedLayoutEngine(w_pad=_PADDING_INCHES, h_pad=_PADDING_INCHES)
        figure = Figure((plot.width, plot.height), layout=layout)
        _draw_plot(plot, figure.add_subplot())
        figure.savefig(
            stream,
            format=image_format,
            dpi=_DOTS_PER_INCH,
            transparent=transparent,
            metadata=omitted_metadata,
        )
    return stream.getvalue()


def _draw_plot(plot: PlotSpec, ax: Axes) -> None:
    plot.draw(ax)
    width_points, _ = style.get_size_in_points(ax)
    line_length = max(_MIN_TITLE_LINE_LENGTH, int(width_points / _TITLE_POINTS_PER_CHARACTER))
    title = textwrap.fill(format_label(plot.title), line_length)
    ax.set_title(title, fontsize=_TITLE_FONT_SIZE, fontweight="bold", **style.get_literal_text_properties())
