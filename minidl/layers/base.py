"""The base class of all layers: the contract between a layer and the network."""

import contextlib
import math
from collections.abc import Generator, Iterator
from typing import Any, ClassVar, Literal, NamedTuple, cast

import numpy as np

from minidl import kernels
from minidl.config import Count, NonNegative, Options, Precision
from minidl.errors import UserError
from minidl.layers.context import ContextAttribute, DecodeState, LayerContext
from minidl.layers.parameter import Initializer, Parameter
from minidl.utils.shapes import Shape


class TensorSpec(NamedTuple):
    """The shape and dtype of one sample. Tokens are int32 below `vocabulary`, padded at the end with -1."""

    shape: Shape
    dtype: np.dtype = np.dtype(np.float32)
    vocabulary: int = 0


class ImageConf(Options):
    """The dimensions of an image or a volume."""

    channels: Count
    """The number of channels."""
    img_size: Count | None = None
    """The width. It may be omitted where the size of a flat input determines it."""
    img_size_y: Count | None = None
    """The height (default: the width)."""
    img_size_z: Count | None = None
    """The depth. It makes a volume: (depth, height, width, channels)."""


class Layer(Options):
    """One operation of a network. Its annotated fields are its options in a config.

    A subclass implements `forward` in NumPy, and `setup` if it has parameters. Its gradient, its ONNX graph
    and its properties then derive from a trace. One that also implements `backward` is not traced, and needs
    `export_onnx(graph, *inputs)` to be exported. Arrays are batches with channels last: (N, height, width,
    channels), (N, length, channels) or (N, features).
    """

    name: str | None = None
    """The name that other layers, the monitor and model files use for it (default: TYPE_n)."""
    inputs: list[str] | None = None
    """The layers that it reads (default: the previous layer)."""
    act: str | None = None
    """An activation function to apply to its output."""
    image_conf: ImageConf | None = None
    """Reshapes a flat input to an image, reading it in channel, row, column order."""
    frozen: bool = False
    """Whether training leaves its parameters and running statistics unchanged."""
    lr_scale: NonNegative = 1.0
    """A factor on the learning rate of its parameters."""
    precision: Precision = "float32"
    """The arithmetic of its matrix products in inference, and also in training if it is frozen."""
    weights_of: str | None = None
    """An earlier layer whose parameters it shares (weight tying)."""

    # Properties of the layer type.

    type: ClassVar[str]
    """The name under which it is registered."""
    recorded: ClassVar[bool] = False
    """Whether `forward` and `backward` only take views and launch kernels. They then run once for each plan,
    on uninitialized arrays, and every step replays the kernels. Those overwrite `grad`, and the methods
    return buffers or their unmodified arguments."""
    keeps_inputs: ClassVar[bool] = True
    """False if a recorded `backward` uses only its inputs' shapes, so their memory can be reused earlier."""
    passthrough: ClassVar[bool] = False
    """Whether it is the identity function, which the network skips."""
    activation: ClassVar[bool] = False
    """Whether `act` may name it."""
    takes_tokens: ClassVar[bool] = False
    """Whether its input is tokens instead of real numbers."""
    outputs_tokens: ClassVar[bool] = False
    """Whether its output is the first positions of the tokens that it takes."""
    stores_samples: ClassVar[bool] = True
    """False if `fit_batches` keeps only statistics of the inputs, which allows folds and training."""
    link: ClassVar[str | None] = None
    """The link function that it applies, "softmax" or "sigmoid", which some losses include."""

    # Properties that `setup` may set. They have no annotations, which would make them options.

    onnx_channels = cast("Literal['last', 'first', 'either']", "last")
    """The position of the channel axis in the inputs and the output of `export_onnx`."""
    padded_places = cast("Literal['refused', 'ignored', 'zeroed']", "refused")
    """How it treats a padded batch: "refused" is an error, "ignored" means that padding does not affect the
    valid positions, and "zeroed" means the same once the network has set the padding to zero. A padded batch
    is truncated to about its longest sequence, so take the length from the arrays. At padded positions the
    input is finite and `dy` is 0; the output must be finite and the returned gradient 0."""
    stream_limit = 0.0
    """The maximum number of positions that it can process one at a time; 0 if it cannot stream."""
    saved_size = 0
    """The number of values in `saved` for each sample, for the memory estimate."""
    binning = cast("dict[str, Any] | None", None)
    """If set, training records its histograms, with these arguments of `ops.histogram`."""

    # Set when the graph is built, for a layer that defines only `forward`.

    traced = cast("Any", None)
    """Its `TracedLayer`, or None if it is not traced."""
    trace_error = ""
    """Why it cannot be traced, if it was accepted because it needs no gradient."""

    # The state of the plan that is calling the layer.

    training = ContextAttribute[bool]()
    """False in inference."""
    needs_grad = ContextAttribute[tuple[bool, ...]]()
    """Whether each input needs a gradient. Where it does not, `backward` may return None."""
    lengths = ContextAttribute[np.ndarray | None]()
    """The number of valid positions in each sample, int32 (N,), or None if the input has no padding."""
    carry = ContextAttribute[DecodeState | None]()
    """In a stream, where sequences have one position, the state kept from earlier positions."""
    saved = ContextAttribute[Any]()
    """What `forward` saves for `backward`. The network releases it afterwards."""

    def __init__(self, /, **options: Any) -> None:
        self.plan_context = LayerContext()
        super().__init__(**options)
        self.parameters: dict[str, Parameter] = {}
        self._buffers: list[np.ndarray] = []
        # The graph sets the following before it calls `setup`.
        self.dtype: np.dtype = np.dtype(np.float32)
        self.vocabulary = 0  # the number of distinct tokens, if it takes tokens
        self.source_shapes: dict[str, Shape] = {}  # of the layers that `get_shape_sources` names
        self.counters = np.zeros(3, np.int64)  # the seed, the step and the index of the batch's first sample
        self.index = 0  # in the graph's nodes

    # Methods to implement. `**unused` lets a type checker accept overrides with any number of inputs.

    def setup(self, *shapes: Any, **unused: Any) -> Shape | None:
        """Declare the parameters, and return one sample's output shape for one sample's input `shapes`.

        Raise ValueError if the inputs are invalid. A traced layer may return None.
        """
        return shapes[0]

    def forward(self, *inputs: Any, **unused: Any) -> np.ndarray:
        """Return the output for one read-only batch of each input."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def backward(self, *dy_and_inputs: Any, **unused: Any) -> Any:
        """Take the output's gradient `dy` and the inputs, and return the gradient of each input.

        Add the gradient of each parameter to its `grad`.
        """
        reason = self.trace_error or "is frozen"
        raise UserError(f"layer {self.name!r} has no backward method, and {reason}")

    # Optional hooks.

    def fit(self, *inputs: Any, **unused: Any) -> None:
        """Initialize its state from a random batch of training samples, before the first step."""

    def fit_batches(self, batches: Iterator[np.ndarray]) -> None:
        """Like `fit`, but `batches` has its input for all training samples, in random order."""

    def count_multiplications(self, output_shape: Shape) -> int:
        """Return the approximate number of multiplications for one sample."""
        return sum(parameter.size for parameter in self.parameters.values()) * math.prod(output_shape[:-1])

    def is_steady(self) -> bool:
        """Return whether it is deterministic when frozen, with the same output in training and inference."""
        if self.traced and not self.traced.runs_in_numpy:
            return self.traced.properties.is_deterministic
        return self.__module__.startswith("minidl.")  # a plugin layer must declare it

    def get_input_spec(self) -> TensorSpec | None:
        """Return the spec of the samples that it is given, if it is an input of the network."""
        return None

    def get_shape_sources(self) -> list[str]:
        """Return the names of the earlier layers whose shapes `setup` needs in `source_shapes`."""
        return []

    # Services for subclasses.

    def param(self, name: str, shape: int | Shape, init: Initializer = 0.0, **options: Any) -> Parameter:
        """Declare a trainable parameter. `init` is a number, an array or a function of (rng, shape)."""
        if name in self.parameters:
            raise ValueError(f"the parameter {name!r} is declared twice")
        shape = tuple(int(size) for size in np.atleast_1d(shape))
        seed = (int(self.counters[0]), self.index)
        self.parameters[name] = Parameter(name, shape, init, self.dtype, seed, **options)
        return self.parameters[name]

    def state(self, name: str, shape: int | Shape, init: Initializer = 0.0) -> Parameter:
        """Declare an array that is saved with the model but not trained. Update its `value` in place."""
        parameter = self.param(name, shape, init)
        parameter.learned = False
        return parameter

    def get_grad(self, parameter: Parameter | None) -> np.ndarray | None:
        """Return the array for the gradient of `parameter`, or None if it is absent or frozen."""
        if parameter is None or self.frozen:
            return None
        return parameter.grad

    def get_integer_bits(self) -> int | None:
        """Return the width of the integers that its products use in the current plan, or None for floats."""
        is_learning = self.training and not self.frozen
        if is_learning or self.dtype != np.float32:  # gradient checks use float64
            return None
        return {"int8": 8, "int16": 16}.get(self.precision)

    def get_stored_weights(self) -> list[np.ndarray]:
        """Return copies of the parameters in PyTorch's layouts, in the order of declaration."""
        return [parameter.to_stored_layout() for parameter in self.parameters.values()]

    @property
    def rng(self) -> np.random.Generator:
        """A generator seeded by the run's seed, the step and the layer, so that a resumed run repeats it."""
        context = self.plan_context
        if context.rng is None:
            context.rng = np.random.default_rng([*self.counters.tolist(), self.index])
        return context.rng

    def buffer(self, shape: Shape) -> np.ndarray:
        """Return an uninitialized array that is valid until the step ends, and is reused by the next step."""
        if self.recorded:
            return kernels.allocate_array(shape, self.dtype)
        index = self.plan_context.used_buffer_count
        self.plan_context.used_buffer_count += 1
        if index == len(self._buffers):
            self._buffers.append(kernels.allocate_aligned(tuple(shape), self.dtype))
        elif self._buffers[index].shape != tuple(shape):
            self._buffers[index] = kernels.allocate_aligned(tuple(shape), self.dtype)
        return self._buffers[index]

    # Methods that the network calls.

    @contextlib.contextmanager
    def bind_context(self, context: LayerContext) -> Generator[None]:
        """Make `context` the source of `training`, `lengths` and the other per-plan state in the block."""
        previous_context = self.plan_context
        self.plan_context = context
        try:
            yield
        finally:
            self.plan_context = previous_context

    def start_step(self, training: bool) -> None:
        """Reset `rng` and the buffers before a call of `forward`."""
        context = self.plan_context
        context.training = training
        context.rng = None
        context.used_buffer_count = 0
