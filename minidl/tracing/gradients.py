"""Reverse-mode automatic differentiation. A gradient is more nodes in the same trace."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidl.tracing.graph import Node, Trace, list_ancestors
from minidl.tracing.tracer import Tracer, apply_operation, convert_operand
from minidl.tracing.ufuncs import compute_sigmoid, select_values
from minidl.utils.shapes import Shape

_TWO_OVER_ROOT_PI = 1.1283791670955126
# These are piecewise constant, so no gradient flows through them.
_CONSTANT_OPERATIONS = (
    "less", "less_equal", "equal", "step", "within", "sign", "rint", "stop_gradient",
)  # fmt: skip


def _chain(gradient: Tracer, derivative: Any) -> Tracer:
    """Return gradient * derivative, but 0 wherever the gradient is 0.

    So an infinite derivative does no harm on the side of a `where` that is not selected, or behind an
    exponential that has overflowed.
    """
    derivative = convert_operand(gradient.trace, derivative)
    if derivative.node.unbroadcast.operation == "input":  # it is finite
        return _multiply_factors("multiply", gradient, derivative)
    return _multiply_factors("chain", gradient, derivative)


def _chain_mask(gradient: Tracer, mask: Tracer) -> Tracer:
    """Return gradient * mask, but 0 wherever the mask is 0, even if the gradient is infinite."""
    return _multiply_factors("chain", mask, gradient)


def _multiply_factors(operation: str, *factors: Tracer) -> Tracer:
    """Return a "multiply" or a "chain" with any constant coefficients outermost.

    There they merge with the next ones, and cost nothing in a fused multiply-add or after a sum.
    """
    trace = factors[0].trace
    variables = []
    coefficient = 1.0
    for factor in factors:
        node, scale = factor.node.split_coefficient()
        coefficient *= scale if node.scalar is None else node.scalar
        if node.scalar is None:
            variables.append(node)
    if len(variables) == 2:
        variables = [trace.apply_elementwise(operation, *variables)]
    product = trace.add_constant(coefficient)
    if variables and coefficient:
        product = trace.apply_elementwise("multiply", variables[0], product)
    return Tracer(trace, trace.broadcast(product, np.broadcast_shapes(*(x.shape for x in factors))))


def _sum_gradient(trace: Trace, gradient: Node, shape: Shape) -> Node:
    """Return the sum of `gradient` over the axes that were broadcast from `shape`."""
    axes = [axis for axis, size in enumerate(shape) if size == 1]
    factors = list(gradient.inputs) if gradient.operation in ("multiply", "chain") else []
    for index, factor in enumerate(factors):
        if all(factor.unbroadcast.shape[axis] == 1 for axis in axes):  # so it can be applied to the sum
            factors[index] = factor.unbroadcast
            factors[1 - index] = _sum_gradient(trace, factors[1 - index], shape)
            return trace.apply_elementwise(gradient.operation, *factors)
    return trace.reduce("sum", gradient, axes)


def _differentiate_divisor(gradient: Tracer, quotient: Tracer, dividend: Tracer, divisor: Tracer) -> Tracer:
    """Return -gradient * dividend / divisor ** 2. A broadcast divisor comes last, so it leaves the sum."""
    if divisor.node.operation == "broadcast":
        return _chain(_chain(_chain(gradient, dividend), 1 / divisor), -1 / divisor)
    return _chain(_chain(gradient, 1 / divisor), -quotient)


def _differentiate_base(base: Tracer, exponent: Tracer) -> Tracer:
    return apply_operation("chain", exponent, apply_operation("power", base, exponent - 1))


# For each input of an operation, its gradient as a function of the output's gradient g, the output y and the
# inputs. At kinks and ties these are PyTorch's subgradients.
_ELEMENTWISE_RULES: dict[str, Sequence[Callable[..., Any] | None]] = {
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "subtract": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "multiply": (lambda g, y, a, b: _chain(g, b), lambda g, y, a, b: _chain(g, a)),
    "divide": (lambda g, y, a, b: _chain(g, 1 / b), _differentiate_divisor),
    "power": (
        lambda g, y, a, b: _chain(g, _differentiate_base(a, b)),
        lambda g, y, a, b: _chain(g, select_values(a == 0, 0, y * np.log(a))),
    ),
    "maximum": (
        lambda g, y, a, b: _chain_mask(g, apply_operation("step", a, b)),
        lambda g, y, a, b: _chain_mask(g, apply_operation("step", b, a)),
    ),
    "minimum": (
        lambda g, y, a, b: _chain_mask(g, apply_operation("step", b, a)),
        lambda g, y, a, b: _chain_mask(g, apply_operation("step", a, b)),
    ),
    "clip": (
        lambda g, y, x, lower, upper: _chain_mask(g, apply_operation("within", x, lower, upper)),
        lambda g, y, x, lower, upper: select_values((x < lower) & (lower <= upper), g, 0),
        lambda g, y, x, lower, upper: select_values((upper < x) | (upper < lower), g, 0),
    ),
    "where": (
        None,
        lambda g, y, condition, a, b: select_values(condition, g, 0),
        lambda g, y, condition, a, b: select_values(condition, 0, g),
    ),
    "absolute": (lambda g, y, x: _chain_mask(g, np.sign(x)),),
    "sqrt": (lambda g, y, x: _chain(g, 0.5 / y),),
    "exp": (lambda g, y, x: _chain(g, y),),
    "expm1": (lambda g, y, x: _chain(g, y + 1),),
    "log": (lambda g, y, x: _chain(g, 1 / x),),
    "log1p": (lambda g, y, x: _chain(g, 1 / (1 + x)),),
    "tanh": (lambda g, y, x: _chain(g, 1 - y * y),),
    "sigmoid": (lambda g, y, x: _chain(g, y * (1 - y)),),
    "softplus": (lambda g, y, x: _chain(g, compute_sigmoid(x)),),
    "erf": (lambda g, y, x: _chain(g, np.exp(-(x * x)) * _TWO_OVER_ROOT_PI),),
    "sin": (lambda g, y, x: _chain(g, np.cos(x)),),
    "cos": (lambda g, y, x: _chain(g, -np.sin(x)),),
    "arctan": (lambda g, y, x: _chain(g, 1 / (1 + x * x)),),
}


def _differentiate_max(gradient: Tracer, node: Node) -> Node:
    """Divide `gradient` evenly among the values that equal the maximum."""
    is_max = gradient.wrap_node(node.inputs[0]) == gradient.wrap_node(node)
    return select_values(is_max, gradient / is_max.sum(node.argument, keepdims=True), 0).node


def _differentiate_matmul(trace: Trace, gradient: Node, node: Node, index: int) -> Node:
    other = trace.transpose(node.inputs[1 - index], (0, 2, 1))
    return (
        trace.multiply_matrices(gradient, other) if index == 0 else trace.multiply_matrices(other, gradient)
    )


def _differentiate_node(trace: Trace, gradient: Node, node: Node, index: int) -> Node | None:
    """Return the gradient of input `index` of `node`, given the node's own `gradient`, or None for 0."""
    source = node.inputs[index]
    match node.operation:
        case "reshape":
            return trace.reshape(gradient, source.shape)
        case "broadcast":
            return _sum_gradient(trace, gradient, source.shape)
        case "transpose":
            return trace.transpose(gradient, np.argsort(node.argument).tolist())
        case "slice":
            return trace.assemble([gradient], [node.argument], source.shape)
        case "assemble":
            return trace.take_region(gradient, node.argument[index])
        case "sum":
            return trace.broadcast(gradient, source.shape)
        case "max":
            return _differentiate_max(Tracer(trace, gradient), node)
        case "matmul":
            return _differentiate_matmul(trace, gradient, node, index)
    rule = _ELEMENTWISE_RULES[node.operation][index]
    if rule is None:
        return None
    return rule(*(Tracer(trace, value) for value in (gradient, node, *node.inputs))).node


def differentiate_output(trace: Trace, output: Node, gradient: Node, inputs: Sequence[Node]) -> list[Node]:
    """Return the gradient of each of `inputs`, given the `gradient` of `output`."""
    nodes = list_ancestors([output])
    dependents = set(inputs)
    for node in nodes:
        if node.operation not in _CONSTANT_OPERATIONS and dependents.intersection(node.inputs):
            dependents.add(node)

    gradients = {output: gradient} if output in dependents else {}
    for node in reversed(nodes):
        for index, source in enumerate(node.inputs if node in gradients else ()):
            term = _differentiate_node(trace, gradients[node], node, index) if source in dependents else None
            if term is not None:
                previous = gradients.get(source)
                gradients[source] = trace.apply_elementwise("add", previous, term) if previous else term
    return [gradients.get(node) or trace.broadcast(trace.add_constant(0), node.shape) for node in inputs]
