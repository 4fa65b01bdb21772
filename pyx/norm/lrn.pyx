"""Local response normalization over any window axes, one cache block at a time.

A block's squares go into a scratch buffer that is zero-padded along each window axis. A window sum is then a few
shifted loads, with no border tests and no subtraction. minidl/kernels/lrn.py plans the blocks.
"""
from minidl.kernels.runtime cimport Kernel

from conv.columns cimport fill_zeros_inline
from runtime.pointers cimport ThreadScratch, allocate_thread_scratch, bind_input, bind_offsets, bind_output, get_scratch
from simd.vec cimport LANES, ceil_div, load, load_partial, prefetch, real, splat, store, store_partial, vec, vsqrt
from simd.vecmath cimport vexp, vlog

cdef enum:
    MAX_AXES = 3

cdef struct WindowAxis:
    Py_ssize_t stride   # in the scratch buffer
    Py_ssize_t below, above

cdef struct LrnParameters:
    real factor, beta, k

cdef struct Block:
    const real* x
    const real* dy
    real* result
    Py_ssize_t run_count, run_length
    const Py_ssize_t* array_offsets     # of each contiguous run
    const Py_ssize_t* scratch_offsets
    Py_ssize_t prefetch_offset          # to the next block, which is prefetched during the arithmetic


cdef inline vec sum_window(const real* center, WindowAxis axis) noexcept nogil:
    """Return the sum of the vectors in the window around `center` along `axis`."""
    cdef const real* values = center - axis.below * axis.stride
    cdef vec total = load(values)
    for _ in range(axis.below + axis.above):
        values += axis.stride
        total = total + load(values)
    return total


cdef inline WindowAxis mirror_window(WindowAxis axis) noexcept nogil:
    """Return `axis` with its window reflected, as the gradient needs."""
    axis.below, axis.above = axis.above, axis.below
    return axis


cdef inline void store_squares(Block block, real* squares, bint has_tail) noexcept nogil:
    """Write the squares of the block's x to the scratch buffer `squares`."""
    cdef Py_ssize_t run, vector, i
    cdef const real* x
    cdef real* target
    cdef vec value
    for run in range(block.run_count):
        x = block.x + block.array_offsets[run]
        target = squares + block.scratch_offsets[run]
        for vector in range(ceil_div(block.run_length, LANES)):
            i = vector * LANES
            value = load_partial(x + i, block.run_length - i if has_tail else LANES)
            store(target + i, value * value)


cdef inline void scale_by_power(
    Block block, const real* sums, WindowAxis axis, LrnParameters parameters, real* cross_terms, bint has_tail
) noexcept nogil:
    """Write result = (dy if given, else x) * base ** -beta, where base = k + factor * window sum of `sums`.

    Given dy, also write cross_terms = result * x / base.
    """
    cdef Py_ssize_t run, vector, start, scratch_offset, offset, remaining
    cdef vec base, inverse, power, scaled
    for run in range(block.run_count):
        start = block.array_offsets[run]
        scratch_offset = block.scratch_offsets[run]
        for vector in range(ceil_div(block.run_length, LANES)):
            offset = start + vector * LANES
            remaining = block.run_length - vector * LANES if has_tail else LANES
            prefetch(block.x + offset + block.prefetch_offset)
            prefetch(block.result + offset + block.prefetch_offset)
            base = (
                splat(parameters.k)
                + splat(parameters.factor) * sum_window(sums + scratch_offset + vector * LANES, axis)
            )
            inverse = splat(1) / base
            if parameters.beta == 0.75:
                power = vsqrt(inverse)
                power = power * vsqrt(power)
            else:
                power = vexp(splat(-parameters.beta) * vlog(base))
            if block.dy == NULL:
                store_partial(block.result + offset, load_partial(block.x + offset, remaining) * power, remaining)
                continue
            prefetch(block.dy + offset + block.prefetch_offset)
            scaled = load_partial(block.dy + offset, remaining) * power
            store_partial(block.result + offset, scaled, remaining)
            store_partial(
                cross_terms + scratch_offset + vector * LANES,
                scaled * (load_partial(block.x + offset, remaining) * inverse), remaining,
            )


cdef inline void subtract_cross_terms(
    Block block, const real* sums, WindowAxis axis, real weight, bint has_tail
) noexcept nogil:
    """Subtract `weight` * x * the window sum of `sums` from the block's result."""
    cdef Py_ssize_t run, vector, start, scratch_offset, offset, remaining
    cdef vec term
    for run in range(block.run_count):
        start = block.array_offsets[run]
        scratch_offset = block.scratch_offsets[run]
        for vector in range(ceil_div(block.run_length, LANES)):
            offset = start + vector * LANES
            remaining = block.run_length - vector * LANES if has_tail else LANES
            term = (
                splat(weight) * sum_window(sums + scratch_offset + vector * LANES, axis)
                * load_partial(block.x + offset, remaining)
            )
            store_partial(block.result + offset, load_partial(block.result + offset, remaining) - term, remaining)


cdef class LocalResponseNorm(Kernel):
    """Writes the LRN of `x` to `result` or, given `dy`, the gradient of x. `layout` is a BlockLayout."""

    cdef Block full_block
    cdef LrnParameters parameters
    cdef WindowAxis axes[MAX_AXES]
    cdef int axis_count
    cdef Py_ssize_t item_count, item_size, items_per_block, runs_per_item, inner_size, block_width, margin, scratch_size
    cdef ThreadScratch scratch

    def __init__(self, x, dy, result, layout, real factor, real beta, real k):
        cdef int i
        cdef Block* block = &self.full_block
        self.item_count = layout.item_count
        self.item_size = layout.item_size
        self.items_per_block = layout.items_per_block
        self.inner_size = layout.inner_size
        self.block_width = layout.block_width
        self.margin = layout.margin
        self.scratch_size = layout.scratch_size
        self.axis_count = min(len(layout.axes), MAX_AXES)
        for i in range(self.axis_count):
            self.axes[i].stride, self.axes[i].below, self.axes[i].above = layout.axes[i]
        self.parameters = LrnParameters(factor, beta, k)
        block.x = bind_input(self, x, self.item_count * self.item_size)
        block.dy = bind_input(self, dy, self.item_count * self.item_size)
        block.result = bind_output(self, result, self.item_count * self.item_size)
        block.array_offsets = bind_offsets(self, layout.array_offsets)
        block.scratch_offsets = bind_offsets(self, layout.scratch_offsets)
        self.runs_per_item = len(layout.array_offsets) // self.items_per_block
        block.run_length = layout.run_length
        block.prefetch_offset = (
            self.block_width if self.block_width < self.inner_size else self.items_per_block * self.item_size
        )
        self.partition_work(
            ceil_div(self.item_count, self.items_per_block) * ceil_div(self.inner_size, self.block_width),
            4 * self.item_count * self.item_size,
        )
        self.scratch = allocate_thread_scratch(
            self, (self.axis_count + 1) * (self.margin + self.scratch_size) + self.margin
        )

    cdef const real* sum_leading_axes(self, const real* values, real* buffer, bint backward) noexcept nogil:
        """Return `values` summed along every window axis but the last, whose sums are computed where they are used."""
        cdef Py_ssize_t vector_count = self.scratch_size // LANES
        cdef Py_ssize_t vector
        cdef int index
        cdef WindowAxis axis
        for index in range(self.axis_count - 1):
            axis = mirror_window(self.axes[index]) if backward else self.axes[index]
            for vector in range(vector_count):
                store(buffer + vector * LANES, sum_window(values + vector * LANES, axis))
            values = buffer
            buffer = buffer + self.margin + self.scratch_size
        return values

    cdef Block get_block(self, Py_ssize_t index) noexcept nogil:
        """Return the block of work item `index`."""
        cdef Block block = self.full_block
        cdef Py_ssize_t strip_count = ceil_div(self.inner_size, self.block_width)
        cdef Py_ssize_t item = index // strip_count * self.items_per_block
        cdef Py_ssize_t column = index % strip_count * self.block_width
        cdef Py_ssize_t start = item * self.item_size + column
        block.x += start
        block.result += start
        if block.dy != NULL:
            block.dy += start
        block.run_count = min(self.items_per_block, self.item_count - item) * self.runs_per_item
        if strip_count > 1:
            block.run_length = min(self.block_width, self.inner_size - column)
        return block

    cdef inline void normalize_block(
        self, Block block, WindowAxis axis, LrnParameters parameters, real* squares, bint has_tail
    ) noexcept nogil:
        """Compute one block. `axis` is the last window axis, and `squares` is the start of the scratch buffers."""
        cdef real* cross_terms = squares + self.scratch_size + self.margin
        cdef real* buffer = cross_terms + self.scratch_size + self.margin
        store_squares(block, squares, has_tail)
        cdef const real* sums = self.sum_leading_axes(squares, buffer, False)
        scale_by_power(block, sums, axis, parameters, cross_terms, has_tail)
        if block.dy != NULL:
            sums = self.sum_leading_axes(cross_terms, buffer, True)
            subtract_cross_terms(block, sums, mirror_window(axis), 2 * parameters.factor * parameters.beta, has_tail)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Zero the scratch buffers' padding, and compute the blocks in [begin, end)."""
        cdef real* squares = get_scratch(self.scratch, thread_index) + self.margin
        cdef WindowAxis axis = self.axes[self.axis_count - 1]
        cdef LrnParameters parameters = self.parameters
        cdef Py_ssize_t index
        cdef Block block
        fill_zeros_inline(get_scratch(self.scratch, thread_index), self.scratch.size)
        for index in range(begin, end):
            block = self.get_block(index)
            # The default size and beta get specialized loops with those as constants, for runs of whole vectors.
            if axis.below == axis.above == 2 and parameters.beta == 0.75 and block.run_length % LANES == 0:
                self.normalize_block(
                    block, WindowAxis(axis.stride, 2, 2), LrnParameters(parameters.factor, 0.75, parameters.k), squares,
                    False,
                )
            else:
                self.normalize_block(block, axis, parameters, squares, True)
