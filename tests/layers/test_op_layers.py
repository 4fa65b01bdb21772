"""The layers that wrap the public ops: bilinear_interp, lrn and histogram."""

import numpy as np
import pytest
from support import ops_reference as reference
from support.ops_cases import assert_close

import minidl
from minidl.errors import ConfigError

IMAGE = {"name": "image", "type": "data", "image_conf": {"channels": 3, "img_size": 7, "img_size_y": 5}}
FLAT = {"type": "data", "size": 24}
IMAGES = np.random.default_rng(0).standard_normal((2, 5, 7, 3), np.float32)


def build_model(*layers):
    return minidl.build({"layers": list(layers), "loss": "mse"})


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"out_size_x": 3, "out_size_y": 8}, (8, 3)),
        ({"out_size": 4}, (4, 4)),
        ({"out_size": [1, 9], "align_corners": False}, (1, 9)),
        ({"scale": 2}, (10, 14)),
        ({"scale": [0.5, 1.5]}, (2, 10)),
        ({"size_of": "half"}, (2, 3)),
    ],
)
def test_each_size_option_sets_the_output_size(options, size):
    layers = [IMAGE]
    if "size_of" in options:
        layers.append({"name": "half", "type": "pool", "size": 2})
    model = build_model(*layers, {"type": "bilinear_interp", "inputs": ["image"], **options})
    assert_close(model.forward(IMAGES), reference.bilinear(IMAGES, size, options.get("align_corners", True)))


def test_scaled_size_is_not_affected_by_binary_rounding():
    source = {"type": "data", "image_conf": {"channels": 1, "img_size": 100}}
    assert build_model(source, {"type": "bilinear_interp", "scale": 0.29}).graph.live_nodes[-1].shape == (
        29,
        29,
        1,
    )


def test_image_conf_reshapes_only_flat_inputs():
    resize = {
        "type": "bilinear_interp",
        "out_size": 6,
        "image_conf": {"channels": 3, "img_size": 4, "img_size_y": 2},
    }
    flat = IMAGES.reshape(2, -1)[:, :24]
    images = flat.reshape(2, 3, 2, 4).transpose(0, 2, 3, 1)
    assert_close(build_model(FLAT, resize).forward(flat), reference.bilinear(images, (6, 6)))
    assert_close(build_model(IMAGE, resize).forward(IMAGES), reference.bilinear(IMAGES, (6, 6)))


@pytest.mark.parametrize("region", ["across", "within"])
def test_lrn_applies_every_option(region):
    options = {"size": 4, "alpha": 2.0, "beta": 0.6, "k": 3.0, "region": region, "convention": "pytorch"}
    assert_close(
        build_model(IMAGE, {"type": "lrn", **options}).forward(IMAGES), reference.lrn(IMAGES, **options)
    )


def test_histogram_layer_is_the_identity():
    model = build_model(IMAGE, {"name": "watch", "type": "histogram", "bins": 4, "range": [-1, 1]})
    np.testing.assert_array_equal(model.forward(IMAGES), IMAGES)


@pytest.mark.parametrize(
    ("source", "layer", "message"),
    [
        (IMAGE, {"type": "bilinear_interp"}, "exactly one"),
        (IMAGE, {"type": "bilinear_interp", "out_size": 2, "scale": 2}, "exactly one"),
        (IMAGE, {"type": "bilinear_interp", "out_size_x": 2}, "together"),
        (IMAGE, {"type": "bilinear_interp", "out_size": 0}, "out_size"),
        (IMAGE, {"type": "bilinear_interp", "scale": 0.1}, "scale"),
        (IMAGE, {"type": "bilinear_interp", "scale": 1e308}, "scale"),
        (IMAGE, {"type": "bilinear_interp", "scale": 2, "inputs": ["image", "image"]}, "1 input"),
        (IMAGE, {"type": "bilinear_interp", "scale": 2, "image_conf": {"channels": 2}}, "channels"),
        (FLAT, {"type": "bilinear_interp", "scale": 2}, "image_conf"),
        (FLAT, {"type": "lrn", "region": "within"}, "image_conf"),
        (FLAT, {"type": "histogram", "edges": [2, 1]}, "sorted"),
        (FLAT, {"type": "histogram", "bins": 5}, "range"),
    ],
)
def test_invalid_options_are_reported_with_the_layer_name(source, layer, message):
    with pytest.raises(ConfigError, match=f"{layer['type']}_1.*{message}"):
        build_model(source, layer)
