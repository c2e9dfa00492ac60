"""Numerical algorithms on arrays: sparse matrices, graph search, linear systems, sampling, intervals."""
