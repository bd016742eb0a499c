"""Telling the user what a study is about to train, and what it need not."""

import itertools
import math
import statistics
from collections.abc import Sequence

from gptlab import Run
from gptlab.api import warn_about_google_drive
from gptlab.support import format_count, format_duration, note
from gptlab_experiments.study.arms import public_name
from gptlab_experiments.study.launch.scheduler import Scheduler
from gptlab_experiments.study.launch.slurm import SlurmLauncher
from gptlab_experiments.study.plan import Seeding
from gptlab_experiments.study.store import StudyStore
from gptlab_experiments.study.trials import Tables, Trial


def announce_arms(tables: Tables, seeding: Seeding, store: StudyStore) -> None:
    first, protocol = tables[0][0].seed, tables[0][0].config.training.protocol
    under = f" under the protocol {protocol}" if protocol else ""
    at_most = "at most " if seeding.sequential else ""
    under += f", over {len(folds)} folds" if (folds := tables[0][0].folds) else ""
    note(f"Study in {store.folder}{under}, seeds {first} to {at_most}{first + seeding.most - 1}:")
    for trial in itertools.chain(*tables):
        run = trial.prepared
        note(
            f"  {trial.label}: {format_count(run.cost.params)} parameters, {run.sampler.steps:,} "
            "steps, "
            f"{format_count(run.tokens)} tokens"
        )
    runs = (trial.prepared for trial in itertools.chain(*tables))
    warn_about_google_drive(store.folder, max(runs, key=lambda run: run.cost.params))


def announce_runs(trials: Sequence[Trial], scheduler: Scheduler, purpose: str | None) -> None:
    """`trials` are certain to be wanted. With no `purpose`, no others are."""
    left = [*{trial.key: trial for trial in trials if not scheduler.has_ended(trial)}.values()]
    scheduler.planned = None if purpose else scheduler.trained + len(left)
    ended = [scheduler.run_of(trial) for trial in trials if scheduler.has_ended(trial)]
    _tell_of_reuse(left, [*filter(None, ended)], scheduler.store)
    if not left:
        return
    at_once, to_do = scheduler.launcher.at_once, f"{len(left)} runs to do {purpose or ''}".strip()
    if isinstance(scheduler.launcher, SlurmLauncher):
        note(f"{to_do}. There is no time estimate for a cluster's speed and queue.")
        return
    each = statistics.fmean(scheduler.seconds_for(trial) or 0 for trial in left)
    total = each * math.ceil(len(left) / (at_once or 1))
    note(f"About {format_duration(total)}, {at_once} at a time: {to_do}.")


def announce_reuse(scheduler: Scheduler) -> None:
    if scheduler.reused:
        note(
            f"Trained {scheduler.trained} runs and reused {len(scheduler.reused)}, "
            f"{scheduler.store.borrowed} of them from other studies."
        )


def _tell_of_reuse(unfinished: Sequence[Trial], reused: Sequence[Run], store: StudyStore) -> None:
    last = {run.record.arm: run.record.inputs for run in store.runs()} if unfinished else {}
    for arm, inputs in {trial.arm: trial.inputs for trial in unfinished}.items():
        before = last.get(public_name(arm.label), {})
        if edited := [name for name, now in inputs.items() if before.get(name, now) != now]:
            note(f"Changed since {arm.label} was last trained: {', '.join(edited)}.")
    if reused:
        note(
            f"Reusing {len(reused)} finished runs. Not tracked: environment variables, libraries "
            "other than torch, listeners, and files that a plugin reads after its model is built "
            "or outside Python's open. If one of those has changed, `run-exp study ... --fresh` "
            "trains them again."
        )
