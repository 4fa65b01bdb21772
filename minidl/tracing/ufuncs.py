"""The elementwise functions of a tracer, in terms of the graph's operations.

A `Tracer` stands in for an array, and records each operation as a node. Functions have NumPy's semantics.
"""

import functools
import math
from typing import Any

import numpy as np

from minidl.tracing.graph import TraceError
from minidl.tracing.tracer import UFUNCS, Tracer, apply_operation, convert_operands, implement_function

MAX_UNROLLED_EXPONENT = 16  # up to here, repeated squaring is faster and more accurate than exp(n log x)


def compute_sigmoid(x: Tracer) -> Tracer:
    """Return 1 / (1 + exp(-x))."""
    return apply_operation("sigmoid", x)


def compute_softplus(x: Tracer) -> Tracer:
    """Return log(1 + exp(x)), without overflow."""
    return apply_operation("softplus", x)


@implement_function(np.where)
def select_values(condition: Any, if_true: Any, if_false: Any) -> Tracer:
    condition, if_true, if_false = convert_operands(condition, if_true, if_false)
    is_boolean = if_true.is_boolean and if_false.is_boolean
    return apply_operation("where", condition, if_true, if_false, is_boolean=is_boolean)


@implement_function(np.clip)
def clip_values(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Tracer:
    lower = next(bound for bound in (a_min, min, -math.inf) if bound is not None)
    upper = next(bound for bound in (a_max, max, math.inf) if bound is not None)
    return apply_operation("clip", x, lower, upper)


@implement_function(np.astype)
def _convert_dtype(x: Tracer, dtype: Any, copy: bool = True) -> Tracer:
    """Return `x` as booleans, truncated to integer values, or unchanged, by the type `dtype`."""
    kind = np.dtype(dtype).kind
    if kind not in "biuf" or np.dtype(dtype) == np.float16:
        raise TraceError(f"the type {np.dtype(dtype)} is not supported")
    if kind == "b":
        return _convert_to_boolean(x)
    if kind in "iu" and not x.is_boolean:
        return _round_toward_zero(x)
    return Tracer(x.trace, x.node)


@implement_function(np.round, np.around)
def _round_decimals(x: Tracer, decimals: int = 0) -> Tracer:
    return apply_operation("rint", x * 10.0**decimals) / 10.0**decimals


def _apply_predicate(operation: str, a: Any, b: Any) -> Tracer:
    """Return the elementwise `operation` of `a` and `b`, marked as boolean."""
    return apply_operation(operation, a, b, is_boolean=True)


def _negate_boolean(x: Tracer) -> Tracer:
    return _apply_predicate("equal", x, 0)


def _convert_to_boolean(x: Tracer) -> Tracer:
    return x if x.is_boolean else _negate_boolean(_negate_boolean(x))


def _combine_booleans(operation: str, a: Tracer, b: Tracer) -> Tracer:
    return _apply_predicate(operation, _convert_to_boolean(a), _convert_to_boolean(b))


def _apply_arithmetic(operation: str, a: Tracer, b: Tracer) -> Tracer:
    """Apply an operation that keeps two booleans boolean. NumPy's sum of booleans is their logical or."""
    if a.is_boolean and b.is_boolean:
        return _apply_predicate("maximum" if operation == "add" else operation, a, b)
    return apply_operation(operation, a, b)


def _apply_bitwise(logical_name: str, *operands: Tracer) -> Tracer:
    if not all(operand.is_boolean for operand in operands):
        raise TypeError("the operators &, |, ^ and ~ need booleans")
    return UFUNCS[logical_name](*operands)


def _raise_to_power(base: Tracer, exponent: Tracer) -> Tracer:
    """Return base ** exponent, by multiplications and square roots if the exponent is a suitable constant."""
    value = exponent.node.scalar
    if value is None or abs(value) > MAX_UNROLLED_EXPONENT or (value % 1 and abs(value) != 0.5):
        return apply_operation("power", base, exponent)
    if value == 0:
        return apply_operation("power", base, exponent)
    factor = Tracer(
        base.trace, base.trace.broadcast(base.node, np.broadcast_shapes(base.shape, exponent.shape))
    )
    if abs(value) == 0.5:
        result = apply_operation("sqrt", factor)
    else:
        result = factor
        for bit in f"{int(abs(value)):b}"[1:]:
            result = result * result
            if bit == "1":
                result = result * factor
    return result if value > 0 else 1 / result


def _add_exponentials(a: Tracer, b: Tracer) -> Tracer:
    """Return log(exp(a) + exp(b))."""
    if a.node.scalar == 0:
        a, b = b, a
    if b.node.scalar == 0:
        return compute_softplus(a + b)
    return select_values(a < b, b, a) + compute_softplus(select_values(a < b, a - b, b - a))


def _round_down(x: Tracer) -> Tracer:
    nearest = apply_operation("rint", x)
    return nearest - (x < nearest)


def _round_toward_zero(x: Tracer) -> Tracer:
    return apply_operation("sign", x) * _round_down(abs(x))


def _get_unit_sign(x: Tracer) -> Tracer:
    """Return -1 or 1. An odd function of `x` times this has the right derivative at 0, unlike with abs(x)."""
    return select_values(x < 0, -1, 1)


def _compute_arcsinh(x: Tracer) -> Tracer:
    sign = _get_unit_sign(x)
    return sign * apply_operation("log1p", sign * x + x * x / (1 + (1 + x * x) ** 0.5))


def _compute_arctan2(y: Tracer, x: Tracer) -> Tracer:
    is_steep = abs(x) < abs(y)
    ratio = select_values(is_steep, -x, y) / select_values(is_steep, y, select_values(x == 0, 1, x))
    offset = select_values(is_steep, math.pi / 2, select_values(x < 0, math.pi, 0))
    return apply_operation("arctan", ratio) + _get_unit_sign(y) * offset


def compute_root(squares: Tracer) -> Tracer:
    """Return the square root, with the subgradient 0 at 0, as for PyTorch's norms."""
    return apply_operation("sqrt", select_values(squares == 0, 0, squares))


_PRIMITIVE_UFUNCS = (
    "subtract", "divide", "absolute", "sign", "rint", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf",
    "sin", "cos", "arctan",
)  # fmt: skip
for _name in _PRIMITIVE_UFUNCS:
    UFUNCS[_name] = functools.partial(apply_operation, _name)
for _name in ("add", "multiply", "maximum", "minimum"):
    UFUNCS[_name] = functools.partial(_apply_arithmetic, _name)
for _name in ("less", "less_equal", "equal"):
    UFUNCS[_name] = functools.partial(_apply_predicate, _name)
for _name in ("and", "or", "xor"):
    UFUNCS[f"bitwise_{_name}"] = functools.partial(_apply_bitwise, f"logical_{_name}")

_COMPOSITE_UFUNCS: dict[str, Any] = {
    "positive": lambda x: x,
    "negative": lambda x: x * -1,
    "fabs": abs,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "power": _raise_to_power,
    "float_power": _raise_to_power,
    "cbrt": lambda x: np.sign(x) * abs(x) ** (1 / 3),
    "hypot": lambda a, b: compute_root(a * a + b * b),
    "exp2": lambda x: np.exp(x * math.log(2)),
    "log2": lambda x: np.log(x) / math.log(2),
    "log10": lambda x: np.log(x) / math.log(10),
    "logaddexp": _add_exponentials,
    "expit": compute_sigmoid,
    "log_expit": lambda x: -compute_softplus(-x),
    "erfc": lambda x: 1 - apply_operation("erf", x),
    "ndtr": lambda x: 0.5 * apply_operation("erf", x * math.sqrt(0.5)) + 0.5,
    "xlogy": lambda x, y: x * np.log(select_values((x == 0) & (y == 0), 1, y)),
    "sinh": lambda x: (np.expm1(x) - np.expm1(-x)) * 0.5,
    "cosh": lambda x: (np.exp(x) + np.exp(-x)) * 0.5,
    "tan": lambda x: np.sin(x) / np.cos(x),
    "arcsin": lambda x: 2 * np.arctan(x / (1 + np.sqrt((1 - x) * (1 + x)))),
    "arccos": lambda x: 2 * np.arctan(np.sqrt((1 - x) / (1 + x))),
    "arctan2": _compute_arctan2,
    "arcsinh": _compute_arcsinh,
    "arccosh": lambda x: np.log(x + np.sqrt((x - 1) * (x + 1))),
    "arctanh": lambda x: (np.log1p(x) - np.log1p(-x)) * 0.5,
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "floor": _round_down,
    "ceil": lambda x: -_round_down(-x),
    "trunc": _round_toward_zero,
    "floor_divide": lambda a, b: _round_down(a / b),
    "remainder": lambda a, b: a - b * _round_down(a / b),
    "fmax": lambda a, b: select_values(np.isnan(a), b, select_values(np.isnan(b), a, np.maximum(a, b))),
    "fmin": lambda a, b: -np.fmax(-a, -b),
    "copysign": lambda a, b: abs(a) * _get_unit_sign(b),
    "heaviside": lambda x, at_zero: select_values(x == 0, at_zero, (x > 0) * 1.0),
    "greater": lambda a, b: b < a,
    "greater_equal": lambda a, b: b <= a,
    "not_equal": lambda a, b: _negate_boolean(a == b),
    "isnan": lambda x: _negate_boolean(_apply_predicate("equal", x, x)),
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "logical_not": _negate_boolean,
    "logical_and": functools.partial(_combine_booleans, "multiply"),
    "logical_or": functools.partial(_combine_booleans, "maximum"),
    "logical_xor": lambda a, b: _negate_boolean(_combine_booleans("equal", a, b)),
    "invert": functools.partial(_apply_bitwise, "logical_not"),
}
UFUNCS.update(_COMPOSITE_UFUNCS)
