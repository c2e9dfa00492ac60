"""The learning loops, which run the update rules of `methods` on problems, environments and logs.

A run is one independent repetition of an experiment, with its own random stream. A checkpoint is a total of
episodes or steps at which a run's estimates are reported. A kernel is a function compiled by Numba.
"""
