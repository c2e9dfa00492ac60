"""Learning methods: their update rules, their parameters and their online learners.

`prediction`, `control` and `planning` hold the update rules, in the notation of Sutton and Barto. `catalog`
lists the methods and explains how to add one. This package has no access to a problem's transition
probabilities: a method learns only from sampled steps.
"""

from stateworth.methods.base import Method
from stateworth.methods.catalog import method, parse_method_grid
from stateworth.methods.control_methods import (
    DoubleQ,
    ExpectedSarsa,
    MonteCarloControl,
    QLearning,
    Sarsa,
)
from stateworth.methods.control_rule import ControlRule
from stateworth.methods.episode_returns import returns, td_errors
from stateworth.methods.exploration import action_probabilities, expected, greedy
from stateworth.methods.families import BatchEstimator, ControlMethod, PredictionMethod
from stateworth.methods.grid import MethodGrid
from stateworth.methods.memory import forget, remember, step_size, work_out_returns
from stateworth.methods.planning_methods import DynaQ, PrioritizedSweeping
from stateworth.methods.prediction_methods import (
    TD,
    Auto,
    BatchMonteCarlo,
    BatchTD,
    MonteCarlo,
    PredictionRule,
)
from stateworth.methods.random_draws import draw_normal, draw_uniform

__all__ = [
    "TD",
    "Auto",
    "BatchEstimator",
    "BatchMonteCarlo",
    "BatchTD",
    "ControlMethod",
    "ControlRule",
    "DoubleQ",
    "DynaQ",
    "ExpectedSarsa",
    "Method",
    "MethodGrid",
    "MonteCarlo",
    "MonteCarloControl",
    "PredictionMethod",
    "PredictionRule",
    "PrioritizedSweeping",
    "QLearning",
    "Sarsa",
    "action_probabilities",
    "draw_normal",
    "draw_uniform",
    "expected",
    "forget",
    "greedy",
    "method",
    "parse_method_grid",
    "remember",
    "returns",
    "step_size",
    "td_errors",
    "work_out_returns",
]
