"""Matplotlib plots. A `build_*_plot` function returns a `PlotSpec`, which `figure` draws or encodes."""
