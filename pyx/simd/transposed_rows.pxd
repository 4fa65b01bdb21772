# Reductions along short rows, such as the classes or channels of a pixel, process LANES rows at once, one per lane.
# Every lane is then used whatever the row's width, and no sum crosses lanes.
from simd.vec cimport LANES, load_partial, real, splat, store_partial, transpose, vec, vmax
from simd.vecmath cimport vexp_nonpositive


cdef inline void load_transposed(const real* rows, Py_ssize_t row_count, Py_ssize_t width, vec* columns) noexcept nogil:
    """Load up to LANES rows of `rows` (row_count, width) as one vector per column.

    Lanes from `row_count` on are 0. `columns` needs room for `width` rounded up to LANES.
    """
    cdef vec block[LANES]
    cdef Py_ssize_t start = 0
    cdef int i
    while start < width:
        for i in range(LANES):
            block[i] = load_partial(rows + i * width + start, width - start) if i < row_count else splat(0)
        transpose(block)
        for i in range(LANES):
            columns[start + i] = block[i]
        start += LANES


cdef inline void store_transposed(
    const vec* columns, Py_ssize_t row_count, Py_ssize_t width, real* rows
) noexcept nogil:
    """Store `columns` as up to LANES rows of `rows` (row_count, width): the inverse of load_transposed."""
    cdef vec block[LANES]
    cdef Py_ssize_t start = 0
    cdef int i
    while start < width:
        for i in range(LANES):
            block[i] = columns[start + i]
        transpose(block)
        for i in range(LANES):
            if i < row_count:
                store_partial(rows + i * width + start, block[i], width - start)
        start += LANES


cdef inline vec max_columns(const vec* columns, Py_ssize_t width) noexcept nogil:
    """Return the lanewise maximum of `width` vectors."""
    cdef vec maximum = columns[0]
    cdef Py_ssize_t c
    for c in range(1, width):
        maximum = vmax(maximum, columns[c])
    return maximum


cdef inline vec exponentiate_columns(vec* columns, Py_ssize_t width, vec maximum) noexcept nogil:
    """Replace each of `width` vectors x with exp(x - maximum), and return their sum."""
    cdef vec total = splat(0)
    cdef Py_ssize_t c
    for c in range(width):
        columns[c] = vexp_nonpositive(columns[c] - maximum)
        total = total + columns[c]
    return total


cdef inline void softmax_columns(vec* columns, Py_ssize_t width) noexcept nogil:
    """Replace `width` vectors with their lanewise softmax."""
    cdef vec scale = splat(1) / exponentiate_columns(columns, width, max_columns(columns, width))
    cdef Py_ssize_t c
    for c in range(width):
        columns[c] = columns[c] * scale
