# Counter-based random numbers. They have no state, so a backward pass or a resumed run draws the same ones.
from libc.stdint cimport int64_t, uint32_t, uint64_t

from simd.vec cimport real


cdef inline uint64_t mix_bits(uint64_t bits) noexcept nogil:
    """Return one step of SplitMix64."""
    bits += 0x9e3779b97f4a7c15ULL
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ULL
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebULL
    return bits ^ (bits >> 31)


cdef inline uint32_t hash_index(uint32_t index, uint32_t low_key, uint32_t high_key) noexcept nogil:
    """Return MurmurHash3's finalizer of `index`, keyed. It uses only 32-bit operations, so loops over it vectorize."""
    cdef uint32_t bits = index * 0x9e3779b9U + low_key
    bits = (bits ^ (bits >> 16)) * 0x85ebca6bU + high_key
    bits = (bits ^ (bits >> 13)) * 0xc2b2ae35U
    return bits ^ (bits >> 16)


cdef inline uint64_t derive_sample_key(
    const int64_t* counters, Py_ssize_t layer_index, Py_ssize_t sample
) noexcept nogil:
    """Return the key of one sample's mask. `counters` holds the seed, the step, and the batch index of sample 0."""
    return mix_bits(mix_bits(mix_bits(mix_bits(counters[0]) ^ counters[1]) ^ layer_index) ^ (counters[2] + sample))


cdef inline void apply_dropout(
    const real* x, real* y, int count, double rate, uint64_t key, uint32_t start
) noexcept nogil:
    """Write the inverted dropout of `count` values of `x` to `y`, using the mask `key` from index `start` on."""
    cdef uint32_t threshold = <uint32_t>(rate * 4294967296.0)
    cdef real scale = 1 / (1 - rate)
    cdef real zero = 0
    cdef int i
    for i in range(count):
        y[i] = x[i] * (scale if hash_index(start + i, key, key >> 32) >= threshold else zero)
