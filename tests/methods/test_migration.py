"""Pickled learners continue with the same values, whether version 0.1 or this version wrote them."""

import json
import pickle

import pytest
from methods import pickle_cases

import stateworth as sw

EXPECTED_ROWS = json.loads(pickle_cases.EXPECTED_PATH.read_text())


@pytest.fixture
def released_objects():
    return pickle.loads(pickle_cases.PICKLE_PATH.read_bytes())


@pytest.mark.parametrize("label", EXPECTED_ROWS)
def test_released_learner_resumes(released_objects, label):
    learner = released_objects["learners"][label]
    repickled = pickle.loads(pickle.dumps(learner))
    new_learner = pickle_cases.create_learners()[label]
    assert learner.method == new_learner.method
    assert vars(learner).keys() == vars(new_learner).keys()
    assert pickle_cases.run_steps(learner, pickle_cases.STEPS_AFTER_PICKLING) == EXPECTED_ROWS[label]
    assert pickle_cases.run_steps(repickled, pickle_cases.STEPS_AFTER_PICKLING) == EXPECTED_ROWS[label]


@pytest.mark.parametrize("label", EXPECTED_ROWS)
def test_current_learner_resumes(label):
    learner = pickle_cases.create_learners()[label]
    pickle_cases.run_steps(learner, pickle_cases.STEPS_BEFORE_PICKLING)
    restored = pickle.loads(pickle.dumps(learner))
    assert pickle_cases.run_steps(restored, pickle_cases.STEPS_AFTER_PICKLING) == EXPECTED_ROWS[label]


def test_released_sweep_loads_as_method_grid(released_objects):
    assert released_objects["sweep"] == sw.TD(step=[0.1, 0.2], initial={1: 2.0})


def test_released_learner_keeps_initial_values_from_result():
    # Version 0.1 pickled the whole result that was passed as `initial`. These are its values of state 1.
    expected = {"solution": 1 / 6, "estimate": 2.0, "estimate of a simulation": 0.288, "policy": 0.0}
    learners = pickle.loads(pickle_cases.PICKLE_PATH.with_name("initial-results-0.1.pickle").read_bytes())
    actual = {name: learner.value(1) for name, learner in learners.items()}
    assert actual == pytest.approx(expected)
