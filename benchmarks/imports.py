"""Import networks that other tools exported, train each briefly, and time it beside ONNX Runtime.

python benchmarks/imports.py
python benchmarks/imports.py squeezenet resnet18:dynamo my_model.onnx

Times are the median CPU milliseconds of one batch on one thread, with the two engines taking turns.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import classic_networks
import numpy as np
import onnxruntime
from harness import print_table_header, print_table_row, read_processor_name

import minidl
from minidl import kernels
from minidl.config import load_config
from minidl.onnx.importing.importer import import_onnx
from minidl.onnx.importing.inputs import read_inputs
from minidl.onnx.importing.naming import assign_names
from minidl.onnx.importing.reading import read_model
from minidl.onnx.importing.verification import generate_samples

TIMM_NAMES = [
    "mobilenetv3_small_100",
    "efficientnet_b0",
    "convnext_atto",
    "vit_tiny_patch16_224",
]
EXPORTERS = ["torchscript", "dynamo"]
MINILM = "Xenova/all-MiniLM-L6-v2"
CASES = [
    *classic_networks.NAMES,
    *(f"{name}:{exporter}" for name in TIMM_NAMES for exporter in EXPORTERS),
    MINILM,
]
TRAINING_STEP_COUNT = 3
ROUND_COUNT = 7


def export_timm_network(name: str, exporter: str, path: Path) -> None:
    """Export an untrained network whose norms and layer scales are not the identity or zero."""
    import timm
    import torch

    torch.manual_seed(0)
    torch.set_num_threads(1)
    network = timm.create_model(name)
    for module in network.modules():
        module.momentum = 1  # batch norm takes its statistics from the one batch below
    images = torch.randn(2, 3, 224, 224)
    with torch.no_grad():
        for parameter in network.parameters():
            if parameter.squeeze().ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
        network.train()(images)
    torch.onnx.export(network.eval(), (images[:1],), path, dynamo=exporter == "dynamo", verbose=False)


def prepare_file(case: str, directory: Path) -> Path:
    """Return the path of the ONNX file for `case`."""
    path = directory / "model.onnx"
    if case.endswith(".onnx"):
        return Path(case)
    if case == MINILM:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(MINILM, "onnx/model.onnx"))
    if case in classic_networks.NAMES:
        classic_networks.write_classic_network(case, path)
    else:
        name, _, exporter = case.partition(":")
        export_timm_network(name, exporter or "dynamo", path)
    return path


def measure_times(*steps) -> list[float]:
    """Return the median CPU milliseconds of each of `steps`, after one round of warm-up."""
    times = np.zeros((ROUND_COUNT + 1, len(steps)))
    for round_index, step_index in np.ndindex(times.shape):
        start = time.process_time()
        steps[step_index]()
        times[round_index, step_index] = time.process_time() - start
    return [1000 * statistics.median(column) for column in times[1:].T]


def compute_loss(model: minidl.Model, samples: dict[str, np.ndarray]) -> float:
    """Return the cross-entropy of class 0, without dropout."""
    (logits,) = model.compute_task_outputs(samples).values()
    return float((np.logaddexp.reduce(logits.astype(float), -1) - logits[..., 0]).mean())


def measure_case(case: str, directory: Path) -> list[object]:
    """Return the cells of the table's row for `case`."""
    path = prepare_file(case, directory)
    config_path = directory / "net.yaml"
    model, _, difference = import_onnx(path, config_path)
    inputs = read_inputs(read_model(path), {})
    assign_names([entry.layer for entry in inputs if entry.layer])
    for entry in inputs:
        if entry.role == "tokens":
            entry.layer.options["token_conf"]["vocabulary"] = model.graph[
                entry.layer.name
            ].tensor_spec.vocabulary
    graph_inputs, samples = generate_samples(inputs, inputs[0].batch_size or 1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    own_time, reference_time = measure_times(
        lambda: model.forward(samples), lambda: session.run(None, graph_inputs)
    )
    layer_count = len(model.graph.nodes_by_layer)
    targets = np.zeros(model.forward(samples).shape[:-1], int)

    overrides = ["optimizer={type: sgd, lr: 1e-3, momentum: 0, clip_norm: 1}"]
    for layer in load_config(config_path).layers:
        if layer["type"] == "batch_norm":  # one sample is too few for its statistics
            overrides.append(f"layers.{layer['name']}.frozen=true")
    model = minidl.build(config_path, overrides=overrides)
    losses = [compute_loss(model, samples)]
    for _ in range(TRAINING_STEP_COUNT):
        model.train_batch(samples, targets)
    losses.append(compute_loss(model, samples))
    times = [f"{own_time:.1f}", f"{reference_time:.1f}", f"{reference_time / own_time:.2f}"]
    return [case, layer_count, f"{difference:.0e}", f"{losses[0]:.4f} to {losses[-1]:.4f}", *times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "cases", nargs="*", default=CASES, help="a classic network, TIMM_NAME:EXPORTER or a file"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(read_processor_name())
    print_table_header("network", "layers", "difference", "loss", "minidl", "ONNX Runtime", "speedup")
    for case in options.cases:
        with tempfile.TemporaryDirectory() as directory, kernels.override_settings(None, 1):
            print_table_row(*measure_case(case, Path(directory)))


if __name__ == "__main__":
    main()
