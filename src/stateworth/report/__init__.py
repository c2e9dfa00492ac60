"""Rendering of a `ReportSpec` as text, plots, HTML pages and files.

This package knows no result class. Each result describes its own contents in a `spec.ReportSpec`.
"""
