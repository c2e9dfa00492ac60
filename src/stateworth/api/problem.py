"""The public function `problem`."""

from dataclasses import replace

from stateworth.errors import InputError
from stateworth.exact.optimal import compute_optimal_policy
from stateworth.problems.loader import load_problem
from stateworth.problems.mdp import EnvProblem, Problem
from stateworth.results.estimate import Estimate
from stateworth.results.policy import Policy
from stateworth.tables.archives import is_archive_path
from stateworth.tables.paths import find_input_files
from stateworth.validation import matches_keyword
lazy from stateworth.api.predict import load
lazy from stateworth.offline.log_problem import build_log_problem, relabel_policy


def problem(
    source: object = None,
    *,
    gamma: float | str | None = None,
    policy: object = None,
    start: object = None,
    time_limit: int | str | None = None,
    **settings: object,
) -> Problem | EnvProblem:
    """Load a Markov decision process with its discount factor, initial state distribution and policy.

    `gamma`, `policy`, `start` and `time_limit` override the source's own settings, unless they are None.

    Args:
        source: A built-in name such as "slippery-grid:size=8", "gym:ID", a Gymnasium environment or its
            transition dictionary, a TOML grid file, a transition table or its file, the arrays `(P, R)`,
            a function `transitions(state, action)` that returns (probability, next_state, reward, terminated)
            tuples, a function `step(state, action)` of a continuous state, or a problem.
            An `Estimate` or its .npz file gives the maximum-likelihood model of the log, with
            the behavior policy, the observed start distribution and the estimate's gamma. `source` may
            be omitted if `settings` contains `P` and `R`.
        gamma: The discount factor, from 0 to 1. If the source has none, it is 0.99.
        policy: "uniform", "optimal", a table or file with the columns state, action and optionally
            probability, a mapping or function from states to actions, an array by state, or a result of
            `solve`, `train` or `improve`. If the source has none, it is uniform.
        start: The initial state, a mapping from states to probabilities, or one probability per state.
            If the source has none, it is uniform over the non-terminal states.
        time_limit: The number of steps after which a simulated episode is truncated.
        **settings: The parameters of the source, as in `problem("random-walk", states=19)`. Arrays take
            `axes`, such as "action,state,next", and `terminal`, a list of states. A transition function
            requires `start` and `actions`, which is a list or a function of the state. It also takes
            `max_states` and `max_transitions`, which limit the search for reachable states. A step
            function returns (next_state, reward, terminated). It requires `actions`, which is their number,
            `bounds`, a (low, high) pair for each component of the state, and `start`, which has a number or
            a (low, high) pair for each component.

    Returns:
        A `Problem`, or an `EnvProblem` for an environment whose transition model is not known.

    Raises:
        InputError: If the source or an argument is invalid, or if `policy` is "optimal" and no optimal
            policy can be computed.
    """
    return create_problem(
        source, 0, gamma=gamma, policy=policy, start=start, time_limit=time_limit, **settings
    )


def create_problem(
    source: object, seed: int, /, *, policy: object = None, **options: object
) -> Problem | EnvProblem:
    """Implement `problem`, with the `seed` of an environment that is generated at random."""
    input_files = tuple(find_input_files(source, policy))
    if is_archive_path(source):
        source = load(source)
    if is_archive_path(policy):
        policy = Policy.load(policy)
    if isinstance(source, Estimate):
        counts = source.count_transitions()
        source = replace(build_log_problem(counts), input_files=input_files)
        policy = relabel_policy(policy, counts.states)
    is_optimal = matches_keyword(policy, "optimal")
    loaded_problem = load_problem(source, seed, policy="uniform" if is_optimal else policy, **options)
    if not is_optimal:
        return loaded_problem
    mdp = require_transition_model(loaded_problem)
    return replace(mdp, policy=compute_optimal_policy(mdp))


def require_transition_model(problem: Problem | EnvProblem) -> Problem:
    """Return `problem` if its transition model is known, and otherwise raise `InputError`."""
    if isinstance(problem, EnvProblem):
        raise InputError(
            f"{problem.name} has no exact values, because {problem.model_free_reason}. Use train to learn a "
            "policy without a model, or simulate and then estimate to evaluate one."
        )
    return problem
