"""The operations of ops.py in each library.

A `bind_` method takes an input `x`, for an image operation the output's gradient `dy`, and the case's
options. It returns the call to time. Images are in `layout`, "nhwc" or "nchw". Arrays are converted to the
library's tensors beforehand, so that no conversion is timed.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

TimedCall = Callable[[], Any]
TensorFunction = Callable[[Any], Any]

# The defaults of minidl.ops.lrn.
LRN_SIZE = 5
LRN_ALPHA = 1e-4
LRN_BETA = 0.75
LRN_K = 1.0
# boost-histogram's threads slow down arrays of up to this many values.
BOOST_MAX_SERIAL_VALUES = 1 << 18


def get_spatial_shape(array: np.ndarray, layout: str) -> tuple[int, int]:
    return array.shape[layout.index("h")], array.shape[layout.index("w")]


def get_uniform_bins(edges: np.ndarray) -> tuple[int, float, float]:
    """Return the bin count, the lower limit and the upper limit of equally spaced `edges`."""
    return len(edges) - 1, float(edges[0]), float(edges[-1])


class MinidlEngine:
    def __init__(self, thread_count: int) -> None:
        from minidl import kernels, ops

        kernels.set_threads(thread_count)
        self.ops = ops

    def bind_lrn(self, x: np.ndarray, dy: np.ndarray, layout: str) -> TimedCall:
        return lambda: (self.ops.lrn(x, layout=layout), self.ops.lrn_backward(x, dy, layout=layout))

    def bind_bilinear(self, x: np.ndarray, dy: np.ndarray, layout: str) -> TimedCall:
        input_size = get_spatial_shape(x, layout)
        output_size = get_spatial_shape(dy, layout)
        return lambda: (
            self.ops.bilinear(x, output_size, layout=layout),
            self.ops.bilinear_backward(dy, input_size, layout=layout),
        )

    def bind_im2col(
        self, x: np.ndarray, dy: np.ndarray, layout: str, kernel_size: int, stride: int
    ) -> TimedCall:
        padding = kernel_size // 2
        return lambda: (
            self.ops.im2col(x, kernel_size, stride, padding, layout=layout),
            self.ops.col2im(dy, x.shape, kernel_size, stride, padding, layout=layout),
        )

    def bind_uniform_histogram(self, x: np.ndarray, edges: np.ndarray) -> TimedCall:
        bin_count, *limits = get_uniform_bins(edges)
        return lambda: self.ops.histogram(x, bin_count, limits)

    def bind_edge_histogram(self, x: np.ndarray, edges: np.ndarray) -> TimedCall:
        return lambda: self.ops.histogram(x, edges=edges)

    def bind_log_histogram(self, x: np.ndarray, edges: np.ndarray) -> TimedCall:
        return lambda: self.ops.histogram(x)  # `edges` are those of the default bins


class PyTorchEngine:
    def __init__(self, thread_count: int) -> None:
        import torch

        torch.set_num_threads(thread_count)
        self.torch = torch
        self.functional = torch.nn.functional

    def convert_images(self, images: np.ndarray, layout: str) -> Any:
        """Return a view indexed as NCHW, with the memory format of `layout`."""
        tensor = self.torch.from_numpy(images)
        return tensor.permute(0, 3, 1, 2) if layout == "nhwc" else tensor

    def differentiate_function(
        self, function: TensorFunction, x: np.ndarray, dy: np.ndarray, layout: str
    ) -> TimedCall:
        """Return a call that runs the forward and backward passes of `function`."""
        inputs = self.convert_images(x, layout).requires_grad_()
        output_gradient = self.convert_images(dy, layout)
        return lambda: self.torch.autograd.grad(function(inputs), inputs, output_gradient)

    def bind_lrn(self, x: np.ndarray, dy: np.ndarray, layout: str) -> TimedCall:
        def normalize_images(images: Any) -> Any:
            return self.functional.local_response_norm(images, LRN_SIZE, LRN_ALPHA, LRN_BETA, LRN_K)

        return self.differentiate_function(normalize_images, x, dy, layout)

    def bind_bilinear(self, x: np.ndarray, dy: np.ndarray, layout: str) -> TimedCall:
        output_size = get_spatial_shape(dy, layout)

        def resize_images(images: Any) -> Any:
            return self.functional.interpolate(images, output_size, mode="bilinear", align_corners=True)

        return self.differentiate_function(resize_images, x, dy, layout)

    def bind_im2col(
        self, x: np.ndarray, dy: np.ndarray, layout: str, kernel_size: int, stride: int
    ) -> TimedCall:
        images = self.convert_images(x, layout)
        window = {"kernel_size": kernel_size, "padding": kernel_size // 2, "stride": stride}
        # PyTorch's column matrix is (batch, patch values, windows) for either memory format.
        columns = self.torch.from_numpy(dy).reshape(len(x), images.shape[1] * kernel_size**2, -1)
        return lambda: (
            self.functional.unfold(images, **window),
            self.functional.fold(columns, images.shape[2:], **window),
        )

    def bind_uniform_histogram(self, x: np.ndarray, edges: np.ndarray) -> TimedCall:
        values = self.torch.from_numpy(x)
        bin_count, low, high = get_uniform_bins(edges)
        return lambda: self.torch.histc(values, bin_count, low, high)

    def bind_edge_histogram(self, x: np.ndarray, edges: np.ndarray) -> TimedCall:
        values = self.torch.from_numpy(x)
        edge_tensor = self.torch.from_numpy(edges).float()
        return lambda: self.torch.histogram(values, edge_tensor)

    bind_log_histogram = bind_edge_histogram


class TensorFlowEngine:
    """TensorFlow's image operators take NHWC, so NCHW inputs are transposed inside the graph."""

    def __init__(self, thread_count: int) -> None:
        import tensorflow as tf

        tf.config.threading.set_intra_op_parallelism_threads(thread_count)
        self.tf = tf

    def differentiate_function(
        self, function: TensorFunction, x: np.ndarray, dy: np.ndarray, layout: str
    ) -> TimedCall:
        """Return a call that runs the forward and backward passes of `function`, which takes NHWC."""
        tf = self.tf

        @tf.function
        def run_passes(inputs: Any, output_gradient: Any) -> Any:
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                if layout == "nhwc":
                    outputs = function(inputs)
                else:
                    outputs = tf.transpose(function(tf.transpose(inputs, (0, 2, 3, 1))), (0, 3, 1, 2))
            return outputs, tape.gradient(outputs, inputs, tf.reshape(output_gradient, outputs.shape))

        tensors = (tf.constant(x), tf.constant(dy))
        return lambda: run_passes(*tensors)

    def bind_lrn(self, x: np.ndarray, dy: np.ndarray, layout: str) -> TimedCall:
        def normalize_images(images: Any) -> Any:
            alpha = LRN_ALPHA / LRN_SIZE
            return self.tf.nn.local_response_normalization(images, LRN_SIZE // 2, LRN_K, alpha, LRN_BETA)

        return self.differentiate_function(normalize_images, x, dy, layout)

    def bind_bilinear(self, x: np.ndarray, dy: np.ndarray, layout: str) -> TimedCall:
        output_size = get_spatial_shape(dy, layout)

        def resize_images(images: Any) -> Any:
            return self.tf.raw_ops.ResizeBilinear(images=images, size=output_size, align_corners=True)

        return self.differentiate_function(resize_images, x, dy, layout)

    def bind_im2col(
        self, x: np.ndarray, dy: np.ndarray, layout: str, kernel_size: int, stride: int
    ) -> TimedCall:
        def extract_patches(images: Any) -> Any:
            sizes = (1, kernel_size, kernel_size, 1)
            return self.tf.image.extract_patches(images, sizes, (1, stride, stride, 1), (1, 1, 1, 1), "SAME")

        return self.differentiate_function(extract_patches, x, dy, layout)

    def bind_uniform_histogram(self, x: np.ndarray, edges: np.ndarray) -> TimedCall:
        bin_count, *limits = get_uniform_bins(edges)
        values = self.tf.constant(x)
        limit_tensor = self.tf.constant(limits, "float32")
        return lambda: self.tf.histogram_fixed_width(values, limit_tensor, bin_count)


class JaxEngine:
    """Omits im2col: JAX extracts patches by a convolution, which is over ten times slower than PyTorch."""

    def __init__(self, thread_count: int) -> None:
        import jax

        self.jax = jax

    def differentiate_function(self, function: TensorFunction, x: np.ndarray, dy: np.ndarray) -> TimedCall:
        """Return a call that runs the forward and backward passes of `function`."""

        @self.jax.jit
        def run_passes(inputs: Any, output_gradient: Any) -> Any:
            outputs, backward = self.jax.vjp(function, inputs)
            return outputs, backward(output_gradient.reshape(outputs.shape))

        tensors = self.jax.device_put((x, dy))
        return lambda: self.jax.block_until_ready(run_passes(*tensors))

    def bind_lrn(self, x: np.ndarray, dy: np.ndarray, layout: str) -> TimedCall:
        channel_axis = layout.index("c")
        channel_count = x.shape[channel_axis]
        paddings = [(0, 0)] * x.ndim
        paddings[channel_axis] = (LRN_SIZE // 2, LRN_SIZE // 2)

        def normalize_images(images: Any) -> Any:
            squares = self.jax.numpy.pad(images * images, paddings)
            window_sums = sum(
                self.jax.lax.slice_in_dim(squares, start, start + channel_count, axis=channel_axis)
                for start in range(LRN_SIZE)
            )
            return images * (LRN_K + LRN_ALPHA / LRN_SIZE * window_sums) ** -LRN_BETA

        return self.differentiate_function(normalize_images, x, dy)

    def bind_bilinear(self, x: np.ndarray, dy: np.ndarray, layout: str) -> TimedCall:
        def resize_images(images: Any) -> Any:
            return self.jax.image.resize(images, dy.shape, "linear", antialias=False)

        return self.differentiate_function(resize_images, x, dy)


class NumPyEngine:
    def __init__(self, thread_count: int) -> None:
        """NumPy runs these operations on one thread."""

    def bind_im2col(
        self, x: np.ndarray, dy: np.ndarray, layout: str, kernel_size: int, stride: int
    ) -> TimedCall:
        spatial_axes = (layout.index("h"), layout.index("w"))
        paddings = [(0, 0)] * x.ndim
        stride_slices = [slice(None)] * x.ndim
        for axis in spatial_axes:
            paddings[axis] = (kernel_size // 2, kernel_size // 2)
            stride_slices[axis] = slice(None, None, stride)
        # From the windows' axes (the image's four, then the kernel's two) to the column matrix's order.
        column_axes = (0, 1, 2, 4, 5, 3) if layout == "nhwc" else (0, 1, 4, 5, 2, 3)

        def view_windows(padded: np.ndarray) -> np.ndarray:
            windows = np.lib.stride_tricks.sliding_window_view(
                padded, (kernel_size, kernel_size), spatial_axes, writeable=True
            )
            return windows[*stride_slices]

        def run_passes() -> Any:
            padded = np.pad(x, paddings)
            columns = np.ascontiguousarray(view_windows(padded).transpose(column_axes))
            window_gradients = dy.reshape(columns.shape).transpose(np.argsort(column_axes))
            dx = np.zeros_like(padded)
            dx_windows = view_windows(dx)
            for tap in np.ndindex(kernel_size, kernel_size):
                dx_windows[..., *tap] += window_gradients[..., *tap]
            return columns, dx

        return run_passes

    def bind_uniform_histogram(self, x: np.ndarray, edges: np.ndarray) -> TimedCall:
        return lambda: np.histogram(x, len(edges) - 1, (edges[0], edges[-1]))

    def bind_edge_histogram(self, x: np.ndarray, edges: np.ndarray) -> TimedCall:
        return lambda: np.histogram(x, edges)

    bind_log_histogram = bind_edge_histogram


class BoostHistogramEngine:
    def __init__(self, thread_count: int) -> None:
        import boost_histogram

        self.boost = boost_histogram
        self.thread_count = thread_count

    def bind_axis(self, axis: Any, x: np.ndarray) -> TimedCall:
        """Return a call that counts `x` in a new histogram over `axis`."""
        threads = self.thread_count if x.size > BOOST_MAX_SERIAL_VALUES else None
        return lambda: self.boost.Histogram(axis, storage=self.boost.storage.Int64()).fill(x, threads=threads)

    def bind_uniform_histogram(self, x: np.ndarray, edges: np.ndarray) -> TimedCall:
        return self.bind_axis(self.boost.axis.Regular(*get_uniform_bins(edges)), x)

    def bind_edge_histogram(self, x: np.ndarray, edges: np.ndarray) -> TimedCall:
        return self.bind_axis(self.boost.axis.Variable(edges), x)

    bind_log_histogram = bind_edge_histogram


ENGINES = {
    "minidl": MinidlEngine,
    "PyTorch": PyTorchEngine,
    "TensorFlow": TensorFlowEngine,
    "JAX": JaxEngine,
    "NumPy": NumPyEngine,
    "boost-histogram": BoostHistogramEngine,
}
