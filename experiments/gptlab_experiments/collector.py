"""Keeping Python's garbage collector off the million objects that importing torch makes."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_start_and_exit() -> Iterator[None]:
    """For a whole process, never a library call. Walking those objects takes about a second."""
    gc.freeze()
    gc.set_threshold(20_000)
    try:
        yield
    finally:
        gc.freeze()
