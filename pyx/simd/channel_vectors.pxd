# Aligns a per-channel array with vectors of channels-last pixels.
#
# With 4 lanes, and a letter for each channel:
#
#     6 channels     a b c d | e f . .      A column is one vector of each pixel. The last has unused lanes.
#                    a b c d | e f . .
#     2 channels     a b a b                The pixels are folded: one vector holds several of them.
#                    a b a b
from simd.vec cimport LANES, get_lane_indices, load_partial, permute, real, splat, splat_int, vec


cdef inline bint can_fold_pixels(Py_ssize_t channels) noexcept nogil:
    """Return whether one vector holds several complete pixels of `channels` values."""
    return channels < LANES and channels & (channels - 1) == 0


cdef inline vec load_channel_vector(
    const real* values, Py_ssize_t channel, Py_ssize_t channels, real default
) noexcept nogil:
    """Return the vector of `values` (channels,) from `channel` on, repeated if the pixels are folded.

    If `values` is NULL, every lane is `default`.
    """
    if values == NULL:
        return splat(default)
    if can_fold_pixels(channels):
        return permute(load_partial(values, channels), get_lane_indices() & splat_int(channels - 1))
    return load_partial(values + channel, channels - channel)
