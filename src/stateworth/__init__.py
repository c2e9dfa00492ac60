"""Estimate state values from episodes, by Monte Carlo and temporal-difference methods.

The imports are lazy, so `import stateworth` and `stateworth --help` load no numerical library.
"""

from stateworth.version import __version__
lazy from stateworth import progress
lazy from stateworth.api.compare import compare
lazy from stateworth.api.estimate import estimate
lazy from stateworth.api.improve import improve
lazy from stateworth.api.predict import load, predict
lazy from stateworth.api.problem import problem
lazy from stateworth.api.simulate import simulate
lazy from stateworth.api.solve import solve
lazy from stateworth.api.train import train
lazy from stateworth.errors import InputError
lazy from stateworth.games.game import Game
lazy from stateworth.games.notation import Notation
lazy from stateworth.methods import (
    TD,
    Auto,
    BatchMonteCarlo,
    BatchTD,
    ControlRule,
    DoubleQ,
    DynaQ,
    ExpectedSarsa,
    MonteCarlo,
    MonteCarloControl,
    PredictionRule,
    PrioritizedSweeping,
    QLearning,
    Sarsa,
    method,
    returns,
    td_errors,
)
lazy from stateworth.problems.mdp import Problem
lazy from stateworth.report.plots.grids import draw_grid
lazy from stateworth.results import (
    Estimate,
    Finding,
    Improvement,
    Policy,
    Result,
    Simulation,
    Solution,
    Study,
)
lazy from stateworth.results.linear_policy import LinearPolicy
lazy from stateworth.results.move_ranking import MoveRanking
lazy from stateworth.results.player import Player

__all__ = [
    "TD",
    "Auto",
    "BatchMonteCarlo",
    "BatchTD",
    "ControlRule",
    "DoubleQ",
    "DynaQ",
    "Estimate",
    "ExpectedSarsa",
    "Finding",
    "Game",
    "Improvement",
    "InputError",
    "LinearPolicy",
    "MonteCarlo",
    "MonteCarloControl",
    "MoveRanking",
    "Notation",
    "Player",
    "Policy",
    "PredictionRule",
    "PrioritizedSweeping",
    "Problem",
    "QLearning",
    "Result",
    "Sarsa",
    "Simulation",
    "Solution",
    "Study",
    "__version__",
    "compare",
    "draw_grid",
    "estimate",
    "improve",
    "load",
    "method",
    "predict",
    "problem",
    "progress",
    "returns",
    "simulate",
    "solve",
    "td_errors",
    "train",
]
