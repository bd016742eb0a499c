"""From what the user typed to a plan and its folder: a new study, or one that goes on."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from gptlab import GptlabError
from gptlab.api import check_same_updates
from gptlab.config import CORE_OPTIONS, Config, Layer, Registry, flag, key_of, keys_of, parse_layer
from gptlab.plugins import require_plugins
from gptlab.storage import RunFolder
from gptlab.support import Interrupted, note, quoted, read_as
from gptlab.training import target
from gptlab_experiments.study.arms import ArmSpec, configure_arms, recipes
from gptlab_experiments.study.plan import ANSWER, PLAN, Plan, StudyOptions, is_study
from gptlab_experiments.study.repeating import command_for
from gptlab_experiments.study.study import conduct
from gptlab_experiments.study.trials import Ledger, is_keyed, keyed_settings, retraining_refused
from gptlab_experiments.study.verdict.answer import StudyAnswer


def ask(
    specs: Sequence[ArmSpec], layers: Sequence[Layer], registry: Registry, command: str
) -> StudyAnswer:
    """With no arms, the study in --out goes on, and `layers` amend it."""
    given = [{key_of(key): value for key, value in layer.items()} for layer in layers]
    options = {
        key: layer.pop(key) for layer in given for key in keys_of(StudyOptions) if key in layer
    }
    flags = [parse_layer(layer, registry) for layer in given]
    outs = [out for layer in flags if (out := layer.pop("out", None))]
    folder = RunFolder(outs[-1]).path if outs else None
    if folder and is_study(folder) and not specs:
        plan = _amended(folder, flags, options, registry)
    else:
        plan = Plan(recipes(specs, registry), [*flags], options, command)
    folder = folder or Path("runs", plan.name())
    if not is_study(folder) and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise GptlabError(f"{folder} is neither empty nor a study's folder. Choose another --out.")
    return _conduct(plan, folder, registry)


def resume_study(folder: Path, settings: Layer, registry: Registry) -> StudyAnswer:
    """Unlike `ask`, it refuses what would make finished runs those of another question."""
    changes = parse_layer(settings, registry)
    before, plan = (_amended(folder, [layer], {}, registry) for layer in ({}, changes))
    tables = [configure_arms(each, registry) for each in (before, plan)]
    pairs = [*zip(*([c for table in each for c in table.values()] for each in tables), strict=True)]
    for old, new in pairs:
        check_same_updates(old, new)

    def keyed(config: Config) -> object:
        return keyed_settings(config), target(config.machine)

    if any(keyed(old) != keyed(new) for old, new in pairs) and Ledger(folder).ended():
        free = {k: v for k, v in changes.items() if k != "device" and not is_keyed(CORE_OPTIONS[k])}
        flags = ", ".join(flag(key) for key in changes if key not in free)
        if not _is_answered(folder):
            raise retraining_refused(folder, f"With another {flags}")
        note(f"{folder} has already finished, so {flags} changes nothing.")
        plan = _amended(folder, [free], {}, registry)
    return _conduct(plan, folder, registry, resumes=True)


def _is_answered(folder: Path) -> bool:
    answer = read_as(StudyAnswer, folder / ANSWER) if (folder / ANSWER).exists() else None
    return bool(
        answer and not answer.failed_runs and answer.command == read_as(Plan, folder / PLAN).command
    )


def _conduct(plan: Plan, folder: Path, registry: Registry, resumes: bool = False) -> StudyAnswer:
    try:
        return conduct(plan, folder, registry, resumes)
    except KeyboardInterrupt:
        if not is_study(folder):
            raise
        go_on = RunFolder(folder).resume_command(registry.files)
        advice = "Continue with" if plan.settings.fresh else "Run the same command again, or"
        raise Interrupted(f"{advice}:\n  {go_on}") from None


def _amended(folder: Path, flags: Sequence[Layer], options: Layer, registry: Registry) -> Plan:
    plan = read_as(Plan, folder / PLAN)
    memory = Ledger(folder).memory
    require_plugins(folder, memory.plugins, registry)
    if plan.options.get("slurm") and "slurm" not in options:
        # Such settings can hold shell commands, so a stored file's are never used.
        raise GptlabError(
            f"This study ran on a cluster. Go on with `run-exp study --out {quoted(folder)}` "
            "and its --slurm settings, or --slurm None to run the rest here."
        )
    stored = [parse_layer(layer, registry) for layer in plan.flags]
    plan = dataclasses.replace(plan, flags=[*stored], options=plan.options | {"fresh": False})
    amended = dataclasses.replace(
        plan, flags=[*stored, *filter(None, flags)], options={**plan.options, **options}
    )
    # The first release left its command as it was, whatever had been amended.
    command = command_for(amended, folder, registry)
    if memory.release and command == command_for(plan, folder, registry):
        return amended
    return dataclasses.replace(amended, command=command)
