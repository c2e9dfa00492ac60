"""The result of `estimate` with `versus`: each group's values minus those of the baseline group.

The `versus` column is read as the last `by` column, so each group is estimated as it is without `versus`. A
*stratum* is one combination of the other `by` columns, and groups are compared only within a stratum.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from stateworth import limits
from stateworth.array_types import IntArray
from stateworth.errors import InputError
from stateworth.estimation.difference_intervals import compute_normal_quantile, subtract_values
from stateworth.estimation.findings import collect_findings, format_labels
from stateworth.estimation.group_correlation import estimate_correlation
from stateworth.estimation.inputs import EstimationInput, EstimationSettings, load_estimation_input
from stateworth.estimation.result_tables import build_labeled_table
from stateworth.logs.clusters import group_by_cluster
from stateworth.logs.columns import ColumnResolver
from stateworth.logs.encoding import sort_labels
from stateworth.logs.options import LogOptions
from stateworth.messages import format_argument, format_count, format_estimate, format_list, truncate_repr
from stateworth.methods.base import Method
from stateworth.numerics.intervals import IntervalEstimate
from stateworth.results.base import Finding
from stateworth.results.differences import GroupDifferences
from stateworth.results.estimate import Estimate
from stateworth.tables.label_order import sort_by_labels
from stateworth.tables.readers import open_chunks

_MAX_SUMMARIZED_COUNT = 5  # The number of differences that the summary lists, overall and by state.
_MAX_ADJUSTED_LEVEL = 1 - 1e-15  # A level closer to 1 is rounded to 1.


class _Pairs(NamedTuple):
    """The comparisons: their labels, of which the last is the group, and their nodes, or -1 if absent."""

    labels: pl.DataFrame
    nodes: IntArray
    baseline_nodes: IntArray


def estimate_group_differences(
    source: object, options: LogOptions, settings: EstimationSettings, method: Method, versus: str
) -> Estimate:
    """Compare the groups of the column `versus` of the log `source`, by state and overall.

    Raises:
        InputError: If the log cannot be read, or if `versus` is not one column with at least two groups.
    """
    inputs = _load_groups(source, options, settings, versus)
    log, group_labels = inputs.log, inputs.group_labels
    *stratum_columns, versus_column = group_labels.columns
    groups = sort_by_labels(sort_labels(group_labels.select(versus_column).unique()), [versus_column])
    if groups.height < 2:
        raise InputError(
            f"{format_argument('versus', versus)} needs at least two groups, but that column is "
            f"{truncate_repr(groups.item())} in every episode."
        )
    by_state = _pair_nodes(log.states, groups.to_series(), first_node=0)
    overall = _pair_nodes(group_labels, groups.to_series(), first_node=len(log.states))
    nodes = np.concatenate([by_state.nodes, overall.nodes])
    baseline_nodes = np.concatenate([by_state.baseline_nodes, overall.baseline_nodes])
    state_rows, overall_rows = slice(len(by_state.nodes)), slice(len(by_state.nodes), None)

    fit = inputs.fit_values(method)
    correlation = estimate_correlation(inputs, method, fit, nodes, baseline_nodes)
    differences = subtract_values(fit, nodes, baseline_nodes, correlation, inputs.level)

    def compute_differences(level: float) -> IntervalEstimate:
        level_fit = replace(inputs, level=level).fit_values(method)
        return subtract_values(level_fit, nodes, baseline_nodes, correlation, level)

    def build_table(pairs: _Pairs, rows: slice) -> pl.DataFrame:
        baseline = groups.to_series().gather(np.zeros(len(pairs.nodes), int))
        difference, low, high = (array[rows] for array in differences)
        return build_labeled_table(
            pairs.labels, {"baseline": baseline, "difference": difference, "low": low, "high": high}
        )

    table, overall_table = build_table(by_state, state_rows), build_table(overall, overall_rows)
    significant_states, significant_groups = (
        _find_significant_rows(differences, rows, inputs.level, compute_differences)
        for rows in (state_rows, overall_rows)
    )
    visit_counts = np.append(fit.statistics.visit_counts, 0)  # An absent node, -1, has no visits.
    *label_columns, versus_column = table.columns[: by_state.labels.width]
    unit = f", in {log.reward_unit}" if log.reward_unit else ""
    return GroupDifferences(
        command="estimate",
        title=f"Difference in expected return by {versus_column}{unit}",
        summary=(
            *_describe_overall(overall_table, significant_groups, inputs),
            *_describe_states(table, significant_states),
            _describe_method(inputs, method, is_correlated=correlation is not None),
        ),
        findings=(
            *log.findings,
            *_report_absent_states(by_state),
            *fit.findings,
            *collect_findings(fit, log.states, inputs.truncation_mode),
        ),
        table=table,
        overall=overall_table,
        state_columns=tuple(label_columns[len(stratum_columns) :]),
        group_columns=tuple(label_columns[: len(stratum_columns)]),
        level=inputs.level,
        reading=log.description,
        versus_column=versus_column,
        visit_counts=pl.Series(
            np.minimum(visit_counts[by_state.nodes], visit_counts[by_state.baseline_nodes])
        ),
    )


def _load_groups(
    source: object, options: LogOptions, settings: EstimationSettings, versus: str
) -> EstimationInput:
    """Read the log with `versus` as its last `by` column, and group its episodes by cluster."""
    if not isinstance(versus, str) or not versus.strip():
        raise InputError(f"`versus` must be the name of one column, not {truncate_repr(versus)}.")
    chunks = open_chunks(source, encoding=options.encoding, decimal=options.decimal, sheet=options.sheet)
    resolver = ColumnResolver(chunks[0], options)
    by = resolver.resolve_columns("by")
    if "," in versus and versus not in resolver.columns:
        raise InputError(
            f"`versus` must be one column, not {truncate_repr(versus)}. Name the other columns with `by`."
        )
    if resolver.require_column(versus) in by:
        raise InputError(f"{format_argument('versus', versus)} is also in `by`. Remove it from `by`.")

    def reword_for_versus(message: str) -> str:
        """Make the log reader's `message` name `versus`, whose column the reader receives within `by`."""
        if by and "`by" in message:
            return f"{message} Here {format_argument('versus', versus)} counts as one of the `by` columns."
        return message.replace("`by", "`versus")

    try:
        inputs = load_estimation_input(
            chunks, replace(options, by=[*by, versus]), settings, with_actions=False
        )
    except InputError as error:
        raise InputError(reword_for_versus(str(error))) from None
    findings = tuple(
        replace(finding, advice=reword_for_versus(finding.advice)) for finding in inputs.log.findings
    )
    return replace(
        inputs, log=replace(inputs.log, findings=findings), dataset=group_by_cluster(inputs.dataset)
    )


def _pair_nodes(labels: pl.DataFrame, groups: pl.Series, first_node: int) -> _Pairs:
    """Pair each node with the node of the baseline group whose other labels are the same.

    Args:
        labels: The labels of consecutive nodes, including the column `groups.name`.
        groups: The distinct labels in that column. The first is the baseline.
        first_node: The node of the first row of `labels`.

    Returns:
        A pair for each other group and each label that occurs in that group or in the baseline group.
    """
    key_columns = [name for name in labels.columns if name != groups.name]
    keys = [f"key{index}" for index in range(len(key_columns))]  # These cannot clash with the added columns.
    ranks = groups.to_frame("group").with_row_index("rank")
    rows = pl.DataFrame(dict(zip([*keys, "group"], labels.select(*key_columns, groups.name), strict=True)))
    rows = rows.with_row_index("node", first_node).join(ranks, on="group", nulls_equal=True).drop("group")
    baseline_rows = rows.filter(rank=0).drop("rank").rename({"node": "baseline_node"})
    if baseline_rows.height * len(groups) > limits.MAX_STATE_COUNT:
        raise InputError(
            f"{format_argument('versus', groups.name)} has {len(groups):,} groups, which need more than "
            f"{limits.MAX_STATE_COUNT:,} comparisons. Choose a column with fewer distinct values."
        )
    pairs = baseline_rows.join(ranks[1:].select("rank"), how="cross").join(
        rows.filter(pl.col("rank") > 0), on=[*keys, "rank"], how="full", coalesce=True, nulls_equal=True
    )
    pairs = sort_by_labels(pairs, [*keys, "rank"])
    pair_labels = [pairs[key].alias(name) for key, name in zip(keys, key_columns, strict=True)]
    nodes, baseline_nodes = (
        pairs[name].cast(int).fill_null(-1).to_numpy() for name in ("node", "baseline_node")
    )
    return _Pairs(pl.DataFrame([*pair_labels, groups.gather(pairs["rank"])]), nodes, baseline_nodes)


@np.errstate(all="ignore")
def _find_significant_rows(
    differences: IntervalEstimate,
    rows: slice,
    level: float,
    compute_differences: Callable[[float], IntervalEstimate],
) -> IntArray:
    """Return the indices within `rows` that differ from 0 after Bonferroni's correction, strongest first.

    Args:
        differences: The differences, with intervals at `level`.
        rows: The family of comparisons.
        level: The confidence level for the whole family.
        compute_differences: Returns `differences` at another level. It takes a pass over the log, so it is
            called only if a difference is significant in the normal approximation.
    """

    def compute_margin_ratios(estimate: IntervalEstimate) -> np.ndarray:
        """Return each difference divided by its distance to the limit on the side of 0."""
        value, low, high = (array[rows] for array in estimate)
        return abs(value) / np.where(value > 0, value - low, high - value)

    test_count = int((~np.isnan(differences.low[rows])).sum())
    ratios = compute_margin_ratios(differences)
    if test_count > 1:
        adjusted_level = min(1 - (1 - level) / test_count, _MAX_ADJUSTED_LEVEL)
        ratios *= compute_normal_quantile(level) / compute_normal_quantile(adjusted_level)
        if (ratios > 1).any():
            ratios = np.minimum(ratios, compute_margin_ratios(compute_differences(adjusted_level)))
    indices = np.flatnonzero(ratios > 1)
    return indices[np.argsort(-ratios[indices], kind="stable")]


def _describe_overall(
    overall: pl.DataFrame, significant_rows: IntArray, inputs: EstimationInput
) -> Iterator[str]:
    """Yield a sentence for each of the first few overall differences, and one on their significance."""
    is_significant = np.isin(np.arange(overall.height), significant_rows)
    listed_rows = np.sort(np.argsort(~is_significant, kind="stable")[:_MAX_SUMMARIZED_COUNT])
    for *stratum, group, baseline, difference, low, high in overall[listed_rows].iter_rows():
        conditions = (
            f"{name} {format_labels((label,))}" for name, label in zip(overall.columns, stratum, strict=False)
        )
        scope = f" with {' and '.join(conditions)}" if stratum else ""
        comparison = (
            f"{overall.columns[len(stratum)]} {format_labels((group,))} minus {format_labels((baseline,))}"
        )
        estimate = format_estimate(difference, low, high, inputs.level, inputs.log.reward_unit)
        yield f"The expected return of an episode{scope}, for {comparison}, is {estimate}."
    if overall.height > len(listed_rows):
        yield f"The overall table has {format_count(overall.height - len(listed_rows), 'more difference')}."
    if (test_count := overall["low"].count()) == 1:
        yield f"This difference is {'' if len(significant_rows) else 'not '}statistically significant."
    elif test_count:
        yield (
            f"Allowing for multiple comparisons, {len(significant_rows):,} of the {test_count:,} overall "
            f"differences {'is' if len(significant_rows) == 1 else 'are'} statistically significant."
        )


def _describe_states(table: pl.DataFrame, significant_rows: IntArray) -> Iterator[str]:
    """Yield a sentence on the differences by state that multiple comparisons do not explain."""
    if not (test_count := table["low"].count()):
        return
    prefix = f"Allowing for {format_count(test_count, 'comparison')},"
    if not len(significant_rows):
        yield f"{prefix} no difference by state is statistically significant."
        return
    labels = table[significant_rows[: _MAX_SUMMARIZED_COUNT + 1]].drop(
        "baseline", "difference", "low", "high"
    )
    if table[labels.columns[-1]].n_unique() == 1:  # With one comparison, the state identifies the row.
        labels = labels[:, :-1]
    names = map(format_labels, labels.iter_rows())
    yield (
        f"{prefix} {format_count(len(significant_rows), 'difference')} by state "
        f"{'is' if len(significant_rows) == 1 else 'are'} statistically significant: "
        f"{format_list(names, _MAX_SUMMARIZED_COUNT)}."
    )


def _describe_method(inputs: EstimationInput, method: Method, *, is_correlated: bool) -> str:
    horizon = "" if inputs.horizon is None else f", over the next {format_count(inputs.horizon, 'step')}"
    clusters = " The intervals allow for the clusters that occur in several groups." if is_correlated else ""
    return f"Method: {method.label}, at gamma {inputs.gamma:g}{horizon}.{clusters}"


def _report_absent_states(pairs: _Pairs) -> Iterator[Finding]:
    if row_count := int(((pairs.nodes < 0) | (pairs.baseline_nodes < 0)).sum()):
        yield Finding(
            "absent-state",
            f"The difference is null in {format_count(row_count, 'row')}, whose state occurs in only one of "
            "the two groups.",
            "Log more episodes, or merge similar states.",
            row_count,
        )
