"""The ONNX Runtime engine: PyTorch's export for a fixed batch size, with all graph optimizations."""

import io
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from .description import Options, Step, Weights, generate_inputs
from .pytorch_network import Network, to_torch


class NativeLRN(torch.autograd.Function):
    """Exports as ONNX's LRN operator, where PyTorch's own export is a dozen small operators."""

    @staticmethod
    def forward(context: object, x: torch.Tensor, lrn: torch.nn.LocalResponseNorm) -> torch.Tensor:
        """Return a placeholder of the output's shape; tracing needs no values."""
        return x.clone()

    @staticmethod
    def symbolic(graph: torch.onnx.GraphContext, x: torch.Value, lrn: torch.nn.LocalResponseNorm) -> object:
        return graph.op("LRN", x, size_i=lrn.size, alpha_f=lrn.alpha, beta_f=lrn.beta, bias_f=float(lrn.k))


def export_config(config: Options, weights: Weights, batch_size: int) -> tuple[bytes, np.ndarray]:
    """Return the ONNX file of a config's network, and a batch for it."""
    network = Network(config).load_weights(weights).eval()
    for index, operation in enumerate(network.operations):
        if isinstance(operation, torch.nn.LocalResponseNorm):
            network.operations[index] = lambda x, lrn=operation: NativeLRN.apply(x, lrn)
    return export_network(network, to_torch(generate_inputs(config, batch_size)))


def export_network(network: torch.nn.Module, inputs: torch.Tensor) -> tuple[bytes, np.ndarray]:
    """Return the ONNX file of `network`, and `inputs` as its input array."""
    inputs = inputs.contiguous()
    model_file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (inputs,), model_file, input_names=["x"], opset_version=17, dynamo=False)
    return model_file.getvalue(), inputs.numpy()


def quantize_products(contents: bytes) -> bytes:
    """Return an ONNX file with its dense layers in int8, by the dynamic quantization of transformers.

    The weights have 7 bits, without which products saturate on x86 CPUs that lack VNNI.
    """
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        path.write_bytes(contents)
        quantize_dynamic(path, path, ["MatMul"], per_channel=True, reduce_range=True)
        return path.read_bytes()


def compile_model(contents: bytes, inputs: np.ndarray, thread_count: int) -> Callable[[], np.ndarray]:
    """Return a function that runs an ONNX file on `inputs`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(contents, options, providers=["CPUExecutionProvider"])
    named_inputs = {"x": inputs}
    return lambda: session.run(None, named_inputs)[0]


def create_inference_step(config: Options, weights: Weights, batch_size: int, thread_count: int) -> Step:
    run_model = compile_model(*export_config(config, weights, batch_size), thread_count)
    return lambda: float(run_model().flat[0])
