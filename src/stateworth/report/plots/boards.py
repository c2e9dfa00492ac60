"""The plot of a game's board."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from stateworth.report.spec import PlotSpec

_FONT_SIZE = 12
_LINE_HEIGHT_INCHES = 0.22
_TITLE_HEIGHT_INCHES = 0.8


def build_board_plot(title: str, lines: Sequence[str]) -> PlotSpec:
    """Return a plot of the text diagram `lines`, in a monospaced font."""

    def draw_plot(ax: Axes) -> None:
        ax.set_axis_off()
        text = "\n".join(lines)
        properties = {"ha": "center", "va": "center", "multialignment": "left", "parse_math": False}
        ax.text(0.5, 0.5, text, properties, family="monospace", fontsize=_FONT_SIZE, usetex=False)

    return PlotSpec(title, draw_plot, height=_TITLE_HEIGHT_INCHES + _LINE_HEIGHT_INCHES * len(lines))
