cdef class SparseProduct(Kernel):
    """out (M, channels) = A @ x, where A has values[k] at (rows[k], columns[k]). Entries out of range are skipped.

    The threads partition the rows of `out`, so each row is summed in the order of the entries.
    """

    cdef const int32_t* rows
    cdef const int32_t* columns
    cdef const real* values
    cdef const real* x
    cdef real* out
    cdef Py_ssize_t entry_count, column_count, channels

    def __init__(self, rows, columns, values, x, out):
        self.entry_count = values.size
        self.column_count, self.channels = x.shape
        self.rows = bind_int32(self, rows, self.entry_count)
        self.columns = bind_int32(self, columns, self.entry_count)
        self.values = bind_input(self, values, self.entry_count)
        self.x = bind_input(self, x, x.size)
        self.out = bind_output(self, out, len(out) * self.channels)
        self.partition_work(len(out), out.size + 2.0 * self.entry_count * self.channels)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Compute the rows of `out` in [begin, end)."""
        cdef Py_ssize_t channels = self.channels
        cdef Py_ssize_t k, c
        cdef const real* x_row
        cdef real* out_row
        cdef real value
        fill_zeros(self.out + begin * channels, (end - begin) * channels)
        for k in range(self.entry_count):
            if begin <= self.rows[k] < end and 0 <= self.columns[k] < self.column_count:
                x_row = self.x + self.columns[k] * channels
                out_row = self.out + self.rows[k] * channels
                value = self.values[k]
                for c in range(channels):
                    out_row[c] += value * x_row[c]
