"""Parallelism: data-parallel training over MPI, and each process's thread count.

A single process is the case of one rank, and does not need MPI. Rank 0 is the root.
"""

import contextlib
import os
import time
import traceback
from collections.abc import Callable, Generator, Mapping
from typing import Any, cast

import numpy as np
import threadpoolctl

from minidl import kernels
from minidl.diagnostics import report_warning
from minidl.errors import UserError
from minidl.kernels import machine
from minidl.training.signals import TrainingInterrupt
from minidl.utils import system
from minidl.utils.extras import import_extra
from minidl.utils.terminal import print_error

NON_ROOT_ABORT_DELAY_SECONDS = 2  # so that an error on every rank is printed once, by the root
OUTPUT_FLUSH_SECONDS = 0.2  # on an abort, the launcher drops any output that it has not forwarded yet
_SCALAR_COUNT = 4  # the values that follow the gradient in the all-reduce buffer


@contextlib.contextmanager
def limit_threads(thread_count: int | None) -> Generator[None]:
    """Run the kernels on `thread_count` threads and NumPy's BLAS on one, so that the pools do not contend."""
    with kernels.override_settings(threads=thread_count), threadpoolctl.threadpool_limits(1, "blas"):
        yield


class Communicator:
    """The collective operations of training. This base class is a single process, where they are trivial."""

    rank = 0
    size = 1

    @property
    def is_root(self) -> bool:
        return self.rank == 0

    def get_partition(self, sample_count: int) -> slice:
        """Return this rank's range of a batch. Sizes differ by at most one, and the root's is never empty."""
        base_size, remainder = divmod(sample_count, self.size)
        start = self.rank * base_size + min(self.rank, remainder)
        extra_count = 1 if self.rank < remainder else 0
        return slice(start, start + base_size + extra_count)

    def reduce_gradients(
        self, grads: np.ndarray, total: float, weight: float, signal_number: int
    ) -> tuple[float, float, int]:
        """Replace the flat `grads` of this rank's partition with the whole batch's, in place.

        Return the whole batch's loss `total` and `weight`, and the stop signal that any rank received, or 0.
        """
        return total, weight, signal_number

    def all_reduce(self, array: np.ndarray) -> np.ndarray:
        """Return the sum of `array` over all ranks."""
        return array

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Return every rank's `value`, in rank order."""
        return [value]

    def broadcast[Value](self, value: Value) -> Value:
        """Return the root's `value`."""
        return value

    def run_on_root[Value](self, function: Callable[[], Value]) -> Value:
        """Call `function` on the root alone, and return its result on every rank."""
        result = function() if self.is_root else None
        return cast(Value, self.broadcast(result))

    @contextlib.contextmanager
    def run_root_first(self) -> Generator[None]:
        """Make the other ranks wait to enter the block until the root has left it."""
        if not self.is_root:
            self.broadcast(None)
        yield
        if self.is_root:
            self.broadcast(None)

    def get_thread_count(self, available_count: int) -> int:
        """Return this rank's portion of the `available_count` threads that it could use if it ran alone."""
        return available_count

    @contextlib.contextmanager
    def abort_on_error(self) -> Generator[None]:
        """End every rank if the block raises an exception, since the others would deadlock."""
        yield


class MpiCommunicator(Communicator):
    """The collective operations over MPI's COMM_WORLD, which must have `launched_count` processes."""

    def __init__(self, launched_count: int) -> None:
        try:
            self._mpi = import_extra("mpi4py.MPI", "mpi", "training on several ranks")
        except RuntimeError:
            raise UserError(
                "mpi4py found no MPI library; load your system's, or: pip install mpich"
            ) from None
        self._world = self._mpi.COMM_WORLD
        self.rank = self._world.Get_rank()
        self.size = self._world.Get_size()
        self._buffer = np.empty(0, np.float32)
        if self.size != launched_count:
            raise UserError(
                f"{launched_count} processes were launched, but MPI sees {self.size}. "
                f"Use the mpiexec of the MPI that mpi4py loads ({self._mpi.get_vendor()[0]})"
            )

    def reduce_gradients(
        self, grads: np.ndarray, total: float, weight: float, signal_number: int
    ) -> tuple[float, float, int]:
        if self._buffer.size != grads.size + _SCALAR_COUNT:
            self._buffer = np.empty(grads.size + _SCALAR_COUNT, grads.dtype)
        weighted_grads = self._buffer[:-_SCALAR_COUNT]
        scalars = self._buffer[-_SCALAR_COUNT:]
        if weight:
            np.multiply(grads, weight, out=weighted_grads)
        else:
            weighted_grads.fill(0)
        scalars[:] = total, weight, signal_number, signal_number != 0
        self._world.Allreduce(self._mpi.IN_PLACE, self._buffer)
        total, weight, signal_sum, signaled_count = scalars.tolist()
        np.multiply(weighted_grads, 1 / weight if weight else 0, out=grads)
        return total, weight, round(signal_sum / signaled_count) if signaled_count else 0

    def all_reduce(self, array: np.ndarray) -> np.ndarray:
        total = np.empty_like(array, order="C")
        self._world.Allreduce(np.asarray(array, order="C"), total)
        return total

    def all_gather[Value](self, value: Value) -> list[Value]:
        return self._world.allgather(value)

    def broadcast[Value](self, value: Value) -> Value:
        from mpi4py.util import pkl5  # the plain broadcast is limited to 2 GiB

        return pkl5.Intracomm(self._world).bcast(value)

    def get_thread_count(self, available_count: int) -> int:
        cores = system.get_available_cores()
        host: Any = self._world.Split_type(self._mpi.COMM_TYPE_SHARED)
        # Ranks that the launcher bound to disjoint cores do not compete.
        competing_count = sum(not cores.isdisjoint(other_cores) for other_cores in host.allgather(cores))
        host.Free()
        if machine.get_requested_thread_count():  # OMP_NUM_THREADS applies to each rank
            return available_count
        return max(1, available_count // competing_count)

    @contextlib.contextmanager
    def abort_on_error(self) -> Generator[None]:
        try:
            yield
        except TrainingInterrupt:
            self._world.Barrier()  # a launcher ends the job when any rank exits, so wait for the root's save
            raise
        except BaseException as error:
            is_user_error = isinstance(error, UserError)
            if not self.is_root:
                time.sleep(NON_ROOT_ABORT_DELAY_SECONDS)
            message = error if is_user_error else traceback.format_exc()
            print_error(f"rank {self.rank}: {message}")
            time.sleep(OUTPUT_FLUSH_SECONDS)
            self._world.Abort(2 if is_user_error else 1)


def create_communicator() -> Communicator:
    """Return the MPI communicator if a launcher started several ranks, and otherwise the trivial one."""
    launched_count = get_launched_count(os.environ)
    if launched_count is None and os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        report_warning(
            "mpi-not-started",
            "this task trains on its own; to train on several ranks, use srun --mpi=pmix, or mpiexec",
        )
    if launched_count is not None and launched_count > 1:
        return MpiCommunicator(launched_count)
    return Communicator()


def get_launched_count(environment: Mapping[str, str]) -> int | None:
    """Return the size of the MPI job that the `environment` variables describe, or None if there is none.

    Slurm's variables are inherited by processes that it did not launch as ranks, so they do not suffice.
    """
    if "OMPI_COMM_WORLD_SIZE" in environment:  # Open MPI's mpiexec
        return int(environment["OMPI_COMM_WORLD_SIZE"])
    if "SLURM_PTY_PORT" in environment and "MPI_LOCALNRANKS" not in environment:
        return None  # started in the shell of `srun --pty`, and not under MPICH's mpiexec
    if "PMI_SIZE" in environment:  # the mpiexec of MPICH or Intel MPI, or srun --mpi=pmi2
        return int(environment["PMI_SIZE"])
    if "SLURM_STEP_NUM_TASKS" in environment and {"PMIX_RANK", "PMI_RANK"} & environment.keys():
        return int(environment["SLURM_STEP_NUM_TASKS"])  # srun --mpi=pmix, or Cray's launcher
    return None
