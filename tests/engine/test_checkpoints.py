"""The totals between checkpoints, and the continuation of a predictor on another problem."""

import numpy as np
import pytest

import stateworth as sw
from stateworth.engine.rollout import RolloutSampler, build_policy_chain
from stateworth.engine.tabular.agents import TabularAgents
from stateworth.engine.tabular.batch_td import BatchTDPredictor
from stateworth.engine.tabular.control import compile_mdp, create_checkpoint_runner

GAMMA = 0.5


def make_chain(rewards):
    """Return the chain 0, 1, 2, 3 with one action. The step with the last of `rewards` terminates."""
    P = np.zeros((4, 4))
    P[np.arange(4), np.minimum(np.arange(4) + 1, 3)] = 1
    R = np.pad(np.array(rewards, float), (0, 4 - len(rewards)))
    return sw.problem((P, R), terminal=list(range(len(rewards), 4)), gamma=GAMMA, start=0)


def create_runner(problem):
    mdp = compile_mdp(problem)
    agents = TabularAgents(
        sw.QLearning(step=1), np.where(mdp.action_mask, 0.0, -np.inf), GAMMA, 0, range(1), False
    )
    return create_checkpoint_runner(agents, mdp, "steps", lambda count: None)


def test_totals_assign_episode_to_its_final_interval():
    run_to_checkpoint = create_runner(make_chain([1, 2, 4]))
    assert np.ravel(run_to_checkpoint(2)).tolist() == [0, 0, 0, 0, 2, 3]
    assert np.ravel(run_to_checkpoint(7)).tolist() == [2, 14, 6, 6, 5, 12]


def test_batch_td_pools_experience_across_problem_change():
    chains = [build_policy_chain(make_chain(rewards)) for rewards in ([2], [0, 8])]
    predictor = BatchTDPredictor(chains[0].transitions, np.zeros((1, 4)), 1)
    for chain in chains:
        for block in RolloutSampler(chain, 0, range(1)).sample_blocks(10, "episodes"):
            predictor.update(chain.transitions, block)
    assert predictor.get_values()[0, 0, :2] == pytest.approx([(2 + GAMMA * 8) / 2, 8])
