"""The implementation of `train`, `simulate` and `predict` for games."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import polars as pl

from stateworth import methods, progress
from stateworth.errors import InputError
from stateworth.games.game import MAX_HIDDEN_UNIT_COUNT, Game
from stateworth.games.matches import BATCH_SIZE, Strategy, StreamKeys, build_log, play_match
from stateworth.games.moves import select_best_moves
from stateworth.games.network import Network
from stateworth.games.self_play import TrainingSettings, train_by_self_play
from stateworth.games.table import Table
from stateworth.games.value_function import StepSize, ValueFunction
from stateworth.limits import MAX_TOTAL_STEPS
from stateworth.messages import format_count, format_estimate, format_list
from stateworth.methods.base import Method
from stateworth.results.base import Finding, Result
from stateworth.results.game_prediction import predict_states
from stateworth.results.player import (
    DEFAULT_MATCH_LENGTH,
    MAX_MATCH_LENGTH,
    Player,
    resolve_player,
    resolve_strategy,
    summarize_points,
)
from stateworth.results.prediction import PredictionOptions
from stateworth.results.simulation import Simulation
from stateworth.runtime.parallel import TaskExecutor, map_ordered
from stateworth.studies.budget import Budget
from stateworth.validation import parse_bool, parse_int

_GAME_PARAMETERS = {"td": ("lambda", "step", "hidden"), "mc": ("step", "hidden")}


def train_game(
    game: Game,
    method: object,
    *,
    episodes: object,
    opponent: object,
    evaluation_episodes: object,
    resume: object,
    seed: int,
) -> Player:
    """Implement `train`, which documents the arguments."""
    episode_count = game.episodes if episodes is None else parse_int("episodes", episodes, 1, MAX_TOTAL_STEPS)
    match_length = parse_match_length(evaluation_episodes, DEFAULT_MATCH_LENGTH)
    opponent_strategy = resolve_strategy("opponent", opponent, game)
    parsed_method = methods.method(game.method if method is None else method)
    keys = StreamKeys.from_seed(seed)
    if resume is None:
        settings = build_settings(game, parsed_method, episode_count)
        value_function = create_value_function(game, settings, keys)
    else:
        earlier_player = resolve_player("resume", resume, game)
        earlier_value_function = earlier_player.value_function
        settings = build_settings(
            game, parsed_method, earlier_player.episodes + episode_count, earlier_value_function
        )
        value_function = earlier_value_function.from_arrays(game, earlier_value_function.to_arrays())

    # A short match comes first, so that an invalid opponent is reported before the training.
    player_strategy = partial(select_best_moves, value_function)
    play_match(game, player_strategy, opponent_strategy, keys.matches, 2)
    games = range(settings.episode_count - episode_count, settings.episode_count)
    with progress.track_task("Training", episode_count) as report_progress:
        train_by_self_play(value_function, settings, keys.training, games, report_progress)
    points = play_match(game, player_strategy, opponent_strategy, keys.matches, match_length)
    overall = summarize_points(game, points)
    value, low, high = overall.row(0)
    return Player(
        command="train",
        title=f"Player of {game.name}: {parsed_method.label}, {format_count(settings.episode_count, 'game')}",
        summary=(
            f"Self-play trained {value_function.description}.",
            f"Against {describe_opponent(opponent)}, it scores "
            f"{format_estimate(value, low, high, unit='points per game')}. Of {match_length:,} games, it won "
            f"{np.mean(points > 0):.1%} and lost {np.mean(points < 0):.1%}.",
        ),
        findings=tuple(diagnose_truncation(game, int(np.isnan(points).sum()))),
        value_function=value_function,
        overall=overall,
        episodes=settings.episode_count,
    )


def parse_match_length(evaluation_episodes: object, default: int) -> int:
    """Return the number of games against the opponent."""
    count = default if evaluation_episodes is None else evaluation_episodes
    return parse_int("evaluation_episodes", count, 2, MAX_MATCH_LENGTH)


def build_settings(
    game: Game, method: Method, episode_count: int, resumed_value_function: ValueFunction | None = None
) -> TrainingSettings:
    """Return the settings with which `method` learns `game`, or raise `InputError` if it cannot."""
    if method.is_user_defined or method.name not in _GAME_PARAMETERS:
        raise InputError(
            f"{game.name} is learned from state values, so the method must be 'td' or 'mc', "
            f"not {method.label}."
        )
    parameters = _GAME_PARAMETERS[method.name]
    for name in sorted(method.given_parameters - set(parameters)):
        raise InputError(
            f"In the method {method.label}: {name} does not apply to a game. "
            f"Use only {format_list(parameters)}."
        )
    default_unit_count = resumed_value_function.hidden_unit_count if resumed_value_function else game.hidden
    hidden_unit_count = parse_int("hidden", method.hidden or default_unit_count, 0, MAX_HIDDEN_UNIT_COUNT)
    if resumed_value_function and hidden_unit_count != default_unit_count:
        raise InputError(
            f"The method has hidden={hidden_unit_count}, but the player in `resume` has "
            f"{resumed_value_function.description}. Omit hidden."
        )
    if hidden_unit_count and game.encode_state is None:
        raise InputError(
            f"hidden={hidden_unit_count} requires features, but the game {game.name} has no `encode_state`."
        )
    schedule = method.step
    step_size = StepSize(
        float(schedule.scale), float(schedule.offset), float(schedule.power), float(schedule.decay)
    )
    if hidden_unit_count and "step" not in method.given_parameters:
        step_size = StepSize(game.step)
    elif schedule.function or (hidden_unit_count and schedule.constant is None):
        kind = "a number, which then falls linearly to 0" if hidden_unit_count else "a number or a formula"
        raise InputError(f"In the method {method.label}: for {game.name}, step must be {kind}.")
    is_monte_carlo = method.name == "mc"
    lambda_ = 1.0 if is_monte_carlo else float(method.rule_config.lambda_)
    return TrainingSettings(hidden_unit_count, step_size, lambda_, is_monte_carlo, episode_count)


def create_value_function(game: Game, settings: TrainingSettings, keys: StreamKeys) -> ValueFunction:
    """Return an untrained network or table."""
    if settings.hidden_unit_count:
        return Network.create_random(game, settings.hidden_unit_count, keys.weights)
    return Table(game)


def describe_opponent(opponent: object) -> str:
    """Return a noun phrase for a value that `resolve_strategy` accepts."""
    if isinstance(opponent, Player):
        return f"a player trained on {format_count(opponent.episodes, 'game')}"
    if callable(opponent):
        return f"the function {getattr(opponent, '__name__', type(opponent).__name__)}"
    return (
        "a random player" if opponent is None or str(opponent).strip().lower() == "random" else str(opponent)
    )


def diagnose_truncation(game: Game, truncated_count: int) -> Iterator[Finding]:
    """Yield a finding if any game against the opponent was truncated."""
    if truncated_count:
        yield Finding(
            "cut-off",
            f"{format_count(truncated_count, 'game')} against the opponent did not end within "
            f"{game.max_moves:,} moves. Such a game counts as 0 points.",
            "If games can be longer, increase `max_moves` of the Game.",
            truncated_count,
        )


def simulate_game(
    game: Game,
    budget: Budget,
    *,
    policy: object,
    opponent: object,
    seed: int,
    worker_count: int,
    executor: TaskExecutor | None,
) -> Simulation:
    """Implement `simulate`, which documents the arguments."""
    opponent = policy if opponent is None else opponent
    strategies = resolve_strategy("policy", policy, game), resolve_strategy("opponent", opponent, game)
    has_user_function = any(
        callable(source) and not isinstance(source, Player) for source in (policy, opponent)
    )
    generate_batches = partial(
        _generate_log_batches,
        game,
        strategies,
        seed,
        budget.size,
        1 if has_user_function else worker_count,
        executor,
    )
    if has_user_function:  # A user's function may be stateful, so the log is generated once, in one thread.
        generate_batches = partial(iter, list(generate_batches()))
    return Simulation(
        command="simulate",
        title=f"Simulated log of {game.name}: {budget}",
        summary=(
            f"The player is {describe_opponent(policy)}, and the opponent is {describe_opponent(opponent)}.",
            "To estimate values from this log, use `player='player'`.",
        ),
        generate_batches=generate_batches,
    )


def _generate_log_batches(
    game: Game,
    strategies: tuple[Strategy, Strategy],
    seed: int,
    episode_count: int,
    worker_count: int,
    executor: TaskExecutor | None,
) -> Iterator[pl.DataFrame]:
    task = partial(build_log, game, *strategies, StreamKeys.from_seed(seed).matches)
    batches = [
        range(episode_count)[start : start + BATCH_SIZE] for start in range(0, episode_count, BATCH_SIZE)
    ]
    with progress.track_task("Simulating", len(batches)) as report_progress:
        for batch in map_ordered(task, batches, worker_count, executor):
            report_progress(1)
            yield batch


def predict_game(
    player: Player, rows: object, move_options: Mapping[str, object], options: PredictionOptions
) -> Result:
    """Implement `predict` for a player: rank the moves of one state, or predict the values of `rows`."""
    dice, search = move_options["dice"], parse_bool("search", move_options["search"])
    if parse_bool("moves", move_options["moves"]) or search or dice is not None:
        return player.rank_moves(rows, dice, search=search)
    return predict_states(player.value_function, rows, options)
