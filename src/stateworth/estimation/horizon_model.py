"""Batch TD with a horizon of N steps: backward induction on the log's empirical model.

With b and W as in `bellman_system`, the k-step values are V_k = b + W V_(k-1), with V_0 = 0. Leaving a start
node takes no step, so its value is the mean of V_N over the first states. A state with no outgoing transition
gets the mean V_k of its group as an imputed value.

A step has the N TD errors reward + gamma V_(k-1)(next state) - V_k(state). The residual pass sums only their
weighted mean. The weight of k is proportional to the group's mean of W^(N-k) 1, the discounted probability of
surviving N - k steps. Each TD error differs from that mean by a function of the state and the next state
alone. A CountSketch of the transition counts (see `residuals`) therefore gives the influence of each sampling
unit on V_N, without N passes over the log.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from stateworth import progress
from stateworth.array_types import FloatArray, IntArray
from stateworth.episodes import Episodes
from stateworth.errors import InputError
from stateworth.estimation.bellman_system import BellmanSolution
from stateworth.estimation.horizon_returns import BootstrapPoints
from stateworth.estimation.residuals import ResidualRequest
from stateworth.estimation.sufficient_statistics import TargetSums
from stateworth.messages import format_argument
from stateworth.numerics.arrays import divide_or_default
from stateworth.numerics.coo import COOMatrix, select_entries
from stateworth.runtime.jit import nonallocating_kernel

NEGLIGIBLE_SURVIVAL = 1e-10  # Steps with a lower discounted probability of being reached change no value.
MAX_INDUCTION_STEPS = 100_000  # This many steps take several seconds, even with one state.


@dataclass(frozen=True)
class EmpiricalModel:
    """The mean rewards and the discounted transition probabilities of a log.

    Attributes:
        node_group: The group index of each node.
        visit_counts: The number of visits to each state, followed by a 0 for each start node.
        target_weight: 1 / the number of visits to each node, or 0 if it has none.
        mean_reward: The vector b.
        transitions: The rows of W that belong to states, sorted by row and then by column.
        starts: The rows of W that belong to start nodes.
    """

    node_group: IntArray
    visit_counts: FloatArray
    target_weight: FloatArray
    mean_reward: FloatArray
    transitions: COOMatrix
    starts: COOMatrix

    def compute_group_means(self, values: FloatArray) -> FloatArray:
        """Return the mean of `values`, which has one element per node, over the visits of each group."""
        sums = np.bincount(self.node_group, self.visit_counts * values)
        return divide_or_default(sums, np.bincount(self.node_group, self.visit_counts))


class HorizonSolution(NamedTuple):
    """The result of backward induction.

    Attributes:
        bellman: V_N. Its `propagate` applies the sum of W^k over k < N, in place of (I - W)^-1.
        mean_next_value: The weighted mean of V_(k-1) over k, which the mean TD error bootstraps from.
        point_values: V_(N-m)(last state) for each bootstrap point of `horizon_returns`.
        point_imputed_weights: The weight of imputed values in each element of `point_values`.
    """

    bellman: BellmanSolution
    mean_next_value: FloatArray
    point_values: FloatArray
    point_imputed_weights: FloatArray


def build_empirical_model(targets: TargetSums, node_group: IntArray, state_count: int) -> EmpiricalModel:
    """Return the model that has the TD target sums `targets`."""
    target_weight = divide_or_default(np.ones(len(node_group)), targets.target_count)
    row, column, weight = targets.bootstrap_weights
    order = np.argsort(_encode_pairs(row, column), kind="stable")
    W = COOMatrix(row, column[order], weight[order] * target_weight[row])
    return EmpiricalModel(
        node_group=node_group,
        visit_counts=targets.target_count * (np.arange(len(node_group)) < state_count),
        target_weight=target_weight,
        mean_reward=targets.reward_sum * target_weight,
        transitions=select_entries(W, row < state_count),
        starts=select_entries(W, row >= state_count),
    )


def compute_mean_survival(model: EmpiricalModel, horizon: int) -> FloatArray:
    """Return each group's mean of W^j 1 in row j, for j from 0 to `horizon`.

    The rows stop before the first j at which W^j 1 is negligible in every state.

    Raises:
        InputError: If there would be more than `MAX_INDUCTION_STEPS` steps.
    """
    survival: FloatArray = np.ones(len(model.node_group))
    rows: list[FloatArray] = []
    while len(rows) <= horizon and survival.max() > NEGLIGIBLE_SURVIVAL:
        if len(rows) > MAX_INDUCTION_STEPS:
            raise InputError(
                f"{format_argument('horizon', horizon)} is too large, because rewards after "
                f"{MAX_INDUCTION_STEPS:,} steps still affect the values. Use a `horizon` of at most "
                f"{MAX_INDUCTION_STEPS}, or a lower `gamma`."
            )
        rows.append(model.compute_group_means(survival))
        survival = multiply_matrix(model.transitions, survival)
    return np.array(rows)


def solve_horizon_values(
    model: EmpiricalModel, mean_survival: FloatArray, points: BootstrapPoints, horizon: int
) -> HorizonSolution:
    """Compute the values for `horizon` steps, given the result of `compute_mean_survival`."""
    node_count = len(model.node_group)
    point_counts = np.diff(points.offsets, append=len(points.state))
    point_columns = np.zeros((len(points.state), 2))
    mean_next_value = np.zeros(node_count)
    step_weights = mean_survival[:horizon] / mean_survival[:horizon].sum(axis=0).clip(min=1)
    for remaining_steps, columns in zip(range(horizon, -1, -1), _iterate_values(model), strict=False):
        if remaining_steps:
            states = np.flatnonzero(point_counts >= remaining_steps)
            point_columns[points.offsets[states] + remaining_steps - 1] = columns[states]
            if remaining_steps <= len(step_weights):
                mean_next_value += step_weights[remaining_steps - 1, model.node_group] * columns[:, 0]
    value, imputed_weight = (columns + multiply_matrix(model.starts, columns)).T
    imputed_weight[model.target_weight == 0] = 1

    self_loops = select_entries(model.transitions, model.transitions.row == model.transitions.column)
    self_visits = sum_powers(np.bincount(self_loops.row, self_loops.data, node_count), horizon)
    bellman = BellmanSolution(
        value=value,
        imputed_weight=imputed_weight,
        target_weight=model.target_weight,
        self_loop_weight=1 - 1 / self_visits,
        has_bootstrapping=True,
        propagate=partial(_propagate_steps, model, horizon),
    )
    return HorizonSolution(bellman, mean_next_value, *point_columns.T.copy())


def _iterate_values(model: EmpiricalModel) -> Iterator[FloatArray]:
    """Yield for k = 0, 1, ... a matrix with the columns V_k and its imputed weight, and 0 at start nodes."""
    state_count = len(model.node_group) - model.node_group.max() - 1
    imputed_states = np.flatnonzero(model.target_weight[:state_count] == 0)
    columns: FloatArray = np.zeros((len(model.node_group), 2))
    while True:
        yield columns
        columns = multiply_matrix(model.transitions, columns)
        columns[:, 0] += model.mean_reward
        if len(imputed_states):
            group_means = model.compute_group_means(columns[:, 0])
            columns[imputed_states, 0] = group_means[model.node_group[imputed_states]]
            columns[imputed_states, 1] = 1


def _propagate_steps(model: EmpiricalModel, horizon: int, b: FloatArray) -> FloatArray:
    x = b = np.ascontiguousarray(b)
    for _ in range(horizon - 1):
        x = b + multiply_matrix(model.transitions, x)
    return x + multiply_matrix(model.starts, x)


def build_td_requests(
    model: EmpiricalModel, solution: HorizonSolution, gamma: float
) -> list[ResidualRequest]:
    """Return the requests for the sums of the mean TD errors, and for the sketch of the transition counts.

    The second request has a node for each entry of `model.transitions`, then one for the terminations from
    each state, and then the start nodes.
    """
    value, next_value = solution.bellman.value, solution.mean_next_value
    offset = value - model.mean_reward - multiply_matrix(model.transitions, next_value)
    target_count = divide_or_default(np.ones(len(value)), model.target_weight)
    assign_mean_targets = partial(_assign_mean_targets, gamma * next_value, offset)

    row, column, _ = model.transitions
    node_group = np.concatenate([model.node_group[row], model.node_group])
    assign_transitions = partial(_assign_transitions, _encode_pairs(row, column))
    # An infinite target count disables the leverage correction, which is valid only for centered residuals.
    zeros, infinities = np.zeros(len(node_group)), np.full(len(node_group), np.inf)
    return [
        ResidualRequest("td", False, value, target_count, True, assign_mean_targets),
        ResidualRequest("td", False, zeros, infinities, True, assign_transitions, node_group),
    ]


def _assign_mean_targets(next_value: FloatArray, offset: FloatArray, episodes: Episodes) -> Episodes:
    """Return `episodes` with V_N(state) + the mean TD error as the reward of each step."""
    bootstrap_values = np.where(episodes.terminated, 0, next_value[episodes.next_state])
    return episodes._replace(reward=episodes.reward + bootstrap_values + offset[episodes.state])


def _assign_transitions(transition_keys: IntArray, episodes: Episodes) -> Episodes:
    """Return `episodes` with the index of each step's transition as its state, and with rewards of 1."""
    indices = np.searchsorted(transition_keys, _encode_pairs(episodes.state, episodes.next_state))
    indices = np.where(episodes.terminated, len(transition_keys) + episodes.state, indices)
    return episodes._replace(state=indices.astype(np.int32), reward=np.ones(len(indices)))


def _encode_pairs(state: IntArray, next_state: IntArray) -> IntArray:
    return state.astype(np.int64) << 32 | next_state


def iterate_influence(
    model: EmpiricalModel,
    solution: HorizonSolution,
    error_sketch: FloatArray,
    count_sketch: FloatArray,
    gamma: float,
    horizon: int,
) -> Iterator[FloatArray]:
    """Yield the influence of each sketch column on V_k, for k from 1 to `horizon`.

    Args:
        model: The empirical model.
        solution: The values of `model`.
        error_sketch: The sketch of the first request of `build_td_requests`.
        count_sketch: The sketch of the second request.
        gamma: The discount factor.
        horizon: N. The rows of the start nodes are valid only for k = N.
    """
    W = model.transitions
    mean_influence = np.multiply(error_sketch, model.target_weight[:, None], order="C")
    # The influence of each column on each entry of W follows from the quotient rule.
    entry_influence = np.ascontiguousarray(count_sketch[: W.entry_count])
    visit_sketch = np.array(count_sketch[W.entry_count :], order="C")
    _add_scaled_entries(W, entry_influence, np.ones(len(visit_sketch)), visit_sketch)
    entry_influence *= gamma
    add_product(
        COOMatrix(np.arange(W.entry_count, dtype=np.int32), W.row, -W.data), visit_sketch, entry_influence
    )
    entry_influence *= model.target_weight[W.row, None]

    influence = np.zeros_like(mean_influence)
    with progress.track_task("Propagating standard errors", horizon) as report_progress:
        for k, columns in zip(range(1, horizon + 1), _iterate_values(model), strict=False):
            previous, influence = influence, mean_influence.copy()
            add_product(W, previous, influence)
            _add_scaled_entries(W, entry_influence, columns[:, 0] - solution.mean_next_value, influence)
            if k == horizon:
                influence += multiply_matrix(model.starts, influence)
            report_progress(1)
            yield influence


def sum_powers(ratio: FloatArray | float, count: FloatArray | float) -> FloatArray:
    """Return the sum of `ratio`^j over 0 <= j < `count`."""
    return np.where(np.less(ratio, 1), np.divide(1 - np.power(ratio, count), np.subtract(1, ratio)), count)


def multiply_matrix(matrix: COOMatrix, x: FloatArray) -> FloatArray:
    """Return the product of the square `matrix` and the vector or matrix `x`."""
    product = np.zeros(x.shape)
    add_product(matrix, np.ascontiguousarray(x).reshape(len(x), -1), product.reshape(len(x), -1))
    return product


@nonallocating_kernel
def add_product(matrix: COOMatrix, x: FloatArray, total: FloatArray) -> None:
    """Add the product of `matrix` and the matrix `x` to `total`."""
    for entry in range(len(matrix.data)):
        row, column, weight = (
            np.uint32(matrix.row[entry]),
            np.uint32(matrix.column[entry]),
            matrix.data[entry],
        )
        for index in range(x.shape[1]):
            total[row, index] += weight * x[column, index]


@nonallocating_kernel
def _add_scaled_entries(
    matrix: COOMatrix, entry_rows: FloatArray, scale: FloatArray, total: FloatArray
) -> None:
    """For each entry (i, j) of `matrix`, add `scale[j]` times its row of `entry_rows` to `total[i]`."""
    for entry in range(len(matrix.data)):
        row, factor = np.uint32(matrix.row[entry]), scale[np.uint32(matrix.column[entry])]
        for index in range(entry_rows.shape[1]):
            total[row, index] += factor * entry_rows[entry, index]
