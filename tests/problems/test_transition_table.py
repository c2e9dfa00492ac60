import polars as pl
import pytest

from stateworth import InputError, problem, solve


def load_csv_problem(directory, text):
    path = directory / "model.csv"
    path.write_bytes(text.encode())
    return problem(path)


def test_transition_table_keeps_text_labels_and_drops_zero_probability_rows(tmp_path):
    text = "State;Next State;Probability;Reward\n01;1;0,5;1\n1;;1;3\n01;1;0,5;2\n01;x;0;9\n"
    expected_rows = [
        ("01", "go", "1", 0.5, 1, False),
        ("01", "go", "1", 0.5, 2, False),
        ("1", "go", "1", 1, 3, True),
    ]
    actual = load_csv_problem(tmp_path, text)
    assert actual.table.rows() == expected_rows
    assert actual.start.tolist() == [0.5, 0.5, 0]


def test_transition_table_matches_float_next_states_to_integer_states(tmp_path):
    pandas_output = "state,next_state,probability,reward\n0,1.0,1,1\n1,,1,1\n"
    assert load_csv_problem(tmp_path, pandas_output).terminated.tolist() == [False, True]


@pytest.mark.parametrize(
    ("probability", "reward"), [(0.9, 1), (1, "nan"), (1, "inf"), (1, ""), (-1, 1), (1, 1e200)]
)
def test_transition_table_error_names_state_and_action(tmp_path, probability, reward):
    text = f"state,action,next_state,probability,reward\na,x,b,1,0\nb,y,c,{probability},{reward}\n"
    with pytest.raises(InputError, match="state 'b', action 'y'"):
        load_csv_problem(tmp_path, text)


def test_transition_table_requires_next_state_column():
    with pytest.raises(InputError, match="no 'next_state' column"):
        problem(pl.DataFrame({"state": [1], "reward": [1]}))


@pytest.mark.parametrize(
    ("variant", "state"),
    [("Park", "park"), ("car  park", "car park"), ("car\xa0park", "carpark"), ("cafe\u0301", "caf\xe9")],
)
def test_next_state_matches_state_despite_case_spaces_or_unicode_form(tmp_path, variant, state):
    text = f"state,action,next_state,probability,reward\nhome,walk,{variant},1,0\n{state},walk,office,1,10\n"
    solution = solve(load_csv_problem(tmp_path, text), gamma=1, start="home")
    assert solution.overall.item() == 10
    assert repr(state) in solution.summary[-1]


def test_terminated_row_keeps_next_state_that_differs_in_case(tmp_path):
    text = "state,next_state,probability,reward,terminated\ng,G,1,1,true\n"
    assert load_csv_problem(tmp_path, text).states.to_list() == ["g", "G"]


def test_next_state_that_matches_two_states_is_rejected(tmp_path):
    text = "state,next_state,probability,reward\nhome,{},1,0\npark,end,1,10\nPark,end,1,20\n"
    with pytest.raises(InputError, match=r"'PARK' has no rows.*'Park', 'park'"):
        load_csv_problem(tmp_path, text.format("PARK"))
    assert solve(load_csv_problem(tmp_path, text.format("park")), gamma=1, start="home").overall.item() == 10


def test_transition_table_accepts_probabilities_rounded_to_four_decimals(tmp_path):
    text = "state,next_state,probability,reward\na,x,{0},3\na,y,{0},6\na,z,{0},9\n"
    assert solve(load_csv_problem(tmp_path, text.format(0.3333))).overall.item() == pytest.approx(6)
    with pytest.raises(InputError, match=r"sum to 0\.9996"):
        load_csv_problem(tmp_path, text.format(0.3332))
