# The per-channel arithmetic of batch norm. An Epilogue computes its sums, and a Prologue applies its scale and shift.

cdef class BatchNormCoefficients(Kernel):
    """Fills `coefficients` (4, channels) with the scale, the shift, the mean and the inverse standard deviation.

    With `sums` (2, channels) over `count` values it uses the batch statistics, and updates the running ones. Otherwise
    it uses the running statistics.
    """

    cdef const double* sums
    cdef const real* weight
    cdef const real* bias
    cdef const real* input_bias     # the previous layer's bias, which the sums and the values do not include
    cdef real* running_mean
    cdef real* running_var
    cdef real* coefficients
    cdef double count, eps, momentum
    cdef Py_ssize_t channels

    def __init__(self, sums, count, weight, bias, input_bias, running_mean, running_var, eps, momentum, coefficients):
        self.channels = weight.size
        self.count = count
        self.eps = eps
        self.momentum = momentum
        self.sums = <double*>self.bind_array(sums, "float64", 2 * self.channels, False)
        self.weight = bind_input(self, weight, self.channels)
        self.bias = bind_input(self, bias, self.channels)
        self.input_bias = bind_input(self, input_bias, self.channels)
        self.running_mean = bind_output(self, running_mean, self.channels)
        self.running_var = bind_output(self, running_var, self.channels)
        self.coefficients = bind_output(self, coefficients, 4 * self.channels)
        self.partition_work(1, 0)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Compute every channel. There is only one work item."""
        cdef Py_ssize_t channels = self.channels
        cdef Py_ssize_t c
        cdef double bessel_factor = self.count / max(self.count - 1, 1)
        cdef double mean, variance, input_bias, inverse_std
        for c in range(channels):
            input_bias = 0 if self.input_bias == NULL else self.input_bias[c]
            if self.sums == NULL:
                mean = <real>(self.running_mean[c] - input_bias)    # stored models' predictions depend on this rounding
                variance = self.running_var[c]
            else:
                mean = self.sums[c] / self.count
                variance = self.sums[channels + c] / self.count - mean * mean
                variance = 0 if variance < 0 else variance
                if isfinite(<real>variance):    # a step that overflows must not corrupt the running statistics
                    self.running_mean[c] += self.momentum * (mean + input_bias - self.running_mean[c])
                    self.running_var[c] += self.momentum * (variance * bessel_factor - self.running_var[c])
            inverse_std = 1 / sqrt(variance + self.eps)
            self.coefficients[c] = self.weight[c] * inverse_std
            self.coefficients[channels + c] = self.bias[c] - mean * self.coefficients[c]
            self.coefficients[2 * channels + c] = mean
            self.coefficients[3 * channels + c] = inverse_std


cdef class BatchNormBackward(Kernel):
    """Fills the parameter gradients, and `dx_coefficients` (2, channels): b and c of dx = scale * dy + b * x + c.

    `sums` (2, channels) holds the sums of dy and of dy * (x - mean). `dx_coefficients` is None if the forward pass used
    the running statistics.
    """

    cdef const double* sums
    cdef const real* coefficients
    cdef real* weight_grad
    cdef real* bias_grad
    cdef real* input_bias_grad
    cdef real* dx_coefficients
    cdef double count
    cdef Py_ssize_t channels

    def __init__(self, sums, count, coefficients, weight_grad, bias_grad, input_bias_grad, dx_coefficients):
        self.channels = coefficients.shape[1]
        self.count = count
        self.sums = <double*>self.bind_array(sums, "float64", 2 * self.channels, False)
        self.coefficients = bind_input(self, coefficients, 4 * self.channels)
        self.weight_grad = bind_output(self, weight_grad, self.channels)
        self.bias_grad = bind_output(self, bias_grad, self.channels)
        self.input_bias_grad = bind_output(self, input_bias_grad, self.channels)
        self.dx_coefficients = bind_output(self, dx_coefficients, 2 * self.channels)
        self.partition_work(1, 0)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Compute every channel. There is only one work item."""
        cdef Py_ssize_t channels = self.channels
        cdef Py_ssize_t c
        cdef double scale, mean, inverse_std
        for c in range(channels):
            scale = self.coefficients[c]
            mean = self.coefficients[2 * channels + c]
            inverse_std = self.coefficients[3 * channels + c]
            if self.weight_grad != NULL:
                self.weight_grad[c] = self.sums[channels + c] * inverse_std
                self.bias_grad[c] = self.sums[c]
            if self.input_bias_grad != NULL:    # subtracting the batch mean cancels a bias exactly
                self.input_bias_grad[c] = scale * self.sums[c] if self.dx_coefficients == NULL else 0
            if self.dx_coefficients != NULL:
                self.dx_coefficients[c] = -scale * self.sums[channels + c] * inverse_std * inverse_std / self.count
                self.dx_coefficients[channels + c] = -scale * self.sums[c] / self.count - self.dx_coefficients[c] * mean


cdef class BiasGradient(Kernel):
    """Rounds the first row of an epilogue's float64 `sums` (2, channels) into `grad` (channels,)."""

    cdef const double* sums
    cdef real* grad
    cdef Py_ssize_t channels

    def __init__(self, sums, grad):
        self.channels = grad.size
        self.sums = <double*>self.bind_array(sums, "float64", 2 * self.channels, False)
        self.grad = bind_output(self, grad, self.channels)
        self.partition_work(1, 0)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Copy every channel. There is only one work item."""
        cdef Py_ssize_t c
        for c in range(self.channels):
            self.grad[c] = self.sums[c]
