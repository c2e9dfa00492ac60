"""A study (a comparison of methods) whose learning curves are computed in closed form, without sampling.

Its "rms" column is the root of the expected mean squared error, sqrt(bias^2 + sd^2). A simulated study
reports the mean of each run's RMS error instead, which is slightly smaller.
"""

from functools import partial

import numpy as np
import polars as pl

from stateworth.errors import InputError
from stateworth.exact.evaluation import compute_policy_values
from stateworth.exact.learning_curves import compute_learning_curve
from stateworth.messages import format_argument
from stateworth.problems.mdp import Problem
from stateworth.studies.config import StudyConfig, StudyTables
from stateworth.studies.metrics import Columns, TableBuilder, build_sweep_scores, compute_error_floor
from stateworth.studies.ranking import build_difference_table, compute_exact_differences, format_ranking


def run_analytic_study(problem: Problem, config: StudyConfig) -> StudyTables:
    """Compute the exact learning curves of `config.methods` on `problem`.

    Raises:
        InputError: If the budget is in steps, a method has no closed form, or the problem is too large.
    """
    budget = config.budget
    if budget.unit != "episodes":
        raise InputError(
            f"`exact=True` requires a budget of `episodes`, not {format_argument('steps', budget.size)}."
        )
    curves = [compute_learning_curve(problem, method, budget.checkpoints) for method in config.methods]
    # Each array is indexed by checkpoint, method and non-terminal state.
    mean = np.stack([mean for mean, _, _ in curves], axis=1)
    variance = np.stack([variance for _, variance, _ in curves], axis=1)
    unvisited_probability = np.stack([probability for _, _, probability in curves], axis=1)

    states = problem.nonterminal_states
    exact_values = compute_policy_values(problem)[states]
    floor = compute_error_floor(problem, budget, states)
    bias = np.sqrt(((mean - exact_values) ** 2).mean(axis=2))
    sd = np.sqrt(variance.mean(axis=2))
    rms = np.hypot(bias, sd)

    score_names = ("rms", "rms_low", "rms_high")  # An exact score has an interval of width 0.
    curve_columns: Columns = {**dict.fromkeys(score_names, rms), "bias": bias, "sd": sd, "floor": floor.rms}
    state_columns: Columns = {
        "exact": exact_values,
        "mean": mean,
        "sd": np.sqrt(variance),
        "p10": np.nan,
        "p90": np.nan,
        "unvisited": unvisited_probability,
        **floor.state_columns,
    }
    state_keys = pl.DataFrame({"state": problem.states.gather(states)})
    builder = TableBuilder(config.method_labels, budget)
    differences = compute_exact_differences(rms)
    return StudyTables(
        score_metric=config.score_metric,
        sweep_scores=build_sweep_scores(config, curve_columns, dict.fromkeys(score_names, rms.mean(axis=0))),
        curves=builder.build_table(curve_columns),
        differences=build_difference_table(config, differences, rms),
        summary=format_ranking(config, differences, rms),
        build_state_table=partial(builder.build_table, state_columns, state_keys),
    )
