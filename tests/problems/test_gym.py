import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.toy_text.frozen_lake import FrozenLakeEnv, generate_random_map

from stateworth import InputError, problem, solve, train
from stateworth.problems.mdp import EnvProblem, Problem


class PermutedActionsEnv(FrozenLakeEnv):
    def step(self, action):
        return super().step(3 - action)


class UnmodifiedSubclassEnv(FrozenLakeEnv):
    pass


def test_frozen_lake_has_terminal_states_layout_and_time_limit():
    frozen_lake = problem("gym:FrozenLake-v1:is_slippery=False")
    terminal_states = np.setdiff1d(range(16), frozen_lake.nonterminal_states)
    assert terminal_states.tolist() == [5, 7, 11, 12, 15]
    assert frozen_lake.layout.rows == ("S...", ".H.H", "...H", "H..G")
    assert frozen_lake.time_limit == 100


def test_environment_wrapper_sets_time_limit():
    assert problem(gymnasium.make("FrozenLake-v1", max_episode_steps=7)).time_limit == 7


def test_gym_spec_parses_map_rows():
    assert len(problem("gym:FrozenLake-v1:desc=SF/HG").nonterminal_states) == 2


def test_gym_spec_parses_booleans_and_reward_schedule():
    frozen_lake = problem("gym:FrozenLake-v1:desc=SFG,is_slippery=no,reward_schedule=10/-5/-1")
    assert set(frozen_lake.probability) == {1}
    assert set(frozen_lake.reward) == {10, -1}


@pytest.mark.parametrize(("spec", "state"), [("FrozenLake-v1:is_slippery=false", 9), ("CliffWalking-v1", 13)])
def test_layout_moves_match_transitions(spec, state):
    mdp = problem(f"gym:{spec}")
    width = len(mdp.layout.rows[0])
    for action, next_state in mdp.table.filter(state=state).select("action", "next_state").rows():
        row_offset, column_offset = mdp.layout.moves[action]
        assert next_state == state + row_offset * width + column_offset


def test_modified_environment_becomes_env_problem():
    patched_env = FrozenLakeEnv()
    patched_env.reset = lambda **_: (3, {})
    wrapped_env = gymnasium.wrappers.TransformReward(FrozenLakeEnv(), abs)
    for env in (PermutedActionsEnv(), patched_env, wrapped_env):
        actual = problem(env)
        assert type(actual) is EnvProblem
        assert actual.is_shared
        assert actual.actions == (0, 1, 2, 3)


def test_unmodified_environment_uses_transition_table():
    env = gymnasium.wrappers.RecordEpisodeStatistics(UnmodifiedSubclassEnv())
    assert isinstance(problem(env), Problem)


def test_env_problem_is_picklable():
    original = problem("gym:Taxi-v4:fickle_passenger=true", time_limit=500)
    restored = pickle.loads(pickle.dumps(original))
    with restored.open_env() as env, restored.open_env() as other_env:
        assert env is not other_env
    assert env.unwrapped.fickle_passenger
    assert env.spec.max_episode_steps == restored.time_limit == 500


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ("gym:Taxy-v4", "Did you mean 'Taxi-v4'"),
        ("gym:FrozenLake-v1:slippy=true", "slippy"),
        ("gym:Pendulum-v1", "continuous or composite action space"),
    ],
)
def test_problem_rejects_invalid_environment(source, expected_message):
    with pytest.raises(InputError, match=expected_message):
        problem(source)


@pytest.mark.parametrize(("settings", "expected_state_count"), [("", 16), (":map_name=8x8", 64)])
def test_gym_spec_imports_registering_module(tmp_path, monkeypatch, settings, expected_state_count):
    module_name = f"lake_{expected_state_count}"
    (tmp_path / f"{module_name}.py").write_text(
        "import gymnasium\n"
        f"gymnasium.register('{module_name}/Lake-v0', 'gymnasium.envs.toy_text:FrozenLakeEnv')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    actual = problem(f"gym:{module_name}:{module_name}/Lake-v0{settings}")
    assert len(actual.states) == expected_state_count


@pytest.mark.parametrize("seed", [0, 7])
def test_random_frozen_lake_map_follows_seed(seed):
    source = "gym:FrozenLake-v1:map_name=none"
    expected_rows = tuple(row.replace("F", ".") for row in generate_random_map(seed=seed))
    assert solve(source, seed=seed).layout.rows == expected_rows
    assert train(source, steps=10, seed=seed).layout.rows == expected_rows
