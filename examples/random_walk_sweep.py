"""The experiment of Sutton and Barto's figures 7.2, 12.6 and 12.8.

It measures the RMS error of TD on the 19-state random walk, averaged over the first 10 episodes, as a
function of the step size.
"""

import numpy as np
import polars as pl
from plotting import report_curves

import stateworth as sw

STEP_SIZES = [0, 0.01, 0.02, 0.03, *np.arange(1, 21) / 20]
MAX_REPORTED_ERROR = 9  # A method that diverges is reported with this error.


def report_error_by_step_size(
    title: str, parameter: str, values: list[float], **fixed_parameters: str
) -> None:
    """Report one curve of error against step size for each of the `values` of a parameter of TD.

    Args:
        title: The title of the table and the figure.
        parameter: The parameter that differs between the curves: "n" or "lambda".
        values: The values of that parameter.
        **fixed_parameters: The parameters of TD that all curves share.
    """
    # A method whose parameters are lists is a sweep over all of their combinations.
    sweep = sw.TD(**{parameter: values}, step=STEP_SIZES, **fixed_parameters)
    study = sw.compare("random-walk:states=19", sweep, runs=500, at=range(1, 11))

    rms_error = pl.col("rms").fill_null(np.inf)  # The error is null after divergence.
    errors = study.table.group_by("method").agg(error=rms_error.mean().clip(0, MAX_REPORTED_ERROR))
    table = study.sweep.join(errors, on="method", maintain_order="left").cast({parameter: pl.String})
    report_curves(table, title=title, x="step", y="error", by=parameter, ylim=(0.25, 0.55))
