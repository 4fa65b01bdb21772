"""The graph that tracing produces. Its few operations are all that the other modules must implement.

| operation | inputs | argument |
|---|---|---|
| `input`, `constant`, `uniform` | none | a key; a float64 array; the index of the random draw |
| those in `ELEMENTWISE_OPERATIONS` | up to three, of the node's shape | |
| `reshape`, `broadcast`, `stop_gradient` | one; `broadcast` only expands axes of size 1 | |
| `transpose`, `slice` | one | the axes; a `Region` |
| `sum`, `max` | one; the reduced axes keep a size of 1 | the axes |
| `assemble` | parts, which do not overlap; other values are 0 | the `Region` of each |
| `matmul` | (batch, rows, depth) and (batch, depth, columns) | |
"""

import functools
import itertools
import math
import sys
from collections.abc import Collection, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minidl.errors import UserError
from minidl.utils.shapes import Shape

Region = tuple[range, ...]
"""The indices that a slice selects along each axis."""

# Most are NumPy's ufuncs, with 0 and 1 for booleans. Of the others, `chain(a, b)` is a * b, but 0 wherever a
# is 0; `step(a, b)` is 1 where a > b, 0.5 where a == b, and else 0; `within(x, a, b)` is a <= x <= b.
ELEMENTWISE_OPERATIONS = (
    "add", "subtract", "multiply", "divide", "power", "chain", "maximum", "minimum", "clip", "where", "less",
    "less_equal", "equal", "step", "within", "absolute", "sign", "rint", "sqrt", "exp", "expm1", "log",
    "log1p", "tanh", "sigmoid", "softplus", "erf", "sin", "cos", "arctan",
)  # fmt: skip
REDUCTIONS = ("sum", "max")
_FOLDED_OPERATIONS = ("add", "subtract", "multiply", "divide")


class TraceError(UserError):
    """A function does something that a trace cannot represent."""


@dataclass(eq=False, slots=True)
class Node:
    """One value of a trace."""

    operation: str
    inputs: tuple[Node, ...]
    shape: Shape
    argument: Any
    index: int
    """Its position in the trace, which is a topological order."""
    location: str
    """The file and the line that created it."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def signature(self) -> Hashable:
        """Everything but its inputs that determines its value."""
        return _make_signature(self.operation, self.shape, self.argument)

    @property
    def unbroadcast(self) -> Node:
        """The input of a broadcast, or else the node itself."""
        return self.inputs[0] if self.operation == "broadcast" else self

    @property
    def scalar(self) -> float | None:
        """Its value, if it is a constant that is the same everywhere."""
        source = self.unbroadcast
        return source.argument.item() if source.operation == "constant" and source.size == 1 else None

    def split_coefficient(self) -> tuple[Node, float]:
        """Return a node that broadcasts to this one's shape and a number, of which this is the product."""
        source = self.unbroadcast
        if source.operation == "multiply":
            for factor, coefficient in (source.inputs, source.inputs[::-1]):
                if coefficient.scalar is not None:
                    return factor, coefficient.scalar
        return self, 1.0


def _make_signature(operation: str, shape: Shape, argument: Any) -> Hashable:
    """Return a hashable key for a node with these fields."""
    return operation, shape, argument.tobytes() if operation == "constant" else argument


def list_ancestors(outputs: Iterable[Node], boundary: Container[Node] = ()) -> list[Node]:
    """Return `outputs` and their ancestors in topological order. The search stops at nodes in `boundary`."""
    visited = set()
    pending = list(outputs)
    while pending:
        node = pending.pop()
        if node not in visited:
            visited.add(node)
            if node not in boundary:
                pending += node.inputs
    return sorted(visited, key=lambda node: node.index)


def is_library_frame(frame: FrameType) -> bool:
    """Return whether `frame` belongs to NumPy or to this package, and so not to the traced function."""
    return frame.f_globals.get("__name__", "").startswith(("minidl.tracing", "numpy"))


def _locate_caller() -> str:
    """Return "file:line" of the innermost frame that belongs to the traced function."""
    frame = sys._getframe(1)
    while frame.f_back and is_library_frame(frame):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def make_full_region(shape: Shape) -> Region:
    """Return the region that selects all of `shape`."""
    return tuple(range(size) for size in shape)


_broadcast_shapes = functools.lru_cache(maxsize=1024)(np.broadcast_shapes)  # NumPy's is slow


def _are_overlapping(first: Region, second: Region) -> bool:
    return not any(set(a).isdisjoint(b) for a, b in zip(first, second, strict=True))


class Trace:
    """Creates nodes. It simplifies as it goes, and returns an existing node for a repeated expression."""

    def __init__(self, dtype: DTypeLike) -> None:
        self.dtype = np.dtype(dtype)
        self.draw_count = 0
        self._nodes: dict[Hashable, Node] = {}

    def add_node(self, operation: str, inputs: Sequence[Node], shape: Shape, argument: Any = None) -> Node:
        """Return the node with these fields, creating it if there is none."""
        if 0 in shape:
            raise TraceError(f"an array of shape {shape} is empty")
        key = (_make_signature(operation, shape, argument), *inputs)
        if key not in self._nodes:
            index = len(self._nodes)
            self._nodes[key] = Node(operation, tuple(inputs), shape, argument, index, _locate_caller())
        return self._nodes[key]

    def add_input(self, key: Hashable, shape: Shape) -> Node:
        """Return the node of an array that is supplied when the trace is run."""
        return self.add_node("input", (), tuple(shape), key)

    def add_constant(self, value: ArrayLike) -> Node:
        """Return the node of a copy of `value`. A uniform array becomes a broadcast scalar."""
        array = np.array(value, np.float64)
        if array.size > 1 and (array == array.flat[0]).all():
            return self.broadcast(self.add_constant(array.flat[0]), array.shape)
        return self.add_node("constant", (), array.shape, array)

    def draw_uniform(self, shape: Shape) -> Node:
        """Return new random values in (0, 1)."""
        self.draw_count += 1
        return self.add_node("uniform", (), shape, self.draw_count)

    def apply_elementwise(self, operation: str, *operands: Node) -> Node:
        """Return an elementwise operation. It is computed at the smallest shape, and then broadcast."""
        shape = _broadcast_shapes(*(operand.shape for operand in operands))
        simplified = self._simplify_elementwise(operation, operands)
        if simplified is None:
            compact_shape = _broadcast_shapes(*(operand.unbroadcast.shape for operand in operands))
            inputs = [self.broadcast(operand.unbroadcast, compact_shape) for operand in operands]
            simplified = self.add_node(operation, inputs, compact_shape)
        return self.broadcast(simplified, shape)

    def _simplify_elementwise(self, operation: str, operands: Sequence[Node]) -> Node | None:
        """Return a simpler node that broadcasts to the operation's result, or None."""
        if operation not in _FOLDED_OPERATIONS:
            return None
        left, right = operands
        if left.scalar is not None and right.scalar is not None:
            with np.errstate(all="ignore"):
                return self.add_constant(getattr(np, operation)(left.scalar, right.scalar))
        identity = 0 if operation in ("add", "subtract") else 1
        if right.scalar == identity:
            return left
        if left.scalar == identity and operation in ("add", "multiply"):
            return right
        if operation == "multiply":
            return self._move_negation_outward(left, right)
        if operation == "divide":
            return self._match_sigmoid(left, right)
        return self._merge_slices(left, right) if operation == "add" else None

    def _move_negation_outward(self, left: Node, right: Node) -> Node | None:
        """Rewrite (-a) * b as -(a * b), which is exact, so that negations cancel or join a constant."""
        for negation, other in ((left, right), (right, left)):
            factor, coefficient = negation.split_coefficient()
            if coefficient == -1 and other.scalar is not None:
                return self.apply_elementwise("multiply", factor, self.add_constant(-other.scalar))
            if coefficient == -1:
                product = self.apply_elementwise("multiply", factor, other)
                return self.apply_elementwise("multiply", product, self.add_constant(-1))
            if coefficient != 1 and other.scalar == -1:
                return self.apply_elementwise("multiply", factor, self.add_constant(-coefficient))
        return None

    def _match_sigmoid(self, numerator: Node, denominator: Node) -> Node | None:
        """Rewrite a / (1 + exp(b)) as a * sigmoid(-b), whose derivative is cheaper and cannot overflow."""
        terms = denominator.inputs if denominator.operation == "add" else ()
        for constant, exponential in itertools.permutations(terms, 2):
            if constant.scalar == 1 and exponential.operation == "exp":
                logit = self.apply_elementwise("multiply", exponential.inputs[0], self.add_constant(-1))
                return self.apply_elementwise("multiply", numerator, self.apply_elementwise("sigmoid", logit))
        return None

    def _merge_slices(self, left: Node, right: Node) -> Node | None:
        """Rewrite the sum of the gradients of disjoint slices as one array with all their parts."""
        if not (left.operation == right.operation == "assemble" and left.shape == right.shape):
            return None
        if any(_are_overlapping(a, b) for a in left.argument for b in right.argument):
            return None
        return self.assemble(left.inputs + right.inputs, left.argument + right.argument, left.shape)

    def reshape(self, x: Node, shape: Shape) -> Node:
        """Return `x` with a `shape` of the same size."""
        if x.operation == "reshape":
            x = x.inputs[0]
        if x.shape == shape:
            return x
        if x.operation == "constant":
            return self.add_constant(x.argument.reshape(shape))
        if x.operation == "broadcast" and x.unbroadcast.size == 1:
            return self.broadcast(self.reshape(x.unbroadcast, ()), shape)
        return self.add_node("reshape", [x], shape)

    def broadcast(self, x: Node, shape: Shape) -> Node:
        """Return `x` broadcast to `shape`, by NumPy's rules."""
        if x.shape == shape:
            return x
        if _broadcast_shapes(x.shape, shape) != shape:
            raise TraceError(f"cannot broadcast the shape {x.shape} to {shape}")
        x = x.unbroadcast
        x = self.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
        return x if x.shape == shape else self.add_node("broadcast", [x], shape)

    def transpose(self, x: Node, axes: Sequence[int]) -> Node:
        """Return `x` with its axes in the order `axes`."""
        if x.operation == "transpose":
            axes = [x.argument[axis] for axis in axes]
            x = x.inputs[0]
        shape = tuple(x.shape[axis] for axis in axes)
        moved_axes = [axis for axis in axes if x.shape[axis] > 1]
        if moved_axes == sorted(moved_axes):
            return self.reshape(x, shape)
        return self.add_node("transpose", [x], shape, tuple(axes))

    def take_region(self, x: Node, region: Region) -> Node:
        """Return a slice of `x`."""
        if region == make_full_region(x.shape):
            return x
        return self.add_node("slice", [x], tuple(map(len, region)), region)

    def assemble(self, parts: Sequence[Node], regions: Sequence[Region], shape: Shape) -> Node:
        """Return an array of `shape` with each of `parts` in its region, and 0 elsewhere."""
        if regions[0] == make_full_region(shape):
            return parts[0]
        return self.add_node("assemble", parts, shape, tuple(regions))

    def reduce(self, operation: str, x: Node, axes: Collection[int]) -> Node:
        """Return the "sum" or the "max" of `x` over the non-negative `axes`, which keep a size of 1."""
        axes = tuple(axis for axis in sorted(axes) if x.shape[axis] > 1)
        if not axes:
            return x
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return self.add_node(operation, [x], shape, axes)

    def multiply_matrices(self, a: Node, b: Node) -> Node:
        """Return the product of `a` (batch, rows, depth) and `b` (batch, depth, columns)."""
        return self.add_node("matmul", [a, b], (*a.shape[:2], b.shape[2]))
