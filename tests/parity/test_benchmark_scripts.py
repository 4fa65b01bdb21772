"""The benchmark scripts run and compare equivalent networks. No test asserts a speed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import pytorch_fashion_mnist
from benchmarks.engines.pytorch_network import Network
from minidl.config import load_config

BENCHMARK_DIRECTORY = Path(__file__).parents[2] / "benchmarks"


def list_parameter_shapes(module):
    return [parameter.shape for parameter in module.parameters()]


@pytest.mark.parametrize(
    ("reference", "mode_options"),
    [("pytorch", []), ("pytorch", ["--memory"]), ("onnxruntime", ["--inference"])],
)
def test_steps_measures_each_engine(tmp_path, reference, mode_options):
    results_path = tmp_path / "results.json"
    arguments = [BENCHMARK_DIRECTORY / "workloads/cifar_lrn.yaml", "--engines", "minidl", reference]
    arguments += ["--batch", "2", "--rounds", "1", "--seconds", "0", "--json", results_path, *mode_options]
    subprocess.run([sys.executable, BENCHMARK_DIRECTORY / "steps.py", *arguments], check=True)
    measurements = json.loads(results_path.read_text())["networks"]["cifar_lrn"]
    assert list(measurements) == ["minidl", reference]
    assert min(measurements.values()) > 0


def test_pytorch_script_matches_the_fashion_mnist_config():
    config = load_config("fashion_mnist")
    expected_shapes = list_parameter_shapes(Network(config.to_dict()))
    assert list_parameter_shapes(pytorch_fashion_mnist.build_network()) == expected_shapes
    assert config.train.batch_size == pytorch_fashion_mnist.BATCH_SIZE
    assert config.train.epochs == pytorch_fashion_mnist.EPOCH_COUNT
    assert config.optimizer["lr"] == pytorch_fashion_mnist.LEARNING_RATE
    assert config.data["validation"] == pytorch_fashion_mnist.VALIDATION_FRACTION
    assert config.loss["label_smoothing"] == pytorch_fashion_mnist.LABEL_SMOOTHING
