"""Data-dependent initialization: calls `Layer.fit` with a sample of the training data."""

import math

import numpy as np

from minidl.data import Split
from minidl.errors import UserError
from minidl.inference.predictor import Predictor
from minidl.layers import Layer
from minidl.network import Node
from minidl.training.parallel import Communicator
from minidl.utils.shapes import Arrays

MIN_SAMPLE_COUNT = 32
MAX_SAMPLE_COUNT = 256
MAX_INPUT_VALUES = 2**22  # in one layer's input; it lowers the sample count where samples are large


def fit_layers(model: Predictor, train_split: Split, communicator: Communicator) -> None:
    """Fit each layer that defines `fit` or `fit_batches`, in order, so that it sees earlier layers fitted."""
    nodes = [
        node
        for node in model.graph.live_nodes
        if type(node.layer).fit is not Layer.fit or _reads_all_samples(node)
    ]

    def fit_nodes() -> Arrays:
        for node in nodes:
            _fit_node(model, node, train_split)
        return model.state_dict()

    if nodes:
        model.load_state_dict(communicator.run_on_root(fit_nodes))


def _reads_all_samples(node: Node) -> bool:
    return type(node.layer).fit_batches is not Layer.fit_batches


def _fit_node(model: Predictor, node: Node, train_split: Split) -> None:
    """Call the `fit` of the layer of `node` with its inputs for a seeded sample of `train_split`."""
    input_nodes = {name: model.graph.nodes_by_layer[name] for name in node.inputs}
    values_per_sample = sum(math.prod(input_node.shape) for input_node in input_nodes.values())
    sample_count = np.clip(MAX_INPUT_VALUES // values_per_sample, MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT)
    order = np.random.default_rng(0).permutation(len(train_split))
    batches = (
        train_split.get_inputs(np.sort(order[start : start + sample_count]))
        for start in range(0, len(order), sample_count)
    )
    # The network would pad its own token inputs to their maximum length.
    if not (node.layer.takes_tokens and input_nodes.keys() <= model.graph.inputs.keys()):
        batches = (model.run_nodes(inputs, input_nodes) for inputs in batches)
    if (
        _reads_all_samples(node)
        and node.layer.stores_samples
        and (train_split.folds is not None or node.name not in model.graph.find_constant_nodes())
    ):
        raise UserError(
            f"layer {node.name!r} stores the training samples before the first step, so it needs "
            "train.folds=1, and `frozen: true` on itself and on every earlier layer with weights"
        )
    if _reads_all_samples(node):
        node.layer.fit_batches(batch[node.inputs[0]] for batch in batches)
    else:
        activations = next(batches)
        node.layer.fit(*(activations[name] for name in node.inputs))
    model.network.invalidate_packed_weights()
