"""What a study was asked, as plain data that its folder keeps in plan.json."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gptlab import option
from gptlab.config import Layer, OutputConfig, keys_of, parse_into
from gptlab.support import file_name, fingerprint, reading

DEFAULT_MARGIN = 0.02
"""Nats for each of the control's tokens, within which two arms count as equivalent."""
MOST_SEEDS = 1000
PLAN, ANSWER, REPORT = "plan.json", "study.json", "report.html"


@dataclass(frozen=True)
class StudyOptions:
    seeds: int = option(5, "Runs for each arm.", above=0, at_most=MOST_SEEDS)
    vary: str | None = option(None, "KEY=A,B,C repeats the comparison at each value.")
    tune_lr: bool = option(False, "Search each arm's rate, then confirm on fresh seeds.")
    match: Literal["tokens", "flops", "time"] | None = option(
        None, "Set each arm's steps so that this budget equals the control's."
    )
    margin: float = option(
        DEFAULT_MARGIN, "Nats per token that count as no difference.", at_least=0
    )
    fresh: bool = option(False, "Train every run again, rather than reuse the finished ones.")
    jobs: int | None = option(None, "Runs at once; by default what finishes soonest.", above=0)
    slurm: str | None = option(None, "Send runs to Slurm with these submitit KEY=VALUE settings.")


@dataclass(frozen=True)
class Recipe:
    """How one arm is made: an experiment's `own` layers, and the `changes` that beat the flags."""

    name: str
    experiment: str
    own: list[Layer]
    changes: list[Layer]
    file: str | None = None
    """The experiment's, if it has one."""


@dataclass(frozen=True)
class Plan:
    arms: list[Recipe]
    flags: list[Layer]
    options: dict[str, Any]
    """The StudyOptions that were given."""
    command: str

    @property
    def settings(self) -> StudyOptions:
        return parse_into(StudyOptions, self.options)

    def name(self, shown: Callable[[str], str] = str) -> str:
        """The same for the same question, so that asking again finds the runs."""
        output = keys_of(OutputConfig)
        flags = [{k: v for k, v in layer.items() if k not in output} for layer in self.flags]
        asked = {key: self.options.get(key) for key in ("vary", "tune_lr", "match")}
        names = file_name("-vs-".join(shown(arm.name) for arm in self.arms[:2]))
        arms = [{k: v for k, v in vars(arm).items() if k != "file"} for arm in self.arms]
        return f"study-{names}-{fingerprint(arms, [*filter(None, flags)], asked)[:6]}"


def is_study(folder: Path) -> bool:
    with reading(folder / PLAN):
        return (folder / PLAN).exists()
