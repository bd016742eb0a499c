"""Keeping Python's garbage collector off the million objects that importing torch makes."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_start_and_exit() -> Iterator[None]:
    """Make garbage collection rare, and skip it at exit, which saves about a second.

    It changes the whole process, so a library call must not use it.
    """
    gc.freeze()
    gc.set_threshold(20_000)
    try:
        yield
    finally:
        gc.freeze()
