"""Runs a trained network on new inputs, and writes its predictions."""
