"""The scores of linear policies from `train`, each the mean return of 100 episodes in Gymnasium itself.

Usage: python -m benchmarks.linear_scores TASK SEEDS

TASK is a Gymnasium id, which is trained with the defaults, or "short", which is MountainCar-v0 with
`SHORT_METHOD` for `SHORT_STEP_COUNT` steps. SEEDS is a count, or a range such as 10:20.
"""

import argparse

import gymnasium as gym
import numpy as np

import stateworth as sw

SHORT_METHOD = "sarsa:features=tiles,tilings=32,tiles=14,step=0.8,lambda=0.8,epsilon=0.01"
SHORT_STEP_COUNT = 120_000
EPISODE_COUNT = 100
FIRST_EPISODE_SEED = 1_000_000


def score_policy(policy, env_id, seed):
    """Return the mean return of `policy` over episodes whose start states depend on `seed`."""
    total_reward = 0.0
    with gym.make(env_id) as env:
        for episode in range(EPISODE_COUNT):
            observation, _ = env.reset(seed=FIRST_EPISODE_SEED + seed * EPISODE_COUNT + episode)
            terminated = truncated = False
            while not (terminated or truncated):
                observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
                total_reward += reward
    return total_reward / EPISODE_COUNT


def parse_seeds(text):
    return range(*map(int, text.split(":")))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task")
    parser.add_argument("seeds", type=parse_seeds)
    options = parser.parse_args()
    env_id, settings = options.task, {}
    if options.task == "short":
        env_id, settings = "MountainCar-v0", {"method": SHORT_METHOD, "steps": SHORT_STEP_COUNT}
    scores = []
    for seed in options.seeds:
        policy = sw.train(f"gym:{env_id}", seed=seed, **settings)
        scores.append(score_policy(policy, env_id, seed))
        print(f"seed {seed}: {scores[-1]:.1f}", flush=True)
    print(policy.title)
    print(f"mean {np.mean(scores):.1f}, minimum {min(scores):.1f}, maximum {max(scores):.1f}")


if __name__ == "__main__":
    main()
