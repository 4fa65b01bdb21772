"""A formula from a config. Its syntax tree is checked against a whitelist and interpreted, never compiled."""

import ast
import math
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from minidl.config import arithmetic, suggest_keyword
from minidl.tracing import reductions
from minidl.tracing.graph import Trace, TraceError
from minidl.tracing.tracer import UFUNCS, Tracer, convert_operand
from minidl.tracing.ufuncs import compute_sigmoid, compute_softplus
from minidl.utils.formatting import format_count

# These limits keep parsing and tracing well under a second, and within Python's recursion limit.
MAX_FORMULA_LENGTH = 2000
MAX_NESTING_DEPTH = 50
MAX_INTEGER = 2**31
MAX_ARRAY_SIZE = 2**32  # broadcasting can square a size at each level
MAX_RANK = 12

CONSTANTS = {"pi": math.pi, "e": math.e, "inf": math.inf}

_OPERATORS: dict[type, Callable[..., Any]] = arithmetic.OPERATORS | {
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
}
# All positional arguments of these are values.
_ELEMENTWISE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **UFUNCS,
    "abs": abs,
    "sigmoid": compute_sigmoid,
    "softplus": compute_softplus,
    "relu": lambda x: np.where(x <= 0, 0, x),
    "where": np.where,
}
_ARGUMENT_COUNTS = {"where": 3, "xlogy": 2}  # of those that are not NumPy's ufuncs and take more than one
# The first argument of these is a value. Each needs its `axis`, since NumPy's default would mix the samples.
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ["sum", "mean", "var", "std", "max", "min", "prod", "cumsum"]},
    "norm": lambda x, axis, **options: reductions.compute_vector_norm(x, axis=axis, **options),
    "log_softmax": reductions.compute_log_softmax,
    "softmax": lambda x, axis: np.exp(reductions.compute_log_softmax(x, axis)),
}
_OTHER_FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: getattr(np, name)
    for name in [
        "clip",
        "round",
        "reshape",
        "transpose",
        "swapaxes",
        "flip",
        "roll",
        "concatenate",
        "stack",
        "einsum",
    ]
}
FUNCTIONS = _ELEMENTWISE_FUNCTIONS | _REDUCTIONS | _OTHER_FUNCTIONS

_CONTAINER_NODES = (
    ast.BinOp,
    ast.UnaryOp,
    ast.Subscript,
    ast.Slice,
    ast.Tuple,
    ast.List,
    ast.keyword,
    ast.Load,
)
_SYNTAX_HINTS: dict[type, str] = {
    ast.IfExp: "; use where(condition, a, b)",
    ast.BoolOp: "; use & or | between comparisons in parentheses",
    ast.BitXor: "; use ** for a power",
    ast.Attribute: "; call functions by their names alone, as in mean(x, axis=-1)",
}


class Formula:
    """The parsed `text`. The constructor raises TraceError unless it uses only whitelisted syntax."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_FORMULA_LENGTH:
            raise TraceError(f"formula has {len(text):,} characters, but the limit is {MAX_FORMULA_LENGTH:,}")
        try:
            self._tree = ast.parse(" ".join(text.split()), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise TraceError(f"formula is not an expression: {getattr(error, 'msg', error)}") from None
        self.variable_names: set[str] = set()
        self._check_node(self._tree, self._tree, 0)
        self.variable_names -= CONSTANTS.keys()

    def _check_node(self, node: ast.AST, parent: ast.AST, depth: int) -> None:
        """Collect the variables under `node`, or raise TraceError for syntax that is not allowed."""
        if depth > MAX_NESTING_DEPTH:
            raise TraceError(f"formula is nested more than {MAX_NESTING_DEPTH} levels deep")
        children = list(ast.iter_child_nodes(node))
        match node:
            case ast.Name(name):
                self.variable_names.add(name)
            case ast.Call(ast.Name(name)):
                _check_call(name, node)
                children = children[1:]
            case ast.keyword(arg=None):
                raise _make_syntax_error(node, parent)
            case ast.Call(ast.Attribute()):
                raise _make_syntax_error(node.func, node)
            case ast.Constant() | ast.Attribute(attr="shape") | ast.Compare(ops=[_]):
                pass
            case _ if not isinstance(node, _CONTAINER_NODES) and type(node) not in _OPERATORS:
                raise _make_syntax_error(node, node if isinstance(node, ast.expr) else parent)
        for child in children:
            self._check_node(child, node, depth + 1)

    def check_variables(self, known_names: Collection[str]) -> None:
        """Raise TraceError if the formula has a variable that is not in `known_names`."""
        for name in sorted(self.variable_names.difference(known_names)):
            raise TraceError(f"formula has the unknown variable {name!r}; expected {', '.join(known_names)}")

    def evaluate(self, variables: Mapping[str, Any]) -> Tracer:
        """Return the formula's value for `variables`, which are tracers."""
        trace = next(iter(variables.values())).trace
        return convert_operand(trace, _Evaluator(trace, {**CONSTANTS, **variables}).evaluate_node(self._tree))


def _make_syntax_error(node: ast.AST, context: ast.AST) -> TraceError:
    return TraceError(
        f"formula cannot contain {ast.unparse(context)!r:.80}{_SYNTAX_HINTS.get(type(node), '')}"
    )


def _check_call(name: str, call: ast.Call) -> None:
    """Raise TraceError if the function `name` is unknown, or if `call` reduces without an axis."""
    if name not in FUNCTIONS:
        raise TraceError(
            f"formula has the unknown function {name!r}; {suggest_keyword(name, list(FUNCTIONS))}"
        )
    has_named_axis = any(keyword.arg == "axis" for keyword in call.keywords)
    if name in ("max", "min") and not has_named_axis:  # max(x, 1) looks like an elementwise maximum
        raise TraceError(f"formula: write {name}imum(a, b) for two values, or {name}(x, axis=-1) to reduce")
    has_axis = has_named_axis or len(call.args) > 1
    if name in _REDUCTIONS and not has_axis:
        raise TraceError(
            f"formula: {name} needs an axis, such as axis=-1 for the channels; axis 0 is the batch"
        )


class _Evaluator:
    """Interprets a checked syntax tree, whose names are the keys of `variables`."""

    def __init__(self, trace: Trace, variables: Mapping[str, Any]) -> None:
        self.trace = trace
        self.variables = variables

    def evaluate_nodes(self, *nodes: ast.AST | None) -> list[Any]:
        """Return the value of each of `nodes`. An omitted bound of a slice stays None."""
        return [node and self.evaluate_node(node) for node in nodes]

    def evaluate_node(self, node: ast.AST) -> Any:
        """Return a tracer, or plain data such as a number, an axis or a slice."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.variables[name]
            case ast.Tuple(items) | ast.List(items):
                return (tuple if isinstance(node, ast.Tuple) else list)(self.evaluate_nodes(*items))
            case ast.Slice(start, stop, step):
                return slice(*self.evaluate_nodes(start, stop, step))
            case ast.Subscript(value, index):
                return operator.getitem(*self.evaluate_nodes(value, index))
            case ast.Attribute(value):
                return self.evaluate_node(value).shape
            case ast.UnaryOp(symbol, value):
                return _apply_operator(symbol, self.evaluate_nodes(value))
            case ast.BinOp(left, symbol, right) | ast.Compare(left, [symbol], [right]):
                return _apply_operator(symbol, self.evaluate_nodes(left, right))
            case ast.Call(ast.Name(name), arguments, keywords):
                options = {str(keyword.arg): self.evaluate_node(keyword.value) for keyword in keywords}
                return self._call_function(name, self.evaluate_nodes(*arguments), options)

    def _convert_values(self, values: Any) -> list[Tracer]:
        return [convert_operand(self.trace, value) for value in values]

    def _call_function(self, name: str, arguments: list[Any], options: dict[str, Any]) -> Any:
        """Call a function with its values as tracers, so that NumPy itself never computes on them."""
        if name in _ELEMENTWISE_FUNCTIONS:
            expected_count = _ARGUMENT_COUNTS.get(name) or getattr(getattr(np, name, None), "nin", 1)
            if len(arguments) != expected_count or options:
                raise TraceError(f"{name} takes {format_count(expected_count, 'positional argument')}")
            arguments = self._convert_values(arguments)
        elif name == "einsum":
            arguments[1:] = self._convert_values(arguments[1:])
        elif name in ("concatenate", "stack"):
            if not isinstance(arguments[0], list | tuple):
                raise TraceError(f"{name} takes a list of arrays, such as [x, -x]")
            arguments[0] = self._convert_values(arguments[0])
        else:
            arguments[:1] = self._convert_values(arguments[:1])
        result = FUNCTIONS[name](*arguments, **options)
        _check_size(result)
        return result


def _check_size(value: Any) -> None:
    if isinstance(value, Tracer) and (value.size > MAX_ARRAY_SIZE or value.ndim > MAX_RANK):
        raise TraceError(f"formula creates an array of shape {value.shape}, which is too large")


def _apply_operator(symbol: ast.AST, operands: list[Any]) -> Any:
    """Apply an operator. Sequences are not repeated and integers stay small, so that time is bounded."""
    for operand in operands:
        if not isinstance(operand, Tracer | int | float):
            raise TraceError(f"an operand must be a number or an array, not {operand!r:.40}")
    if isinstance(symbol, ast.Pow) and not any(isinstance(operand, Tracer) for operand in operands):
        return math.pow(*operands)
    result = _OPERATORS[type(symbol)](*operands)
    _check_size(result)
    return float(result) if isinstance(result, int) and abs(result) > MAX_INTEGER else result
