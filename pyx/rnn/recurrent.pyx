"""LSTM and GRU over a batch of sequences, and their gradients.

Each thread runs its own samples through all time steps, so no step synchronizes threads. It takes them in groups,
sorted longest first, so that the samples still active at any step are the group's first rows. In the reverse
direction, each sample starts at its own last position. A row is one sample at one step, and padding has no rows:

    step       0 1 2 3 4       The rows are saved for the backward pass in this order: 0a 0b 0c 1a 1b 1c 2a 2b 3a 4a.
    sample a   x x x x x       Only the state projection depends on the previous step. The input projection and both
    sample b   x x x . .       weight gradients are computed for a block of steps at a time, while it is cached.
    sample c   x x . . .

The input may be tokens. The input weights are then the projected embedding table, and the projection is a row lookup.
"""
from libc.stdint cimport int32_t
from libc.string cimport memset

from minidl.kernels.runtime cimport Kernel

from simd.prefetch_queue cimport PrefetchQueue, queue_prefetch
from gemm.panels cimport PanelLayout, get_panel_layout, pad_stride, set_packed_operand
from runtime.pointers cimport ThreadScratch, allocate_thread_scratch, bind_input, bind_offsets, bind_output, get_scratch
from gemm.microkernel cimport FLOPS_PER_COST_UNIT, PANEL_WIDTH, GemmArgs, create_gemm_args, gemm
from simd.vec cimport (
    LANES, blend, ceil_div, less, load, load_partial, prefetch, real, round_up, splat, store, store_partial, vec,
)
from simd.vecmath cimport vtanh

from minidl.kernels.memory import build_offset_table

include "gates.pxi"
include "recurrent_kernel.pxi"
include "passes.pxi"
