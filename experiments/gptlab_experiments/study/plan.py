"""plan.json: what a study folder needs in order to go on, here or on another day."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gptlab.config.resolve import Layer
from gptlab.support.files import read_record, reading, write_record
from gptlab_experiments.study.design import ArmDesign

FILE = "plan.json"


@dataclass
class Plan:
    arms: list[ArmDesign]
    flags: list[Layer]
    options: dict[str, Any]
    command: str
    name: str = ""
    """The W&B group."""
    plugins: list[dict[str, Any]] = field(default_factory=list)
    threads: int | None = None
    """Kept, because the last bits of a loss depend on it."""
    steps: dict[str, list[int]] = field(default_factory=dict)
    """Matched steps, by the arms' keys. Timing again would give others, and reuse nothing."""
    looks: dict[str, int] = field(default_factory=dict)
    """The fewest seeds at which each comparison has been answered."""
    published: str | None = None
    """A fingerprint of the verdicts that W&B already has."""

    @classmethod
    def read(cls, folder: Path) -> "Plan | None":
        with reading(folder / FILE):
            if not (folder / FILE).exists():
                return None
            record = read_record(folder / FILE)
            del record["format_version"]
            record["arms"] = [ArmDesign(**arm) for arm in record["arms"]]
            return cls(**record)

    def write(self, folder: Path) -> None:
        write_record(folder / FILE, dataclasses.asdict(self))
