"""The learners in data/learners-0.1.pickle, and the script that wrote that file.

The file must come from version 0.1.0. With that version installed, run this in the tests directory:

    python -c "from methods.pickle_cases import write_fixture; write_fixture()"
"""

import json
import pickle
from pathlib import Path

import stateworth as sw
from stateworth.methods import forget, remember, step_size, work_out_returns

PICKLE_PATH = Path(__file__).parent / "data" / "learners-0.1.pickle"
EXPECTED_PATH = Path(__file__).parent / "data" / "learners-0.1-expected.json"

# The learners are pickled within an episode, with buffered steps, traces and a pending action. The resumed
# steps reach new states.
STEPS_BEFORE_PICKLING = range(17)
STEPS_AFTER_PICKLING = range(17, 40)


def apply_user_monte_carlo(V, S, R, S_next, discount, ended, memory):
    T = remember(memory, S, R)
    memory.numbers[1] += 1
    memory.table[S] += 1
    if ended:
        work_out_returns(memory, discount * V[S_next])
        for t in range(T):
            S = memory.states[t]
            G = memory.returns[t] + memory.table[S] / memory.numbers[1]
            V[S] += step_size(memory, S) * (G - V[S])
        forget(memory, T)


def apply_user_q_learning(Q, S, A, R, S_next, discount, alpha):
    Q[S, A] += alpha * (R + discount * Q[S_next].max() - Q[S, A])


def compute_schedule(n):
    return 1 / (n + 1)


def get_actions(state):
    return ["left", "right", "wait"][: 2 + state % 2]


def create_learners():
    initial = {1: 2.0, 5: -3.0}
    prediction_methods = [
        sw.TD(step=0.1),
        sw.TD(initial=initial),
        sw.TD(initial=[1, 2, 3, 4, 5, 6], step=compute_schedule),
        sw.TD(average=True),
        sw.TD(n=3),
        sw.TD(lambda_=0.8, trace="true-online"),
        sw.MonteCarlo(),
        sw.BatchMonteCarlo(),
        sw.PredictionRule(apply_user_monte_carlo),
    ]
    control_methods = [
        sw.Sarsa(n=3, initial=initial),
        sw.Sarsa(lambda_=0.5, step="1/n"),
        sw.ExpectedSarsa(epsilon=compute_schedule),
        sw.QLearning(lambda_=0.5),
        sw.DoubleQ(step="n^-0.6"),
        sw.MonteCarloControl(patience=4),
        sw.ControlRule(apply_user_q_learning),
    ]
    return {
        method.label: method.learner(0.9, actions=get_actions, seed=1)
        for method in prediction_methods + control_methods
    }


def run_steps(learner, step_indices):
    """Train `learner` on a fixed sequence of steps, and return the rows of its table."""
    for t in step_indices:
        state, next_state = (index % (4 if index < 20 else 6) for index in (t, t + 1))
        reward = t % 5 - 1.5
        terminated = t % 7 == 6
        if hasattr(learner, "act"):
            learner.update(state, learner.act(state), reward, next_state, terminated)
        else:
            learner.update(state, reward, next_state, terminated)
    return [list(row) for row in learner.table.rows()]


def write_fixture():
    learners = create_learners()
    for learner in learners.values():
        run_steps(learner, STEPS_BEFORE_PICKLING)
    contents = {"learners": learners, "sweep": sw.TD(step=[0.1, 0.2], initial={1: 2.0})}
    PICKLE_PATH.write_bytes(pickle.dumps(contents))
    expected = {label: run_steps(learner, STEPS_AFTER_PICKLING) for label, learner in learners.items()}
    lines = [f"{json.dumps(label)}: {json.dumps(rows)}" for label, rows in expected.items()]
    EXPECTED_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
