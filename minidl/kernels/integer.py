"""Matrix products in int8 or int16, for frozen layers and inference. docs/quantization.md has the method."""

import numpy as np

from minidl.kernels.columns import Window
from minidl.kernels.dispatch import load_kernel_module
from minidl.kernels.fusion import Epilogue, Prologue
from minidl.kernels.memory import allocate_array
from minidl.kernels.recording import cache_for_inference

# A convolution with fewer weights is faster in floats, because quantizing its input takes too long.
MIN_CONV_WEIGHT_COUNT = 1 << 14
# With fewer input or output channels, Winograd's algorithm in floats is as fast as int8.
MIN_WINOGRAD_CHANNELS = 256


def is_integer_conv_faster(window: Window, filters: int, bits: int) -> bool:
    """Return whether an ungrouped convolution is faster with integers of `bits` bits, for any batch size."""
    tap_count = window.filter_y * window.filter_x
    if tap_count > 1 and window.stride_y == window.stride_x == 1:
        return bits == 8 and min(window.channels, filters) >= MIN_WINOGRAD_CHANNELS
    return tap_count * window.channels * filters >= MIN_CONV_WEIGHT_COUNT


def compute_integer_product(
    x: Prologue,
    weights: np.ndarray,
    bits: int,
    epilogue: Epilogue,
    lengths: np.ndarray | None = None,
    window: Window | None = None,
) -> None:
    """Write x @ `weights` (depth, columns) through `epilogue`, with both quantized to `bits` bits.

    `x` is reshaped to (rows, depth) or, with a `window`, replaced by its im2col matrix. The output is 0 at
    the positions past `lengths` (N,).
    """
    depth, columns = weights.shape
    if window and _is_pointwise(window):
        window = None  # the input is its own im2col matrix
    if window:
        x = Prologue(x.materialize())
    packed = _quantize_weights(weights, bits)
    module = load_kernel_module("operators", weights.dtype)
    module.IntegerProduct(x, window, depth, columns, packed, bits, lengths, epilogue).launch()


def _is_pointwise(window: Window) -> bool:
    keeps_size = (window.height, window.width) == (window.out_height, window.out_width)
    return keeps_size and window.filter_y == window.filter_x == window.stride_y == window.stride_x == 1


@cache_for_inference
def _quantize_weights(weights: np.ndarray, bits: int) -> np.ndarray:
    """Return `weights` (depth, columns) quantized, and packed with their scales into panels."""
    module = load_kernel_module("operators", weights.dtype)
    depth, columns = weights.shape
    packed = allocate_array(module.get_quantized_shape(depth, columns, bits), np.int32)
    module.QuantizeWeights(weights, bits, packed).launch()
    return packed
