"""What differs between two arms, and the caveats that follow from it."""

from collections.abc import Iterator
from typing import Any

from gptlab import Run
from gptlab.checks import training_leak_caveat
from gptlab.config import CORE_OPTIONS, LR_KEYS, diff, format_value, key_of
from gptlab.data import MUCH_OVERLAP
from gptlab.plugins import KEPT_WEIGHTS_INPUT
from gptlab.support import fingerprint, format_count
from gptlab_experiments.study.arms import ArmResults, format_values
from gptlab_experiments.study.metrics import validations_decide_score

FLOPS_TOLERANCE = 0.02
MANY_EPOCHS = 4
_SHORT_RUN_TOKENS = 1_000_000
"""A run with fewer tokens gains more from a good position encoding than a long run does."""


def _comparable_settings(run: Run, with_modules: bool) -> dict[str, Any]:
    """Return the run's settings and plugins' hashes, with the text's hash in place of its path."""
    record, settings = run.record, run.settings
    del settings["data"]
    if validations_decide_score(settings):
        settings["steps between validations"] = settings["eval_every"]
    settings[KEPT_WEIGHTS_INPUT] = record.inputs.get(KEPT_WEIGHTS_INPUT)
    return settings | _plugin_code(run, with_modules) | {"data": record.data.fingerprint}


def _plugin_code(run: Run, with_modules: bool) -> dict[str, str | None]:
    """Return a hash of the code of each of the run's plugins, under `plugin NAME`."""
    code: dict[str, str | None] = {}
    for plugin in (each for each in run.record.plugins if each.name != "gptlab"):
        key = f"plugin {plugin.label}"
        # Two files can have one name, and a resumed run can have had two versions of one.
        own = plugin.code if with_modules else plugin.source or plugin.definition
        code[key] = fingerprint(code[key], own) if key in code else own
    return code


def differences(control: Run, arm: Run) -> dict[str, list[Any]]:
    """Return each setting or input in which two runs differ, as [the control's, the arm's]."""
    # An input counts only if both runs recorded it.
    names = [
        name
        for name in control.record.inputs
        if name in arm.record.inputs and name not in ("core", "text", "data paths", "conversions")
    ]
    with_modules = all(p.modules is not None for run in (control, arm) for p in run.record.plugins)
    control_values, arm_values = (
        _comparable_settings(run, with_modules) | {name: run.record.inputs[name] for name in names}
        for run in (control, arm)
    )
    return diff(control_values, arm_values)


def same_but_for_seed(one: Run, other: Run) -> bool:
    """Return whether two runs belong to the same arm."""
    # A variant's option that only one of them stored had its default in the other.
    changed = {
        key_of(change.partition("=")[0]) for run in (one, other) for change in run.record.changes
    }
    unrecorded = (one.settings.keys() ^ other.settings.keys()) - changed
    return differences(one, other).keys() <= unrecorded


def why_incomparable(control: ArmResults, arm: ArmResults) -> str | None:
    """Return why the two arms' scores cannot be compared, such as a leak, or None if they can."""
    for side in (control, arm):
        if side.scoring_error:
            return side.scoring_error
        leaks = [name for run in side.runs.values() for name in run.record.leaks or ()]
        leaks += side.unrecorded_leaks
        if leaks:
            return f"{leaks[0]} sees the tokens that it must predict (run-exp check)"
        if len({run.record.data.fingerprint for run in side.runs.values()}) > 1:
            return f"the text changed between the runs of {side.name}"
        plugins = (plugin for run in side.all_runs for plugin in run.record.plugins)
        modules = {
            (plugin.source, *module) for plugin in plugins for module in plugin.modules or ()
        }
        if len(modules) > len({(source, path) for source, path, _ in modules}):
            return f"a module that it loads changed between the runs of {side.name}"
    if control.scorer.text(control.first_run).identity != arm.scorer.text(arm.first_run).identity:
        kind = "sequences" if arm.first_run.settings["task"] else "text"
        return f"it was scored on other validation {kind} than {control.name}"
    return None


def same_tokenizer(control: Run, arm: Run) -> bool:
    """Return whether two runs had the same vocabulary, so that their losses per token compare."""
    return control.record.data.tokenizer_fingerprint == arm.record.data.tokenizer_fingerprint


def find_caveats(control: ArmResults, arm: ArmResults) -> list[str]:
    """Return the caveats on comparing `arm` with `control` that their runs reveal."""
    caveats = [*_lost_run_caveats(control), *_lost_run_caveats(arm)]
    if not (control.runs and arm.runs):
        return caveats
    if seeds := control.runs.keys() & arm.runs.keys():  # each fold has a vocabulary of its own
        control_run, arm_run = control.runs[min(seeds)], arm.runs[min(seeds)]
    else:
        control_run, arm_run = control.first_run, arm.first_run
    if not same_tokenizer(control_run, arm_run):
        replacement = arm.metric.across_tokenizers
        if replacement == arm.metric:
            caveats.append("the tokenizers differ")
        else:
            caveats.append(f"the tokenizers differ, so only {replacement.unit} compare")
    caveats += _training_leak_caveats(control, arm)
    caveats += _budget_caveats(control, arm)
    caveats += _text_caveats(control, arm)
    caveats += _starting_weights_caveats(control, arm)
    caveats += _platform_caveats(control, arm)
    changed = differences(control_run, arm_run).keys()
    if "pos" in changed and not arm.design.ladder_width:
        caveats += _short_protocol_caveats(control_run)
    is_lr_tuned = arm.untuned_lr is not None or "lr" in arm.design.tuned
    if not is_lr_tuned and changed - {*LR_KEYS, "init_salt"}:
        caveats.append("the learning rate is untuned (--tune-lr)")
    return caveats


def _lost_run_caveats(arm: ArmResults) -> Iterator[str]:
    """Yield caveats that name the seeds and learning rates at which the arm diverged or failed."""
    if arm.diverged_seeds:
        yield f"{arm.name} diverged at seed {format_value(arm.diverged_seeds)}"
    for other in (each for each in arm.split_by_candidate()[1:] if each.diverged_seeds):
        values = f" with {format_values(other.tuned_values)}" if other.tuned_values else ""
        yield f"{arm.name} diverged at the learning rate {other.lr:g}{values}"
    if arm.failed_seeds:
        yield f"{arm.name} failed at seed {format_value(arm.failed_seeds)}"


def _budget_caveats(control: ArmResults, arm: ArmResults) -> Iterator[str]:
    """Yield a caveat if the two arms trained on unequal tokens, and one for unequal FLOPs."""
    if arm.design.regimes:  # which differ in length, so that a lost run would move a mean
        lost = {*control.diverged_seeds, *arm.diverged_seeds}
        seeds = (control.runs.keys() & arm.runs.keys()) - lost
        control, arm = control.at_seeds(seeds), arm.at_seeds(seeds)
    control_tokens, arm_tokens = control.mean("tokens"), arm.mean("tokens")
    if not (control_tokens and arm_tokens and control.flops and arm.flops):
        return
    if abs(control_tokens - arm_tokens) > _unavoidable_difference(control, arm):
        counts = f"{format_count(arm_tokens)} against {format_count(control_tokens)}"
        yield f"unequal tokens, {counts} (--match tokens)"
    excess = arm.flops / control.flops - 1
    if abs(excess) > FLOPS_TOLERANCE:
        yield f"{abs(excess):.1%} {'more' if excess > 0 else 'fewer'} FLOPs (--match flops)"


def _unavoidable_difference(*arms: ArmResults) -> float:
    """Return by how many tokens runs may differ because a sampler's steps are of other sizes."""
    if all(arm.first_run.settings["sampler"] == CORE_OPTIONS["sampler"].default for arm in arms):
        return 0
    return 2 * max((arm.mean("tokens") or 0) / (arm.mean("steps") or 1) for arm in arms)


def _training_leak_caveats(*arms: ArmResults) -> Iterator[str]:
    """Yield a caveat for each variant that sees later tokens in training, but not in evaluation."""
    for run in (run for arm in arms for run in arm.runs.values()):
        yield from map(training_leak_caveat, run.record.training_leaks or ())


def _short_protocol_caveats(control: Run) -> Iterator[str]:
    """Yield a caveat on comparing position encodings, if the run's protocol trains only briefly."""
    # A protocol stands in for a larger model, which a study without one does not claim to do.
    protocol = control.settings.get("protocol")
    if protocol and not control.settings["task"] and control.outcome.tokens < _SHORT_RUN_TOKENS:
        yield f"{protocol}'s short runs exaggerate the effect of position encodings (--ladder)"


def _text_caveats(*arms: ArmResults) -> Iterator[str]:
    """Yield a caveat for many epochs, and one for validation text that was also trained on."""
    epochs = max(arm.mean("epochs") or 0 for arm in arms)
    if epochs > MANY_EPOCHS:
        yield f"{epochs:.0f} epochs over the data, which rewards resisting overfitting"
    overlap = max(arm.scorer.text(run).overlap or 0 for arm in arms for run in arm.runs.values())
    if overlap >= MUCH_OVERLAP:
        yield (
            f"{overlap:.0%} of the validation text is in the training text too, which rewards "
            "memorising"
        )


def _starting_weights_caveats(*arms: ArmResults) -> Iterator[str]:
    """Yield a caveat for each arm whose weights from other runs may have seen the scored text."""
    starts = {
        arm.first_run.record.inputs.get("weights", arm.first_run.settings["init_from"])
        for arm in arms
    }
    for arm in arms:
        overlaps = [arm.scorer.text(run).init_overlap for run in arm.runs.values()]
        overlap = max(each or 0 for each in overlaps)
        if overlap >= MUCH_OVERLAP:
            yield (
                f"{arm.name} uses weights that were trained on {overlap:.0%} of the "
                "validation text, which rewards memorising"
            )
        # A start that both arms have favours neither.
        elif None in overlaps and len(starts) > 1 and arm.first_run.settings["init_from"]:
            yield f"{arm.name} uses weights that may have seen the validation text"


def _platform_caveats(*arms: ArmResults) -> Iterator[str]:
    """Yield caveats if the runs differ in code version, device, precision or compilation."""
    runs = [run for arm in arms for run in arm.runs.values()]
    records = [run.record for run in runs]
    # What follows the dot is a minor version, which changes only the rounding.
    if len({(r.versions["torch"], r.source.partition(".")[0], r.device_type) for r in records}) > 1:
        yield "the runs differ in gptlab's source, torch's version or the device"
    if any(plugin.kind == "memory" and not plugin.code for r in records for plugin in r.plugins):
        yield "the code of a variant with no file was not recorded, so it may differ between runs"
    # Two arms may differ in precision by design, but the seeds of one arm may not.
    mixes_precisions = any(
        len({run.settings["precision"] for run in arm.runs.values()}) > 1 for arm in arms
    )
    if mixes_precisions or len({run.settings["compile"] for run in runs}) > 1:
        yield "the runs differ in their precision or in being compiled"
