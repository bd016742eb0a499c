"""Comparing arms with their control, seed by seed, and saying what came of it."""

from collections.abc import Mapping, Sequence
from typing import Any

from gptlab_experiments.study import fairness
from gptlab_experiments.study.design import labelled
from gptlab_experiments.study.results import Arm, Group
from gptlab_experiments.study.statistics import MOST_SEEDS, judge, margin_in_bits_per_byte

Comparison = dict[str, Any]
UNITS = {"val_loss": "nats per token", "val_bpb": "bits per byte"}


def conclude(
    groups: Sequence[Group],
    margin: float,
    warnings: Mapping[str, Sequence[str]] | None = None,
) -> dict[str, Any]:
    """What `study --json` and `compare --json` share. `warnings` are caveats, by arm."""
    rows = sum(len(group.arms) - 1 for group in groups)
    tables: list[dict[str, Any]] = []
    comparisons = []
    for group in groups:
        control, *arms = group.arms
        for arm in arms:
            found = _compare(control, arm, margin, rows) | {
                "table": len(tables),
                "vary": group.vary,
            }
            found["caveats"] = fairness.caveats(control, arm, group.tuned) + [
                warning
                for side in (control, arm)
                for warning in (warnings or {}).get(side.name, ())
            ]
            comparisons.append(found)
        tables.append({"title": group.title, "arms": [arm.describe() for arm in group.arms]})
    return {"comparisons": comparisons, "tables": tables, "margin": margin}


def _compare(control: Arm, arm: Arm, margin: float, rows: int) -> Comparison:
    seeds = sorted(control.results.keys() & arm.results.keys())
    row: Comparison = {"arm": arm.name, "control": control.name, "metric": "val_loss"}
    row |= {"seeds": len(seeds), "delta": None, "ci": None, "verdict": None}
    row |= {"deltas": [], "margin": margin, "seeds_needed": None, "differences": {}}

    def withheld(reason: str) -> Comparison:
        return row | {"sentence": f"{arm.name} gets no verdict: {reason}."}

    if not (control.results and arm.results):
        return withheld(f"no run of {control.name if arm.results else 'it'} finished")
    ours, theirs = control.example, arm.example
    row["differences"] = fairness.differences(ours, theirs)
    if not fairness.same_validation_text(ours, theirs):
        return withheld(f"it was scored on other validation text than {control.name}")
    if not fairness.same_tokenizer(ours, theirs):
        row["metric"] = "val_bpb"
    for side in (arm, control):
        if count := sum(result.diverged for result in side.results.values()):
            sentence = f"{side.name} diverged in {count} of {len(side.results)} runs"
            return row | {"verdict": "diverged", "sentence": f"{sentence}; try a lower --lr."}
    metric = row["metric"]
    means = control.mean(metric), arm.mean(metric)
    if means[0] is None or means[1] is None:
        return withheld("there is no validation score that both arms have")
    if not seeds:
        row["delta"] = means[1] - means[0]
        return withheld(f"it shares no seed with {control.name}, so its Δ is not paired")
    if metric == "val_bpb":
        val = ours.record["data"]["val"]
        row["margin"] = margin_in_bits_per_byte(margin, val["tokens"], val["bytes"])
    deltas = [arm.results[s].summary[metric] - control.results[s].summary[metric] for s in seeds]
    row |= vars(judge(deltas, row["margin"], rows)) | {"deltas": deltas}
    return row | {"sentence": _sentence(row)}


def _sentence(row: Comparison) -> str:
    arm, control, unit = row["arm"], row["control"], UNITS[row["metric"]]
    match row["verdict"]:
        case "better" | "worse" as verdict:
            near, far = sorted(abs(end) for end in row["ci"])
            return f"{arm} is {verdict} than {control}, by {near:.3f} to {far:.3f} {unit}."
        case "equivalent":
            return f"{arm} is equivalent to {control}, to within {row['margin']:.3g} {unit}."
        case "inconclusive":
            needed = row["seeds_needed"]
            amount = f"about {needed}" if needed else f"more than {MOST_SEEDS}"
            return f"{arm} cannot be told from {control} yet; {amount} seeds would settle it."
    return f"{arm} is {row['delta']:+.3f} {unit} from {control} at one seed, too few for a verdict."


def label(row: Comparison) -> str:
    """The arm, with the varied value if there is one."""
    return labelled(row["arm"], row["vary"])
