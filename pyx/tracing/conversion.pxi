# Epilogues deliver their sums in float64, whereas the interpreter has one type.

cdef class ConvertToFloat64(Kernel):
    """Copies `source` to the float64 `target`."""

    cdef const real* source
    cdef double* target

    def __init__(self, source, target):
        self.source = bind_input(self, source, source.size)
        self.target = <double*>self.bind_array(target, "float64", source.size, True)
        self.partition_work(source.size, source.size)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Copy the values in [begin, end)."""
        cdef Py_ssize_t i
        for i in range(begin, end):
            self.target[i] = self.source[i]
