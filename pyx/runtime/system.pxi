# What the runtime needs of the operating system and the CPU. Threads, locks and the clock are CPython's portable
# ones, none of which needs the GIL.
from libc.stdint cimport int64_t

cdef extern from "Python.h" nogil:
    ctypedef void* PyThread_type_lock
    ctypedef int64_t PyTime_t
    const int WAIT_LOCK
    const unsigned long PYTHREAD_INVALID_THREAD_ID
    unsigned long PyThread_start_new_thread(void (*function)(void*) noexcept nogil, void* argument)
    PyThread_type_lock PyThread_allocate_lock()
    void PyThread_free_lock(PyThread_type_lock lock)
    int PyThread_acquire_lock(PyThread_type_lock lock, int wait_flag)
    void PyThread_release_lock(PyThread_type_lock lock)
    int PyTime_PerfCounterRaw(PyTime_t* nanoseconds)

cdef extern from * nogil:
    """
    #ifdef _WIN32
    #include <windows.h>
    #define yield_thread SwitchToThread
    #else
    #include <sched.h>
    #define yield_thread sched_yield
    #endif

    #if defined(__x86_64__)
    #define pause_cpu __builtin_ia32_pause
    #elif defined(__aarch64__)
    #define pause_cpu() __asm__ volatile("yield")
    #else
    #define pause_cpu()
    #endif

    #if !defined(__x86_64__)
    #define HAS_AVX2 0
    #define HAS_AVX512 0
    #elif defined(_WIN32)  /* Clang does not link the library behind __builtin_cpu_supports on Windows. */
    #define HAS_AVX2 IsProcessorFeaturePresent(PF_AVX2_INSTRUCTIONS_AVAILABLE)
    #define HAS_AVX512 IsProcessorFeaturePresent(PF_AVX512F_INSTRUCTIONS_AVAILABLE)
    #else
    #define CPU_HAS(feature) __builtin_cpu_supports(#feature)
    #define HAS_AVX2 (CPU_HAS(avx2) && CPU_HAS(fma))
    #define HAS_AVX512 (CPU_HAS(avx512f) && CPU_HAS(avx512dq) && CPU_HAS(avx512bw) && CPU_HAS(avx512vl))
    #endif
    """
    void yield_thread() noexcept
    void pause_cpu() noexcept
    bint HAS_AVX2
    bint HAS_AVX512


cdef inline double read_clock() noexcept nogil:
    """Return the monotonic clock's time in seconds."""
    cdef PyTime_t nanoseconds
    PyTime_PerfCounterRaw(&nanoseconds)
    return 1e-9 * nanoseconds
