# The SIMD vector type of this variant, declared in vec.h. Cython sees vec as a number, so + - * / act on every lane.
# Broadcast scalars with splat(), and compare vectors with the functions below, never with < or ==.
from libc.stdint cimport uint64_t


cdef extern from "simd/vec.h" nogil:
    ctypedef double real    # float, or double in the float64 build
    ctypedef int integer    # the signed integer type of the same size as real
    ctypedef double vec     # LANES reals
    ctypedef int ivec       # LANES integers, with + - * & | ^ << >>
    ctypedef int mask       # a boolean for each lane, with & | ~
    enum:
        LANES
        REGISTERS
        HAS_OUTER_PRODUCT

    vec load(const real* pointer) noexcept
    void store(real* pointer, vec v) noexcept
    vec load_masked(const real* pointer, int count) noexcept    # 0 <= count <= LANES; the other lanes are 0
    void store_masked(real* pointer, vec v, int count) noexcept
    void store_nontemporal(real* pointer, vec v) noexcept       # bypasses the cache; needs alignment and store_fence()
    void store_fence() noexcept
    ivec load_int(const integer* pointer) noexcept
    void store_int(integer* pointer, ivec v) noexcept
    vec gather(const real* pointer, ivec index) noexcept
    const real* pin_in_register(const real* pointer)            # stops the compiler from recomputing the pointer
    void prefetch(const void* pointer) noexcept
    void prefetch_l1(const void* pointer) noexcept              # into the L1 cache
    unsigned count_trailing_zeros(uint64_t bits) noexcept       # `bits` must not be 0

    vec splat(real x) noexcept
    ivec splat_int(integer x) noexcept
    ivec get_lane_indices() noexcept            # 0, 1, 2, ...
    real get_lane(vec v, int i) noexcept
    vec permute(vec v, ivec index) noexcept     # lane i is v[index[i] % LANES]
    vec zip_low(vec a, vec b) noexcept          # a0, b0, a1, b1, ...
    vec zip_high(vec a, vec b) noexcept

    ivec to_bits(vec v) noexcept
    vec from_bits(ivec v) noexcept
    ivec to_int(vec v) noexcept     # truncates toward 0
    vec to_real(ivec v) noexcept

    mask less(vec a, vec b) noexcept        # comparisons with NaN are false
    mask less_equal(vec a, vec b) noexcept
    mask equal(vec a, vec b) noexcept
    vec blend(mask m, vec if_true, vec if_false) noexcept
    unsigned mask_to_bits(mask m) noexcept  # bit i for lane i
    int count_true(mask m) noexcept
    vec vmax(vec a, vec b) noexcept         # b if either is NaN, so vmax(0, x) keeps NaN
    vec vmin(vec a, vec b) noexcept
    vec vsqrt(vec v) noexcept
    # sums[r * vectors + v] += a[r][offset] * b[v], for up to 12 sums. It exists only if HAS_OUTER_PRODUCT.
    void add_outer_product(vec* sums, const real** a, Py_ssize_t offset, const vec* b, int rows, int vectors) noexcept

    # Packed integers. Each dot product is of two adjacent values, and its result must fit twice their width.
    ivec dot_int8(ivec unsigned_bytes, ivec signed_bytes) noexcept
    ivec dot_int16(ivec a, ivec b) noexcept
    ivec add_int16(ivec a, ivec b) noexcept     # modulo 2**16
    ivec pin_int_in_register(ivec v) noexcept   # stops the compiler from reordering a sum and spilling its terms


cdef inline vec load_partial(const real* pointer, Py_ssize_t remaining) noexcept nogil:
    """Load min(LANES, remaining) values. The other lanes are 0."""
    if remaining >= LANES:
        return load(pointer)
    return load_masked(pointer, remaining)


cdef inline void store_partial(real* pointer, vec v, Py_ssize_t remaining) noexcept nogil:
    """Store the first min(LANES, remaining) lanes of `v`."""
    if remaining >= LANES:
        store(pointer, v)
    else:
        store_masked(pointer, v, remaining)


cdef inline real sum_lanes(vec v) noexcept nogil:
    """Return the sum of the lanes of `v`."""
    cdef int width = LANES
    while width > 1:
        v = zip_low(v, v) + zip_high(v, v)
        width //= 2
    return get_lane(v, 0)


cdef inline vec sum_lanes_of_each(vec* vectors) noexcept nogil:
    """Return a vector whose lane i is the sum of the lanes of vectors[i], for i < LANES. Overwrites `vectors`."""
    cdef int level, i, half
    for level in range(1, 5):
        half = LANES >> level
        for i in range(half):
            vectors[i] = zip_low(vectors[i], vectors[i + half]) + zip_high(vectors[i], vectors[i + half])
    return vectors[0]


cdef inline void transpose(vec* rows) noexcept nogil:
    """Transpose LANES vectors in place. Each round of zips rotates the bits of an element's index by one."""
    cdef vec zipped[LANES]
    cdef int i, _
    for _ in range((LANES >= 2) + (LANES >= 4) + (LANES >= 8) + (LANES >= 16)):
        for i in range(LANES // 2):
            zipped[2 * i] = zip_low(rows[i], rows[i + LANES // 2])
            zipped[2 * i + 1] = zip_high(rows[i], rows[i + LANES // 2])
        for i in range(LANES):
            rows[i] = zipped[i]


cdef inline Py_ssize_t ceil_div(Py_ssize_t count, Py_ssize_t divisor) noexcept nogil:
    """Return count / divisor, rounded up."""
    return (count + divisor - 1) // divisor


cdef inline Py_ssize_t round_up(Py_ssize_t count, Py_ssize_t multiple) noexcept nogil:
    """Return `count` rounded up to a multiple of `multiple`."""
    return ceil_div(count, multiple) * multiple
