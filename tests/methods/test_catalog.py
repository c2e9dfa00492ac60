"""Construction of methods from classes and from text: labels, sweeps, parameters and errors."""

import inspect
import pickle
import pydoc

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stateworth as sw
from stateworth.methods import MethodGrid, parse_method_grid
from stateworth.methods.catalog import METHOD_CLASSES

FORTY_VALUES = "|".join(["1"] * 40)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (sw.MonteCarlo(), "mc"),
        (sw.TD(step="n^-0.7"), "td:step=n^-0.7"),
        (sw.TD(lambda_=0.8, average=True), "td:lambda=0.8,average=true"),
        (sw.TD(average=True, **{"lambda": 0.8}), "td:average=true,lambda=0.8"),
        (" TD : step = 0.10 ", "td:step=0.10"),
        (sw.QLearning(label="mine"), "mine"),
    ],
)
def test_label_lists_arguments_in_given_order(method, expected):
    assert sw.method(method).label == expected


@pytest.mark.parametrize("method_class", [*METHOD_CLASSES, sw.PredictionRule, sw.ControlRule])
def test_constructor_declares_and_documents_parameters(method_class):
    for name, parameter in inspect.signature(method_class).parameters.items():
        is_custom = method_class.is_user_defined and parameter.kind is parameter.VAR_KEYWORD
        is_typed_group = name == "features"  # Its annotation declares the keys.
        assert (
            is_custom
            or is_typed_group
            or parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_ONLY)
        )
        assert f"{name}: " in method_class.__doc__


def test_help_shows_constructor_signature():
    assert "step: Sweepable[ScheduleSpec] = 'n^-0.7'" in pydoc.plain(pydoc.render_doc(sw.TD))


@pytest.mark.parametrize("sweep", ["td:step=0.1|0.2,n=1|4", sw.TD(step=[0.1, 0.2], n=(1, 4))])
def test_sweep_expands_to_each_combination_in_order(sweep):
    grid = parse_method_grid(sweep)
    expected = ["td:step=0.1,n=1", "td:step=0.1,n=4", "td:step=0.2,n=1", "td:step=0.2,n=4"]
    assert [method.label for method in grid.expand_sweep()] == expected
    assert grid.label == "td:step=0.1|0.2,n=1|4"
    assert grid.swept_values == {"step": ["0.1", "0.2"], "n": ["1", "4"]}


@pytest.mark.parametrize("method", ["td", sw.TD, sw.TD()])
def test_parse_method_grid_wraps_single_method(method):
    assert parse_method_grid(method) == MethodGrid("td", {}, (sw.TD(),))


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("0.25", 0.25),
        ("1/n", 0.25),
        ("n^-0.5", 0.5),
        ("1/sqrt(n)", 0.5),
        ("0.5*N**-1", 0.125),
        ("10/(n+6)", 1),
        ("9/n", 1),
    ],
)
def test_step_formula_at_count_four(formula, expected):
    assert sw.TD(step=formula).step[4] == expected


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("tdd", "Did you mean 'td'"),
        ("td:stp=1", "Did you mean 'step'"),
        ("td:step=2", "`step` must be"),
        ("td:step=nan", "`step` must be"),
        ("td:step=__import__('os')", "`step` must be"),
        ("td:step", "=value"),
        ("td:step=1,step=1", "twice|more than once"),
        ("td:n=0", "`n` must be"),
        ("td:n=2,lambda=0.5", "only one"),
        ("td:trace=replacing", "without lambda"),
        ("mc:visits=last", "visits"),
        ("td:step=0.1|0.2", "sweep"),
        ("td:label=x,self=1", "Unknown parameter"),
        (f"td:step={FORTY_VALUES},n={FORTY_VALUES}", "1,600"),
    ],
)
def test_method_rejects_invalid_text(text, expected_message):
    with pytest.raises(sw.InputError, match=expected_message):
        sw.method(text)


def test_constructor_suggests_parameter_name():
    with pytest.raises(sw.InputError, match="Did you mean 'step'"):
        sw.TD(stp=0.1)


@given(st.sampled_from(["td", "mc", "sarsa"]), st.text("stepnlambd=,|^-/()*0.19e ", max_size=30))
def test_arbitrary_text_gives_valid_methods_or_input_error(name, parameters):
    try:
        methods = parse_method_grid(f"{name}:{parameters}").expand_sweep()
    except sw.InputError:
        return
    assert all(0 <= method.step[3] <= 1 for method in methods)


def test_method_is_immutable_value():
    method = sw.TD(step=0.1)
    assert method == sw.method("td:step=0.1") == pickle.loads(pickle.dumps(method))
    assert method.with_label("other").label == "other"
    assert method.label == "td:step=0.1"
    with pytest.raises(AttributeError):
        method.step = 0.2


def test_step_function_values_are_validated():
    with pytest.raises(sw.InputError, match="n = 2"):
        sw.compare("random-walk", sw.TD(step=lambda n: n), runs=1)


def test_step_function_is_reevaluated_for_each_study():
    current = {}
    method = sw.TD(step=lambda n: current["step"])
    for step in (0.01, 0.5):
        current["step"] = step
        expected = sw.compare("random-walk", sw.TD(step=step), runs=2).table["rms"]
        actual = sw.compare("random-walk", method, runs=2).table["rms"]
        assert actual.equals(expected)


def test_initial_accepts_values_by_state():
    solution = sw.solve("slippery-grid")
    assert sw.compare("slippery-grid", sw.TD(step=0, initial=solution), runs=2, at=[1]).table["rms"][0] == 0
    assert sw.TD(initial={"a": 3}).learner().value("a") == 3


@pytest.mark.parametrize(
    ("initial", "expected_message"),
    [([1.0] * 14, "14 initial values for 16"), ({99: 1}, "Unknown state '99'")],
)
def test_initial_must_match_problem_states(initial, expected_message):
    with pytest.raises(sw.InputError, match=expected_message):
        sw.compare("slippery-grid", sw.TD(initial=initial))


def test_method_accepts_schedule_of_another_method():
    schedule = sw.TD(step=0.1).step
    assert sw.TD(step=schedule).step.constant == 0.1
