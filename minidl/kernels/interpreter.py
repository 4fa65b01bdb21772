"""The kernels of traced functions: elementwise programs on strided arrays, matrix products, random numbers.

The operands of a program correspond in row-major order, whatever their shapes. This module finds one loop
nest in which each of them has constant strides.
"""

import itertools
import math
from typing import Literal, NamedTuple

import numpy as np

from minidl.kernels.dense import compute_dense_backward
from minidl.kernels.dispatch import load_kernel_module
from minidl.kernels.fusion import Epilogue, Prologue
from minidl.kernels.memory import allocate_array

Role = Literal["input", "output", "sum", "max"]

# A block spans two axes. If they have fewer values than this, its overhead exceeds the cost of gathering.
MIN_BLOCK_SIZE = 128
MAX_GATHERED_COLUMNS = 1024  # a longer row would not fit one block, and be gathered again for each


class Operand(NamedTuple):
    """An array that a program reads or writes. Operand i is register i."""

    array: np.ndarray
    """Any strided view. For a sum or a maximum, a contiguous array broadcast over the reduced axes."""
    role: Role
    is_per_row: bool = False
    """Whether it has one value for each row, instead of one for each value."""


class Instruction(NamedTuple):
    """An operation of pyx/tracing/instructions.pxi on numbered registers."""

    operation: str
    target: int
    sources: tuple[int, ...]
    is_per_row: bool = False


def run_program(instructions: list[Instruction], operands: list[Operand], row_size: int = 1) -> None:
    """Run `instructions` on all values of `operands`. Row reductions cover `row_size` consecutive values."""
    boundaries = {1, row_size}
    views: list[Operand] = []
    deferred_outputs = []
    for operand in operands:
        view = _expand_rows(operand, row_size)
        if not _is_divisor_chain(boundaries | _find_boundaries(view)):
            # No loop nest suits it and the others, as for a transposed (2, 3) beside a transposed (3, 2).
            temporary = allocate_array(operand.array.shape, operand.array.dtype)
            if operand.role == "input":
                copy_array(operand.array, temporary)
            else:
                deferred_outputs.append((temporary, operand))
                instructions = _replace_accumulation(instructions, len(views), operand.role)
            role: Role = "input" if operand.role == "input" else "output"
            operand = Operand(temporary, role, operand.is_per_row)
            view = _expand_rows(operand, row_size)
        boundaries |= _find_boundaries(view)
        views.append(operand._replace(array=view))

    sizes = [outer // inner for inner, outer in itertools.pairwise(sorted(boundaries))]
    shape = (1, *reversed(sizes or [1]))
    views = [view._replace(array=view.array.reshape(shape, copy=False)) for view in views]
    _launch_interpreter(instructions, views, _choose_column_axis(shape, views, row_size))
    for temporary, operand in deferred_outputs:
        copy_array(temporary, operand.array, operand.role)


def copy_array(source: np.ndarray, target: np.ndarray, role: Role = "output") -> np.ndarray:
    """Copy or reduce `source` into `target`, which has the same size, and return `target`."""
    run_program([create_store(0, 1, role)], [Operand(target, role), Operand(source, "input")])
    return target


def create_store(target: int, source: int, role: Role, is_per_row: bool = False) -> Instruction:
    """Return the instruction that copies or accumulates the register `source` into an output's register."""
    if role == "output":
        return Instruction("copy", target, (source,), is_per_row)
    return Instruction("add" if role == "sum" else "maximum", target, (source, target))


def _replace_accumulation(instructions: list[Instruction], register: int, role: Role) -> list[Instruction]:
    """Return `instructions` with any accumulation into `register` replaced by a store of the new term."""
    if role == "output":
        return instructions
    replaced = []
    for instruction in instructions:
        if instruction.target == register:
            operation = (
                instruction.operation.removesuffix("_add") if len(instruction.sources) == 3 else "copy"
            )
            instruction = Instruction(operation, register, instruction.sources[:-1])
        replaced.append(instruction)
    return replaced


def _expand_rows(operand: Operand, row_size: int) -> np.ndarray:
    """Return a view of `operand` with one value for each value of the program."""
    if not operand.is_per_row:
        return operand.array
    return np.broadcast_to(operand.array[..., None], (*operand.array.shape, row_size))


def _find_boundaries(array: np.ndarray) -> set[int]:
    """Return the size of `array`, and each run length at which its row-major order changes stride."""
    boundaries = {array.size}
    run_length = 1
    continuing_stride = None
    for size, stride in zip(array.shape[::-1], array.strides[::-1], strict=True):
        if size > 1:
            if stride != continuing_stride:
                boundaries.add(run_length)
            continuing_stride = stride * size
            run_length *= size
    return boundaries


def _is_divisor_chain(boundaries: set[int]) -> bool:
    return all(outer % inner == 0 for inner, outer in itertools.pairwise(sorted(boundaries)))


def _choose_column_axis(shape: tuple[int, ...], operands: list[Operand], row_size: int) -> int:
    """Return the first of the trailing axes that form a block's columns. The previous axis is its rows."""
    axis = len(shape) - 1
    if row_size > 1:
        while math.prod(shape[axis:]) < row_size:
            axis -= 1
        return axis
    while axis > 2 and math.prod(shape[axis - 1 :]) <= MAX_GATHERED_COLUMNS:
        # An operand that does not change along the new row axis is gathered only once for all those rows.
        is_gather_amortized = all(
            strides[axis - 1] == strides[axis] * shape[axis] or strides[axis - 2] == 0
            for strides in (operand.array.strides for operand in operands)
        )
        if not is_gather_amortized and math.prod(shape[axis - 1 :]) >= MIN_BLOCK_SIZE:
            break
        axis -= 1
    return axis


def _launch_interpreter(instructions: list[Instruction], operands: list[Operand], column_axis: int) -> None:
    module = load_kernel_module("interpreter", operands[0].array.dtype)
    table = np.zeros((len(instructions), 6), np.int32)
    for row, (operation, target, sources, is_per_row) in zip(table, instructions, strict=True):
        padded_sources = (*sources, sources[0], sources[0])[:3]  # so that an unused source is readable too
        row[:] = module.OPCODE_NAMES.index(operation), is_per_row, target, *padded_sources
    module.Interpreter(table, operands, column_axis).launch()


def make_contiguous(array: np.ndarray) -> np.ndarray:
    """Return `array` if it is C-contiguous, or else a copy."""
    if array.flags.c_contiguous:
        return array
    return copy_array(array, allocate_array(array.shape, array.dtype))


def multiply_matrices(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """Write `a` (batch, rows, depth) times `b` (batch, depth, columns), of any strides, to `out`."""
    if len(a) == 1 and b.flags.c_contiguous and a.flags.c_contiguous:
        # Unlike `dense`, this does not cache the packed `b`, which need not be a weight.
        load_kernel_module("operators", a.dtype).Dense(
            a[0], b[0], False, None, None, Epilogue(out[0])
        ).launch()
    elif len(a) == 1 and b.flags.c_contiguous and a.mT.flags.c_contiguous:
        compute_dense_backward(Prologue(a[0].T), Prologue(b[0]), out[0], out[0], None)
    elif len(a) == 1 and b.mT.flags.c_contiguous and a.flags.c_contiguous:
        compute_dense_backward(Prologue(out[0]), Prologue(a[0]), b[0].T, None, Epilogue(out[0]))
    else:
        if b.itemsize not in b.strides[1:]:
            b = make_contiguous(b)
        load_kernel_module("interpreter", a.dtype).BatchedGemm(a, b, out).launch()


def convert_to_float64(source: np.ndarray, target: np.ndarray) -> None:
    """Copy `source` into the float64 array `target`, which has the same size."""
    load_kernel_module("interpreter", source.dtype).ConvertToFloat64(source, target).launch()


def fill_uniform(out: np.ndarray, counters: np.ndarray, layer_index: int, draw_index: int) -> None:
    """Fill `out` (N, ...) from U(0, 1). The int64 `counters` are the seed, the step and the first sample."""
    module = load_kernel_module("interpreter", out.dtype)
    module.Uniform(np.atleast_1d(out), counters, layer_index, draw_index).launch()
