"""Scaled dot-product attention, one head of one sample at a time, so that the head stays in the cache.

A head's queries are processed in blocks. Their scores are stored as [key][query], with one query per lane, so the
softmax over the keys needs no sum across lanes. The backward pass recomputes them, as in FlashAttention: memory is
linear in the length, and the forward pass saves nothing.
"""
from libc.math cimport INFINITY, sqrt
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcpy, memset

from minidl.kernels.runtime cimport Kernel

from simd.prefetch_queue cimport PrefetchQueue, queue_prefetch
from simd.counter_rng cimport apply_dropout, derive_sample_key, mix_bits
from gemm.panels cimport pack_panel, pad_stride
from runtime.pointers cimport ThreadScratch, allocate_thread_scratch, bind_input, bind_offsets, bind_output, get_scratch
from gemm.microkernel cimport PANEL_WIDTH, GemmArgs, gemm
from simd.vec cimport (
    LANES, blend, get_lane_indices, less, load, load_partial, mask, real, round_up, splat, store, store_partial,
    to_real, vec, vmax,
)
from simd.vecmath cimport vexp_nonpositive

from minidl.kernels.memory import build_offset_table

include "softmax.pxi"
include "heads.pxi"
include "rotary.pxi"


cdef class AttentionForward(AttentionKernel):
    """Writes the concatenated heads to `out` (batch_size, query_length, channels), with 0 at padded positions."""

    cdef real* out

    def __init__(self, queries, keys, options, out):
        self.bind_inputs(queries, keys, options)
        self.plan_work(2)
        self.out = bind_output(self, out, self.batch_size * self.query_length * self.channels)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Compute the work items in [begin, end)."""
        cdef Py_ssize_t item, index
        cdef Head head
        cdef PrefetchQueue queue
        cdef real* out
        for item in range(begin, end):
            head = self.load_head(item, &queue, thread_index)
            self.queue_next_sample(&queue, item, self.out, self.channels)
            for index in range(item * self.group_size, (item + 1) * self.group_size):
                self.select_query_head(&head, index)
                out = self.out + self.get_query_offset(index, self.channels)
                while self.advance_query_block(&head, thread_index):
                    self.apply_block_dropout(&head, head.weights)
                    self.write_block_output(&head, out, thread_index)
                self.zero_positions(out, self.channels, head.query_length, self.query_length)

    cdef void write_block_output(self, const Head* head, real* out, int thread_index) noexcept nogil:
        """Write the weighted sums of the values for the block of queries. `out` is the head's first position."""
        self.sum_over_keys(head, head.weights, head.values, out, self.channels)


include "integer.pxi"


cdef class AttentionDecodeStep(AttentionForward):
    """Stores the keys and values of `qkv`, of one position, in `kv_cache` at `position`, and attends to the cache."""

    cdef const int32_t* position
    cdef real* kv_cache

    def __init__(self, qkv, kv_cache, position, options, out):
        AttentionForward.__init__(self, qkv, kv_cache, options, out)
        if self.query_length != 1 or self.query_stride != self.channels + self.key_stride:
            raise ValueError(f"qkv of shape {qkv.values.shape} is not one position of {kv_cache.values.shape}")
        self.kv_cache = bind_output(self, kv_cache.values, kv_cache.values.size)
        self.position = <int32_t*>self.bind_array(position, "int32", 1, False)

    cdef Py_ssize_t get_key_length(self, Py_ssize_t sample) noexcept nogil:
        """Return the number of cached positions, including the new one. It is the same for every sample."""
        return max(1, min(self.position[0] + 1, self.key_length))

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Update the cache and compute the output for the work items in [begin, end)."""
        cdef Py_ssize_t byte_count = self.head_size * sizeof(real)
        cdef Py_ssize_t item
        cdef const real* new_key
        cdef real* cached_key
        for item in range(begin, end):
            new_key = self.queries + (item // self.key_head_count + 1) * self.query_stride - 2 * self.key_channels
            new_key += item % self.key_head_count * self.head_size
            cached_key = self.kv_cache + self.get_key_offset(item) + (self.get_key_length(0) - 1) * self.key_stride
            memcpy(cached_key, new_key, byte_count)
            memcpy(cached_key + self.key_channels, new_key + self.key_channels, byte_count)
        AttentionForward.compute_range(self, begin, end, thread_index)


cdef class AttentionBackward(AttentionKernel):
    """Fills `query_grad` and `key_grad`, shaped like the projections, from `dy` (batch_size, query_length, channels).

    In self-attention they are the same array.
    """

    cdef const real* dy
    cdef real* query_grad
    cdef real* key_grad
    cdef ThreadScratch score_grad_scratch, row_scratch

    def __init__(self, queries, keys, options, dy, query_grad, key_grad):
        self.bind_inputs(queries, keys, options)
        self.plan_work(4)
        self.dy = bind_input(self, dy, self.batch_size * self.query_length * self.channels)
        self.query_grad = bind_output(self, query_grad, queries.values.size)
        self.key_grad = self.query_grad if keys is queries else bind_output(self, key_grad, keys.values.size)
        self.score_grad_scratch = allocate_thread_scratch(self, self.key_length * self.weight_stride)
        self.row_scratch = allocate_thread_scratch(self, self.query_block * self.row_stride)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Compute the work items in [begin, end)."""
        cdef Py_ssize_t item, index, key_count
        cdef real* key_grad
        cdef Head head
        cdef PrefetchQueue queue
        for item in range(begin, end):
            head = self.load_head(item, &queue, thread_index)
            key_grad = self.key_grad + self.get_key_offset(item)
            self.queue_next_sample(&queue, item, self.dy, self.channels)
            self.queue_next_sample(&queue, item, self.query_grad, self.query_stride)
            # The first query block overwrites the gradients of the keys and values that it attends to. Later blocks
            # accumulate.
            key_count = min(self.query_block, head.key_length) if self.causal else head.key_length
            if head.query_length == 0:
                key_count = 0
            self.zero_positions(key_grad, self.key_stride, key_count, self.key_length)
            self.zero_positions(key_grad + self.key_channels, self.key_stride, key_count, self.key_length)
            for index in range(item * self.group_size, (item + 1) * self.group_size):
                self.select_query_head(&head, index)
                self.backpropagate_head(&head, key_grad, thread_index)

    cdef void backpropagate_head(self, Head* head, real* key_grad, int thread_index) noexcept nogil:
        """Recompute the attention weights of one query head, and backpropagate through them."""
        cdef Py_ssize_t channels = self.channels
        cdef const real* dy = self.dy + self.get_query_offset(head.index, channels)
        cdef real* query_grad = self.query_grad + self.get_query_offset(head.index, self.query_stride)
        # Indexed [key][query]: first the gradient of the weights, then that of the scores.
        cdef real* score_grads = get_scratch(self.score_grad_scratch, thread_index)
        self.zero_positions(query_grad, self.query_stride, head.query_length, self.query_length)
        while self.advance_query_block(head, thread_index):
            self.compute_dot_products(
                head, head.values, dy + head.first_query * channels, channels, score_grads, thread_index
            )
            self.apply_block_dropout(head, score_grads)
            self.apply_softmax(head, score_grads)
            self.apply_block_dropout(head, head.weights)
            self.sum_over_keys(head, score_grads, head.keys, query_grad, self.query_stride)
            self.sum_over_queries(head, score_grads, head.queries, self.query_stride, key_grad, thread_index)
            self.sum_over_queries(head, head.weights, dy, channels, key_grad + self.key_channels, thread_index)

    cdef void sum_over_queries(
        self, const Head* head, const real* weights, const real* query_rows, Py_ssize_t stride, real* target,
        int thread_index,
    ) noexcept nogil:
        """Add the sum over the block's queries of weights[key][query] * query_rows[query] to target[key].

        The rows of `query_rows` are `stride` apart. The first block of a work item overwrites `target`.
        """
        cdef real* rows = get_scratch(self.row_scratch, thread_index)
        pack_panel(
            query_rows + head.first_query * stride, stride, False, head.query_count, self.head_size, rows,
            self.row_stride,
        )
        cdef GemmArgs args = GemmArgs(
            a=weights,
            a_row_offsets=self.weight_row_offsets,
            a_depth_offsets=self.unit_offsets,
            b=rows,
            b_stride=self.row_stride,
            b_panel_stride=PANEL_WIDTH,
            c=target,
            c_stride=self.key_stride,
            rows=head.key_count,
            columns=self.head_size,
            depth=head.query_count,
            accumulate=head.first_query > 0 or head.index % self.group_size > 0,
            prefetch_c=False,
            prefetch_queue=head.prefetch_queue,
            b_end=NULL,
            b_next_offset=0,
            post_ops=NULL,
        )
        gemm(&args)
