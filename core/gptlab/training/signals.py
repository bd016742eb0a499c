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

    with _handled_by(handle):
        yield requested


@contextmanager
def defer_signals() -> Iterator[None]:
    """Until the end, for code that would turn a KeyboardInterrupt into an error of its own."""
    held: list[int] = []
    try:
        with _handled_by(lambda number, _: held.append(number)):
            yield
    finally:
        for number in held[:1]:
            signal.raise_signal(number)


@contextmanager
def _handled_by(handle: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    on_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class RankVote:
    """Clocks and signals differ between ranks, so they decide together. It is called at each step.

    Asking makes a GPU wait, so most calls pass. The ranks agree beforehand on which do not.
    """

    def __init__(self, machine: Machine) -> None:
        self._machine, self._asked_at = machine, time.monotonic()
        self._interval = self._calls_left = 1

    def __call__(self, *wishes: bool) -> Sequence[bool]:
        """For each, whether any rank has it."""
        self._calls_left -= 1
        if self._machine.ranks == 1:
            return wishes
        if self._calls_left:
            return [False] * len(wishes)
        before, self._asked_at = self._asked_at, time.monotonic()
        *counts, seconds = self._machine.sum([*wishes, self._asked_at - before])
        # It grows slowly, since the host can be some steps ahead of its GPU.
        growth = min(2, _SECONDS_BETWEEN_POLLS * self._machine.ranks / max(seconds, 1e-3))
        self._interval = self._calls_left = max(1, int(self._interval * growth))
        return [*map(bool, counts)]
