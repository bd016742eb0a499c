"""Progress messages: what a study is about to train, and what it reuses."""

import itertools
import math
import statistics
from collections.abc import Sequence

from gptlab.api import describe_mix, text_size_warnings, warn_about_google_drive
from gptlab.model import describe_size
from gptlab.support import format_count, format_duration, note
from gptlab.training import PreparedRun
from gptlab_experiments.study.launch.scheduler import Scheduler
from gptlab_experiments.study.launch.slurm import SlurmLauncher
from gptlab_experiments.study.plan import Seeding
from gptlab_experiments.study.store import StudyStore
from gptlab_experiments.study.trials import Trial, TrialGroups


def announce_arms(groups: TrialGroups, seeding: Seeding, store: StudyStore) -> None:
    """Print the study's folder, protocol and seeds, and each arm's size and budget."""
    trials = list(itertools.chain(*groups))
    control = trials[0]
    heading = f"Study in {store.folder}"
    if protocol := control.config.training.protocol:
        heading += f" under the protocol {protocol}"
    if control.folds:
        heading += f", over {len(control.folds)} folds"
    at_most = "at most " if seeding.sequential else ""
    note(f"{heading}, seeds {control.seed} to {at_most}{control.seed + seeding.max_seeds - 1}:")
    for trial in trials:
        run = trial.prepared
        note(
            f"  {trial.label}: {describe_size(run.cost)}, "
            f"{run.batches.steps:,} steps, {format_count(run.tokens)} tokens"
        )
        if mix := describe_mix(run):
            note(f"    {mix}")
    for warning in text_size_warnings(max((t.prepared for t in trials), key=PreparedRun.epochs)):
        note(f"warning: {warning}")
    largest = max(trials, key=lambda trial: trial.prepared.cost.params)
    warn_about_google_drive(store.folder, largest.prepared)


def announce_runs(trials: Sequence[Trial], scheduler: Scheduler, purpose: str | None) -> None:
    """Print how many of `trials` are reused, how many must be trained, and how long that takes.

    `purpose` says what they are for, if more trials may follow. If it is None, these are the last,
    and the scheduler is given their count for its progress bar.
    """
    pending = list({t.key: t for t in trials if not scheduler.has_ended(t)}.values())
    scheduler.num_planned = None if purpose else scheduler.num_trained + len(pending)
    if pending:
        _announce_changed_inputs(pending, scheduler.store)
    if reused := [t for t in trials if scheduler.has_ended(t) and scheduler.ended_run(t)]:
        note(
            f"Reusing {len(reused)} finished runs. Not tracked: environment variables, libraries "
            "other than torch, listeners, and files that a plugin reads after its model is built "
            "or outside Python's open. If one of those has changed, `run-exp study ... --fresh` "
            "trains them again."
        )
    if not pending:
        return
    to_train = f"{len(pending)} runs to train {purpose or ''}".strip()
    if isinstance(scheduler.launcher, SlurmLauncher):
        note(f"{to_train}. There is no time estimate, since it depends on the cluster's queue.")
        return
    parallel = scheduler.launcher.max_parallel
    estimates = [scheduler.estimate_seconds(trial) for trial in pending]
    if None in estimates:
        note(
            f"{to_train}, {parallel} at a time. The time is unknown, since a step of "
            f"{pending[estimates.index(None)].label} could not be timed. If such a run hangs, it "
            "will not be stopped."
        )
        return
    total = statistics.fmean(filter(None, estimates)) * math.ceil(len(pending) / (parallel or 1))
    note(f"About {format_duration(total)}, {parallel} at a time: {to_train}.")


def announce_reuse(scheduler: Scheduler) -> None:
    """Print how many runs the study trained and how many it reused, if it reused any."""
    if scheduler.reused:
        note(
            f"Trained {scheduler.num_trained} runs and reused {len(scheduler.reused)}, "
            f"{scheduler.store.num_copied} of them from other studies."
        )


def _announce_changed_inputs(trials: Sequence[Trial], store: StudyStore) -> None:
    """Print, for each arm among `trials`, the code or data that has changed since its last run."""
    # Frozen weights differ from one regime's shape to another's.
    records = [run.record for run in store.runs()]
    last_inputs = {(record.arm, record.study_regime): record.inputs for record in records}
    for arm, trial in {trial.arm: trial for trial in trials}.items():
        before = last_inputs.get((trial.redacted_label, trial.regime), {})
        if changed := [name for name, now in trial.inputs.items() if before.get(name, now) != now]:
            note(f"Changed since {arm.label} was last trained: {', '.join(changed)}.")
