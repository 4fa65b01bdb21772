# Checked pointers for a Kernel's __init__. Each bind function takes a C-contiguous array of exactly `size` values,
# raises ValueError for any other array, and returns NULL for None.
from minidl.kernels.runtime cimport Kernel

from simd.vec cimport integer, real, round_up

cdef struct ThreadScratch:
    real* start
    Py_ssize_t size     # values in each thread's buffer
    Py_ssize_t stride   # values from one thread's buffer to the next


cdef inline str get_real_dtype():
    """Return the NumPy dtype name of `real`."""
    return "float32" if sizeof(real) == 4 else "float64"


cdef inline const real* bind_input(Kernel kernel, array, Py_ssize_t size) except? NULL:
    """Return a read-only pointer to an array of reals."""
    return <real*>kernel.bind_array(array, get_real_dtype(), size, False)


cdef inline real* bind_output(Kernel kernel, array, Py_ssize_t size) except? NULL:
    """Return a pointer to a writable array of reals."""
    return <real*>kernel.bind_array(array, get_real_dtype(), size, True)


cdef inline const Py_ssize_t* bind_offsets(Kernel kernel, array) except NULL:
    """Return a pointer to an np.intp array of any size, which must not be None."""
    return <Py_ssize_t*>kernel.bind_array(array, "intp", array.size, False)


cdef inline const integer* bind_integers(Kernel kernel, array, Py_ssize_t size) except? NULL:
    """Return a pointer to an array of integers of the same size as `real`, for load_int."""
    return <integer*>kernel.bind_array(array, "int32" if sizeof(real) == 4 else "int64", size, False)


cdef inline ThreadScratch allocate_thread_scratch(Kernel kernel, Py_ssize_t size) except *:
    """Allocate `size` reals, plus one vector of padding, for each thread. Call it after `partition_work`."""
    cdef ThreadScratch scratch
    scratch.size = round_up(size, 16) + 16
    scratch.start = <real*>kernel.allocate_scratch(scratch.size * sizeof(real), &scratch.stride)
    scratch.stride //= sizeof(real)
    return scratch


cdef inline real* get_scratch(ThreadScratch scratch, int thread_index) noexcept nogil:
    """Return one thread's buffer."""
    return scratch.start + thread_index * scratch.stride
