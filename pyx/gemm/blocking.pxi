# What the dense layer's products share: skipping padded rows, partitioning the output, and packing blocks of panels.

cdef enum:
    MICROKERNEL_ROWS = 6
    L2_BLOCK_SIZE = 65536   # values of the right operand per block, which stay in the L2 cache
    MAX_DEPTH_BLOCK = 512   # the maximum number of rows in such a block

cdef struct SequenceLengths:
    # Row r of a matrix is position r % length of sample r // length.
    const int32_t* lengths  # (samples,), or NULL if no row is padding
    Py_ssize_t length

cdef struct OutputRange:
    # The rectangle of the output that one work item computes.
    Py_ssize_t top, bottom, left, right

cdef struct OutputPartitioning:
    # A grid of such rectangles over a (rows, columns) output.
    Py_ssize_t rows, columns, row_partitions, column_partitions, column_multiple


cdef SequenceLengths bind_sequence_lengths(Kernel kernel, lengths, Py_ssize_t rows) except *:
    """Bind the int32 `lengths`, or None, of the sequences that make up `rows` rows."""
    if lengths is None:
        return SequenceLengths(NULL, 0)
    if rows % len(lengths):
        raise ValueError(f"{rows} rows cannot be divided among {len(lengths)} sequence lengths")
    return SequenceLengths(<int32_t*>kernel.bind_array(lengths, "int32", len(lengths), False), rows // len(lengths))


cdef inline bint is_padded_row(SequenceLengths sequences, Py_ssize_t row) noexcept nogil:
    """Return whether `row` lies past the end of its sequence."""
    return row % sequences.length >= sequences.lengths[row // sequences.length]


cdef Py_ssize_t count_consecutive_rows(
    SequenceLengths sequences, Py_ssize_t row, Py_ssize_t max_count, bint padded, int stride
) noexcept nogil:
    """Return how many rows from `row` on, up to `max_count`, are padding (if `padded`) or are not.

    Only every `stride`th row is tested.
    """
    cdef Py_ssize_t count = 0
    if sequences.lengths == NULL:
        return 0 if padded else max_count
    while count < max_count and padded == is_padded_row(sequences, row + count):
        count += stride
    return min(count, max_count)


cdef OutputPartitioning partition_output(
    Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t column_multiple, Py_ssize_t max_rows, int thread_count,
    bint splits_rows=False,
) noexcept nogil:
    """Divide a (rows, columns) output among the threads, in rectangles of at most `max_rows` rows.

    Unless `splits_rows`, the threads split the larger operand, and each reads all of the smaller one. A large
    `column_multiple` balances less evenly, which favors splitting the rows.
    """
    cdef Py_ssize_t column_partitions = min(thread_count, ceil_div(columns, max(column_multiple, 2 * LANES)))
    if splits_rows or columns * LANES <= rows * column_multiple:
        column_partitions = 1
    cdef Py_ssize_t row_partitions = round_up(ceil_div(rows, max_rows), ceil_div(thread_count, column_partitions))
    return OutputPartitioning(rows, columns, min(row_partitions, rows), column_partitions, column_multiple)


cdef OutputRange get_output_range(OutputPartitioning partitioning, Py_ssize_t item) noexcept nogil:
    """Return the rectangle of work item `item`."""
    cdef Py_ssize_t row_partition = item % partitioning.row_partitions
    cdef Py_ssize_t column_partition = item // partitioning.row_partitions
    cdef Py_ssize_t unit_count = ceil_div(partitioning.columns, partitioning.column_multiple)
    return OutputRange(
        top=row_partition * partitioning.rows // partitioning.row_partitions,
        bottom=(row_partition + 1) * partitioning.rows // partitioning.row_partitions,
        left=column_partition * unit_count // partitioning.column_partitions * partitioning.column_multiple,
        right=min(
            partitioning.columns,
            (column_partition + 1) * unit_count // partitioning.column_partitions * partitioning.column_multiple,
        ),
    )


cdef void pack_rows(
    const real* rows, Py_ssize_t stride, Py_ssize_t count, const GemmArgs* args, real* target
) noexcept nogil:
    """Pack `count` rows into the panels of args.b, from `target` on.

    It copies eight complete rows at a time, so that the source is read almost sequentially.
    """
    cdef Py_ssize_t columns = args.columns
    cdef Py_ssize_t b_panel_stride = args.b_panel_stride
    cdef Py_ssize_t b_stride = args.b_stride
    cdef Py_ssize_t row, j, row_count
    cdef real* panel
    for row from 0 <= row < count by 8:
        row_count = min(8, count - row)
        panel = target + row * b_stride
        for j from 0 <= j < columns by PANEL_WIDTH:
            if columns - j >= PANEL_WIDTH:  # a constant width unrolls the copy
                pack_panel(rows + row * stride + j, stride, False, row_count, PANEL_WIDTH, panel, b_stride)
            else:
                pack_panel(rows + row * stride + j, stride, False, row_count, columns - j, panel, b_stride)
            panel += b_panel_stride


cdef void gemm_unblocked(const GemmArgs* full_args) noexcept nogil:
    """Compute a product of few rows without depth blocking, since its panels need not stay in the L1 cache."""
    cdef GemmArgs args = full_args[0]
    cdef Py_ssize_t j
    cdef PostOps post_ops
    args.b_next_offset = args.b_panel_stride
    for j from 0 <= j < count_panels(full_args.columns) * PANEL_WIDTH by PANEL_WIDTH:
        args.c = full_args.c + j
        args.columns = get_panel_width(full_args.columns - j)
        if full_args.post_ops:
            post_ops = offset_post_ops(full_args.post_ops, j, j)
            args.post_ops = &post_ops
        gemm_panel(&args)
        args.b += full_args.b_panel_stride
