"""Sutton and Barto, figure 7.2: n-step TD has the lowest error at an intermediate n."""

from random_walk_sweep import report_error_by_step_size

report_error_by_step_size("n-step TD", "n", [1, 2, 4, 8, 16, 32])
