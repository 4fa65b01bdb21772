"""The kernels that read through a Prologue and write through an Epilogue, so that adjacent layers fuse into them.

They are one module because they share that code. Each included file uses those above it.
"""
from libc.math cimport INFINITY, isfinite, sqrt
from libc.stdint cimport int32_t, uint32_t, uint64_t
from libc.string cimport memcpy, memmove, memset

from minidl.kernels.runtime cimport Kernel, get_pool_size

from simd.prefetch_queue cimport CACHE_LINE_BYTES, PrefetchQueue, count_queued_lines, issue_prefetches, queue_prefetch
from simd.channel_vectors cimport can_fold_pixels, load_channel_vector
from conv.columns cimport Span, Window, col2im_rows, copy_or_accumulate, im2col_rows
from gemm.panels cimport PanelLayout, get_panel_layout, pack_panel, pad_stride, set_packed_operand, sum_partials
from runtime.pointers cimport (
    ThreadScratch, allocate_thread_scratch, bind_input, bind_offsets, bind_output, get_real_dtype, get_scratch,
)
from gemm.microkernel cimport (
    DEPTH_BLOCK, FLOPS_PER_COST_UNIT, PANEL_VECTORS, PANEL_WIDTH, GemmArgs, PostOps, apply_relu, count_panels,
    create_gemm_args, gemm, gemm_lanewise, gemm_panel, get_panel_width, is_contiguous, offset_post_ops,
    store_accumulators,
)
from simd.vec cimport (
    LANES, blend, ceil_div, count_trailing_zeros, equal, from_bits, integer, ivec, less, load, load_partial,
    mask_to_bits, pin_in_register, prefetch, prefetch_l1, real, round_up, splat, splat_int, store, store_fence,
    store_int, store_nontemporal, store_partial, to_bits, vec, vmax, vmin,
)

import numpy as np

from minidl.kernels.memory import MAX_CACHED_BYTES, allocate_array, build_offset_table

lane_count = LANES

include "prologue.pxi"
include "activations.pxi"
include "epilogue.pxi"
include "fused_kernel.pxi"
include "../norm/batch_norm.pxi"
include "../norm/layer_norm.pxi"
include "../conv/row_blocks.pxi"
include "../conv/pool.pxi"
include "../gemm/packing.pxi"
include "../gemm/blocking.pxi"
include "../gemm/sparse.pxi"
include "../gemm/dense.pxi"
include "../gemm/dense_gradient.pxi"
include "../gemm/integer.pxi"
include "../conv/direct.pxi"
include "../conv/depthwise_strips.pxi"
include "../conv/depthwise.pxi"
include "../conv/winograd_transforms.pxi"
include "../conv/winograd_filters.pxi"
include "../conv/winograd_layout.pxi"
include "../conv/winograd.pxi"
