"""Readers that turn files into arrays. They know nothing of networks."""
