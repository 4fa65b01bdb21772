"""Base classes that declare how a layer can be fused. The fusion pass knows only these, and no layer type.

A kernel applies a `Prologue` to its input as it reads, and an `Epilogue` to its output as it writes. Fusion
moves normalization, biases, residual additions and activations into them, which saves passes over memory.
"""

import math
from typing import Any, ClassVar, cast

import numpy as np

from minidl.kernels.fusion import ActivationSpec, Epilogue, Prologue, allocate_sums, copy_fused, sum_rows
from minidl.layers.base import Layer
from minidl.layers.context import ContextAttribute
from minidl.layers.parameter import Parameter
from minidl.utils.shapes import Shape


class Operator(Layer):
    """A layer with one input whose kernels take a prologue and an epilogue: convolution, linear, pooling.

    A subclass implements `forward_fused` and `backward_fused`, and its `setup` sets `output_shape`.
    """

    recorded = True
    is_max_pooling = False  # if so, a preceding bias and ReLU can be applied after it instead

    def __init__(self, /, **options: Any) -> None:
        super().__init__(**options)
        self.output_shape: Shape = ()
        self.output_bias: Parameter | None = None  # the caller adds it in the epilogue

    def forward_fused(self, x: Prologue, output: Epilogue) -> None:
        """Write the output for `x`, without `output_bias`, through the epilogue `output`."""
        raise NotImplementedError

    def backward_fused(self, x: Prologue, dy: Prologue, dx: Epilogue | None) -> None:
        """Compute the weights' gradients, and write the input's gradient through `dx` unless it is None."""
        raise NotImplementedError

    def allocate_output(self, x: np.ndarray) -> np.ndarray:
        """Return a buffer for the output. For a padded batch, it has the truncated length of `x`."""
        if self.lengths is not None and len(self.output_shape) == 2:
            return self.buffer((*x.shape[:2], self.output_shape[-1]))
        return self.buffer((len(x), *self.output_shape))

    def forward(self, x: np.ndarray) -> np.ndarray:
        y = self.allocate_output(x)
        bias = self.output_bias.value if self.output_bias else None
        self.forward_fused(Prologue(x), Epilogue(y, shift=bias))
        return y

    def backward(self, dy: np.ndarray, x: np.ndarray) -> np.ndarray | None:
        bias_grad = self.get_grad(self.output_bias)
        if bias_grad is not None:
            sum_rows(dy, bias_grad)
        dx = self.buffer(x.shape) if all(self.needs_grad) else None
        self.backward_fused(Prologue(x), Prologue(dy), None if dx is None else Epilogue(dx))
        return dx


class ChannelAffine(Layer):
    """Scales and shifts each channel, by coefficients that may depend on batch statistics."""

    recorded = True
    stream_limit = math.inf

    def uses_batch_statistics(self, batch_size: int) -> bool:
        """Return whether the coefficients depend on the batch."""
        raise NotImplementedError

    def compute_coefficients(
        self, batch_size: int, sums: np.ndarray | None, input_bias: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the scale and the shift, each (channels,), for an input that still lacks `input_bias`.

        `sums` (2, channels) holds the batch's sum and sum of squares, if the layer uses them. The method sets
        `saved` to an array (4, channels): the scale, the shift, the mean and 1 / standard deviation.
        """
        raise NotImplementedError

    def request_gradient_sums(self, epilogue: Epilogue, x: np.ndarray) -> None:
        """Make the `epilogue` that writes dy also sum dy and dy * (x - mean) for each channel."""
        epilogue.sums = allocate_sums(x.shape[-1])
        epilogue.norm_input = x
        epilogue.norm_mean = self.saved[2]

    def compute_gradients(
        self,
        dy: np.ndarray,
        x: np.ndarray,
        sums: np.ndarray | None,
        input_bias_grad: np.ndarray | None = None,
    ) -> Prologue:
        """Fill the parameters' gradients and `input_bias_grad`, and return the input's gradient.

        `sums` (2, channels) is the result of `request_gradient_sums`.
        """
        raise NotImplementedError

    def forward(self, x: np.ndarray) -> np.ndarray:
        sums = None
        if self.uses_batch_statistics(len(x)):
            sums = allocate_sums(x.shape[-1])
            copy_fused(Prologue(x), Epilogue(None, sums=sums))
        scale, shift = self.compute_coefficients(len(x), sums)
        return Prologue(x, scale, shift).materialize()

    def backward(self, dy: np.ndarray, x: np.ndarray) -> np.ndarray | None:
        epilogue = Epilogue(None)
        self.request_gradient_sums(epilogue, x)
        copy_fused(Prologue(dy), epilogue)
        dx = self.compute_gradients(dy, x, epilogue.sums)
        return dx.materialize() if all(self.needs_grad) else None


class Elementwise(Layer):
    """A function of each value on its own."""

    recorded = True
    keeps_inputs = False
    padded_places = "ignored"
    stream_limit = math.inf
    onnx_channels = "either"

    def setup(self, shape: Shape) -> Shape:
        return shape


class Rectifier(Elementwise):
    """Clamps its input to [0, `clamp_max`], which a prologue or an epilogue can do."""

    clamp_max: ClassVar[float]


class EpilogueActivation(Elementwise):
    """Applies the activation `function`, which an epilogue can do."""

    function = cast("ActivationSpec", None)


class Addition(Layer):
    """Adds its inputs, which an epilogue can do for two inputs."""


class ChannelConcat(Layer):
    """Concatenates its inputs' channels, which a prologue can read without a copy."""


class MemoryReader(Layer):
    """May read a second sequence, the memory, whose length and padding are independent of the first's.

    Its output has the positions of the first input. With a memory it is not fused.
    """

    memory_lengths = ContextAttribute[np.ndarray | None]()
    """As `lengths`, for the memory."""


class TableLookup(Layer):
    """Replaces each token with its row of `weight` (vocabulary, channels)."""

    weight = cast("Parameter", None)


class InputProjection(Layer):
    """Starts by multiplying each position's channels by a matrix.

    After a `TableLookup` it can multiply the table instead. For that, `forward` and `backward` also accept
    tokens and the keyword `table`, and `backward` then fills the keyword `table_grad`.
    """
