# Optimizer steps and gradient clipping over flat arrays, with PyTorch's formulas.
from libc.math cimport pow, sqrt


cdef inline vec flush_to_zero(vec x) noexcept nogil:
    """Return `x` with tiny values set to 0, so that a dead unit's decaying momentum never becomes denormal."""
    return blend(less(vabs(x), splat(1e-32)), splat(0), x)


cdef enum:
    SGD, NESTEROV, ADAM, ADAMW, RMSPROP


cdef class OptimizerStep(Kernel):
    """Updates `values` in place when called. A moment array that `rule` does not use is None."""

    cdef real* values
    cdef const real* grads
    cdef real* first_moments
    cdef real* second_moments
    cdef Py_ssize_t size
    cdef int rule
    cdef double weight_decay, beta1, beta2, eps, learning_rate, step_count

    def __init__(self, str rule, values, grads, first_moments, second_moments, weight_decay, beta1, beta2, eps):
        self.rule = ("sgd", "nesterov", "adam", "adamw", "rmsprop").index(rule)
        self.size = values.size
        self.values = bind_output(self, values, self.size)
        self.grads = bind_input(self, grads, self.size)
        self.first_moments = bind_output(self, first_moments, self.size)
        self.second_moments = bind_output(self, second_moments, self.size)
        self.weight_decay = weight_decay
        self.beta1 = beta1
        self.beta2 = beta2
        self.eps = eps
        self.partition_work(ceil_div(self.size, LANES), (3.0 if second_moments is None else 7.0) * self.size)

    def __call__(self, double learning_rate, double step_count):
        self.learning_rate = learning_rate
        self.step_count = step_count
        self.launch()

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Update the vectors in [begin, end)."""
        cdef real* values = self.values
        cdef const real* grads = self.grads
        cdef real* first_moments = self.first_moments
        cdef real* second_moments = self.second_moments
        cdef Py_ssize_t size = self.size
        cdef Py_ssize_t item, i, remaining
        cdef int rule = self.rule
        cdef bint is_adam = rule == ADAM or rule == ADAMW
        # Adam's two bias corrections are folded into the learning rate and epsilon.
        cdef double bias_correction = sqrt(1 - pow(self.beta2, self.step_count)) if is_adam else 1
        cdef vec learning_rate = splat(
            self.learning_rate * bias_correction / (1 - pow(self.beta1, self.step_count))
            if is_adam
            else self.learning_rate
        )
        cdef vec eps = splat(self.eps * bias_correction)
        cdef vec decay_factor = splat(1 - self.learning_rate * self.weight_decay if rule == ADAMW else 1)
        cdef vec weight_decay = splat(0 if rule == ADAMW else self.weight_decay)
        cdef vec beta1 = splat(self.beta1)
        cdef vec grad_weight1 = splat(1 - self.beta1 if is_adam else 1)
        cdef vec beta2 = splat(self.beta2)
        cdef vec grad_weight2 = splat(1 - self.beta2)
        cdef vec denominator = splat(1)
        cdef vec value, grad, update, second_moment
        for item in range(begin, end):
            i = item * LANES
            remaining = size - item * LANES
            value = load_partial(values + i, remaining)
            update = grad = load_partial(grads + i, remaining) + weight_decay * value
            if second_moments:
                second_moment = flush_to_zero(
                    beta2 * load_partial(second_moments + i, remaining) + grad_weight2 * grad * grad
                )
                store_partial(second_moments + i, second_moment, remaining)
                denominator = vsqrt(second_moment) + eps
            if rule == RMSPROP:
                update = grad / denominator
            if first_moments:
                update = flush_to_zero(beta1 * load_partial(first_moments + i, remaining) + grad_weight1 * update)
                store_partial(first_moments + i, update, remaining)
            if is_adam:
                update = update / denominator
            elif rule == NESTEROV:
                update = grad + beta1 * update
            store_partial(values + i, flush_to_zero(value * decay_factor - learning_rate * update), remaining)


cdef class GradientClamp(ReductionKernel):
    """When called, clamps `grads` to +-`max_value`, multiplies them by `scale`, and sums their squares into `total`."""

    cdef real* grads
    cdef Py_ssize_t size
    cdef real max_value, scale

    def __init__(self, grads, real max_value):
        self.size = grads.size
        self.grads = bind_output(self, grads, self.size)
        self.max_value = max_value
        self.partition_reduction(ceil_div(self.size, VECTORS_PER_SUM * LANES), 2.0 * self.size)

    def __call__(self, real scale):
        self.scale = scale
        return self.launch()

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Process the work items in [begin, end). Each is VECTORS_PER_SUM vectors."""
        cdef real* grads = self.grads
        cdef Py_ssize_t size = self.size
        cdef Py_ssize_t item, i
        cdef vec scale = splat(self.scale)
        cdef vec high = splat(self.max_value)
        cdef vec low = splat(-self.max_value)
        cdef vec grad, squares
        cdef double total = 0
        for item in range(begin, end):
            squares = splat(0)
            for i in range(item * VECTORS_PER_SUM, min((item + 1) * VECTORS_PER_SUM, ceil_div(size, LANES))):
                grad = load_partial(grads + i * LANES, size - i * LANES)
                # Adding 0 * grad turns an infinity into NaN, so that clamping cannot hide it.
                grad = vmin(high, vmax(low, grad)) * scale + splat(0) * grad
                store_partial(grads + i * LANES, grad, size - i * LANES)
                squares = squares + grad * grad
            if sum_lanes(squares) < 1e38:
                total += sum_lanes(squares)
            else:   # the largest gradients overflow when squared in single precision
                for i in range(item * VECTORS_PER_SUM * LANES, min((item + 1) * VECTORS_PER_SUM * LANES, size)):
                    total += <double>grads[i] * grads[i]
        self.partials[thread_index] = total
