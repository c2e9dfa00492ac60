"""Compiled learning loops for methods that store their values in a table."""
