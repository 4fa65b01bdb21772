# TF-IDF of hashed n-grams, and its product with a table. A batch of sparse vectors is int32 `indices` and real
# `weights`, both (batch_size, capacity). Each row of `indices` is padded at the end with -1.

cdef enum:
    # An n-gram's hash is a polynomial in its tokens. layers/ngrams.py writes the same one into ONNX graphs.
    HASH_MULTIPLIER = 1000003
    HASH_MODULUS = 2147483647
    SLOTS_PER_NGRAM = 2


cdef class CountNgrams(Kernel):
    """Writes the hashes of each sample's distinct n-grams, and their counts."""

    cdef const int32_t* tokens
    cdef int32_t* hashes
    cdef real* counts
    cdef ThreadScratch scratch
    cdef Py_ssize_t max_length, max_order

    def __init__(self, tokens, Py_ssize_t max_order, hashes, counts):
        self.max_length = tokens.shape[1]
        self.max_order = max_order
        self.tokens = bind_int32(self, tokens, tokens.size)
        self.hashes = <int32_t*>self.bind_array(hashes, "int32", tokens.size * max_order, True)
        self.counts = bind_output(self, counts, hashes.size)
        self.partition_work(len(tokens), 20.0 * hashes.size)
        self.scratch = allocate_thread_scratch(self, SLOTS_PER_NGRAM * self.max_length * max_order)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Count the n-grams of the samples in [begin, end)."""
        cdef int32_t* slots = <int32_t*>get_scratch(self.scratch, thread_index)
        cdef Py_ssize_t sample, offset
        for sample in range(begin, end):
            offset = sample * self.max_length * self.max_order
            self.count_sample(self.tokens + sample * self.max_length, slots, self.hashes + offset, self.counts + offset)

    cdef void count_sample(self, const int32_t* tokens, int32_t* slots, int32_t* hashes, real* counts) noexcept nogil:
        """Fill one sample's rows. `slots` becomes a table with linear probing, from a hash to its index."""
        cdef Py_ssize_t length = 0
        cdef Py_ssize_t distinct_count = 0
        cdef Py_ssize_t start, position
        cdef uint64_t ngram_hash, slot, slot_count
        while length < self.max_length and tokens[length] >= 0:
            length += 1
        slot_count = SLOTS_PER_NGRAM * length * self.max_order
        memset(slots, -1, slot_count * sizeof(int32_t))
        for start in range(length):
            ngram_hash = 0
            for position in range(start, min(start + self.max_order, length)):
                ngram_hash = (ngram_hash * HASH_MULTIPLIER + tokens[position] + 1) % HASH_MODULUS
                slot = hash_index(ngram_hash, 0, 0) * slot_count >> 32
                while slots[slot] >= 0 and hashes[slots[slot]] != <int32_t>ngram_hash:
                    slot = slot + 1 if slot + 1 < slot_count else 0
                if slots[slot] < 0:
                    slots[slot] = distinct_count
                    hashes[distinct_count] = ngram_hash
                    counts[distinct_count] = 0
                    distinct_count += 1
                counts[slots[slot]] += 1
        memset(hashes + distinct_count, -1, (self.max_length * self.max_order - distinct_count) * sizeof(int32_t))


cdef class WeighNgrams(Kernel):
    """Replaces the hashes and counts of `CountNgrams` with the buckets and TF-IDF weights of the known n-grams.

    `vocabulary` (buckets + 1, 2) has, for each bucket, its n-gram's hash divided by the bucket count, and its idf.
    Any other n-gram only adds to the norm, once for each occurrence, with the last row's idf.
    """

    cdef int32_t* indices
    cdef real* weights
    cdef const real* vocabulary
    cdef Py_ssize_t capacity
    cdef uint32_t bucket_count

    def __init__(self, indices, weights, vocabulary):
        self.capacity = indices.shape[1]
        if len(vocabulary) < 2:
            raise ValueError("the vocabulary has no bucket")
        self.bucket_count = len(vocabulary) - 1
        self.indices = <int32_t*>self.bind_array(indices, "int32", indices.size, True)
        self.weights = bind_output(self, weights, indices.size)
        self.vocabulary = bind_input(self, vocabulary, 2 * len(vocabulary))
        self.partition_work(len(indices), 20.0 * indices.size)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Weigh the n-grams of the samples in [begin, end)."""
        cdef real unknown_idf = self.vocabulary[2 * <Py_ssize_t>self.bucket_count + 1]
        cdef Py_ssize_t sample, start, stop, i, bucket
        cdef uint32_t ngram_hash
        cdef double square_sum
        cdef real weight, scale
        for sample in range(begin, end):
            start = stop = sample * self.capacity
            square_sum = 0
            for i in range(start, start + self.capacity):
                if self.indices[i] < 0:
                    break
                ngram_hash = self.indices[i]
                self.indices[i] = -1
                bucket = ngram_hash % self.bucket_count
                weight = self.weights[i]
                if self.vocabulary[2 * bucket] != ngram_hash // self.bucket_count:
                    square_sum += weight * unknown_idf * unknown_idf
                    continue
                weight = self.vocabulary[2 * bucket + 1] * (1 + log(weight) if weight > 1 else 1)
                square_sum += weight * weight
                self.indices[stop] = bucket
                self.weights[stop] = weight
                stop += 1
            scale = 1 / sqrt(square_sum) if square_sum > 0 else 0
            for i in range(start, stop):
                self.weights[i] *= scale


cdef class EmbeddingBag(Kernel):
    """Adds rows of `source`, times `weights`, to the rows of the zeroed `out`.

    Forward, `source` is the table and `out` has a row for each sample. Backward, `source` is dy and `out` is the
    table's gradient. The threads partition the rows of `out`, so each is summed in a fixed order.
    """

    cdef const int32_t* indices
    cdef const real* weights
    cdef const real* source
    cdef real* out
    cdef Py_ssize_t batch_size, capacity, table_row_count, channels
    cdef bint is_backward

    def __init__(self, indices, weights, source, bint is_backward, out):
        self.batch_size, self.capacity = indices.shape
        self.table_row_count, self.channels = (out if is_backward else source).shape
        self.is_backward = is_backward
        self.indices = bind_int32(self, indices, indices.size)
        self.weights = bind_input(self, weights, indices.size)
        self.source = bind_input(
            self, source, (self.batch_size if is_backward else self.table_row_count) * self.channels
        )
        row_count = self.table_row_count if is_backward else self.batch_size
        self.out = bind_output(self, out, row_count * self.channels)
        self.partition_work(row_count, out.size + 2.0 * indices.size * self.channels)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Compute the rows [begin, end) of `out`."""
        cdef Py_ssize_t channels = self.channels
        cdef Py_ssize_t first_sample = 0 if self.is_backward else begin
        cdef Py_ssize_t stop_sample = self.batch_size if self.is_backward else end
        cdef Py_ssize_t sample, i, index, row, c
        cdef const real* addend
        cdef real weight
        fill_zeros(self.out + begin * channels, (end - begin) * channels)
        for sample in range(first_sample, stop_sample):
            for i in range(sample * self.capacity, (sample + 1) * self.capacity):
                index = self.indices[i]
                if not 0 <= index < self.table_row_count:
                    break
                row = index if self.is_backward else sample
                weight = self.weights[i]
                if begin <= row < end:
                    addend = self.source + (sample if self.is_backward else index) * channels
                    for c in range(channels):
                        self.out[row * channels + c] += weight * addend[c]
