"""From the user's arms and flags to a plan and its folder, for a new study or a resumed one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gptlab import GptlabError
from gptlab.config import BUDGETS, Overrides, Registry, flag, key_of, keys_of, parse_overrides
from gptlab.plugins import registry_for
from gptlab.storage import RunFolder
from gptlab.support import shell_quote
from gptlab_experiments.study.parse_arms import ArmSpec, parse_arms
from gptlab_experiments.study.plan import Plan, StudyOptions, is_study, refuse_board
from gptlab_experiments.study.results import StudyResults
from gptlab_experiments.study.resume import check_resume_changes, check_same_inputs, update_plan
from gptlab_experiments.study.store import StudyStore
from gptlab_experiments.study.study import run_plan


def start_study(
    specs: Sequence[ArmSpec],
    overrides: Sequence[Overrides],
    registry: Registry,
    command: str,
) -> StudyResults:
    """Run a study of the arms in `specs`, or with no arms, update and continue the one in --out.

    `overrides` hold the flags, weakest source first. `command` is shown in the report.
    """
    flags, options, folder = split_flags(overrides, registry)
    if folder:
        refuse_board(folder)
    if folder and is_study(folder) and not specs:
        registry = registry_for(folder, StudyStore(folder).state.plugins, registry)
        plan = update_plan(folder, flags, options, registry)
    else:
        plan = Plan(parse_arms(specs, registry), list(flags), options, command)
    folder = folder or Path("runs", plan.name())
    if not is_study(folder) and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise GptlabError(f"{folder} is neither empty nor a study's folder. Choose another --out.")
    return run_plan(plan, folder, registry)


def split_flags(
    overrides: Sequence[Overrides], registry: Registry
) -> tuple[list[dict[str, Any]], dict[str, Any], Path | None]:
    """Split a command's flags into each source's settings, the study's options, and --out."""
    given = [{key_of(key): value for key, value in source.items()} for source in overrides]
    options = {
        key: source.pop(key) for source in given for key in keys_of(StudyOptions) if key in source
    }
    varied = options.get("vary")
    if isinstance(varied, list | tuple) and len(varied) == 1:
        options["vary"] = varied[0]  # a list of one must name the same folder as a string
    flags = [parse_overrides(source, registry) for source in given]
    folder = None
    for source in flags:
        if out := source.pop("out", None):
            folder = RunFolder(out).path
    return flags, options, folder


def resume_study(folder: Path, settings: Overrides, registry: Registry) -> StudyResults:
    """Continue the study in `folder`, refusing any change that would retrain its finished runs."""
    if budgets := sorted(settings.keys() & BUDGETS):
        change = f"{flag(budgets[0])} {settings[budgets[0]]}"
        raise GptlabError(
            "A resumed study keeps its plan. "
            f"`run-exp study --out {shell_quote(folder)} {change}` changes it."
        )
    registry = registry_for(folder, StudyStore(folder).state.plugins, registry)
    changes = check_resume_changes(folder, parse_overrides(settings, registry), registry)
    plan = update_plan(folder, [changes], {}, registry)
    return run_plan(plan, folder, registry, check_same_inputs)
