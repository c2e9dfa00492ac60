"""The configuration and the output tables of a study: a comparison of methods over independent runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import polars as pl

from stateworth.engine.learner_records import LearnerConfig
from stateworth.methods.base import Method
from stateworth.progress import ProgressCallback
from stateworth.results.base import Finding
from stateworth.runtime.parallel import TaskExecutor
from stateworth.studies.budget import Budget
lazy from stateworth.engine.linear.feature_maps import FeatureMap

type SweepScore = Literal["final", "mean"]  # the score at the last checkpoint, or its mean over checkpoints


class ScoreMetric(NamedTuple):
    """A quantity that is computed for each run at each checkpoint. Its mean over runs can rank methods."""

    column: str  # its name in tables
    description: str  # its name in sentences
    is_higher_better: bool
    is_nonnegative: bool


RMS_ERROR = ScoreMetric("rms", "RMS error", is_higher_better=False, is_nonnegative=True)
EPISODE_RETURN = ScoreMetric("return", "return", is_higher_better=True, is_nonnegative=False)
DISCOUNTED_RETURN = EPISODE_RETURN._replace(column="discounted_return", description="discounted return")
REWARD_PER_STEP = EPISODE_RETURN._replace(column="reward_per_step", description="reward per step")
EPISODE_LENGTH = ScoreMetric("episode_length", "episode length", is_higher_better=False, is_nonnegative=True)

PREDICTION_METRICS = (RMS_ERROR,)
CONTROL_METRICS = (EPISODE_RETURN, DISCOUNTED_RETURN, EPISODE_LENGTH, REWARD_PER_STEP)


@dataclass(frozen=True, kw_only=True)
class StudyConfig:
    """The validated options of a study. The problem is held separately, by a `Backend`."""

    methods: Sequence[Method]  # all prediction methods, or all control methods
    budget: Budget  # the length of a run, and the checkpoints at which it is scored
    runs: range  # the run indices, which select the random streams
    seed: int
    by_state: bool = False
    by_action: bool = False
    keep_runs: bool = False
    sweep_score: SweepScore = "final"
    objective: ScoreMetric | None = None  # the metric that ranks control methods; see `with_objective`
    worker_count: int | None = None  # None derives the count from the available cores and memory
    executor: TaskExecutor | None = None

    @property
    def is_control(self) -> bool:
        return self.methods[0].is_control

    @property
    def metrics(self) -> tuple[ScoreMetric, ...]:
        return CONTROL_METRICS if self.is_control else PREDICTION_METRICS

    @property
    def score_metric(self) -> ScoreMetric:
        """The metric that ranks the methods."""
        return self.objective or self.metrics[0]

    def with_objective(self, gamma: float, is_continuing: bool) -> Self:
        """Return a copy that ranks control methods by a problem's objective, unless `objective` is set."""
        if self.objective or not self.is_control:
            return self
        episodic_objective = EPISODE_RETURN if gamma == 1 else DISCOUNTED_RETURN
        return replace(self, objective=REWARD_PER_STEP if is_continuing else episodic_objective)

    @property
    def method_labels(self) -> list[str]:
        return [method.label for method in self.methods]

    @property
    def curve_point_count(self) -> int:
        """The number of combinations of a method and a checkpoint."""
        return len(self.methods) * len(self.budget.checkpoints)

    @property
    def work_per_run(self) -> int:
        """The number of episodes or steps in one run, summed over the methods."""
        return len(self.methods) * self.budget.size

    def make_learner_config(
        self, report_progress: ProgressCallback, feature_maps: Mapping[int, FeatureMap] = frozendict()
    ) -> LearnerConfig:
        """Return the `LearnerConfig` for all the runs. The arguments are its fields of the same names."""
        return LearnerConfig(
            methods=self.methods,
            runs=self.runs,
            seed=self.seed,
            budget_unit=self.budget.unit,
            budget_size=self.budget.size,
            report_progress=report_progress,
            include_action_values=self.by_action,
            feature_maps=dict(feature_maps),
        )


class StudyTables(NamedTuple):
    """The tables and the text that a backend produces. `Study` documents the columns."""

    score_metric: ScoreMetric
    curves: pl.DataFrame
    sweep_scores: pl.DataFrame  # by method: score, low and high, as `StudyConfig.sweep_score` defines them
    differences: pl.DataFrame
    summary: tuple[str, ...]  # The first item is the ranking at the last checkpoint that has scores.
    # A function, because building the table may require solving the MDP. None if the table is too large.
    build_state_table: Callable[[], pl.DataFrame] | None
    findings: tuple[Finding, ...] = ()
    action_table: pl.DataFrame | None = None
    run_table: pl.DataFrame | None = None
