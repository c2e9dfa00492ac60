"""A log with actions, together with its empirical MDP and the values of its behavior policy."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from stateworth import methods
from stateworth.array_types import BoolArray, FloatArray, IntArray
from stateworth.estimation.inputs import EstimationInput
from stateworth.estimation.tabular import TabularFit, compute_tail_factors
from stateworth.logs.clusters import group_by_cluster
from stateworth.numerics.intervals import IntervalEstimate
from stateworth.offline.empirical_mdp import EmpiricalMDP, TransitionSums
from stateworth.offline.intervals import widen_estimate
from stateworth.offline.propensity_weights import PropensityWeighting, fit_propensity_weighting
from stateworth.offline.transition_counts import fit_empirical_mdp, fit_weighted_mdp
from stateworth.tables.labels import to_label_text

_BEFORE_START_LABEL = "(start)"
_BEHAVIOR_METHOD = methods.Auto()  # No other method tests the Markov property.


@dataclass(frozen=True)
class OfflineDataset(EstimationInput):
    """The input of action-value estimation, off-policy evaluation and policy improvement.

    Attributes:
        action_labels: The label of each action code.
        mdp: The empirical MDP of the whole log.
        fold_sums: The part of `mdp.sums` that comes from each cross-fitting fold.
        weighting: The step weights of `mdp`, or None if no propensity varies within a state-action pair.
        behavior_fit: The values of the behavior policy for each node, with the Markov test.
    """

    action_labels: pl.Series
    mdp: EmpiricalMDP
    fold_sums: list[TransitionSums]
    weighting: PropensityWeighting | None
    behavior_fit: TabularFit

    @property
    def state_nodes(self) -> slice:
        """The indices of the states in an array with an entry for each node."""
        return slice(self.mdp.state_count)

    @property
    def start_nodes(self) -> slice:
        """The indices of the groups' start nodes, whose values are expected returns of whole episodes."""
        return slice(self.mdp.state_count, None)

    @property
    def is_non_markov(self) -> BoolArray:
        """Whether the test rejects the Markov property in any state of each group."""
        return np.bincount(self.dataset.node_group, self.behavior_fit.markov_z_squared) > 0

    @property
    def is_extrapolated(self) -> BoolArray:
        """Whether much of each group's return lies beyond its longest episodes."""
        extrapolation = self.behavior_fit.extrapolation
        return np.zeros(self.dataset.group_count, bool) if extrapolation is None else extrapolation.weight > 0

    @property
    def has_drift(self) -> BoolArray:
        """Whether each group extrapolates beyond its episodes with a model that the drift test rejects."""
        extrapolation = self.behavior_fit.extrapolation
        if extrapolation is None:
            return np.zeros(self.dataset.group_count, bool)
        return np.logical_or(*extrapolation.drift_sides)

    @property
    def is_weighted(self) -> BoolArray:
        """Whether the steps of each group have propensity weights."""
        if self.weighting is None:
            return np.zeros(self.dataset.group_count, bool)
        return self.mdp.sum_pairs_by_group(self.weighting.is_weighted) > 0

    @property
    def needs_sandwich_variance(self) -> bool:
        """Whether the log has clusters or propensity weights."""
        return self.dataset.is_grouped_by_cluster or self.weighting is not None

    @cached_property
    def tail_factors(self) -> FloatArray:
        """The factors of `estimation.heavy_tails` for the lower and the upper reward tail of each group."""
        return compute_tail_factors(self.behavior_fit.statistics, self.dataset)

    @property
    def limit_range(self) -> FloatArray:
        """The lowest and the highest confidence limit of each group, with shape (2, group count)."""
        return self.behavior_fit.statistics.feasible_range * self.tail_factors

    @cached_property
    def policy_state_labels(self) -> pl.DataFrame:
        """The state labels for a policy table, which allows no null.

        With `history`, the lagged states before the start of an episode are null. They become "(start)".
        """
        labels = self.log.states
        return labels.with_columns(
            to_label_text(column).fill_null(_BEFORE_START_LABEL) for column in labels if column.has_nulls()
        )

    def get_pair_state_labels(self, pair_indices: IntArray) -> pl.DataFrame:
        return self.policy_state_labels[self.mdp.pair_state[pair_indices]]

    def get_pair_action_labels(self, pair_indices: IntArray) -> pl.Series:
        return self.action_labels.gather(self.mdp.pair_action[pair_indices])

    def inherit_behavior_margins(
        self, estimate: IntervalEstimate, nodes: IntArray | slice
    ) -> IntervalEstimate:
        """Widen `estimate` where the behavior policy's interval reflects more than sampling error.

        A margin is the distance from a value to one of its confidence limits. If the behavior policy's margin
        is infinite, or allows for censoring or extrapolation, the margin of `estimate` is at least as large.

        Args:
            estimate: Values under any policy.
            nodes: The node at which each of these values starts.
        """
        fit = self.behavior_fit
        margins = np.array([fit.value - fit.low, fit.high - fit.value])
        is_inherited = np.isinf(margins) | (self.censoring is not None)
        is_inherited |= self.is_extrapolated[self.dataset.node_group]
        low_margin, high_margin = np.where(is_inherited, margins, np.nan)[:, nodes]
        if self.censoring is not None:  # A value that is mostly extrapolated is null under any policy.
            estimate = IntervalEstimate(*np.where(fit.is_determined[nodes], estimate, np.nan))
        value = estimate.value
        min_value, max_value = self.limit_range[:, self.dataset.node_group[nodes]]
        low = np.maximum(value - low_margin, np.minimum(min_value, fit.low[nodes]))
        high = np.minimum(value + high_margin, np.maximum(max_value, fit.high[nodes]))
        return widen_estimate(estimate, IntervalEstimate(value, low, high))

    def estimate_behavior_return(self, method: methods.Method = _BEHAVIOR_METHOD) -> IntervalEstimate:
        """Return each group's expected return per episode under the behavior policy, by `method`."""
        is_already_fitted = method.batch_targets == _BEHAVIOR_METHOD.batch_targets
        fit = self.behavior_fit if is_already_fitted else self.fit_values(method)
        starts = self.start_nodes
        return IntervalEstimate(fit.value[starts], fit.low[starts], fit.high[starts])


def build_offline_dataset(inputs: EstimationInput, fold_count: int = 1) -> OfflineDataset:
    """Fit the empirical MDP and the behavior policy's values to `inputs`, which must include actions."""
    action_labels = inputs.log.actions
    assert action_labels is not None
    inputs = replace(inputs, dataset=group_by_cluster(inputs.dataset))
    mdp, fold_sums = fit_empirical_mdp(inputs, len(action_labels), fold_count)
    if weighting := fit_propensity_weighting(inputs, mdp):
        mdp, fold_sums = fit_weighted_mdp(inputs, mdp, fold_count, weighting)
    return OfflineDataset(
        **vars(inputs),
        action_labels=action_labels,
        mdp=mdp,
        fold_sums=fold_sums,
        weighting=weighting,
        behavior_fit=inputs.fit_values(_BEHAVIOR_METHOD),
    )
