"""Convolves signals with banks of random filters, and pools each filter's response into five statistics."""
from libc.math cimport INFINITY
from minidl.kernels.runtime cimport Kernel

from runtime.pointers cimport ThreadScratch, allocate_thread_scratch, bind_input, bind_offsets, bind_output, get_scratch
from simd.vec cimport (
    LANES, blend, get_lane, less, load, load_partial, real, round_up, splat, sum_lanes, vec, vmax, vmin,
)

cdef enum:
    TAPS = 9
    STATISTIC_COUNT = 5
    UNROLL = 4  # vectors of positions at a time

cdef struct FilterBank:
    Py_ssize_t dilation, is_differencing, smoothing

# One filter's weights for one channel. Most filters read only a few channels.
cdef struct ChannelFilter:
    real weights[TAPS]
    int channel

cdef struct Statistics:
    vec positive_count, interior_count, position_sum, positive_sum, maximum


cdef inline void update_statistics(
    Statistics* statistics, vec y, vec interior_weights, vec position_ramp
) noexcept nogil:
    """Add one vector of responses `y` to `statistics`. The counts use y clipped to [0, 1] as a soft indicator."""
    cdef vec positive = vmax(splat(0), y)
    cdef vec indicator = vmin(splat(1), positive)
    statistics.positive_count += indicator
    statistics.interior_count += indicator * interior_weights
    statistics.position_sum += indicator * position_ramp
    statistics.positive_sum += positive
    statistics.maximum = vmax(statistics.maximum, y)


cdef inline void compute_response(
    vec* y, int vectors, real bias, const ChannelFilter* channel_filters, int count, const real* rows,
    Py_ssize_t row_stride, Py_ssize_t dilation,
) noexcept nogil:
    """Write `vectors` vectors of one filter's response to `y`. `rows` holds each padded channel of the signal."""
    cdef int i, tap, index
    cdef const real* row
    cdef vec weight
    for i in range(vectors):
        y[i] = splat(bias)
    for index in range(count):
        row = rows + channel_filters[index].channel * row_stride
        for tap in range(TAPS):
            weight = splat(channel_filters[index].weights[tap])
            for i in range(vectors):
                y[i] += weight * load(row + i * LANES)
            row += dilation


cdef class RandomFilterFeatures(Kernel):
    """Fills `out` (signals, banks, STATISTIC_COUNT, filters) from `x` (signals, length, channels).

    minidl/kernels/random_filters.py describes the other arrays.
    """

    cdef const real* x
    cdef const FilterBank* banks
    cdef const real* weights
    cdef const real* biases
    cdef const real* position_weights
    cdef real* out
    cdef Py_ssize_t signal_count, length, channels, bank_count, filters, row_stride
    cdef ThreadScratch row_scratch, filter_scratch, count_scratch

    def __init__(self, x, banks, weights, biases, position_weights, out):
        self.signal_count, self.length, self.channels = x.shape
        self.bank_count, self.filters = biases.shape
        if banks.shape != (self.bank_count, 3) or banks[:, ::2].min() < 1:
            raise ValueError("banks must be (bank count, 3), with a positive dilation and smoothing width")
        self.x = bind_input(self, x, x.size)
        self.banks = <const FilterBank*>bind_offsets(self, banks)
        self.weights = bind_input(self, weights, biases.size * TAPS * self.channels)
        self.biases = bind_input(self, biases, biases.size)
        self.position_weights = bind_input(self, position_weights, self.bank_count * 3 * self.length)
        self.out = bind_output(self, out, self.signal_count * STATISTIC_COUNT * biases.size)
        self.row_stride = round_up(self.length + (TAPS - 1) * banks[:, 0].max() + LANES, 16)
        self.partition_work(self.bank_count * self.signal_count, 2.0 * self.signal_count * self.length * biases.size)
        self.row_scratch = allocate_thread_scratch(self, self.channels * self.row_stride)
        self.count_scratch = allocate_thread_scratch(self, self.filters)
        self.filter_scratch = allocate_thread_scratch(
            self, self.filters * self.channels * (sizeof(ChannelFilter) // sizeof(real))
        )

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Compute the work items in [begin, end). Each is one bank on one signal."""
        cdef real* rows = get_scratch(self.row_scratch, thread_index)
        cdef ChannelFilter* channel_filters = <ChannelFilter*>get_scratch(self.filter_scratch, thread_index)
        cdef int* counts = <int*>get_scratch(self.count_scratch, thread_index)
        cdef Py_ssize_t item, bank, signal, c
        for item in range(begin, end):
            bank = item // self.signal_count
            signal = item % self.signal_count
            if item == begin or signal == 0:
                self.pack_filters(self.weights + bank * TAPS * self.channels * self.filters, channel_filters, counts)
            for c in range(self.channels):
                self.pad_channel(
                    self.x + signal * self.length * self.channels + c, self.banks[bank], rows + c * self.row_stride
                )
            self.pool_responses(
                bank, channel_filters, counts, rows,
                self.out + (signal * self.bank_count + bank) * STATISTIC_COUNT * self.filters,
            )

    cdef void pack_filters(self, const real* weights, ChannelFilter* channel_filter, int* counts) noexcept nogil:
        """List the nonzero channels of each filter of `weights` (TAPS, channels, filters), and write their `counts`."""
        cdef Py_ssize_t filter_index, c, tap
        cdef bint is_used
        for filter_index in range(self.filters):
            counts[filter_index] = 0
            for c in range(self.channels):
                channel_filter.channel = <int>c
                is_used = False
                for tap in range(TAPS):
                    channel_filter.weights[tap] = weights[(tap * self.channels + c) * self.filters + filter_index]
                    is_used |= channel_filter.weights[tap] != 0
                channel_filter += is_used
                counts[filter_index] += is_used

    cdef void pad_channel(self, const real* x, FilterBank bank, real* row) noexcept nogil:
        """Copy one channel of a signal to `row`, with padding on both sides.

        A differencing bank repeats the edge values. Any other pads with zeros and takes a moving average.
        """
        cdef Py_ssize_t padding = bank.dilation * (TAPS // 2)
        cdef Py_ssize_t smoothing_radius = bank.smoothing // 2
        cdef Py_ssize_t position
        cdef Py_ssize_t length = self.length
        cdef Py_ssize_t stride = self.channels
        cdef Py_ssize_t end = length + padding + LANES
        cdef double total = 0
        cdef double inverse_width = 1.0 / bank.smoothing
        cdef double entering
        row += padding
        for position in range(-padding, 0):
            row[position] = x[0] if bank.is_differencing else 0
        for position in range(length, end):
            row[position] = x[(length - 1) * stride] if bank.is_differencing else 0
        if not smoothing_radius:
            for position in range(length):
                row[position] = x[position * stride]
            return
        for position in range(-smoothing_radius, min(length + smoothing_radius, end)):
            entering = x[(position + smoothing_radius) * stride] if position + smoothing_radius < length else 0
            total += entering - (x[(position - smoothing_radius - 1) * stride] if position > smoothing_radius else 0)
            if position >= -padding:
                row[position] = <real>(total * inverse_width)

    cdef void pool_responses(
        self, Py_ssize_t bank, const ChannelFilter* channel_filters, const int* counts, const real* rows, real* out
    ) noexcept nogil:
        """Write the statistics (STATISTIC_COUNT, filters) of one bank on the padded signal `rows` to `out`."""
        cdef Py_ssize_t length = self.length
        cdef Py_ssize_t dilation = self.banks[bank].dilation
        cdef Py_ssize_t filter_count = self.filters
        cdef Py_ssize_t filter_index, position, remaining
        cdef const real* ones = self.position_weights + bank * 3 * length
        cdef const real* interior_weights = ones + length
        cdef const real* position_ramp = interior_weights + length
        cdef vec y[UNROLL]
        cdef Statistics statistics
        cdef real bias, maximum
        cdef int i
        for filter_index in range(filter_count):
            statistics.positive_count = splat(0)
            statistics.interior_count = splat(0)
            statistics.position_sum = splat(0)
            statistics.positive_sum = splat(0)
            statistics.maximum = splat(-INFINITY)
            bias = self.biases[bank * filter_count + filter_index]
            position = 0
            while position + UNROLL * LANES <= length:
                compute_response(
                    y, UNROLL, bias, channel_filters, counts[filter_index], rows + position, self.row_stride, dilation
                )
                for i in range(UNROLL):
                    update_statistics(
                        &statistics, y[i], load(interior_weights + position), load(position_ramp + position)
                    )
                    position += LANES
            while position < length:
                remaining = length - position
                compute_response(
                    y, 1, bias, channel_filters, counts[filter_index], rows + position, self.row_stride, dilation
                )
                y[0] = blend(less(splat(0), load_partial(ones + position, remaining)), y[0], splat(-INFINITY))
                update_statistics(
                    &statistics, y[0], load_partial(interior_weights + position, remaining),
                    load_partial(position_ramp + position, remaining),
                )
                position += LANES
            channel_filters += counts[filter_index]
            maximum = get_lane(statistics.maximum, 0)
            for i in range(1, LANES):
                maximum = max(maximum, get_lane(statistics.maximum, i))
            out[filter_index] = sum_lanes(statistics.positive_count)
            out[filter_count + filter_index] = sum_lanes(statistics.interior_count)
            out[2 * filter_count + filter_index] = sum_lanes(statistics.position_sum)
            out[3 * filter_count + filter_index] = sum_lanes(statistics.positive_sum) / (out[filter_index] + 1)
            out[4 * filter_count + filter_index] = maximum
