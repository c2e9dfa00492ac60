"""The findings of `compare` and `train`: diagnostics with advice, which are attached to a result."""

from collections.abc import Iterator

from stateworth.array_types import FloatArray, IntArray
from stateworth.messages import format_count, format_list
from stateworth.problems.mdp import EnvProblem, Problem
from stateworth.results.base import Finding
from stateworth.studies.accumulators import StudyAccumulator
from stateworth.studies.config import StudyConfig
from stateworth.studies.metrics import get_method_diagonal

_MAX_STORED_STATE_LABELS = 1000


def make_state_finding(kind: str, message: str, advice: str, problem: Problem, states: IntArray) -> Finding:
    """Return a finding with the count of `states`, and up to `_MAX_STORED_STATE_LABELS` of their labels."""
    labels = problem.states.gather(states[:_MAX_STORED_STATE_LABELS])
    return Finding(kind, message, advice, count=len(states), states=tuple(labels))


def make_model_free_finding(problem: EnvProblem, advice: str) -> Finding:
    """Return the finding that `problem` has no exact values, with `advice` on how to read the result."""
    message = (
        f"{problem.name} has no exact values, because {problem.model_free_reason}. "
        "It was run by calling env.step."
    )
    return Finding("no-answer-key", message, advice)


def diagnose_runs(
    config: StudyConfig, accumulator: StudyAccumulator, gamma: float, can_terminate: bool
) -> Iterator[Finding]:
    """Yield findings for diverged runs, non-terminating policies, missing returns and partial percentiles.

    Args:
        config: The options of the study.
        accumulator: The statistics of all the runs.
        gamma: The discount of the problem.
        can_terminate: Whether any policy can terminate. If False, non-termination is not reported.
    """
    yield from _report_affected_runs(
        config,
        accumulator.diverged_count,
        kind="diverged",
        message="The estimates diverged, so the statistics at those checkpoints are null.",
        advice="Use a smaller step size.",
    )
    if can_terminate:
        greedy_value_note = "is null" if gamma == 1 else "includes their discounted values"
        yield from _report_affected_runs(
            config,
            accumulator.greedy_sums.nonterminating_count[-1:],
            kind="never-ends",
            message="The final greedy policy may never terminate.",
            advice=f"The column 'greedy_value' {greedy_value_note}. Increase `{config.budget.unit}`.",
        )
    scored_run_count = get_method_diagonal(accumulator.score_sums.run_count)
    yield from _report_affected_runs(
        config,
        len(config.runs) - scored_run_count - accumulator.diverged_count,
        kind="no-episode",
        message="A run finished no episode between two checkpoints, so the method's returns there are null.",
        advice="Put the checkpoints in `at` further apart, or set `time_limit`.",
    )
    percentile_run_count = len(accumulator.config.percentile_runs)
    if 0 < percentile_run_count < len(config.runs):
        yield Finding(
            "percentiles",
            f"The columns 'p10' and 'p90' are computed from only the first {percentile_run_count:,} runs.",
            "To include more runs, list fewer checkpoints in `at`.",
        )


def _report_affected_runs(
    config: StudyConfig, run_counts: FloatArray, kind: str, message: str, advice: str
) -> Iterator[Finding]:
    """Yield one finding if any of `run_counts`, by checkpoint and method, is positive.

    For each method, the finding gives the maximum of `run_counts` over the checkpoints.
    """
    max_counts = zip(config.method_labels, run_counts.max(axis=0), strict=True)
    affected = [(label, int(count)) for label, count in max_counts if count]
    if affected:
        all_runs = format_count(len(config.runs), "run")
        details = format_list(f"{label} ({count:,} of {all_runs})" for label, count in affected)
        total_count = sum(count for _, count in affected)
        yield Finding(kind, f"{message} This affects {details}.", advice, count=total_count)
