"""Published algorithms as user-defined rules, which the benchmarks time and the tests check."""


def speedy_q(Q, S, A, R, S_next, discount, alpha, tables):
    """Apply Speedy Q-learning (Azar et al., 2011). Table 0 holds each pair's value before its last update."""
    previous_target = R + discount * max(tables[0][S_next])
    target = R + discount * max(Q[S_next])
    tables[0][S][A] = Q[S][A]
    Q[S][A] += alpha * (previous_target - Q[S][A]) + (1 - alpha) * (target - previous_target)


def maxmin_q(Q, S, A, R, S_next, discount, alpha, luck, tables):
    """Apply Maxmin Q-learning (Lan et al., 2020). Q is the minimum of the tables."""
    table = tables[luck % len(tables)]
    table[S][A] += alpha * (R + discount * max(Q[S_next]) - table[S][A])
    Q[S][A] = min(tables[:, S, A])
