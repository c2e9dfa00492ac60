"""Prediction rules. Each performs V(S) += alpha (target - V(S)), and they differ in the target.

Section numbers refer to Sutton and Barto, Reinforcement Learning: An Introduction, second edition.
`discount` is gamma, or 0 if the step terminated the episode. `ended` is true on an episode's last step.
The `signature` module defines the other parameters.

Rules that defer an update until the return is known use the step buffer in `memory`: `remember` appends a
step, `work_out_returns` computes the return G of each buffered step, and `forget` removes the oldest steps.

Rules with eligibility traces update V lazily (see `traces`), so they read V(S) with `flush_value`. Their
traces z include the step size: the book's V += alpha delta z is V += delta z here.
"""

from stateworth.methods.memory import Memory, forget, is_first_visit, remember, step_size, work_out_returns
from stateworth.methods.signature import Rule, State, StateValues
from stateworth.methods.traces import apply_td_error, flush_value, get_trace, set_trace


def td0(V: StateValues, S: State, R: float, S_next: State, discount: float, alpha: float) -> None:
    """Apply TD(0) (section 6.1), whose target is R + gamma V(S')."""
    V[S] += alpha * (R + discount * V[S_next] - V[S])


def every_visit_mc(
    V: StateValues, S: State, R: float, S_next: State, discount: float, ended: bool, memory: Memory
) -> None:
    """Apply every-visit Monte Carlo (section 5.1), whose target is the return G.

    The return of a truncated episode bootstraps from the value of its last state.
    """
    T = remember(memory, S, R)
    if ended:
        work_out_returns(memory, discount * V[S_next])
        for t in range(T):
            S, G = memory.states[t], memory.returns[t]
            V[S] += step_size(memory, S) * (G - V[S])
        forget(memory, T)


def first_visit_mc(
    V: StateValues, S: State, R: float, S_next: State, discount: float, ended: bool, memory: Memory
) -> None:
    """Apply first-visit Monte Carlo (section 5.1), which updates each state at most once per episode."""
    T = remember(memory, S, R)
    if ended:
        work_out_returns(memory, discount * V[S_next])
        for t in range(T):
            if is_first_visit(memory, t):
                S, G = memory.states[t], memory.returns[t]
                V[S] += step_size(memory, S) * (G - V[S])
        forget(memory, T)


def n_step_td(
    V: StateValues, S: State, R: float, S_next: State, discount: float, ended: bool, memory: Memory
) -> None:
    """Apply n-step TD (section 7.1), whose target is R_1 + ... + gamma^(n-1) R_n + gamma^n V(S_n).

    Each call updates the state visited n steps ago. The last step of an episode updates every buffered state.
    """
    buffered_count = remember(memory, S, R)
    if ended or buffered_count == memory.n:
        work_out_returns(memory, discount * V[S_next])
        update_count = buffered_count if ended else 1
        for t in range(update_count):
            S, G = memory.states[t], memory.returns[t]
            V[S] += step_size(memory, S) * (G - V[S])
        forget(memory, update_count)


def accumulating_td_lambda(
    V: StateValues, S: State, R: float, S_next: State, discount: float,
    alpha: float, ended: bool, memory: Memory,
) -> None:  # fmt: skip
    """Apply TD(lambda) with accumulating traces (section 12.2): z(S) += alpha, then V += delta z."""
    delta = R + discount * flush_value(V, memory, S_next) - flush_value(V, memory, S)
    set_trace(memory, S, get_trace(memory, S) + alpha)
    apply_td_error(V, memory, delta, ended)


def replacing_td_lambda(
    V: StateValues, S: State, R: float, S_next: State, discount: float,
    alpha: float, ended: bool, memory: Memory,
) -> None:  # fmt: skip
    """Apply TD(lambda) with replacing traces (equation 12.12): z(S) = alpha, then V += delta z."""
    delta = R + discount * flush_value(V, memory, S_next) - flush_value(V, memory, S)
    set_trace(memory, S, alpha)
    apply_td_error(V, memory, delta, ended)


def true_online_td_lambda(
    V: StateValues, S: State, R: float, S_next: State, discount: float,
    alpha: float, ended: bool, memory: Memory,
) -> None:  # fmt: skip
    """Apply true online TD(lambda) (section 12.5), which equals the online lambda-return algorithm."""
    V_current = flush_value(V, memory, S)
    V_next = flush_value(V, memory, S_next)
    V_old = memory.numbers[0]  # The previous step's V_next.
    delta = R + discount * V_next - V_current
    z = get_trace(memory, S)
    set_trace(memory, S, z + alpha * (1 - z))  # The dutch trace of section 12.5.
    V[S] -= alpha * (V_current - V_old)
    apply_td_error(V, memory, delta + V_current - V_old, ended)
    memory.numbers[0] = 0.0 if ended else V_next


# The rule for each value of the `visits` and `trace` parameters.
MONTE_CARLO_RULES: dict[str, Rule] = {"first": first_visit_mc, "every": every_visit_mc}
TD_LAMBDA_RULES: dict[str, Rule] = {
    "accumulating": accumulating_td_lambda,
    "replacing": replacing_td_lambda,
    "true-online": true_online_td_lambda,
}
