"""The metrics of a control study, and the choice of the metric that ranks the methods."""

import pytest

import stateworth as sw


def test_control_metrics_match_definitions():
    rewards = [1, 2, 4]
    chain = sw.problem(lambda s, a: [(1, s + 1, rewards[s], s == 2)], start=0, actions=["go"], gamma=0.5)
    study = sw.compare(chain, "q-learning", runs=2, steps=8, at=[4, 8], keep_runs=True)
    columns = ["return", "discounted_return", "episode_length", "reward_per_step"]
    expected = [(7, 3, 3, (1 + 2 + 4 + 1) / 4), (7, 3, 3, (2 + 4 + 1 + 2) / 4)]
    assert study.table[columns].rows() == expected
    assert study.runs.filter(run=1)[columns].rows() == expected


def test_discounted_problem_is_ranked_by_discounted_return(tmp_path):
    study = sw.compare("dyna-maze", ["q-learning", "q-learning:step=0"], runs=30, episodes=50)
    assert set(study.table["return"]) == {1}
    assert study.summary[0].startswith("q-learning has the highest mean discounted return")
    study.save(tmp_path / "study.html")


def test_continuing_task_is_ranked_by_reward_per_step(tmp_path):
    study = sw.compare("gridworld", ["sarsa:step=0", "sarsa", "q-learning"], runs=20, steps=20_000)
    assert study.measure == "reward_per_step"
    assert "highest mean reward per step" in study.summary[0]
    assert "step=0" not in study.summary[0]
    assert not study.findings
    study.save(tmp_path / "study.html")


def test_unreachable_terminal_state_does_not_make_task_episodic():
    P = {"loop": [[(1, "loop", 1, False)]], "unreachable": [[(1, "end", 0, True)]]}
    assert sw.compare(P, "q-learning", start="loop", runs=2, steps=10).measure == "reward_per_step"


@pytest.mark.parametrize("column", ["return", "discounted_return", "episode_length"])
def test_mean_is_null_if_any_run_finished_no_episode(column):
    study = sw.compare("dyna-maze", "q-learning", runs=30, steps=500, at=[500], keep_runs=True)
    assert 0 < study.runs[column].count() < 30
    assert study.table[column].item() is None
    assert "no-episode" in [finding.kind for finding in study.findings]
