"""The kernel runtime: the Kernel base class, the thread pool, and lists of kernels that run without the GIL."""
from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Free, PyMem_Realloc

from minidl.kernels.memory import allocate_array, allocate_scratch_rows, thread_state

cdef enum:
    MIN_COST_PER_THREAD = 12288     # below this cost, dispatching to a thread takes longer than the work

include "system.pxi"
include "thread_pool.pxi"

reset_thread_pool()
cpu_supports = {"baseline": True, "avx2": HAS_AVX2, "avx512": HAS_AVX512}


def set_threads(int count):
    """Set the size of the thread pool, including the calling thread. `count` is clamped to 1..MAX_THREADS."""
    global pool_size
    pool_size = min(max(count, 1), MAX_THREADS)


def get_threads():
    """Return the size of the thread pool."""
    return pool_size


cdef int get_pool_size() noexcept nogil:
    """Return the size of the thread pool, for the other Cython modules."""
    return pool_size


cdef class Kernel:
    """A compiled parallel loop, bound to its arrays.

    In `__init__`, a subclass binds its arrays and calls `partition_work`. Each launch calls `compute_range` once per
    thread, then `reduce_partials` once. A thread's range is fixed, so per-thread partial sums are reproducible.
    """

    def __cinit__(self):
        self.arrays = []

    cdef void partition_work(self, Py_ssize_t work_item_count, double cost) noexcept:
        """Set the number of independent work items, and choose `thread_count`.

        `cost` is roughly the number of values that the kernel moves; eight multiply-adds count as one value.
        """
        cdef double max_threads = min(pool_size, work_item_count)
        self.work_item_count = work_item_count
        self.thread_count = max(1, <int>min(max_threads, cost / <double>MIN_COST_PER_THREAD))

    cdef void* bind_array(self, array, str dtype, Py_ssize_t size, bint writable) except? NULL:
        """Return the data pointer of `array`, or NULL for None, and keep the array alive.

        Raises ValueError unless it is C-contiguous with exactly `size` values of `dtype`.
        """
        cdef Py_buffer view
        if array is None:
            return NULL
        if array.dtype != dtype or array.size != size:
            raise ValueError(
                f"{type(self).__name__} expected {size} values of {dtype}, got shape {array.shape} of {array.dtype}"
            )
        PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS | (PyBUF_WRITABLE if writable else 0))
        cdef void* data = view.buf
        self.byte_count += view.len
        PyBuffer_Release(&view)
        self.arrays.append(array)
        return data

    cdef void* allocate_workspace(self, Py_ssize_t byte_count) except NULL:
        """Return `byte_count` bytes that all threads share. The contents do not persist between launches."""
        byte_count = max(byte_count, 1)
        self.byte_count -= byte_count   # the profiler counts only inputs and outputs
        return self.bind_array(allocate_array((byte_count,), "uint8"), "uint8", byte_count, True)

    cdef void* allocate_scratch(self, Py_ssize_t byte_count, Py_ssize_t* stride) except NULL:
        """Allocate `byte_count` bytes, a multiple of the cache line size, for each thread.

        Returns the first thread's buffer, and writes the distance in bytes between buffers to `stride`.
        """
        rows = allocate_scratch_rows(self.thread_count, self.scratch_bytes, byte_count)
        self.scratch_bytes += byte_count
        self.byte_count -= byte_count
        stride[0] = rows.strides[0]
        return self.bind_array(rows[0], "uint8", byte_count, True)  # a view of one row keeps all rows alive

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Compute the work items in [begin, end). Subclasses override this."""

    cdef void reduce_partials(self) noexcept nogil:
        """Combine the per-thread results. Runs on one thread, after every `compute_range` has returned."""

    def launch(self):
        """Run the kernel now or, while a plan is being recorded, append it to the command list. Returns self."""
        cdef void* kernel = <void*>self
        recorder = thread_state.recorder
        if recorder is None:
            with nogil:
                run_kernels(&kernel, 1, self.thread_count > 1)
        else:
            recorder.add_kernel(self)
        return self


cdef class KernelList:
    """Kernels that run in order when the list is called, with no Python code between them."""

    cdef list kernels
    cdef void** kernel_pointers     # the same kernels, readable without the GIL
    cdef Py_ssize_t kernel_count
    cdef bint is_parallel           # whether any kernel uses more than one thread

    def __cinit__(self):
        self.kernels = []

    def __dealloc__(self):
        PyMem_Free(self.kernel_pointers)

    def append(self, Kernel kernel not None, timer):
        """Append `kernel`. `timer` is a float64 array of total seconds, maximum seconds and call count.

        Consecutive kernels that share a timer are timed as one call.
        """
        cdef void** pointers = <void**>PyMem_Realloc(self.kernel_pointers, (self.kernel_count + 1) * sizeof(void*))
        if pointers == NULL:
            raise MemoryError
        self.kernel_pointers = pointers
        kernel.timer = <double*>kernel.bind_array(timer, "float64", 3, True)
        self.kernels.append(kernel)
        pointers[self.kernel_count] = <void*>kernel
        self.kernel_count += 1
        self.is_parallel |= kernel.thread_count > 1

    def __call__(self):
        with nogil:
            run_kernels(self.kernel_pointers, self.kernel_count, self.is_parallel)
