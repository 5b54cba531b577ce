"""Ctrl-C, and SIGTERM, which a cancelled CI job sends."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

_interrupted = threading.Event()


def interruption() -> threading.Event:
    """Set once the present run is interrupted. Waits in other threads end by it."""
    return _interrupted


@contextmanager
def interruptible() -> Iterator[None]:
    """Both signals unwind the main thread. A program's own handlers stay in charge."""
    global _interrupted
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.getsignal(number)
                is_fatal = number == signal.SIGTERM and previous == signal.SIG_DFL
                if is_fatal or callable(previous):
                    handler = signal.default_int_handler if is_fatal else previous
                    signal.signal(number, partial(_interrupt, handler))
                    stack.callback(signal.signal, number, previous)
        try:
            yield
        finally:
            if _interrupted.is_set():
                _interrupted = threading.Event()  # Waits under way keep the old one, and still end.


def _interrupt(handler: Any, number: int, frame: FrameType | None) -> None:
    _interrupted.set()
    handler(number, frame)
