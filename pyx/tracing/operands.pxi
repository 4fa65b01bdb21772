# The interpreter's operands: strided arrays, viewed as (outer, rows, columns), whose blocks move to and from registers.

cdef enum:
    INPUT, OUTPUT, SUM_OUTPUT, MAX_OUTPUT

ROLE_NAMES = "input", "output", "sum", "max"

cdef enum:
    CONTIGUOUS, BROADCAST, STRIDED, GATHERED    # the columns' stride is 1, 0, another constant, or not constant

cdef struct Operand:
    real* data
    int role, column_layout
    bint is_per_row, is_scalar, is_streamed
    Py_ssize_t row_stride, column_stride
    const Py_ssize_t* outer_offsets
    const Py_ssize_t* column_offsets    # NULL unless GATHERED
    # A reduction has `size` distinct values. Threads after the first accumulate theirs in `partials`.
    Py_ssize_t size
    real* partials

cdef struct Block:
    real* memory    # the address of its first value or, if GATHERED, of its first row's column 0
    Py_ssize_t first_column, rows, columns


cdef inline bint is_same_block(Block a, Block b) noexcept nogil:
    """Return whether two blocks of one operand cover the same memory."""
    return a.memory == b.memory and a.first_column == b.first_column and a.rows == b.rows and a.columns == b.columns


cdef inline bint is_dense_block(const Operand* operand, Block block) noexcept nogil:
    """Return whether `block` has a register's layout in memory."""
    return operand.column_layout == CONTIGUOUS and (block.rows == 1 or operand.row_stride == block.columns)


cdef inline Py_ssize_t get_column_offset(const Operand* operand, Block block, Py_ssize_t column) noexcept nogil:
    """Return the offset of a column of `block` from the start of its row."""
    if operand.column_layout == GATHERED:
        return operand.column_offsets[block.first_column + column]
    return column * operand.column_stride


cdef inline void fill_values(real* values, Py_ssize_t count, real value) noexcept nogil:
    """Set `count` values."""
    cdef Py_ssize_t i
    for i from 0 <= i < count by LANES:
        store_partial(values + i, splat(value), count - i)


cdef inline void copy_rows(
    const real* source, Py_ssize_t source_stride, real* target, Py_ssize_t target_stride, Block block
) noexcept nogil:
    """Copy the contiguous rows of a block."""
    cdef Py_ssize_t row, column, count
    for row in range(block.rows):
        for column from 0 <= column < block.columns by LANES:
            count = block.columns - column
            store_partial(target + column, load_partial(source + column, count), count)
        source += source_stride
        target += target_stride


cdef void load_block(const Operand* operand, Block block, real* values) noexcept nogil:
    """Copy `block` from memory to the register `values`."""
    cdef Py_ssize_t row, column
    cdef const real* source
    if is_dense_block(operand, block):
        memcpy(values, block.memory, block.rows * block.columns * sizeof(real))
    elif operand.column_layout == CONTIGUOUS:
        copy_rows(block.memory, operand.row_stride, values, block.columns, block)
    elif operand.column_layout == BROADCAST:
        broadcast_rows(block.memory, operand.row_stride, values, block.rows, block.columns)
    elif operand.column_layout == STRIDED and operand.row_stride == 1:
        pack_panel(block.memory, operand.column_stride, True, block.rows, block.columns, values, block.columns)
    else:
        for row in range(block.rows if operand.row_stride else 1):
            source = block.memory + row * operand.row_stride
            for column in range(block.columns):
                values[row * block.columns + column] = source[get_column_offset(operand, block, column)]
        if operand.row_stride == 0:
            block.rows -= 1
            copy_rows(values, 0, values + block.columns, block.columns, block)


cdef void store_block(const Operand* operand, Block block, const real* values) noexcept nogil:
    """Copy the register `values` to `block` in memory."""
    cdef Py_ssize_t row, column
    cdef real* target
    if is_dense_block(operand, block):
        memcpy(block.memory, values, block.rows * block.columns * sizeof(real))
    elif operand.column_layout == CONTIGUOUS:
        copy_rows(values, block.columns, block.memory, operand.row_stride, block)
    else:
        for row in range(block.rows):
            target = block.memory + row * operand.row_stride
            for column in range(block.columns):
                target[get_column_offset(operand, block, column)] = values[row * block.columns + column]


cdef inline real get_identity(const Operand* operand) noexcept nogil:
    """Return the initial value of a reduction."""
    return -INFINITY if operand.role == MAX_OUTPUT else 0


cdef inline void combine_scalar(bint is_max, real* total, real value) noexcept nogil:
    """Add `value` to `total`, or keep their maximum."""
    if not is_max:
        total[0] += value
    elif value > total[0] or value != value:
        total[0] = value


cdef inline void combine_row(bint is_max, real* totals, const real* values, Py_ssize_t count) noexcept nogil:
    """Apply combine_scalar to `count` contiguous values."""
    cdef Py_ssize_t i
    cdef vec total
    for i from 0 <= i < count by LANES:
        total = combine_vectors(is_max, load_partial(totals + i, count - i), load_partial(values + i, count - i))
        store_partial(totals + i, total, count - i)


cdef void reduce_block(const Operand* operand, Block block, real* values) noexcept nogil:
    """Combine the register `values`, which this overwrites, into `block` of a reduction."""
    cdef bint is_max = operand.role == MAX_OUTPUT
    cdef Py_ssize_t row, column, upper_rows
    cdef real* totals
    cdef vec row_totals = splat(0)
    while operand.row_stride == 0 and block.rows > 1:   # fold the upper half of the rows onto the lower half
        upper_rows = block.rows // 2
        block.rows -= upper_rows
        combine_row(is_max, values, values + block.rows * block.columns, upper_rows * block.columns)
    for row in range(block.rows):
        totals = block.memory + row * operand.row_stride
        if operand.column_layout == CONTIGUOUS:
            combine_row(is_max, totals, values, block.columns)
        elif operand.column_layout == BROADCAST:
            if row % LANES == 0:
                row_totals = reduce_rows(is_max, values, block.rows - row, block.columns)
            combine_scalar(is_max, totals, get_lane(row_totals, row % LANES))
        else:
            for column in range(block.columns):
                combine_scalar(is_max, totals + get_column_offset(operand, block, column), values[column])
        values += block.columns
