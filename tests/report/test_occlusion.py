import numpy as np
import pytest
from support.reports import decode_image_url, read_summary
from support.small_data import make_dense_config

import minidl
from minidl.report import occlusion

CONVOLUTIONS = [
    {"name": "first", "type": "conv", "num_filters": 8, "filter_size": 3, "padding": 1, "act": "relu"},
    {"type": "pool", "pool_type": "max", "size": 2},
    {"type": "conv", "num_filters": 8, "filter_size": 1, "act": "relu"},
    {"type": "global_pool", "pool_type": "max"},
]
TRANSFORMER = [
    {"type": "conv", "num_filters": 16, "filter_size": 4, "stride": 4, "frozen": True},
    {"name": "tokens", "type": "class_token", "frozen": True},
    {"name": "attention", "type": "attention", "heads": 2},
    {"type": "addto", "inputs": ["tokens", "attention"]},
    {"type": "slice", "axis": 0, "stop": 1},
    {"type": "fc", "size": 16, "act": "relu"},
]


@pytest.mark.parametrize(
    ("hidden_layers", "budget", "folds", "occludes_input"),
    [(CONVOLUTIONS, 1e12, 1, True), (CONVOLUTIONS, 0, 2, False), (TRANSFORMER, 0, 1, False)],
    ids=["pixels", "features", "tokens"],
)
def test_map_peaks_at_the_patch_that_determines_the_class(
    cli, monkeypatch, hidden_layers, budget, folds, occludes_input
):
    cut_points = []
    choose_cut_point = occlusion._choose_cut_point

    def record_cut_point(*arguments):
        cut_points.append(choose_cut_point(*arguments))
        return cut_points[-1]

    monkeypatch.setattr("minidl.report.summary.compute_explanation_budget", lambda trainer: budget)
    monkeypatch.setattr(occlusion, "_choose_cut_point", record_cut_point)
    rng = np.random.default_rng(0)
    x = rng.integers(90, 130, (300, 24, 32, 3), np.uint8)
    y = np.arange(300) % 3
    corners = 4 * rng.integers((6, 8), size=(300, 2))
    for image, channel, (top, left) in zip(x, y, corners, strict=True):
        image[top : top + 4, left : left + 4, channel] = 255
    np.savez("set.npz", x=x, y=y)
    data_layer = {
        "name": "image",
        "type": "data",
        "image_conf": {"channels": 3, "img_size": 32, "img_size_y": 24},
    }
    config = make_dense_config(0, 0, epochs=8) | {
        "layers": [data_layer, *hidden_layers, {"type": "fc", "size": 3}]
    }
    minidl.train(config, "run", [f"train.folds={folds}"], quiet=True)

    (evaluation,) = read_summary("run")["evaluations"]
    assert evaluation["scores"]["accuracy"] > 0.95
    assert all((not cut_point.node.inputs) == occludes_input for cut_point in cut_points)
    explained = [sample for sample in evaluation["worst"] if "occlusion map" in sample["pictures"]]
    assert len(explained) == (12 if budget else occlusion.MIN_MAP_COUNT)
    for sample in explained:
        blended = decode_image_url(sample["pictures"]["occlusion map"]).sum(-1)
        sensitivity = blended - 0.45 * decode_image_url(sample["pictures"]["image"]).sum(-1)
        peak = np.unravel_index(sensitivity.argmax(), sensitivity.shape)
        assert np.abs(peak - (corners[int(sample["name"][2:-1])] + 1.5)).max() <= 3.5
