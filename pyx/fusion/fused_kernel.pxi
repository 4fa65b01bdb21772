# The layers next to a convolution or dense layer (bias, batch norm, ReLU, add, concat) act on each channel separately.
# Its kernel therefore applies them as it reads and writes, on a work item small enough to stay in the cache:
#
#     input --apply_prologue--> scratch --kernel--> epilogue.values, raw --apply_epilogue--> epilogue.values, final
#                                                                               |
#                                                   sums (threads, 2, channels) + --reduce_partials--> (2, channels)
#
# Arrays are channels-last. A pixel is one row of channels, whatever the other axes are. Python describes both ends
# with the classes in minidl/kernels/fusion.py. The Kernel base class is in runtime/runtime.pyx.
from simd.channel_vectors cimport can_fold_pixels


cdef class FusedKernel(Kernel):
    """A kernel that writes through an Epilogue. A subclass calls `bind_epilogue` and implements `compute_item`."""

    cdef Epilogue epilogue
    cdef double* totals     # (2, channels): the caller's sums, or NULL

    cdef void bind_epilogue(self, epilogue, Py_ssize_t pixels, Py_ssize_t channels) except *:
        """Bind the arrays of a Python Epilogue of shape (pixels, channels), or None. Call `partition_work` first."""
        cdef Epilogue* bound = &self.epilogue
        cdef Py_ssize_t size = pixels * channels
        bound.channels = channels
        if epilogue is None:
            return
        bound.values = bind_output(self, epilogue.values, size)
        bound.addend = bind_input(self, epilogue.addend, size)
        bound.scale = bind_input(self, epilogue.scale, channels)
        bound.shift = bind_input(self, epilogue.shift, channels)
        bound.clamp_max = epilogue.relu_max
        if bound.scale != NULL or bound.shift != NULL:
            bound.operations |= OP_AFFINE
        if bound.addend != NULL:
            bound.operations |= OP_ADD
        if bound.clamp_max != 0:
            bound.operations |= OP_RELU

        cdef Prologue gate = bind_prologue(self, epilogue.relu_input, pixels, channels)
        bound.gate_input = gate.values
        bound.gate_scale = gate.scale
        bound.gate_shift = gate.shift
        bound.gate_max = gate.clamp_max
        if bound.gate_input != NULL:
            bound.operations |= OP_RELU_BACKWARD
        if epilogue.multiplier is not None:
            bound.gate_input = bind_input(self, epilogue.multiplier, size)
            bound.operations |= OP_ACTIVATION_BACKWARD
        if epilogue.activation is not None:
            bound.activation = ACTIVATION_NAMES.index(epilogue.activation.name)
            bound.negative_slope = epilogue.activation.negative_slope
            bound.derivatives = bind_output(self, epilogue.derivatives, size)
            bound.operations |= OP_ACTIVATION

        self.totals = <double*>self.bind_array(epilogue.sums, "float64", 2 * channels, True)
        if self.totals == NULL:
            return
        bound.sums = <double*>self.allocate_workspace(
            self.thread_count * 2 * get_sums_stride(channels) * sizeof(double)
        )
        bound.norm_input = bind_input(self, epilogue.norm_input, size)
        bound.norm_mean = bind_input(self, epilogue.norm_mean, channels)
        bound.operations |= OP_SUM_SQUARES if bound.norm_input == NULL else OP_SUM_PRODUCTS
        if bound.norm_input != NULL and bound.norm_input == bound.gate_input:   # the profiler counts an array once
            self.byte_count -= size * sizeof(real)

    cdef void compute_item(
        self, Py_ssize_t item, bint is_first_item, const Epilogue* epilogue, int thread_index
    ) noexcept nogil:
        """Compute one work item. `epilogue` is this thread's copy, with its own sums. Subclasses override this."""

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Zero this thread's sums, and call `compute_item` for each work item in [begin, end)."""
        cdef Epilogue epilogue = self.epilogue
        cdef Py_ssize_t size = 2 * get_sums_stride(epilogue.channels)
        cdef Py_ssize_t item
        if epilogue.sums != NULL:
            epilogue.sums += thread_index * size
            memset(epilogue.sums, 0, size * sizeof(double))
        for item in range(begin, end):
            self.compute_item(item, item == begin, &epilogue, thread_index)

    cdef void reduce_partials(self) noexcept nogil:
        """Add the sums of every thread, and of every pixel of a folded vector, in a fixed order."""
        cdef Py_ssize_t channels = self.epilogue.channels
        cdef Py_ssize_t stride = get_sums_stride(channels)
        cdef Py_ssize_t row, fold, channel
        cdef const double* sums
        cdef double* totals
        if self.totals == NULL:
            return
        memset(self.totals, 0, 2 * channels * sizeof(double))
        for row in range(2 * self.thread_count):
            totals = self.totals + row % 2 * channels
            for fold in range(LANES // channels if can_fold_pixels(channels) else 1):
                sums = self.epilogue.sums + row * stride + fold * channels
                for channel in range(channels):
                    totals[channel] += sums[channel]


cdef class FusedCopy(FusedKernel):
    """Evaluates a prologue (..., channels) and writes it through an epilogue, with no operation between them."""

    cdef Prologue prologue
    cdef Py_ssize_t pixels, pixels_per_item

    def __init__(self, prologue, epilogue):
        cdef Py_ssize_t channels = prologue.values.shape[prologue.values.ndim - 1]
        self.pixels = prologue.values.size // channels
        self.pixels_per_item = max(16, L1_BLOCK_SIZE // channels)
        self.partition_work(ceil_div(self.pixels, self.pixels_per_item), 2 * self.pixels * channels)
        self.prologue = bind_prologue(self, prologue, self.pixels, channels)
        self.bind_epilogue(epilogue, self.pixels, channels)
        if (
            self.epilogue.values == NULL
            and (not is_identity(&self.prologue) or self.epilogue.operations & ~(OP_SUM_SQUARES | OP_SUM_PRODUCTS))
        ):
            raise ValueError("an epilogue without values can only compute the sums of an identity prologue")

    cdef void compute_item(
        self, Py_ssize_t item, bint is_first_item, const Epilogue* epilogue, int thread_index
    ) noexcept nogil:
        """Process one block of `pixels_per_item` pixels."""
        cdef Py_ssize_t pixel = item * self.pixels_per_item
        cdef Py_ssize_t count = min(self.pixels_per_item, self.pixels - pixel)
        cdef const real* raw = read_pixels(&self.prologue, pixel, count, epilogue.values + pixel * epilogue.channels)
        apply_epilogue_to_channels(epilogue, raw, pixel, count, 0, epilogue.channels)
