"""Inference computes only position 0 of the layers whose other positions nothing reads."""

import numpy as np
import pytest

import minidl
from minidl.config import load_config

LAYERS = [
    {"type": "data", "image_conf": {"channels": 3, "img_size": 8}},
    {"type": "conv", "num_filters": 8, "filter_size": 2, "stride": 2},
    {"name": "tokens", "type": "class_token"},
    {"name": "attention", "type": "attention", "heads": 2},
    {"name": "mixed", "type": "addto", "inputs": ["tokens", "attention"]},
    {"name": "norm", "type": "layer_norm"},
    {"name": "hidden", "type": "fc", "size": 8, "flatten": False, "act": "gelu"},
    {"type": "dropout", "rate": 0.5},
    {"name": "scaled", "type": "scale", "init": 0.5},
    {"name": "sum", "type": "addto", "inputs": ["mixed", "scaled", "tokens"]},
    {"name": "first", "type": "slice", "axis": 0, "stop": 1},
]


@pytest.mark.parametrize(
    ("outputs", "hidden_length"), [(["first"], 1), (["first", "norm"], 1), (["first", "scaled"], 17)]
)
def test_pruned_outputs_equal_the_unfused_ones(outputs, hidden_length):
    config = load_config({"layers": LAYERS, "outputs": dict.fromkeys(outputs), "loss": "mse"})
    inputs = {"data_1": np.random.default_rng(0).standard_normal((3, 8, 8, 3), np.float32)}
    plan, unfused_plan = (
        minidl.Model(config, fuse=fuse).network.forward(inputs, False) for fuse in (True, False)
    )
    for name in outputs:
        np.testing.assert_allclose(plan.outputs[name], unfused_plan.outputs[name], atol=1e-5)
    (hidden_stage,) = (stage for stage in plan.stages if stage.nodes[0].name == "hidden")
    assert hidden_stage.output_shape == (3, hidden_length, 8)
