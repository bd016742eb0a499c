"""From what the user typed to a plan and its folder: a new study, or one that goes on."""

from collections.abc import Sequence
from pathlib import Path

from gptlab import GptlabError
from gptlab.config import BUDGETS, Overrides, Registry, flag, key_of, keys_of, parse_overrides
from gptlab.plugins import registry_for
from gptlab.storage import RunFolder
from gptlab.support import shell_quote
from gptlab_experiments.study.plan import Plan, StudyOptions, is_study
from gptlab_experiments.study.recipes import ArmSpec, recipes
from gptlab_experiments.study.resume import amend, harmless_changes, refuse_other_inputs
from gptlab_experiments.study.store import StudyStore
from gptlab_experiments.study.study import conduct
from gptlab_experiments.study.verdict.answer import StudyAnswer


def ask(
    specs: Sequence[ArmSpec], layers: Sequence[Overrides], registry: Registry, command: str
) -> StudyAnswer:
    """With no arms, the study in --out goes on, and `layers` amend it."""
    given = [{key_of(key): value for key, value in layer.items()} for layer in layers]
    options = {
        key: layer.pop(key) for layer in given for key in keys_of(StudyOptions) if key in layer
    }
    if isinstance(varied := options.get("vary"), list | tuple) and len(varied) == 1:
        options["vary"] = varied[0]  # a list of one must name the same folder as a string
    flags = [parse_overrides(layer, registry) for layer in given]
    outs = [out for layer in flags if (out := layer.pop("out", None))]
    folder = RunFolder(outs[-1]).path if outs else None
    if folder and is_study(folder) and not specs:
        registry = registry_for(folder, StudyStore(folder).state.plugins, registry)
        plan = amend(folder, flags, options, registry)
    else:
        plan = Plan(recipes(specs, registry), [*flags], options, command)
    folder = folder or Path("runs", plan.name())
    if not is_study(folder) and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise GptlabError(f"{folder} is neither empty nor a study's folder. Choose another --out.")
    return conduct(plan, folder, registry)


def resume_study(folder: Path, settings: Overrides, registry: Registry) -> StudyAnswer:
    """Unlike `ask`, it refuses what would make finished runs those of another question."""
    for key in settings.keys() & BUDGETS:
        raise GptlabError(
            f"A resumed study keeps its plan. `run-exp study --out {shell_quote(folder)} "
            f"{flag(key)} "
            f"{settings[key]}` changes it."
        )
    registry = registry_for(folder, StudyStore(folder).state.plugins, registry)
    changes = harmless_changes(folder, parse_overrides(settings, registry), registry)
    return conduct(amend(folder, [changes], {}, registry), folder, registry, refuse_other_inputs)
