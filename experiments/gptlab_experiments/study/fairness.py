"""What differs between two arms, and what that means for their verdict."""

from collections.abc import Mapping
from typing import Any

from gptlab.config.diff import INCIDENTAL
from gptlab.config.options import show
from gptlab.support.console import count
from gptlab_experiments.study.results import Arm, Result

FLOPS_TOLERANCE = 0.02
MANY_EPOCHS = 4


def facts(result: Result) -> dict[str, Any]:
    """All that can change a run's outcome, besides its seed. Text counts by content, not path."""
    record = result.record
    settings = {k: v for k, v in result.settings.items() if k not in (*INCIDENTAL, "data")}
    foreign = [plugin for plugin in record["plugins"] if plugin["name"] != "gptlab"]
    sources = {f"plugin {plugin['name']}": plugin["source"] for plugin in foreign}
    return settings | sources | {"data": record["data"]["fingerprint"]}


def differences(control: Result, arm: Result) -> dict[str, list[Any]]:
    """Each as [the control's, the arm's]."""
    ours, theirs = facts(control), facts(arm)
    return {
        key: [ours.get(key), theirs.get(key)]
        for key in ours | theirs
        if ours.get(key) != theirs.get(key)
    }


def describe(changed: Mapping[str, list[Any]]) -> str:
    shown = [
        f"{key.replace('_', '-')} " + ("" if before is None else f"{show(before)} → ") + show(after)
        for key, (before, after) in changed.items()
    ]
    return ", ".join(shown) or "nothing"


def same_validation_text(control: Result, arm: Result) -> bool:
    def scored(result: Result) -> tuple[Any, ...]:
        data, limit = result.record["data"], result.settings["eval_tokens"]
        # The first tokens are the same text only under the same tokenizer.
        cut = (
            (limit, data["tokenizer_fingerprint"])
            if limit and limit < data["val"]["tokens"]
            else ()
        )
        return data["val"]["fingerprint"], *cut

    return scored(control) == scored(arm)


def same_tokenizer(control: Result, arm: Result) -> bool:
    key = "tokenizer_fingerprint"
    return bool(control.record["data"][key] == arm.record["data"][key])


def caveats(control: Arm, arm: Arm, tuned: bool) -> list[str]:
    found = []
    for side in (control, arm):
        if seeds := [seed for seed, result in side.results.items() if result.diverged]:
            found.append(f"{side.name} diverged at seed {show(seeds)}")
        if side.failed:
            found.append(f"{side.name} failed at seed {show(side.failed)}")
    if not (control.results and arm.results):
        return found
    if not same_tokenizer(control.example, arm.example):
        found.append("the tokenizers differ, so only bits per byte compare")
    found += _budgets(control, arm)
    epochs = max(side.mean("epochs") or 0 for side in (control, arm))
    if epochs > MANY_EPOCHS:
        found.append(f"{epochs:.0f} epochs over the data, which rewards resisting overfitting")
    runs = [*control.results.values(), *arm.results.values()]
    if len({(r.record["versions"]["torch"], r.record["source"], _device(r)) for r in runs}) > 1:
        found.append("the runs differ in gptlab's source, torch's version or the device")
    changed = differences(control.example, arm.example)
    if not tuned and set(changed) - {"lr", "min_lr", "init_salt"}:
        found.append("the learning rate is untuned (--tune-lr)")
    return found


def _device(result: Result) -> str:
    return str(result.settings["device"]).partition(":")[0]


def _budgets(control: Arm, arm: Arm) -> list[str]:
    ours, theirs = control.mean("tokens"), arm.mean("tokens")
    if not ours or not theirs:
        return []
    found = []
    if ours != theirs:
        found.append(f"unequal tokens, {count(theirs)} against {count(ours)} (--match tokens)")
    per_token = [side.example.summary["flops_per_token"] for side in (control, arm)]
    excess = theirs * per_token[1] / (ours * per_token[0]) - 1
    if abs(excess) > FLOPS_TOLERANCE:
        found.append(f"{abs(excess):.1%} {'more' if excess > 0 else 'fewer'} FLOPs (--match flops)")
    return found
