"""`simulate`: sample a log of episodes from a problem under its policy."""

from stateworth.api.arguments import record_arguments
from stateworth.api.backends import select_backend
from stateworth.api.game_options import select_game
from stateworth.api.problem import create_problem
from stateworth.results.simulation import Simulation
from stateworth.runtime.parallel import TaskExecutor, check_executor, resolve_worker_count
from stateworth.studies.budget import parse_budget
from stateworth.validation import parse_seed
lazy from stateworth.api.games import simulate_game


@record_arguments
def simulate(
    problem: object,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    policy: object = None,
    gamma: float | None = None,
    start: object = None,
    time_limit: int | None = None,
    opponent: object = None,
    seed: int = 0,
    workers: int | None = None,
    executor: TaskExecutor | None = None,
) -> Simulation:
    """Sample episodes from `problem` under a fixed policy, as a log that `estimate` can read.

    The log is sampled when it is read or saved, so it need not fit in memory. Only an environment that is
    passed as an object is run immediately.

    Args:
        problem: Anything that `stateworth.problem` accepts, such as "slippery-grid" or "gym:Taxi-v4", or a
            game.
        episodes: The number of episodes. The default is 1,000.
        steps: The number of steps, as an alternative to `episodes`. An unfinished last episode is truncated.
        policy: The policy to follow, in place of the problem's own. For a game, it is the player, in any form
            that `train` accepts as `opponent`.
        gamma: The discount, from 0 to 1. It affects the log only if `policy` is "optimal". The result
            keeps it as the default discount of `estimate` and `improve`.
        start: The initial state or its distribution, in place of the problem's own.
        time_limit: The number of steps after which an episode is truncated.
        opponent: For a game, the other player. The default is `policy`.
        seed: The random seed. With the same seed, a longer log starts with a shorter one.
        workers: The number of threads, by default one for each core. The log does not depend on it.
        executor: A `concurrent.futures` executor or a Dask client that samples the episodes.

    Returns:
        The log, with the columns episode, step, state, action, reward, next_state, terminated and truncated.
        The log of a game has player and next_player in place of action.

    Raises:
        InputError: If an argument is invalid, or the budget is in episodes and one may never end.
    """
    budget = parse_budget(episodes, steps)
    seed = parse_seed(seed)
    worker_count = resolve_worker_count(workers)
    check_executor(executor)
    other_options = {"steps": steps, "gamma": gamma, "start": start, "time_limit": time_limit}
    if game := select_game(problem, game_only={"opponent": opponent}, not_for_games=other_options):
        return simulate_game(
            game,
            budget,
            policy=policy,
            opponent=opponent,
            seed=seed,
            worker_count=worker_count,
            executor=executor,
        )
    loaded_problem = create_problem(
        problem, seed, gamma=gamma, policy=policy, start=start, time_limit=time_limit
    )
    backend = select_backend(loaded_problem)
    return Simulation(
        command="simulate",
        title=f"Simulated log of {loaded_problem.name}: {budget}",
        summary=loaded_problem.notes,
        generate_batches=backend.create_log_source(budget, seed, worker_count, executor),
        gamma=loaded_problem.gamma,
        layout=loaded_problem.layout,
    )
