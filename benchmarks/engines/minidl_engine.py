"""The minidl engine, and an estimate of a step's matrix multiplication time at peak throughput."""

import timeit

import numpy as np

import minidl
from minidl import kernels
from minidl.kernels.dense import compute_dense
from minidl.kernels.fusion import Epilogue, Prologue

from .description import Options, Step, Weights, generate_inputs, generate_targets

# The matrix multiplication that measures peak throughput. Its operands fit one core's L2 cache.
PEAK_GEMM_ROWS = 192
PEAK_GEMM_WIDTH = 256


def build_model(config: Options, weights: Weights, thread_count: int) -> minidl.Model:
    kernels.set_threads(thread_count)
    model = minidl.build(config)
    model.load_state_dict(weights)
    return model


def bind_random_batch(model: minidl.Model, config: Options, batch_size: int) -> Step:
    """Return a function that trains `model` on one fixed random batch."""
    inputs = generate_inputs(config, batch_size)
    targets = generate_targets(config, (batch_size, *model.graph.live_nodes[-1].shape))
    return lambda: model.train_batch(inputs, targets)


def create_training_step(config: Options, weights: Weights, batch_size: int, thread_count: int) -> Step:
    return bind_random_batch(build_model(config, weights, thread_count), config, batch_size)


def create_inference_step(config: Options, weights: Weights, batch_size: int, thread_count: int) -> Step:
    model = build_model(config, weights, thread_count)
    inputs = generate_inputs(config, batch_size)
    return lambda: float(model.forward(inputs).flat[0])


def measure_peak_flops() -> float:
    """Return the best FLOP/s of minidl's GEMM microkernel on one thread."""
    inputs = kernels.allocate_aligned((PEAK_GEMM_ROWS, PEAK_GEMM_WIDTH), np.float32)
    weights = kernels.allocate_aligned((PEAK_GEMM_WIDTH, PEAK_GEMM_WIDTH), np.float32)
    outputs = kernels.allocate_aligned((PEAK_GEMM_ROWS, PEAK_GEMM_WIDTH), np.float32)
    inputs.fill(1)
    weights.fill(1)
    with kernels.override_settings(threads=1):
        durations = timeit.repeat(
            lambda: compute_dense(Prologue(inputs), weights, Epilogue(outputs)), number=1, repeat=1000
        )
    return 2 * outputs.size * PEAK_GEMM_WIDTH / min(durations)


def estimate_gemm_seconds(config: Options, batch_size: int, thread_count: int) -> float:
    """Return the seconds that a training step's matrix multiplications would take at peak throughput."""
    model = minidl.build(config)
    step = bind_random_batch(model, config, batch_size)
    step()  # records the plan, which gives the timers their FLOP counts
    flop_count = sum(timer.flops for timer in model.get_timers())
    return flop_count / (thread_count * measure_peak_flops())
