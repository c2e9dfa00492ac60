"""The public functions `predict` and `load`."""

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Unpack

import polars as pl

from stateworth.api.game_options import reject_arguments
from stateworth.errors import InputError
from stateworth.games.game import Game
from stateworth.messages import truncate_repr
from stateworth.results.base import Result
from stateworth.results.estimate import Estimate
from stateworth.results.player import PLAYER_KIND, Player, read_player
from stateworth.results.policy import LINEAR_POLICY_KIND, Policy
from stateworth.results.prediction import PredictionOptions, build_prediction, predict_table
from stateworth.results.saved_estimate import read_estimate
from stateworth.results.value_model import ModelData, ValueModel
from stateworth.runtime.parallel import check_not_forked
from stateworth.tables.archives import open_archive
lazy from stateworth.api.games import predict_game
lazy from stateworth.estimation.fitted.feature_model import FeatureModel
lazy from stateworth.estimation.table_model import TableModel
lazy from stateworth.results.linear_policy import LinearActionValues, LinearPolicy

# The reader of each `ValueModel.kind`. Each is a lambda, so that only the class in use is imported.
_MODEL_READERS: dict[str, Callable[[ModelData], ValueModel]] = {
    "table": lambda data: TableModel.from_data(data),
    "features": lambda data: FeatureModel.from_data(data),
}


def load(path: str | os.PathLike[str], *, game: Game | None = None) -> Estimate | Player | LinearPolicy:
    """Read a model that `save` wrote to a .npz file. The file holds only data, so loading runs no code.

    Args:
        path: The model file.
        game: The game of a saved player, unless it is a built-in game.

    Returns:
        An `Estimate`, a `Player` or a `LinearPolicy` that gives the same predictions as the one that was
        saved. An estimate has no rows of the log.

    Raises:
        InputError: If the file cannot be read, is damaged, is not a model, is too large for memory, or was
            written by a newer release.
    """
    check_not_forked()
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"A model file must be a path, such as 'model.npz', not {truncate_repr(path)}.")
    if not isinstance(game, Game | None):
        raise InputError(f"`game` must be a Game, not {truncate_repr(game)}.")
    with open_archive(path) as (header, arrays):
        if header["kind"] == PLAYER_KIND:
            return read_player(path, header, arrays, game)
        reject_arguments({"game": game}, "applies only to a saved player")
        if header["kind"] == LINEAR_POLICY_KIND:
            return LinearPolicy.from_archive(header, arrays)
        return read_estimate(path, header, arrays, _MODEL_READERS)


def predict(
    model: Estimate | Player | LinearPolicy | str | os.PathLike[str],
    rows: object,
    *,
    similar_labels: str | None = None,
    encoding: str | None = None,
    date_format: str | None = None,
    decimal: str | None = None,
    sheet: str | int | None = None,
    moves: bool = False,
    dice: object = None,
    search: bool = False,
    workers: int | None = None,
) -> pl.DataFrame:
    """Return the value of each of `rows` under an estimate, a player or a linear policy.

    The rows need the columns that the estimate used for `by` and for `state` or `features`, and with
    `by_action` the action column. They need no reward. The value of a path is that of its last state. With
    `history`, the rows need either the episode and order columns, or the columns of the previous states.

    Args:
        model: An `Estimate`, a `Player` or a `LinearPolicy`, or the path of a .npz file that holds one.
        rows: Files or a table, in any form that `estimate` accepts as a log. For a player, anything that
            `Player.predict` accepts. For a linear policy, observations: see `LinearPolicy.predict`.
        similar_labels: "merge" matches a label to one that differs only in letter case, and "keep" matches
            labels exactly as written. The default is the setting of the estimate.
        encoding, date_format, decimal, sheet: How to parse the file. See `estimate`.
        moves: Whether to return the table of `Player.rank_moves` for the one state `rows`.
        dice, search: The arguments of `Player.rank_moves`. Each implies `moves`.
        workers: The number of threads. None is one for each core.

    Returns:
        The rows in their order, with the added columns "value", "low" and "high". With `removal` or `versus`,
        the added columns are those of the estimate's table. An existing column of the same name gets the
        suffix "_". The prediction for an unseen state is null, and a `UserWarning` gives the count.
        A linear policy adds the columns "action" and "value".

    Raises:
        InputError: If `model` or `rows` cannot be read, or a required column is missing.
    """
    options = PredictionOptions(
        similar_labels=similar_labels,
        encoding=encoding,
        date_format=date_format,
        decimal=decimal,
        sheet=sheet,
        workers=workers,
    )
    move_options = {"moves": moves, "dice": dice, "search": search}
    resolved_model = _resolve_model(model, move_options)
    if isinstance(resolved_model, Player):
        result = predict_game(resolved_model, rows, move_options, options)
        for finding in result.findings:
            warnings.warn(str(finding), stacklevel=2)
        return result.table
    if resolved_model.kind == LINEAR_POLICY_KIND:
        assert isinstance(resolved_model, LinearActionValues)
        rows = resolved_model.convert_to_table(rows)
    return predict_table(resolved_model, rows, options)


def predict_in_batches(
    model: object,
    rows: object,
    *,
    moves: bool = False,
    dice: object = None,
    search: bool = False,
    **options: Unpack[PredictionOptions],
) -> Result:
    """Implement the command `predict`, whose output may be larger than memory."""
    move_options = {"moves": moves, "dice": dice, "search": search}
    resolved_model = _resolve_model(model, move_options)
    if isinstance(resolved_model, Player):
        result = predict_game(resolved_model, rows, move_options, options)
    else:
        result = build_prediction(resolved_model, rows, options)
    given_options = {name: value for name, value in move_options.items() if value}
    return replace(result, arguments={"model": model, "rows": rows, **options, **given_options})


def _resolve_model(model: object, move_options: Mapping[str, object]) -> ValueModel | Player:
    if isinstance(model, str | os.PathLike):
        model = load(model)
    if isinstance(model, Player):
        return model
    reject_arguments(move_options, "applies only to a player of a game")
    if isinstance(model, Policy) and isinstance(model, LinearPolicy):  # The first test avoids an import.
        return model.model
    if not isinstance(model, Estimate):
        raise InputError(
            f"`model` must be an estimate or the path of a saved model, not a {type(model).__name__}."
        )
    return model.get_model()
