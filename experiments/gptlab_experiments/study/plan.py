"""A study's plan: its arms, flags and options, as plain data that is stored in plan.json."""

import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from gptlab import GptlabError, option
from gptlab.config import Option, OutputConfig, Overrides, keys_of, parse_into
from gptlab.support import ABSENT_IF_NONE, fingerprint, read_errors, safe_file_name, shell_quote
from gptlab_experiments.study.metrics import DEFAULT_METRIC, Metric

DEFAULT_SEEDS = 5
DEFAULT_MAX_SEEDS = 40
MAX_SEEDS = 1000
_RUNS_OVER_REGIMES = 4
"""The fewest runs that an arm has by default, shared equally among its protocol's regimes."""
MIN_AUTO_SEEDS = 4
"""The seeds at the first interim analysis of --seeds auto."""
_LIKELY_AUTO_SEEDS = 8
_OVERHEAD_SECONDS = 12
"""The part of --minutes that is set aside for starting Python, stopping runs and the report."""
_SEED_COUNT = Option("seeds", "seeds", int, False, DEFAULT_SEEDS, above=0, at_most=MAX_SEEDS)
PLACEBO = "placebo"
PLAN, RESULTS, REPORT, JOB = "plan.json", "study.json", "report.html", "job.json"
IDEAS = "ideas"
"""The folder in which a study that `run-exp try` made keeps its entries."""
REPEATABLE = ("data", "field", "plugin", "vary", "tune")
"""Flags that are typed once for each value."""


@dataclass(frozen=True)
class StudyOptions:
    """The flags that only a study takes."""

    seeds: str | None = option(
        None,
        "Runs for each arm in each regime, or auto to stop each comparison once it is decided. The "
        f"default is {DEFAULT_SEEDS}, or 1 under proxy and auto under a protocol with no regimes.",
    )
    max_seeds: int | None = option(
        None,
        f"The most seeds that --seeds auto may use in all; {DEFAULT_MAX_SEEDS} by default.",
        at_least=MIN_AUTO_SEEDS,
        at_most=MAX_SEEDS,
    )
    minutes: float | None = option(
        None, "Stop after this many minutes, and report the results so far.", above=0
    )
    folds: int | None = option(
        None,
        "Cross-validate on this many folds of the text. --seeds is then per fold; 1 by default.",
        at_least=2,
        at_most=100,
    )
    vary: tuple[str, ...] | None = option(
        None, "KEY=A,B,C repeats the comparisons at each value. Several --vary form a grid."
    )
    ladder: tuple[int, ...] | None = option(
        None,
        "Repeat the comparisons at these model widths, and give each arm's trend.",
        above=0,
        at_most=2**20,
    )
    multiplier: bool = option(
        False, "Estimate how many times as much compute the control needs to match each arm."
    )
    factorial: bool = option(False, "Also run every combination of the arms' changes.")
    ablate: bool = option(False, "For each of the control's changes, add an arm without it.")
    tune_lr: bool = option(
        False, "Search for each arm's best learning rate, then confirm it on fresh seeds."
    )
    tune: tuple[str, ...] | None = option(
        None, "KEY=A,B,C runs each arm that has this option at every value, and judges its best."
    )
    match: Literal["tokens", "flops", "time"] | None = option(
        None, "Set each arm's steps so that this budget equals the control's."
    )
    margin: float = option(
        DEFAULT_METRIC.margin,
        f"The largest difference that counts as equivalent, in {DEFAULT_METRIC.unit} or a task's "
        "own unit.",
        at_least=0,
    )
    fresh: bool = option(False, "Train every run again, rather than reuse the finished ones.")
    jobs: int | None = option(
        None, "How many runs to train at once; by default whatever finishes soonest.", above=0
    )
    slurm: str | None = option(None, "Send runs to Slurm with these submitit KEY=VALUE settings.")

    def deadline(self) -> float:
        """Return the time on the monotonic clock at which training must stop, counting from now."""
        if self.minutes is None:
            return math.inf
        return time.monotonic() + 60 * self.minutes - min(_OVERHEAD_SECONDS, 15 * self.minutes)

    def seeding(self, has_protocol: bool, regimes: int = 1) -> "Seeding":
        """Return how many seeds to run, from --seeds, --max-seeds and --folds, or raise."""
        if self.folds:
            return self._seeding_for_folds(self.folds * regimes)
        default: str | int = "auto" if has_protocol or self.max_seeds else DEFAULT_SEEDS
        if regimes > 1 and not self.max_seeds:
            default = math.ceil(_RUNS_OVER_REGIMES / regimes)
        seeds = self.seeds or default
        if seeds == "auto":
            most = max(regimes, self.max_seeds or DEFAULT_MAX_SEEDS)
            return Seeding(most - most % regimes, sequential=True, cycle=regimes)
        if not re.match(r"\s*[-+\d]", str(seeds)):
            raise GptlabError(f"--seeds takes a whole number or auto, not {self.seeds!r}.")
        if self.max_seeds:
            raise GptlabError(
                "--max-seeds bounds --seeds auto, so it cannot go with a count. Drop one."
            )
        return Seeding(regimes * _SEED_COUNT.parse(seeds), sequential=False)

    def _seeding_for_folds(self, folds: int) -> "Seeding":
        """Return a fixed count of --seeds for each fold. The seeds take the folds in turn."""
        if self.seeds == "auto" or self.max_seeds:
            raise GptlabError(
                "--folds judges once, after every fold has run, so it cannot stop early. "
                "Drop --seeds auto and --max-seeds."
            )
        if self.multiplier:
            raise GptlabError(
                "--multiplier has no correction for folds that share their training text, so it "
                "cannot go with --folds. Drop one."
            )
        return Seeding(folds * _SEED_COUNT.parse(self.seeds or 1), sequential=False)


@dataclass(frozen=True)
class Seeding:
    """How many seeds a study runs."""

    max_seeds: int
    sequential: bool
    """Whether a comparison stops as soon as it is decided. If not, it takes all `max_seeds`."""
    cycle: int = 1
    """The number of regimes. A comparison stops only when each has had as many seeds."""

    def whole_cycles(self, seeds: int) -> int:
        """Return the fewest seeds, from `seeds` up, that give each regime as many."""
        return math.ceil(seeds / self.cycle) * self.cycle

    @property
    def likely_seeds(self) -> int:
        """A guess at how many seeds each arm will run, for estimating the study's cost."""
        return min(self.max_seeds, _LIKELY_AUTO_SEEDS) if self.sequential else self.max_seeds


@dataclass(frozen=True)
class ArmDefinition:
    """The settings that define one arm. Its fields are keys of plan.json."""

    name: str
    experiment: str
    own: list[Overrides]
    """The experiment's settings, which the study's flags override."""
    changes: list[Overrides]
    """The arm's KEY=VALUE changes, which override the flags."""
    file: str | None = None
    """The experiment's .py file, if it has one."""
    typed: str | None = None
    """For an arm that was typed as NAME:ARM, the part after the colon."""
    plugins: tuple[str, ...] = ()
    """The plugin files that its experiment brings. They select among those that the user loads."""

    @property
    def is_placebo(self) -> bool:
        return (self.typed or self.name) == PLACEBO

    def with_change(self, name: str, change: Overrides) -> "ArmDefinition":
        """Return a new arm called `name`, which is this one with `change` applied last."""
        changes = [*self.changes, change]
        return ArmDefinition(name, self.experiment, self.own, changes, plugins=self.plugins)


@dataclass(frozen=True)
class Plan:
    """Everything that the user asked of a study. Its fields are keys of plan.json."""

    arms: list[ArmDefinition]
    flags: list[Overrides]
    options: dict[str, Any]
    """The `StudyOptions` that were given."""
    command: str
    metric: Metric | None = field(default=None, metadata=ABSENT_IF_NONE)
    """The metric of the arms' --task, once the trials are planned."""

    @property
    def settings(self) -> StudyOptions:
        """The study's options, parsed and with their defaults."""
        return parse_into(StudyOptions, self.options)

    @property
    def judged_by(self) -> Metric:
        """The metric that the arms are compared on."""
        return self.metric or DEFAULT_METRIC

    @property
    def margin(self) -> float:
        """The largest difference that counts as equivalent: --margin, or the metric's own."""
        return self.settings.margin if "margin" in self.options else self.judged_by.margin

    def name(self, format_arm: Callable[[str], str] = str) -> str:
        """Return a folder name from the first two arms' names and a hash of the design.

        The same command gives the same name, and so finds its runs again.
        """
        output_keys = keys_of(OutputConfig)
        flags = [{k: v for k, v in source.items() if k not in output_keys} for source in self.flags]
        design = {key: self.options.get(key) for key in ("vary", "tune_lr", "match")}
        # These are hashed only if set, so that they leave the names of other studies unchanged.
        for key in ("ladder", "factorial", "ablate", "folds", "tune"):
            if value := getattr(self.settings, key):
                design[key] = value
        left_out = "file", "typed", "plugins"
        arms = [{k: v for k, v in vars(arm).items() if k not in left_out} for arm in self.arms]
        names = safe_file_name("-vs-".join(format_arm(arm.name) for arm in self.arms[:2]))
        design_hash = fingerprint(arms, [source for source in flags if source], design)
        return f"study-{names}-{design_hash[:6]}"


def is_study(folder: Path) -> bool:
    """Return whether `folder` holds a study's plan.json."""
    with read_errors(folder / PLAN):
        return (folder / PLAN).exists()


def is_board(folder: Path) -> bool:
    """Return whether `folder` holds studies that `run-exp try` made."""
    return any(is_study(ideas.parent) for ideas in folder.glob(f"try-*/{IDEAS}"))


def refuse_board(folder: Path) -> None:
    """Raise if `folder` is a board or one of its studies, which only `try` can continue."""
    is_on_board = is_study(folder) and (folder / IDEAS).is_dir() and folder.match("try-*")
    if is_on_board or is_board(folder):
        board = shell_quote(folder.parent if is_on_board else folder)
        raise GptlabError(
            f"{folder} belongs to `run-exp try`. `run-exp board {board}` shows its ideas, and the "
            "same `try` command continues them."
        )
