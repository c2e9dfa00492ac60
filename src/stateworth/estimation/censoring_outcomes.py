"""Confidence limits for censored waits whose outcome is unknown, in a log whose reward is not the wait.

A wait has an *unknown outcome* if it outlasts every finished wait of its stratum (see `censoring`). The
estimate gives it the mean TD target Q of the longest finished waits. Its true target may be as low or as high
as any value of its group, or 0 if the wait never ends. The limits are widened to those worst cases, as in
Manski (1990).
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth.array_types import FloatArray, IntArray
from stateworth.estimation.bellman_system import BellmanSolution
from stateworth.estimation.calibration import MIN_EPISODE_COUNT
from stateworth.estimation.censoring import CensoringAdjustment
from stateworth.estimation.censoring_limits import (
    MAX_AGE_BIAS_RATIO,
    MAX_BOUNDED_FRACTION,
    MAX_REPORTED_FRACTION,
    append_start_means,
    replace_estimates,
    report_long_waits,
)
from stateworth.estimation.sufficient_statistics import compute_sufficient_statistics
from stateworth.estimation.tabular import TabularFit, compute_tail_factors
lazy from stateworth.estimation.horizon import compute_feasible_range

_MESSAGE = (
    f"From {{states}}, more than {MAX_BOUNDED_FRACTION:.0%} of the episodes reach a wait that is longer than "
    "any that had ended when the log was exported. The outcomes of those waits are unknown, so the interval "
    f"allows for any outcome, and above {MAX_REPORTED_FRACTION:.0%} the value is null."
)
_EXTRA_ADVICE = (
    " If those episodes have in fact ended, include them in `complete`. If they were not observed until the "
    "export, use `terminated` in place of `complete`, and omit `as_of`."
)


class _UnknownOutcomes(NamedTuple):
    """Expected discounted sums over the waits with unknown outcomes, with an element for each state.

    Attributes:
        wait_count: The number of such waits.
        decrease: The largest decrease in the value that their true outcomes can cause.
        increase: The largest increase in the value that their true outcomes can cause.
    """

    wait_count: FloatArray
    decrease: FloatArray
    increase: FloatArray


def bound_unknown_outcomes(
    fit: TabularFit, censoring: CensoringAdjustment, labels: pl.DataFrame, gamma: float
) -> TabularFit:
    """Return `fit` with the statistics of the original episodes, and limits that allow for unknown outcomes.

    The arguments are those of `censoring_limits.bound_censored_fit`.
    """
    dataset = censoring.original
    statistics = compute_sufficient_statistics(
        dataset, gamma, "continue", is_first_visit=False, count_transitions=True
    )
    unknown = _sum_unknown_outcomes(censoring.strata, censoring.solution, dataset.state_group)
    count, decrease, increase = (append_start_means(sums, statistics) for sums in unknown)
    if fit.horizon is not None:
        # The sums have the extra discount (1 - 1 / horizon)^t, which is at least this for t < horizon.
        min_discount = (1 - 1 / fit.horizon) ** (fit.horizon - 1)
        decrease, increase = decrease / min_discount, increase / min_discount
        feasible_range = compute_feasible_range(
            statistics, np.arange(dataset.group_count), gamma, fit.horizon
        )
        statistics = replace(statistics, feasible_range=feasible_range)
    age_bias = MAX_AGE_BIAS_RATIO * append_start_means(censoring.age_correction, statistics)

    # The adjusted rewards have a wider range than the real rewards, so `fit` may be outside the real range.
    value = np.clip(fit.value, *statistics.feasible_range[:, dataset.node_group])
    limit_range = statistics.feasible_range * compute_tail_factors(statistics, dataset)
    min_limit, max_limit = limit_range[:, dataset.node_group]
    low = np.clip(fit.low - decrease + np.minimum(age_bias, 0), min_limit, value)
    high = np.clip(fit.high + increase + np.maximum(age_bias, 0), value, max_limit)

    count[np.isnan(value)] = 0
    findings = report_long_waits(count > MAX_BOUNDED_FRACTION, count, labels, _MESSAGE, _EXTRA_ADVICE)
    return replace_estimates(fit, statistics, [value, low, high], count > MAX_REPORTED_FRACTION, findings)


def _sum_unknown_outcomes(
    strata: pl.DataFrame, solution: BellmanSolution, state_group: IntArray
) -> _UnknownOutcomes:
    state_count = len(state_group)
    states = pl.DataFrame({"group": state_group, "V": solution.value[:state_count]})
    V, Q, probability = pl.col("V"), pl.col("tail_value"), pl.col("unknown_probability")
    ranges = states.select(min_value=V.min().over("group"), max_value=V.max().over("group"))
    strata = strata.hstack(ranges[strata["state"]]).with_columns(
        decrease=probability * (Q - pl.min_horizontal("min_value", Q, 0)),
        increase=probability * (pl.max_horizontal("max_value", Q, 0) - Q),
    )

    def compute_mean(name: str) -> pl.Expr:
        return pl.col(name).dot("count") / pl.sum("count")

    def compute_worst_case(name: str) -> pl.Expr:
        """Return the maximum of the column `name` over a state's frequent actions and the state's mean.

        The bound must hold for any target policy, which may always take one of those actions.
        """
        common_values = pl.col(name).filter(pl.col("count") >= MIN_EPISODE_COUNT)
        return pl.max_horizontal(compute_mean(name), common_values.max())

    terms = strata.group_by("state").agg(
        compute_mean("unknown_probability"), compute_worst_case("decrease"), compute_worst_case("increase")
    )
    node_terms = np.zeros((len(solution.value), len(_UnknownOutcomes._fields)))
    node_terms[terms["state"].to_numpy()] = terms.drop("state").to_numpy()
    return _UnknownOutcomes(*solution.propagate(node_terms)[:state_count].clip(min=0).T)
