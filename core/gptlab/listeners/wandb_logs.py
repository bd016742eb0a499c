"""The logs that W&B's client leaves in a folder, and how far each of them got."""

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
    """wandb.json. Each process writes a log of its own, in a folder under wandb/."""

    id: str = field(default_factory=lambda: secrets.token_hex(6))
    project: str = ""
    logs: dict[str, int | None] = field(default_factory=dict)
    """Each one's last step, or None until it is closed and, if online, has arrived."""

    @classmethod
    def read(cls, folder: Path) -> "Journal":
        path = folder / JOURNAL
        journal = read_dataclass(cls, path) if path.exists() else cls()
        if not re.fullmatch(r"[\w-]{1,64}", journal.id):  # it becomes part of a path
            raise GptlabError(f"{path} does not hold a W&B run id. Remove the file.")
        return journal


def logs_in(folder: Path) -> list[Path]:
    return list(folder.glob("wandb/*run-*/*.wandb"))


def is_waiting(log: Path) -> bool:
    """`wandb sync` would upload it."""
    return log.parent.name.startswith("offline-") and not Path(f"{log}.synced").exists()


def may_have_arrived(log: Path) -> bool:
    return not is_waiting(log) or Path(f"{log}.syncstate").exists()  # a sync has begun


def set_aside(log: Path) -> None:
    """From `wandb sync`, which repeats what two logs share, and gives up at a killed one."""
    with write_errors(log):
        log.replace(f"{log}.superseded")


def set_aside_killed(folder: Path) -> None:
    with suppress(GptlabError):  # its lock is held, so it is alive
        logs = Journal.read(folder).logs
        for log in logs_in(folder):
            if logs.get(log.parent.name, 0) is None and not may_have_arrived(log):
                with lock_folder(folder):
                    set_aside(log)
                note(f"A kill cut short W&B's log of {folder}, so the upload leaves it out.")
