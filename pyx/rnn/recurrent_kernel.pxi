# What the forward and backward passes share: the order of the rows, each thread's buffers, and the GEMMs on them.

cdef enum:
    MAX_GROUP_SIZE = 64         # samples that advance through time together
    MAX_BLOCK_ROWS = 128        # rows in a block of time steps
    MAX_PREFETCH_SIZE = 49152   # saved values to prefetch; the rest of the L2 cache is for the weights

cdef struct SampleGroup:
    Py_ssize_t first_sample, count      # a range of the batch
    Py_ssize_t direction                # 1 for the reverse direction
    Py_ssize_t samples[MAX_GROUP_SIZE]  # their indices, longest first
    Py_ssize_t lengths[MAX_GROUP_SIZE]

cdef struct Matrix:
    real* values
    Py_ssize_t columns, stride
    const Py_ssize_t* row_offsets   # for GemmArgs

cdef struct MatrixBuffer:
    Matrix matrix
    ThreadScratch scratch

cdef struct Parameters:
    # The weights and biases of one direction.
    real* input_weights
    real* state_weights
    real* input_bias
    real* state_bias


cdef inline void copy_values(const real* source, real* target, Py_ssize_t size) noexcept nogil:
    """Copy `size` values from `source` to `target`."""
    cdef Py_ssize_t j
    for j from 0 <= j < size by LANES:
        store_partial(target + j, load_partial(source + j, size - j), size - j)


cdef inline void add_values(const real* source, real* target, Py_ssize_t size) noexcept nogil:
    """Add `size` values of `source` to `target`."""
    cdef Py_ssize_t j
    for j from 0 <= j < size by LANES:
        store_partial(target + j, load_partial(target + j, size - j) + load_partial(source + j, size - j), size - j)


cdef inline void fill_zeros(real* values, Py_ssize_t size) noexcept nogil:
    """Set `size` values to 0, unless `values` is NULL."""
    if values != NULL:
        memset(values, 0, size * sizeof(real))


cdef inline Py_ssize_t count_active_samples(const SampleGroup* group, Py_ssize_t step) noexcept nogil:
    """Return the number of the group's samples that are longer than `step`."""
    cdef Py_ssize_t count = group.count
    while count and group.lengths[count - 1] <= step:
        count -= 1
    return count


cdef inline Matrix get_thread_matrix(MatrixBuffer buffer, int thread_index) noexcept nogil:
    """Return one thread's matrix of `buffer`."""
    buffer.matrix.values = get_scratch(buffer.scratch, thread_index)
    return buffer.matrix


cdef inline real* get_row(Matrix matrix, Py_ssize_t row) noexcept nogil:
    """Return a pointer to `row` of `matrix`."""
    return matrix.values + row * matrix.stride


cdef inline Matrix offset_rows(Matrix matrix, Py_ssize_t row) noexcept nogil:
    """Return the view of `matrix` that starts at `row`, which may be negative."""
    matrix.values = get_row(matrix, row)
    return matrix


cdef class RecurrentKernel(Kernel):
    """The base of both passes. A work item is one direction of one partition of the samples.

    `recurrence` is the Recurrence of minidl/kernels/recurrent.py, which documents the arrays.
    """

    cdef bint is_lstm, last_only
    cdef Py_ssize_t batch_size, length, hidden_size, directions, partition_count
    cdef Py_ssize_t channels                        # of x, or the vocabulary size for tokens
    cdef Py_ssize_t gates_size                      # the gate count times hidden_size
    cdef Py_ssize_t output_size
    cdef const real* x
    cdef const int32_t* tokens
    cdef const int32_t* lengths
    cdef Parameters parameters[2]
    cdef const Py_ssize_t* unit_offsets
    cdef Matrix saved
    cdef MatrixBuffer inputs, input_projections     # for a block of time steps
    cdef MatrixBuffer states, cells                 # for a group of samples
    cdef MatrixBuffer state_projections

    cdef void bind_inputs(self, recurrence, x, lengths, parameters, saved, bint backward) except *:
        """Bind the arrays that both passes use, partition the work and allocate the buffers."""
        self.batch_size, self.length = x.shape[:2]
        self.is_lstm = recurrence.gate_count == 4
        self.last_only = recurrence.last_only
        self.hidden_size = recurrence.hidden_size
        self.directions = len(parameters)
        self.gates_size = recurrence.gate_count * self.hidden_size
        if self.directions not in (1, 2) or recurrence.gate_count not in (3, 4):
            raise ValueError(
                f"expected 1 or 2 directions and 3 or 4 gates, got {self.directions} and {recurrence.gate_count}"
            )
        cdef Py_ssize_t rows = self.directions * self.batch_size * self.length
        cdef Py_ssize_t i
        if x.ndim == 2:
            self.tokens = <int32_t*>self.bind_array(x, "int32", x.size, False)
            self.channels = len(parameters[0].input_weights)
        else:
            self.x = bind_input(self, x, x.size)
            self.channels = x.shape[2]
        self.lengths = <int32_t*>self.bind_array(lengths, "int32", self.batch_size, False)
        self.output_size = self.batch_size * (1 if self.last_only else self.length) * self.directions * self.hidden_size
        for i in range(self.directions):
            self.parameters[i] = self.bind_parameters(parameters[i], backward)
        cdef Py_ssize_t stride = get_saved_stride(self.is_lstm, self.hidden_size)
        cdef Py_ssize_t projected_channels = 0 if self.tokens else self.channels
        self.saved = Matrix(
            bind_output(self, saved, rows * stride), self.hidden_size, stride,
            bind_offsets(self, build_offset_table((MAX_BLOCK_ROWS, stride))),
        )
        self.flops = 2.0 * rows * (projected_channels + self.hidden_size) * self.gates_size
        # The saved rows are stored group by group, so both passes must partition the batch identically.
        self.partition_batch(self.flops / FLOPS_PER_COST_UNIT + 4.0 * rows * self.gates_size)
        if backward:
            self.flops *= 2
        self.unit_offsets = bind_offsets(self, build_offset_table((max(projected_channels, self.gates_size), 1)))
        self.inputs = self.allocate_matrix(MAX_BLOCK_ROWS, projected_channels)
        self.input_projections = self.allocate_matrix(MAX_BLOCK_ROWS, self.gates_size)
        self.states = self.allocate_matrix(MAX_GROUP_SIZE, self.hidden_size)
        self.cells = self.allocate_matrix(MAX_GROUP_SIZE, self.hidden_size)

    cdef Parameters bind_parameters(self, parameters, bint transposed) except *:
        """Bind one direction's packed weights and biases. For tokens, the input weights are the projected table."""
        cdef Py_ssize_t gates_size = self.gates_size
        cdef PanelLayout input_layout = (
            get_panel_layout(gates_size, self.channels) if transposed else get_panel_layout(self.channels, gates_size)
        )
        cdef PanelLayout state_layout = (
            get_panel_layout(gates_size, self.hidden_size)
            if transposed
            else get_panel_layout(self.hidden_size, gates_size)
        )
        return Parameters(
            <real*>bind_input(
                self, parameters.input_weights, self.channels * gates_size if self.tokens else input_layout.size
            ),
            <real*>bind_input(self, parameters.state_weights, state_layout.size),
            <real*>bind_input(self, parameters.input_bias, gates_size),
            <real*>bind_input(self, parameters.state_bias, gates_size),
        )

    cdef void partition_batch(self, double cost) noexcept:
        """Choose the number of batch partitions. If the threads divide evenly, each uses one direction's weights."""
        self.partition_work(self.directions * self.batch_size, cost)
        self.partition_count = (
            self.thread_count if self.thread_count % self.directions else self.thread_count // self.directions
        )
        self.partition_count = min(self.partition_count, self.batch_size)
        self.partition_work(self.directions * self.partition_count, cost)

    cdef MatrixBuffer allocate_matrix(self, Py_ssize_t row_count, Py_ssize_t columns) except *:
        """Allocate a (row_count, columns) matrix for each thread."""
        cdef Py_ssize_t stride = pad_stride(columns)
        return MatrixBuffer(
            Matrix(NULL, columns, stride, bind_offsets(self, build_offset_table((row_count, stride)))),
            allocate_thread_scratch(self, row_count * stride),
        )

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Split each work item in [begin, end) into groups of samples, and call `compute_group` on each."""
        cdef Py_ssize_t item, partition, start, sample_count, group_count, index
        cdef SampleGroup group
        for item in range(begin, end):
            group.direction = item // self.partition_count
            partition = item % self.partition_count
            start = partition * self.batch_size // self.partition_count
            sample_count = (partition + 1) * self.batch_size // self.partition_count - start
            group_count = ceil_div(sample_count, MAX_GROUP_SIZE)
            for index in range(group_count):
                group.first_sample = start + index * sample_count // group_count
                group.count = start + (index + 1) * sample_count // group_count - group.first_sample
                self.sort_by_length(&group)
                fill_zeros(get_scratch(self.states.scratch, thread_index), group.count * self.states.matrix.stride)
                fill_zeros(get_scratch(self.cells.scratch, thread_index), group.count * self.cells.matrix.stride)
                self.compute_group(&group, partition, index == 0, thread_index)

    cdef void compute_group(
        self, const SampleGroup* group, Py_ssize_t partition, bint is_first_group, int thread_index
    ) noexcept nogil:
        """Run all time steps of `group`, starting from zero states and cells. Subclasses override this."""

    cdef void sort_by_length(self, SampleGroup* group) noexcept nogil:
        """Fill in the group's samples and lengths, longest first, with a stable insertion sort."""
        cdef Py_ssize_t i, index, length
        for i in range(group.count):
            length = (
                self.length if self.lengths == NULL else max(0, min(self.lengths[group.first_sample + i], self.length))
            )
            index = i
            while index and group.lengths[index - 1] < length:
                group.samples[index] = group.samples[index - 1]
                group.lengths[index] = group.lengths[index - 1]
                index -= 1
            group.samples[index] = group.first_sample + i
            group.lengths[index] = length

    cdef inline Py_ssize_t get_position(self, const SampleGroup* group, Py_ssize_t row, Py_ssize_t step) noexcept nogil:
        """Return the flat (sample, time) index of the group's `row` at `step`.

        The reverse direction counts from the end.
        """
        return group.samples[row] * self.length + (group.lengths[row] - 1 - step if group.direction else step)

    cdef inline Py_ssize_t get_output_offset(self, const SampleGroup* group, Py_ssize_t position) noexcept nogil:
        """Return the offset in y of the group's direction at `position`."""
        return (position * self.directions + group.direction) * self.hidden_size

    cdef inline Py_ssize_t get_table_offset(self, Py_ssize_t position) noexcept nogil:
        """Return the offset in the projected table of the token at `position`, clamped to the vocabulary."""
        return max(0, min(self.tokens[position], self.channels - 1)) * self.gates_size

    cdef inline Matrix get_saved_rows(self, const SampleGroup* group) noexcept nogil:
        """Return the group's saved rows, whose first columns are the previous state. In inference, `values` is NULL."""
        cdef Py_ssize_t first_row = (group.direction * self.batch_size + group.first_sample) * self.length
        return offset_rows(self.saved, first_row) if self.saved.values else self.saved

    cdef void copy_block(
        self, const SampleGroup* group, Py_ssize_t begin, Py_ssize_t end, real* array, Matrix block, bint to_batch
    ) noexcept nogil:
        """Copy time steps [begin, end) of `array`, which has the shape of x, to `block` or, if `to_batch`, back."""
        cdef Py_ssize_t step, row
        cdef real* block_row = block.values
        cdef real* array_row
        for step in range(begin, end):
            for row in range(count_active_samples(group, step)):
                array_row = array + self.get_position(group, row, step) * self.channels
                copy_values(block_row if to_batch else array_row, array_row if to_batch else block_row, self.channels)
                block_row += block.stride

    cdef void multiply_weights(
        self, Matrix matrix, Py_ssize_t row_count, const real* weights, Matrix target, bint accumulate,
        PrefetchQueue* queue,
    ) noexcept nogil:
        """Compute `target` (+)= the first `row_count` rows of `matrix` times the packed `weights`."""
        cdef GemmArgs args = create_gemm_args()
        cdef PanelLayout layout = get_panel_layout(matrix.columns, target.columns)
        set_packed_operand(&args, layout)
        args.b_end = weights + layout.size
        args.a = matrix.values
        args.a_row_offsets = matrix.row_offsets
        args.a_depth_offsets = self.unit_offsets
        args.rows = row_count
        args.b = weights
        args.c = target.values
        args.c_stride = target.stride
        args.accumulate = accumulate
        args.prefetch_queue = queue
        gemm(&args)

    cdef void accumulate_weight_gradient(
        self, Matrix matrix, Matrix gradients, Py_ssize_t row_count, real* sums, PrefetchQueue* queue
    ) noexcept nogil:
        """Add the transpose of `row_count` rows of `matrix` times `gradients` (row_count, gates_size) to `sums`."""
        cdef GemmArgs args = create_gemm_args()
        args.a = matrix.values
        args.a_row_offsets = self.unit_offsets
        args.a_depth_offsets = matrix.row_offsets
        args.rows = matrix.columns
        args.depth = row_count
        args.b = gradients.values
        args.b_stride = gradients.stride
        args.b_panel_stride = PANEL_WIDTH
        args.columns = self.gates_size
        args.c = sums
        args.c_stride = self.gates_size
        args.accumulate = True
        args.prefetch_queue = queue
        gemm(&args)
