"""Exact values and other ground truth, computed from a problem's transition model."""
