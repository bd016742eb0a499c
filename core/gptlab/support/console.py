"""Messages and progress bars on standard error. In a distributed job only rank 0 prints."""

import functools
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn


def is_main_process() -> bool:
    """Return whether this process is rank 0, or is not part of a distributed job."""
    return os.environ.get("RANK", "0") == "0"


@functools.cache  # a note appears above a live bar only if both use one console
def stderr(any_rank: bool) -> Console:
    """Return the console for standard error. It prints only on rank 0, unless `any_rank`."""
    quiet = not (any_rank or is_main_process())
    # A notebook gets plain lines, since a live bar there would need its widgets.
    return Console(
        stderr=True, markup=False, emoji=False, highlight=False, quiet=quiet, force_jupyter=False
    )


def strip_control_characters(text: str) -> str:
    """Replace control characters with U+FFFD, so that printing `text` cannot control a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)


def truncate(line: str, length: int = 80) -> str:
    """Shorten `line` to at most `length` characters, ending with an ellipsis if it is cut."""
    return line if len(line) <= length else f"{line[: length - 1]}…"


def note(text: str, any_rank: bool = False) -> None:
    """Print a message for the user on standard error. Only rank 0 prints, unless `any_rank`."""
    stderr(any_rank).print(strip_control_characters(text), soft_wrap=True)


note_once = functools.cache(note)


def progress_bar() -> Progress:
    """Return a progress bar for standard error, which is hidden unless that is a terminal."""
    console = stderr(False)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )


@contextmanager
def show_progress(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Show a progress bar inside the context, and yield a function that advances it."""
    with progress_bar() as bar:
        task = bar.add_task(description, total=total, detail="")
        yield lambda amount: bar.advance(task, amount)


def format_count(number: float) -> str:
    """Format a number with three significant digits and a suffix, as in `1.25M`."""
    for size, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}"


def format_bytes(number_of_bytes: float) -> str:
    """Format a size in decimal units, as in `1.25 MB`."""
    return re.sub(r"([kMGT]?)$", r" \1B", format_count(number_of_bytes), count=1)


def format_duration(seconds: float) -> str:
    """Format a time in a suitable unit, as in `45 s` or `2.5 h`."""
    for unit, name in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * unit:
            return f"{seconds / unit:.1f} {name}"
    return f"{seconds:.0f} s"


def shell_quote(path: object) -> str:
    """Quote a path or a word for a shell command that the user will paste."""
    if sys.platform != "win32":
        return shlex.quote(str(path))
    # Quote only where needed: PowerShell treats a quoted command name as a string.
    return str(path) if re.fullmatch(r"[\w\\/:.=+-]+", str(path)) else f'"{path}"'
