"""The matrix products of a dense layer, whose weights are (inputs, outputs).

For sequences, `lengths` (N,) lets the kernels skip most padded positions. The output there is finite but
unspecified, and `dy` must be 0 there.
"""

import numpy as np

from minidl.kernels.copying import transpose_matrices
from minidl.kernels.dispatch import get_settings, load_kernel_module
from minidl.kernels.fusion import Epilogue, Prologue, copy_fused
from minidl.kernels.integer import compute_integer_product
from minidl.kernels.memory import allocate_array
from minidl.kernels.packing import pack_weights
from minidl.kernels.recording import is_recording_inference, is_recording_training

# Products are weight-stationary from so many inputs for each thread and row, and from so many weights.
MIN_STATIONARY_INPUTS_PER_ROW = 4
MIN_STATIONARY_WEIGHT_COUNT = 1 << 14


def compute_dense(
    x: Prologue,
    weights: np.ndarray,
    epilogue: Epilogue,
    lengths: np.ndarray | None = None,
    integer_bits: int | None = None,
) -> None:
    """Write x @ weights through `epilogue`. `x` is reshaped to (rows, inputs).

    With `integer_bits`, both operands are quantized to integers of that width.
    """
    if integer_bits:
        compute_integer_product(x, weights, integer_bits, epilogue, lengths)
        return
    x_rows = x.materialize().reshape(-1, len(weights))
    if lengths is None and _is_weight_stationary(len(x_rows), weights):
        assert epilogue.values is not None
        x_columns = transpose_matrices(x_rows[None], allocate_array(x_rows.T.shape, x_rows.dtype))
        _sum_partial_products(x_columns, weights, None, epilogue.values)
        copy_fused(Prologue(epilogue.values), epilogue)
        return
    packed = pack_weights(weights, 1, 1, False) if is_recording_inference() else None
    module = load_kernel_module("operators", weights.dtype)
    module.Dense(x_rows, weights, False, packed, lengths, epilogue).launch()


def compute_dense_backward(
    x: Prologue,
    dy: Prologue,
    weights: np.ndarray,
    grad: np.ndarray | None,
    epilogue: Epilogue | None,
    lengths: np.ndarray | None = None,
) -> None:
    """Fill the weight gradient `grad` and write the input gradient through `epilogue`. Either may be None."""
    module = load_kernel_module("operators", weights.dtype)
    dy_rows = dy.materialize().reshape(-1, weights.shape[1])
    if epilogue is not None and x.values.shape[-1] == len(weights):
        module.Dense(dy_rows, weights, True, None, lengths, epilogue).launch()
    elif epilogue is not None and epilogue.values is not None:
        # The input is a flattened image. Its channels are not the product's columns, so nothing can be fused.
        module.Dense(dy_rows, weights, True, None, lengths, Epilogue(epilogue.values)).launch()
        copy_fused(Prologue(epilogue.values), epilogue)
    if grad is not None:
        _compute_weight_gradient(x.materialize().reshape(-1, len(weights)), dy_rows, lengths, grad)


def _compute_weight_gradient(
    x: np.ndarray, dy: np.ndarray, lengths: np.ndarray | None, grad: np.ndarray
) -> None:
    """Fill `grad` with x.T @ dy, for `x` (rows, inputs) and `dy` (rows, outputs)."""
    thread_count = get_settings().threads
    # For small weights, a partial sum per thread costs less than every thread reading every row.
    if thread_count > 1 and 2 * thread_count * grad.size <= x.size + dy.size:
        _sum_partial_products(x, dy, lengths, grad)
        return
    matrix = grad.reshape(x.shape[1], dy.shape[1])
    module = load_kernel_module("operators", grad.dtype)
    module.DenseWeightGradient(x, dy, lengths, matrix[None], _is_weight_stationary(len(x), matrix)).launch()


def _is_weight_stationary(row_count: int, weights: np.ndarray) -> bool:
    """Return whether each thread should use only its own rows of `weights`, in all products of a step.

    The thread also updates those rows, so they stay in its core's cache. With few input rows, that saves more
    than it costs to sum the threads' partial outputs. It changes the rounding, so only training uses it.
    """
    thread_count = get_settings().threads
    if thread_count == 1 or not is_recording_training() or weights.size < MIN_STATIONARY_WEIGHT_COUNT:
        return False
    return MIN_STATIONARY_INPUTS_PER_ROW * thread_count * row_count <= len(weights)


def _sum_partial_products(a: np.ndarray, b: np.ndarray, lengths: np.ndarray | None, out: np.ndarray) -> None:
    """Fill `out` with a.T @ b. Each thread multiplies an equal range of the rows of `a` and `b`."""
    module = load_kernel_module("operators", out.dtype)
    partials = allocate_array((get_settings().threads, a.shape[1], b.shape[1]), out.dtype)
    module.DenseWeightGradient(a, b, lengths, partials, False).launch()
    module.SumPartials(partials, out).launch()
