"""The network under construction: draft layers, and ONNX tensors as views of their outputs."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from minidl.utils.shapes import Arrays, Shape

MAX_ACTIVATION_SIZE = 2**26  # values in one sample of a layer's output: 64 channels of 1024x1024 pixels


@dataclass(eq=False)
class DraftLayer:
    """A layer of the future config. Layers that no output depends on are never written."""

    type: str
    """A layer type, or "affine": x * weights["weight"] + weights["bias"], each a scalar or per channel."""
    inputs: list[DraftLayer]
    shape: Shape
    """One sample of its output, channels last."""
    options: dict[str, Any] = field(default_factory=dict)
    """In a `formula`, the inputs are {0}, {1} and so on."""
    weights: Arrays = field(default_factory=dict)
    """In PyTorch's layouts."""
    name: str | None = None
    """The name that the file suggests; "" if it has none, and None until its node is converted."""
    weight_source: str = ""
    """The initializer that its main weight comes from. Layers with the same one may be tied."""
    rotation: tuple[View, float] | None = None
    """If it applies rotary position embeddings: the flat tensor before them, and their base."""
    derived_layers: dict[str, DraftLayer] = field(default_factory=dict, repr=False)
    """The layers that `derive_layer` has returned for it."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def derive_layer(self, layer_type: str, shape: Shape, /, **options: Any) -> DraftLayer:
        """Return a layer without weights that reads this one. Equal calls return the same layer."""
        layer = DraftLayer(layer_type, [self], shape, options)
        return self.derived_layers.setdefault(repr((layer_type, options)), layer)

    def get_indices(self) -> np.ndarray:
        """Return an array of `shape` that holds each value's flat index."""
        return make_indices(self.shape)


class Probe(NamedTuple):
    """What a tensor would be if an earlier tensor were the fixed array `recognition.PROBE_INPUT`."""

    values: np.ndarray
    axes: tuple[int, ...] = ()
    """The ONNX axes that were reduced on the way. The probe's last axis stands for all of them."""


@dataclass(eq=False)
class View:
    """An ONNX tensor for a batch of one sample, which equals `layer`'s output.flat[indices]."""

    layer: DraftLayer
    indices: np.ndarray
    probes: dict[View, Probe] = field(default_factory=dict, repr=False)
    """By each earlier tensor that alone determines this one, from the earliest."""

    @property
    def shape(self) -> Shape:
        return self.indices.shape

    @property
    def ndim(self) -> int:
        return self.indices.ndim

    @property
    def size(self) -> int:
        return self.indices.size

    def reshape(self, *shape: int) -> View:
        return View(self.layer, self.indices.reshape(shape))

    def transpose(self, *order: int) -> View:
        return View(self.layer, self.indices.transpose(order))

    def swapaxes(self, first: int, second: int) -> View:
        return View(self.layer, self.indices.swapaxes(first, second))

    def is_identity(self) -> bool:
        """Return whether it has all values of `layer`, in their order."""
        return self.size == self.layer.size and is_same_order(self.indices, self.layer.get_indices())

    def is_permutation(self) -> bool:
        """Return whether it has each value of `layer` once."""
        return self.size == self.layer.size and bool(np.bincount(self.indices.ravel()).max() == 1)


type Value = View | np.ndarray


def make_indices(shape: Shape) -> np.ndarray:
    """Return 0, 1, 2... as a read-only int32 array of `shape`."""
    size = math.prod(shape)
    if not 0 < size <= MAX_ACTIVATION_SIZE:
        raise ValueError(f"one sample has the shape {shape}, expected 1 to {MAX_ACTIVATION_SIZE:,} values")
    return _make_range(size.bit_length())[:size].reshape(shape)


@functools.lru_cache(maxsize=8)
def _make_range(bit_count: int) -> np.ndarray:
    """Return a range that the tensors of about the same size share, since all are kept until the end."""
    indices = np.arange(2**bit_count, dtype=np.int32)
    indices.flags.writeable = False
    return indices


def is_same_order(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two arrays are equal when flattened."""
    return first.size == second.size and np.array_equal(first.ravel(), second.ravel())


def is_uniform(array: np.ndarray) -> bool:
    """Return whether all values of `array` are equal."""
    return bool((array == array.flat[0]).all())


def list_layers(outputs: list[DraftLayer]) -> list[DraftLayer]:
    """Return `outputs` and the layers that they depend on, each after its inputs."""
    ordered: dict[DraftLayer, None] = {}
    stack = outputs[::-1]
    while stack:
        pending = [layer for layer in stack[-1].inputs if layer not in ordered]
        if pending:
            stack.append(pending[0])
        else:
            ordered[stack.pop()] = None
    return list(ordered)
