import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import sparse

from stateworth import InputError, problem, solve

# The axes are [action, state, next]. With action 0 in both states, V(0) = 0.9 (0.2 V(0) + 0.8 V(1)) and
# V(1) = V(0) + 3.
ACTION_FIRST_P = np.array([[[0.2, 0.8], [0.2, 0.8]], [[1.0, 0.0], [1.0, 0.0]]])
PAIR_REWARDS = np.array([[0.0, 0.0], [3.0, 2.0]])
OPTIMAL_VALUES = pytest.approx([21.6, 24.6])


def solve_values(P, R, **options):
    return solve((P, R), **options).table["value"].to_list()


def solve_values_by_state(P, R, **options):
    return dict(solve((P, R), **options).table["state", "value"].rows())


def test_array_and_dictionary_forms_give_equal_problems():
    state_count, action_count = 3, 2
    rng = np.random.default_rng(0)
    P = rng.dirichlet(np.ones(state_count), (state_count, action_count))
    R = rng.normal(size=(state_count, action_count))
    expected = problem((P, R)).table
    assert expected.row(10) == pytest.approx((1, 1, 1, P[1, 1, 1], R[1, 1], False))

    transition_rewards = np.repeat(R[..., None], state_count, axis=2)
    pair_matrix_shape = (state_count * action_count, state_count)
    transition_dictionary = {
        state: {
            action: [
                (P[state, action, next_state], next_state, R[state, action], False)
                for next_state in range(state_count)
            ]
            for action in range(action_count)
        }
        for state in range(state_count)
    }
    equivalent_problems = [
        problem({"P": P.tolist(), "R": R.tolist(), "gamma": 0.5}),
        problem(P, rewards=transition_rewards),
        problem(
            transitions=sparse.csr_array(P.reshape(pair_matrix_shape)),
            R=sparse.csr_matrix(transition_rewards.reshape(pair_matrix_shape)),
        ),
        problem(([sparse.csr_matrix(P[:, action]) for action in range(action_count)], R)),
        problem(transition_dictionary),
    ]
    for actual in equivalent_problems:
        assert_frame_equal(actual.table, expected)


def test_arrays_mark_absorbing_actionless_and_listed_states_terminal():
    # State 1 is absorbing with zero reward, state 2 has no action, and state 3 loops with a nonzero reward.
    P = np.array([[0, 1, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0], [0, 0, 0, 1]])
    R = [1, 0, 0, 2]
    assert problem((P, R)).nonterminal_states.tolist() == [0, 3]
    assert problem((P, R), terminal=[3]).nonterminal_states.tolist() == [0]


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ((np.ones((2, 3, 3)) / 3, np.ones((3, 2))), r"P\[state, action, next_state\]"),
        ((np.ones((3, 2, 3)) / 3, np.ones((2, 3))), r"R has the shape \(2, 3\)"),
        (([[1, 0], [1]], [0, 0]), "equal length"),
        (([[0.9, 0], [0, 1]], [0, 0]), "state 0 of the arrays sum to 0.9"),
        (([[0, 1], [1, 0]], [0, np.nan]), "reward in state 1"),
        ({0: {0: [(1, 0)]}}, r"P\[0\]"),
    ],
)
def test_problem_rejects_invalid_arrays_or_dictionary(source, expected_message):
    with pytest.raises(InputError, match=expected_message):
        problem(source)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (1, 2, 0), (2, 1, 0)])
def test_axes_reorders_transitions_and_three_dimensional_rewards(order):
    axes = ",".join(np.take(["action", "state", "next"], order))
    P = ACTION_FIRST_P.transpose(order)
    transition_rewards = np.repeat(PAIR_REWARDS.T[..., None], 2, axis=2).transpose(order)
    for R in (PAIR_REWARDS, transition_rewards):
        assert solve_values(P, R, axes=axes, gamma=0.9, optimal=True) == OPTIMAL_VALUES


def test_summary_names_default_axes():
    assert "[state, action, next]" in solve((ACTION_FIRST_P, PAIR_REWARDS)).summary[-1]


def test_list_of_square_matrices_requires_axes():
    with pytest.raises(InputError, match="`axes='action,state,next'` if it has a matrix for each action"):
        problem((list(ACTION_FIRST_P), PAIR_REWARDS))
    mdp = problem((list(ACTION_FIRST_P), PAIR_REWARDS), axes="action,state,next", gamma=0.9)
    assert solve(mdp, optimal=True).table["value"].to_list() == OPTIMAL_VALUES


def test_shape_error_advises_axes():
    P = ACTION_FIRST_P[[0, 1, 1]]
    R = PAIR_REWARDS[:, [0, 1, 1]]
    with pytest.raises(InputError, match="`axes='action,state,next'`"):
        problem((P, R))
    assert solve_values(P, R, axes="action,state,next", gamma=0.9, optimal=True) == OPTIMAL_VALUES


@pytest.mark.parametrize("axes", ["state,state,next", "state,next", 3])
def test_problem_rejects_invalid_axes(axes):
    with pytest.raises(InputError, match="`axes"):
        problem((ACTION_FIRST_P, PAIR_REWARDS), axes=axes)


@pytest.mark.parametrize("gamma", [1, 0.5, 0])
def test_terminal_state_reward_is_received_once_and_discounted(gamma):
    P = np.zeros((3, 2, 3))
    P[0] = [[0, 0.2, 0.8], [0, 0.8, 0.2]]
    R = np.array([-0.04, 1, -1])
    expected = pytest.approx([-0.04 + gamma * 0.6])
    assert solve_values(P, R, gamma=gamma, optimal=True) == expected
    assert solve_values(P, np.tile(R[:, None], 2), gamma=gamma, optimal=True) == expected
    P[1, :, 1] = P[2, :, 2] = 1
    mdp = problem((P, R), terminal=[1, 2], gamma=0.3)
    assert solve(mdp, gamma=gamma, optimal=True).table["value"].to_list() == expected


@pytest.mark.parametrize("terminal", [[2], 2, {2}, [False, False, True]])
@pytest.mark.parametrize("R", [[1, 1, 0], [1, 1, 1]])
def test_solve_accepts_terminal_states(terminal, R):
    P = [[0.5, 0.25, 0.25], [0, 0.5, 0.5], [0, 0, 1]]
    assert solve_values(P, R, gamma=1, terminal=terminal) == pytest.approx([3, 2])


def test_reward_of_minus_infinity_marks_unavailable_action():
    P = ACTION_FIRST_P.transpose(1, 0, 2)
    R = [[0, -np.inf], [3, 2]]
    assert solve_values(P, R, gamma=0.9, optimal=True) == OPTIMAL_VALUES
    assert problem((P, R)).table.filter(state=0)["action"].unique().to_list() == [0]


def test_state_without_feasible_action_must_be_listed_as_terminal():
    P = ACTION_FIRST_P.transpose(1, 0, 2)
    R = [[4, 0], [-np.inf, -np.inf]]
    with pytest.raises(InputError, match=r"`terminal=\[1\]`"):
        problem((P, R))
    assert solve_values(P, R, gamma=0.5, optimal=True, terminal=[1]) == pytest.approx([4 / 0.9])


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_arrays_and_start_accept_probabilities_rounded_to_four_decimals(dtype):
    P = np.array([[0.3333, 0.3333, 0.3333], [0, 0.5, 0.5], [0, 0, 1]], dtype)
    assert solve_values(P, [1, 1, 0], gamma=1) == pytest.approx([2.5, 2])
    assert problem("random-walk:states=3", start=P[0]).start.max() == pytest.approx(1 / 3)


def test_small_omitted_probability_is_not_taken_for_rounding():
    with pytest.raises(InputError, match=r"sum to 0\.9999"):
        problem(([[0.9999]], [1]))


@pytest.fixture
def crosstab():
    """A frame with the rows cart and visit, and the columns cart and exit."""
    states = pd.Series(["visit"] * 4 + ["cart"] * 2)
    return pd.crosstab(states, pd.Series(["cart", "cart", "exit", "exit", "exit", "cart"]), normalize="index")


def test_frame_is_aligned_by_labels(crosstab):
    assert solve_values(crosstab, [1, 1], gamma=0.9) == pytest.approx([1 / 0.55] * 2)
    expected = pytest.approx({"cart": 4, "visit": 3})
    rewards = {"visit": 1, "cart": 2}
    reward_frame = pd.DataFrame({"exit": rewards, "cart": rewards})
    polars_frame = pl.DataFrame({"from": ["cart", "visit"], "exit": [0.5, 0.5], "Cart": [0.5, 0.5]})
    for P in (crosstab, crosstab[["exit", "cart"]], polars_frame):
        for R in ([2, 1], rewards, pd.Series(rewards), reward_frame):
            assert solve_values_by_state(P, R, gamma=1) == expected
    assert solve_values_by_state(crosstab.T, rewards, gamma=1, axes="next,state") == expected


def test_terminal_reward_start_and_terminal_use_frame_labels(crosstab):
    start = pd.Series({"visit": 1.0, "cart": 0.0})
    R = {"exit": 10, "visit": 1, "cart": 2}
    assert solve((crosstab, R), gamma=1, start=start).overall.item() == pytest.approx(13)
    assert solve_values(crosstab, R, gamma=1, terminal=["cart"]) == pytest.approx([7])


def test_frames_with_actions_are_aligned_by_labels():
    labels = ["low", "high"]
    frames = {"wait": pd.DataFrame(ACTION_FIRST_P[0], labels, labels)}
    frames["cut"] = pd.DataFrame(ACTION_FIRST_P[1], labels, labels).iloc[::-1, ::-1]
    R = pd.DataFrame(PAIR_REWARDS, labels, ["wait", "cut"]).iloc[::-1, ::-1]
    for P in (frames, pd.concat(frames).swaplevel()):
        assert solve_values(P, R, gamma=0.9, optimal=True) == OPTIMAL_VALUES


def test_integer_labels_are_aligned():
    P = pd.DataFrame([[0, 1], [1, 0]], columns=["1", "0"])  # Each state leads to itself.
    assert solve_values(P, [1, 2], gamma=0.5) == pytest.approx([2, 4])
    assert solve_values(np.eye(2), pd.Series({1: 2, 0: 1}), gamma=0.5) == pytest.approx([2, 4])


def test_frame_without_common_labels_is_rejected():
    P = pd.DataFrame(np.eye(2), ["from a", "from b"], ["to a", "to b"])
    with pytest.raises(InputError, match=r"pass P\.to_numpy\(\)"):
        problem((P, [1, 2]))
    assert solve_values(P.to_numpy(), [1, 2], gamma=0.5) == pytest.approx([2, 4])


def test_column_labels_align_rewards_if_rows_have_no_labels():
    P = pd.DataFrame(np.eye(2), columns=["a", "b"])
    rewards = {"b": 2, "a": 1}
    for R in (rewards, pd.DataFrame({"reward": rewards})):
        assert solve_values_by_state(P, R, gamma=0.5) == pytest.approx({"a": 2, "b": 4})


def test_pivot_table_with_integer_states_is_aligned():
    P = pl.DataFrame({"state": [1, 2], "3": [None, 1.0], "2": [1.0, None]})
    assert solve_values_by_state(P, [1, 2], gamma=1) == pytest.approx({1: 3, 2: 2})
