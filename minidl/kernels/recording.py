"""Records the kernels of one step, so that later steps replay them with no Python code and no allocation."""

import contextlib
import functools
import time
from collections.abc import Callable, Generator, Hashable
from typing import Any, cast

import numpy as np

from minidl.kernels.dispatch import get_settings, runtime
from minidl.kernels.memory import Arena, detach_from_arena, thread_state


class Timer:
    """The time spent in one phase of one stage, and the FLOPs and bytes of each call."""

    def __init__(self, name: str, phase: str) -> None:
        self.name = name
        self.phase = phase
        self.flops = 0.0
        self.bytes = 0.0
        # Total seconds, maximum seconds and call count, in an array so that the runtime can update them.
        self.counters = np.zeros(3)
        # A memoryview, because indexing the array would measurably slow a small network's step.
        self._counter_view: Any = self.counters.data

    def add_duration(self, seconds: float) -> None:
        """Count one call that took `seconds`."""
        counters = self._counter_view
        counters[0] += seconds
        counters[2] += 1
        if seconds > counters[1]:
            counters[1] = seconds

    @property
    def total(self) -> float:
        """The seconds of all calls."""
        return float(self.counters[0])

    @property
    def maximum(self) -> float:
        """The seconds of the slowest call."""
        return float(self.counters[1])

    @property
    def count(self) -> int:
        """The number of calls."""
        return int(self.counters[2])


class CommandList:
    """Kernels to replay and, between them, the Python calls of layers that cannot be recorded."""

    def __init__(self) -> None:
        self.commands: list[Callable[[], None]] = []

    def add_kernel(self, kernel: runtime.Kernel, timer: Timer) -> None:
        """Append `kernel`, timed by `timer`. Consecutive kernels share one KernelList."""
        kernel_list = self.commands[-1] if self.commands else None
        if not isinstance(kernel_list, runtime.KernelList):
            kernel_list = runtime.KernelList()
            self.commands.append(kernel_list)
        timer.flops += kernel.flops
        timer.bytes += kernel.byte_count
        kernel_list.append(kernel, timer.counters)

    def add_call(self, function: Callable[[], object], timer: Timer) -> None:
        """Append a call of `function`, timed by `timer`."""

        def run_timed() -> None:
            start_time = time.perf_counter()
            function()
            timer.add_duration(time.perf_counter() - start_time)

        self.commands.append(run_timed)

    def replay(self) -> None:
        """Run the commands in order."""
        for command in self.commands:
            command()


class WeightCache(CommandList):
    """Commands that depend only on weights, such as packing. Inference replays them when those change."""

    result: Any
    version = -1  # of the weights at the last replay


class Recorder:
    """Collects the kernels that are launched into command lists. Nothing runs until a list is replayed."""

    def __init__(self, arena: Arena, training: bool) -> None:
        self.arena = arena
        self.training = training
        self.forward = CommandList()
        self.backward = CommandList()
        self.weight_caches: list[WeightCache] = []
        self.is_caching_weights = False  # if so, new arrays outlive the step and stay out of the arena
        self.current_commands = self.forward
        self.current_timer = Timer("", "")

    @contextlib.contextmanager
    def record_launches(self) -> Generator[None]:
        """Make this the current thread's recorder until the block ends."""
        self.arena.reset()
        previous = thread_state.recorder
        thread_state.recorder = self
        try:
            yield
        finally:
            thread_state.recorder = previous

    def update_weight_caches(self, version: int) -> None:
        """Recompute the weight caches that were not computed from this `version` of the weights."""
        for cache in self.weight_caches:
            if cache.version != version:
                cache.replay()
                cache.version = version

    def begin_section(self, commands: CommandList, timer: Timer) -> None:
        """Append the next launches to `commands`, and time them with `timer`."""
        self.current_commands = commands
        self.current_timer = timer
        timer.flops = 0.0
        timer.bytes = 0.0

    def add_kernel(self, kernel: runtime.Kernel) -> None:
        """Append `kernel` to the current command list. The arena may then reuse its arrays for later ones."""
        kernel.arrays = [detach_from_arena(array) for array in kernel.arrays]
        self.current_commands.add_kernel(kernel, self.current_timer)

    def get_cached_result(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """Return the result of the arena's weight cache for `key`, recording `compute` if there is none."""
        cache = self.arena.weight_caches.get(key)
        if cache is None:
            cache = WeightCache()
            previous = (self.current_commands, self.current_timer)
            self.begin_section(cache, Timer("", ""))
            self.is_caching_weights = True
            try:
                cache.result = compute()
            finally:
                self.current_commands, self.current_timer = previous
                self.is_caching_weights = False
            self.arena.weight_caches[key] = cache
        self.weight_caches.append(cache)
        return cache.result


def _get_active_recorder() -> Recorder | None:
    """Return the recorder of the current thread, or None if no plan is being recorded."""
    return cast("Recorder | None", thread_state.recorder)


def record_call(function: Callable[..., object], *arguments: object) -> None:
    """Append the Python call `function(*arguments)` to the command list that is being recorded."""
    recorder = _get_active_recorder()
    if recorder is None:
        raise RuntimeError("record_call requires an active Recorder")
    recorder.current_commands.add_call(functools.partial(function, *arguments), recorder.current_timer)


def is_recording_training() -> bool:
    """Return whether a training plan is being recorded on the current thread."""
    recorder = _get_active_recorder()
    return recorder is not None and recorder.training


def is_recording_inference() -> bool:
    """Return whether an inference plan is being recorded, so that work on weights can be cached."""
    recorder = _get_active_recorder()
    return recorder is not None and not recorder.training


def _make_cache_key(value: Any) -> Hashable:
    """Return `value` with each array, also inside tuples, replaced by its address, shape and strides."""
    if isinstance(value, np.ndarray):
        return value.__array_interface__["data"][0], value.shape, value.strides
    if isinstance(value, tuple):
        return tuple(map(_make_cache_key, value))
    return value


def cache_for_inference[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Decorate a function that launches kernels on weights only.

    A network's inference plans then share one result for equal arguments, and recompute it only when the
    weights change. In training, the function is recorded as usual.
    """

    @functools.wraps(function)
    def call_with_cache(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        recorder = _get_active_recorder()
        if recorder is None or recorder.training or recorder.is_caching_weights:
            return function(*args, **kwargs)
        key = (function, get_settings(), _make_cache_key((args, *kwargs.items())))
        return recorder.get_cached_result(key, lambda: function(*args, **kwargs))

    return call_with_cache
