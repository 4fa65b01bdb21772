# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""The softsign activation. `floating` compiles it for float32, for training, and float64, for gradient checks."""
from cython cimport floating


def forward(const floating[::1] x, floating[::1] y):
    """Write x / (1 + |x|) to `y`. The two arrays must have the same length."""
    cdef Py_ssize_t i
    cdef floating one = 1
    with nogil:
        for i in range(x.shape[0]):
            y[i] = x[i] / (one + abs(x[i]))


def backward(const floating[::1] dy, const floating[::1] x, floating[::1] dx):
    """Write the gradient of `x` to `dx`, given the output gradient `dy`. All must have the same length."""
    cdef Py_ssize_t i
    cdef floating one = 1
    cdef floating divisor
    with nogil:
        for i in range(x.shape[0]):
            divisor = one + abs(x[i])
            dx[i] = dy[i] / (divisor * divisor)
