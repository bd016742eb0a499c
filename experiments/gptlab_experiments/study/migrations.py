"""Upgrades what earlier releases stored in plan.json and study.json, as those files are read.

No other code of a study knows what an earlier release did. The core's storage/migrations.py does
the same for each run's files, and says which the two releases are.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gptlab import GptlabError, Run
from gptlab.api import weights_fingerprint
from gptlab.config import Registry
from gptlab.plugins import PLUGIN_INPUT, code_fingerprints, library_versions
from gptlab.storage import RELEASED_NUMERICS, RunSource, is_from_first_release, migrate_plugin
from gptlab.support import fingerprint, has_side_effects, note, read_record
from gptlab_experiments.study.arms import format_label, redact_name
from gptlab_experiments.study.plan import PLAN, ArmDefinition
from gptlab_experiments.study.trials import Trial

# The two releases stored caveats only with each comparison. These are the ones that they derived
# from the runs, in their own words. They are derived again, so an arm must not keep them too.
_DERIVED_CAVEATS = (
    r".* (diverged|failed) at seed [\d,]+",
    r".* diverged at the rate \S+",
    r"the tokenizers differ, so only bits per byte compare",
    r"unequal tokens, .*",
    r"[\d.]+% (more|fewer) FLOPs \(--match flops\)",
    r"\d+ epochs over the data, .*",
    r"\d+% of the validation text .*",
    r"the runs differ in .*",
    r"quick's short runs .*",
    r"the learning rate is untuned \(--tune-lr\)",
)
_DERIVED_CAVEAT = re.compile("|".join(_DERIVED_CAVEATS), re.DOTALL)


def migrate_state(plan: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the keys of plan.json that make up a `StudyState`."""
    if "assumed_inputs" in plan:
        return plan
    is_first_release = not plan.get("release")
    # Matched steps were stored under hashes of the code, which can no longer be computed.
    timed = plan["steps"].values() if plan["options"].get("match") == "time" else ()
    return plan | {
        "plugins": [migrate_plugin(plugin, is_first_release) for plugin in plan["plugins"]],
        "steps": {},
        "unkeyed_steps": list(timed),
        # The first release kept the study's first command, whatever flags were added later.
        "command_is_outdated": is_first_release,
    }


def migrate_results(study: dict[str, Any]) -> dict[str, Any]:
    """Add the key `groups` to a study.json that lacks it, from its tables and comparisons."""
    if "groups" in study:
        return study
    return study | {"groups": [_migrate_group(study, i) for i in range(len(study["tables"]))]}


def _migrate_group(study: dict[str, Any], index: int) -> list[dict[str, Any]]:
    """Return the stored arms of the group `index` of an earlier release's study.json."""
    table = study["tables"][index]
    comparisons = [each for each in study["comparisons"] if each["table"] == index]
    all_caveats = [caveat for each in comparisons for caveat in each["caveats"]]
    vary = comparisons[0]["vary"]
    search = None
    if study["tuning"]:
        control_label = format_label(table["arms"][0]["name"], vary)
        search = {each["arm"]: each for each in study["tuning"]}[control_label]

    def migrate_arm(summary: dict[str, Any]) -> dict[str, Any]:
        """Return the stored arm that an old summary describes, without caveats or budgets."""
        design = {
            "name": summary["name"],
            "vary": vary,
            "title": table["title"],
            "parts": summary.get("parts", []),
            "ladder_width": table.get("rung"),
            "is_matched": table.get("matched", False),
        }
        return {
            "design": design,
            "runs": summary["runs"] + summary.get("runs_at_other_rates", []),
            "failed_seeds": _failed_seeds(summary["name"], all_caveats),
            "caveats": [],
            "untuned_lr": (search.get("shared_lr") or search["lr"]) if search else None,
            "budgets": [],
        }

    control, *arms = map(migrate_arm, table["arms"])
    control["budgets"] = [migrate_arm(summary) for summary in table.get("budgets", [])]
    # Which of a pair a caveat came from was not stored, so each arm takes its control's too.
    for arm, comparison in zip(arms, comparisons, strict=True):
        arm["caveats"] = [c for c in comparison["caveats"] if not _DERIVED_CAVEAT.fullmatch(c)]
        if search and search.get("shared_lr") is None:  # the first release confirmed one only
            arm["caveats"].append(
                "its confidence interval leaves out the noise of tuning (run-exp resume)"
            )
    return [control, *arms]


def _failed_seeds(name: str, caveats: Sequence[str]) -> list[int]:
    """Return the seeds at which the arm `name` failed, which only its caveats recorded."""
    for caveat in caveats:
        if match := re.fullmatch(rf"{re.escape(name)} failed at seed ([\d,]+)", caveat):
            return [int(seed) for seed in match[1].split(",")]
    return []


def assume_missing_inputs(
    folder: Path, runs: Sequence[Run], assumed: dict[str, dict[str, str]], registry: Registry
) -> None:
    """Add to `assumed`, by folder name, the inputs of each run that the first release trained.

    It did not record the files that a plugin reads or the weights of --init-from, and it may have
    run under a torch that is no longer supported. All three are taken to be as they are when a
    later release first opens the study, and changes count from then on. `runs` end with the latest.
    """
    old = [run for run in runs if not run.record.inputs and run.folder.name not in assumed]
    if not old:
        return
    records = {run: read_record(run.files.config) for run in runs}
    sources = {run: _gptlab_sources(r) for run, r in records.items() if is_from_first_release(r)}
    latest = {name: source for hashes in sources.values() for name, source in hashes.items()}
    # If the second release has opened the study, it has already noted how things stood then.
    noted = (read_record(folder / PLAN).get("first_format") or {}).get("code", {})
    count = len(assumed)
    for run in old:
        if sources[run].items() <= latest.items():  # or gptlab was edited after this run
            with suppress(GptlabError):  # its plugin or its starting weights are gone
                assumed[run.folder.name] = _inputs_now(run, noted, registry)
    if len(assumed) > count:
        note(
            "The first release trained some of this study's runs, and recorded less about them. "
            "Pass --fresh if you have since edited gptlab's own code, a file that a plugin reads, "
            "or the weights of --init-from."
        )


def _gptlab_sources(record: dict[str, Any]) -> dict[str, str]:
    """Return the hashes of gptlab's code, and torch's version, from a stored config.json."""
    sources = {"core": record["source"], "torch": record["versions"]["torch"]}
    for plugin in record["plugins"]:
        if plugin["name"] == "gptlab":
            sources |= {f"{slot}={name}": plugin["source"] for slot, name in plugin["variants"]}
    return sources


def _inputs_now(run: Run, noted: dict[str, str], registry: Registry) -> dict[str, str]:
    """Return a run's inputs: those that it recorded, and the others as they are now."""
    config = RunSource(str(run.folder), registry).config
    inputs = code_fingerprints(config) | {"torch": library_versions()["torch"]}
    for name in inputs.keys() & noted.keys():
        if name == "torch" or name.startswith("file "):
            inputs[name] = noted[name]
    recorded = {variant: p.source for p in run.record.plugins for variant in p.variants}
    for variant in config.variants:
        name = f"{variant.slot}={variant.name}"
        if name in inputs:
            # It did not list a variant that another builds by name.
            is_built_in = config.registry.origin(variant).name == "gptlab"
            unlisted = RELEASED_NUMERICS if is_built_in else inputs[name]
            inputs[name] = recorded.get((variant.slot, variant.name), unlisted)
    inputs |= {"core": RELEASED_NUMERICS, "text": fingerprint(run.record.data)}
    if config.training.init_from:
        inputs["weights"] = weights_fingerprint(config.training.init_from, config.registry)
    return {name: value or "unknown" for name, value in inputs.items()}


def arm_files(arm: ArmDefinition, control: ArmDefinition) -> Sequence[str]:
    """Return an arm's plugin files. The two releases stored only its experiment's file."""
    file = control.file if arm.changes else arm.file
    return arm.plugins or ([file] if file else [])


def may_have_patched_other_arms(plan: dict[str, Any]) -> bool:
    """Return whether a released study has an arm with side effects, which reached all its runs."""
    files = [Path(arm["file"]) for arm in plan["arms"] if arm.get("file") and "plugins" not in arm]
    return any(file.is_file() and has_side_effects(file.read_bytes()) for file in files)


def assume_plugin_files(
    trials: Iterable[Trial], runs: Sequence[Run], assumed: dict[str, dict[str, str]]
) -> None:
    """Add to `assumed` the files with side effects that the two releases' runs did not record.

    They are taken to be as they are when a later release first opens the study.
    """
    files_by_arm = {
        name: {key: value for key, value in trial.inputs.items() if key.startswith(PLUGIN_INPUT)}
        for trial in trials
        for name in (trial.arm.label, redact_name(trial.arm.label))
    }
    names = set()
    for run in (each for each in runs if each.record.plugins[0].modules is None):
        inputs = assumed.get(run.folder.name, run.record.inputs)
        files = files_by_arm.get(str(run.record.arm).partition(" lr=")[0])
        if files and inputs and not any(key.startswith(PLUGIN_INPUT) for key in inputs):
            assumed[run.folder.name] = inputs | files
            names |= {key.removeprefix(PLUGIN_INPUT) for key in files}
    if names:
        note(
            f"An earlier release trained this study's runs with {', '.join(sorted(names))} "
            "imported in every arm. Pass --fresh if that changes a run, or has been edited since."
        )
