"""Improve a policy from a log of treatments, and compare its estimated value with its true value.

The problem is ICU-Sepsis (Choudhary, Gupta and Thomas, 2024): 716 states, 25 doses of fluids and
vasopressors, and a reward of 1 for survival. It is a simulator, and this example is not medical advice.
Its model comes with a package: pip install icu-sepsis
"""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import polars as pl

import stateworth as sw

NONTERMINAL_STATE_COUNT = 713
TERMINAL_STATES = [713, 714, 715]


def load_icu_problem() -> sw.Problem:
    """Load the ICU-Sepsis problem, with the clinicians' policy as its behavior policy."""
    package = find_spec("icu_sepsis")
    if package is None:
        raise SystemExit("This example needs the ICU-Sepsis model: pip install icu-sepsis")
    model_path = Path(package.origin).parent / "envs" / "assets" / "dynamics.npz"
    with np.load(model_path) as model:
        transition_probabilities = model["tx_mat"]
        rewards = model["r_mat"]
        start_distribution = model["d_0"]
        clinician_policy = dict(enumerate(model["expert_policy"][:NONTERMINAL_STATE_COUNT]))
    return sw.problem(
        (transition_probabilities, rewards),
        terminal=TERMINAL_STATES,
        start=start_distribution,
        policy=clinician_policy,
        gamma=1,
    )


def find_greedy_policy(log: sw.Simulation) -> pl.DataFrame:
    """Return the action with the highest estimated value in each state.

    This naive policy suffers from selection bias: the highest estimate often belongs to a rarely taken action
    with a large sampling error.
    """
    action_values = sw.estimate(log, by_action=True).table.drop_nulls("value")
    best_actions = action_values.sort("value", maintain_order=True).unique("state", keep="last")
    return best_actions.select("state", "action")


def get_start_value(result: sw.Estimate | sw.Solution) -> float:
    """Return the expected return of a whole episode, which here is the probability of survival."""
    return result.overall["value"].item()


def main() -> None:
    problem = load_icu_problem()
    log = sw.simulate(problem, episodes=20_000, seed=0)
    improvement = sw.improve(log)
    print(*improvement.summary, improvement.changes.head(5), *improvement.findings, sep="\n")
    greedy_policy = find_greedy_policy(log)

    # `estimate` and `improve` use only the log. `solve` uses the model, so it gives the true values.
    improvement_estimates = dict(improvement.overall.select("policy", "value").rows())
    estimated_values = {
        "clinicians": improvement_estimates["logged"],
        "naive greedy": get_start_value(sw.estimate(log, policy=greedy_policy)),
        "improved": improvement_estimates["improved"],
    }
    true_values = {
        "clinicians": get_start_value(sw.solve(problem)),
        "naive greedy": get_start_value(sw.solve(problem, policy=greedy_policy)),
        "improved": get_start_value(sw.solve(problem, policy=improvement)),
    }
    optimal_value = get_start_value(sw.solve(problem, optimal=True))

    print(f"\n{'Survival rate':<16}{'estimated':>10}{'true':>10}")
    for name, estimated_value in estimated_values.items():
        print(f"{name:<16}{estimated_value:>10.3f}{true_values[name]:>10.3f}")
    print(f"{'optimal':<16}{'':>10}{optimal_value:>10.3f}")


if __name__ == "__main__":
    main()
