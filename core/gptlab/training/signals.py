"""Turning Ctrl-C and SIGTERM into a request that can be met at a safe moment."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

from gptlab.training.machine import Machine

_SECONDS_BETWEEN_POLLS = 2.0
"""torchrun kills its ranks 30 s after a signal, and they must have saved by then."""
_PATIENCE = 2.0
"""Seconds within which a second signal is taken for the same one, passed on by a launcher."""


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Yield an event that Ctrl-C or SIGTERM sets, instead of stopping the process.

    A later, second Ctrl-C stops it at once.
    """
    requested = threading.Event()
    first_signal_at = 0.0

    def handle(number: int, frame: FrameType | None) -> None:
        """Set the event on the first signal, and raise KeyboardInterrupt on a later Ctrl-C."""
        nonlocal first_signal_at
        if not requested.is_set():
            first_signal_at = time.monotonic()
            requested.set()
        elif number == signal.SIGINT and time.monotonic() - first_signal_at > _PATIENCE:
            raise KeyboardInterrupt

    with _signal_handler(handle):
        yield requested


@contextmanager
def defer_signals() -> Iterator[None]:
    """Hold back Ctrl-C and SIGTERM until this block ends.

    It is for code that would turn a KeyboardInterrupt into an error of its own.
    """
    received: list[int] = []
    try:
        with _signal_handler(lambda number, _: received.append(number)):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])


@contextmanager
def _signal_handler(handle: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Install `handle` for SIGINT and SIGTERM during this block, if this is the main thread."""
    on_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class RankVote:
    """Lets ranks agree on when to save or stop, although their clocks and signals differ.

    It is called at every step. An all-reduce makes a GPU wait, so the ranks agree in advance on how
    many calls to skip.
    """

    def __init__(self, machine: Machine) -> None:
        self._machine, self._polled_at = machine, time.monotonic()
        self._interval = self._calls_left = 1

    def __call__(self, *flags: bool) -> Sequence[bool]:
        """Return, for each flag, whether any rank has it set. A skipped call returns all False."""
        self._calls_left -= 1
        if self._machine.ranks == 1:
            return flags
        if self._calls_left:
            return [False] * len(flags)
        before, self._polled_at = self._polled_at, time.monotonic()
        *counts, seconds = self._machine.sum([*flags, self._polled_at - before])
        # It grows slowly, since the host can be some steps ahead of its GPU.
        growth = min(2, _SECONDS_BETWEEN_POLLS * self._machine.ranks / max(seconds, 1e-3))
        self._interval = self._calls_left = max(1, int(self._interval * growth))
        return [*map(bool, counts)]
