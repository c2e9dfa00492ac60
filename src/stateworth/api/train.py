"""`train`: learn a policy with a control method, or a game by self-play, and evaluate the result."""

from functools import partial

from stateworth import methods
from stateworth.api.arguments import record_arguments
from stateworth.api.backends import select_backend
from stateworth.api.game_options import select_game
from stateworth.api.problem import create_problem
from stateworth.errors import InputError
from stateworth.results.player import Player
from stateworth.results.policy import Policy
from stateworth.runtime.parallel import resolve_worker_count
from stateworth.studies.budget import parse_budget
from stateworth.studies.config import StudyConfig
from stateworth.studies.training import TrainingConfig, train_policy
from stateworth.validation import parse_seed
lazy from stateworth.api.games import train_game
lazy from stateworth.results.linear_policy import LinearPolicy


@record_arguments
def train(
    problem: object,
    method: object = None,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    gamma: float | None = None,
    start: object = None,
    time_limit: int | None = None,
    by_action: bool = False,
    opponent: object = None,
    evaluation_episodes: int | None = None,
    resume: object = None,
    seed: int = 0,
    workers: int | None = None,
) -> Policy | Player:
    """Learn a greedy policy for `problem` with one run of a control method, and evaluate it.

    If neither a method nor a budget is given, `train` may also solve the model that sampled steps estimate,
    and keep the better policy. If `gamma` is 1 and the policy does not terminate, it is trained again with a
    discount of 0.999.

    A game is learned by self-play, with the method "td" or "mc". It has its own defaults for `method` and
    `episodes`.

    Args:
        problem: Anything that `stateworth.problem` accepts, such as "cliff" or "gym:Taxi-v4", or a game:
            "backgammon", "tic-tac-toe" or a `Game`.
        method: A control method, as an object, text or an update rule. The default is
            "q-learning:step=n^-0.65,epsilon=0.3", or for continuous states Sarsa(lambda) with tile coding.
        episodes: The number of training episodes, as an alternative to `steps`.
        steps: The number of training steps. With a transition model, the default is 2,000 for each
            state-action pair, but at least 20 million and at most 1 billion. Without one, it is 500,000,
            or for d-dimensional continuous states 25,000 d^2, but at least 300,000 and at most 1.5 million.
        gamma: The discount, from 0 to 1, in place of the problem's own.
        start: The initial state or its distribution, in place of the problem's own.
        time_limit: The number of steps after which an episode is truncated.
        by_action: Whether the table has the learned value of every action, not only of the greedy action.
        opponent: For a game, the opponent in the evaluation: "random" (the default), a `Player`, its .npz
            file, or a function `(state, dice)` that returns the state after its move.
        evaluation_episodes: The number of games against `opponent`. The default is 2,000.
        resume: For a game, a `Player` or its .npz file, from which training continues for `episodes` games.
        seed: The random seed.
        workers: Has no effect, because one run uses one thread.

    Returns:
        The greedy action and the learned value of each state. Its `overall` has the policy's expected return:
        exact with a transition model, and otherwise estimated from new episodes, with a 95% interval.
        Its `episode_return` is the same for the undiscounted return up to the time limit.
        For continuous states, the result is a `LinearPolicy`, whose table is an evaluation episode.
        For a game, the result is a `Player`, whose `overall` has the points per game against `opponent`.

    Raises:
        InputError: If an argument is invalid, an episode may never end, or the action values diverge.
    """
    seed = parse_seed(seed)
    resolve_worker_count(workers)  # This only validates it.
    game_options = {"opponent": opponent, "evaluation_episodes": evaluation_episodes, "resume": resume}
    other_options = {
        "steps": steps,
        "gamma": gamma,
        "start": start,
        "time_limit": time_limit,
        "by_action": by_action,
    }
    if game := select_game(problem, game_only=game_options, not_for_games=other_options):
        return train_game(game, method, episodes=episodes, seed=seed, **game_options)

    given_method = None if method is None else methods.method(method)
    if given_method and not given_method.is_control:
        raise InputError(
            f"`method` must be a control method, such as 'q-learning', but {given_method.label} only "
            "predicts the values of a fixed policy."
        )
    loaded_problem = create_problem(problem, seed, gamma=gamma, start=start, time_limit=time_limit)
    backend = select_backend(loaded_problem)
    trainer = backend.create_trainer()
    control_method = given_method or trainer.default_method
    has_budget = episodes is not None or steps is not None
    budget = parse_budget(episodes, steps if has_budget else trainer.default_step_count)
    backend.check_config(StudyConfig(methods=[control_method], budget=budget, runs=range(1), seed=seed))

    uses_defaults = method is None and not has_budget
    config = TrainingConfig(
        method=control_method,
        budget=budget,
        seed=seed,
        uses_defaults=uses_defaults,
        by_action=bool(by_action),
    )
    result = train_policy(trainer, config)
    create_policy = Policy if result.model is None else partial(LinearPolicy, model=result.model)
    return create_policy(
        command="train",
        title=f"Greedy policy for {loaded_problem.name}: {result.label}, {budget}",
        table=result.table,
        overall=result.overall,
        episode_return=result.episode_return,
        summary=result.summary + loaded_problem.notes,
        findings=result.findings,
        layout=loaded_problem.layout,
    )
