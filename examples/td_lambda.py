"""Sutton and Barto, figure 12.6: TD(lambda) with accumulating traces is unstable at large step sizes."""

from random_walk_sweep import report_error_by_step_size

report_error_by_step_size("TD(lambda)", "lambda", [0, 0.4, 0.8, 0.9, 0.95, 1], trace="accumulating")
