"""Dyna-Q, Dyna-Q+ and prioritized sweeping, against Sutton and Barto and against exact solutions."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import stateworth as sw
from stateworth.engine.tabular.agents import TabularAgents
from stateworth.engine.tabular.control import compile_mdp, create_checkpoint_runner
from stateworth.engine.tabular.env_agent import EnvAgent
from stateworth.observations import MaskedState

SHORTCUT_MAZE = '''gamma = 0.95
map = """
........G
.........
.........
.#######{}
.........
...S.....
"""
[cells]
G = {{ reward = 1, terminal = true }}
'''


@pytest.mark.parametrize(("planning", "expected_episode"), [(0, 25), (5, 5), (50, 3)])
def test_dyna_maze_matches_figure_8_2(planning, expected_episode):
    study = sw.compare("dyna-maze", f"dyna-q:planning={planning}", runs=100, at=range(1, 51))
    lengths = study.curves["episode_length"].to_numpy()
    first_short_episode = np.argmax(lengths < 2 * 14) + 1
    assert first_short_episode == pytest.approx(expected_episode, rel=0.25)
    assert 14 < lengths[-10:].mean() < 19


@pytest.mark.parametrize("name", ["dyna-q", "prioritized-sweeping"])
def test_zero_planning_equals_q_learning(name):
    actual, expected = (
        sw.compare("slippery-grid", method, runs=3, episodes=50, by_action=True).table.drop("method")
        for method in (f"{name}:planning=0", "q-learning")
    )
    assert actual.equals(expected)


def test_only_dyna_q_plus_finds_shortcut_of_example_8_3(tmp_path):
    closed_path, open_path = tmp_path / "closed.toml", tmp_path / "open.toml"
    closed_path.write_text(SHORTCUT_MAZE.format("#"))
    open_path.write_text(SHORTCUT_MAZE.format("."))
    method = sw.DynaQ(planning=50, step=1, bonus=[0, 0.001])
    study = sw.compare(closed_path, method, changes={3000: open_path}, runs=30, steps=6000, at=[5000, 6000])
    length, length_with_bonus = study.curves.filter(steps=6000)["episode_length"]
    # The shortcut has 10 steps, and the original path 16.
    assert length_with_bonus < 14
    assert length > 16


@pytest.mark.parametrize("method", ["dyna-q:step=n^-0.7,epsilon=1", "prioritized-sweeping:epsilon=1"])
def test_planning_converges_on_stochastic_problem(method):
    problem = sw.problem("slippery-grid")
    mdp = compile_mdp(problem)
    initial = np.where(mdp.action_mask, 0.0, -np.inf)
    agents = TabularAgents(sw.method(method), initial, problem.gamma, 0, range(20), False)
    create_checkpoint_runner(agents, mdp, "steps", lambda count: None)(100_000)
    V = agents.get_action_values().max(axis=2)[:, problem.nonterminal_states]
    # The optimal values of the lesson's grid.
    expected = [2.1559, 4.037, 6.4835, 0.6129, 0.0618, 6.4835, -0.7142]
    expected += [-1.0142, 0.0618, 4.037, -1.7347, -0.7142, 0.6129, 2.1559]
    standard_errors = V.std(axis=0, ddof=1) / np.sqrt(len(V))
    assert standard_errors.max() < 0.15  # The test can detect an error of 0.6.
    assert (abs(V.mean(axis=0) - expected) < 4 * standard_errors).all()


@pytest.mark.parametrize(
    ("rewards", "window", "expected"),
    [([1, 1, 1, 5], 1000, 5), ([1, 1, 5, 1], 1000, 2), ([1, 1, 5, 1], 1, 1), ([0, 4, 0, 4], 2, 2.5)],
)
def test_model_predicts_latest_step_until_second_switch(rewards, window, expected):
    learner = sw.PrioritizedSweeping(window=window).learner(actions=1)
    for reward in rewards:
        learner.update("s", 0, reward, None)
    assert learner.values == {"s": {0: pytest.approx(expected)}}


@pytest.mark.parametrize(
    ("threshold", "expected"), [(0, {1: 0, 7: 7, 5: 5, 9: 9, 2: 0}), (6, {1: 0, 7: 7, 5: 0, 9: 9, 2: 0})]
)
def test_prioritized_sweeping_updates_largest_errors_first(threshold, expected):
    learner = sw.PrioritizedSweeping(planning=3, threshold=threshold).learner(gamma=1, actions=1)
    # State k leads to "goal" in k of its 10 steps, so that its error becomes k when "goal" pays 10.
    for k in expected:
        for step_index in [0, 9, *range(1, 9)] if k > 1 else [9, 0, *range(1, 9)]:
            learner.update(k, 0, 0, "goal" if step_index < k else None)
    learner = pickle.loads(pickle.dumps(learner))
    learner.update("goal", 0, 10, None)
    assert {k: learner.action_values(k)[0] for k in expected} == pytest.approx(expected)


def test_environment_agent_plans_with_masks_and_growing_tables():
    """The 200 actions make the tables grow after about 160 states."""
    problem = SimpleNamespace(actions=range(200), gamma=1.0)
    agent = EnvAgent(sw.PrioritizedSweeping(planning=1000), problem, 0, 0)
    states = [MaskedState(index, b"", (index % 7,)) for index in range(501)]
    for index in range(500):
        assert agent.act(states[index]) == index % 7
        agent.update(states[index], index % 7, float(index == 499), states[index + 1], index == 499, False)
    assert agent.agents.get_action_values()[0, :500].max(axis=1).tolist() == [1] * 500
