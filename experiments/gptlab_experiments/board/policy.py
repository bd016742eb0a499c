"""Which trials to run for an idea: to screen it, to check its learning rate, and to confirm it.

Each stage is a generator. It yields the trials that it needs next, and goes on once they have
ended. `run_together` lets one scheduler serve many of them at once.
"""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import TypeVar

from gptlab import Run
from gptlab_experiments.board import rules
from gptlab_experiments.board.records import Confirmation
from gptlab_experiments.study.arms import Arm, ArmResults, index_runs
from gptlab_experiments.study.forecast.calibration import load_calibration
from gptlab_experiments.study.forecast.calls import add_forecasts
from gptlab_experiments.study.launch.failure import read_failure
from gptlab_experiments.study.launch.scheduler import Scheduler
from gptlab_experiments.study.results import Comparison, Results
from gptlab_experiments.study.scaling import rescale
from gptlab_experiments.study.trials import Trial
from gptlab_experiments.study.tuning import LrSearch
from gptlab_experiments.study.verdict.compare import compare
from gptlab_experiments.study.verdict.contrast import VerdictConfig

K = TypeVar("K")
T = TypeVar("T")
_MAX_LR_POWER = 12
"""Far, since an idea that only raises the learning rate would win where the search ends."""
Stage = Generator[Sequence[Trial], None, T]


class RunFailedError(Exception):
    """A trial ended in an error, and so has no run."""

    def __init__(self, trial: Trial, scheduler: Scheduler) -> None:
        self.arm, self.folder = trial.arm, scheduler.store.run_folder(trial).path
        self.failure = read_failure(self.folder)


def run_together(stages: Mapping[K, Stage[T]], scheduler: Scheduler) -> dict[K, T]:
    """Run the stages, earlier ones first, and return the result of each that ended in time."""
    waiting: dict[K, Sequence[Trial]] = dict.fromkeys(stages, ())
    results: dict[K, T] = {}

    def wanted_trials() -> Iterator[Trial]:
        """Advance each stage as far as its runs allow, and yield the trials that it waits for."""
        for key in list(waiting):
            try:
                while all(map(scheduler.has_ended, waiting[key])):
                    waiting[key] = next(stages[key])
            except StopIteration as end:
                results[key] = end.value
                del waiting[key]
            else:
                yield from waiting[key]

    scheduler.run(wanted_trials)
    if scheduler.is_past_deadline:
        list(wanted_trials())  # stored runs may yet decide the stages that it did not reach
    return {key: results[key] for key in stages if key in results}


class Policy:
    """The stages by which ideas are compared with one champion."""

    def __init__(self, champion: Trial, scheduler: Scheduler, margin: float) -> None:
        self._scheduler, self._margin = scheduler, margin
        config = champion.config
        self._calibration = load_calibration(config.training.protocol, config.registry)
        self._batch = rules.batch_size(len(champion.arm.regimes) or 1)
        self._screening_seeds = range(champion.seed, champion.seed + self._batch)
        self.runs: dict[Arm, dict[str, Run]] = defaultdict(dict)
        """Each arm's runs so far, by their trials' keys."""

    def screen(self, champion: Trial, idea: Trial) -> Stage[tuple[Comparison, bool]]:
        """Compare at one more seed while the idea may win. Also return whether it survived."""
        return self._race(champion, idea, rules.survives)

    def screen_at_once(self, champion: Trial, idea: Trial) -> Stage[tuple[Comparison, bool]]:
        """Compare at all the screening seeds, and also return whether the idea survives that."""
        comparison = yield from self._compare([champion], idea, self._screening_seeds)
        return comparison, rules.survives(comparison.deltas, self._batch, comparison.margin)

    def search_lr(self, trial: Trial) -> Stage[list[Trial]]:
        """Halve and double the arm's learning rate on the screening seeds, for as long as it helps.

        Return the trial at the best one, then at each neighbour that came within half the margin.
        """
        search = LrSearch(trial.config.training.lr, {0: 0.0}, _MAX_LR_POWER)

        def at(power: int) -> Trial:
            """Return the trial with its learning rate times 2 to the `power`."""
            other = dataclasses.replace(trial.with_lr(search.lr(power)), phase="other-rate")
            return other if power else trial

        while powers := search.next_powers():
            best, power = search.best_power, powers[0]
            delta = None
            try:
                found, is_close = yield from self._race(at(best), at(power), rules.may_be_best_lr)
                delta = found.delta if is_close else None
            except RunFailedError as error:  # one that raises on a NaN has only diverged
                if error.failure.has_outside_cause:
                    raise
            search.losses[power] = math.inf if delta is None else search.losses[best] + delta
        best = search.best_power
        limit = search.losses[best] + self._margin / 2
        rivals = (p for p in (best - 1, best + 1) if search.losses.get(p, math.inf) <= limit)
        return [at(best), *map(at, rivals)]

    def confirm(
        self, champion: Sequence[Trial], idea: Trial, confirmation: Confirmation
    ) -> Stage[tuple[Comparison, rules.Decision]]:
        """Compare on more and more fresh seeds until there is a decision, and return that too.

        `champion` has a trial for each learning rate that may be its best, and the idea must beat
        them all.
        """
        first_seed, num_intervals = (
            confirmation.first_seed,
            rules.num_intervals(confirmation.number),
        )
        config = VerdictConfig(self._margin, num_intervals, min_std=confirmation.min_std)
        for analysis in itertools.count(1):
            seeds = range(first_seed, first_seed + analysis * self._batch)
            found = yield from self._compare(champion, idea, seeds, config)
            if found.delta is None or not found.deltas:
                return found, "unsure" if found.verdict == "diverged" else "invalid"
            if decision := rules.decide(found.delta, found.verdict, found.margin, analysis):
                return found, decision
        raise AssertionError("the last analysis always decides")

    def measure(self, champion: Trial, idea: Trial, first_seed: int) -> Stage[Comparison]:
        """Compare on one batch of seeds, with no decision."""
        return self._compare([champion], idea, range(first_seed, first_seed + self._batch))

    def _race(
        self, control: Trial, arm: Trial, goes_on: Callable[[Sequence[float], int, float], bool]
    ) -> Stage[tuple[Comparison, bool]]:
        """Add one screening seed at a time while the arm `goes_on`. Also return whether it did."""
        for count in range(1, self._batch + 1):
            comparison = yield from self._compare([control], arm, self._screening_seeds[:count])
            if not (
                comparison.deltas and goes_on(comparison.deltas, self._batch, comparison.margin)
            ):
                return comparison, False
        return comparison, True

    def _compare(
        self,
        control: Sequence[Trial],
        arm: Trial,
        seeds: range,
        config: VerdictConfig | None = None,
    ) -> Stage[Comparison]:
        """Get both sides' runs at `seeds`, and compare them. Raise if one fails."""
        by_seed = [[_at_seed(trial, seed) for trial in (*control, arm)] for seed in seeds]
        yield [*itertools.chain(*by_seed)]
        group = [
            self._results([trial for trials in by_seed for trial in trials[:-1]]),
            self._results([trials[-1] for trials in by_seed]),
        ]
        comparison = compare(group[0], group[1], config or VerdictConfig(self._margin, 1))
        if len(seeds) >= self._batch:
            add_forecasts(Results([comparison], [], self._margin), [group], self._calibration)
        return comparison

    def _results(self, trials: Sequence[Trial]) -> ArmResults:
        """Return the runs of one arm's trials, which have all ended."""
        arm, runs = trials[0].arm, {}
        for trial in trials:
            run = self._scheduler.ended_run(trial)
            if run is None:
                raise RunFailedError(trial, self._scheduler)
            runs[trial.key] = self.runs[arm][trial.key] = run
        by_candidate = index_runs(runs.values(), arm)
        # With `untuned_lr` there is no caveat that asks for --tune-lr, whose work `search_lr` does.
        return ArmResults(arm, by_candidate, untuned_lr=next(iter(by_candidate)).lr)


def _at_seed(trial: Trial, seed: int) -> Trial:
    """Return the trial at `seed` and in that seed's regime, without counting its cost again."""
    return rescale(trial.but(seed=seed), trial.arm.regime_at(seed), recounts=False)
