"""A plugin that overrides every hook in the released docs. A renamed hook is never called, and fails here."""

import functools
import math
from pathlib import Path

import numpy as np
import pytest

import minidl
from minidl import cli
from minidl.config import FilePath

CALLED_HOOKS = set()
HOOKS = set()


def record_calls(method):
    """Add the method's qualified name to HOOKS now, and to CALLED_HOOKS when minidl calls it."""
    HOOKS.add(method.__qualname__)

    @functools.wraps(method)
    def call_method(*arguments, **keywords):
        CALLED_HOOKS.add(method.__qualname__)
        return method(*arguments, **keywords)

    return call_method


@minidl.register_layer("hooked_gain")
class HookedGain(minidl.Layer):
    padded_places = "ignored"
    stream_limit = math.inf

    start: float = 1.0

    @record_calls
    def validate(self):
        if self.start <= 0:
            raise ValueError("start must be positive")

    @record_calls
    def setup(self, shape):
        self.gain = self.param("gain", shape[-1], init=self.start)
        self.noise = self.state("noise", 1, init=0.0)
        return shape

    @record_calls
    def forward(self, x):
        if self.training:
            self.noise.value[...] = self.rng.random()
        output = self.buffer(x.shape)
        assert output.dtype == self.dtype
        return np.multiply(x, self.gain.value, out=output)

    @record_calls
    def backward(self, dy, x):
        self.gain.grad += (dy * x).reshape(-1, x.shape[-1]).sum(0)
        return dy * self.gain.value if self.needs_grad[0] else None

    @record_calls
    def is_steady(self):
        return False

    @record_calls
    def export_onnx(self, graph, x):
        return graph.op("Mul", x, self.gain.value)


@minidl.register_loss("hooked_loss")
class HookedLoss(minidl.Loss):
    @record_calls
    def compute(self, output, targets, gradient):
        if gradient is not None:
            gradient[...] = 2 * (output - targets) / output.size
        return float(np.square(output - targets).sum()), output.size


@minidl.register_optimizer("hooked_optimizer")
class HookedOptimizer(minidl.Optimizer):
    slots = ("velocity",)

    @record_calls
    def apply(self, values, grads, state, lr, step):
        values -= lr * grads


@minidl.register_metric("hooked_metric")
class HookedMetric(minidl.Metric):
    higher_is_better = False

    @record_calls
    def statistics(self, predicted, truth):
        return np.array([np.square(predicted - truth).sum(), truth.size])

    @record_calls
    def score(self, totals):
        return math.sqrt(totals[0] / totals[1])


@minidl.register_task("hooked_task")
class HookedTask(minidl.Task):
    loss = "hooked_loss"
    metrics = ("hooked_metric",)

    offset: float = 0.0

    @classmethod
    @record_calls
    def propose(cls, parts, frame, asked):
        return minidl.Proposal(cls.type, 1, cls.loss) if asked else None

    @record_calls
    def fit(self, truth):
        self.offset = float(np.concatenate(list(truth)).mean())

    @record_calls
    def for_loss(self, truth):
        return truth - self.offset

    @record_calls
    def interpret(self, output):
        return output + self.offset

    @record_calls
    def table(self, values):
        return {"estimate": values[:, 0]}

    @record_calls
    def baseline(self):
        return np.array([self.offset]), "the training mean"

    @record_calls
    def errors(self, values, truth):
        return np.abs(values - truth)[:, 0]

    @record_calls
    def export_onnx(self, graph, x):
        return graph.op("Add", x, self.offset)


@minidl.register_encoder("hooked_encoder")
class HookedEncoder(minidl.Encoder):
    scale: float = 1.0

    @record_calls
    def fit(self, raw, rows, options):
        self.scale = float(raw[rows].std())

    @record_calls
    def encode(self, raw, augmentation=None):
        return (raw / self.scale).astype(np.float32)

    @record_calls
    def read_new(self, given, options, *optional_arguments):
        return read_new_rows(self.name, self.shape, given, options)

    @record_calls
    def picture(self, raw):
        return np.zeros((4, 4), np.uint8)

    @record_calls
    def text(self, raw):
        return "a sample"

    @record_calls
    def columns(self, raw):
        return ((f"feature {index}", raw[:, index]) for index in range(raw.shape[1]))


def read_new_rows(name, shape, rows, options):
    from minidl.data import ENCODERS

    return ENCODERS["values"](name=name, shape=shape).read_new(rows, options)


def make_rows():
    inputs = np.random.default_rng(0).normal(size=(100, 3))
    return inputs, 50 + inputs[:, 0]


@minidl.register_data_source("hooked_source")
class HookedSource(minidl.Source):
    @record_calls
    def read(self, pipeline):
        (name,) = pipeline.ports
        assert (pipeline.input_shape, pipeline.output_shape, pipeline.task) == ((3,), (1,), "hooked_task")
        assert list(pipeline.tasks) == ["output"]
        pipeline.encoders.setdefault(name, HookedEncoder(name=name, shape=(3,)))
        return minidl.Samples(*make_rows())


@minidl.register_data_source("hooked_arrays")
class HookedArrays(minidl.ArraySource):
    path: FilePath

    @classmethod
    @record_calls
    def recognises(cls, request):
        return 3 if request.path.suffix == ".hooked" else 0

    @record_calls
    def read_ports(self, inputs, outputs):
        return {"train": minidl.Samples(*make_rows(), "row {}".format)}

    @record_calls
    def read_new(self, given, pipeline):
        inputs = super().read_new(make_rows()[0][:2], pipeline)
        inputs.names = ["first", "second"]
        return inputs


def run_command(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        cli.main(list(arguments))
    assert exit_info.value.code == 0


def test_every_documented_hook_is_called(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = {
        "layers": [
            {"type": "data", "size": 3},
            {"type": "hooked_gain", "frozen": True},
            {"type": "hooked_gain"},
            {"name": "output", "type": "fc", "size": 1},
        ],
        "optimizer": {"type": "hooked_optimizer", "lr": 0.05},
        "train": {"epochs": 40},
        "data": {"type": "hooked_source", "task": "hooked_task"},
    }
    minidl.train(config, "run", quiet=True)
    inputs, targets = make_rows()
    np.testing.assert_allclose(minidl.load("run").predict(inputs).predictions, targets, atol=0.1)

    Path("rows.hooked").touch()
    run_command("init", "rows.hooked", "--task", "hooked_task", "--out", "net.yaml")
    run_command("train", "net.yaml", "train.epochs=1", "--out", "generated")
    run_command("predict", "generated", "rows.hooked", "--out", "predictions.csv")
    lines = Path("predictions.csv").read_text().splitlines()
    assert [line.split(",")[0] for line in lines] == ["input", "first", "second"]
    assert lines[0] == "input,estimate"

    # tests/parity runs the two ONNX hooks, since they need ONNX Runtime.
    uncalled_hooks = HOOKS - CALLED_HOOKS
    assert uncalled_hooks == {"HookedGain.export_onnx", "HookedTask.export_onnx"}


def test_plugin_layer_attributes_allow_padding_and_streaming():
    model = minidl.build(
        {
            "layers": [
                {"name": "text", "type": "data", "token_conf": {"vocabulary": 5, "length": 4}},
                {"type": "embedding", "size": 3},
                {"name": "output", "type": "hooked_gain", "start": 2.0},
            ]
        }
    )
    outputs = model.forward(np.array([[1, 2, -1, -1]]))
    stream = model.network.stream(samples=1)
    assert stream.limit > 4
    np.testing.assert_allclose(stream({"text": [1]})["output"], outputs[:, 0], rtol=1e-6)
    stream.restart()
