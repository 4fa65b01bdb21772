# The thread pool. Each worker thread polls its own slot. For each kernel, the calling thread assigns one partition of
# the work items to each worker, computes partition 0, and then reclaims any partition that no worker has started.
#
# The states of a slot:
#
#     SLEEPING <-> INACTIVE <-> IDLE <-> ASSIGNED -> RUNNING -> IDLE
#
# A worker spins while a kernel list runs and briefly afterwards, because a wake-up costs as much as a small kernel.
#
# Memory ordering: every read of a state is an acquire, and every write is a release. A worker's ASSIGNED -> RUNNING
# therefore sees the kernel and its inputs, and the caller's read of IDLE sees the worker's outputs. Outputs pass from
# one worker to another through the caller, so the two edges order everything else.

cdef extern from *:
    """
    #define load_state(slot) __atomic_load_n(&(slot)->state, __ATOMIC_ACQUIRE)
    #define store_state(slot, value) __atomic_store_n(&(slot)->state, value, __ATOMIC_RELEASE)
    #define compare_and_swap_state(slot, expected, value) \\
        __atomic_compare_exchange_n(&(slot)->state, &(int){expected}, value, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)
    """
    int load_state(WorkerSlot* slot) noexcept nogil
    void store_state(WorkerSlot* slot, int value) noexcept nogil
    bint compare_and_swap_state(WorkerSlot* slot, int expected, int value) noexcept nogil

cdef enum:
    IDLE, ASSIGNED, RUNNING, INACTIVE, SLEEPING

cdef enum:
    SPINS_BEFORE_YIELD = 20000
    MICROSECONDS_BEFORE_SLEEP = 300     # spinning longer would starve other busy processes
    MAX_THREADS = 1024

# The backoff's constants, in seconds.
cdef double MAX_TIME_SAVED = 0.02       # caps the credit, so that new contention is detected quickly
cdef double MAX_TIME_LOST = 0.002       # the pool is disabled once it has cost this much more than serial execution
cdef double MIN_BACKOFF = 0.005
cdef double MAX_BACKOFF = 0.25
cdef double BACKOFF_REPEAT_WINDOW = 0.05    # a backoff this soon after the previous one lasts twice as long

cdef struct WorkerSlot:
    void* kernel
    int state
    PyThread_type_lock wake_signal      # a binary semaphore, released once for each entry into SLEEPING
    char padding[104]                   # prevents false sharing between slots, with cache lines of up to 128 bytes

cdef struct Backoff:
    double time_saved   # by the pool recently, relative to serial execution; negative for a loss
    double duration
    double end_time

cdef int pool_size = 1
cdef Backoff backoff = Backoff(0, 0, 0)
cdef WorkerSlot slots[MAX_THREADS]      # slot 0 is RUNNING while a calling thread is using the pool
cdef int started_thread_count           # including the calling thread


def reset_thread_pool():
    """Reset the pool to no workers. A forked child must call this: it inherits the pool's state but no threads."""
    global started_thread_count
    started_thread_count = 1
    store_state(slots, IDLE)


cdef inline void compute_partition(void* kernel, int partition) noexcept nogil:
    """Compute one of the kernel's `thread_count` equal ranges of work items."""
    cdef Py_ssize_t item_count = (<Kernel>kernel).work_item_count
    cdef Py_ssize_t partition_count = (<Kernel>kernel).thread_count
    cdef Py_ssize_t begin = item_count * partition // partition_count
    cdef Py_ssize_t end = item_count * (partition + 1) // partition_count
    (<Kernel>kernel).compute_range(begin, end, partition)


cdef int wait_for_state_change(WorkerSlot* slot, int old_state) noexcept nogil:
    """Spin until the slot's state differs from `old_state`, and return the new state."""
    cdef int state, spin_count = 0
    while True:
        state = load_state(slot)
        if state != old_state:
            return state
        spin_count += 1
        if spin_count == SPINS_BEFORE_YIELD:
            spin_count = 0
            yield_thread()


cdef void wait_for_work(WorkerSlot* slot) noexcept nogil:
    """Spin briefly, then sleep, until the next kernel list starts."""
    cdef double spin_deadline = read_clock() + 1e-6 * <double>MICROSECONDS_BEFORE_SLEEP
    while read_clock() < spin_deadline:
        if load_state(slot) != INACTIVE:
            return
        pause_cpu()
    if compare_and_swap_state(slot, INACTIVE, SLEEPING):
        PyThread_acquire_lock(slot.wake_signal, WAIT_LOCK)


cdef void run_worker(void* argument) noexcept nogil:
    """Run a worker thread's main loop, which never returns. `argument` points to its WorkerSlot."""
    cdef WorkerSlot* slot = <WorkerSlot*>argument
    while True:
        if wait_for_state_change(slot, IDLE) == INACTIVE:
            wait_for_work(slot)
        elif compare_and_swap_state(slot, ASSIGNED, RUNNING):
            compute_partition(slot.kernel, slot - &slots[0])
            store_state(slot, IDLE)


cdef bint start_worker(WorkerSlot* slot) noexcept nogil:
    """Start a thread for `slot`. Returns whether the operating system allowed it."""
    slot.wake_signal = PyThread_allocate_lock()
    if slot.wake_signal == NULL:
        return False
    PyThread_acquire_lock(slot.wake_signal, WAIT_LOCK)
    store_state(slot, INACTIVE)
    if PyThread_start_new_thread(run_worker, slot) == PYTHREAD_INVALID_THREAD_ID:
        PyThread_free_lock(slot.wake_signal)
        return False
    return True


cdef int wake_workers() noexcept nogil:
    """Start or wake the workers without waiting for them. Returns the thread count, including the caller."""
    global started_thread_count
    cdef int worker, thread_count
    while started_thread_count < pool_size and start_worker(slots + started_thread_count):
        started_thread_count += 1
    thread_count = min(started_thread_count, pool_size)
    for worker in range(1, thread_count):
        if not compare_and_swap_state(slots + worker, INACTIVE, IDLE):
            store_state(slots + worker, IDLE)
            PyThread_release_lock(slots[worker].wake_signal)
    return thread_count


cdef inline bint reclaim_partition(WorkerSlot* slot) noexcept nogil:
    """Cancel the slot's assignment if its worker has not started it. Returns whether it was canceled."""
    return load_state(slot) == ASSIGNED and compare_and_swap_state(slot, ASSIGNED, IDLE)


cdef double dispatch_kernels(void** kernels, Py_ssize_t kernel_count, int thread_count) noexcept nogil:
    """Run the kernels in order on `thread_count` threads, and update their timers.

    Returns an estimate of the seconds that serial execution would have taken.
    """
    cdef Py_ssize_t i
    cdef int partition, partition_count, worker
    cdef double* timer
    cdef double start_time = read_clock()
    cdef double timer_start_time = start_time
    cdef double serial_seconds = 0
    for i in range(kernel_count):
        partition_count = (<Kernel>kernels[i]).thread_count
        for worker in range(1, min(partition_count, thread_count)):
            slots[worker].kernel = kernels[i]
            store_state(slots + worker, ASSIGNED)
        compute_partition(kernels[i], 0)
        serial_seconds += (read_clock() - start_time) * partition_count
        for partition in range(1, partition_count):
            if partition >= thread_count or reclaim_partition(slots + partition):
                compute_partition(kernels[i], partition)
        for worker in range(1, min(partition_count, thread_count)):
            wait_for_state_change(slots + worker, RUNNING)
        (<Kernel>kernels[i]).reduce_partials()
        start_time = read_clock()
        timer = (<Kernel>kernels[i]).timer
        if timer != NULL and (i + 1 == kernel_count or (<Kernel>kernels[i + 1]).timer != timer):
            timer[0] += start_time - timer_start_time
            timer[1] = max(timer[1], start_time - timer_start_time)
            timer[2] += 1
            timer_start_time = start_time
    for worker in range(1, thread_count):
        store_state(slots + worker, INACTIVE)
    return serial_seconds


cdef void update_backoff(double start_time, double serial_seconds) noexcept nogil:
    """Disable the thread pool for 5 to 250 ms once it has cost 2 ms more than serial execution.

    That happens when other processes occupy the cores. The calling thread then computes every partition in turn, so
    the results are bitwise identical.
    """
    cdef double end_time = read_clock()
    backoff.time_saved = min(backoff.time_saved + serial_seconds - (end_time - start_time), MAX_TIME_SAVED)
    if backoff.time_saved < -MAX_TIME_LOST:
        if end_time - backoff.end_time < BACKOFF_REPEAT_WINDOW:
            backoff.duration = min(2 * backoff.duration, MAX_BACKOFF)
        else:
            backoff.duration = MIN_BACKOFF
        backoff.time_saved = 0
        backoff.end_time = end_time + backoff.duration


cdef void run_kernels(void** kernels, Py_ssize_t kernel_count, bint is_parallel) noexcept nogil:
    """Run the kernels in order. If another Python thread is using the pool, run them serially, with equal results."""
    cdef double start_time = read_clock()
    cdef bint owns_pool = is_parallel and pool_size > 1 and compare_and_swap_state(slots, IDLE, RUNNING)
    if owns_pool and start_time >= backoff.end_time:
        update_backoff(start_time, dispatch_kernels(kernels, kernel_count, wake_workers()))
    else:
        dispatch_kernels(kernels, kernel_count, 1)
    if owns_pool:
        store_state(slots, IDLE)
