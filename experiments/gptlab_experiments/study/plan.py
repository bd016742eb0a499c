"""What a study was asked, as plain data that its folder keeps in plan.json."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gptlab import GptlabError, option
from gptlab.config import Option, OutputConfig, Overrides, keys_of, parse_into
from gptlab.support import fingerprint, read_errors, safe_file_name

DEFAULT_MARGIN = 0.02
"""Nats for each of the control's tokens, within which two arms count as equivalent."""
DEFAULT_SEEDS, DEFAULT_MAX_SEEDS, MOST_SEEDS = 5, 40, 1000
FIRST_LOOK = 4
"""The fewest seeds at which --seeds auto can decide a row."""
_LIKELY_SEEDS = 8
_A_COUNT = Option("seeds", "seeds", int, False, DEFAULT_SEEDS, above=0, at_most=MOST_SEEDS)
PLACEBO = "placebo"
PLAN, ANSWER, REPORT, JOB = "plan.json", "study.json", "report.html", "job.json"
REPEATABLE = ("data", "field", "plugin", "vary")
"""Flags that are typed once for each value."""


@dataclass(frozen=True)
class StudyOptions:
    seeds: str | None = option(
        None,
        f"Runs for each arm, or auto to stop each row once it is decided; {DEFAULT_SEEDS}, "
        "or auto under a protocol.",
    )
    max_seeds: int | None = option(
        None,
        f"The most that auto may use; {DEFAULT_MAX_SEEDS}.",
        at_least=FIRST_LOOK,
        at_most=MOST_SEEDS,
    )
    minutes: float | None = option(None, "Stop by then, and report what is known.", above=0)
    folds: int | None = option(
        None,
        "Validate on each of so many stretches of the text in turn. --seeds is then for each; 1.",
        at_least=2,
        at_most=100,
    )
    vary: tuple[str, ...] | None = option(
        None, "KEY=A,B,C repeats the comparison at each value. Several are crossed."
    )
    ladder: tuple[int, ...] | None = option(
        None, "Repeat it at these widths, and give each arm's trend.", above=0, at_most=2**20
    )
    multiplier: bool = option(False, "Find how much more the control needs to match each arm.")
    factorial: bool = option(False, "Also run every combination of the arms' changes.")
    ablate: bool = option(False, "Add an arm without each of the control's changes.")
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

    def seeding(self, has_protocol: bool) -> "Seeding":
        if self.folds:
            return self._seeding_of_folds(self.folds)
        usual = "auto" if has_protocol or self.max_seeds else DEFAULT_SEEDS
        if (self.seeds or usual) == "auto":
            return Seeding(self.max_seeds or DEFAULT_MAX_SEEDS, sequential=True)
        if not re.match(r"\s*[-+\d]", str(self.seeds or usual)):
            raise GptlabError(f"--seeds takes a whole number or auto, not {self.seeds!r}.")
        if self.max_seeds:
            raise GptlabError(
                "--max-seeds bounds --seeds auto, so it cannot go with a count. Drop one."
            )
        return Seeding(_A_COUNT.parse(self.seeds or usual), sequential=False)

    def _seeding_of_folds(self, folds: int) -> "Seeding":
        """Each run has a seed of its own, and the seeds take the folds in turn."""
        if self.seeds == "auto" or self.max_seeds or self.multiplier:
            raise GptlabError(
                "--folds judges once, after every fold, and only by Δ. Drop --seeds auto, "
                "--max-seeds and --multiplier."
            )
        return Seeding(folds * _A_COUNT.parse(self.seeds or 1), sequential=False)


@dataclass(frozen=True)
class Seeding:
    most: int
    sequential: bool
    """Whether a row stops as soon as it is decided."""

    @property
    def likely(self) -> int:
        return min(self.most, _LIKELY_SEEDS) if self.sequential else self.most


@dataclass(frozen=True)
class Recipe:
    """How one arm is made: an experiment's `own` layers, and the `changes` that beat the flags."""

    name: str
    experiment: str
    own: list[Overrides]
    changes: list[Overrides]
    file: str | None = None
    """The experiment's, if it has one."""
    typed: str | None = None
    """What followed the colon, if the user gave it its name."""

    @property
    def is_placebo(self) -> bool:
        return (self.typed or self.name) == PLACEBO

    def changed(self, name: str, change: Overrides) -> "Recipe":
        return Recipe(name, self.experiment, self.own, [*self.changes, change])


@dataclass(frozen=True)
class Plan:
    arms: list[Recipe]
    flags: list[Overrides]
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
        later = ("ladder", "factorial", "ablate", "folds")
        asked |= {key: value for key in later if (value := getattr(self.settings, key))}
        names = safe_file_name("-vs-".join(shown(arm.name) for arm in self.arms[:2]))
        arms = [
            {k: v for k, v in vars(arm).items() if k not in ("file", "typed")} for arm in self.arms
        ]
        return f"study-{names}-{fingerprint(arms, [*filter(None, flags)], asked)[:6]}"


def is_study(folder: Path) -> bool:
    with read_errors(folder / PLAN):
        return (folder / PLAN).exists()
