"""--tune-lr: narrowing each arm's learning rate down to a few, on a seed of the search's own."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gptlab import Run
from gptlab_experiments.study.arms import Arm, ArmResults, Group
from gptlab_experiments.study.launch.progress import announce_runs
from gptlab_experiments.study.launch.scheduler import Scheduler
from gptlab_experiments.study.metrics import Metric, Scorer
from gptlab_experiments.study.results import Tuning
from gptlab_experiments.study.trials import Trial, TrialGroups
from gptlab_experiments.study.verdict.compare import compare, judge_untuned
from gptlab_experiments.study.verdict.contrast import VerdictConfig

_FIRST_POWERS = (-1, 0, 1)
_MAX_POWER = 6
_SEED_OFFSET = 10_000
"""The search's seed is this far past the study's first, and so is none of the study's seeds."""


@dataclass
class LrSearch:
    """One arm's search over the learning rates `untuned_lr` · 2 ** power."""

    untuned_lr: float
    losses: dict[int, float] = field(default_factory=dict)
    """By power, the score, negated if higher is better. Infinite if the run diverged or failed."""
    max_power: int = _MAX_POWER

    def lr(self, power: int) -> float:
        """Return the untuned learning rate times 2 to the `power`."""
        return self.untuned_lr * 2.0**power

    @property
    def best_power(self) -> int:
        """The power of two with the lowest loss so far, or the smallest of those that tie."""
        return min(sorted(self.losses), key=self.losses.__getitem__)

    @property
    def is_on_edge(self) -> bool:
        """Whether the best learning rate is the smallest or the largest that was tried."""
        return self.best_power in (min(self.losses), max(self.losses))

    @property
    def other_lrs(self) -> list[float]:
        """The learning rates to confirm besides the best: its neighbours, and the untuned one.

        One seed cannot rule these out, unless they diverged.
        """
        best = self.best_power
        powers = sorted({best - 1, best + 1, 0} - {best})
        return [self.lr(power) for power in powers if self.losses.get(power, math.inf) < math.inf]

    def next_powers(self) -> Sequence[int]:
        """Return the powers of two to try next, which is none once the best is bracketed."""
        if not self.losses:
            return _FIRST_POWERS
        best = self.best_power
        if not self.is_on_edge or abs(best) == self.max_power:
            return ()
        return [best + 1 if best == max(self.losses) else best - 1]


def tune(
    groups: TrialGroups, scheduler: Scheduler, metric: Metric
) -> tuple[TrialGroups, dict[Arm, LrSearch]]:
    """Search for each arm's best learning rate, and return the tuned trials and the searches.

    A placebo takes its control's search, or it would differ by more than its initial weights. If
    time runs out, the trials are returned unchanged, with no searches.
    """
    searches: dict[Arm, LrSearch] = {}
    searched: list[Trial] = []
    for group in groups:
        control = group[0]
        for trial in group:
            if trial.arm.is_placebo:
                searches[trial.arm] = searches[control.arm]
            else:
                searches[trial.arm] = LrSearch(control.config.training.lr)
                searched.append(trial)
    if not _run_searches([(trial, searches[trial.arm]) for trial in searched], scheduler, metric):
        return groups, {}
    return [[_tuned(trial, searches[trial.arm]) for trial in group] for group in groups], searches


def _run_searches(
    searches: Sequence[tuple[Trial, LrSearch]], scheduler: Scheduler, metric: Metric
) -> bool:
    """Train the runs that the searches ask for, and fill in their losses. False if time ran out."""

    def next_round() -> list[tuple[LrSearch, int, Trial]]:
        """Return (search, power, trial) for each learning rate that is to be tried next."""
        return [
            (search, power, _search_trial(trial, search.lr(power)))
            for trial, search in searches
            for power in search.next_powers()
        ]

    wanted = next_round()
    purpose = "to search for learning rates, and more if a search is extended"
    announce_runs([trial for *_, trial in wanted], scheduler, purpose)
    while wanted:
        trials = [trial for *_, trial in wanted]
        scheduler.run(trials.copy)
        if not all(map(scheduler.has_ended, trials)):
            return False
        for search, power, trial in wanted:
            search.losses[power] = _search_loss(scheduler.ended_run(trial), metric)
        wanted = next_round()
    return True


def _search_trial(trial: Trial, lr: float) -> Trial:
    """Return the trial at the learning rate `lr`, and at the seed that is kept for searches."""
    searched = trial.with_lr(lr).but(seed=trial.seed + _SEED_OFFSET)
    return dataclasses.replace(searched, phase="tuning")


def _search_loss(run: Run | None, metric: Metric) -> float:
    """Return the run's score, negated if higher is better, or infinity if it failed or diverged."""
    if run is None or run.has_diverged:
        return math.inf
    score = Scorer().score(run, metric)
    return math.inf if score is None else metric.sign * score


def _tuned(trial: Trial, search: LrSearch) -> Trial:
    """Return the trial at the search's best learning rate, listing the others to confirm."""
    lr = search.lr(search.best_power)
    best, *alternatives = (each.with_lr(lr) for each in (trial, *trial.alternatives))
    return dataclasses.replace(best, other_lrs=search.other_lrs, alternatives=alternatives)


def with_tuning(arm: ArmResults, searches: Mapping[Arm, LrSearch]) -> ArmResults:
    """Return the arm's results with its untuned learning rate, and any caveat on its search."""
    search = searches.get(arm.design)
    if search is None:
        return arm
    if search.is_on_edge and not arm.design.is_placebo:
        caveat = f"the best learning rate for {arm.design.label} is at the search's limit"
        arm = arm.with_caveats([caveat])
    return dataclasses.replace(arm, untuned_lr=search.untuned_lr)


def summarise_tuning(
    searches: Mapping[Arm, LrSearch], groups: Sequence[Group], config: VerdictConfig
) -> list[Tuning]:
    """Return each search's points, the learning rate that won over all seeds, and the untuned Δ."""
    summaries = []
    for group in groups:
        control = group[0]
        for arm in group:
            search = searches.get(arm.design)
            if search is None or arm.design.is_placebo:
                continue
            lr = arm.lr or search.lr(search.best_power)
            points = [
                [search.lr(power), arm.metric.sign * loss]
                for power, loss in sorted(search.losses.items())
            ]
            summary = Tuning(arm.design.label, lr, points, search.untuned_lr)
            if arm is not control:
                untuned = judge_untuned(compare(control, arm, config), control, arm, config)
                if untuned:
                    summary = dataclasses.replace(
                        summary, shared_delta=untuned.delta, shared_ci=untuned.ci
                    )
            summaries.append(summary)
    return summaries
