"""Learners of linear value functions: their features, storage and compiled loops."""
