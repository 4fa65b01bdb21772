"""Deferred signal handling: a signal only sets a flag, so that a run stops between two steps."""

import signal
import threading
from typing import Any, Self

from minidl.utils.system import OPTIONAL_STOP_SIGNALS

# After the first signal these get their default handlers back, so that a second one exits at once.
_DEFAULT_HANDLERS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class TrainingInterrupt(KeyboardInterrupt):
    """A signal stopped the run, and its checkpoint is saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__("the run was stopped, and can be resumed")
        self.signal_number = signal_number


class SignalHandler:
    """A context manager that records a stop signal in `signal_number`, which is 0 until one arrives."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            # An optional signal is handled only if nothing else handles or ignores it.
            unhandled = [
                number for number in OPTIONAL_STOP_SIGNALS if signal.getsignal(number) is signal.SIG_DFL
            ]
            for number in (*_DEFAULT_HANDLERS, *unhandled):
                self._previous_handlers[number] = signal.signal(number, self._handle_signal)
        return self

    def __exit__(self, *exception_info: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle_signal(self, signal_number: int, stack_frame: object) -> None:
        self.signal_number = signal_number
        for number, handler in _DEFAULT_HANDLERS.items():
            signal.signal(number, handler)
