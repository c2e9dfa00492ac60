"""Step weights for a log whose episodes terminate at an unrecorded time after their last row.

Without the waits of the terminations, there is no product-limit estimate. A step's *follow-up* is the time
from its row to the export. It is independent of the step's outcome, so the steps with a long follow-up are an
unbiased sample, and nearly all of them have finished. The estimate uses those steps. The few that have not
finished have unknown outcomes, for which `censoring_outcomes` widens the interval.
"""

import polars as pl

from stateworth.estimation.censoring_curves import BIN_BITS, CENSORED

# The minimum follow-up is chosen so that at most this factor times sqrt(n) of a stratum's n censored waits
# are used. The bias that they cause then decreases as fast as the standard error. Heuristic.
_UNFINISHED_COUNT_FACTOR = 0.25

# At least this fraction of a stratum's steps is used, which at most doubles the variance.
_MIN_USED_FRACTION = 0.5

_UNUSED_STEP_WEIGHT = 1e-6  # It is positive, so that a stratum has an estimate if any step has finished.


def compute_follow_up_weights(histogram: pl.DataFrame) -> pl.DataFrame:
    """Return each key of a `histogram` of follow-up times, in order, and the weight of its steps."""
    count, censored = pl.col("count"), pl.col("censored")
    bins = histogram.group_by("key").agg(
        count.sum(), censored=count.filter(pl.col("outcome") == CENSORED).sum()
    )
    has_few_censored = censored.cum_sum(reverse=True) <= _UNFINISHED_COUNT_FACTOR * censored.sum().sqrt()
    is_needed = count.cum_sum(reverse=True) - count < _MIN_USED_FRACTION * count.sum()
    is_used = (has_few_censored | is_needed).over(pl.col("key") // 2**BIN_BITS)
    return bins.sort("key").select("key", weight=pl.when(is_used).then(1.0).otherwise(_UNUSED_STEP_WEIGHT))
