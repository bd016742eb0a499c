"""Continuing a stored study: which changes leave its finished runs reusable."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path

from gptlab import GptlabError
from gptlab.api import check_same_global_batch
from gptlab.config import CORE_OPTIONS, Config, Overrides, Registry, flag, parse_overrides
from gptlab.support import note, read_dataclass, shell_quote
from gptlab.training import resolve_device
from gptlab_experiments.study.commands import format_command
from gptlab_experiments.study.design import configure_arms
from gptlab_experiments.study.plan import PLAN, RESULTS, Plan
from gptlab_experiments.study.results import StudyResults
from gptlab_experiments.study.store import StudyStore
from gptlab_experiments.study.trials import Trial, is_keyed, keyed_settings, protocol_fingerprints


def update_plan(
    folder: Path, flags: Sequence[Overrides], options: Overrides, registry: Registry
) -> Plan:
    """Return the plan stored in `folder`, with new `flags` and study `options` applied on top.

    If they change anything, the plan's command is rewritten to match. Nothing is written to disk.
    """
    plan = read_dataclass(Plan, folder / PLAN)
    state = StudyStore(folder).state
    if plan.options.get("slurm") and "slurm" not in options:
        # Such settings can hold shell commands, so those in a stored file are never used.
        raise GptlabError(
            "This study ran on a cluster. Continue with "
            f"`run-exp study --out {shell_quote(folder)}` and its --slurm settings, or "
            "--slurm None to run the rest here."
        )
    try:
        stored_flags = [parse_overrides(source, registry) for source in plan.flags]
        for arm in plan.arms:
            for source in [*arm.own, *arm.changes]:
                parse_overrides(source, registry)
        plan.settings.seeding(has_protocol=False)
    except GptlabError as error:
        raise GptlabError(f"{folder / PLAN}: {error}") from error
    kept = plan.options | {"fresh": False}
    # A count of seeds and a bound on them replace each other.
    if options.get("seeds", "auto") != "auto":
        kept.pop("max_seeds", None)
    if "max_seeds" in options:
        kept.pop("seeds", None)
    plan = dataclasses.replace(plan, flags=list(stored_flags), options=kept)
    new_flags = [source for source in flags if source]
    updated = dataclasses.replace(
        plan, flags=[*stored_flags, *new_flags], options={**kept, **options}
    )
    command = format_command(updated, folder, registry)
    if not state.command_is_outdated and command == format_command(plan, folder, registry):
        return updated
    return dataclasses.replace(updated, command=command)


def check_resume_changes(folder: Path, changes: Overrides, registry: Registry) -> Overrides:
    """Return those of a resume's `changes` that leave the study's finished runs reusable.

    Any other change raises, unless the study has already finished. Then it is dropped with a note.
    """

    def configs_with(overrides: Overrides) -> list[Config]:
        """Return every arm's config, with `overrides` applied to the stored plan."""
        groups = configure_arms(update_plan(folder, [overrides], {}, registry), registry)
        return [config for group in groups for config in group.values()]

    is_same = True
    for old, new in zip(configs_with({}), configs_with(changes), strict=True):
        check_same_global_batch(old, new)
        is_same &= keyed_settings(old) == keyed_settings(new)
        is_same &= resolve_device(old.machine) == resolve_device(new.machine)
    if is_same or not any(run.files.has_ended() for run in StudyStore(folder).runs()):
        return changes
    costly = [key for key in changes if key == "device" or is_keyed(CORE_OPTIONS[key])]
    flags = ", ".join(map(flag, costly))
    if not _has_finished(folder):
        raise _retraining_error(folder, f"With another {flags}")
    note(f"{folder} has already finished, so {flags} changes nothing.")
    return {key: value for key, value in changes.items() if key not in costly}


def _has_finished(folder: Path) -> bool:
    """Return whether the study in `folder` has results for its current plan, with no failed run."""
    if not (folder / RESULTS).exists():
        return False
    results = read_dataclass(StudyResults, folder / RESULTS)
    plan = read_dataclass(Plan, folder / PLAN)
    return not results.failed_runs and results.command == plan.command


def check_same_inputs(trials: Iterable[Trial], store: StudyStore) -> None:
    """Raise if an arm's finished runs had another protocol, text, starting weights or device."""
    runs = store.runs()
    finished = {run.record.arm for run in runs if run.files.has_ended()}
    machines = {(run.record.device_type, run.settings["precision"]) for run in runs}
    weights = {run.record.inputs.get("weights") for run in runs}
    for trial in trials:
        # A run's label goes on with the values that were tuned, which the trial has yet to get.
        labels = f"{trial.label} ", f"{trial.redacted_label} "
        if not any(f"{arm} ".startswith(labels) for arm in finished):
            continue
        device, precision = resolve_device(trial.config.machine)
        if not protocol_fingerprints(trial).items() <= store.state.protocols.items():
            cause = f"The protocol {trial.config.training.protocol} has changed. Under it"
        elif trial.prepared.corpus.describe() not in (run.record.data for run in runs):
            cause = "The text has changed. If it has only moved, pass --data. On this text"
        elif not weights & {None, trial.inputs.get("weights")}:
            cause = "The weights of --init-from have changed. With these"
        elif (device, precision) not in machines:
            cause = f"On {device} in {precision}"
        else:
            continue
        raise _retraining_error(store.folder, cause)


def _retraining_error(folder: Path, cause: str) -> GptlabError:
    """Return the error for a resume that would retrain finished runs. `cause` opens its message."""
    return GptlabError(
        f"{cause}, this study's finished runs would be trained again, and its results replaced.\n"
        f"If that is what you want, use `run-exp study --out {shell_quote(folder)}` with the same "
        "flags."
    )
