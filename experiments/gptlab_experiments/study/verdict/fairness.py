"""What differs between two arms, and what that means for their verdict."""

from typing import Any

from gptlab import Run
from gptlab.config import diff, format_value, key_of
from gptlab.data import MUCH_OVERLAP
from gptlab.support import format_count
from gptlab_experiments.study.arms import Arm

FLOPS_TOLERANCE = 0.02
MANY_EPOCHS = 4


def facts(run: Run) -> dict[str, Any]:
    """All that can change a run's outcome. Text counts by its content, not its path."""
    record, settings = run.record, run.settings
    del settings["data"]
    sources = {f"plugin {p.name}": p.source for p in record.plugins if p.name != "gptlab"}
    return settings | sources | {"data": record.data.fingerprint}


def differences(control: Run, arm: Run) -> dict[str, list[Any]]:
    """Each as [the control's, the arm's]. An input counts where both runs have it."""
    ours, theirs = control.record.inputs, arm.record.inputs
    shared = [name for name in ours if name in theirs and name not in ("core", "text")]
    return diff(*(facts(run) | {n: run.record.inputs[n] for n in shared} for run in (control, arm)))


def same_but_for_seed(one: Run, other: Run) -> bool:
    """Return whether two runs belong to the same arm."""
    # A variant's option that only one of them stored had its default in the other.
    changed = {
        key_of(change.partition("=")[0]) for run in (one, other) for change in run.record.changes
    }
    unrecorded = (one.settings.keys() ^ other.settings.keys()) - changed
    return differences(one, other).keys() <= unrecorded


def why_unsound(control: Arm, arm: Arm) -> str | None:
    """Why the two arms' losses say nothing about which is better, if so."""
    for side in (control, arm):
        if side.unscored:
            return side.unscored
        if leaks := [name for run in side.runs.values() for name in run.record.leaks or ()]:
            return f"{leaks[0]} sees the tokens that it must predict (run-exp check)"
        if len({run.record.data.fingerprint for run in side.runs.values()}) > 1:
            return f"the text changed between the runs of {side.name}"
    if _scored_on(control.example) != _scored_on(arm.example):
        return f"it was scored on other validation text than {control.name}"
    return None


def _scored_on(run: Run) -> tuple[object, ...]:
    data, limit = run.record.data, run.settings["eval_tokens"]
    # The first tokens are the same text only under the same tokenizer.
    cut = (limit, data.tokenizer_fingerprint) if limit and limit < data.val.tokens else ()
    return data.val.fingerprint, *cut


def same_tokenizer(control: Run, arm: Run) -> bool:
    return control.record.data.tokenizer_fingerprint == arm.record.data.tokenizer_fingerprint


def caveats(control: Arm, arm: Arm) -> list[str]:
    found = []
    for side in (control, arm):
        if side.diverged:
            found.append(f"{side.name} diverged at seed {format_value(side.diverged)}")
        for other in side.at_each_rate()[1:]:
            if other.diverged:
                found.append(f"{side.name} diverged at the rate {other.example.settings['lr']:g}")
        if side.failed:
            found.append(f"{side.name} failed at seed {format_value(side.failed)}")
    if not (control.runs and arm.runs):
        return found
    if shared := control.runs.keys() & arm.runs.keys():  # each fold has a vocabulary of its own
        pair = control.runs[min(shared)], arm.runs[min(shared)]
    else:
        pair = control.example, arm.example
    if not same_tokenizer(*pair):
        found.append("the tokenizers differ, so only bits per byte compare")
    found += _budgets(control, arm)
    epochs = max(side.mean("epochs") or 0 for side in (control, arm))
    if epochs > MANY_EPOCHS:
        found.append(f"{epochs:.0f} epochs over the data, which rewards resisting overfitting")
    runs = [*control.runs.values(), *arm.runs.values()]
    if (overlap := max(run.record.overlap or 0 for run in runs)) >= MUCH_OVERLAP:
        found.append(
            f"{overlap:.0%} of the validation text is in the training text too, which rewards "
            "learning by heart"
        )
    if len(set(map(_platform, runs))) > 1:
        found.append("the runs differ in gptlab's source, torch's version or the device")
    precisions = [
        {run.settings["precision"] for run in side.runs.values()} for side in (control, arm)
    ]
    if max(map(len, [*precisions, {run.settings["compile"] for run in runs}])) > 1:
        found.append("the runs differ in their precision or in being compiled")
    changed = differences(*pair)
    if "pos" in changed and pair[0].settings.get("protocol") == "quick" and not arm.rung:
        found.append("quick's short runs exaggerate what positions do (--ladder)")
    if arm.untuned_rate is None and set(changed) - {"lr", "min_lr", "init_salt"}:
        found.append("the learning rate is untuned (--tune-lr)")
    return found


def _platform(run: Run) -> tuple[str, ...]:
    return run.record.versions["torch"], run.record.source, run.record.device_type


def _budgets(control: Arm, arm: Arm) -> list[str]:
    ours, theirs = control.mean("tokens"), arm.mean("tokens")
    if not ours or not theirs:
        return []
    found = []
    if ours != theirs:
        found.append(
            f"unequal tokens, {format_count(theirs)} against {format_count(ours)} (--match tokens)"
        )
    per_token = [side.example.record.cost.flops_per_token for side in (control, arm)]
    excess = theirs * per_token[1] / (ours * per_token[0]) - 1
    if abs(excess) > FLOPS_TOLERANCE:
        found.append(f"{abs(excess):.1%} {'more' if excess > 0 else 'fewer'} FLOPs (--match flops)")
    return found
