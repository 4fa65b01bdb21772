"""The kernels of traced layers: an interpreter of elementwise programs, a batched GEMM, and random numbers."""
from libc.math cimport INFINITY, NAN, atan, cos, erf, exp, expm1, log1p, pow, sin, sqrt
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcpy

from minidl.kernels.runtime cimport Kernel

from gemm.microkernel cimport DEPTH_BLOCK, FLOPS_PER_COST_UNIT, PANEL_WIDTH, GemmArgs, create_gemm_args, gemm
from gemm.panels cimport pack_panel
from runtime.pointers cimport (
    ThreadScratch, allocate_thread_scratch, bind_input, bind_offsets, bind_output, get_real_dtype, get_scratch,
)
from simd.counter_rng cimport derive_sample_key, hash_index, mix_bits
from simd.vec cimport (
    LANES, blend, ceil_div, equal, from_bits, get_lane, get_lane_indices, less, less_equal, load, load_partial,
    mask_to_bits, prefetch, real, round_up, splat, store, store_partial, to_bits, to_real, vec, vmax, vmin, vsqrt,
    zip_high, zip_low,
)
from simd.vecmath cimport map_lanes, vabs, vexp_nonpositive, vlog, vtanh

import math

from minidl.kernels.memory import build_offset_table

include "functions.pxi"
include "instructions.pxi"
include "operands.pxi"
include "program.pxi"
include "batched_gemm.pxi"
include "conversion.pxi"
include "uniform.pxi"
