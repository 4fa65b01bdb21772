"""Each layer's and task's ONNX rule, run in ONNX Runtime against minidl."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from support.datasets import write_class_directories

import minidl
from minidl.config.loading import list_shipped_configs
from minidl.data import Pipeline
from minidl.layers import LAYERS
from minidl.training.model import Model

IMAGE = {"type": "data", "image_conf": {"channels": 6, "img_size": 7, "img_size_y": 5}}
SIGNAL = {"type": "data", "signal_conf": {"channels": 6, "length": 11}}
FLAT = {"type": "data", "size": 6}
CONVENTIONS = ["paddle", "matconvnet", "onednn", "pytorch"]
POOL_TYPES = ["max", "avg"]


def make_layer(layer_type, **options):
    return {"type": layer_type, **options}


ANY_SHAPE_CASES = [
    *(
        [make_layer(layer_type)]
        for layer_type in [
            "relu",
            "sigmoid",
            "tanh",
            "gelu",
            "silu",
            "softmax",
            "relu6",
            "prelu",
            "histogram",
        ]
    ),
    [make_layer("leaky_relu", slope=0.3)],
    [make_layer("dropout", rate=0.5)],
    [make_layer("batch_norm", eps=0.1)],
    [make_layer("layer_norm", eps=0.1)],
    [make_layer("maxout", groups=3)],
    *([make_layer(layer_type)] for layer_type in ["hard_swish", "hard_sigmoid", "elu", "softplus", "mish"]),
    *([make_layer(layer_type)] for layer_type in ["rms_norm", "l2_normalize", "drop_path"]),
    [make_layer("constant", shape=[2, 3])],
    [make_layer("nearest_neighbors", size=9, neighbors=2)],
    [make_layer("group_norm", groups=2)],
    [make_layer("expression", formula="x * sigmoid(gain * x)", params={"gain": 1.0})],
    [make_layer("tanh", name="mean"), make_layer("gaussian_sample", inputs=["mean", "mean"])],
    [make_layer("scale", init=0.7)],
    [make_layer("class_token"), make_layer("attention", heads=2)],
    [make_layer("class_token"), make_layer("attention", heads=3, causal=True)],
    [make_layer("class_token"), make_layer("slice", axis=0, start=1), make_layer("reshape", size_of="x")],
    [make_layer("fc", size=4)],
    [make_layer("fc", size=4, flatten=False)],
    [make_layer("slice", start=1, stop=-2)],
    [make_layer("slice", axis=0, start=-3)],
    [make_layer("fc", size=1, bias=False, act="tanh")],
    [
        make_layer("fc", size=24),
        make_layer(
            "conv", image_conf={"channels": 2, "img_size": 4, "img_size_y": 3}, num_filters=5, filter_size=2
        ),
    ],
    [
        make_layer("fc", size=24),
        make_layer("reshape", shape=[3, 4, 2]),
        make_layer("reshape", shape=[8, 3]),
        make_layer("reshape", shape=[24]),
    ],
    [make_layer("tanh"), make_layer("addto", inputs=["x", "tanh_1", "x"])],
    [make_layer("maxout", groups=2), make_layer("concat", inputs=["maxout_1", "x"])],
    [make_layer("tanh"), make_layer("multiply", inputs=["x", "tanh_1"])],
    [make_layer("fc", size=6), make_layer("multiply", inputs=["fc_1", "x"])],
    [
        make_layer("fc", size=6),
        make_layer("reshape", shape=[1, 6]),
        make_layer("multiply", inputs=["x", "reshape_1"]),
    ],
    [make_layer("tanh"), make_layer("average", inputs=["x", "tanh_1", "x"])],
    *(
        [make_layer("lrn", size=size, alpha=1.0, k=2.0, convention=name)]
        for size in (4, 5)
        for name in CONVENTIONS
    ),
    [make_layer("lrn", size=99, alpha=1.0, beta=0.4)],
]
SPATIAL_CASES = [
    [make_layer("conv", num_filters=4, filter_size=3, stride=2, padding=1, act="relu")],
    [make_layer("conv", num_filters=4, filter_size=2, dilation=3, groups=2, bias=False, padding="same")],
    [make_layer("conv", num_filters=6, filter_size=4, stride=3, groups=6, padding="same")],
    [make_layer("conv", num_filters=3, filter_size=1, stride=3, padding=2)],
    [
        make_layer(
            "conv_transpose", num_filters=4, filter_size=3, stride=3, padding=1, output_padding=2, groups=2
        )
    ],
    [make_layer("conv_transpose", num_filters=4, filter_size=2, dilation=2, bias=False)],
    *(
        [make_layer("pool", pool_type=layer_type, size=size, stride=stride, padding=padding, ceil_mode=ceil)]
        for layer_type in POOL_TYPES
        for size, stride, padding in [(2, 2, 0), (2, 2, 1), (3, 2, 2), (4, 3, 1), (1, 3, 0)]
        for ceil in (False, True)
    ),
    *([make_layer("global_pool", pool_type=layer_type)] for layer_type in POOL_TYPES),
    *([make_layer("spp", pool_type=layer_type, pyramid_height=4)] for layer_type in POOL_TYPES),
    *([make_layer("lrn", size=4, alpha=1.0, region="within", convention=name)] for name in CONVENTIONS),
    [make_layer("crop", size=3, offset=1)],
    # ONNX Runtime merges a Pad into the window that follows it.
    *(
        [make_layer("pad", padding=1), make_layer("pool", pool_type=layer_type, size=3, padding=padding)]
        for layer_type in POOL_TYPES
        for padding in (0, 1)
    ),
    [make_layer("pad", padding=2), make_layer("pool", size=2)],
    [make_layer("pad", padding=[1, 2]), make_layer("conv", num_filters=3, filter_size=3, padding=1)],
]
IMAGE_CASES = [
    *(
        [make_layer("bilinear_interp", out_size=size, align_corners=corners)]
        for size in ([1, 1], [8, 3], [5, 7], [2, 29])
        for corners in (True, False)
    ),
    [make_layer("conv", num_filters=4, filter_size=[2, 3], stride=[1, 2], padding=[2, 0], dilation=[2, 1])],
    [
        make_layer(
            "conv_transpose",
            num_filters=4,
            filter_size=[2, 3],
            stride=[2, 3],
            padding=[0, 1],
            output_padding=[1, 0],
        )
    ],
    [make_layer("pool", pool_type="avg", size=[2, 3], stride=[2, 1], padding=[0, 2], ceil_mode=True)],
    [make_layer("pad", padding=[0, 1, 2, 3])],
    [make_layer("crop", size=[2, 5])],
    [make_layer("transpose", axes=[2, 0, 1])],
    [make_layer("conv", num_filters=8, filter_size=1), make_layer("pixel_shuffle", factor=2)],
]
CASES = [
    *([data_layer, *layers] for layers in ANY_SHAPE_CASES for data_layer in (IMAGE, SIGNAL, FLAT)),
    *([data_layer, *layers] for layers in SPATIAL_CASES for data_layer in (IMAGE, SIGNAL)),
    *([IMAGE, *layers] for layers in IMAGE_CASES),
    *([SIGNAL, make_layer(layer_type, size=3, bidirectional=True)] for layer_type in ("lstm", "gru")),
    [SIGNAL, make_layer("random_filters", num_filters=32)],
]


def build_model(data_layer, *layers, loss="mse"):
    """Return a model in which no parameter has its neutral initial value."""
    model = minidl.build({"layers": [{**data_layer, "name": "x"}, *layers], "loss": loss})
    rng = np.random.default_rng(0)
    weights = model.state_dict()
    model.load_state_dict(
        {name: value * rng.uniform(0.5, 1.5, value.shape) + 0.05 for name, value in weights.items()}
    )
    return model


def export_to_session(model, directory):
    minidl.export_onnx(model, directory / "model.onnx")
    onnx.checker.check_model(directory / "model.onnx", full_check=True)
    return onnxruntime.InferenceSession(directory / "model.onnx")


def assert_last_layers_match(model, directory, input_std):
    session = export_to_session(model, directory)
    spec = model.graph.live_nodes[0].tensor_spec
    for batch_size in (1, 7):
        rng = np.random.default_rng(batch_size)
        if spec.vocabulary:
            x = rng.integers(spec.vocabulary, size=(batch_size, *spec.shape), dtype=np.int32)
        else:
            x = input_std * rng.standard_normal((batch_size, *spec.shape), np.float32)
        (actual,) = session.run(["last_layer"], {"input": x})
        expected = model.forward(
            x, next(iter(model.pipeline.tasks)) if len(model.graph.outputs) > 1 else None
        )
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("layers", CASES, ids=lambda layers: "-".join(layer["type"] for layer in layers[1:]))
def test_each_layer(layers, tmp_path):
    assert_last_layers_match(build_model(*layers), tmp_path, 4)


def test_every_builtin_layer_has_a_case():
    builtin_types = {name for name in LAYERS.list_names() if LAYERS[name].__module__.startswith("minidl.")}
    tested_types = {layer["type"] for layers in CASES for layer in layers}
    # `image_conf` inserts a frame layer, and the shipped configs have the layers that take tokens.
    # test_text_export.py has the two for long sequences.
    assert tested_types | {"frame", "embedding", "position", "ngram_bag", "truncate"} >= builtin_types


@pytest.mark.parametrize("name", list_shipped_configs())
def test_each_shipped_config(name, tmp_path):
    assert_last_layers_match(minidl.build(name), tmp_path, 1)


def test_lrn_of_large_and_small_values(tmp_path):
    model = build_model(IMAGE, make_layer("lrn", size=3, alpha=1.0))
    x = np.random.default_rng(0).uniform(90, 110, (2, 5, 7, 6)).astype(np.float32)
    x[1] = [1e4, 1, 1, 1, 1, 0]
    actual = export_to_session(model, tmp_path).run(None, {"input": x})[0]
    np.testing.assert_allclose(actual, model.forward(x), rtol=1e-5)


@pytest.mark.parametrize(
    ("output_layer", "loss", "task_options"),
    [
        (make_layer("fc", size=1), "mse", {"type": "regression", "mean": [300.0], "std": [20.0]}),
        (make_layer("fc", size=1), "mse", {"type": "regression", "mean": [1.7e9], "std": [6.0]}),
        (make_layer("fc", size=2), "huber", {"type": "regression", "mean": [1.0, -5.0], "std": [2.0, 3.0]}),
        (make_layer("fc", size=3), "binary_cross_entropy", {"type": "regression"}),
        (
            make_layer("fc", size=3),
            "binary_cross_entropy",
            {"type": "multilabel", "classes": ["a", "b", "c"]},
        ),
        (
            make_layer("fc", size=1),
            "binary_cross_entropy",
            {"type": "classification", "classes": ["no", 'sí "yes"']},
        ),
        (
            make_layer("maxout", groups=2),
            "cross_entropy",
            {"type": "segmentation", "classes": ["0", "1", "2"]},
        ),
    ],
)
def test_input_scaling_and_each_task(output_layer, loss, task_options, tmp_path, diagnostics):
    model = build_model(IMAGE, output_layer, loss=loss)
    mean = [0.0, 5.0, -3.0, 100.0, 1e6 + 0.03, 2.0]
    std = [1.0, 2.0, 3.0, 50.0, 1.0, 0.1]
    description = model.pipeline.to_dict()
    description["inputs"][0] |= {"mean": mean, "std": std}
    description["outputs"] = [
        {key: description["outputs"][0][key] for key in ("name", "shape", "link")} | task_options
    ]
    model = Model(model.config, pipeline=Pipeline.from_dict(description))
    raw = np.random.default_rng(0).normal(mean, std, (7, 5, 7, 6)).astype(np.float32)
    session = export_to_session(model, tmp_path)
    result = model.predict(raw.astype(np.float64))
    expected = result.predictions if result.probabilities is None else result.probabilities
    actual = session.run(None, {"input": raw})[0]
    assert actual.shape == expected.shape
    assert actual.dtype == (np.float64 if task_options.get("mean") == [1.7e9] else np.float32)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == task_options.get(
        "classes", []
    )
    # Channel 4 varies too little for float32.
    assert "[4]" in minidl.export_onnx(model, tmp_path / "model.onnx").notes[0]


@minidl.register_layer("unexportable_gain")
class Gain(minidl.Layer):
    def setup(self, shape):
        self.gain = self.param("gain", shape[-1], init=2.0)
        return shape

    def forward(self, x):
        return x * self.gain.value

    def backward(self, dy, x):
        return dy * self.gain.value


@minidl.register_layer("exportable_gain")
class ExportableGain(Gain):
    operator: str = "Mul"

    def export_onnx(self, graph, x):
        return graph.op(self.operator, x, self.gain.value)


def test_a_custom_rule_gets_channels_last(tmp_path):
    model = build_model(IMAGE, make_layer("exportable_gain"), make_layer("pool", size=2))
    assert_last_layers_match(model, tmp_path, 1)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (make_layer("unexportable_gain", name="custom"), r"'custom' \(unexportable_gain\)"),
        (make_layer("exportable_gain", operator="Add"), "differs"),
        (make_layer("exportable_gain", operator="Multiply"), "cannot run"),
    ],
)
def test_a_missing_or_wrong_rule_writes_nothing(layer, message, tmp_path):
    with pytest.raises(minidl.UserError, match=message):
        minidl.export_onnx(build_model(IMAGE, layer), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_custom_task_that_loses_digits_writes_nothing(tmp_path):
    @minidl.register_task("timestamp")
    class TimestampTask(minidl.Task):
        def interpret(self, outputs):
            return outputs.astype(np.float64) + 1.7e9

        def export_onnx(self, graph, outputs):
            return graph.op("Add", outputs, 1.7e9)  # in float32

    layers = [FLAT, make_layer("fc", size=2, name="output")]
    model = minidl.build({"layers": layers, "outputs": {"output": {"task": "timestamp"}}})
    with pytest.raises(minidl.UserError, match="differs"):
        minidl.export_onnx(model, tmp_path / "model.onnx")


def test_another_programs_file_is_not_replaced(tmp_path):
    (tmp_path / "best.safetensors").write_text("weights")
    with pytest.raises(minidl.UserError, match="exists"):
        minidl.export_onnx(build_model(FLAT, make_layer("relu")), tmp_path / "best.safetensors")
    assert (tmp_path / "best.safetensors").read_text() == "weights"


@pytest.mark.parametrize("library", ["onnx", "onnxruntime"])
def test_a_missing_library_gives_the_install_command(library, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(minidl.UserError, match=r'pip install "\.\[onnx\]"'):
        minidl.export_onnx(build_model(FLAT, make_layer("relu")), tmp_path / "model.onnx")


def test_export_replaces_only_its_own_file_and_stores_any_class_name(cli, diagnostics):
    class_names = [os.fsdecode(b"caf\xe9"), "tea"]
    write_class_directories(Path("data"), class_names)
    layers = [{"type": "data", "image_conf": {"channels": 3, "img_size": 12}}, {"type": "fc", "size": 2}]
    config = {"layers": layers, "data": {"type": "folders", "path": "data"}, "train": {"epochs": 1}}
    model = minidl.train(config, "run", quiet=True)
    minidl.export_onnx(model, "model.onnx")
    minidl.export_onnx(model, "model.onnx")
    metadata = onnxruntime.InferenceSession("model.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == class_names
    with pytest.raises(minidl.UserError, match="overwrite"):
        minidl.export_onnx(model, "run/best.safetensors")
    minidl.load("run")
