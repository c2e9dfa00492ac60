from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from stateworth import InputError, problem

SLIPPERY_GRID_TOML = '''
gamma = 0.9
slip = 0.2
step_reward = -1
map = """
...G
..P.
....
....
"""
policy = """
>>>.
^^.^
^^>^
^^^^
"""
[cells]
G = { reward = 10, terminal = true }
P = { reward = -20, terminal = true }
'''
REFORMATTED_TOML = "\ufeff" + SLIPPERY_GRID_TOML.replace("\n", "\r\n").replace("...G", "  . . . G")


def load_grid(directory, text):
    path = directory / "grid.toml"
    path.write_bytes(text.encode())
    return problem(path)


@pytest.mark.parametrize("text", [SLIPPERY_GRID_TOML, REFORMATTED_TOML], ids=["standard", "reformatted"])
def test_toml_grid_matches_builtin_problem(tmp_path, text):
    expected = problem("slippery-grid")
    actual = load_grid(tmp_path, text)
    assert_frame_equal(actual.table, expected.table)
    assert actual.gamma == 0.9
    assert actual.layout == expected.layout
    assert actual.policy.tolist() == expected.policy.tolist()


def test_toml_grid_walls_block_moves_and_keep_state_indices(tmp_path):
    actual = load_grid(tmp_path, 'map = "S#.\\n..G"\ncells.G.terminal = true')
    assert actual.nonterminal_states.tolist() == [0, 2, 3, 4]
    assert actual.start.tolist() == [1, 0, 0, 0, 0, 0]
    assert actual.gamma == 0.99
    assert actual.table.filter(state=0)["next_state"].to_list() == [0, 0, 3, 0]


@pytest.mark.parametrize(
    ("original", "replacement", "expected_message"),
    [
        ("slip", "slipp", "Did you mean 'slip'"),
        ("0.9", "1.5", "gamma in grid.toml"),
        ("..P.", "..P", "Row 2 of the map"),
        ("..P.", "..Q.", "'Q' in row 2, column 3"),
        ("^^>^", "^^.^", "no arrow in row 3, column 3"),
        ("^^^^\n", "", "3 by 4"),
        ("-20", "nan", "reward of cell 'P'"),
        ("terminal = true", "terminal = 'no'", "true or false"),
        ("[cells]", "[cells", "not valid TOML"),
    ],
)
def test_toml_grid_error_names_location(tmp_path, original, replacement, expected_message):
    with pytest.raises(InputError, match=expected_message):
        load_grid(tmp_path, SLIPPERY_GRID_TOML.replace(original, replacement))


@settings(max_examples=100)
@given(
    offset=st.integers(0, len(SLIPPERY_GRID_TOML)),
    deleted_count=st.integers(0, 6),
    inserted_text=st.text('.#SG"\n =[]{}1-e\\é', max_size=4),
)
def test_mutated_toml_grid_loads_or_raises_input_error(
    tmp_path_factory, offset, deleted_count, inserted_text
):
    text = SLIPPERY_GRID_TOML[:offset] + inserted_text + SLIPPERY_GRID_TOML[offset + deleted_count :]
    with suppress(InputError):
        assert load_grid(tmp_path_factory.getbasetemp(), text).start.sum() == pytest.approx(1)
