"""Types of the compiled runtime, pyx/runtime/runtime.pyx."""

from typing import Self

import numpy as np

cpu_supports: dict[str, bool]
"""Whether this CPU can run each instruction set."""

def set_threads(count: int) -> None:
    """Set the size of the thread pool, including the calling thread."""

def get_threads() -> int:
    """Return the size of the thread pool."""

def reset_thread_pool() -> None:
    """Reset the pool to no workers. A forked child must call this."""

class Kernel:
    """A compiled parallel loop. The constructor checks and binds the arrays; `launch` runs the loop."""

    thread_count: int
    flops: float
    byte_count: float
    arrays: list[np.ndarray]

    def launch(self) -> Self:
        """Run the kernel now or, while a plan is being recorded, append it to the command list."""

class KernelList:
    """Kernels that run in order when the list is called, with no Python code between them."""

    def append(self, kernel: Kernel, timer: np.ndarray) -> None:
        """Append `kernel`. `timer` is a float64 array of total seconds, maximum seconds and call count."""

    def __call__(self) -> None: ...
