"""An arm of a study: its runs, its place in the design, and its name."""

import dataclasses
import re
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from gptlab import Run
from gptlab.config import CORE_OPTIONS, Overrides, format_value
from gptlab.support import fingerprint


@dataclass(eq=False)
class Arm:
    """Runs that differ only in their seed. A table is a list of arms, with its control first."""

    name: str
    vary: dict[str, Any] | None = None
    """The settings, and their values here, that tell this arm's table from the others."""
    title: str = ""
    """Of its table."""
    is_placebo: bool = False
    parts: Sequence[str] = ()
    """Under --factorial, the arms whose changes it combines."""
    rung: int | None = None
    """Under --ladder, its width, which is in `vary` too."""
    budgets: list["Arm"] = field(default_factory=list)
    """Under --multiplier, if it is a control: the same with fewer tokens, and with more."""
    is_matched: bool = False
    """Whether --match chose its tokens."""
    unscored: str | None = None
    """Why `eval` could not score it."""
    untuned_rate: float | None = None
    """If it is tuned, the rate that it would otherwise have shared with its control."""
    other_rates: list[float] = field(default_factory=list)
    """Those that its search could not rule out."""
    caveats: list[str] = field(default_factory=list)
    runs: dict[int, Run] = field(default_factory=dict)
    """By seed, those that finished or diverged. If it is tuned, those at its best rate."""
    by_rate: dict[float, dict[int, Run]] = field(default_factory=dict)
    """A study's runs, at every rate."""
    failed: list[int] = field(default_factory=list)
    """Seeds whose run ended in an error, which unlike divergence says nothing of the arm."""

    @property
    def label(self) -> str:
        return labelled(self.name, self.vary)

    @property
    def vary_along_ladder(self) -> dict[str, Any] | None:
        """What it shares with its other rungs."""
        return {k: v for k, v in (self.vary or {}).items() if k != "width" or not self.rung} or None

    @property
    def example(self) -> Run:
        return next(iter(self.runs.values()))

    @property
    def diverged(self) -> list[int]:
        return [seed for seed, run in self.runs.items() if run.has_diverged]

    @property
    def flops(self) -> float | None:
        """Of one run's training."""
        tokens = self.mean("tokens")
        return tokens and tokens * self.example.record.cost.flops_per_token

    def add(self, seed: int, runs: Sequence[Run | None]) -> None:
        """One for each of its rates."""
        if not all(runs):
            self.failed += [seed] if seed not in self.failed else []
            return
        for run in filter(None, runs):
            self.by_rate.setdefault(run.settings["lr"], {})[seed] = run
        self.runs = self.at_each_rate()[0].runs

    def at_each_rate(self) -> list["Arm"]:
        """The best first, and those at which a run diverged last."""
        if not self.by_rate:  # as when it is made of loose runs
            return [self]
        arms = [dataclasses.replace(self, runs=runs, by_rate={}) for runs in self.by_rate.values()]
        return sorted(arms, key=lambda arm: (bool(arm.diverged), arm.mean("val_loss") or 0))

    def only(self, seeds: Collection[int]) -> "Arm":
        def kept(runs: dict[int, Run]) -> dict[int, Run]:
            return {seed: run for seed, run in runs.items() if seed in seeds}

        by_rate = {rate: kept(runs) for rate, runs in self.by_rate.items()}
        arm = dataclasses.replace(self, runs=kept(self.runs), by_rate=by_rate)
        return dataclasses.replace(arm, runs=arm.at_each_rate()[0].runs)

    def mean(self, key: str) -> float | None:
        """Of a key of the summary, over the runs that did not diverge."""
        values = [getattr(run.outcome, key) for run in self.runs.values() if not run.has_diverged]
        return statistics.fmean(values) if values and None not in values else None


ArmTables = Sequence[Sequence[Arm]]


def paired(tables: ArmTables) -> list[tuple[Arm, Arm]]:
    """Each arm after its control, in the order of an answer's rows."""
    return [(control, arm) for control, *arms in tables for arm in arms]


def labelled(name: str, vary: Overrides | None) -> str:
    return f"{name} at {pairs(vary)}" if vary else name


def pairs(settings: Overrides | None, between: str = ", ") -> str:
    return between.join(f"{key}={format_value(value)}" for key, value in (settings or {}).items())


def public_name(name: str) -> str:
    """An arm's name for W&B, where a path or a field of the user's is only a fingerprint."""
    private = "|".join(key.replace("_", "[-_]") for key, o in CORE_OPTIONS.items() if o.private)
    pattern = rf"(?<![\w-])({private})\s*=(.*?)(?=,\s*[\w-]+\s*=| at [\w-]+=|$)"
    return re.sub(pattern, lambda match: f"{match[1]}={fingerprint(match[2])[:6]}", name)
