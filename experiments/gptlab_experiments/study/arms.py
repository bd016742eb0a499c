"""An arm of a study: its design, which planning makes, and its results, which running makes.

Both are frozen. A stage that has something to add returns a changed copy, and judging only reads.
"""

import dataclasses
import functools
import math
import re
import statistics
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gptlab import Run
from gptlab.config import CORE_OPTIONS, Overrides, format_value, hyphenated
from gptlab.support import fingerprint
from gptlab_experiments.study.metrics import DEFAULT_METRIC, Metric, Scorer
from gptlab_experiments.study.regimes import Regime


@dataclass(frozen=True, eq=False)
class Arm:
    """The design of one arm: its name and its place in the study. study.json stores its fields."""

    name: str
    vary: dict[str, Any] | None = None
    """The settings, with their values here, that distinguish this arm's group from the others."""
    title: str = ""
    """The title of its group."""
    is_placebo: bool = False
    parts: tuple[str, ...] = ()
    """Under --factorial, the names of the arms whose changes it combines."""
    ladder_width: int | None = None
    """Under --ladder, its width, which is in `vary` too."""
    is_matched: bool = False
    """Whether --match chose its number of steps."""
    caveats: tuple[str, ...] = ()
    """The caveats that were known before it trained, such as a failed check."""
    regimes: tuple[Regime, ...] = ()
    """The regimes that the arm's seeds take in turn. Under --folds, each is listed once a fold."""
    overridden: tuple[str, ...] = ()
    """The keys in which the arm departs from the study's protocol."""
    inert_variants: tuple[str, ...] = ()
    """The arm's variants that its checks found to have no effect at its depth and context."""
    tuned: tuple[str, ...] = ()
    """The keys of --tune that the arm has."""

    def regime_at(self, seed: int) -> Regime:
        """Return the regime that the arm trains in at `seed`."""
        return self.regimes[seed % len(self.regimes)] if self.regimes else Regime()

    @property
    def label(self) -> str:
        """The arm's name with its group's settings, such as "rope at width=64"."""
        return format_label(self.name, self.vary)

    @property
    def vary_without_ladder(self) -> dict[str, Any] | None:
        """The group's settings without the ladder's width, or None if that leaves none."""
        if not (self.vary and self.ladder_width):
            return self.vary
        return {key: value for key, value in self.vary.items() if key != "width"} or None


class Candidate(NamedTuple):
    """One of the settings that --tune-lr and --tune choose among. An untuned arm has just one."""

    lr: float
    """The arm's own, before any regime's factor."""
    tuned: tuple[tuple[str, Any], ...] = ()

    @property
    def values(self) -> dict[str, Any]:
        """The value of each key of --tune, spelt as its flag is."""
        return {hyphenated(key): value for key, value in self.tuned}


@dataclass(frozen=True, eq=False)
class ArmResults:
    """The runs of one arm, and what else was learnt by training or scoring it."""

    design: Arm
    runs_by_candidate: Mapping[Candidate, Mapping[int, Run]] = field(default_factory=dict)
    """The runs that finished or diverged, by candidate and then by seed."""
    failed_seeds: tuple[int, ...] = ()
    """The seeds whose run ended in an error, which unlike divergence says nothing of the arm."""
    caveats: tuple[str, ...] = ()
    """The caveats that arose after planning and cannot be derived from the runs."""
    untuned_lr: float | None = None
    """Under --tune-lr, the learning rate that it would otherwise have shared with its control."""
    budgets: tuple["ArmResults", ...] = ()
    """For a control under --multiplier, its results with fewer tokens and with more."""
    metric: Metric = DEFAULT_METRIC
    """What it is judged by, which also decides its best candidate."""
    scorer: Scorer = field(default_factory=Scorer)
    scoring_error: str | None = None
    """Why `run-exp eval` could not score it."""
    unrecorded_leaks: tuple[str, ...] = ()
    """The variants that were found to leak after its runs were stored."""

    @property
    def name(self) -> str:
        return self.design.name

    @property
    def all_caveats(self) -> tuple[str, ...]:
        """The caveats that go with this arm into any comparison: its design's and its own."""
        return self.design.caveats + self.caveats

    @functools.cached_property
    def runs(self) -> Mapping[int, Run]:
        """The runs of the arm's best candidate, by seed."""
        return next(iter(self.split_by_candidate()[0].runs_by_candidate.values()), {})

    @property
    def all_runs(self) -> list[Run]:
        """The runs of every candidate and seed."""
        return [run for runs in self.runs_by_candidate.values() for run in runs.values()]

    @property
    def first_run(self) -> Run:
        """One run of the best candidate, from which to read what all seeds have in common.

        With regimes, it is a run of the first.
        """
        regimes = self.design.regimes or (Regime(),)
        seed = min(self.runs, key=lambda seed: regimes.index(self.design.regime_at(seed)))
        return self.runs[seed]

    @property
    def best(self) -> Candidate:
        """The candidate with the best mean score. Some run must have ended."""
        return next(iter(self.split_by_candidate()[0].runs_by_candidate))

    @property
    def lr(self) -> float | None:
        """The best learning rate, or None if no run has ended."""
        return self.best.lr if self.runs else None

    @property
    def tuned_values(self) -> dict[str, Any] | None:
        """The best value of each key of --tune, or None if the arm has none, or no run."""
        return self.best.values if self.runs and self.design.tuned else None

    @property
    def diverged_seeds(self) -> list[int]:
        """The seeds whose run of the best candidate diverged."""
        return [seed for seed, run in self.runs.items() if run.has_diverged]

    @property
    def flops(self) -> float | None:
        """The mean FLOPs of training one run, or None if no run finished."""
        runs = self._finished_runs()
        return _mean([run.outcome.tokens * run.record.cost.flops_per_token for run in runs])

    @property
    def score_unless_diverged(self) -> float | None:
        """The mean score by which the best candidate is ranked, or None if a run of it diverged."""
        return None if self.diverged_seeds else self.mean_score(self.metric)

    def with_caveats(self, caveats: Iterable[str]) -> "ArmResults":
        """Return a copy with `caveats` added."""
        return dataclasses.replace(self, caveats=(*self.caveats, *caveats))

    def at_seeds(self, seeds: Collection[int]) -> "ArmResults":
        """Return a copy with only the runs at `seeds`. Its best candidate may differ."""
        runs_by_candidate = {
            candidate: {seed: run for seed, run in runs.items() if seed in seeds}
            for candidate, runs in self.runs_by_candidate.items()
        }
        return dataclasses.replace(self, runs_by_candidate=runs_by_candidate)

    def at_lr(self, lr: float) -> "ArmResults":
        """Return a copy with only the runs at the learning rate `lr`."""
        return self.only(each for each in self.runs_by_candidate if math.isclose(each.lr, lr))

    def only(self, candidates: Iterable[Candidate]) -> "ArmResults":
        """Return a copy with only the runs of these candidates."""
        runs = {candidate: self.runs_by_candidate[candidate] for candidate in candidates}
        return dataclasses.replace(self, runs_by_candidate=runs)

    def in_regime(self, regime: Regime) -> "ArmResults":
        """Return a copy with only one regime's runs of the best candidate, titled after it."""
        title = ", ".join(filter(None, [self.design.title, regime.name]))
        seeds = [seed for seed in self.runs if self.design.regime_at(seed) == regime]
        best = self.split_by_candidate()[0].at_seeds(seeds)
        return dataclasses.replace(best, design=dataclasses.replace(self.design, title=title))

    def split_by_candidate(self) -> list["ArmResults"]:
        """Return the results of each candidate, best first, and those that diverged last."""
        if len(self.runs_by_candidate) < 2:
            return [self]

        def rank(arm: ArmResults) -> tuple[bool, float]:
            """Return a sort key that puts the best score first, and any divergence last."""
            return bool(arm.diverged_seeds), self.metric.sign * (arm.mean_score(self.metric) or 0)

        return sorted((self.only([each]) for each in self.runs_by_candidate), key=rank)

    def scores(self, metric: Metric) -> list[float | None]:
        """Return the metric's value for each of `runs` that did not diverge."""
        return [self.scorer.score(run, metric) for run in self._finished_runs()]

    def score_function(self, metric: Metric) -> Callable[[Run], Any]:
        """Return the function that maps a run to its value of `metric`."""
        return lambda run: self.scorer.score(run, metric)

    def mean_score(self, metric: Metric) -> float | None:
        """Return the metric's mean over the runs that did not diverge, or None if one lacks it."""
        return _mean(self.scores(metric))

    def other_scores(self) -> dict[str, float | None]:
        """Return the mean of each score that its runs have besides the one that is judged."""
        by_run = [self.scorer.other_scores(run) for run in self._finished_runs()]
        return {name: _mean([each[name] for each in by_run]) for name in next(iter(by_run), ())}

    def mean(self, key: str) -> float | None:
        """Return the mean of a key of summary.json over the runs that did not diverge."""
        return _mean([getattr(run.outcome, key) for run in self._finished_runs()])

    def _finished_runs(self) -> list[Run]:
        """Return the runs of the best candidate that did not diverge."""
        return [run for run in self.runs.values() if not run.has_diverged]


Group = Sequence[ArmResults]
"""A control, and then the arms that are compared with it."""


def _mean(values: Sequence[Any]) -> float | None:
    """Return the mean of `values`, or None if there are none or any is None."""
    return statistics.fmean(values) if values and None not in values else None


def index_runs(runs: Iterable[Run], arm: Arm) -> dict[Candidate, dict[int, Run]]:
    """Return the arm's `runs` in a dict by candidate, and then by seed."""
    runs_by_candidate: dict[Candidate, dict[int, Run]] = {}
    for run in runs:
        lr, seed = run.record.options["lr"], run.record.options["seed"]
        if arm.regimes:
            lr = float(f"{lr / arm.regime_at(seed).lr:.10g}")
        values = [(run.record.options | {"lr": lr})[key] for key in arm.tuned]
        hashable = (tuple(value) if isinstance(value, list) else value for value in values)
        candidate = Candidate(lr, tuple(zip(arm.tuned, hashable, strict=True)))
        runs_by_candidate.setdefault(candidate, {})[seed] = run
    return runs_by_candidate


def split_by_regime(groups: Sequence[Group]) -> list[Group]:
    """Return each group once for each of its regimes, as a ladder has it once for each width."""
    split: list[Group] = []
    for group in groups:
        regimes = dict.fromkeys(group[0].design.regimes)
        split += [[arm.in_regime(regime) for arm in group] for regime in regimes] or [group]
    return split


def at_common_seeds(control: ArmResults, arm: ArmResults) -> tuple[ArmResults, ArmResults]:
    """Return both arms with only the seeds that each of them has."""
    return control.at_seeds(arm.runs), arm.at_seeds(control.runs)


def control_pairs(groups: Sequence[Group]) -> list[tuple[ArmResults, ArmResults]]:
    """Return (control, arm) for every arm but the controls, in the order of the comparisons."""
    return [(control, arm) for control, *arms in groups for arm in arms]


def format_label(name: str, vary: Overrides | None) -> str:
    """Return "NAME at KEY=VALUE, ...", or the name alone if no setting is varied."""
    return f"{name} at {format_settings(vary)}" if vary else name


def format_settings(settings: Overrides | None, separator: str = ", ") -> str:
    """Return the settings as KEY=VALUE pairs, joined by `separator`."""
    return separator.join(f"{key}={format_value(value)}" for key, value in (settings or {}).items())


def format_values(values: Overrides | None) -> str:
    """Return tuned settings as text, such as "ema-decay=0.99", or "" if there are none."""
    return format_settings({hyphenated(key): value for key, value in (values or {}).items()})


def redact_name(name: str) -> str:
    """Replace each private value in an arm's name, such as a path, with a short hash for W&B."""
    private = "|".join(
        key.replace("_", "[-_]") for key, option in CORE_OPTIONS.items() if option.private
    )
    pattern = rf"(?<![\w-])({private})\s*=(.*?)(?=,\s*[\w-]+\s*=| at [\w-]+=|$)"
    return re.sub(pattern, lambda match: f"{match[1]}={fingerprint(match[2])[:6]}", name)
