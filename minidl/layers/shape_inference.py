"""Sets a layer up for its inputs. A layer that defines only `forward` is also traced."""

import operator
from collections.abc import Sequence
from typing import Any

from minidl.config import format_value
from minidl.layers.base import Layer
from minidl.utils.shapes import Shape


def _defines_only_forward(layer: Layer) -> bool:
    layer_class = type(layer)
    if layer.recorded or layer.passthrough:
        return False
    return layer_class.forward is not Layer.forward and layer_class.backward is Layer.backward


def infer_output_shape(layer: Layer, shapes: Sequence[Shape], input_needs_grad: bool) -> Shape:
    """Call `layer.setup(*shapes)` and return one sample's output shape, or raise ValueError.

    `input_needs_grad` is whether training passes a gradient through the layer to an earlier one.
    """
    declared_shape: Any = layer.setup(*shapes)
    if _defines_only_forward(layer):
        from minidl.layers.traced import prepare_tracing

        layer.traced = prepare_tracing(layer, shapes, input_needs_grad)
    traced_shape = layer.traced.properties.output_shape if layer.traced else None
    if traced_shape and (declared_shape is None or type(layer).setup is Layer.setup):
        return traced_shape
    try:
        shape = tuple(map(operator.index, declared_shape))
    except TypeError:
        shape = ()
    if not shape or min(shape) < 1:
        raise ValueError(f"setup must return one sample's output shape, not {format_value(declared_shape)}")
    if traced_shape and traced_shape != shape:
        raise ValueError(f"forward's output has the sample shape {traced_shape}, but setup returned {shape}")
    return shape
