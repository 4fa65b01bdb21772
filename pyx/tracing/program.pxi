# Runs a list of instructions on one block of the operands at a time. The registers of a block stay in the L1 cache, so
# memory is read and written once however long the program is, and the dispatch is amortized over the block.

cdef enum:
    REGISTER_FILE_BYTES = 24 * 1024     # leaves a quarter of the smallest common L1 cache free
    MAX_BLOCK_SIZE = 1024               # dispatch is negligible by then
    MIN_BLOCK_SIZE = 512                # below it, dispatch costs more than cache misses would
    REGISTER_PADDING = 80               # for overruns; an odd number of cache lines, which avoids 4K aliasing


cdef class Interpreter(Kernel):
    """Runs `instructions`, int32 (count, 6) in the layout of Instruction.

    `operands` holds (array, role, is_per_row) for each of the first registers. The arrays have one shape and any
    strides. The axes from `column_axis` on are the columns, and the one before them is the rows. A reduction is a
    broadcast view of a contiguous array, and the instructions accumulate into its register.
    """

    cdef const Instruction* instructions
    cdef Operand* operands
    cdef Py_ssize_t instruction_count, operand_count, register_count, register_stride
    cdef Py_ssize_t rows, columns, block_rows, block_columns, row_blocks, column_blocks
    cdef Py_ssize_t instructions_per_stream, prefetch_step
    cdef ThreadScratch register_scratch, state_scratch
    cdef bytearray operand_storage

    def __init__(self, instructions, operands, Py_ssize_t column_axis):
        shape = operands[0][0].shape
        self.instruction_count = len(instructions)
        self.instructions = <Instruction*>self.bind_array(instructions, "int32", 6 * self.instruction_count, False)
        self.operand_count = len(operands)
        self.register_count = max(self.operand_count, instructions[:, 2:].max() + 1)
        self.rows = shape[column_axis - 1]
        self.columns = math.prod(shape[column_axis:])
        self.operand_storage = bytearray(self.operand_count * sizeof(Operand))
        self.operands = <Operand*><char*>self.operand_storage
        cdef Py_ssize_t index
        for index, (array, role, is_per_row) in enumerate(operands):
            self.operands[index].role = ROLE_NAMES.index(role)
            self.operands[index].is_per_row = is_per_row
            self.bind_operand(self.operands + index, array, shape, column_axis)
        self.choose_block_shape(instructions[:, 0].max() >= ROW_SUM or instructions[:, 1].any())
        self.partition_blocks(math.prod(shape[:column_axis - 1]))
        self.plan_prefetches()
        self.register_stride = round_up(self.block_rows * self.block_columns, UNROLLED_SIZE) + REGISTER_PADDING
        self.register_scratch = allocate_thread_scratch(self, self.register_count * self.register_stride)
        self.state_scratch = allocate_thread_scratch(
            self, self.register_count * (sizeof(Register) + sizeof(Block)) // sizeof(real)
        )

    cdef void bind_operand(self, Operand* operand, array, shape, Py_ssize_t column_axis) except *:
        """Fill in the pointer, the strides and the offset tables of `operand`."""
        if array.dtype != get_real_dtype() or array.shape != shape:
            raise ValueError(f"expected {shape} of {get_real_dtype()}, got {array.shape} of {array.dtype}")
        self.arrays.append(array)
        operand.data = <real*><size_t>array.__array_interface__["data"][0]
        axes = [(size, stride // array.itemsize if size > 1 else 0) for size, stride in zip(shape, array.strides)]
        operand.size = math.prod([size for size, stride in axes if stride])
        operand.is_scalar = operand.role == INPUT and operand.size == 1
        self.byte_count += operand.size * sizeof(real)
        operand.outer_offsets = bind_offsets(self, build_offset_table(*axes[:column_axis - 1]))
        operand.row_stride = axes[column_axis - 1][1]
        operand.column_stride = axes[len(axes) - 1][1]
        if operand.is_per_row or operand.column_stride == 1:
            operand.column_layout = CONTIGUOUS
        else:
            operand.column_layout = STRIDED if operand.column_stride else BROADCAST
        for axis in range(column_axis, len(axes) - 1):
            if axes[axis][1] != axes[axis + 1][0] * axes[axis + 1][1] and operand.column_layout != GATHERED:
                operand.column_layout = GATHERED
                operand.column_offsets = bind_offsets(self, build_offset_table(*axes[column_axis:]))

    cdef void choose_block_shape(self, bint needs_whole_rows) except *:
        """Choose the largest block whose registers fit the cache."""
        cdef Py_ssize_t live_count = self.register_count
        cdef Py_ssize_t min_rows = 1
        cdef Py_ssize_t index
        for index in range(self.operand_count):
            live_count -= self.operands[index].is_scalar or self.operands[index].is_per_row
            if self.operands[index].column_layout == STRIDED and self.operands[index].row_stride == 1:
                min_rows = min(self.rows, 16)   # a transposed operand is read in whole cache lines
        cdef Py_ssize_t size = REGISTER_FILE_BYTES // sizeof(real) // max(live_count, 1)
        size = min(max(size, MIN_BLOCK_SIZE), MAX_BLOCK_SIZE)
        self.block_columns = self.columns
        if not needs_whole_rows:
            self.block_columns = min(self.columns, round_up(size // min_rows, UNROLLED_SIZE))
        self.block_rows = max(min_rows, size // self.block_columns)
        # Instructions can use a dense block where it lies in memory if its size is a multiple of UNROLLED_SIZE.
        cdef Py_ssize_t row_multiple = <Py_ssize_t>UNROLLED_SIZE // math.gcd(self.block_columns, UNROLLED_SIZE)
        if row_multiple <= 2 * self.block_rows:
            self.block_rows = max(1, self.block_rows // row_multiple) * row_multiple
        self.block_rows = min(self.block_rows, self.rows)
        self.row_blocks = ceil_div(self.rows, self.block_rows)
        self.column_blocks = ceil_div(self.columns, self.block_columns)

    cdef void partition_blocks(self, Py_ssize_t outer_count) except *:
        """Choose the number of threads, and allocate their partial reductions."""
        cdef Py_ssize_t block_count = outer_count * self.row_blocks * self.column_blocks
        cdef double cost = <double>outer_count * self.rows * self.columns * (2 + self.instruction_count // 4)
        cdef double reduced_size = 1
        cdef Py_ssize_t index
        for index in range(self.operand_count):
            if self.operands[index].role >= SUM_OUTPUT:
                reduced_size += self.operands[index].size
        self.partition_work(block_count, cost)
        # One thread combines the partials, so this many minimize cost / threads + threads * reduced_size.
        self.thread_count = max(1, min(self.thread_count, <int>min(sqrt(cost / reduced_size), 1e6)))
        for index in range(self.operand_count):
            if self.operands[index].role >= SUM_OUTPUT:
                self.operands[index].partials = <real*>self.allocate_workspace(
                    (self.thread_count - 1) * self.operands[index].size * sizeof(real)
                )

    cdef inline real* get_thread_data(self, const Operand* operand, int thread_index) noexcept nogil:
        """Return the array that a thread accesses for `operand`."""
        if operand.role >= SUM_OUTPUT and thread_index > 0:
            return operand.partials + (thread_index - 1) * operand.size
        return operand.data

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Process the blocks in [begin, end)."""
        cdef real* storage = get_scratch(self.register_scratch, thread_index)
        cdef Register* registers = <Register*>get_scratch(self.state_scratch, thread_index)
        cdef Block* held_blocks = <Block*>(registers + self.register_count)     # what each operand's storage holds
        cdef Operand* operand
        cdef Py_ssize_t index, item
        for index in range(self.register_count):
            registers[index] = Register(storage + index * self.register_stride, UNROLLED_SIZE)
        for index in range(self.operand_count):
            operand = self.operands + index
            held_blocks[index] = Block(NULL, 0, 0, 0)
            if operand.is_scalar:
                fill_values(registers[index].values, self.register_stride, operand.data[0])
                registers[index].step = 0
            elif operand.role >= SUM_OUTPUT:
                fill_values(self.get_thread_data(operand, thread_index), operand.size, get_identity(operand))
        for item in range(begin, end):
            self.compute_block(item, registers, held_blocks, thread_index)
        for index in range(self.operand_count):
            if self.operands[index].role >= SUM_OUTPUT:
                reduce_block(self.operands + index, held_blocks[index], registers[index].values)

    cdef void compute_block(
        self, Py_ssize_t item, Register* registers, Block* held_blocks, int thread_index
    ) noexcept nogil:
        """Point the operands' registers at block number `item`, run the instructions, and store the outputs."""
        cdef real* storage = get_scratch(self.register_scratch, thread_index)
        cdef Py_ssize_t row_item = item // self.column_blocks
        cdef Py_ssize_t outer = row_item // self.row_blocks
        cdef Py_ssize_t row = (row_item - outer * self.row_blocks) * self.block_rows
        cdef Py_ssize_t column = (item - row_item * self.column_blocks) * self.block_columns
        cdef Py_ssize_t rows = min(self.block_rows, self.rows - row)
        cdef Py_ssize_t columns = min(self.block_columns, self.columns - column)
        cdef const Operand* operand
        cdef Block block
        cdef Py_ssize_t index
        for index in range(self.operand_count):
            operand = self.operands + index
            if operand.is_scalar:
                continue
            block = Block(self.get_thread_data(operand, thread_index), 0, rows, 1 if operand.is_per_row else columns)
            block.memory += operand.outer_offsets[outer] + row * operand.row_stride
            if operand.column_layout == GATHERED:
                block.first_column = column
            else:
                block.memory += column * operand.column_stride
            registers[index].values = prepare_register(
                operand, block, held_blocks + index, storage + index * self.register_stride
            )
        self.run_instructions(registers, rows, columns)
        for index in range(self.operand_count):
            operand = self.operands + index
            if operand.role == OUTPUT and registers[index].values == storage + index * self.register_stride:
                store_block(operand, held_blocks[index], registers[index].values)

    cdef inline void run_instructions(
        self, const Register* registers, Py_ssize_t rows, Py_ssize_t columns
    ) noexcept nogil:
        """Run the instructions on one block, while they prefetch the next block of each streamed operand.

        Otherwise the one instruction that accesses such an operand would wait for memory, and the others would leave
        the memory bus idle.
        """
        cdef Py_ssize_t size = rows * columns
        cdef Py_ssize_t operand_index = -1
        cdef Py_ssize_t remaining_count = 0     # the instructions that will still prefetch this operand
        cdef Register upcoming = Register(registers[0].values, 0)
        cdef Py_ssize_t index
        for index in range(self.instruction_count):
            while remaining_count == 0 and operand_index + 1 < self.operand_count:
                operand_index += 1
                if self.operands[operand_index].is_streamed:
                    upcoming = Register(registers[operand_index].values + size, self.prefetch_step)
                    remaining_count = self.instructions_per_stream
            run_instruction(self.instructions + index, registers, rows, columns, upcoming)
            if remaining_count and maps_whole_block(self.instructions + index):
                remaining_count -= 1
                upcoming.values += size // UNROLLED_SIZE * upcoming.step
                upcoming.step = upcoming.step if remaining_count else 0

    cdef void plan_prefetches(self) noexcept:
        """Divide the elementwise instructions evenly among the operands that are contiguous from block to block."""
        cdef Py_ssize_t stream_count = 0
        cdef Py_ssize_t elementwise_count = 0
        cdef Operand* operand
        cdef Py_ssize_t index
        for index in range(self.operand_count):
            operand = self.operands + index
            operand.is_streamed = (
                operand.role <= OUTPUT and operand.column_layout == CONTIGUOUS and not operand.is_per_row
                and (operand.row_stride == self.columns or self.rows == 1) and not operand.is_scalar
            )
            stream_count += operand.is_streamed
        for index in range(self.instruction_count):
            elementwise_count += maps_whole_block(self.instructions + index)
        self.instructions_per_stream = max(1, elementwise_count // max(1, stream_count))
        self.prefetch_step = ceil_div(UNROLLED_SIZE, self.instructions_per_stream)

    cdef void reduce_partials(self) noexcept nogil:
        """Combine the threads' reductions in a fixed order."""
        cdef const Operand* operand
        cdef Py_ssize_t index
        cdef int thread_index
        for index in range(self.operand_count):
            operand = self.operands + index
            for thread_index in range(1, self.thread_count if operand.role >= SUM_OUTPUT else 1):
                combine_row(
                    operand.role == MAX_OUTPUT, operand.data, self.get_thread_data(operand, thread_index), operand.size
                )


cdef inline real* prepare_register(
    const Operand* operand, Block block, Block* held_block, real* storage
) noexcept nogil:
    """Return the address at which instructions access `block`: its own memory if possible, or else `storage`.

    While consecutive blocks are the same, as for a per-channel operand, an input is not loaded again and a reduction
    keeps accumulating in `storage`.
    """
    cdef Py_ssize_t size = block.rows * block.columns
    if operand.role <= OUTPUT and size % UNROLLED_SIZE == 0 and is_dense_block(operand, block):
        return block.memory
    if not is_same_block(block, held_block[0]):
        if operand.role == INPUT:
            load_block(operand, block, storage)
        elif operand.role >= SUM_OUTPUT:
            reduce_block(operand, held_block[0], storage)
            fill_values(storage, size, get_identity(operand))
        held_block[0] = block
    return storage
