"""Finds the samples that depend on one another, which would leak if a split separated them.

Each module finds one relation (duplicates, overlap, subjects) and merges the related rows in a `UnionFind`.
"""
