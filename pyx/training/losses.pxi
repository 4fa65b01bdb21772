# Each loss sums its value and, if it has a `gradient` array, writes the gradient of its mean in the same pass.
from minidl.kernels.runtime cimport Kernel

from simd.transposed_rows cimport exponentiate_columns, load_transposed, max_columns, softmax_columns, store_transposed
from runtime.pointers cimport ThreadScratch, allocate_thread_scratch, bind_input, bind_output, get_scratch
from simd.vec cimport (
    LANES, blend, ceil_div, equal, gather, get_lane_indices, less, load_partial, real, round_up, splat, store_partial,
    sum_lanes, to_int, to_real, vec, vmax, vmin, vsqrt,
)
from simd.vecmath cimport vabs, vexp_nonpositive, vlog

cdef enum:
    VECTORS_PER_SUM = 64    # vectors that are summed in single precision before the sum is added to a double


cdef inline vec load_labels(const real* labels, Py_ssize_t remaining) noexcept nogil:
    """Load up to `remaining` labels. Lanes past the end are -1, the ignored label."""
    return blend(less(to_real(get_lane_indices()), splat(remaining)), load_partial(labels, remaining), splat(-1))


cdef class ReductionKernel(Kernel):
    """A kernel whose threads each write one of `partials`, which are then summed in order into `total`."""

    cdef double* partials
    cdef readonly double total

    cdef void partition_reduction(self, Py_ssize_t work_item_count, double cost) except *:
        """Call `partition_work`, and allocate one partial sum per thread."""
        self.partition_work(work_item_count, cost)
        self.partials = <double*>self.allocate_workspace(self.thread_count * sizeof(double))

    cdef void reduce_partials(self) noexcept nogil:
        """Sum the partial sums into `total`."""
        cdef int thread_index
        self.total = 0
        for thread_index in range(self.thread_count):
            self.total += self.partials[thread_index]


cdef class LabelWeightSum(ReductionKernel):
    """Sums the class weights of the labels that are not ignored. The loss's gradient is divided by this sum."""

    cdef const real* labels
    cdef const real* class_weights
    cdef Py_ssize_t rows

    def __init__(self, labels, class_weights):
        self.rows = labels.size
        self.labels = bind_input(self, labels, labels.size)
        if class_weights is not None:
            self.class_weights = bind_input(self, class_weights, class_weights.size)
        self.partition_reduction(ceil_div(self.rows, VECTORS_PER_SUM * LANES), self.rows)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Sum the work items in [begin, end). Each is VECTORS_PER_SUM vectors of labels."""
        cdef Py_ssize_t item, first_row, row
        cdef vec weights = splat(1)
        cdef vec labels, total
        self.partials[thread_index] = 0
        for item in range(begin, end):
            total = splat(0)
            first_row = item * VECTORS_PER_SUM * LANES
            for row from first_row <= row < min(first_row + VECTORS_PER_SUM * LANES, self.rows) by LANES:
                labels = load_labels(self.labels + row, self.rows - row)
                if self.class_weights:
                    weights = gather(self.class_weights, to_int(vmax(labels, splat(0))))
                total = total + blend(less(labels, splat(0)), splat(0), weights)
            self.partials[thread_index] += sum_lanes(total)


cdef class LossKernel(ReductionKernel):
    """A loss whose mean is total / get_weight(). Labels are reals, so that they load as vectors."""

    cdef const real* output
    cdef const real* targets
    cdef real* gradient
    cdef Py_ssize_t rows, class_count
    cdef double count                           # the total weight, if every label counts equally
    cdef readonly LabelWeightSum weight_kernel  # otherwise this computes it, and must be launched first

    cdef void bind_arrays(self, output, targets, gradient, Py_ssize_t class_count) except *:
        """Bind `output` and `gradient` (rows, class_count), and `targets` (rows,)."""
        self.class_count = class_count
        self.rows = output.size // class_count
        self.count = self.rows
        self.output = bind_input(self, output, self.rows * class_count)
        self.targets = bind_input(self, targets, self.rows)
        self.gradient = bind_output(self, gradient, self.rows * class_count)

    cdef double get_total_weight(self) noexcept nogil:
        """Return the denominator of the mean loss."""
        return self.count if self.weight_kernel is None else self.weight_kernel.total

    def get_weight(self):
        """Return the denominator of the mean loss, for Python."""
        return self.get_total_weight()


cdef class CrossEntropy(LossKernel):
    """The sum over classes c of t[c] * -log(softmax(x)[c]), where t is the smoothed, class-weighted label."""

    cdef const real* class_weights
    cdef real smoothing
    cdef ThreadScratch scratch

    def __init__(self, output, labels, gradient, Py_ssize_t class_count, class_weights, real smoothing):
        self.bind_arrays(output, labels, gradient, class_count)
        self.class_weights = bind_input(self, class_weights, class_count)
        self.smoothing = smoothing
        self.weight_kernel = LabelWeightSum(labels, class_weights)
        self.partition_reduction(ceil_div(self.rows, LANES), 8.0 * self.rows * class_count)
        self.scratch = allocate_thread_scratch(self, 2 * round_up(class_count, LANES) * LANES)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Compute the work items in [begin, end). Each is LANES rows, transposed so that a vector is a class."""
        cdef Py_ssize_t class_count = self.class_count
        cdef Py_ssize_t item, row, c
        cdef vec* logits = <vec*>get_scratch(self.scratch, thread_index)
        cdef vec* targets = logits + round_up(class_count, LANES)
        cdef vec labels, off_value, max_logit, target_sum, loss, normalizer, softmax_scale
        cdef vec on_value = splat(1 - self.smoothing)
        cdef vec scale = splat(1 / self.get_total_weight() if self.get_total_weight() else 0)
        cdef double total = 0
        for item in range(begin, end):
            row = item * LANES
            labels = load_labels(self.targets + row, self.rows - row)
            off_value = blend(less(labels, splat(0)), splat(0), splat(self.smoothing / class_count))
            load_transposed(self.output + row * class_count, self.rows - row, class_count, logits)
            max_logit = max_columns(logits, class_count)
            target_sum = splat(0)
            loss = splat(0)
            for c in range(class_count):
                targets[c] = blend(equal(labels, splat(c)), on_value + off_value, off_value)
                if self.class_weights:
                    targets[c] = targets[c] * splat(self.class_weights[c])
                target_sum = target_sum + targets[c]
                loss = loss + targets[c] * (max_logit - logits[c])
            normalizer = exponentiate_columns(logits, class_count, max_logit)
            total += sum_lanes(loss + target_sum * vlog(normalizer))
            if self.gradient:
                softmax_scale = target_sum / normalizer
                for c in range(class_count):
                    logits[c] = (logits[c] * softmax_scale - targets[c]) * scale
                store_transposed(logits, self.rows - row, class_count, self.gradient + row * class_count)
        self.partials[thread_index] = total


cdef class Dice(LossKernel):
    """For each sample, 1 - the mean over classes of (2 * intersection + smooth) / (predicted + true + smooth).

    A single logit x stands for two classes, since the softmax of (0, x) is the sigmoid of x.
    """

    cdef Py_ssize_t pixels, first_class
    cdef real smooth
    cdef ThreadScratch scratch

    def __init__(self, output, labels, gradient, Py_ssize_t class_count, bint include_background, real smooth):
        cdef Py_ssize_t batch_size = len(output)
        self.bind_arrays(output, labels, gradient, class_count)
        self.count = batch_size
        self.pixels = self.rows // batch_size
        self.first_class = not include_background
        self.smooth = smooth
        self.partition_reduction(batch_size, 16.0 * self.rows * class_count)
        self.scratch = allocate_thread_scratch(self, 3 * (class_count + 1 + LANES) * LANES)

    cdef vec load_probabilities(self, Py_ssize_t row, Py_ssize_t remaining, vec* probabilities) noexcept nogil:
        """Return the labels of LANES pixels from `row` on, and write their `probabilities`, which are 0 if ignored."""
        cdef Py_ssize_t class_count = max(self.class_count, 2)
        cdef Py_ssize_t c
        cdef vec labels = load_labels(self.targets + row, remaining)
        probabilities[0] = splat(0)
        load_transposed(
            self.output + row * self.class_count, remaining, self.class_count,
            probabilities + class_count - self.class_count,
        )
        softmax_columns(probabilities, class_count)
        for c in range(class_count):
            probabilities[c] = probabilities[c] * blend(less(labels, splat(0)), splat(0), splat(1))
        return labels

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Compute the samples in [begin, end): one pass over the pixels for the loss, and a second for the gradient."""
        cdef Py_ssize_t class_count = max(self.class_count, 2)
        cdef Py_ssize_t sample, vector, row, remaining, c
        cdef vec* probabilities = <vec*>get_scratch(self.scratch, thread_index)
        cdef vec* intersections = probabilities + class_count + LANES
        cdef vec* sizes = intersections + class_count
        cdef vec labels, is_label, mean
        cdef double total = 0
        cdef double score, size, class_weight
        for sample in range(begin, end):
            for c in range(class_count):
                intersections[c] = sizes[c] = splat(0)
            for vector in range(ceil_div(self.pixels, LANES)):
                labels = self.load_probabilities(
                    sample * self.pixels + vector * LANES, self.pixels - vector * LANES, probabilities
                )
                for c in range(class_count):
                    is_label = blend(equal(labels, splat(c)), splat(1), splat(0))
                    intersections[c] = intersections[c] + probabilities[c] * is_label
                    sizes[c] = sizes[c] + probabilities[c] + is_label
            # From here on, the loss's derivative by probability c is intersections[c] if c is the label, and sizes[c]
            # otherwise.
            for c in range(class_count):
                class_weight = 1.0 / (class_count - self.first_class) if c >= self.first_class else 0
                size = sum_lanes(sizes[c]) + self.smooth
                score = (2 * sum_lanes(intersections[c]) + self.smooth) / size
                total += class_weight * (1 - score)
                intersections[c] = splat(class_weight * (score - 2) / size / self.count)
                sizes[c] = splat(class_weight * score / size / self.count)
            for vector in range(ceil_div(self.pixels, LANES) if self.gradient else 0):
                row = sample * self.pixels + vector * LANES
                remaining = self.pixels - vector * LANES
                labels = self.load_probabilities(row, remaining, probabilities)
                mean = splat(0)
                for c in range(class_count):
                    mean = mean + probabilities[c] * blend(equal(labels, splat(c)), intersections[c], sizes[c])
                for c in range(class_count):
                    probabilities[c] = (
                        probabilities[c] * (blend(equal(labels, splat(c)), intersections[c], sizes[c]) - mean)
                    )
                store_transposed(
                    probabilities + class_count - self.class_count, remaining, self.class_count,
                    self.gradient + row * self.class_count,
                )
        self.partials[thread_index] = total


cdef enum:
    MSE, HUBER, BINARY, MAE, QUANTILE


cdef class PointwiseLoss(LossKernel):
    """An elementwise loss. `parameter` is Huber's delta, the binary loss's weight of positives, or the quantile."""

    cdef int loss_type
    cdef real parameter

    def __init__(self, output, targets, gradient, str name, real parameter=0):
        self.bind_arrays(output, targets, gradient, 1)
        self.loss_type = ("mse", "huber", "binary", "mae", "quantile").index(name)
        self.parameter = parameter
        self.weight_kernel = LabelWeightSum(targets, None) if self.loss_type == BINARY else None
        self.partition_reduction(ceil_div(self.rows, LANES), 3.0 * self.rows)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Compute the vectors in [begin, end)."""
        cdef Py_ssize_t size = self.rows
        cdef Py_ssize_t item, i
        cdef vec losses = splat(0)
        cdef vec x, target, error, loss, derivative, exp_negative, positive_weight, negative_weight
        cdef vec parameter = splat(self.parameter)
        cdef vec scale = splat(1 / self.get_total_weight() if self.get_total_weight() else 0)
        cdef vec derivative_below = splat(-1 if self.loss_type == MAE else -self.parameter)
        cdef vec derivative_above = splat(1 if self.loss_type == MAE else 1 - self.parameter)
        cdef double total = 0
        for item in range(begin, end):
            i = item * LANES
            x = load_partial(self.output + i, size - i)
            error = x - load_partial(self.targets + i, size - i)
            if self.loss_type == MSE:
                loss = error * error
                derivative = error + error
            elif self.loss_type == HUBER:
                derivative = vmin(parameter, vmax(splat(0) - parameter, error))
                loss = derivative * (error - splat(0.5) * derivative)
            elif self.loss_type != BINARY:
                derivative = blend(
                    less(error, splat(0)), derivative_below, blend(less(splat(0), error), derivative_above, splat(0))
                )
                loss = derivative * error
            else:
                target = load_labels(self.targets + i, size - i)
                positive_weight = blend(less(target, splat(0)), splat(0), parameter * target)
                negative_weight = blend(less(target, splat(0)), splat(0), splat(1) - target)
                # -log(sigmoid(x)) = max(-x, 0) + log(1 + exp(-|x|)), which cannot overflow.
                exp_negative = vexp_nonpositive(splat(0) - vabs(x))
                loss = positive_weight * vmax(splat(0), splat(0) - x) + negative_weight * vmax(splat(0), x)
                loss = loss + (positive_weight + negative_weight) * vlog(splat(1) + exp_negative)
                derivative = blend(
                    less(x, splat(0)), negative_weight * exp_negative - positive_weight,
                    negative_weight - positive_weight * exp_negative,
                )
                derivative = derivative / (splat(1) + exp_negative)
            if self.gradient:
                store_partial(self.gradient + i, derivative * scale, size - i)
            losses = losses + loss
            if item % VECTORS_PER_SUM == 0:
                total = <real>(total + sum_lanes(losses))
                losses = splat(0)
        self.partials[thread_index] = total + sum_lanes(losses)
