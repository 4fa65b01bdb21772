# Dropout. Its masks come from simd/counter_rng.pxd.

cdef enum:
    DROPOUT_CHUNK = 4096


cdef class Dropout(Kernel):
    """Writes the inverted dropout of `x` (batch_size, ...) to `y`.

    The mask depends only on the seed, step, layer and sample, so the backward pass regenerates it.
    """

    cdef const real* x
    cdef real* y
    cdef const int64_t* counters
    cdef Py_ssize_t sample_size, layer_index
    cdef double rate

    def __init__(self, x, y, double rate, counters, Py_ssize_t layer_index):
        cdef Py_ssize_t batch_size = len(x)
        self.sample_size = x.size // batch_size
        self.rate = rate
        self.layer_index = layer_index
        self.x = bind_input(self, x, batch_size * self.sample_size)
        self.y = bind_output(self, y, batch_size * self.sample_size)
        self.counters = <int64_t*>self.bind_array(counters, "int64", 3, False)
        self.partition_work(batch_size * ceil_div(self.sample_size, DROPOUT_CHUNK), 3.0 * batch_size * self.sample_size)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Process the work items in [begin, end). Each is up to DROPOUT_CHUNK values of one sample."""
        cdef Py_ssize_t chunks_per_sample = ceil_div(self.sample_size, DROPOUT_CHUNK)
        cdef Py_ssize_t item, sample, start, offset
        for item in range(begin, end):
            sample = item // chunks_per_sample
            start = item % chunks_per_sample * DROPOUT_CHUNK
            offset = sample * self.sample_size + start
            apply_dropout(
                self.x + offset, self.y + offset, min(self.sample_size - start, <Py_ssize_t>DROPOUT_CHUNK), self.rate,
                derive_sample_key(self.counters, self.layer_index, sample), start,
            )
