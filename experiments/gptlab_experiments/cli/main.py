"""`run-exp` as a process. It imports nothing slow until it can handle Ctrl-C."""

import gc
import os
import signal
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from gptlab_experiments.collector import quick_start_and_exit

_INTERRUPTED = 130


def run() -> NoReturn:
    """Run `run-exp` with this process's arguments, and exit with its status."""
    signals_received = []

    def interrupt(number: int, frame: FrameType | None) -> None:
        """Record a signal, and raise KeyboardInterrupt so that the command can save its work."""
        signals_received.append(number)
        raise KeyboardInterrupt

    def on_unraisable(failure: Any) -> None:
        """Exit on a Ctrl-C inside a finaliser, where Python would print it and carry on."""
        if failure.exc_type is KeyboardInterrupt:
            _exit_now()
        sys.__unraisablehook__(failure)

    _set_signal_handler(_exit_now)
    for stream in (sys.stdout, sys.stderr):  # a pipe on Windows is not UTF-8 by itself
        stream.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
    try:
        with quick_start_and_exit():
            from gptlab_experiments.cli.dispatch import main

            gc.freeze()
            sys.unraisablehook = on_unraisable
            _set_signal_handler(interrupt)
            sys.exit(main(sys.argv[1:]))
    except BrokenPipeError:  # `run-exp sample ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (Exception, KeyboardInterrupt):
        if signals_received:  # a library that is interrupted in its import may raise anything
            _exit_now()
        raise
    finally:
        _set_signal_handler(_exit_now)


def _set_signal_handler(handler: Callable[[int, FrameType | None], None]) -> None:
    """Install `handler` for SIGINT and SIGTERM, unless the process was told to ignore them."""
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:  # as it is in a shell's background job
            signal.signal(number, handler)


def _exit_now(*_: object) -> NoReturn:
    """Exit at once as interrupted. An exception inside torch's import could abort the process."""
    os.write(2, b"Interrupted.\n")
    os._exit(_INTERRUPTED)
