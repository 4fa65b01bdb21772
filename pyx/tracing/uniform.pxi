# Uniform random numbers, from simd/counter_rng.pxd.

cdef class Uniform(Kernel):
    """Fills `values` (batch_size, ...) from U(0, 1), keyed by the seed, step, layer, draw and sample."""

    cdef real* values
    cdef const int64_t* counters
    cdef Py_ssize_t sample_size, layer_index, draw_index

    def __init__(self, values, counters, Py_ssize_t layer_index, Py_ssize_t draw_index):
        self.sample_size = values.size // len(values)
        self.layer_index = layer_index
        self.draw_index = draw_index
        self.values = bind_output(self, values, values.size)
        self.counters = <int64_t*>self.bind_array(counters, "int64", 3, False)
        self.partition_work(len(values), 2.0 * values.size)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Fill the samples in [begin, end), with 23 random bits each, so that float32 and float64 agree."""
        cdef Py_ssize_t sample, i
        cdef uint64_t key
        cdef real* values
        cdef real half = 0.5
        cdef real scale = 1.0 / (1 << 23)
        for sample in range(begin, end):
            key = mix_bits(derive_sample_key(self.counters, self.layer_index, sample) ^ self.draw_index)
            values = self.values + sample * self.sample_size
            for i in range(self.sample_size):
                values[i] = (<int32_t>(hash_index(i, key, key >> 32) >> 9) + half) * scale
