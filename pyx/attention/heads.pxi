# Attention for one head at a time, and one block of its queries at a time. It uses softmax.pxi.

cdef enum:
    MAX_PREFETCH_SIZE = 49152   # the largest qkv of one sample for which the cache also has room for the next
    QUERY_BLOCK = 64
    # A block processes every key that its last query attends to, so smaller blocks suit short causal sequences.
    SHORT_CAUSAL_QUERY_BLOCK = 32
    MAX_SHORT_LENGTH = 256

cdef struct Head:
    # A key head of one sample.
    Py_ssize_t query_length, key_length     # without padding
    PrefetchQueue* prefetch_queue
    real* keys              # (key_length, row_stride)
    real* values            # (key_length, row_stride)
    real* weights           # (key_length, weight_stride): the attention weights, indexed [key][query]
    # The current query head, among those that share it.
    Py_ssize_t index        # counted across all samples
    const real* queries
    uint64_t random_key
    # The current block of its queries, and the number of keys that any of them attends to.
    Py_ssize_t first_query, query_count, key_count


cdef inline Py_ssize_t get_length(const int32_t* lengths, Py_ssize_t sample, Py_ssize_t max_length) noexcept nogil:
    """Return the unpadded length of `sample`. `lengths` is NULL if there is no padding."""
    return max(0, min(lengths[sample], max_length)) if lengths else max_length


cdef class AttentionKernel(Kernel):
    """The code that the attention kernels share. A work item is one key head of one sample, with its query heads.

    `queries` and `keys` are the Projections of minidl/kernels/attention.py, and the same one in self-attention.
    """

    cdef const real* queries    # (batch_size, query_length, query_stride)
    cdef const real* keys       # (batch_size, key_length, key_stride); a row ends with its keys, then its values
    cdef const int32_t* query_lengths
    cdef const int32_t* key_lengths
    cdef const int64_t* counters
    cdef Py_ssize_t query_length, key_length, query_stride, key_stride
    cdef Py_ssize_t batch_size, channels, head_count, head_size, layer_index
    cdef Py_ssize_t key_head_count, key_channels
    cdef Py_ssize_t group_size                  # query heads for each key head
    cdef Py_ssize_t query_block                 # queries that are processed together
    cdef Py_ssize_t row_stride, weight_stride   # of the keys and values in scratch, and of the attention weights
    cdef bint causal
    cdef double dropout
    cdef real scale
    cdef const Py_ssize_t* unit_offsets
    cdef const Py_ssize_t* row_offsets  # of the rows of keys or values
    cdef const Py_ssize_t* weight_row_offsets
    cdef ThreadScratch key_scratch, value_scratch, weight_scratch, transpose_scratch

    cdef void bind_inputs(self, queries, keys, options) except *:
        """Validate the shapes, and bind the arrays."""
        self.batch_size, self.query_length, self.query_stride = queries.values.shape
        self.key_length, self.key_stride = keys.values.shape[1:]
        self.head_count, self.key_head_count, self.head_size, self.causal, self.dropout = options[:5]
        self.layer_index = options.layer_index
        self.channels = self.head_count * self.head_size
        self.key_channels = self.key_head_count * self.head_size
        if min(self.head_count, self.key_head_count, self.head_size) < 1 or self.head_count % self.key_head_count:
            raise ValueError(f"the key head count {self.key_head_count} must divide the head count {self.head_count}")
        if self.query_stride < self.channels or self.key_stride < 2 * self.key_channels:
            raise ValueError(f"projections of {self.query_stride} and {self.key_stride} channels lack some heads")
        if self.causal and queries is not keys:
            raise ValueError("only self-attention can be causal")
        self.group_size = self.head_count // self.key_head_count
        self.queries = bind_input(self, queries.values, queries.values.size)
        self.keys = self.queries
        if keys is not queries:
            self.keys = bind_input(self, keys.values, self.batch_size * self.key_length * self.key_stride)
        self.query_lengths = <int32_t*>self.bind_array(queries.lengths, "int32", self.batch_size, False)
        self.key_lengths = <int32_t*>self.bind_array(keys.lengths, "int32", self.batch_size, False)
        self.counters = <int64_t*>self.bind_array(options.counters, "int64", 3, False)

    cdef void plan_work(self, int gemm_count) except *:
        """Partition the work and allocate scratch. `gemm_count` is used only to estimate the FLOPs."""
        cdef Py_ssize_t key_length = self.key_length
        cdef double query_size = self.batch_size * self.query_length * self.channels
        self.scale = 1 / sqrt(self.head_size)
        self.row_stride = round_up(self.head_size, LANES)
        self.query_block = QUERY_BLOCK
        if self.causal and self.query_length <= MAX_SHORT_LENGTH:
            self.query_block = SHORT_CAUSAL_QUERY_BLOCK
        self.query_block = min(self.query_block, round_up(self.query_length, LANES))
        self.weight_stride = pad_stride(self.query_block)
        self.flops = (1.0 if self.causal else 2.0) * gemm_count * key_length * query_size
        self.partition_work(
            self.batch_size * self.key_head_count,
            self.flops / 8 + 2 * query_size + 4.0 * self.batch_size * key_length * self.key_channels,
        )
        self.unit_offsets = bind_offsets(self, build_offset_table((max(self.head_size, self.query_block), 1)))
        self.row_offsets = bind_offsets(self, build_offset_table((key_length, self.row_stride)))
        self.weight_row_offsets = bind_offsets(self, build_offset_table((key_length, self.weight_stride)))
        self.key_scratch = allocate_thread_scratch(self, key_length * self.row_stride)
        self.value_scratch = allocate_thread_scratch(self, key_length * self.row_stride)
        self.weight_scratch = allocate_thread_scratch(self, key_length * self.weight_stride)
        self.transpose_scratch = allocate_thread_scratch(self, self.head_size * self.query_block)

    cdef Head load_head(self, Py_ssize_t item, PrefetchQueue* queue, int thread_index) noexcept nogil:
        """Return the Head of work item `item`, with its keys and values copied to scratch, and reset `queue`."""
        cdef Py_ssize_t sample = item // self.key_head_count
        cdef const real* keys = self.keys + self.get_key_offset(item)
        cdef Head head
        memset(&head, 0, sizeof(head))
        head.key_length = self.get_key_length(sample)
        # With no key to attend to, every query is treated as padding.
        head.query_length = get_length(self.query_lengths, sample, self.query_length) if head.key_length else 0
        head.keys = get_scratch(self.key_scratch, thread_index)
        head.values = get_scratch(self.value_scratch, thread_index)
        head.weights = get_scratch(self.weight_scratch, thread_index)
        pack_panel(keys, self.key_stride, False, head.key_length, self.head_size, head.keys, self.row_stride)
        pack_panel(
            keys + self.key_channels, self.key_stride, False, head.key_length, self.head_size, head.values,
            self.row_stride,
        )
        head.prefetch_queue = queue
        queue.count = 0
        self.queue_next_sample(queue, item, self.queries, self.query_stride)
        return head

    cdef void select_query_head(self, Head* head, Py_ssize_t index) noexcept nogil:
        """Make `head` process the query head `index`, counted across all samples, from its first query on."""
        cdef uint64_t sample_key = derive_sample_key(self.counters, self.layer_index, index // self.head_count)
        head.index = index
        head.queries = self.queries + self.get_query_offset(index, self.query_stride)
        head.random_key = mix_bits(sample_key ^ index % self.head_count)
        head.first_query = 0
        head.query_count = 0
        head.key_count = 0

    cdef Py_ssize_t get_key_length(self, Py_ssize_t sample) noexcept nogil:
        """Return the number of keys that `sample` has."""
        return get_length(self.key_lengths, sample, self.key_length)

    cdef void queue_next_sample(
        self, PrefetchQueue* queue, Py_ssize_t item, const real* array, Py_ssize_t stride
    ) noexcept nogil:
        """Queue this item's equal fraction of the next sample of `array`, which has `stride` values per query.

        A head's own values are too far apart to prefetch as a range.
        """
        cdef Py_ssize_t size = self.query_length * stride // self.key_head_count
        cdef bint is_small = self.query_length * self.query_stride <= MAX_PREFETCH_SIZE
        if item // self.key_head_count + 1 < self.batch_size and is_small:
            queue_prefetch(queue, array, (item + self.key_head_count) * size, size)

    cdef Py_ssize_t get_query_offset(self, Py_ssize_t index, Py_ssize_t stride) noexcept nogil:
        """Return the offset of the query head `index` in an array with `stride` values per query."""
        return index // self.head_count * self.query_length * stride + index % self.head_count * self.head_size

    cdef Py_ssize_t get_key_offset(self, Py_ssize_t item) noexcept nogil:
        """Return the offset of the first key of work item `item` in an array shaped like `keys`."""
        cdef Py_ssize_t row_end = (item // self.key_head_count * self.key_length + 1) * self.key_stride
        return row_end - 2 * self.key_channels + item % self.key_head_count * self.head_size

    cdef bint advance_query_block(self, Head* head, int thread_index) noexcept nogil:
        """Move to the next block of queries and compute its attention weights. Returns False if there is none."""
        head.first_query += head.query_count
        head.query_count = min(self.query_block, head.query_length - head.first_query)
        head.key_count = head.first_query + head.query_count if self.causal else head.key_length
        if head.query_count > 0:
            self.compute_dot_products(
                head, head.keys, head.queries + head.first_query * self.query_stride, self.query_stride, head.weights,
                thread_index,
            )
            if self.causal:
                self.apply_causal_mask(head)
            self.apply_softmax(head, NULL)
        return head.query_count > 0

    cdef void compute_dot_products(
        self, const Head* head, const real* key_rows, const real* query_rows, Py_ssize_t stride, real* target,
        int thread_index,
    ) noexcept nogil:
        """Write target[key][query] = key_rows[key] . query_rows[query]. The rows of `query_rows` are `stride` apart."""
        cdef real* transposed = get_scratch(self.transpose_scratch, thread_index)
        pack_panel(query_rows, stride, True, self.head_size, head.query_count, transposed, self.query_block)
        cdef GemmArgs args = GemmArgs(
            a=key_rows,
            a_row_offsets=self.row_offsets,
            a_depth_offsets=self.unit_offsets,
            b=transposed,
            b_stride=self.query_block,
            b_panel_stride=PANEL_WIDTH,
            c=target,
            c_stride=self.weight_stride,
            rows=head.key_count,
            columns=round_up(head.query_count, LANES),
            depth=self.head_size,
            accumulate=False,
            prefetch_c=False,
            prefetch_queue=head.prefetch_queue,
            b_end=NULL,
            b_next_offset=0,
            post_ops=NULL,
        )
        gemm(&args)

    cdef void apply_causal_mask(self, const Head* head) noexcept nogil:
        """Set the scores of keys that come after their query to -infinity."""
        cdef Py_ssize_t key, query
        cdef real* row
        cdef mask is_masked
        for key in range(1, head.query_count):
            row = head.weights + (head.first_query + key) * self.weight_stride
            for query from 0 <= query < key by LANES:
                is_masked = less(to_real(get_lane_indices()), splat(key - query))
                store(row + query, blend(is_masked, splat(-INFINITY), load(row + query)))

    cdef void apply_softmax(self, const Head* head, real* grads) noexcept nogil:
        """Run the softmax on the block or, given `grads`, its backward pass. Several vectors at once hide latency."""
        cdef Py_ssize_t query = 0
        cdef Py_ssize_t stride = self.weight_stride
        while query < head.query_count:
            if head.query_count - query > 3 * LANES:
                query += run_softmax(head.weights, grads, query, head.key_count, stride, self.scale, 4)
            elif head.query_count - query > LANES:
                query += run_softmax(head.weights, grads, query, head.key_count, stride, self.scale, 2)
            else:
                query += run_softmax(head.weights, grads, query, head.key_count, stride, self.scale, 1)

    cdef void apply_block_dropout(self, const Head* head, real* block) noexcept nogil:
        """Apply dropout to a [key][query] `block`. The mask does not depend on the block size or the padding."""
        cdef Py_ssize_t key
        cdef real* row
        for key in range(head.key_count if self.dropout else 0):
            row = block + key * self.weight_stride
            apply_dropout(
                row, row, round_up(head.query_count, LANES), self.dropout, mix_bits(head.random_key ^ key),
                head.first_query,
            )

    cdef void sum_over_keys(
        self, const Head* head, const real* weights, const real* key_rows, real* target, Py_ssize_t stride
    ) noexcept nogil:
        """Write target[query] = the sum over keys of weights[key][query] * key_rows[key]."""
        cdef GemmArgs args = GemmArgs(
            a=weights,
            a_row_offsets=self.unit_offsets,
            a_depth_offsets=self.weight_row_offsets,
            b=key_rows,
            b_stride=self.row_stride,
            b_panel_stride=PANEL_WIDTH,
            c=target + head.first_query * stride,
            c_stride=stride,
            rows=head.query_count,
            columns=self.head_size,
            depth=head.key_count,
            accumulate=False,
            prefetch_c=False,
            prefetch_queue=head.prefetch_queue,
            b_end=NULL,
            b_next_offset=0,
            post_ops=NULL,
        )
        gemm(&args)

    cdef void zero_positions(self, real* target, Py_ssize_t stride, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
        """Zero one head's channels of `target` at the positions in [start, stop)."""
        cdef Py_ssize_t position
        for position in range(start, stop):
            memset(target + position * stride, 0, self.head_size * sizeof(real))
