"""The `Learner` protocol, its factory, and the loop that takes learners through their checkpoints.

To add a family of methods or a kind of problem, implement `Learner` and add a case to `create_learners`.
To report a new quantity at each checkpoint, add a field to `Snapshot`.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple, Never, Protocol, cast

from stateworth.engine.env_learners import EnvControlLearner, EnvPredictionLearner
from stateworth.engine.env_runner import open_env_run
from stateworth.engine.learner_records import LearnerConfig, Snapshot, SnapshotCallback
from stateworth.engine.model_learners import ModelControlLearner, ModelPredictionLearner, partition_methods
from stateworth.engine.rollout import PolicyChain, build_policy_chain
from stateworth.engine.tabular.control import compile_mdp
from stateworth.engine.tabular.control_kernel import CompiledMDP
from stateworth.methods.base import Method
from stateworth.problems.mdp import EnvProblem, Problem
lazy from stateworth.engine.linear.learners import CompiledLinearLearner, EnvLinearLearner


class Learner[Model](Protocol):
    """Resumable runs of one or more methods, whose experience comes from a `Model`."""

    def learn_until(self, target_count: int) -> None:
        """Continue until every run has completed `target_count` episodes or steps in total."""

    def replace_model(self, model: Model, /) -> None:
        """Take all further experience from `model`, which has the same states, actions and discount."""

    def emit_snapshots(self, on_snapshot: SnapshotCallback) -> None:
        """Pass the current estimates to `on_snapshot`, in snapshots that cover each method once."""


class CompiledProblem(NamedTuple):
    """A problem, and its transition model in the form that kernels sample. Threads share it."""

    problem: Problem
    model: PolicyChain | CompiledMDP  # for prediction and for control, respectively

    @property
    def table_size(self) -> int:
        """The number of entries in the value table of one run of one method."""
        return (
            self.model.action_mask.size if isinstance(self.model, CompiledMDP) else len(self.problem.states)
        )


type Simulator = CompiledProblem | EnvProblem


def compile_problem(problem: Problem, is_control: bool) -> CompiledProblem:
    """Compile `problem` for control methods if `is_control`, and otherwise for prediction methods."""
    return CompiledProblem(problem, compile_mdp(problem) if is_control else build_policy_chain(problem))


def runs_compiled(problem: EnvProblem, method: Method) -> bool:
    """Return whether the linear `method` can learn on the continuous `problem` without calling Python."""
    return problem.dynamics is not None and not (method.features and method.features.function)


def create_learners(simulator: Simulator, config: LearnerConfig) -> Generator[Learner[Never]]:
    """Yield learners that together run each of `config.methods` once.

    Prediction methods share a learner, and so its sampled episodes. Each control method has its own.
    A learner is valid until the next is requested, which bounds memory and closes its environment.

    Args:
        simulator: The source of experience.
        config: The methods and runs. With an environment that is stepped from Python, it must have one run.
    """
    method_indices = range(len(config.methods))
    match simulator:
        case CompiledProblem(problem=problem, model=PolicyChain() as chain):
            for partition in partition_methods(config, len(problem.states)):
                yield ModelPredictionLearner(problem, chain, config, partition)
        case CompiledProblem(problem=problem, model=CompiledMDP() as mdp):
            for method_index in method_indices:
                if config.methods[method_index].features:
                    yield CompiledLinearLearner(mdp, problem.gamma, config, method_index)
                else:
                    yield ModelControlLearner(problem, mdp, config, method_index)
        case EnvProblem() if simulator.bounds is not None:
            for method_index in method_indices:
                if runs_compiled(simulator, config.methods[method_index]):
                    yield CompiledLinearLearner(simulator, simulator.gamma, config, method_index)
                else:
                    with open_env_run(simulator, config.seed, config.runs.start) as env_run:
                        yield EnvLinearLearner(simulator, env_run, config, method_index)
        case EnvProblem() if config.methods[0].is_control:
            for method_index in method_indices:
                with open_env_run(simulator, config.seed, config.runs.start) as env_run:
                    yield EnvControlLearner(simulator, env_run, config, method_index)
        case EnvProblem():
            with open_env_run(simulator, config.seed, config.runs.start) as env_run:
                yield EnvPredictionLearner(simulator, env_run, config)


def run_learners(
    simulators: Mapping[int, Simulator],
    config: LearnerConfig,
    checkpoints: Sequence[int],
    on_snapshot: Callable[[int, Snapshot], None],
) -> None:
    """Run each of `config.methods`, and report its estimates at every checkpoint.

    Args:
        simulators: Each source of experience, by the total of episodes or steps after which it takes effect.
            The first has the key 0. All must be of the same kind.
        config: The methods and runs.
        checkpoints: Increasing totals of episodes or steps.
        on_snapshot: Receives the index of a checkpoint and a snapshot that was taken there.
    """
    checkpoint_indices = {checkpoint: index for index, checkpoint in enumerate(checkpoints)}
    stops = sorted({*checkpoints, *simulators} - {0})
    with closing(create_learners(simulators[0], config)) as learners:
        for learner in learners:
            for count in stops:
                learner.learn_until(count)
                if count in checkpoint_indices:
                    learner.emit_snapshots(partial(on_snapshot, checkpoint_indices[count]))
                if simulator := simulators.get(count):
                    model = simulator.model if isinstance(simulator, CompiledProblem) else simulator
                    # The model has the type that `create_learners` matched for `simulators[0]`.
                    cast(Learner[object], learner).replace_model(model)
