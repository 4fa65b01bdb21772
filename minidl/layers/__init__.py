"""The layer contract and the registry of layer types."""

from minidl.layers.base import Layer, TensorSpec
from minidl.layers.context import LayerContext
from minidl.layers.exporter import Exporter
from minidl.layers.parameter import Parameter
from minidl.layers.registry import LAYERS, register_layer
from minidl.utils.shapes import Shape

__all__ = [
    "LAYERS",
    "Exporter",
    "Layer",
    "LayerContext",
    "Parameter",
    "Shape",
    "TensorSpec",
    "register_layer",
]
