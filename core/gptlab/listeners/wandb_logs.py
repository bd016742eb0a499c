"""Tracking the log files that W&B's client writes in a folder, and which were uploaded."""

import re
import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gptlab.support.console import note
from gptlab.support.errors import GptlabError
from gptlab.support.files import lock_folder, read_dataclass, write_errors

JOURNAL = "wandb.json"


@dataclass
class Journal:
    """The content of wandb.json: a folder's W&B run, and the log that each process wrote for it."""

    id: str = field(default_factory=lambda: secrets.token_hex(6))
    project: str = ""
    logs: dict[str, int | None] = field(default_factory=dict)
    """Each log's last step, or None until the log is closed and, if online, uploaded."""

    @classmethod
    def read(cls, folder: Path) -> "Journal":
        """Read the folder's wandb.json, or return a journal with a new run id if there is none."""
        path = folder / JOURNAL
        journal = read_dataclass(cls, path) if path.exists() else cls()
        if not re.fullmatch(r"[\w-]{1,64}", journal.id):  # it becomes part of a path
            raise GptlabError(f"{path} does not hold a W&B run id. Remove the file.")
        return journal


def logs_in(folder: Path) -> list[Path]:
    """Return the log files that W&B's client has written under `folder`."""
    return list(folder.glob("wandb/*run-*/*.wandb"))


def awaits_sync(log: Path) -> bool:
    """Return whether `log` was written offline and `wandb sync` has not uploaded it yet."""
    return log.parent.name.startswith("offline-") and not Path(f"{log}.synced").exists()


def may_be_uploaded(log: Path) -> bool:
    """Return whether W&B's service may already have some of this log."""
    return not awaits_sync(log) or Path(f"{log}.syncstate").exists()  # a sync has begun


def exclude_from_sync(log: Path) -> None:
    """Rename `log` so that `wandb sync` skips it.

    That command repeats the rows that two logs share, and stops at a log that was cut short.
    """
    with write_errors(log):
        log.replace(f"{log}.superseded")


def exclude_killed_logs(folder: Path) -> None:
    """Make `wandb sync` skip the offline logs in `folder` that a killed process left unclosed."""
    with suppress(GptlabError):  # if the folder is locked, its process is still running
        logs = Journal.read(folder).logs
        for log in logs_in(folder):
            if logs.get(log.parent.name, 0) is None and not may_be_uploaded(log):
                with lock_folder(folder):
                    exclude_from_sync(log)
                note(f"A kill cut short W&B's log of {folder}, so the upload leaves it out.")
