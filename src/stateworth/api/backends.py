"""Selection of the backend that `compare`, `simulate` and `train` run on."""

from stateworth.errors import InputError
from stateworth.problems.mdp import EnvProblem, Problem
from stateworth.studies.backends import Backend, ContinuousBackend, EnvBackend, ModelBackend


def select_backend(*problems: Problem | EnvProblem) -> Backend:
    """Return the backend for `problems`, according to whether they have a transition model.

    Args:
        *problems: The initial problem, followed by each problem that replaces it during a study.

    Raises:
        InputError: If only some of `problems` have a transition model.
    """
    models = [problem for problem in problems if isinstance(problem, Problem)]
    environments = [problem for problem in problems if isinstance(problem, EnvProblem)]
    if models and environments:
        raise InputError(
            f"The problems in `changes` must all have a transition model, or all lack one. {models[0].name} "
            f"has one, but {environments[0].name} does not, because {environments[0].model_free_reason}."
        )
    if models:
        return ModelBackend(models)
    return EnvBackend(environments) if environments[0].bounds is None else ContinuousBackend(environments)
