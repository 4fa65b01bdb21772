# The activations that an epilogue applies, other than ReLU. Each propagates NaN, so that its origin can be traced.
from libc.math cimport erfc

from simd.vecmath cimport map_lanes, vabs, vexp_nonpositive, vtanh

cdef enum:
    LEAKY_RELU, SIGMOID, TANH, GELU, SILU

ACTIVATION_NAMES = "leaky_relu", "sigmoid", "tanh", "gelu", "silu"


cdef inline vec compute_sigmoid(vec x) noexcept nogil:
    """Return 1 / (1 + exp(-x)), computed from exp(-|x|) so that it cannot overflow."""
    cdef vec exp_negative = vexp_nonpositive(splat(0) - vabs(x))
    return blend(less(x, splat(0)), exp_negative, splat(1)) / (splat(1) + exp_negative)


cdef inline vec compute_normal_cdf(vec x, vec density) noexcept nogil:
    """Return the standard normal CDF at `x`, given the `density` there.

    This is formula 26.2.17 of Abramowitz and Stegun, whose error is below 1e-7.
    """
    if sizeof(real) == 8:
        return splat(0.5) * map_lanes(erfc, x * splat(-0.7071067811865476))
    cdef vec t = splat(1) / (splat(1) + splat(0.2316419) * vabs(x))
    cdef vec tail = (splat(1.330274429) * t - splat(1.821255978)) * t + splat(1.781477937)
    tail = ((tail * t - splat(0.356563782)) * t + splat(0.319381530)) * t * density
    return blend(less(x, splat(0)), tail, splat(1) - tail)


cdef inline vec evaluate_activation(int activation, vec negative_slope, vec x, vec* derivative) noexcept nogil:
    """Return the activation of `x`, and write its derivative, which costs little more, to `derivative`."""
    cdef vec one = splat(1)
    cdef vec y, gate, density
    if activation == LEAKY_RELU:
        derivative[0] = blend(less(splat(0), x), one, negative_slope)
        y = derivative[0] * x
    elif activation == SIGMOID:
        y = compute_sigmoid(x)
        derivative[0] = y * (one - y)
    elif activation == TANH:
        y = vtanh(x)
        derivative[0] = one - y * y
    elif activation == GELU:
        density = vexp_nonpositive(splat(-0.5) * x * x - splat(0.9189385332046727))  # the constant is log(sqrt(2 pi))
        gate = compute_normal_cdf(x, density)
        y = x * gate
        derivative[0] = gate + x * density
    else:
        gate = compute_sigmoid(x)
        y = x * gate
        derivative[0] = gate + y * (one - gate)
    return y
