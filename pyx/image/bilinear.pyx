"""Separable resampling of channels-last images: bilinear interpolation and, with transposed taps, its gradient.

Each output row is interpolated vertically into scratch, then horizontally. Nothing is scattered, so no two threads
write the same output, and the result does not depend on the thread count.
"""
from minidl.kernels.runtime cimport Kernel

from runtime.pointers cimport (
    ThreadScratch, allocate_thread_scratch, bind_input, bind_integers, bind_offsets, bind_output, get_scratch,
)
from simd.vec cimport (
    LANES, blend, ceil_div, equal, integer, load, load_int, load_partial, permute, prefetch, real, splat, store_fence,
    store_nontemporal, store_partial, vec,
)

lane_count = LANES

cdef enum:
    CACHE_LINE_VALUES = 16
    MAX_CACHED_BYTES = 24 << 20     # a larger result cannot stay cached, so its stores bypass the cache

cdef struct Taps:
    const Py_ssize_t* starts        # output i sums the taps in [starts[i], starts[i + 1])
    const Py_ssize_t* sources
    const real* weights
    const integer* source_lanes     # NULL unless pixels are narrower than a vector


cdef Taps bind_taps(Kernel kernel, taps) except *:
    """Bind the arrays of a Taps from minidl/kernels/bilinear.py."""
    cdef Py_ssize_t size = taps.weights.size
    return Taps(
        bind_offsets(kernel, taps.starts), bind_offsets(kernel, taps.sources), bind_input(kernel, taps.weights, size),
        bind_integers(kernel, taps.source_lanes, size),
    )


cdef inline void store_output(real* target, vec value, Py_ssize_t remaining, bint is_nontemporal) noexcept nogil:
    """Store up to `remaining` lanes of `value`. A non-temporal store always writes the whole vector."""
    if is_nontemporal:
        store_nontemporal(target, value)
    else:
        store_partial(target, value, remaining)


cdef inline void interpolate(
    const real* values, Taps taps, Py_ssize_t index, real* target, Py_ssize_t length, bint is_nontemporal
) noexcept nogil:
    """Write output `index` to `target`, where each source in `values` and each output has `length` values."""
    cdef Py_ssize_t begin = taps.starts[index]
    cdef Py_ssize_t end = taps.starts[index + 1]
    cdef Py_ssize_t i = 0
    cdef Py_ssize_t tap
    cdef const real* source
    cdef const real* other
    cdef vec low, high
    if end - begin == 2:    # the usual case in a forward pass; the weights stay in registers
        source = values + taps.sources[begin] * length
        other = values + taps.sources[begin + 1] * length
        low = splat(taps.weights[begin])
        high = splat(taps.weights[begin + 1])
        while i < length:
            store_output(
                target + i, low * load_partial(source + i, length - i) + high * load_partial(other + i, length - i),
                length - i, is_nontemporal,
            )
            i += LANES
    while i + 2 * LANES <= length:  # two vectors at a time, to halve the loads of taps
        low = high = splat(0)
        for tap in range(begin, end):
            source = values + taps.sources[tap] * length + i
            low = low + splat(taps.weights[tap]) * load(source)
            high = high + splat(taps.weights[tap]) * load(source + LANES)
        store_output(target + i, low, LANES, is_nontemporal)
        store_output(target + i + LANES, high, LANES, is_nontemporal)
        i += 2 * LANES
    while i < length:
        low = splat(0)
        for tap in range(begin, end):
            low = low + splat(taps.weights[tap]) * load_partial(values + taps.sources[tap] * length + i, length - i)
        store_output(target + i, low, length - i, is_nontemporal)
        i += LANES


cdef inline void interpolate_permuted(const real* row, Taps taps, real* target, Py_ssize_t length) noexcept nogil:
    """Interpolate a `row` of pixels narrower than a vector. Each tap loads one vector and permutes its lanes."""
    cdef Py_ssize_t vector, tap
    cdef vec total, weight, value
    for vector in range(ceil_div(length, LANES)):
        total = splat(0)
        for tap in range(taps.starts[vector], taps.starts[vector + 1]):
            weight = load(taps.weights + tap * LANES)
            value = permute(load(row + taps.sources[tap]), load_int(taps.source_lanes + tap * LANES))
            # An unused lane may hold anything, and 0 times NaN is NaN.
            total = total + weight * blend(equal(weight, splat(0)), splat(0), value)
        store_partial(target + vector * LANES, total, length - vector * LANES)


cdef class Resample(Kernel):
    """Resamples `source` (planes, height, width, channels) into `target` (planes, out_height, out_width, channels)."""

    cdef const real* source
    cdef real* target
    cdef Taps vertical, horizontal
    cdef Py_ssize_t height, width, out_height, out_width, channels
    cdef bint is_nontemporal
    cdef ThreadScratch scratch

    def __init__(self, source, target, plan):
        cdef Py_ssize_t planes
        planes, self.height, self.width, self.out_height, self.out_width, self.channels = plan.sizes
        self.source = bind_input(self, source, planes * self.height * self.width * self.channels)
        self.target = bind_output(self, target, planes * self.out_height * self.out_width * self.channels)
        self.vertical = bind_taps(self, plan.vertical)
        self.horizontal = bind_taps(self, plan.horizontal)
        cdef bint is_aligned = self.channels % LANES == 0 and <size_t>self.target % (LANES * sizeof(real)) == 0
        self.is_nontemporal = is_aligned and target.nbytes >= MAX_CACHED_BYTES
        self.partition_work(planes * self.out_height, source.size + target.size)
        self.scratch = allocate_thread_scratch(self, self.width * self.channels)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Compute the output rows in [begin, end), counted across all planes."""
        cdef Taps vertical = self.vertical
        cdef Taps horizontal = self.horizontal
        cdef Py_ssize_t channels = self.channels
        cdef Py_ssize_t out_width = self.out_width
        cdef Py_ssize_t row_size = self.width * channels
        cdef Py_ssize_t y = begin % self.out_height
        cdef Py_ssize_t x, line
        cdef Py_ssize_t new_rows = min(self.height // self.out_height, vertical.starts[1] + 1)  # 0 when upsampling
        cdef Py_ssize_t lines_per_pixel = ceil_div(new_rows * row_size, out_width * CACHE_LINE_VALUES)
        cdef const real* next_source_row
        cdef bint is_nontemporal = self.is_nontemporal
        cdef const real* plane = self.source + begin // self.out_height * self.height * row_size
        cdef real* target = self.target + begin * out_width * channels
        cdef real* row = get_scratch(self.scratch, thread_index)
        for _ in range(begin, end):
            interpolate(plane, vertical, y, row, row_size, False)
            if horizontal.source_lanes != NULL:
                interpolate_permuted(row, horizontal, target, out_width * channels)
            else:
                # The memory bus is idle during this pass, so prefetch the next source rows.
                next_source_row = plane + (vertical.sources[max(vertical.starts[y + 1] - 1, 0)] + 1) * row_size
                for x in range(out_width):
                    for line in range(lines_per_pixel):
                        prefetch(next_source_row + (x * lines_per_pixel + line) * CACHE_LINE_VALUES)
                    interpolate(row, horizontal, x, target + x * channels, channels, is_nontemporal)
            target += out_width * channels
            y += 1
            if y == self.out_height:
                plane = plane + self.height * row_size
                y = 0
        store_fence()
