"""Counts values between sorted edges, and computes their minimum, maximum, sum and sum of squares, in one pass.

A value's slot is the number of edges at or below it. Vector code maps each value to a cell of a grid that is uniform
either in the values or in their bit patterns. A table gives the cell's first slot, and a comparison with the cell's
edges gives the exact slot. Uniform edges need neither, unless a value is within rounding error of an edge.
"""
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_GetBuffer
from libc.math cimport INFINITY, NAN
from libc.stdint cimport int32_t, int64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from minidl.kernels.runtime cimport Kernel

from simd.vec cimport (
    LANES, blend, ceil_div, count_true, equal, from_bits, integer, ivec, less, less_equal, load, prefetch, real,
    round_up, splat, splat_int, store, store_int, sum_lanes, to_bits, to_int, to_real, vec, vmax, vmin,
)

import numpy as np

cdef enum:
    BLOCK_SIZE = 512        # values per work item
    ACCUMULATOR_COUNT = 32  # independent float64 sums, which the compiler vectorizes
    UNROLL = 16
    COUNTER_COPIES = 2      # so that consecutive equal values do not serialize on one counter
    COUNTS_PER_LINE = 8     # in a cache line

cdef struct BinGrid:
    real low, high          # values are clamped to these first
    real scale              # cells per unit, or 0 for a grid over the bit patterns
    int shift               # the low bits that such a grid ignores
    integer first_cell, nan_cell
    Py_ssize_t search_step  # the first step size of the binary search within a cell
    real tolerance          # the edges' largest deviation from uniform, in bins
    real bins_per_unit
    Py_ssize_t slot_count
    const int32_t* first_slots
    const real* edges       # followed by NaNs, which compare false with every value

cdef struct Statistics:
    real minimum[ACCUMULATOR_COUNT]
    real maximum[ACCUMULATOR_COUNT]
    double totals[ACCUMULATOR_COUNT]
    double squares[ACCUMULATOR_COUNT]


cdef inline ivec compute_cells(vec value, BinGrid grid) noexcept nogil:
    """Return the index into first_slots of each lane of `value`. NaN has its own cell."""
    cdef vec clamped = vmin(vmax(value, splat(grid.low)), splat(grid.high))
    cdef ivec bits, sign, cell
    if grid.scale:
        cell = to_int((clamped - splat(grid.low)) * splat(grid.scale))
    else:
        # Convert sign-magnitude to two's complement, which has the same order as the values.
        bits = to_bits(clamped)
        sign = bits >> <int>(8 * sizeof(real) - 1)
        bits = ((bits & ~to_bits(splat(-0.0))) ^ sign) - sign
        cell = (bits >> grid.shift) - splat_int(grid.first_cell)
    return to_bits(blend(equal(value, value), from_bits(cell), from_bits(splat_int(grid.nan_cell))))


cdef inline bint compute_uniform_slots(const real* values, BinGrid grid, integer* slots) noexcept nogil:
    """Write the slots of a block, assuming uniform edges. Returns False if any value is too near an edge to be sure."""
    cdef vec max_distance = splat(0)
    cdef vec value, position, center_distance
    cdef Py_ssize_t vector
    cdef ivec slot
    for vector in range(BLOCK_SIZE // LANES):
        value = load(values + vector * LANES)
        position = vmax((value - splat(grid.low)) * splat(grid.bins_per_unit), splat(-0.5)) + splat(1)
        position = blend(
            equal(value, value), vmin(position, splat(grid.slot_count - 1.5)), splat(grid.slot_count - 0.5)
        )
        slot = to_int(position)
        store_int(slots + vector * LANES, slot)
        center_distance = position - to_real(slot) - splat(0.5)
        max_distance = vmax(max_distance, from_bits(to_bits(center_distance) & ~to_bits(splat(-0.0))))
    return sum_lanes(blend(less(max_distance, splat(0.5 - grid.tolerance)), splat(0), splat(1))) == 0


cdef inline void update_statistics(const real* values, Statistics* statistics) noexcept nogil:
    """Add a block of `values` to `statistics`, ignoring NaN."""
    cdef real numbers[BLOCK_SIZE]
    cdef vec minimum = load(statistics.minimum)
    cdef vec maximum = load(statistics.maximum)
    cdef vec value
    cdef double number, total, squares
    cdef Py_ssize_t vector, i
    for vector in range(BLOCK_SIZE // LANES):
        value = load(values + vector * LANES)
        minimum = vmin(value, minimum)
        maximum = vmax(value, maximum)
        store(numbers + vector * LANES, blend(equal(value, value), value, splat(0)))
    store(statistics.minimum, minimum)
    store(statistics.maximum, maximum)
    for i in range(ACCUMULATOR_COUNT):
        total = statistics.totals[i]
        squares = statistics.squares[i]
        for vector in range(BLOCK_SIZE // ACCUMULATOR_COUNT):
            number = numbers[vector * ACCUMULATOR_COUNT + i]
            total = total + number
            squares = squares + number * number
        statistics.totals[i] = total
        statistics.squares[i] = squares


cdef inline Py_ssize_t search_slot(real value, integer cell, BinGrid grid, Py_ssize_t search_step) noexcept nogil:
    """Return the exact slot of `value`, which lies in `cell`."""
    cdef Py_ssize_t slot = grid.first_slots[cell]
    if search_step == 1:
        return slot + (value >= grid.edges[slot])
    while 2 * search_step > LANES:
        slot += search_step * (value >= grid.edges[slot + search_step - 1])
        search_step >>= 1
    return slot + count_true(less_equal(load(grid.edges + slot), splat(value)))


cdef inline void increment_counts(
    const real* values, const integer* cells, BinGrid grid, int search_step, int64_t* counts
) noexcept nogil:
    """Count a block of `values`, whose `cells` are known. With a `search_step` of 0, the cells are the slots."""
    cdef Py_ssize_t chunk, i, index, slot
    for chunk in range(BLOCK_SIZE // UNROLL):
        prefetch(values + chunk * UNROLL + 4 * BLOCK_SIZE)
        for i in range(UNROLL):
            index = chunk * UNROLL + i
            slot = search_slot(values[index], cells[index], grid, search_step) if search_step else cells[index]
            counts[slot * COUNTER_COPIES + i % COUNTER_COPIES] += 1


cdef inline void count_block(const real* values, BinGrid grid, int64_t* counts) noexcept nogil:
    """Add a block of `values` to `counts` (slots, COUNTER_COPIES), with the fastest exact method."""
    cdef integer cells[BLOCK_SIZE]
    cdef Py_ssize_t vector
    if grid.tolerance < 0.5 and compute_uniform_slots(values, grid, cells):
        increment_counts(values, cells, grid, 0, counts)
        return
    for vector in range(BLOCK_SIZE // LANES):
        store_int(cells + vector * LANES, compute_cells(load(values + vector * LANES), grid))
    if grid.search_step == 1:
        increment_counts(values, cells, grid, 1, counts)
    elif 2 * grid.search_step <= LANES:
        increment_counts(values, cells, grid, 2, counts)
    else:
        increment_counts(values, cells, grid, grid.search_step, counts)


cdef void gather_block(const Py_buffer* view, Py_ssize_t start, Py_ssize_t count, real* block) noexcept nogil:
    """Copy `count` values of a strided array to `block`, from the flat index `start` on."""
    cdef Py_ssize_t axis, index, i, run_length, length, stride
    cdef const char* source
    while count:
        source = <const char*>view.buf
        index = start
        run_length = 1
        stride = 0
        for axis in reversed(range(view.ndim)):
            length = view.shape[axis]
            if axis == view.ndim - 1:
                run_length = min(count, length - index % length)
                stride = view.strides[axis]
            source += index % length * view.strides[axis]
            index //= length
        for i in range(run_length):
            memcpy(block + i, source + i * stride, sizeof(real))
        block = block + run_length
        start = start + run_length
        count = count - run_length


cdef class BinLookup:
    """The BinGrid for a LookupTables of minidl/kernels/histogram.py, which it keeps alive."""

    cdef BinGrid grid
    cdef object tables

    def __init__(self, tables):
        self.tables = tables
        self.grid = BinGrid(
            tables.grid.low, tables.grid.high, tables.grid.scale, tables.grid.shift, tables.first_cell,
            len(tables.first_slots) - 1, tables.search_step, tables.tolerance, tables.bins_per_unit,
            tables.first_slots.max() + 1, <int32_t*>get_data_pointer(tables.first_slots),
            <real*>get_data_pointer(tables.edges),
        )


cdef void* get_data_pointer(array) except NULL:
    """Return the address of a contiguous array's data."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, 0)
    cdef void* data = view.buf
    PyBuffer_Release(&view)
    return data


cdef class HistogramCount(Kernel):
    """After a launch, `counts` holds every slot, and `statistics` the minimum, maximum, sum and sum of squares."""

    cdef Py_buffer view
    cdef bint is_contiguous
    cdef BinLookup lookup
    cdef Py_ssize_t size, stride
    cdef Statistics* thread_statistics
    cdef int64_t* partial_counts
    cdef int64_t* total_counts
    cdef readonly object counts
    cdef readonly (double, double, double, double) statistics

    def __init__(self, x, BinLookup lookup not None):
        PyObject_GetBuffer(x, &self.view, PyBUF_STRIDES)
        if self.view.itemsize != sizeof(real):
            raise ValueError(f"this variant expected {sizeof(real)}-byte floats, got {x.dtype}")
        self.lookup = lookup
        self.size = self.view.len // sizeof(real)
        self.is_contiguous = PyBuffer_IsContiguous(&self.view, b"A") and <size_t>self.view.buf % sizeof(real) == 0
        self.partition_work(ceil_div(self.size, BLOCK_SIZE), 3 * self.size)
        self.stride = round_up(lookup.grid.slot_count * COUNTER_COPIES, COUNTS_PER_LINE) + COUNTS_PER_LINE
        self.counts = np.empty(lookup.grid.slot_count, np.int64)
        self.total_counts = <int64_t*>get_data_pointer(self.counts)
        self.partial_counts = <int64_t*>calloc(self.thread_count, self.stride * sizeof(int64_t) + sizeof(Statistics))
        if self.partial_counts == NULL:
            raise MemoryError
        self.thread_statistics = <Statistics*>(self.partial_counts + self.thread_count * self.stride)

    def __dealloc__(self):
        PyBuffer_Release(&self.view)
        free(self.partial_counts)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Count the blocks in [begin, end) into this thread's counters."""
        cdef BinGrid grid = self.lookup.grid
        cdef int64_t* counts = self.partial_counts + thread_index * self.stride
        cdef real block[BLOCK_SIZE]
        cdef const real* values
        cdef Py_ssize_t item, i, count
        cdef Statistics statistics
        for i in range(ACCUMULATOR_COUNT):
            statistics.minimum[i] = INFINITY
            statistics.maximum[i] = -INFINITY
            statistics.totals[i] = 0
            statistics.squares[i] = 0
        for item in range(begin, end):
            count = min(<Py_ssize_t>BLOCK_SIZE, self.size - item * BLOCK_SIZE)
            values = block
            if not self.is_contiguous:
                gather_block(&self.view, item * BLOCK_SIZE, count, block)
            elif count < BLOCK_SIZE:
                memcpy(block, <const real*>self.view.buf + item * BLOCK_SIZE, count * sizeof(real))
            else:
                values = <const real*>self.view.buf + item * BLOCK_SIZE
            for i in range(count, BLOCK_SIZE):  # pad the last block with NaN, and subtract that from the NaN slot
                block[i] = NAN
            counts[(grid.slot_count - 1) * COUNTER_COPIES] -= BLOCK_SIZE - count
            update_statistics(values, &statistics)
            count_block(values, grid, counts)
        self.thread_statistics[thread_index] = statistics

    cdef void reduce_partials(self) noexcept nogil:
        """Combine the threads' counts and statistics."""
        cdef double minimum = INFINITY
        cdef double maximum = -INFINITY
        cdef double total = 0
        cdef double squares = 0
        cdef Py_ssize_t slot_count = self.lookup.grid.slot_count
        cdef Py_ssize_t thread_index, slot, i
        cdef int64_t* counts = self.total_counts
        cdef const int64_t* partial
        for slot in range(slot_count):
            counts[slot] = 0
        for thread_index in range(self.thread_count):
            partial = self.partial_counts + thread_index * self.stride
            for slot in range(slot_count):
                for i in range(COUNTER_COPIES):
                    counts[slot] += partial[slot * COUNTER_COPIES + i]
            for i in range(ACCUMULATOR_COUNT):
                minimum = min(minimum, self.thread_statistics[thread_index].minimum[i])
                maximum = max(maximum, self.thread_statistics[thread_index].maximum[i])
                total += self.thread_statistics[thread_index].totals[i]
                squares += self.thread_statistics[thread_index].squares[i]
        self.statistics = minimum, maximum, total, squares
