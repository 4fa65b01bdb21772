# The layout of a thread's scratch buffers in the Winograd kernel.
#
# A tile is transformed one axis at a time. The vertical transform runs on whole image rows, so that the pixels which
# adjacent tiles share are transformed once. Its results are called lines. The horizontal transform of the lines gives
# planes. A plane has one row per tile of the row block, and is an operand of one position's GEMM.
#
#     prologue --vertical B^T--> input lines --horizontal B^T--> input planes
#                                                                     | GEMM with the position's weights
#     epilogue <--vertical A^T-- output lines <--horizontal A^T-- output planes
#
#     lines    y.tile_size slots, one per vertical position:    (tile rows, phases, pixels, channels)
#     planes   x.tile_size slots, one per horizontal position:  (tiles, channels)
#
# The planes hold one row of positions at a time, so with few channels they never leave the L1 cache.
#
# Without a weight gradient, output slot i overwrites input slot i - 1, which was just used and is still cached:
#
#     inputs         | 0 | 1 | 2 | 3 |
#     outputs    | 0 | 1 | 2 | 3 |
#
# With a weight gradient, the output slots first hold the transformed `grad_operand`. Each is read and then overwritten
# by the output of the same position, so the two sides must not overlap:
#
#     inputs     | 0 | 1 | 2 | 3 |
#     outputs                    | 0 | 1 | 2 | 3 |
#
# WinogradAxis and the three transforms are in winograd_transforms.pxi.
from gemm.panels cimport pad_stride

cdef struct SlotLayout:
    Py_ssize_t stride                       # from one slot to the next
    Py_ssize_t input_offset, output_offset  # of each side's first slot
    Py_ssize_t size                         # of all slots

cdef struct WinogradLayout:
    # All sizes and strides count values.
    Py_ssize_t tile_groups, tiles_per_row               # a tile group is x.dilation interleaved tiles
    Py_ssize_t max_tiles                                # in a row block
    SlotLayout lines, planes
    Py_ssize_t input_line_stride, output_line_stride    # within a slot
    Py_ssize_t input_tile_stride, output_tile_stride    # within a plane


cdef SlotLayout plan_slots(Py_ssize_t count, Py_ssize_t size, bint is_disjoint) noexcept:
    """Return the layout of `count` input and `count` output slots of `size` values."""
    cdef Py_ssize_t stride = pad_stride(size)
    if is_disjoint:
        return SlotLayout(stride=stride, input_offset=0, output_offset=count * stride, size=2 * count * stride)
    return SlotLayout(stride=stride, input_offset=stride, output_offset=0, size=(count + 1) * stride)


cdef inline Py_ssize_t get_tile_stride(Py_ssize_t channels) noexcept nogil:
    """Return the distance between the rows of a plane with `channels` columns."""
    return pad_stride(channels) if channels > 64 else round_up(channels, LANES)


cdef WinogradLayout plan_winograd_layout(
    WinogradAxis y, WinogradAxis x, Py_ssize_t tile_rows, Py_ssize_t tile_groups, Py_ssize_t input_width,
    Py_ssize_t channels, Py_ssize_t output_channels, bint has_weight_grad,
) noexcept:
    """Return the layout for `tile_rows` rows of `tile_groups` tile groups, over a padded input `input_width` wide."""
    cdef WinogradLayout layout
    cdef Py_ssize_t phase_channels = x.stride * channels    # the channels that one horizontal transform writes
    layout.tile_groups = tile_groups
    layout.tiles_per_row = tile_groups * x.dilation
    layout.max_tiles = tile_rows * layout.tiles_per_row
    # The transforms store whole vectors, so every row is padded for its last one.
    layout.input_line_stride = round_up(input_width * channels, LANES)
    layout.output_line_stride = round_up(layout.tiles_per_row * x.m * output_channels, LANES)
    layout.input_tile_stride = get_tile_stride(
        y.phases * x.phases * channels - phase_channels + round_up(phase_channels, LANES)
    )
    layout.output_tile_stride = get_tile_stride(output_channels)
    layout.lines = plan_slots(
        y.tile_size, tile_rows * max(y.phases * layout.input_line_stride, layout.output_line_stride), has_weight_grad
    )
    layout.planes = plan_slots(
        x.tile_size, layout.max_tiles * max(layout.input_tile_stride, layout.output_tile_stride), has_weight_grad
    )
    return layout
