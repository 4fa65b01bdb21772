"""Arithmetic on block arguments, such as `$filters * 4`. The syntax tree is interpreted, and never run."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from minidl.config.messages import format_value

ARGUMENT_PATTERN = re.compile(r"\$(\w+)")
# Any other character makes a string literal text. The quantifiers are possessive, so matching is linear.
_EXPRESSION_PATTERN = re.compile(r"(?:\$\w++|\d[eE]|[\d\s.+\-*/%()<>=!])++")

MAX_LENGTH = 200  # characters, which bounds the depth of the syntax tree
MAX_MAGNITUDE = 2**53  # of each intermediate result, so that nested blocks cannot grow integers without bound

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, exponent: float(base) ** exponent,  # a float overflows instead of growing
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_SYNTAX_HINT = "expected numbers and arguments with + - * / // % ** and parentheses, or one comparison"


def is_expression(text: str) -> bool:
    """Return whether `text` consists of arguments, numbers and operators, with at least one argument."""
    return bool(ARGUMENT_PATTERN.search(text) and _EXPRESSION_PATTERN.fullmatch(text))


def substitute_numbers(text: str, arguments: Mapping[str, Any]) -> str:
    """Return `text` with each `$NAME` replaced by its value. Raise ValueError if that is not a number."""

    def format_argument(match: re.Match[str]) -> str:
        value = arguments[match[1]]
        if type(value) not in (int, float):
            raise ValueError(f"{match[0]} must be a number, not {format_value(value)}")
        return f"({value!r})"

    return ARGUMENT_PATTERN.sub(format_argument, text)


def evaluate_expression(text: str, arguments: Mapping[str, Any]) -> int | float | bool:
    """Return the value of `text`, or raise ValueError. A result with no fractional part is an integer."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"it has {len(text):,} characters, and the limit is {MAX_LENGTH}")
    try:
        tree = ast.parse(substitute_numbers(text, arguments).strip(), mode="eval")
        value = _evaluate_node(tree.body)
    except SyntaxError:
        raise ValueError(_SYNTAX_HINT) from None
    except ZeroDivisionError:
        raise ValueError("it divides by zero") from None
    except OverflowError:
        raise ValueError(f"a result is not a real number within ±{MAX_MAGNITUDE:.0e}") from None
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _evaluate_node(node: ast.expr) -> Any:
    """Return the value of `node`. Raise ValueError for other syntax, or OverflowError if too large."""
    match node:
        case ast.Constant(int() | float() as value):
            pass
        case ast.UnaryOp(operation, operand) if type(operation) in OPERATORS:
            value = OPERATORS[type(operation)](_evaluate_node(operand))
        case ast.BinOp(left, operation, right) | ast.Compare(left, [operation], [right]) if (
            type(operation) in OPERATORS
        ):
            value = OPERATORS[type(operation)](_evaluate_node(left), _evaluate_node(right))
        case _:
            raise ValueError(_SYNTAX_HINT)
    if isinstance(value, complex) or abs(value) > MAX_MAGNITUDE:
        raise OverflowError
    return value
