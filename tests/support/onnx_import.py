"""Writes small ONNX graphs from text, and compares their import with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import minidl
from minidl.config import load_config
from minidl.onnx.importing.importer import import_onnx


def make_graph(shape, body, opset=18, **constants):
    """Return a model that computes `y` from `x` of `shape`. A tuple stands for a random tensor."""
    sizes = ",".join(map(str, shape))
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}]> g (float[{sizes}] x) => (float[?] y) {{ {body} }}'
    )
    rng = np.random.default_rng(1)
    for name, value in constants.items():
        array = rng.uniform(-1, 1, value) if isinstance(value, tuple) else np.array(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def save_graph(path, shape, body, opset=18, **constants):
    onnx.save(make_graph(shape, body, opset, **constants), path)
    return path


def import_file(path, **options):
    """Return the model that the written files build, and its layers as TYPE or TYPE+ACT, without the data."""
    config_path = path.with_suffix(".yaml")
    import_onnx(path, config_path, overwrite=True, **options)
    layers = load_config(config_path).layers
    types = ["+".join(filter(None, [layer["type"], layer.get("act")])) for layer in layers]
    return minidl.build(config_path), [name for name in types if name != "data"]


def run_graph(path, *inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return session.run(None, {info.name: x for info, x in zip(session.get_inputs(), inputs, strict=True)})


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def assert_same_function(model, path, shape, is_channels_first=True):
    """Compare on a batch of `shape`. `is_channels_first` describes the graph's maps."""
    x = np.random.default_rng(2).standard_normal(shape, np.float32)
    expected = run_graph(path, x)[0]
    actual = model.forward(np.moveaxis(x, 1, -1) if is_channels_first else x)
    if is_channels_first:
        actual = np.moveaxis(actual, -1, 1)
    assert_close(actual.reshape(expected.shape), expected)
