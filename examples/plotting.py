"""Output shared by the textbook examples: print a table of curves, and plot them with `--figures DIR`."""

import argparse
import sys
from pathlib import Path

import polars as pl
lazy import matplotlib.pyplot as plt

MAX_PRINTED_ROWS = 30


def report_curves(
    table: pl.DataFrame, *, title: str, x: str, y: str, by: str, ylim: tuple[float, float] | None = None
) -> None:
    """Print one curve for each value of the column `by`, and plot the curves if the script has `--figures`.

    Args:
        table: One row for each point of each curve.
        title: The title of the table and the figure.
        x: The column for the horizontal axis.
        y: The column for the vertical axis.
        by: The column that identifies the curve.
        ylim: The limits of the vertical axis. None fits them to the data.
    """
    curves = table.pivot(by, index=x, values=y)
    row_stride = curves.height // MAX_PRINTED_ROWS + 1
    with pl.Config(
        tbl_rows=MAX_PRINTED_ROWS,
        tbl_cols=-1,
        float_precision=3,
        tbl_formatting="NOTHING",
        tbl_hide_column_data_types=True,
        tbl_hide_dataframe_shape=True,
    ):
        print(title)
        print(curves.gather_every(row_stride))

    output_directory = parse_output_directory()
    if output_directory is None:
        return
    plt.style.use("tableau-colorblind10")
    figure, ax = plt.subplots(figsize=(7.5, 4.2), layout="constrained")
    for (label,), points in table.partition_by(by, as_dict=True).items():
        ax.plot(points[x], points[y], label=label)
    ax.set(title=title, xlabel=x, ylabel=y, ylim=ylim)
    figure.legend(title=by, loc="outside right center")

    script_name = Path(sys.argv[0]).stem
    output_directory.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_directory / f"{script_name}.png", dpi=120)


def parse_output_directory() -> Path | None:
    """Return the value of the running script's `--figures` option, or None if it is absent."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--figures", type=Path, metavar="DIR", help="also save the figure in DIR")
    return parser.parse_args().figures
