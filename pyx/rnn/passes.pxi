# The forward and backward passes over one group of samples, nested as blocks of time steps, steps, and rows.
# RecurrentKernel is in recurrent_kernel.pxi, and CellArgs is in gates.pxi.

cdef class RecurrentForward(RecurrentKernel):
    """Fills `y` and, if given, `saved`. `decode_state` (directions, batch_size, 2, hidden_size) is read and updated."""

    cdef real* y
    cdef real* decode_state

    def __init__(self, recurrence, *, x, lengths, parameters, y, saved, decode_state):
        self.bind_inputs(recurrence, x, lengths, parameters, saved, backward=False)
        self.y = bind_output(self, y, self.output_size)
        self.decode_state = bind_output(self, decode_state, self.directions * self.batch_size * 2 * self.hidden_size)
        self.state_projections = self.allocate_matrix(MAX_GROUP_SIZE, self.gates_size)

    cdef void compute_group(
        self, const SampleGroup* group, Py_ssize_t partition, bint is_first_group, int thread_index
    ) noexcept nogil:
        """Run `group` forward in time, computing the input projections for a block of steps at once."""
        cdef const Parameters* parameters = &self.parameters[group.direction]
        cdef Matrix inputs = get_thread_matrix(self.inputs, thread_index)
        cdef Matrix input_projections = get_thread_matrix(self.input_projections, thread_index)
        cdef Matrix states = get_thread_matrix(self.states, thread_index)
        cdef Matrix state_projections = get_thread_matrix(self.state_projections, thread_index)
        cdef Matrix saved = self.get_saved_rows(group)
        cdef Py_ssize_t end = 0
        cdef Py_ssize_t begin, step, active_count, row_count, row, position
        cdef PrefetchQueue queue
        self.copy_decode_state(group, False, thread_index)
        while end < group.lengths[0]:
            begin = end
            row_count = 0
            while end < group.lengths[0] and row_count + count_active_samples(group, end) <= MAX_BLOCK_ROWS:
                row_count += count_active_samples(group, end)
                end += 1
            queue.count = 0
            queue_prefetch(&queue, saved.values, 0, row_count * saved.stride)
            if self.x:
                self.copy_block(group, begin, end, <real*>self.x, inputs, to_batch=False)
                self.multiply_weights(
                    inputs, row_count, parameters.input_weights, input_projections, accumulate=False, queue=&queue
                )
            row = 0
            for step in range(begin, end):
                active_count = count_active_samples(group, step)
                if step > 0 or self.decode_state:
                    self.multiply_weights(
                        states, active_count, parameters.state_weights, state_projections, accumulate=False,
                        queue=&queue,
                    )
                else:
                    fill_zeros(state_projections.values, active_count * state_projections.stride)
                self.compute_step(group, step, row, saved, thread_index)
                row += active_count
            if saved.values:
                saved = offset_rows(saved, row_count)
        self.copy_decode_state(group, True, thread_index)
        for row in range(group.count):
            if self.last_only:
                copy_values(
                    get_row(states, row), self.y + self.get_output_offset(group, group.samples[row]), self.hidden_size
                )
            else:
                for position in range(group.lengths[row], self.length):
                    fill_zeros(
                        self.y + self.get_output_offset(group, group.samples[row] * self.length + position),
                        self.hidden_size,
                    )

    cdef void compute_step(
        self, const SampleGroup* group, Py_ssize_t step, Py_ssize_t first_row, Matrix saved, int thread_index
    ) noexcept nogil:
        """Run the cells of one time step, whose rows start at `first_row` in the block."""
        cdef const Parameters* parameters = &self.parameters[group.direction]
        cdef Matrix input_projections = get_thread_matrix(self.input_projections, thread_index)
        cdef Matrix state_projections = get_thread_matrix(self.state_projections, thread_index)
        cdef Matrix states = get_thread_matrix(self.states, thread_index)
        cdef Matrix cells = get_thread_matrix(self.cells, thread_index)
        cdef Py_ssize_t prefetch_offset = (-1 if group.direction else 1) * self.directions * self.hidden_size
        cdef Py_ssize_t i, position
        cdef CellArgs args
        args.input_bias = parameters.input_bias
        args.state_bias = parameters.state_bias
        for i in range(count_active_samples(group, step)):
            position = self.get_position(group, i, step)
            args.input_projection = (
                get_row(input_projections, first_row + i)
                if self.x
                else parameters.input_weights + self.get_table_offset(position)
            )
            args.state_projection = get_row(state_projections, i)
            args.state = get_row(states, i)
            args.cell = get_row(cells, i)
            args.output = NULL if self.last_only else self.y + self.get_output_offset(group, position)
            args.saved = get_row(saved, first_row + i) if saved.values else NULL
            compute_cell(&args, self.is_lstm, False, self.hidden_size, prefetch_offset)

    cdef void copy_decode_state(self, const SampleGroup* group, bint is_final, int thread_index) noexcept nogil:
        """Load the group's state and cell from decode_state or, if `is_final`, store them there."""
        cdef Py_ssize_t row, is_cell
        cdef real* current
        cdef real* stored
        for row in range(group.count if self.decode_state else 0):
            for is_cell in range(2):
                current = get_row(get_thread_matrix(self.cells if is_cell else self.states, thread_index), row)
                stored = (
                    self.decode_state
                    + ((group.direction * self.batch_size + group.samples[row]) * 2 + is_cell) * self.hidden_size
                )
                copy_values(current if is_final else stored, stored if is_final else current, self.hidden_size)


cdef class RecurrentBackward(RecurrentKernel):
    """Backpropagation through time. The buffers hold gradients, and `dx` has one copy per direction.

    `allocate_partials(direction, copies)` returns the four arrays that receive each partition's parameter gradients.
    """

    cdef const real* dy
    cdef real* dx
    cdef bint has_weight_grad
    cdef Parameters partials[2]
    cdef MatrixBuffer bias_sums     # the running sums of both bias gradients

    def __init__(self, recurrence, *, x, lengths, parameters, saved, dy, dx, allocate_partials):
        self.bind_inputs(recurrence, x, lengths, parameters, saved, backward=True)
        self.has_weight_grad = allocate_partials is not None
        if saved is None or (self.tokens and (dx is not None or not self.has_weight_grad)):
            raise ValueError("saved is required; for tokens, dx must be None and allocate_partials is required")
        self.dy = bind_input(self, dy, self.output_size)
        self.dx = bind_output(self, dx, self.directions * x.size)
        self.state_projections = (
            self.input_projections if self.is_lstm else self.allocate_matrix(MAX_BLOCK_ROWS, self.gates_size)
        )
        self.bias_sums = self.allocate_matrix(2, self.gates_size)
        cdef Py_ssize_t partial_columns = self.partition_count * self.gates_size
        cdef Py_ssize_t i
        for i in range(self.directions if self.has_weight_grad else 0):
            input_weights, state_weights, input_bias, state_bias = allocate_partials(i, self.partition_count)
            self.partials[i] = Parameters(
                bind_output(self, input_weights, partial_columns * self.channels),
                bind_output(self, state_weights, partial_columns * self.hidden_size),
                bind_output(self, input_bias, partial_columns), bind_output(self, state_bias, partial_columns),
            )

    cdef Parameters get_partial_gradients(self, const SampleGroup* group, Py_ssize_t partition) noexcept nogil:
        """Return the parameter gradients of the group's direction that `partition` accumulates."""
        cdef Parameters sums = self.partials[group.direction]
        if self.has_weight_grad:
            sums.input_weights += partition * self.channels * self.gates_size
            sums.state_weights += partition * self.hidden_size * self.gates_size
            sums.input_bias += partition * self.gates_size
            sums.state_bias += partition * self.gates_size
        return sums

    cdef void compute_group(
        self, const SampleGroup* group, Py_ssize_t partition, bint is_first_group, int thread_index
    ) noexcept nogil:
        """Run `group` backward in time, one block of steps at a time."""
        cdef Parameters sums = self.get_partial_gradients(group, partition)
        cdef Matrix saved = self.get_saved_rows(group)
        cdef Matrix bias_sums = get_thread_matrix(self.bias_sums, thread_index)
        cdef Matrix states = get_thread_matrix(self.states, thread_index)
        cdef Py_ssize_t begin = group.lengths[0]
        cdef Py_ssize_t end, row_count, row
        cdef real* dx = self.dx + group.direction * self.batch_size * self.length * self.channels if self.dx else NULL
        if is_first_group:
            fill_zeros(bias_sums.values, 2 * bias_sums.stride)
            fill_zeros(sums.input_weights, self.channels * self.gates_size)
            fill_zeros(sums.state_weights, self.hidden_size * self.gates_size)
        for row in range(group.count):
            saved = offset_rows(saved, group.lengths[row])  # advance to the end of the group's rows
            if self.last_only:
                copy_values(
                    self.dy + self.get_output_offset(group, group.samples[row]), get_row(states, row), self.hidden_size
                )
            if dx:
                fill_zeros(
                    dx + (group.samples[row] * self.length + group.lengths[row]) * self.channels,
                    (self.length - group.lengths[row]) * self.channels,
                )
        while begin > 0:
            end = begin
            row_count = 0
            while begin > 0 and row_count + count_active_samples(group, begin - 1) <= MAX_BLOCK_ROWS:
                begin -= 1
                row_count += count_active_samples(group, begin)
            saved = offset_rows(saved, -row_count)
            self.compute_block(group, begin, end, row_count, saved, sums, dx, thread_index)
        if self.has_weight_grad:
            copy_values(get_row(bias_sums, 0), sums.input_bias, self.gates_size)
            copy_values(get_row(bias_sums, 0 if self.is_lstm else 1), sums.state_bias, self.gates_size)

    cdef void compute_block(
        self, const SampleGroup* group, Py_ssize_t begin, Py_ssize_t end, Py_ssize_t row_count, Matrix saved,
        Parameters sums, real* dx, int thread_index,
    ) noexcept nogil:
        """Backpropagate through steps [begin, end), then compute the block's weight gradients and dx in large GEMMs."""
        cdef const Parameters* parameters = &self.parameters[group.direction]
        cdef Matrix inputs = get_thread_matrix(self.inputs, thread_index)
        cdef Matrix input_projections = get_thread_matrix(self.input_projections, thread_index)
        cdef Matrix states = get_thread_matrix(self.states, thread_index)
        cdef Matrix state_projections = get_thread_matrix(self.state_projections, thread_index)
        cdef Py_ssize_t row = row_count
        cdef Py_ssize_t step, active_count, prefetch_rows
        cdef PrefetchQueue queue
        queue.count = 0
        for step in range(end - 1, begin - 1, -1):
            active_count = count_active_samples(group, step)
            row -= active_count
            self.compute_step_backward(group, step, row, saved, sums.input_weights, thread_index)
            if step > 0:
                # The rows needed next are stored before these. At a block's last step, the GEMMs below leave time to
                # prefetch a whole block.
                queue.count = 0
                prefetch_rows = (
                    max(active_count, min(row_count, MAX_PREFETCH_SIZE // saved.stride))
                    if step == begin
                    else active_count
                )
                queue_prefetch(&queue, saved.values, (row - prefetch_rows) * saved.stride, prefetch_rows * saved.stride)
                # A GRU's state also bypasses its gates, and compute_gru_backward has already stored that term.
                self.multiply_weights(
                    offset_rows(state_projections, row), active_count, parameters.state_weights, states,
                    accumulate=not self.is_lstm, queue=&queue,
                )
        row = count_active_samples(group, 0) if begin == 0 else 0   # the state before step 0 is zero
        if self.has_weight_grad and row < row_count:
            self.accumulate_weight_gradient(
                offset_rows(saved, row), offset_rows(state_projections, row), row_count - row, sums.state_weights,
                &queue,
            )
        if self.has_weight_grad and self.x:
            self.copy_block(group, begin, end, <real*>self.x, inputs, to_batch=False)
            self.accumulate_weight_gradient(inputs, input_projections, row_count, sums.input_weights, &queue)
        if dx:
            self.multiply_weights(
                input_projections, row_count, parameters.input_weights, inputs, accumulate=False, queue=&queue
            )
            self.copy_block(group, begin, end, dx, inputs, to_batch=True)

    cdef void compute_step_backward(
        self, const SampleGroup* group, Py_ssize_t step, Py_ssize_t first_row, Matrix saved, real* table_sums,
        int thread_index,
    ) noexcept nogil:
        """Backpropagate through the cells of one time step, whose rows start at `first_row` in the block."""
        cdef Matrix input_projections = get_thread_matrix(self.input_projections, thread_index)
        cdef Matrix state_projections = get_thread_matrix(self.state_projections, thread_index)
        cdef Matrix states = get_thread_matrix(self.states, thread_index)
        cdef Matrix cells = get_thread_matrix(self.cells, thread_index)
        cdef Matrix bias_sums = get_thread_matrix(self.bias_sums, thread_index)
        cdef Py_ssize_t prefetch_offset = (1 if group.direction else -1) * self.directions * self.hidden_size
        cdef Py_ssize_t i, position
        cdef CellArgs args
        args.input_bias = get_row(bias_sums, 0)
        args.state_bias = get_row(bias_sums, 1)
        for i in range(count_active_samples(group, step)):
            position = self.get_position(group, i, step)
            args.input_projection = get_row(input_projections, first_row + i)
            args.state_projection = get_row(state_projections, first_row + i)
            args.state = get_row(states, i)
            args.cell = get_row(cells, i)
            args.saved = get_row(saved, first_row + i)
            args.output = NULL if self.last_only else <real*>self.dy + self.get_output_offset(group, position)
            compute_cell(&args, self.is_lstm, True, self.hidden_size, prefetch_offset)
            if self.tokens:
                add_values(args.input_projection, table_sums + self.get_table_offset(position), self.gates_size)
