"""Comparing arms with their control, seed by seed, and saying what came of it."""

from gptlab_experiments.study.arms import Arm
from gptlab_experiments.study.verdict import fairness
from gptlab_experiments.study.verdict.answer import UNITS, Comparison
from gptlab_experiments.study.verdict.contrast import Rules, contrast, final, shared_seeds
from gptlab_experiments.study.verdict.statistics import (
    Judgement,
    in_words,
    judge,
    margin_in_bits_per_byte,
)


def compare(control: Arm, arm: Arm, rules: Rules, table: int = 0) -> Comparison:
    caveats = [*fairness.caveats(control, arm), *control.caveats, *arm.caveats]
    if (rules.sequential or rules.folds) and shared_seeds([control, arm]):
        control = control.only(arm.runs)  # or a row would depend on how long the others went on
        arm = arm.only(control.runs) if rules.folds else arm  # each fold has a text of its own
    row = Comparison(
        arm=arm.name,
        control=control.name,
        seeds=len(shared_seeds([control, arm])),
        margin=rules.margin,
        table=table,
        vary=arm.vary,
        caveats=list(dict.fromkeys(caveats)),
        folds=rules.folds,
    )
    row.sentence = _fill_in(row, control, arm, rules)
    return row


def at_shared_rate(row: Comparison, control: Arm, arm: Arm, rules: Rules) -> Judgement | None:
    """What the study would have said without tuning, unless that rate diverges."""
    ours, theirs = (
        Arm("", runs=side.by_rate.get(arm.untuned_rate or 0, {})) for side in (control, arm)
    )
    if (
        not row.deltas
        or not (ours.runs and theirs.runs)
        or ours.only(arm.runs).diverged
        or theirs.diverged
    ):
        return None
    return judge(_deltas(ours, theirs, row), row.margin, rules.rows, rules.sequential, rules.folds)


def _deltas(control: Arm, arm: Arm, row: Comparison) -> list[float]:
    return [*map(float, contrast({arm: 1, control: -1}, final(row.metric), row.folds))]


def _fill_in(row: Comparison, control: Arm, arm: Arm, rules: Rules) -> str:
    """As far as the runs allow. Returns the row's sentence."""

    def withheld(reason: str) -> str:
        return f"{arm.name} gets no verdict: {reason}."

    if not (control.runs and arm.runs):
        return withheld(f"no run of {control.name if arm.runs else 'it'} finished")
    ours, theirs = control.example, arm.example
    row.differences = fairness.differences(ours, theirs)
    if reason := fairness.why_unsound(control, arm):
        return withheld(reason)
    if not fairness.same_tokenizer(ours, theirs):
        row.metric = "val_bpb"
    for side in (arm, control):
        if side.diverged:
            row.verdict, share = "diverged", f"{len(side.diverged)} of {len(side.runs)}"
            return f"{side.name} diverged in {share} runs; try a lower --lr."
    means = control.mean(row.metric), arm.mean(row.metric)
    if means[0] is None or means[1] is None:
        return withheld("there is no validation score that both arms have")
    if not row.seeds:
        row.delta = means[1] - means[0]
        return withheld(f"it shares no seed with {control.name}, so its Δ is not paired")
    if row.metric == "val_bpb":
        val = ours.record.data.val
        row.margin = margin_in_bits_per_byte(row.margin, val.tokens, val.bytes or 0)
    row.deltas = _deltas(control, arm, row)
    controls, arms = ([a for a in side.at_each_rate() if not a.diverged] for side in (control, arm))
    paired = [[_deltas(before, after, row) for before in controls] for after in arms]
    judged = judge(paired, row.margin, rules.rows, rules.sequential, rules.folds)
    row.delta, row.ci, row.verdict, row.seeds_needed = judged
    sentence = in_words(
        judged, arm.name, control.name, row.seeds, row.margin, UNITS[row.metric], row.folds
    )
    if arm.untuned_rate is None:
        return sentence
    rates = f"{theirs.settings['lr']:g} against {ours.settings['lr']:g}"
    sentence += f" Tuned, at the rates {rates}, Δ is {with_interval(judged.delta, judged.ci)}"
    if shared := at_shared_rate(row, control, arm, rules):
        sentence += f"; at the shared rate {arm.untuned_rate:g}, {with_interval(*shared[:2])}"
    return f"{sentence}."


def with_interval(delta: float, ci: tuple[float, float] | None) -> str:
    return f"{delta:+.3f}" + (" [{:+.3f}, {:+.3f}]".format(*ci) if ci else "")
