import numpy as np
import pytest
from polars.testing import assert_frame_equal

from stateworth import InputError, problem
from stateworth.problems.builtin import BUILTIN_PROBLEMS

FINITE_PROBLEMS = [name for name in BUILTIN_PROBLEMS if name != "mountain-car"]
SOURCES = [*FINITE_PROBLEMS, "windy:stochastic=true,king=yes", "slippery-grid:slip=0", "gym:Taxi-v4"]


@pytest.mark.parametrize("source", SOURCES)
def test_problem_satisfies_mdp_invariants(source):
    mdp = problem(source)
    assert (mdp.probability > 0).all()
    assert np.add.reduceat(mdp.probability, mdp.transition_indptr[:-1]) == pytest.approx(1)
    assert np.add.reduceat(mdp.policy, mdp.pair_indptr[mdp.nonterminal_states]) == pytest.approx(1)
    assert mdp.start[mdp.nonterminal_states].sum() == pytest.approx(1)
    assert np.isin(mdp.next_state[~mdp.terminated], mdp.nonterminal_states).all()


@pytest.mark.parametrize("source", SOURCES)
def test_problem_round_trips_through_transition_table(source):
    expected = problem(source).table
    actual = problem(expected).table
    assert_frame_equal(actual, expected)


@pytest.mark.parametrize(
    ("source", "keywords", "expected_message"),
    [
        ("slipery-grid", {}, "Did you mean 'slippery-grid'"),
        ("slippery-grid:sise=3", {}, "Did you mean 'size'"),
        ("slippery-grid:size=100000", {}, "limits"),
        ("cliff", {"size": 3}, "Unknown key 'size'"),
        ("cliff", {"gamma": 1.01}, "gamma"),
        ("cliff", {"time_limit": 0}, "time_limit"),
        ("missing.toml", {}, "missing.toml"),
        ("missing.csv", {}, "missing.csv"),
        (3, {}, "unsupported type int"),
    ],
)
def test_problem_rejects_invalid_source_or_setting(source, keywords, expected_message):
    with pytest.raises(InputError, match=expected_message):
        problem(source, **keywords)
