"""Off-policy evaluation: the values of a target policy, from a log of the behavior policy.

Both the model-based estimate and weighted importance sampling (WIS) are always computed. The method's
`off_policy_estimator` determines which is reported:

- "model": the model-based estimate.
- "importance-sampling": WIS.
- "guarded-model": the model-based estimate, corrected by WIS in groups that fail the Markov test. A
  propensity that varies within a state-action pair also shows that the state omits a variable, so WIS
  corrects the values of such a group wherever its effective sample size is sufficient.

Action values are always model-based, but their overall value is corrected like that of state values.
"""

import numpy as np

from stateworth.array_types import FloatArray
from stateworth.estimation.calibration import MIN_EPISODE_COUNT
from stateworth.estimation.result_tables import to_count_column
from stateworth.methods.base import Method
from stateworth.numerics.intervals import IntervalEstimate
from stateworth.offline.dataset import OfflineDataset
from stateworth.offline.findings import check_policy_values
from stateworth.offline.importance_sampling import build_wis_intervals, estimate_weighted_importance
from stateworth.offline.intervals import select_estimate, slice_estimate, widen_estimate
from stateworth.offline.model_based import evaluate_in_model
from stateworth.offline.result_tables import (
    ValueReport,
    build_action_table,
    build_overall_table,
    build_state_table,
)
from stateworth.offline.summaries import format_value_title, summarize_policy_values
from stateworth.offline.target_policy import align_target_policy


def estimate_policy_values(
    data: OfflineDataset, policy: object, method: Method, by_action: bool
) -> ValueReport:
    """Estimate the values of a target policy.

    Args:
        data: The log.
        policy: The `policy` argument of `estimate`.
        method: A method that has an `off_policy_estimator`.
        by_action: Whether the table has a row for each state and action, instead of each state.

    Returns:
        The table of values, and the target policy's expected return.

    Raises:
        InputError: `policy` is invalid, or none of its states is in the log.
    """
    target = align_target_policy(data, policy)
    model = evaluate_in_model(data, target.probabilities)
    wis = estimate_weighted_importance(data, target.probabilities, model.imputed_values)
    wis_values = build_wis_intervals(data, wis, model)

    estimator = method.off_policy_estimator
    is_wis_only = estimator == "importance-sampling"
    is_wis_corrected = estimator == "guarded-model"
    node_values = wis_values if is_wis_only else model.node_values
    if is_wis_corrected:
        corrected_values = _combine_model_and_wis(node_values, wis_values, wis.effective_sample_size)
        node_group = data.dataset.node_group
        is_wis_reliable = wis.effective_sample_size >= MIN_EPISODE_COUNT
        needs_correction = data.is_non_markov[node_group] | (data.is_weighted[node_group] & is_wis_reliable)
        node_values = select_estimate(needs_correction, corrected_values, node_values)

    node_values = data.inherit_behavior_margins(node_values, slice(None))
    wis_values = data.inherit_behavior_margins(wis_values, slice(None))

    starts = data.start_nodes
    target_return = slice_estimate(node_values, starts)
    wis_return = None if is_wis_only else slice_estimate(wis_values, starts)
    if by_action:
        extra_columns = {
            "visits": to_count_column(data.mdp.step_counts),
            "no_evidence": model.pair_gap.unsupported_fraction,
        }
        action_values = data.inherit_behavior_margins(model.action_values, data.mdp.pair_state)
        table = build_action_table(data, action_values, extra_columns)
    else:
        statistics = data.behavior_fit.statistics
        extra_columns = {
            "visits": to_count_column(statistics.visit_counts),
            "episodes": to_count_column(statistics.episode_counts),
            "effective_episodes": wis.effective_sample_size,
            "no_evidence": model.node_gap.unsupported_fraction,
        }
        table = build_state_table(data, node_values, extra_columns)

    findings = check_policy_values(
        data, target, model, wis.effective_sample_size[starts], is_wis_corrected and not by_action
    )
    return ValueReport(
        title=format_value_title(data, "the target policy", by_action),
        summary=summarize_policy_values(data, method, target_return, wis_return),
        findings=tuple(findings),
        table=table,
        overall=build_overall_table(data, target_return),
    )


def _combine_model_and_wis(
    model: IntervalEstimate, wis: IntervalEstimate, effective_sample_size: FloatArray
) -> IntervalEstimate:
    """Correct a `model` estimate that may be biased.

    Where `effective_sample_size` is at least `MIN_EPISODE_COUNT`, the result has the limits of `wis`. Its
    value is `model.value` if that lies within those limits, and otherwise `wis.value`. Elsewhere the result
    is `model`, with its interval widened to include the interval of `wis`.
    """
    is_model_rejected = (model.value < wis.low) | (model.value > wis.high)
    replaced = wis._replace(value=np.where(is_model_rejected, wis.value, model.value))
    return select_estimate(effective_sample_size >= MIN_EPISODE_COUNT, replaced, widen_estimate(model, wis))
