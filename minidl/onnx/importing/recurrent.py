"""Rules for LSTM and GRU."""

import numpy as np

from minidl.layers.recurrent import Gru, Lstm
from minidl.onnx.importing.draft import DraftLayer, View, make_indices
from minidl.onnx.importing.layout import materialize_view
from minidl.onnx.importing.operator import Operator, register_rule

_TYPES = {"LSTM": (Lstm, ["Sigmoid", "Tanh", "Tanh"]), "GRU": (Gru, ["Sigmoid", "Tanh"])}
_FIRST_STATE_INPUT = 5  # the initial states and the peephole weights come from here on


@register_rule(*_TYPES)
def convert_recurrent(operator: Operator) -> list[View]:
    """Return the outputs Y and Y_h. If both are used, their layers share the weights."""
    layer_class, activations = _TYPES[operator.type]
    is_bidirectional = operator.require_option("direction", "forward", "bidirectional") == "bidirectional"
    direction_count = 1 + is_bidirectional
    _check_options(operator, activations * direction_count)
    x = operator.get_view()
    length, batch_size, channels = x.shape
    if batch_size != 1:
        raise ValueError(f"one sample holds {batch_size} sequences, expected 1")
    input_weights, hidden_weights = operator.get_constant(1), operator.get_constant(2)
    biases = operator.get_constant(3, np.zeros((direction_count, 2 * input_weights.shape[1]), np.float32))
    tensors = (input_weights, hidden_weights, *np.split(biases, 2, 1))
    gate_order = np.argsort(layer_class.onnx_gate_order)
    weights = {}
    for direction, suffix in enumerate(("", "_reverse")[:direction_count]):
        for name, tensor in zip(("weight_ih", "weight_hh", "bias_ih", "bias_hh"), tensors, strict=True):
            gates = np.split(tensor[direction], len(gate_order))
            weights[f"{name}_l0{suffix}"] = np.concatenate([gates[index] for index in gate_order])

    size = hidden_weights.shape[-1]
    source = materialize_view(x, [0, 1, 2], (length, channels))
    options = {"size": size} | ({"bidirectional": True} if is_bidirectional else {})
    state_shape = (direction_count, 1, size)
    views = []
    for leading_shape, extra_options in (((length,), {}), ((), {"output": "last"})):
        shape = (*leading_shape, direction_count * size)
        layer = DraftLayer(layer_class.type, [source], shape, options | extra_options, dict(weights))
        layer.weight_source = operator.node.input[1]
        views.append(View(layer, make_indices((*leading_shape, *state_shape))))
    return views


def _check_options(operator: Operator, activations: list[str]) -> None:
    """Raise ValueError unless the operator has PyTorch's formulas, `activations` and a state of zeros."""
    operator.require_option("layout", 0)
    operator.require_option("input_forget", 0)
    operator.require_option("clip", None)
    if operator.type == "GRU":
        operator.require_option("linear_before_reset", 1, default=0)
    if operator.get_option("activations") not in (None, [name.encode() for name in activations]):
        raise ValueError(f"its activations must be {', '.join(activations)}")
    if np.any(operator.get_constant(4, operator.get_view().shape[0]) != operator.get_view().shape[0]):
        raise ValueError("its sequence lengths must be those of the input")
    if any(np.any(operator.get_constant(index, 0)) for index in range(_FIRST_STATE_INPUT, 8)):
        raise ValueError("its initial state and peephole weights must be zeros")
