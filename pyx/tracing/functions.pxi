# The functions that only the interpreter needs. In float32 they are accurate to a few ULP; float64 calls the C library.

cdef enum:
    MAX_REDUCIBLE_ANGLE = 8192  # beyond it, the three-term argument reduction of sin and cos loses accuracy


cdef inline vec round_to_even(vec x) noexcept nogil:
    """Return the nearest integer. Adding the smallest number whose ULP is 1 discards the fraction."""
    cdef vec threshold = splat(4503599627370496.0 if sizeof(real) == 8 else 8388608.0)
    cdef vec offset = blend(less(x, splat(0)), splat(0) - threshold, threshold)
    return blend(less(vabs(x), threshold), (x + offset) - offset, x)


cdef inline vec propagate_max(vec a, vec b) noexcept nogil:
    """Return the maximum, or NaN if either argument is NaN."""
    return blend(equal(a, a), vmax(a, b), a)


cdef inline vec compute_exp(vec x) noexcept nogil:
    """Return exp(x) as in vexp_nonpositive, but for any x, in two thirds of the operations of vexp."""
    if sizeof(real) == 8:
        return map_lanes(exp, x)
    # At these bounds, the exponent field is 0 and 255. The factor 2**(n - 1) is then 0 and infinity.
    cdef vec clipped = vmin(splat(89.5), vmax(splat(-87.5), x))
    cdef vec rounding_constant = splat(12582912 + 126)
    cdef vec rounded = clipped * splat(1.4426950408889634) + rounding_constant
    cdef vec n = rounded - rounding_constant
    cdef vec r = clipped - n * splat(0.693145751953125) - n * splat(1.4286068203094173e-6)
    cdef vec series = (splat(0.01658062964) * r + splat(0.0837958614)) * r + splat(0.333352724)
    series = ((series * r + splat(0.99998299)) * r + splat(1.999999414)) * r + splat(2)
    return series * from_bits(to_bits(rounded) << 23)


cdef inline vec compute_logistic(vec x) noexcept nogil:
    """Return 1 / (1 + exp(-x)). Below -50, that is made 0 by an infinite exponential, to avoid later denormals."""
    if sizeof(real) == 4:
        x = blend(less(x, splat(-50)), splat(-INFINITY), x)
    return splat(1) / (splat(1) + compute_exp(splat(0) - x))


cdef inline vec compute_log1p(vec x) noexcept nogil:
    """Return log(1 + x), corrected to first order for the rounding error of 1 + x."""
    if sizeof(real) == 8:
        return map_lanes(log1p, x)
    cdef vec total = splat(1) + x
    cdef vec error = x - (total - splat(1))
    return vlog(total) + blend(less(vabs(x), splat(0.5)), error * (splat(1) - x), splat(0))


cdef inline vec compute_softplus(vec x) noexcept nogil:
    """Return log(1 + exp(x)) as max(x, 0) + 2 atanh(s), where s = e / (2 + e) and e = exp(-|x|)."""
    cdef vec decay = compute_exp(splat(0) - vabs(x))
    if sizeof(real) == 8:
        return vmax(splat(0), x) + map_lanes(log1p, decay)
    cdef vec s = decay / (splat(2) + decay)
    cdef vec square = vmax(splat(1e-20), s) * vmax(splat(1e-10), s)     # the bounds avoid denormals
    cdef vec series = (splat(2.0 / 13) * square + splat(2.0 / 11)) * square + splat(2.0 / 9)
    series = ((series * square + splat(2.0 / 7)) * square + splat(2.0 / 5)) * square + splat(2.0 / 3)
    return vmax(splat(0), x) + (series * square + splat(2)) * s


cdef inline vec compute_expm1(vec x) noexcept nogil:
    """Return exp(x) - 1, from its Taylor series where the subtraction would cancel."""
    if sizeof(real) == 8:
        return map_lanes(expm1, x)
    cdef vec series = (splat(1.0 / 720) * x + splat(1.0 / 120)) * x + splat(1.0 / 24)
    series = (((series * x + splat(1.0 / 6)) * x + splat(0.5)) * x + splat(1)) * x
    return blend(less(vabs(x), splat(0.25)), series, compute_exp(x) - splat(1))


cdef inline vec compute_erf(vec x) noexcept nogil:
    """Return erf(x): a Taylor series near 0, and formula 7.1.26 of Abramowitz and Stegun elsewhere."""
    if sizeof(real) == 8:
        return map_lanes(erf, x)
    cdef vec square = x * x
    cdef vec t = splat(1) / (splat(1) + splat(0.3275911) * vabs(x))
    cdef vec tail = (splat(1.061405429) * t - splat(1.453152027)) * t + splat(1.421413741)
    tail = ((tail * t - splat(0.284496736)) * t + splat(0.254829592)) * t * vexp_nonpositive(splat(0) - square)
    cdef vec series = (splat(-1.0 / 42) * square + splat(0.1)) * square - splat(1.0 / 3)
    series = (series * square + splat(1)) * x * splat(1.1283791670955126)
    return blend(less(square, splat(0.0625)), series, blend(less(x, splat(0)), tail - splat(1), splat(1) - tail))


cdef inline vec compute_sine(vec x, bint is_cosine) noexcept nogil:
    """Return sin(x) or cos(x) as +-sin(r), where r is within pi / 2 of 0 and x - r is a zero of the function."""
    if sizeof(real) == 8 or mask_to_bits(less(splat(MAX_REDUCIBLE_ANGLE), vabs(x))):
        return map_lanes(cos, x) if is_cosine else map_lanes(sin, x)
    cdef vec phase = splat(0.5 if is_cosine else 0)
    cdef vec rounding_constant = splat(12582912)    # adding 1.5 * 2**23 rounds to an integer
    cdef vec half_turns = (x * splat(0.3183098861837907) + phase + rounding_constant) - rounding_constant
    cdef vec zero = half_turns - phase
    # Pi is subtracted in three terms, of which the first two multiply exactly (Cody-Waite reduction).
    cdef vec r = x - zero * splat(3.140625) - zero * splat(9.67502593994140625e-4) - zero * splat(1.509957990978376e-7)
    cdef vec square = r * r
    cdef vec series = (splat(-1.0 / 39916800) * square + splat(1.0 / 362880)) * square - splat(1.0 / 5040)
    series = ((series * square + splat(1.0 / 120)) * square - splat(1.0 / 6)) * square * r + r
    cdef vec turns = half_turns * splat(0.5)
    return blend(equal(turns, (turns + rounding_constant) - rounding_constant), series, splat(0) - series)


cdef inline vec compute_arctan(vec x) noexcept nogil:
    """Return atan(x) as 0, pi / 4 or pi / 2, plus the Taylor series of an argument within tan(pi / 8) of 0."""
    if sizeof(real) == 8:
        return map_lanes(atan, x)
    cdef vec magnitude = vabs(x)
    cdef vec one = splat(1)
    cdef vec lower_bound = splat(0.41421356)
    cdef vec upper_bound = splat(2.41421356)
    cdef vec numerator = blend(less(lower_bound, magnitude), magnitude - one, magnitude)
    cdef vec denominator = blend(less(lower_bound, magnitude), magnitude + one, one)
    cdef vec angle = blend(less(lower_bound, magnitude), splat(0.7853981633974483), splat(0))
    numerator = blend(less(upper_bound, magnitude), splat(-1), numerator)
    denominator = blend(less(upper_bound, magnitude), magnitude, denominator)
    angle = blend(less(upper_bound, magnitude), splat(1.5707963267948966), angle)
    cdef vec r = numerator / denominator
    cdef vec square = r * r
    cdef vec series = ((splat(-1.0 / 15) * square + splat(1.0 / 13)) * square - splat(1.0 / 11)) * square
    series = (((series + splat(1.0 / 9)) * square - splat(1.0 / 7)) * square + splat(0.2)) * square - splat(1.0 / 3)
    angle = angle + (series * square * r + r)
    return blend(less(x, splat(0)), splat(0) - angle, angle)


cdef inline vec compute_power(vec base, vec exponent) noexcept nogil:
    """Return base ** exponent. A negative base gives NaN unless the exponent is an integer."""
    cdef real results[LANES]
    cdef int i
    if sizeof(real) == 8:
        for i in range(LANES):
            results[i] = pow(get_lane(base, i), get_lane(exponent, i))
        return load(results)
    cdef vec magnitude = compute_exp(exponent * vlog(vabs(base)))
    cdef vec half = exponent * splat(0.5)
    cdef vec signed_result = blend(equal(half, round_to_even(half)), magnitude, splat(0) - magnitude)
    signed_result = blend(equal(exponent, round_to_even(exponent)), signed_result, splat(NAN))
    return blend(equal(exponent, splat(0)), splat(1), blend(less(base, splat(0)), signed_result, magnitude))
