"""The array type that a traced function receives. It has a shape but no values, and records operations."""

import functools
import linecache
import operator
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from minidl.tracing.graph import Node, Trace, TraceError, is_library_frame
from minidl.utils.shapes import Shape

UFUNCS: dict[str, Callable[..., Tracer]] = {}
"""The implementation of each ufunc, by name, so that SciPy's need no import. It receives only tracers."""
ARRAY_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
"""The implementation of each other NumPy function, and of `operator.getitem`."""

_UFUNC_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.sum,
    "multiply": np.prod,
    "maximum": np.max,
    "minimum": np.min,
}
# The methods of an array that are the NumPy function of the same name.
_METHODS = (
    "all", "any", "clip", "copy", "cumsum", "dot", "max", "mean", "min", "prod", "ravel", "repeat", "round",
    "squeeze", "std", "sum", "swapaxes", "take", "var",
)  # fmt: skip
_IN_PLACE_MESSAGE = (
    "an array cannot be modified in place; write y = y + a for y += a, and np.where(mask, a, y) for "
    "y[mask] = a"
)


def implement_function[Function: Callable[..., Any]](
    *functions: Callable[..., Any],
) -> Callable[[Function], Function]:
    """Return a decorator that registers the implementation of NumPy's `functions`."""

    def register_function(implementation: Function) -> Function:
        ARRAY_FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register_function


class Tracer(NDArrayOperatorsMixin):
    """The value of `node` in `trace`. If `is_boolean`, it is 0 or 1, and follows NumPy's rules for bool."""

    def __init__(self, trace: Trace, node: Node, is_boolean: bool = False) -> None:
        self.trace = trace
        self.node = node
        self.is_boolean = is_boolean

    def wrap_node(self, node: Node) -> Tracer:
        """Return a tracer of this one's type for another `node`."""
        return Tracer(self.trace, node, self.is_boolean)

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.node.size

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(bool) if self.is_boolean else self.trace.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"Tracer(shape={self.shape}, dtype={self.dtype})"

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Tracer:
        name = ufunc.__name__
        if "out" in options or method == "at":
            raise TraceError(_IN_PLACE_MESSAGE)
        if method == "reduce" and name in _UFUNC_REDUCTIONS:
            return _UFUNC_REDUCTIONS[name](*inputs, **{"axis": 0, **options})
        if method != "__call__":
            raise TraceError(f"np.{name}.{method} is not supported")
        if name not in UFUNCS:
            raise TraceError(f"np.{name} is not supported")
        dtype = options.pop("dtype", None)
        result = UFUNCS[name](*convert_operands(*inputs), **options)
        return result if dtype is None else result.astype(dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in ARRAY_FUNCTIONS:
            module = function.__module__.replace("numpy", "np")
            raise TraceError(f"{module}.{function.__name__} is not supported")
        if "out" in kwargs:
            raise TraceError(_IN_PLACE_MESSAGE)
        return ARRAY_FUNCTIONS[function](*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return functools.partial(getattr(np, name), self)
        raise AttributeError(f"the array attribute {name!r} is not supported")

    def __getitem__(self, index: Any) -> Tracer:
        return ARRAY_FUNCTIONS[operator.getitem](self, index)

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self)))

    def reshape(self, *shape: Any) -> Tracer:
        return ARRAY_FUNCTIONS[np.reshape](self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tracer:
        return ARRAY_FUNCTIONS[np.transpose](self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self) -> Tracer:
        return self.reshape(-1)

    def astype(self, dtype: Any, copy: bool = True) -> Tracer:
        return ARRAY_FUNCTIONS[np.astype](self, dtype)

    @property
    def T(self) -> Tracer:  # noqa: N802 (NumPy's name)
        return self.transpose()

    @property
    def mT(self) -> Tracer:  # noqa: N802 (NumPy's name)
        return self.swapaxes(-1, -2)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TraceError(_IN_PLACE_MESSAGE)

    def __bool__(self) -> NoReturn:
        raise TraceError("a branch cannot depend on the values of an array; use np.where(condition, a, b)")

    def __float__(self) -> NoReturn:
        raise TraceError("an array cannot become a Python number; use NumPy's functions, such as np.sqrt")

    __int__ = __index__ = __float__

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        # Without this, NumPy would wrap the tracer in an object array, and its gradient would be lost.
        raise TraceError(
            "an array cannot be converted or copied into a NumPy array, or index one; remove np.array or "
            "np.asarray, and use np.stack, np.concatenate or np.take"
        )


def convert_operand(trace: Trace, value: Any) -> Tracer:
    """Return `value` as a tracer of `trace`. A number or an array becomes a constant."""
    if isinstance(value, Tracer):
        if value.trace is not trace:
            raise TraceError("a value from an earlier call cannot be used")
        return value
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TraceError(f"expected real numbers, not {value!r:.40}")
    return Tracer(trace, trace.add_constant(array), array.dtype.kind == "b")


def convert_operands(*values: Any) -> list[Tracer]:
    """Return `values`, of which at least one is a tracer, as tracers."""
    trace = next(value.trace for value in values if isinstance(value, Tracer))
    return [convert_operand(trace, value) for value in values]


def apply_operation(operation: str, *values: Any, is_boolean: bool = False) -> Tracer:
    """Return one of the graph's elementwise operations of `values`, which are broadcast."""
    operands = convert_operands(*values)
    trace = operands[0].trace
    return Tracer(trace, trace.apply_elementwise(operation, *(x.node for x in operands)), is_boolean)


def stop_gradient(x: Tracer) -> Tracer:
    """Return `x`, which the backward pass treats as a constant."""
    return x.wrap_node(x.trace.add_node("stop_gradient", [x.node], x.shape))


def call_traced(function: Callable[..., Any], *arguments: Tracer) -> Tracer:
    """Return `function(*arguments)`. Any exception becomes a TraceError that quotes the function's line."""
    try:
        result = function(*arguments)
    except Exception as error:
        reason = str(error) if isinstance(error, TraceError) else f"{type(error).__name__}: {error}"
        raise TraceError(_locate_error(error) + reason) from error
    if not isinstance(result, Tracer | np.ndarray):
        raise TraceError(f"it must return one array, not {type(result).__name__}")
    return convert_operand(arguments[0].trace, result)


def _locate_error(error: Exception) -> str:
    """Return "FILE:LINE: `CODE`: " for the innermost call in the traced function, or "" if there is none."""
    location = ""
    for frame, line_number in traceback.walk_tb(error.__traceback__):
        if not frame.f_globals.get("__name__", "").startswith("minidl.") and not is_library_frame(frame):
            code = linecache.getline(frame.f_code.co_filename, line_number).strip()
            location = f"{frame.f_code.co_filename}:{line_number}: " + (f"`{code}`: " if code else "")
    return location
