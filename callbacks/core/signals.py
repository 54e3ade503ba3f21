"""Signals wait for the trunk to come back: a handler that saves a checkpoint must never see a branch."""

import signal
import threading
from types import FrameType
from typing import Any, Self

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_NUMBERS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class HeldSignals:
    def __init__(self) -> None:
        self.waiting: list[int] = []
        self._handlers: dict[int, Any] = {}
        self._interruptible = True

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _NUMBERS:
                if callable(signal.getsignal(number)):
                    self._handlers[number] = signal.signal(number, self._receive)
        return self

    def hold_interrupts(self) -> None:
        """From here on even Ctrl-C waits."""
        self._interruptible = False

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        for number in self.waiting:
            signal.raise_signal(number)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._interruptible and self._handlers.get(number) is signal.default_int_handler:
            self._interruptible = False
            raise KeyboardInterrupt
        self.waiting.append(number)
