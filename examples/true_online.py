"""Sutton and Barto, figure 12.8: true online TD(lambda) is stable at every step size."""

from random_walk_sweep import report_error_by_step_size

report_error_by_step_size(
    "True online TD(lambda)", "lambda", [0, 0.4, 0.8, 0.9, 0.95, 1], trace="true-online"
)
