"""Small tables and configs for tests of the commands."""

import csv
from pathlib import Path

import numpy as np


def write_table(path, **columns):
    rows = zip(*(np.asarray(column).tolist() for column in columns.values()), strict=True)
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([list(columns), *rows])


def make_dense_config(inputs, outputs, loss="cross_entropy", epochs=20, **data):
    """A small config for the arrays in set.npz."""
    layers = [{"type": "data", "size": inputs}, {"type": "fc", "size": 64, "act": "relu"}]
    return {
        "layers": [*layers, {"name": "last", "type": "fc", "size": outputs}],
        "loss": loss,
        "optimizer": {"type": "adam", "lr": 0.01},
        "train": {"epochs": epochs},
        "data": {"type": "arrays", "path": "set.npz", **data},
    }
