"""Builds a network of a few layers, and runs both of its recorded passes."""

from typing import NamedTuple

import numpy as np

from minidl.layers import TensorSpec
from minidl.layers.data import make_data_layer_options
from minidl.network import Graph, Network


class PassResult(NamedTuple):
    y: np.ndarray
    dy: np.ndarray
    input_grads: list
    parameter_grads: list


def build_network(layers, *shapes, dtype=np.float64, fuse=True):
    """Return a network of `layers`, of which the first reads one input of each of the sample `shapes`."""
    names = [f"x{index}" for index in range(len(shapes))]
    sections = [
        {"type": "data", "name": name, **make_data_layer_options(TensorSpec(shape))}
        for name, shape in zip(names, shapes, strict=True)
    ]
    sections += [{"name": f"layer{index}", **layer} for index, layer in enumerate(layers)]
    sections[len(shapes)]["inputs"] = names
    return Network(Graph(sections, dtype), fuse=fuse, input_gradient=True)


def list_parameters(network):
    return [parameter for parameter in network.graph.get_parameters().values() if parameter.learned]


def run_inference(network, *inputs):
    plan = network.forward(dict(zip(network.graph.inputs, inputs, strict=True)), training=False)
    return next(iter(plan.outputs.values())).copy()


def run_training_passes(network, *inputs):
    """Run the forward pass, and the backward pass for a random dy. The gradients start as NaN."""
    network.grads.fill(np.nan)
    plan = network.forward(dict(zip(network.graph.inputs, inputs, strict=True)), training=True)
    y = next(iter(plan.outputs.values())).copy()
    dy = np.random.default_rng(1).standard_normal(y.shape).astype(np.float32).astype(y.dtype)
    next(iter(plan.output_gradients.values()))[...] = dy
    plan.backward.replay()
    input_grads = [gradient.copy() for gradient in plan.input_gradients.values()]
    return PassResult(y, dy, input_grads, [parameter.grad.copy() for parameter in list_parameters(network)])
