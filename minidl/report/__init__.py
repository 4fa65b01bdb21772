"""Presents a run: terminal progress, the histogram monitor, the HTML report and TensorBoard."""
