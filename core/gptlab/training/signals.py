"""Turning Ctrl-C and SIGTERM into a request that can be met at a safe moment."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_PATIENCE = 2.0
"""Seconds within which a second signal is an echo of the first, passed on by a launcher."""


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """The event is set on the first signal. A later Ctrl-C stops at once."""
    requested = threading.Event()
    first = 0.0

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal first
        if not requested.is_set():
            first = time.monotonic()
            requested.set()
        elif number == signal.SIGINT and time.monotonic() - first > _PATIENCE:
            raise KeyboardInterrupt

    on_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
