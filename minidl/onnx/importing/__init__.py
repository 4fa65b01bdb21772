"""ONNX import: a graph from another tool becomes a config and its weights.

`reading` loads the file. `conversion` runs the graph symbolically on one sample: constants are computed,
operators that only move values change a `View`, and the others add draft layers by the rules in `RULES`.
`simplification` merges those layers, `naming` turns them into a config, and `verification` checks it.
"""
