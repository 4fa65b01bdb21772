# Layers that work along the last axis. Each sees one vector per channel, which holds that channel of LANES pixels.

cdef class ChannelKernel(Kernel):
    """Writes the output for `x` (..., channels) to `out` or, given `dy`, the gradient of x."""

    cdef const real* x
    cdef const real* dy
    cdef real* out
    cdef Py_ssize_t rows, channels, out_channels, padded_channels
    cdef ThreadScratch scratch

    def __init__(self, x, dy, out):
        self.channels = x.shape[-1]
        self.out_channels = (out if dy is None else dy).shape[-1]
        if self.out_channels > self.channels:
            raise ValueError(f"the output has {self.out_channels} channels, but the input only {self.channels}")
        self.rows = x.size // self.channels
        self.padded_channels = round_up(self.channels, LANES)
        self.x = bind_input(self, x, self.rows * self.channels)
        self.dy = bind_input(self, dy, self.rows * self.out_channels)
        self.out = bind_output(self, out, self.rows * (self.out_channels if dy is None else self.channels))
        self.partition_work(ceil_div(self.rows, LANES), 6.0 * self.rows * self.channels)
        self.scratch = allocate_thread_scratch(self, 2 * self.padded_channels * LANES)

    cdef void forward(self, vec* x) noexcept nogil:
        """Replace the vectors `x` with the output. Subclasses override this."""

    cdef void backward(self, vec* x, vec* dy) noexcept nogil:
        """Replace the vectors `x` with their gradient. Subclasses override this."""

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Process the work items in [begin, end). Each is LANES pixels, transposed so that a vector is a channel."""
        cdef vec* x = <vec*>get_scratch(self.scratch, thread_index)
        cdef vec* dy = x + self.padded_channels
        cdef Py_ssize_t width = self.channels if self.dy else self.out_channels
        cdef Py_ssize_t item, row
        for item in range(begin, end):
            row = item * LANES
            load_transposed(self.x + row * self.channels, self.rows - row, self.channels, x)
            if self.dy:
                load_transposed(self.dy + row * self.out_channels, self.rows - row, self.out_channels, dy)
                self.backward(x, dy)
            else:
                self.forward(x)
            store_transposed(x, self.rows - row, width, self.out + row * width)


cdef class Softmax(ChannelKernel):
    """The softmax over the channels."""

    cdef void forward(self, vec* x) noexcept nogil:
        """Replace `x` with its softmax."""
        softmax_columns(x, self.channels)

    cdef void backward(self, vec* x, vec* dy) noexcept nogil:
        """Recompute y = softmax(x), and replace `x` with y * (dy - sum(y * dy))."""
        cdef vec mean = splat(0)
        cdef Py_ssize_t c
        softmax_columns(x, self.channels)
        for c in range(self.channels):
            mean = mean + x[c] * dy[c]
        for c in range(self.channels):
            x[c] = x[c] * (dy[c] - mean)


cdef inline vec max_propagating_nan(vec maximum_value, vec x) noexcept nogil:
    """Return the lanewise maximum, or NaN where either operand is NaN."""
    return blend(equal(x, x), vmax(x, maximum_value), x)


cdef class Maxout(ChannelKernel):
    """The maximum of each group of channels / out_channels adjacent channels."""

    cdef void forward(self, vec* x) noexcept nogil:
        """Replace the first out_channels vectors of `x` with the groups' maxima."""
        cdef Py_ssize_t group_size = self.channels // self.out_channels
        cdef Py_ssize_t c, channel
        cdef vec maximum_value
        for c in range(self.out_channels):
            maximum_value = x[c * group_size]
            for channel in range(c * group_size + 1, (c + 1) * group_size):
                maximum_value = max_propagating_nan(maximum_value, x[channel])
            x[c] = maximum_value

    cdef void backward(self, vec* x, vec* dy) noexcept nogil:
        """Replace `x` with its gradient. Overwrites `dy`."""
        cdef Py_ssize_t group_size = self.channels // self.out_channels
        cdef Py_ssize_t c, channel
        cdef vec maximum_value
        for c in range(self.out_channels):
            maximum_value = max_columns(x + c * group_size, group_size)
            for channel in range(c * group_size, (c + 1) * group_size):
                # The first maximum receives the whole gradient, which leaves none for ties.
                x[channel] = blend(less_equal(maximum_value, x[channel]), dy[c], splat(0))
                dy[c] = dy[c] - x[channel]
