# exp, log and tanh on vectors, accurate to a few ULP. The float64 variant calls the C library for each lane.
from libc.math cimport INFINITY, NAN, exp, log, tanh

from simd.vec cimport (
    LANES, blend, from_bits, ivec, less, load, real, splat, splat_int, store, to_bits, to_int, to_real, vec, vmax, vmin,
)


cdef inline vec map_lanes(double (*function)(double) noexcept nogil, vec x) noexcept nogil:
    """Apply the scalar `function` to each lane of `x`."""
    cdef real values[LANES]
    cdef int i
    store(values, x)
    for i in range(LANES):
        values[i] = function(values[i])
    return load(values)


cdef inline vec vabs(vec x) noexcept nogil:
    """Return the absolute value of each lane."""
    return vmax(splat(0) - x, x)


cdef inline vec vexp(vec x) noexcept nogil:
    """Return exp(x) = 2**n * exp(r), with |r| <= ln(2) / 2. A result that would be denormal is 0."""
    if sizeof(real) == 8:
        return map_lanes(exp, x)
    cdef vec clipped = vmin(splat(89), vmax(splat(-87), x))
    # vmax replaces NaN, which has no integer value, with 0. The NaN still reaches the result through r.
    cdef ivec n = to_int(vmax(clipped * splat(1.4426950408889634) + splat(127.5), splat(0))) - splat_int(127)
    # ln 2 is subtracted in two terms, of which the first multiplies exactly (Cody-Waite reduction).
    cdef vec r = clipped - to_real(n) * splat(0.693145751953125) - to_real(n) * splat(1.4286068203094173e-6)
    cdef vec series = splat(1.0 / 5040) * r + splat(1.0 / 720)
    series = (series * r + splat(1.0 / 120)) * r + splat(1.0 / 24)
    series = (series * r + splat(1.0 / 6)) * r + splat(0.5)
    series = (series * r + splat(1)) * r + splat(1)
    # 2**n is applied in two factors, because 2**128 overflows float32.
    cdef ivec half_n = n >> 1
    series = series * from_bits((half_n + splat_int(127)) << 23) * from_bits((n - half_n + splat_int(127)) << 23)
    return blend(less(x, splat(-87)), splat(0), series)


cdef inline vec vexp_nonpositive(vec x) noexcept nogil:
    """Return exp(x) for x <= 0, in half the operations of vexp. It is 0 below -50, to avoid later denormals."""
    if sizeof(real) == 8:
        return map_lanes(exp, x)
    cdef vec clipped = vmax(splat(-51), x)
    cdef vec rounding_constant = splat(12582912 + 127)
    # Adding 1.5 * 2**23 rounds to an integer n, and leaves n + 127, the exponent of 2**n, in the lowest bits.
    cdef vec rounded = clipped * splat(1.4426950408889634) + rounding_constant
    cdef vec n = rounded - rounding_constant
    cdef vec r = clipped - n * splat(0.693145751953125) - n * splat(1.4286068203094173e-6)
    cdef vec series = (splat(0.00829031482) * r + splat(0.0418979307)) * r + splat(0.166676362)
    series = ((series * r + splat(0.499991495)) * r + splat(0.999999707)) * r + splat(1)
    return blend(less(x, splat(-50)), splat(0), series * from_bits(to_bits(rounded) << 23))


cdef inline vec vlog(vec x) noexcept nogil:
    """Return log(x) = n ln 2 + 2 atanh((m - 1) / (m + 1)), with m within a factor sqrt(2) of 1.

    Denormals count as 0.
    """
    if sizeof(real) == 8:
        return map_lanes(log, x)
    cdef ivec bits = to_bits(x) & splat_int(0x7fffffff)
    cdef ivec n = (bits - splat_int(0x3f3504f3)) >> 23
    cdef vec m = from_bits(bits - n * splat_int(1 << 23))
    cdef vec s = (m - splat(1)) / (m + splat(1))
    cdef vec square = s * s
    cdef vec series = (splat(2.0 / 9) * square + splat(2.0 / 7)) * square + splat(2.0 / 5)
    series = (series * square + splat(2.0 / 3)) * square + splat(2)
    cdef vec result = to_real(n) * splat(0.6931471805599453) + series * s
    result = blend(less(x, splat(INFINITY)), result, x)
    result = blend(less(x, splat(1.1754943508222875e-38)), splat(-INFINITY), result)
    return blend(less(x, splat(0)), splat(NAN), result)


cdef inline vec vtanh(vec x) noexcept nogil:
    """Return tanh(x) as x P(x * x) / Q(x * x), a minimax fit up to |x| = 9, where tanh rounds to 1."""
    if sizeof(real) == 8:
        return map_lanes(tanh, x)
    x = vmin(splat(9), vmax(splat(-9), x))
    cdef vec square = x * x
    cdef vec numerator = (
        ((splat(1.34198249e-8) * square + splat(2.06612647e-5)) * square + splat(3.4989962e-3)) * square
        + splat(0.133839804)
    )
    cdef vec denominator = (
        ((splat(7.80473059e-7) * square + splat(3.29103858e-4)) * square + splat(0.0258902068)) * square
        + splat(0.467173019)
    )
    return vmin(splat(1), vmax(splat(-1), x * (numerator * square + splat(1)) / (denominator * square + splat(1))))
