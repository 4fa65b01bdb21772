# Embedding lookup, and kernels for sequences (batch_size, max_length, channels) that are padded from `lengths` on.
# Tokens and lengths change between replays, so their bounds are checked where they are used.

cdef inline const int32_t* bind_int32(Kernel kernel, array, Py_ssize_t size) except NULL:
    """Return a pointer to an int32 array of exactly `size` values."""
    return <int32_t*>kernel.bind_array(array, "int32", size, False)


cdef class Embedding(Kernel):
    """out[i] = table[tokens[i]], or zeros if the token is outside the table."""

    cdef const int32_t* tokens
    cdef const real* table
    cdef real* out
    cdef Py_ssize_t vocabulary_size, channels

    def __init__(self, tokens, table, out):
        self.vocabulary_size, self.channels = table.shape
        self.tokens = bind_int32(self, tokens, tokens.size)
        self.table = bind_input(self, table, table.size)
        self.out = bind_output(self, out, tokens.size * self.channels)
        self.byte_count = 2 * out.nbytes
        self.partition_work(tokens.size, 2.0 * out.size)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Look up the tokens in [begin, end)."""
        cdef Py_ssize_t channels = self.channels
        cdef Py_ssize_t i
        for i in range(begin, end):
            if 0 <= self.tokens[i] < self.vocabulary_size:
                memcpy(self.out + i * channels, self.table + self.tokens[i] * channels, channels * sizeof(real))
            else:
                fill_zeros(self.out + i * channels, channels)


cdef class EmbeddingBackward(Kernel):
    """Fills the table's gradient `grad` (vocabulary, channels) from `dy` (tokens, channels).

    The threads partition the table's rows, so each row is summed in token order.
    """

    cdef const int32_t* tokens
    cdef const real* dy
    cdef real* grad
    cdef Py_ssize_t token_count, channels

    def __init__(self, tokens, dy, grad):
        self.token_count = tokens.size
        self.channels = grad.shape[1]
        self.tokens = bind_int32(self, tokens, self.token_count)
        self.dy = bind_input(self, dy, self.token_count * self.channels)
        self.grad = bind_output(self, grad, grad.size)
        self.partition_work(len(grad), grad.size + 2.0 * dy.size)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Compute the gradient of the table rows in [begin, end)."""
        cdef Py_ssize_t channels = self.channels
        cdef Py_ssize_t i, c
        cdef real* row
        fill_zeros(self.grad + begin * channels, (end - begin) * channels)
        for i in range(self.token_count):
            if begin <= self.tokens[i] < end:
                row = self.grad + self.tokens[i] * channels
                for c in range(channels):
                    row[c] += self.dy[i * channels + c]


cdef class SequenceKernel(Kernel):
    """A kernel over padded sequences, with one work item per sample."""

    cdef const real* x
    cdef const int32_t* lengths
    cdef real* out
    cdef Py_ssize_t max_length, channels

    cdef void bind_sequences(self, x, lengths) except *:
        """Bind `x` (batch_size, max_length, channels) and the int32 `lengths`, and partition the work."""
        self.max_length, self.channels = x.shape[1:]
        self.x = bind_input(self, x, x.size)
        self.lengths = bind_int32(self, lengths, len(x))
        self.partition_work(len(x), 2.0 * x.size)

    cdef Py_ssize_t get_length(self, Py_ssize_t sample) noexcept nogil:
        """Return the unpadded length of `sample`, clamped to [0, max_length]."""
        return max(0, min(self.lengths[sample], self.max_length))


cdef class ZeroPadding(SequenceKernel):
    """Copies `x` to `out`, with zeros at the padded positions."""

    def __init__(self, x, lengths, out):
        self.bind_sequences(x, lengths)
        self.out = bind_output(self, out, x.size)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Copy the samples in [begin, end)."""
        cdef Py_ssize_t sample_size = self.max_length * self.channels
        cdef Py_ssize_t sample, unpadded_size
        for sample in range(begin, end):
            unpadded_size = self.get_length(sample) * self.channels
            memcpy(self.out + sample * sample_size, self.x + sample * sample_size, unpadded_size * sizeof(real))
            fill_zeros(self.out + sample * sample_size + unpadded_size, sample_size - unpadded_size)


cdef class SequencePool(SequenceKernel):
    """Writes the mean or maximum over each sample's unpadded positions or, given `dy`, the gradient of x."""

    cdef const real* dy
    cdef bint is_max

    def __init__(self, x, lengths, bint is_max, dy, out):
        self.bind_sequences(x, lengths)
        self.is_max = is_max
        self.dy = bind_input(self, dy, len(x) * self.channels)
        self.out = bind_output(self, out, len(x) * self.channels if dy is None else x.size)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Compute the samples in [begin, end). An empty sequence gives 0."""
        cdef Py_ssize_t channels = self.channels
        cdef Py_ssize_t sample_size = self.max_length * channels
        cdef Py_ssize_t sample, length, position, vector, offset, remaining
        cdef vec value, pooled, gradient, contribution
        for sample in range(begin, end):
            length = self.get_length(sample)
            for vector in range(ceil_div(channels, LANES)):
                offset = sample * sample_size + vector * LANES
                remaining = channels - vector * LANES
                pooled = splat(-INFINITY if self.is_max and length else 0)
                for position in range(length if self.is_max or not self.dy else 0):
                    value = load_partial(self.x + offset + position * channels, remaining)
                    pooled = max_propagating_nan(pooled, value) if self.is_max else pooled + value
                if not self.dy:
                    pooled = pooled if self.is_max else pooled / splat(max(length, 1))
                    store_partial(self.out + sample * channels + vector * LANES, pooled, remaining)
                    continue
                gradient = load_partial(self.dy + sample * channels + vector * LANES, remaining)
                contribution = gradient / splat(max(length, 1))
                for position in range(length):
                    if self.is_max:     # the first maximum receives the whole gradient
                        value = load_partial(self.x + offset + position * channels, remaining)
                        contribution = blend(equal(value, pooled), gradient, splat(0))
                        gradient = gradient - contribution
                    store_partial(self.out + offset + position * channels, contribution, remaining)
            if self.dy:
                fill_zeros(self.out + sample * sample_size + length * channels, sample_size - length * channels)
