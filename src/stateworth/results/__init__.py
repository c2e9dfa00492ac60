"""The immutable results of the public functions."""

from stateworth.results.base import Finding, Result
from stateworth.results.estimate import Estimate
from stateworth.results.improvement import Improvement
from stateworth.results.policy import Policy
from stateworth.results.simulation import Simulation
from stateworth.results.solution import Solution
from stateworth.results.study import Study

__all__ = ["Estimate", "Finding", "Improvement", "Policy", "Result", "Simulation", "Solution", "Study"]
