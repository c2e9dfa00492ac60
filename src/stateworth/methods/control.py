"""Control rules. Each performs Q(S, A) += alpha (target - Q(S, A)), and they differ in the target.

Section numbers refer to Sutton and Barto, Reinforcement Learning: An Introduction, second edition.
`discount` is gamma, or 0 if the step terminated the episode. The `signature` module defines the other
parameters. An action that is unavailable in a state has the value minus infinity.
"""

from collections.abc import Sequence
from functools import cache

from stateworth.methods.exploration import expected, greedy
from stateworth.methods.memory import Memory, get_pair_index
from stateworth.methods.signature import ActionValues, Rule, State, StateValues, adapt_to_full_signature


def sarsa(
    Q: ActionValues, S: int, A: int, R: float, S_next: int, discount: float, alpha: float, A_next: int
) -> None:
    """Apply Sarsa (section 6.4), whose target is R + gamma Q(S', A') for the next action taken, A'."""
    Q[S][A] += alpha * (R + discount * Q[S_next][A_next] - Q[S][A])


def q_learning(Q: ActionValues, S: int, A: int, R: float, S_next: int, discount: float, alpha: float) -> None:
    """Apply Q-learning (section 6.5), whose target is R + gamma max_a Q(S', a)."""
    Q[S][A] += alpha * (R + discount * max(Q[S_next]) - Q[S][A])


def expected_sarsa(
    Q: ActionValues, S: int, A: int, R: float, S_next: int, discount: float, alpha: float, epsilon: float
) -> None:
    """Apply Expected Sarsa (section 6.6), whose target is R + gamma sum_a pi(a | S') Q(S', a)."""
    Q[S][A] += alpha * (R + discount * expected(Q[S_next], epsilon) - Q[S][A])


def general_expected_sarsa(
    Q: ActionValues, S: int, A: int, R: float, S_next: int, discount: float, alpha: float, pi: Sequence[float]
) -> None:
    """Apply Expected Sarsa for any policy, whose action probabilities in S' are `pi`."""
    V_next = 0.0
    for a in range(len(pi)):
        V_next += pi[a] * Q[S_next][a] if pi[a] else 0.0  # An unavailable action would give 0 * -inf = NaN.
    Q[S][A] += alpha * (R + discount * V_next - Q[S][A])


def double_q(
    Q: ActionValues, S: int, A: int, R: float, S_next: int, discount: float,
    alpha: float, luck: int, Q1: ActionValues, Q2: ActionValues,
) -> None:  # fmt: skip
    """Apply Double Q-learning (section 6.7), whose target is R + gamma Q2(S', argmax_a Q1(S', a)).

    The caller decides at random which of the two tables is Q1. The agent acts on Q = (Q1 + Q2) / 2.
    `luck` holds the random bits that break ties in the argmax.
    """
    A_greedy = greedy(Q1[S_next], luck)
    Q1[S][A] += alpha * (R + discount * Q2[S_next][A_greedy] - Q1[S][A])
    Q[S][A] = (Q1[S][A] + Q2[S][A]) / 2


# The functions below build control rules from prediction rules. They are cached because the engine reuses a
# compiled loop only for the same rule object.


@cache
def build_on_policy_rule(prediction_rule: Rule) -> Rule:
    """Return the control rule that applies `prediction_rule` to state-action pairs in place of states.

    This turns n-step TD into n-step Sarsa (section 7.2), and TD(lambda) into Sarsa(lambda) (section 12.7).
    """
    update_values = adapt_to_full_signature(prediction_rule, is_control=False)

    def update_pair(
        Q: ActionValues, S: int, A: int, R: float, S_next: int, discount: float,
        alpha: float, ended: bool, memory: Memory, A_next: int,
    ) -> None:  # fmt: skip
        pair = get_pair_index(memory, S, A)
        next_pair = get_pair_index(memory, S_next, A_next)
        update_values(memory.pair_values, pair, R, next_pair, discount, alpha, ended, memory, None)

    return update_pair


@cache
def build_mc_control_rule(monte_carlo_rule: Rule) -> Rule:
    """Return on-policy Monte Carlo control (section 5.4) with a limit on the episode length.

    After `memory.max_episode_steps` steps, the rule updates as if the episode had been truncated. Otherwise
    a policy that never terminates would never be updated (example 6.5).
    """

    def update_with_truncation(
        V: StateValues, S: State, R: float, S_next: State, discount: float, ended: bool, memory: Memory
    ) -> None:
        ended = ended or memory.buffer_length[0] + 1 == memory.max_episode_steps
        monte_carlo_rule(V, S, R, S_next, discount, ended, memory)

    return build_on_policy_rule(update_with_truncation)


@cache
def build_watkins_rule(td_lambda_rule: Rule) -> Rule:
    """Return Watkins's Q(lambda) (section 12.10).

    It bootstraps from the greedy action, and clears the traces when the next action is not greedy.
    """

    def watkins_q_lambda(
        Q: ActionValues, S: int, A: int, R: float, S_next: int, discount: float,
        alpha: float, ended: bool, memory: Memory, A_next: int,
    ) -> None:  # fmt: skip
        A_greedy = greedy(Q[S_next], 0)  # Tied actions give the same target, so no random bits are needed.
        clears_traces = ended or Q[S_next][A_next] < Q[S_next][A_greedy]
        pair = get_pair_index(memory, S, A)
        next_pair = get_pair_index(memory, S_next, A_greedy)
        td_lambda_rule(memory.pair_values, pair, R, next_pair, discount, alpha, clears_traces, memory)

    return watkins_q_lambda
