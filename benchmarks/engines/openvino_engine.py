"""The OpenVINO engine: the same ONNX export as ONNX Runtime's, compiled for latency."""

from collections.abc import Callable

import numpy as np
import openvino

from .description import Options, Step, Weights
from .onnxruntime_engine import export_config


def compile_model(
    contents: bytes, inputs: np.ndarray, thread_count: int, quantizes_transformer: bool = False
) -> Callable[[], np.ndarray]:
    """Return a function that runs an ONNX file on `inputs`. They also calibrate any quantization."""
    core = openvino.Core()
    model = core.read_model(contents)
    if quantizes_transformer:
        import nncf

        model = nncf.quantize(model, nncf.Dataset([inputs]), model_type=nncf.ModelType.TRANSFORMER)
    # Without the precision hint, it picks bfloat16 on some CPUs.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": thread_count}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer([inputs], share_inputs=True, share_outputs=True)[0]


def create_inference_step(config: Options, weights: Weights, batch_size: int, thread_count: int) -> Step:
    run_model = compile_model(*export_config(config, weights, batch_size), thread_count)
    return lambda: float(run_model().flat[0])
