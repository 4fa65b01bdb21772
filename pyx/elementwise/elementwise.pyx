"""The memory-bound layers, which do little arithmetic per value. They share a module to keep the build short."""
from libc.math cimport INFINITY, log, sqrt
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from minidl.kernels.runtime cimport Kernel

from simd.counter_rng cimport apply_dropout, derive_sample_key, hash_index
from simd.transposed_rows cimport load_transposed, max_columns, softmax_columns, store_transposed
from runtime.pointers cimport ThreadScratch, allocate_thread_scratch, bind_input, bind_offsets, bind_output, get_scratch
from simd.vec cimport (
    LANES, blend, ceil_div, equal, get_lane, less_equal, load_partial, real, round_up, splat, store_partial, vec, vmax,
)

include "dropout.pxi"
include "channels.pxi"
include "spatial.pxi"
include "tokens.pxi"
include "sparse_product.pxi"
include "ngrams.pxi"
