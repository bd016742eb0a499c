"""Reading from a job's log why it failed, and at which line of the user's code."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gptlab.plugins import is_users_file
from gptlab_experiments.study.launch.job import ATTEMPT_MARKER, LOG

_END_BYTES = 2**20
"""A job that hangs while it prints may have written gigabytes."""
_FRAME = re.compile(r'^ *File "(?P<file>.+)", line (?P<line>\d+)(?P<dumped> in )?', re.MULTILINE)
_OUTSIDE_CAUSE = re.compile(
    r"Its process was killed by signal (1|2|9|15) |It was stopped or killed|Slurm's job|"
    r"Out of memory on cuda|Cannot write|Its .* changed after the run was planned"
)
_OVER_A_LIMIT = re.compile(r"It (hung|exhausted its memory)")


@dataclass(frozen=True)
class Failure:
    """Why a job gave no result."""

    error: str
    place: str | None = None
    """The innermost line of the user's code that it was running, such as "idea.py, line 12"."""
    files: tuple[Path, ...] = ()
    """All of the user's files that were on its stack."""

    def __str__(self) -> str:
        return f"{self.error.rstrip('.')} ({self.place})." if self.place else self.error

    @property
    def has_outside_cause(self) -> bool:
        """Whether the job may succeed as it is, since it was killed or a disk or GPU was full."""
        return bool(_OUTSIDE_CAUSE.match(self.error))

    @property
    def is_over_a_limit(self) -> bool:
        """Whether its worker killed it for hanging or for taking too much memory."""
        return bool(_OVER_A_LIMIT.match(self.error))


def end_of_log(folder: Path) -> str:
    """Return the last part of the log of the job in `folder`, or "" if it has none."""
    with suppress(FileNotFoundError), (folder / LOG).open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - _END_BYTES))
        return log.read().decode(errors="replace")
    return ""


def read_failure(folder: Path) -> Failure:
    """Return why the last attempt at the job in `folder` failed."""
    attempt = end_of_log(folder).rpartition(ATTEMPT_MARKER)[2]
    errors = re.findall(r"^error: (.*)", attempt, re.MULTILINE)
    last_line = attempt.strip().rpartition("\n")[2]
    error = errors[-1] if errors else f"It ended without a result or an error. {last_line}".strip()
    frames = [frame for frame in _FRAME.finditer(attempt) if is_users_file(frame["file"])]
    if not frames:
        return Failure(error)
    # A traceback ends with the innermost frame, and faulthandler's dump begins with it.
    innermost = next((frame for frame in frames if frame["dumped"]), frames[-1])
    place = f"{Path(innermost['file']).name}, line {innermost['line']}"
    return Failure(error, place, tuple(dict.fromkeys(Path(frame["file"]) for frame in frames)))
