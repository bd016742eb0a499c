"""`run-exp` as a process. It imports nothing slow until it can answer a Ctrl-C."""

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
    asked = []

    def interrupt(number: int, frame: FrameType | None) -> None:
        asked.append(number)
        raise KeyboardInterrupt

    def ignored(failure: Any) -> None:  # in a finaliser, where Python would print it and go on
        _leave() if failure.exc_type is KeyboardInterrupt else sys.__unraisablehook__(failure)

    _on_signals(_leave)
    for stream in (sys.stdout, sys.stderr):  # a pipe on Windows is not UTF-8 by itself
        stream.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
    try:
        with quick_start_and_exit():
            from gptlab_experiments.cli.dispatch import main

            gc.freeze()
            sys.unraisablehook = ignored
            _on_signals(interrupt)
            sys.exit(main(sys.argv[1:]))
    except BrokenPipeError:  # `run-exp sample ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (Exception, KeyboardInterrupt):
        if asked:  # a library that is interrupted in its import may raise anything
            _leave()
        raise
    finally:
        _on_signals(_leave)


def _on_signals(handler: Callable[[int, FrameType | None], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:  # as it is in a shell's background job
            signal.signal(number, handler)


def _leave(*_: object) -> NoReturn:
    """At once, with nothing to save: an exception inside torch's import can abort the process."""
    os.write(2, b"Interrupted.\n")
    os._exit(_INTERRUPTED)
