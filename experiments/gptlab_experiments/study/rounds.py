"""Running a study seed by seed, until each comparison is decided or has all its seeds."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from gptlab import Run
from gptlab.support import note
from gptlab_experiments.study.arms import Arm, ArmResults, Group, format_settings, index_runs
from gptlab_experiments.study.launch.progress import announce_runs
from gptlab_experiments.study.launch.scheduler import Scheduler
from gptlab_experiments.study.plan import MIN_AUTO_SEEDS, Plan, Seeding
from gptlab_experiments.study.results import Estimate, Trend
from gptlab_experiments.study.scaling import rescale, trials_at_other_budgets
from gptlab_experiments.study.store import StudyStore
from gptlab_experiments.study.trials import Trial, TrialGroups
from gptlab_experiments.study.verdict.analysis import analyse, make_verdict_config
from gptlab_experiments.study.verdict.compare import format_delta

_MAX_FAILED_SEEDS = 3
"""After this many, a comparison is abandoned rather than run to its last seed."""
_CLUSTER_SLOTS = 32


@dataclass
class _StoppingGroup:
    """Comparisons that stop at the same seed: one alone, an arm's ladder, or a factorial group."""

    groups: TrialGroups
    trials: list[Trial]
    """Those of `groups`, and under --multiplier their controls' other budgets."""
    seeds: int = 0
    """How many seeds it has collected, failed ones included."""
    is_open: bool = True
    """Whether it needs more seeds."""


def _stopping_groups(
    groups: TrialGroups, budgets: Mapping[Arm, list[Trial]]
) -> list[_StoppingGroup]:
    """Sort a study's comparisons into sets that must stop at the same seed.

    `budgets` holds each control's trials at other budgets.
    """
    members: dict[tuple[str, str], dict[Arm, list[Trial]]] = defaultdict(dict)
    for control, *others in groups:
        is_factorial = any(trial.arm.parts for trial in others)
        for trial in others:
            name = "" if is_factorial else trial.arm.name
            by_control = members[name, format_settings(trial.arm.vary_without_ladder)]
            by_control.setdefault(control.arm, [control]).append(trial)
    stopping_groups = []
    for by_control in members.values():
        trials = list(itertools.chain(*by_control.values()))
        trials += [trial for control in by_control for trial in budgets.get(control, ())]
        stopping_groups.append(_StoppingGroup(list(by_control.values()), trials))
    return stopping_groups


class Rounds:
    """Decides which seeds to run next, and collects the finished runs into each arm's results.

    Seeds are collected in order, so the order in which runs end changes nothing.
    """

    def __init__(
        self, groups: TrialGroups, plan: Plan, seeding: Seeding, scheduler: Scheduler
    ) -> None:
        self._groups, self._seeding, self._scheduler = groups, seeding, scheduler
        self._metric = plan.judged_by
        self._budgets: dict[Arm, list[Trial]] = {}
        if plan.settings.multiplier:
            self._budgets = {group[0].arm: trials_at_other_budgets(group[0]) for group in groups}
        self._stopping_groups = _stopping_groups(groups, self._budgets)
        self._seeded_trials: dict[tuple[Arm, int], list[Trial]] = {}
        self._runs: dict[Arm, dict[int, list[Run]]] = defaultdict(dict)
        """The run of each candidate, by arm and seed. A seed that failed has none."""
        self._config = make_verdict_config(
            self.results(), plan.margin, seeding.sequential, plan.settings.folds
        )

    def run(self) -> None:
        """Train or reuse runs until every comparison has stopped, or time is up."""
        if self._seeding.sequential:
            seeds = self._seeding.whole_cycles(MIN_AUTO_SEEDS)
            purpose = f"for {seeds} seeds, and more for the comparisons that stay undecided"
        else:
            seeds, purpose = self._seeding.max_seeds, None
        announce_runs(list(self._trials_up_to(lambda _: seeds)), self._scheduler, purpose)
        self._scheduler.run(self._wanted_trials)
        self._collect()

    def results(self, groups: TrialGroups | None = None) -> list[Group]:
        """Return the results so far of each arm in `groups`, or by default in the whole study."""
        return [[self._arm_results(t.arm) for t in group] for group in groups or self._groups]

    def record_stopping(self, store: StudyStore) -> dict[Arm, list[str]]:
        """Store how many seeds each comparison had, and return each arm's caveats about that.

        A caveat says that time ran out, or that the same comparison was reported before.
        """
        caveats: dict[Arm, list[str]] = defaultdict(list)
        for stopping in self._stopping_groups:
            seeds = stopping.seeds
            pairs = [(control, trial) for control, *others in stopping.groups for trial in others]
            for control, trial in pairs:
                if stopping.is_open:
                    caveats[trial.arm].append(
                        f"--minutes ended it at {seeds} seeds; `run-exp resume` continues it"
                    )
                if seeds:
                    count = 0 if self._seeding.sequential else seeds
                    earlier = store.record_analysis(control, trial, count)
                    caveats[trial.arm] += _repeated_analysis_caveats(earlier, count)
        return caveats

    def _arm_results(self, arm: Arm) -> ArmResults:
        """Return the runs and failures that have been collected for `arm` so far."""
        by_seed = self._runs[arm]
        return ArmResults(
            arm,
            index_runs(itertools.chain(*by_seed.values()), arm),
            failed_seeds=tuple(seed for seed, runs in by_seed.items() if not runs),
            budgets=tuple(self._arm_results(trial.arm) for trial in self._budgets.get(arm, ())),
            metric=self._metric,
        )

    def _wanted_trials(self) -> Iterator[Trial]:
        """Collect the runs that have ended, and return the trials that should run next.

        Under --seeds auto that is one more seed, or several if one would leave slots idle.
        """
        self._collect()
        ahead = self._seeding.max_seeds
        if self._seeding.sequential:
            next_seed = self._trials_up_to(lambda stopping: stopping.seeds + 1)
            to_train = sum(not self._scheduler.is_reused(trial) for trial in next_seed)
            slots = self._scheduler.launcher.max_parallel or _CLUSTER_SLOTS
            ahead = max(1, slots // max(1, to_train))
        return self._trials_up_to(
            lambda stopping: self._seeding.whole_cycles(max(MIN_AUTO_SEEDS, stopping.seeds + ahead))
        )

    def _trials_up_to(self, num_seeds: Callable[[_StoppingGroup], int]) -> Iterator[Trial]:
        """Yield the trials that would bring each open stopping group up to its `num_seeds`.

        They come seed by seed, so that a study that is cut short has whole pairs.
        """
        for index in range(self._seeding.max_seeds):
            by_arm = {
                trial.arm: trial
                for stopping in self._stopping_groups
                if stopping.is_open and stopping.seeds <= index < num_seeds(stopping)
                for trial in stopping.trials
            }
            for trial in by_arm.values():
                yield from self._trials_at_seed(trial, index)

    def _trials_at_seed(self, trial: Trial, index: int) -> list[Trial]:
        """Return the arm's trials at the study's seed number `index`, one per candidate."""
        if (trial.arm, index) not in self._seeded_trials:
            seed = self._groups[0][0].seed + index
            regime = trial.arm.regime_at(seed)
            self._seeded_trials[trial.arm, index] = [
                rescale(t, regime) for t in trial.at_seed(seed)
            ]
        return self._seeded_trials[trial.arm, index]

    def _collect(self) -> None:
        """Collect each seed whose runs have all ended, and close the groups that need no more."""
        for stopping in self._stopping_groups:
            while stopping.is_open and self._collect_next_seed(stopping):
                may_stop = self._seeding.sequential and stopping.seeds % self._seeding.cycle == 0
                is_decided = may_stop and not self._interim_analysis(stopping)
                stopping.is_open = stopping.seeds < self._seeding.max_seeds and not is_decided

    def _collect_next_seed(self, stopping: _StoppingGroup) -> bool:
        """Record the runs of the group's next seed. Return False if some have not ended yet."""
        by_arm = [self._trials_at_seed(trial, stopping.seeds) for trial in stopping.trials]
        if not all(map(self._scheduler.has_ended, itertools.chain(*by_arm))):
            return False
        for trials in by_arm:
            runs = [run for run in map(self._scheduler.ended_run, trials) if run]
            # A failure of one candidate fails the seed for all of them, to keep them paired.
            self._runs[trials[0].arm][trials[0].seed] = runs if len(runs) == len(trials) else []
        stopping.seeds += 1
        return True

    def _interim_analysis(self, stopping: _StoppingGroup) -> bool:
        """Print the group's confidence intervals so far, and return whether it needs more seeds."""
        results = analyse(self.results(stopping.groups), self._config)
        estimates: list[Estimate] = [*results.comparisons, *results.trends, *results.interactions]
        for estimate in estimates:
            _print_interim(estimate)
        return any(
            estimate.is_undecided and stopping.seeds - estimate.seeds < _MAX_FAILED_SEEDS
            for estimate in estimates
        )


def _print_interim(estimate: Estimate) -> None:
    """Print one line of progress for an estimate that has a confidence interval or diverged."""
    state = "undecided" if estimate.is_undecided else estimate.conclusion
    if estimate.ci or state in ("diverged", "cannot"):
        name = f"the trend of {estimate.label}" if isinstance(estimate, Trend) else estimate.label
        value = "" if estimate.value is None else f" {format_delta(estimate.value, estimate.ci)}"
        note(f"  {name} at {estimate.seeds} seeds:{value} {state}")


def _repeated_analysis_caveats(earlier: int, now: int) -> list[str]:
    """Return a caveat if analysing a comparison at both seed counts inflates its error rate.

    A count of 0 stands for --seeds auto.
    """
    if bool(earlier) != bool(now):
        return [
            "analysed both with a count of seeds and with --seeds auto; taking whichever "
            "result suits can double the false positives"
        ]
    if earlier < now:
        return [
            f"extended from {earlier} to {now} seeds after its results were seen; adding seeds "
            "until a difference appears gives about 20% false positives"
        ]
    return []
