"""A block's name works in commands even if its layers have no names."""

import json
from pathlib import Path

import numpy as np

import minidl

CONFIG = """
blocks:
  mlp:
    layers: [{type: fc, size: 5}, {type: tanh}]
layers:
  - {type: data, size: 3}
  - {name: encoder, block: mlp}
  - {type: fc, size: 2}
train: {epochs: 1}
data: {type: arrays, path: rows.npz}
monitor: {layers: [encoder], every: 1}
"""


def test_block_name_selects_layers_in_the_monitor_and_in_predict(cli):
    x = np.random.default_rng(0).standard_normal((60, 3))
    np.savez("rows.npz", x=x, y=(x[:, 0] > 0).astype(int))
    Path("net.yaml").write_text(CONFIG)
    cli.run("train", "net.yaml", "--out", "run")
    records = map(json.loads, Path("run/histograms.jsonl").read_text().splitlines())
    assert {record["layer"] for record in records} == {"fc_1", "tanh_1"}

    cli.run("predict", "run", "rows.npz", "--layer", "encoder", "--out", "features.npy")
    expected = minidl.load("run").predict(x, layer="tanh_1").predictions
    np.testing.assert_allclose(np.load("features.npy"), expected, atol=1e-6)
