# Declares pyx/runtime/runtime.pyx, which documents each method, to the other Cython modules.
# It is here because Cython finds a .pxd by the module's import path.

cdef class Kernel:
    cdef Py_ssize_t work_item_count
    cdef readonly int thread_count
    cdef readonly double flops          # for the profiler; set by compute-bound kernels
    cdef readonly double byte_count     # for the profiler: the total size of the arrays read and written
    cdef public list arrays             # keeps the memory behind the kernel's pointers alive
    cdef double* timer                  # total seconds, maximum seconds and call count; NULL outside a KernelList
    cdef Py_ssize_t scratch_bytes       # allocated so far for each thread

    cdef void partition_work(self, Py_ssize_t work_item_count, double cost) noexcept
    cdef void* bind_array(self, array, str dtype, Py_ssize_t size, bint writable) except? NULL
    cdef void* allocate_workspace(self, Py_ssize_t byte_count) except NULL
    cdef void* allocate_scratch(self, Py_ssize_t byte_count, Py_ssize_t* stride) except NULL
    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil
    cdef void reduce_partials(self) noexcept nogil

cdef int get_pool_size() noexcept nogil
