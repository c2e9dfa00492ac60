"""The inputs that `estimate` and `improve` share: validated settings and a parsed log."""

from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from stateworth.array_types import IntArray
from stateworth.episodes import TRUNCATION_MODES, TruncationMode
from stateworth.estimation.censoring import CensoringAdjustment, adjust_for_censoring
from stateworth.estimation.censoring_limits import (
    bound_censored_fit,
    report_censored_drift,
    validate_action_waits,
)
from stateworth.estimation.censoring_outcomes import bound_unknown_outcomes
from stateworth.estimation.tabular import TabularFit, fit_tabular_values
from stateworth.estimation.two_player import TwoPlayerFit, fit_two_player_values
from stateworth.logs.dataset import EpisodeDataset
from stateworth.logs.encoding import build_positional_frame
from stateworth.logs.options import LogOptions
from stateworth.logs.reader import ParsedLog, read_log
from stateworth.methods.base import Method
from stateworth.runtime.parallel import TaskExecutor
from stateworth.validation import parse_choice, parse_confidence_level, parse_float, parse_int, parse_seed
lazy from stateworth.estimation.horizon import fit_horizon_values


@dataclass(frozen=True)
class EstimationSettings:
    """The validated arguments that `estimate` and `improve` share, other than those that describe the log."""

    gamma: float
    truncation_mode: TruncationMode
    level: float
    seed: int
    workers: int | None
    executor: TaskExecutor | None
    horizon: int | None = None


def parse_estimation_settings(
    gamma: object,
    cut_off: object,
    level: object,
    seed: object,
    workers: int | None,
    executor: TaskExecutor | None = None,
    horizon: object = None,
) -> EstimationSettings:
    """Validate the arguments of `estimate` and `improve` that have the same names.

    Raises:
        InputError: If `gamma`, `cut_off`, `level`, `seed` or `horizon` is invalid.
    """
    return EstimationSettings(
        gamma=parse_float("gamma", gamma, 0, 1),
        truncation_mode=parse_choice("cut_off", cut_off, TRUNCATION_MODES),
        level=parse_confidence_level(level),
        seed=parse_seed(seed),
        workers=workers,
        executor=executor,
        horizon=None if horizon is None else parse_int("horizon", horizon),
    )


@dataclass(frozen=True)
class EstimationInput:
    """A parsed log, and the settings for estimating its values.

    Attributes:
        log: The labels, findings and episodes of the log.
        group_labels: One row for each group. It is empty if the log has no group columns.
        dataset: The episodes of `log`, prepared for parallel passes. If the log has censored waiting times,
            these are the adjusted episodes of `censoring`. With `player`, they are unadjusted and have
            `changes_player`, and only `fit_values` accounts for the censoring and for the players.
        gamma: The discount factor.
        truncation_mode: How to handle truncated episodes.
        level: The confidence level of the intervals.
        seed: The seed of all randomized steps.
        censoring: The adjustment for censored waiting times, or None if the log has none.
        horizon: The number of steps whose rewards count, or None for the whole episode.
    """

    log: ParsedLog
    group_labels: pl.DataFrame
    dataset: EpisodeDataset
    gamma: float
    truncation_mode: TruncationMode
    level: float
    seed: int
    censoring: CensoringAdjustment | None = field(default=None, kw_only=True)
    horizon: int | None = field(default=None, kw_only=True)

    def fit_values(self, method: Method) -> TabularFit:
        """Estimate the state values of the behavior policy with `method`."""
        if not self.log.schema.player:
            return self._fit_single_agent(method)

        def fit_views(views: EpisodeDataset) -> TabularFit:
            return replace(self, dataset=views).adjust_episodes()._fit_single_agent(method)

        return fit_two_player_values(
            self.dataset, fit_views, self.log.constant_sum, self.gamma, self.truncation_mode, self.level
        )

    def adjust_episodes(self) -> EstimationInput:
        """Return a copy in which `dataset` is adjusted for its censored waiting times, if it has any."""
        if not self.dataset.has_censored_waits:
            return self
        log, gamma = self.log, self.gamma
        elapsed_sign = (-1.0 if log.schema.is_elapsed_cost else 1.0) if log.reward_unit else None
        if self.horizon is not None and elapsed_sign is None:
            # The state values in the adjustment affect only the variance. With this discount they approximate
            # the values over `horizon` steps, and are finite even if no episode terminates.
            gamma *= 1 - 1 / self.horizon
        action_count = 1 if log.actions is None else len(log.actions)
        censoring = adjust_for_censoring(self.dataset, action_count, gamma, elapsed_sign, self.seed)
        if log.actions is not None and log.reward_unit:
            validate_action_waits(censoring, log.states, log.actions)
        return replace(self, dataset=censoring.adjusted, censoring=censoring)

    def _fit_single_agent(self, method: Method) -> TabularFit:
        arguments = self.dataset, method, self.gamma, self.truncation_mode, self.level, self.seed
        if self.horizon is None:
            fit = fit_tabular_values(*arguments)
        else:
            fit = fit_horizon_values(*arguments, self.horizon)
        if self.censoring is None:
            return fit
        if not self.log.reward_unit:
            return bound_unknown_outcomes(fit, self.censoring, self.log.states, self.gamma)
        fit = bound_censored_fit(fit, self.censoring, self.log.states, self.gamma)
        # The estimators of action values read the drift from the fit, and report it themselves.
        return report_censored_drift(fit) if self.log.actions is None else fit

    def compute_td_errors(self, fit: TabularFit) -> pl.DataFrame:
        """Return the rows of the log with the values of `fit` and each step's TD error."""
        values = fit.value[: len(self.log.states)]
        opponent_values = fit.opponent_value if isinstance(fit, TwoPlayerFit) else None
        return self.log.compute_td_errors(values, self.gamma, self.truncation_mode, opponent_values)


def load_estimation_input(
    source: object, options: LogOptions, settings: EstimationSettings, *, with_actions: bool
) -> EstimationInput:
    """Read and validate a log.

    Args:
        source: The `log` argument of `estimate` or `improve`: one or more paths, or a table.
        options: The columns and file format of the log.
        settings: The other validated arguments.
        with_actions: Whether to require and read the action column.

    Raises:
        InputError: If the log cannot be read, does not match `options`, or has actions whose waiting times
            are too censored to compare.
    """
    log = read_log(
        source,
        options,
        with_actions=with_actions,
        truncation_mode=settings.truncation_mode,
        workers=settings.workers,
        executor=settings.executor,
    )
    group_labels, state_group = _encode_groups(log)
    state_labels = pl.DataFrame([log.states[name] for name in log.state_columns])
    dataset = EpisodeDataset(
        log.partitions, state_group, settings.workers, settings.executor, state_labels, log.has_censored_waits
    )
    inputs = EstimationInput(
        log,
        group_labels,
        dataset,
        settings.gamma,
        settings.truncation_mode,
        settings.level,
        settings.seed,
        horizon=settings.horizon,
    )
    return inputs if log.schema.player else inputs.adjust_episodes()


def _encode_groups(log: ParsedLog) -> tuple[pl.DataFrame, IntArray]:
    """Return the labels of each group, and the group index of each state."""
    if not log.group_columns:
        return pl.DataFrame(), np.zeros(len(log.states), np.int32)
    # `select` would read a name such as "*" as a pattern.
    columns = [log.states[name] for name in log.group_columns]
    # The states are sorted by group, so each run of equal labels is one group.
    run_indices = build_positional_frame(columns).to_struct().rle_id()
    is_first_state = run_indices.is_first_distinct()
    labels = pl.DataFrame([column.filter(is_first_state) for column in columns])
    return labels, run_indices.to_numpy().astype(np.int32)
