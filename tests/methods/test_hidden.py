"""The parameter `hidden`, and the record of which parameters a caller passed."""

import pickle

import polars as pl
import pytest

import stateworth as sw
from stateworth.methods.catalog import parse_method_grid


def test_hidden_is_swept_and_labeled_only_when_given():
    methods = parse_method_grid("td:hidden=40|80").methods
    assert [(method.label, method.hidden) for method in methods] == [
        ("td:hidden=40", 40),
        ("td:hidden=80", 80),
    ]
    assert (sw.method("mc").label, sw.method("mc").hidden) == ("mc", None)
    with pytest.raises(sw.InputError, match="`hidden` must be an integer"):
        sw.method("mc:hidden=0")


def test_given_parameters_survive_pickling_and_relabeling():
    method = pickle.loads(pickle.dumps(sw.TD(lambda_=0, hidden=8))).with_label("network")
    assert method.given_parameters == {"lambda", "hidden"}


@pytest.mark.parametrize("method", ["mc:hidden=8", "td:hidden=8"])
def test_hidden_is_rejected_outside_games(method):
    log = pl.DataFrame({"episode": [1, 2], "state": ["a", "a"], "reward": [0, 1]})
    with pytest.raises(sw.InputError, match="a log is not a game"):
        sw.estimate(log, method=method)
    with pytest.raises(sw.InputError, match="random-walk is not a game"):
        sw.compare("random-walk", method)
    with pytest.raises(sw.InputError, match="an online learner is not a game"):
        sw.method(method).learner()
