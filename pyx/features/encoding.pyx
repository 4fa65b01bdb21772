"""Feature encoding of table rows, and resampling of variable-length signals.

Stored models and data fingerprints depend on these exact bits. Every product that feeds a sum therefore passes through
a volatile, which stops the compiler from fusing the two into an FMA on only some instruction sets.
"""
from libc.math cimport M_PI, NAN, cos, floor, isnan, sin, sqrt
from libc.string cimport memset
from minidl.kernels.runtime cimport Kernel

from runtime.pointers cimport bind_input, bind_offsets, bind_output
from simd.vec cimport LANES, load_partial, real, splat, store_partial, vec, vmax, vmin

ctypedef fused float_type:
    float
    double

# It mirrors the named tuple in minidl/kernels/encoding.py, which documents the fields.
cdef struct ColumnEncoding:
    double is_category, size, cycle_count, has_missing_indicator, fill_value, center, scale, soft_clip, hard_clip


cdef inline Py_ssize_t count_features(const ColumnEncoding* column) noexcept nogil:
    """Return the number of features that `column` is encoded as."""
    return <Py_ssize_t>((not column.is_category) + column.size + 2 * column.cycle_count + column.has_missing_indicator)


cdef inline Py_ssize_t search_codes(double code, const double* codes, Py_ssize_t count) noexcept nogil:
    """Return the index of the last of `count` ascending `codes` that is <= `code`, by branchless binary search."""
    cdef Py_ssize_t index = 0
    cdef Py_ssize_t half
    while count > 1:
        half = count // 2
        index += half * (codes[index + half] <= code)
        count -= half
    return index


cdef class EncodeTable(Kernel):
    """Encodes `raw`, float64 (rows, columns), into `out` (rows, features).

    minidl/kernels/encoding.py describes the other arrays.
    """

    cdef const double* raw
    cdef const ColumnEncoding* columns
    cdef const real* bins
    cdef const double* codes
    cdef const Py_ssize_t* code_features
    cdef const double* periods
    cdef real* out
    cdef Py_ssize_t column_count, width

    def __init__(self, raw, columns, bins, codes, code_features, periods, out):
        cdef Py_ssize_t start = 0
        cdef Py_ssize_t rows, c, i
        rows, self.column_count = raw.shape
        self.width = out.shape[1]
        self.raw = <double*>self.bind_array(raw, "float64", raw.size, False)
        self.columns = <ColumnEncoding*>self.bind_array(
            columns, "float64", sizeof(ColumnEncoding) // 8 * self.column_count, False
        )
        self.bins = bind_input(self, bins, 3 * self.width)
        self.codes = <double*>self.bind_array(codes, "float64", self.width, False)
        self.code_features = bind_offsets(self, code_features)
        self.periods = <double*>self.bind_array(periods, "float64", periods.size, False)
        self.out = bind_output(self, out, rows * self.width)
        for c in range(self.column_count):
            start += count_features(self.columns + c)
            if self.columns[c].cycle_count > len(periods):
                raise ValueError(f"column {c} has more cycles than the {len(periods)} periods")
        if start > self.width or code_features.size != self.width:
            raise ValueError(f"out has {self.width} features, but the columns need {start}")
        for i in range(self.width):
            if not 0 <= self.code_features[i] < self.width:
                raise IndexError(f"feature index {self.code_features[i]} is out of range for {self.width} features")
        self.partition_work(rows, out.size)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Encode the rows in [begin, end)."""
        cdef Py_ssize_t row, c, offset, code_index, count
        cdef const ColumnEncoding* column
        cdef real* out
        cdef double value
        cdef bint is_missing
        for row in range(begin, end):
            out = self.out + row * self.width
            offset = 0
            memset(out, 0, self.width * sizeof(real))
            for c in range(self.column_count):
                column = self.columns + c
                value = self.raw[row * self.column_count + c]
                is_missing = isnan(value) != 0  # C allows any nonzero value, and MinGW returns -1
                count = <Py_ssize_t>column.size
                value = column.fill_value if is_missing else value
                if not column.is_category:
                    self.encode_number(column, value, offset, out)
                elif count:
                    code_index = offset + search_codes(value, self.codes + offset, count)
                    if self.codes[code_index] == value:     # an unseen category has all zeros
                        out[self.code_features[code_index]] = 1
                offset += count_features(column)
                if column.has_missing_indicator:
                    out[offset - 1] = is_missing

    cdef void encode_number(
        self, const ColumnEncoding* column, double value, Py_ssize_t offset, real* out
    ) noexcept nogil:
        """Write the features of one number from out[offset] on: its scaled value, its bins, and its cycles."""
        cdef real scaled = <real>min(max((value - column.center) / column.scale, -column.hard_clip), column.hard_clip)
        cdef Py_ssize_t end = offset + 1 + <Py_ssize_t>column.size
        cdef Py_ssize_t i, remaining
        cdef const real* lower_edges = self.bins
        cdef const real* widths = lower_edges + self.width
        cdef const real* bin_offsets = widths + self.width
        cdef volatile real square = 0
        cdef real ratio
        cdef vec fraction
        cdef double phase
        if column.soft_clip:
            ratio = scaled / <real>column.soft_clip
            square = ratio * ratio
        out[offset] = scaled / <real>sqrt(<real>(<real>1 + square))
        i = offset + 1
        while i < end:
            remaining = end - i
            fraction = (splat(scaled) - load_partial(lower_edges + i, remaining)) / load_partial(widths + i, remaining)
            fraction = vmin(splat(1), vmax(splat(0), fraction))
            store_partial(out + i, load_partial(bin_offsets + i, remaining) + fraction, remaining)
            i += LANES
        for i in range(<Py_ssize_t>column.cycle_count):
            phase = value / self.periods[i]
            phase = 2 * M_PI * (phase - floor(phase))
            out[end + 2 * i] = sin(phase)
            out[end + 2 * i + 1] = cos(phase)


cdef inline void resize_channel(
    const float_type* values, Py_ssize_t steps, Py_ssize_t channels, bint stretch, float_type padding, float_type* out,
    Py_ssize_t length, Py_ssize_t width,
) noexcept nogil:
    """Resample one channel of `steps` values, `channels` apart, to `length` values of `out`, `width` apart."""
    cdef Py_ssize_t first_step = 0
    cdef Py_ssize_t i, lower_step
    cdef volatile double position, increment
    cdef float_type low, value
    while first_step < steps and isnan(values[first_step * channels]):
        first_step += 1
    while first_step < steps and isnan(values[(steps - 1) * channels]):
        steps -= 1
    values = values + first_step * channels
    steps = steps - first_step
    cdef double step_size = (steps - 1) / <double>max(length - 1, 1)
    step_size = step_size if stretch else max(step_size, 1)
    for i in range(length):
        position = i * step_size
        value = NAN
        if steps and position <= steps - 0.5:
            lower_step = min(<Py_ssize_t>position, steps - 1)
            low = values[lower_step * channels]
            increment = <float_type>(values[min(lower_step + 1, steps - 1) * channels] - low) * (position - lower_step)
            value = <float_type>(low + increment)
        out[i * width] = padding if isnan(value) else value


cdef class ResizeSignals(Kernel):
    """Resamples `values` (N, steps, channels), with NaN trimmed from both ends, into `out` from `first_channel` on."""

    cdef const char* values
    cdef const double* padding
    cdef char* out
    cdef Py_ssize_t steps, channels, length, width, first_channel, item_size
    cdef bint stretch

    def __init__(self, values, bint stretch, padding, out, Py_ssize_t first_channel):
        cdef str dtype = "float32" if out.itemsize == 4 else "float64"
        cdef Py_ssize_t signal_count
        signal_count, self.steps, self.channels = values.shape
        self.length, self.width = out.shape[1:]
        self.stretch = stretch
        self.first_channel = first_channel
        self.item_size = out.itemsize
        if not 0 <= first_channel <= self.width - self.channels:
            raise ValueError(f"{self.channels} channels from index {first_channel} on exceed the {self.width} of out")
        self.values = <char*>self.bind_array(values, dtype, values.size, False)
        self.padding = <double*>self.bind_array(padding, "float64", self.width, False)
        self.out = <char*>self.bind_array(out, dtype, signal_count * self.length * self.width, True)
        self.partition_work(signal_count, 4 * signal_count * self.length * self.channels)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Resample the signals in [begin, end)."""
        cdef Py_ssize_t n, c
        cdef const char* values
        cdef char* out
        for n in range(begin, end):
            for c in range(self.channels):
                values = self.values + (n * self.steps * self.channels + c) * self.item_size
                out = self.out + (n * self.length * self.width + self.first_channel + c) * self.item_size
                if self.item_size == 4:
                    resize_channel[float](
                        <const float*>values, self.steps, self.channels, self.stretch,
                        self.padding[self.first_channel + c], <float*>out, self.length, self.width,
                    )
                else:
                    resize_channel[double](
                        <const double*>values, self.steps, self.channels, self.stretch,
                        self.padding[self.first_channel + c], <double*>out, self.length, self.width,
                    )
