"""The matrix products of a tracer. Each is a contraction of labeled axes, which becomes one batched GEMM."""

import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from minidl.tracing.graph import TraceError
from minidl.tracing.tracer import UFUNCS, Tracer, convert_operands, implement_function


class Factor(NamedTuple):
    """An operand of a contraction, with a distinct label for each axis."""

    values: Tracer
    labels: Sequence[Hashable]

    def get_size(self, label: Hashable) -> int:
        return self.values.shape[self.labels.index(label)]

    def keep_labels(self, labels: Collection[Hashable]) -> Factor:
        """Return the sum over the axes whose label is not in `labels`."""
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in labels)
        return Factor(self.values.sum(axes), [label for label in self.labels if label in labels])

    def group_axes(self, *groups: Sequence[Hashable]) -> Tracer:
        """Return the values with one axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group]
        return self.values.transpose(order).reshape(
            [math.prod(map(self.get_size, group)) for group in groups]
        )


def _drop_broadcast_axes(factor: Factor, other: Factor) -> Factor:
    """Return `factor` without the axes of size 1 that broadcast against `other`."""
    labels = []
    for label in factor.labels:
        sizes = (factor.get_size(label), other.get_size(label)) if label in other.labels else None
        if sizes and sizes[0] != sizes[1] and 1 not in sizes:
            raise ValueError(f"cannot multiply the shapes {factor.values.shape} and {other.values.shape}")
        if not sizes or sizes[0] >= sizes[1]:
            labels.append(label)
    return factor.keep_labels(labels)


def _contract_pair(left: Factor, right: Factor, kept_labels: Collection[Hashable]) -> Factor:
    """Return the product of two factors, summed over the labels that are not in `kept_labels`."""
    left, right = _drop_broadcast_axes(left, right), _drop_broadcast_axes(right, left)
    left = left.keep_labels({*right.labels, *kept_labels})
    right = right.keep_labels({*left.labels, *kept_labels})
    batch = [label for label in left.labels if label in right.labels and label in kept_labels]
    depth = [label for label in left.labels if label not in kept_labels]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    a = left.group_axes(batch, rows, depth)
    b = right.group_axes(batch, depth, columns)
    if not depth:
        product = a * b
    elif rows or columns:
        product = Tracer(a.trace, a.trace.multiply_matrices(a.node, b.node))
    else:
        product = (a * b.mT).sum(-1)
    shape = [*map(left.get_size, batch + rows), *map(right.get_size, columns)]
    return Factor(product.reshape(shape), batch + rows + columns)


def _contract_factors(factors: Sequence[Factor], output_labels: Sequence[Hashable]) -> Tracer:
    """Multiply `factors` from left to right, and return the result with the axes `output_labels`."""
    if all(factor.values.is_boolean for factor in factors):
        raise TraceError("a product of boolean arrays is not supported; convert one with astype(float)")
    result = factors[0]
    for index, factor in enumerate(factors[1:], 2):
        later_labels = [label for later_factor in factors[index:] for label in later_factor.labels]
        result = _contract_pair(result, factor, {*output_labels, *later_labels})
    return result.keep_labels(output_labels).group_axes(*([label] for label in output_labels))


def _expand_subscripts(subscripts: str, rank: int) -> list[Hashable]:
    """Return `rank` labels: the letters, and negative integers for the axes of an ellipsis."""
    leading, ellipsis, trailing = subscripts.partition("...")
    omitted_count = rank - len(leading) - len(trailing) if ellipsis else 0
    labels: list[Hashable] = [*leading, *range(-omitted_count, 0), *trailing]
    if len(labels) != rank or not all(letter.isalpha() for letter in leading + trailing):
        raise ValueError(f"the subscripts {subscripts!r} do not describe {rank} axes")
    if len(set(labels)) < rank:
        raise TraceError(f"a repeated subscript, as in {subscripts!r}, is not supported")
    return labels


@implement_function(np.einsum)
def compute_einsum(subscripts: str, *operands: Any, optimize: Any = False) -> Tracer:
    input_text, arrow, output_text = subscripts.replace(" ", "").partition("->")
    factors = [
        Factor(values, _expand_subscripts(text, values.ndim))
        for text, values in zip(input_text.split(","), convert_operands(*operands), strict=True)
    ]
    if not arrow:
        letters = sorted(filter(str.isalpha, input_text))
        output_text = "..." + "".join(letter for letter in letters if letters.count(letter) == 1)
    ellipsis_rank = len({label for factor in factors for label in factor.labels if isinstance(label, int)})
    output_rank = len(output_text.replace("...", "")) + ellipsis_rank
    return _contract_factors(factors, _expand_subscripts(output_text, output_rank))


@implement_function(np.tensordot)
def _compute_tensordot(a: Any, b: Any, axes: Any = 2) -> Tracer:
    a, b = convert_operands(a, b)
    if isinstance(axes, int):
        axes = (range(a.ndim - axes, a.ndim), range(axes))
    left_axes = normalize_axis_tuple(axes[0], a.ndim)
    right_labels = list(range(a.ndim, a.ndim + b.ndim))
    for left_axis, right_axis in zip(left_axes, normalize_axis_tuple(axes[1], b.ndim), strict=True):
        _require_equal_depths(a, left_axis, b, right_axis)
        right_labels[right_axis] = left_axis
    output_labels = [label for label in (*range(a.ndim), *right_labels) if label not in left_axes]
    return _contract_factors([Factor(a, range(a.ndim)), Factor(b, right_labels)], output_labels)


def _require_equal_depths(a: Tracer, a_axis: int, b: Tracer, b_axis: int) -> None:
    if a.shape[a_axis] != b.shape[b_axis]:
        raise ValueError(f"cannot multiply the shapes {a.shape} and {b.shape}")


def _compute_matmul(a: Tracer, b: Tracer) -> Tracer:
    _require_equal_depths(a, -1, b, -min(b.ndim, 2))
    rows = "i" if a.ndim > 1 else ""
    columns = "j" if b.ndim > 1 else ""
    return compute_einsum(f"...{rows}k,...k{columns}->...{rows}{columns}", a, b)


@implement_function(np.dot)
def _compute_dot(a: Any, b: Any) -> Tracer:
    if np.ndim(a) == 0 or np.ndim(b) == 0:
        return a * b
    return _compute_tensordot(a, b, (-1, -min(np.ndim(b), 2)))


@implement_function(np.inner)
def _compute_inner(a: Any, b: Any) -> Tracer:
    return _compute_tensordot(a, b, (-1, -1))


@implement_function(np.outer)
def _compute_outer(a: Any, b: Any) -> Any:
    return np.ravel(a)[:, None] * np.ravel(b)


UFUNCS["matmul"] = _compute_matmul
UFUNCS["vecdot"] = lambda a, b, axis=-1: (np.moveaxis(a, axis, -1) * np.moveaxis(b, axis, -1)).sum(-1)
