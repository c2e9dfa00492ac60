"""Studies in which the problem changes during a run."""

import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from polars.testing import assert_frame_equal

import stateworth as sw

GRID = "slippery-grid"


class PicklingExecutor(ThreadPoolExecutor):
    """Copies each task by pickling, as a process pool does."""

    def submit(self, function, /, *args):
        return super().submit(pickle.loads(pickle.dumps(function)), *args)


def compute_reference_errors(rng, get_step_size):
    """Return the RMS errors of TD(0) on the random walk after 200 and 400 episodes.

    The reward of the left exit is 0 for 200 episodes, and then -2.
    """
    V = [0.0] * 7
    counts = [0] * 7
    errors = []
    for left_reward in (0, -2):
        for _ in range(200):
            state = 3
            while 0 < state < 6:
                next_state = state + (1 if rng.random() < 0.5 else -1)
                reward = {0: left_reward, 6: 1}.get(next_state, 0)
                counts[state] += 1
                V[state] += get_step_size(counts[state]) * (reward + V[next_state] - V[state])
                state = next_state
        exact_values = np.linspace(left_reward, 1, 7)
        errors.append(np.sqrt(np.mean((V - exact_values)[1:6] ** 2)))
    return errors


def write_maze(path, middle_row):
    path.write_text(
        f'gamma = 0.9\nmap = """\nG..\n{middle_row}\nS..\n"""\n[cells]\nG = {{reward = 1, terminal = true}}'
    )
    return path


def test_constant_step_tracks_change_and_sample_average_does_not():
    run_count = 100
    methods = {"td:step=0.05": lambda count: 0.05, "td:step=1/n": lambda count: 1 / count}
    changes = {200: "random-walk:left_reward=-2"}
    study = sw.compare(
        "random-walk", list(methods), changes=changes, at=[200, 400], runs=run_count, keep_runs=True
    )
    actual = study.runs["rms"].to_numpy().reshape(2, 2, run_count)  # By method, checkpoint and run.
    rng = random.Random(0)
    expected = np.array(
        [[compute_reference_errors(rng, step) for _ in range(run_count)] for step in methods.values()]
    ).swapaxes(1, 2)
    standard_error = np.sqrt((actual.var(axis=2) + expected.var(axis=2)) / run_count)
    assert (abs(actual.mean(axis=2) - expected.mean(axis=2)) < 4 * standard_error).all()
    constant_error, averaging_error = actual[:, 1].mean(axis=1)
    assert averaging_error > 4 * constant_error
    assert study.table["floor"].is_null().to_list() == [False, True] * 2


@pytest.mark.parametrize("unit", ["episodes", "steps"])
@pytest.mark.parametrize("methods", [["mc", "td:n=3", "batch-td"], ["sarsa:lambda=0.5", "double-q"]])
def test_change_to_same_problem_has_no_effect(methods, unit):
    run_study = partial(sw.compare, GRID, methods, runs=10, at=[50, 100], **{unit: 100})
    actual = run_study(changes={33: GRID, 50: GRID}).table.drop("floor", strict=False)
    assert_frame_equal(actual, run_study().table.drop("floor", strict=False), rel_tol=1e-9)


@pytest.mark.parametrize("method", ["td:step=1", "q-learning:step=1,epsilon=1"])
def test_change_matches_states_and_actions_by_label(method):
    def make_problem(rewards, policy):
        P = {s: {a: [(1, "end", reward, True)] for a, reward in row.items()} for s, row in rewards.items()}
        return sw.problem(P, policy=policy)

    before = make_problem({"a": {"x": 1, "y": 0}, "b": {"x": 0, "y": 2}}, {"a": "x", "b": "y"})
    after = make_problem({"b": {"y": 0, "x": 4}, "a": {"y": 3, "x": 0}}, {"a": "y", "b": "x"})
    run_study = partial(sw.compare, before, method, changes={100: after}, at=[100, 200], runs=3)
    table = run_study(by_state=True).table
    assert table["mean"].to_list() == table["exact"].to_list() == [1, 2, 3, 4]
    if method.startswith("q-learning"):
        table = run_study(by_action=True).table
        assert table["mean"].to_list() == table["exact"].to_list() == [1, 0, 0, 2, 0, 3, 4, 0]


def test_control_adapts_to_moved_walls_in_executor(tmp_path):
    long_maze, short_maze = (
        write_maze(tmp_path / "long.toml", "##."),
        write_maze(tmp_path / "short.toml", ".##"),
    )
    run_study = partial(
        sw.compare, long_maze, "q-learning:step=1,epsilon=1", changes={3000: short_maze}, steps=6000, runs=40
    )
    study = run_study()
    values = dict(study.table["steps", "greedy_value"].rows())
    assert [values[3000], values[6000]] == pytest.approx([0.9**5, 0.9])
    with PicklingExecutor(2) as executor:
        assert run_study(executor=executor).table.equals(study.table)
    study.save(path := tmp_path / "study.html")
    assert "--change 3000=" in path.read_text(encoding="utf-8")


def test_prediction_error_covers_only_current_nonterminal_states(tmp_path):
    before, after = write_maze(tmp_path / "long.toml", "##."), write_maze(tmp_path / "short.toml", ".##")
    study = sw.compare(before, "td:step=0", changes={10: after}, steps=20, at=[10, 20], runs=20)
    expected = [(sw.solve(maze).table["value"] ** 2).mean() ** 0.5 for maze in (before, after)]
    assert study.table["rms"].to_list() == pytest.approx(expected)
    assert study.table["bias"].to_list() == pytest.approx(expected)


@pytest.mark.filterwarnings("error")  # Gymnasium warns if the copy of an environment has a corrupt space.
@pytest.mark.parametrize("method", ["td:step=1", "q-learning:step=1"])
def test_model_free_environment_changes_between_episodes(method):
    def make_env(reward):
        lake = gym.make("FrozenLake-v1", desc=["SG"], is_slippery=False)
        return gym.wrappers.TransformReward(lake, lambda is_goal: is_goal * reward)

    run_study = partial(sw.compare, make_env(1), method, changes={20: make_env(5)}, runs=2, by_state=True)
    assert run_study(at=[20, 40]).table.filter(state=0)["mean"].to_list() == [1, 5]
    with pytest.raises(sw.InputError, match="budget of `episodes`"):
        run_study(steps=40)


@pytest.mark.parametrize(
    ("problem", "method", "options", "expected_message"),
    [
        ("random-walk", "td", {"changes": {5: "random-walk:states=6"}}, "same states.*lacks state 7"),
        ("random-walk:states=6", "td", {"changes": {5: "random-walk"}}, "same states.*lacks state 7"),
        ("windy", "sarsa", {"changes": {5: "windy:king=true"}}, "same actions.*up-right"),
        ("windy:king=true", "sarsa", {"changes": {5: "windy"}}, "same actions in each state"),
        (GRID, "td", {"changes": {5: sw.problem(GRID, gamma=0.5)}}, "same discount.*Set `gamma`"),
        (GRID, "td", {"changes": {5: "gym:Blackjack-v1"}, "gamma": 1}, "transition model"),
        (GRID, "td", {"changes": {1000: GRID}}, "below the last checkpoint"),
        (GRID, "td", {"changes": {0: GRID}}, "A count in `changes`"),
        (GRID, "td", {"changes": [(5, GRID), (5, GRID)]}, "two problems"),
        (GRID, "td", {"changes": GRID}, "must map"),
        (GRID, "mc", {"changes": {5: GRID}, "exact": True}, "does not change"),
    ],
)
def test_compare_rejects_invalid_changes(problem, method, options, expected_message):
    with pytest.raises(sw.InputError, match=expected_message):
        sw.compare(problem, method, **options)
