# Rotary position embeddings (Su et al., 2021).

cdef class RotateHeads(Kernel):
    """Rotates the first `head_count` heads of each position of `x` (batch_size, length, channels) in place.

    `table` (max_length, 2, head_size / 2) has the cosine and the sine of each position's angles. Channel i of a head
    is paired with channel i + head_size / 2. A `position`, int32 (1,), is added to the indices along the length.
    """

    cdef real* x
    cdef const real* table
    cdef const int32_t* position
    cdef Py_ssize_t length, channels, head_count, max_length, half_size
    cdef real direction

    def __init__(self, x, table, Py_ssize_t head_count, position, bint inverse):
        self.length, self.channels = x.shape[1:]
        self.max_length = len(table)
        self.half_size = table.shape[2]
        self.head_count = head_count
        self.direction = -1 if inverse else 1
        if 2 * self.half_size * head_count > self.channels or self.length > self.max_length:
            raise ValueError(f"x of shape {x.shape} does not fit {head_count} heads and a table of {table.shape}")
        self.x = bind_output(self, x, x.size)
        self.table = bind_input(self, table, self.max_length * 2 * self.half_size)
        self.position = <int32_t*>self.bind_array(position, "int32", 1, False)
        self.partition_work(len(x) * self.length, 2.0 * x.size)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Rotate the positions in [begin, end), counted across all samples."""
        cdef Py_ssize_t half_size = self.half_size
        cdef Py_ssize_t first_position = max(self.position[0], 0) if self.position else 0
        cdef Py_ssize_t row, i, remaining
        cdef const real* cosines
        cdef real* head
        cdef vec cosine, sine, first, second
        for row in range(begin, end):
            cosines = self.table + min(first_position + row % self.length, self.max_length - 1) * 2 * half_size
            for i from 0 <= i < half_size by LANES:
                remaining = half_size - i
                cosine = load_partial(cosines + i, remaining)
                sine = load_partial(cosines + half_size + i, remaining) * splat(self.direction)
                head = self.x + row * self.channels + i
                for _ in range(self.head_count):
                    first = load_partial(head, remaining)
                    second = load_partial(head + half_size, remaining)
                    store_partial(head, first * cosine - second * sine, remaining)
                    store_partial(head + half_size, second * cosine + first * sine, remaining)
                    head += 2 * half_size
