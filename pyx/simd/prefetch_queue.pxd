# A queue of software prefetches. Without it, a row block would wait first for memory and then for arithmetic. To
# overlap the two, each microkernel call prefetches a few cache lines of the next row block's arrays.
from simd.vec cimport prefetch, real

cdef enum:
    CACHE_LINE_BYTES = 64
    MAX_RANGES = 12

cdef struct PrefetchQueue:
    # Address ranges that remain to be prefetched. The last one added is served first.
    const char* cursor[MAX_RANGES]
    const char* end[MAX_RANGES]
    int count


cdef inline void queue_prefetch(
    PrefetchQueue* queue, const real* array, Py_ssize_t start, Py_ssize_t size
) noexcept nogil:
    """Queue array[start : start + size]. A NULL array, an empty range or a full queue is ignored."""
    if array != NULL and size > 0 and queue.count < MAX_RANGES:
        queue.cursor[queue.count] = <char*>(array + start)
        queue.end[queue.count] = <char*>(array + start + size)
        queue.count += 1


cdef inline Py_ssize_t count_queued_lines(const PrefetchQueue* queue) noexcept nogil:
    """Return the approximate number of cache lines in the queue."""
    cdef Py_ssize_t line_count = 0
    cdef Py_ssize_t i
    for i in range(queue.count):
        line_count += (queue.end[i] - queue.cursor[i]) // CACHE_LINE_BYTES + 1
    return line_count


cdef inline void issue_prefetches(PrefetchQueue* queue, Py_ssize_t line_count) noexcept nogil:
    """Prefetch up to `line_count` cache lines of the last queued range. `queue` may be NULL."""
    if queue == NULL or queue.count == 0:
        return
    cdef int index = queue.count - 1
    cdef const char* address = queue.cursor[index]
    cdef const char* stop = min(address + line_count * CACHE_LINE_BYTES, queue.end[index])
    queue.cursor[index] = stop
    queue.count -= stop == queue.end[index]
    while address < stop:
        prefetch(address)
        address += CACHE_LINE_BYTES
