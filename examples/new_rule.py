"""A user-defined update rule: does TD(0) learn faster if its TD error is clipped?"""

import stateworth as sw

MAX_TD_ERROR = 12.0


def clipped_td(V, S, R, S_next, discount, alpha):
    """Apply the TD(0) update, with the magnitude of the TD error limited to `MAX_TD_ERROR`."""
    td_error = R + discount * V[S_next] - V[S]
    V[S] += alpha * min(max(td_error, -MAX_TD_ERROR), MAX_TD_ERROR)


print(sw.compare("slippery-grid", ["td", clipped_td], runs=1000, at=[10, 100, 1000]))
