# Connectionist temporal classification (Graves et al., 2006), by the forward-backward algorithm in log space.
# A sample with L labels has 2 L + 1 states: its labels, with a blank before, between and after them.
from libc.stdint cimport int32_t

from simd.vec cimport get_lane, load, store

cdef real LOG_ZERO = -1e30  # finite, so that the difference of two of them is not NaN

cdef enum:
    STATE_MARGIN = 2    # a path advances by up to two states in a step, so rows have so many LOG_ZERO at each end


cdef inline vec add_log_probabilities(vec a, vec b, vec c) noexcept nogil:
    """Return log(exp(a) + exp(b) + exp(c))."""
    cdef vec maximum = vmax(a, vmax(b, c))
    return maximum + vlog(vexp_nonpositive(a - maximum) + vexp_nonpositive(b - maximum) + vexp_nonpositive(c - maximum))


cdef class Ctc(ReductionKernel):
    """Sums -log p(labels | logits) / max(label count, 1) over the samples, and fills the gradient of their mean.

    `logits` and `gradient` are (batch_size, length, class_count), of which sample n has `lengths[n]` positions.
    `labels` is int32 (batch_size, max_label_count), and a sample's labels end at the first that is no class.
    """

    cdef const real* logits
    cdef const int32_t* labels
    cdef const int32_t* lengths
    cdef real* gradient
    cdef Py_ssize_t batch_size, length, class_count, max_label_count, blank
    cdef Py_ssize_t row_size    # of the arrays in scratch, which have a value for each state, and margins
    cdef ThreadScratch scratch

    def __init__(self, logits, labels, lengths, gradient, Py_ssize_t blank):
        self.batch_size, self.length, self.class_count = logits.shape
        self.max_label_count = labels.shape[1]
        self.blank = blank
        if not 0 <= blank < self.class_count:
            raise ValueError(f"blank must be from 0 to {self.class_count - 1}, not {blank}")
        self.logits = bind_input(self, logits, logits.size)
        self.labels = <int32_t*>self.bind_array(labels, "int32", self.batch_size * self.max_label_count, False)
        self.lengths = <int32_t*>self.bind_array(lengths, "int32", self.batch_size, False)
        self.gradient = bind_output(self, gradient, logits.size)
        self.row_size = round_up(2 * self.max_label_count + 1, LANES) + 2 * STATE_MARGIN
        self.partition_reduction(
            self.batch_size, 4.0 * self.batch_size * self.length * (self.class_count + self.row_size)
        )
        self.scratch = allocate_thread_scratch(self, (2 * self.length + 4) * self.row_size)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Compute the samples in [begin, end)."""
        cdef Py_ssize_t sample
        self.partials[thread_index] = 0
        for sample in range(begin, end):
            self.partials[thread_index] += self.compute_sample(sample, get_scratch(self.scratch, thread_index))

    cdef double compute_sample(self, Py_ssize_t sample, real* scratch) noexcept nogil:
        """Return one sample's loss, and write its gradient."""
        cdef const int32_t* labels = self.labels + sample * self.max_label_count
        cdef Py_ssize_t length = max(0, min(self.lengths[sample], self.length)) if self.lengths else self.length
        cdef Py_ssize_t row_size = self.row_size
        cdef Py_ssize_t label_count = 0
        cdef Py_ssize_t i, position
        while label_count < self.max_label_count and 0 <= labels[label_count] < self.class_count:
            label_count += 1
        cdef Py_ssize_t state_count = 2 * label_count + 1
        cdef real scale = 1.0 / (max(label_count, 1) * self.batch_size)
        for i in range((2 * self.length + 4) * row_size):
            scratch[i] = LOG_ZERO
        # 0 where a path may enter a state from two states before: a label that differs from the previous label.
        cdef real* skips = scratch + STATE_MARGIN
        cdef real* emissions = skips + row_size                 # (length, states): log p(state's class)
        cdef real* alphas = emissions + self.length * row_size  # (1 + length, states): log p(prefix ends in state)
        for i in range(1, label_count):
            if labels[i] != labels[i - 1]:
                skips[2 * i + 1] = 0
        for position in range(length):
            self.compute_emissions(
                sample * self.length + position, labels, label_count, scale, emissions + position * row_size
            )

        cdef real* row = alphas
        row[0] = 0
        for position in range(length):
            for i from 0 <= i < state_count by LANES:
                store(
                    row + row_size + i,
                    load(emissions + position * row_size + i)
                    + add_log_probabilities(load(row + i), load(row + i - 1), load(row + i - 2) + load(skips + i)),
                )
            row += row_size
        cdef real log_likelihood = get_lane(
            add_log_probabilities(splat(row[state_count - 1]), splat(row[state_count - 2]), splat(LOG_ZERO)), 0
        )
        if self.gradient:
            for i in range(length * self.class_count, self.length * self.class_count):
                self.gradient[sample * self.length * self.class_count + i] = 0
            self.subtract_posteriors(sample, length, label_count, scale, skips)
        return -log_likelihood / max(label_count, 1)

    cdef void compute_emissions(
        self, Py_ssize_t row, const int32_t* labels, Py_ssize_t label_count, real scale, real* emissions
    ) noexcept nogil:
        """Write each state's log-probability under one `row` of logits, and `scale` * softmax to its gradient."""
        cdef Py_ssize_t class_count = self.class_count
        cdef const real* logits = self.logits + row * class_count
        cdef real maximum = logits[0]
        cdef vec total = splat(0)
        cdef vec exponentials
        cdef Py_ssize_t i
        for i in range(1, class_count):
            maximum = max(maximum, logits[i])
        for i from 0 <= i < class_count by LANES:
            exponentials = vexp_nonpositive(vmin(splat(0), load_partial(logits + i, class_count - i) - splat(maximum)))
            total = total + blend(less(to_real(get_lane_indices()), splat(class_count - i)), exponentials, splat(0))
        cdef real log_total = get_lane(vlog(splat(sum_lanes(total))), 0)
        for i in range(2 * label_count + 1):
            emissions[i] = logits[labels[i // 2] if i % 2 else self.blank] - maximum - log_total
        for i from 0 <= i < (class_count if self.gradient else 0) by LANES:
            exponentials = load_partial(logits + i, class_count - i) - splat(maximum) - splat(log_total)
            exponentials = vexp_nonpositive(vmin(splat(0), exponentials))
            store_partial(self.gradient + row * class_count + i, exponentials * splat(scale), class_count - i)

    cdef void subtract_posteriors(
        self, Py_ssize_t sample, Py_ssize_t length, Py_ssize_t label_count, real scale, real* skips
    ) noexcept nogil:
        """Run the backward recursion, and subtract `scale` times each class's posterior from the gradient."""
        cdef const int32_t* labels = self.labels + sample * self.max_label_count
        cdef Py_ssize_t row_size = self.row_size
        cdef Py_ssize_t state_count = 2 * label_count + 1
        cdef real* emissions = skips + row_size
        cdef real* alphas = emissions + (self.length + 1) * row_size    # from position 0 on
        cdef real* betas = alphas + self.length * row_size              # log p(the suffix from a position | state)
        cdef real* posteriors = betas + row_size
        cdef real* gradient
        cdef Py_ssize_t position, i
        cdef real maximum, total
        cdef vec suffix
        betas[state_count - 1] = 0
        for position in range(length - 1, -1, -1):
            # A state depends only on itself and later states, so the update is in place.
            for i from 0 <= i < state_count by LANES:
                suffix = add_log_probabilities(
                    load(betas + i), load(betas + i + 1), load(betas + i + 2) + load(skips + i + 2)
                )
                store(betas + i, suffix + load(emissions + position * row_size + i))
                store(posteriors + i, suffix + load(alphas + position * row_size + i))
            # Normalizing each position, instead of by the likelihood, cancels the rounding error of long sums.
            maximum = LOG_ZERO
            for i in range(state_count):
                maximum = max(maximum, posteriors[i])
            total = 0
            for i from 0 <= i < state_count by LANES:
                suffix = vexp_nonpositive(load(posteriors + i) - splat(maximum))
                store(posteriors + i, suffix)
                total += sum_lanes(suffix)
            gradient = self.gradient + (sample * self.length + position) * self.class_count
            for i in range(state_count):
                gradient[labels[i // 2] if i % 2 else self.blank] -= posteriors[i] * (scale / total)
