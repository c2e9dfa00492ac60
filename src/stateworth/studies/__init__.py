"""Experiments on a problem: comparing methods over many runs, sampling a log, and training a policy.

A study is one call of `compare`. It executes many runs (independent repetitions) of each method. The budget
is the length of a run in episodes or steps, and the checkpoints are the totals at which a run is scored.
A run's score is its RMS error in prediction, and its mean episode return in control.
"""
