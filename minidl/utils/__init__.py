"""Helpers that know nothing of networks or data formats: files, terminal output, formatting, names."""
