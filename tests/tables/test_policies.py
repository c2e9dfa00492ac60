from stateworth.tables.policies import read_policy


def test_read_policy_supports_multiple_state_columns():
    state_columns = ("level", "region")
    expected = [("1", "a", "x", 1), ("2", "b", "x", 0.25), ("2", "b", "y", 0.75)]
    actual = read_policy({(1, "a"): "x", (2.0, "b"): {"x": 0.25, "y": 0.75}}, state_columns)
    assert actual.rows() == expected
    assert read_policy(actual, state_columns).equals(actual)
