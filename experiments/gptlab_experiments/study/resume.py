"""Going on with a stored study: what may change, and the command that then repeats it."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from gptlab import Experiment, GptlabError
from gptlab.api import check_same_global_batch
from gptlab.config import CORE_OPTIONS, Config, Overrides, Registry, flag, merge, parse_overrides
from gptlab.support import note, read_dataclass, shell_quote, to_json
from gptlab.training import resolve_device
from gptlab_experiments.catalog import built_in
from gptlab_experiments.study.arms import public_name
from gptlab_experiments.study.design import configure_arms
from gptlab_experiments.study.plan import ANSWER, PLAN, REPEATABLE, Plan, Recipe
from gptlab_experiments.study.recipes import recipes
from gptlab_experiments.study.store import StudyStore
from gptlab_experiments.study.trials import Trial, is_keyed, keyed_settings, protocol_of
from gptlab_experiments.study.verdict.answer import StudyAnswer

_IN_PYTHON = "gptlab_experiments.run_study("


def amend(folder: Path, flags: Sequence[Overrides], options: Overrides, registry: Registry) -> Plan:
    plan = read_dataclass(Plan, folder / PLAN)
    state = StudyStore(folder).state
    if plan.options.get("slurm") and "slurm" not in options:
        # Such settings can hold shell commands, so a stored file's are never used.
        raise GptlabError(
            f"This study ran on a cluster. Go on with `run-exp study --out {shell_quote(folder)}` "
            "and its --slurm settings, or --slurm None to run the rest here."
        )
    try:
        stored = [parse_overrides(layer, registry) for layer in plan.flags]
        for layer in (layer for arm in plan.arms for layer in [*arm.own, *arm.changes]):
            parse_overrides(layer, registry)
        plan.settings.seeding(has_protocol=False)
    except GptlabError as error:
        raise GptlabError(f"{folder / PLAN}: {error}") from error
    # A count of seeds and a bound on them replace each other.
    replaced = {
        "max_seeds": options.get("seeds", "auto") != "auto",
        "seeds": "max_seeds" in options,
    }
    kept = {key: value for key, value in plan.options.items() if not replaced.get(key)}
    plan = dataclasses.replace(plan, flags=[*stored], options=kept | {"fresh": False})
    amended = dataclasses.replace(
        plan, flags=[*stored, *filter(None, flags)], options={**plan.options, **options}
    )
    command = _command(amended, folder, registry)
    if not state.command_is_outdated and command == _command(plan, folder, registry):
        return amended
    return dataclasses.replace(amended, command=command)


def harmless_changes(folder: Path, changes: Overrides, registry: Registry) -> Overrides:
    """Of a resume's `changes`, those that cost no finished run. Others are refused."""

    def configs(layer: Overrides) -> list[Config]:
        tables = configure_arms(amend(folder, [layer], {}, registry), registry)
        return [config for table in tables for config in table.values()]

    is_same = True
    for old, new in zip(configs({}), configs(changes), strict=True):
        check_same_global_batch(old, new)
        is_same &= keyed_settings(old) == keyed_settings(new)
        is_same &= resolve_device(old.machine) == resolve_device(new.machine)
    if is_same or not any(run.files.has_ended() for run in StudyStore(folder).runs()):
        return changes
    costly = [key for key in changes if key == "device" or is_keyed(CORE_OPTIONS[key])]
    flags, command = ", ".join(map(flag, costly)), read_dataclass(Plan, folder / PLAN).command
    answer = read_dataclass(StudyAnswer, folder / ANSWER) if (folder / ANSWER).exists() else None
    if not answer or answer.failed_runs or answer.command != command:
        raise _would_retrain(folder, f"With another {flags}")
    note(f"{folder} has already finished, so {flags} changes nothing.")
    return {key: value for key, value in changes.items() if key not in costly}


def refuse_other_inputs(trials: Iterable[Trial], store: StudyStore) -> None:
    """For an arm that has finished runs, which a resume would then pass over."""
    runs = store.runs()
    finished = {run.record.arm for run in runs if run.files.has_ended()}
    machines = {(run.record.device_type, run.settings["precision"]) for run in runs}
    weights = {run.record.inputs.get("weights") for run in runs}
    for trial in (t for t in trials if finished & {t.arm.label, public_name(t.arm.label)}):
        if not protocol_of(trial).items() <= store.state.protocols.items():
            cause = f"The protocol {trial.config.training.protocol} has changed. Under it"
        elif trial.prepared.corpus.describe() not in (run.record.data for run in runs):
            cause = "The text has changed. If it has only moved, pass --data. On this text"
        elif not weights & {None, trial.inputs.get("weights")}:
            cause = "The weights of --init-from have changed. With these"
        elif (machine := resolve_device(trial.config.machine)) not in machines:
            cause = "On {} in {}".format(*machine)
        else:
            continue
        raise _would_retrain(store.folder, cause)


def _would_retrain(folder: Path, cause: str) -> GptlabError:
    return GptlabError(
        f"{cause}, this study's finished runs would be trained again, and its answer replaced.\n"
        f"If that is what you want, use `run-exp study --out {shell_quote(folder)}` with the same "
        "flags."
    )


def _command(plan: Plan, folder: Path, registry: Registry) -> str:
    """In the language that the study was asked in, unless only Python can name an arm."""
    settings = merge(plan.flags) | plan.options | {"out": str(folder)}
    settings.pop("fresh", None)
    arms, plugins = [_spec(arm, registry) for arm in plan.arms], [*map(str, registry.files)]
    if plan.command.startswith(_IN_PYTHON) or not all(isinstance(arm, str) for arm in arms):
        return in_python(arms, settings, plugins)
    flags = [f"--plugin={file}" for file in plugins]
    for key, value in settings.items():
        is_repeated = key in REPEATABLE and isinstance(value, tuple | list)
        flags += [f"{flag(key)}={_spelt(each)}" for each in (value if is_repeated else [value])]
    return in_a_shell(["study", *arms, *flags])


def in_python(arms: Sequence[object], settings: Overrides, plugins: object) -> str:
    listed = [*map(repr, arms), *(f"{key}={value!r}" for key, value in settings.items())]
    return f"{_IN_PYTHON}{', '.join(listed + ([f'plugins={plugins!r}'] if plugins else []))})"


def in_a_shell(words: Sequence[object]) -> str:
    return " ".join(map(shell_quote, ["run-exp", *words]))


def _spec(recipe: Recipe, registry: Registry) -> str | Experiment:
    if recipe.typed:
        return f"{recipe.name}:{recipe.file or recipe.typed}"
    if recipe.file or recipe.changes:
        return recipe.file or recipe.name
    is_ours = recipe.name in built_in() and to_json(recipes([recipe.name], registry)) == to_json(
        [recipe]
    )
    return recipe.name if is_ours else Experiment(recipe.name, **merge(recipe.own))


def _spelt(value: Any) -> str:
    """Unlike `show`, to the last digit, and with None as every option reads it."""
    if isinstance(value, tuple | list):
        return ",".join(map(_spelt, value))
    return str(value)
