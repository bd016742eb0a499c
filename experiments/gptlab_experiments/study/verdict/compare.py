"""Comparing arms with their control, seed by seed, and saying what came of it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from gptlab_experiments.study.arms import Arm
from gptlab_experiments.study.verdict import fairness
from gptlab_experiments.study.verdict.answer import UNITS, Answer, ArmSummary, Comparison, Table
from gptlab_experiments.study.verdict.statistics import in_words, judge, margin_in_bits_per_byte


def conclude(tables: Sequence[Sequence[Arm]], margin: float) -> Answer:
    rows = sum(len(table) - 1 for table in tables)
    comparisons = []
    for index, (control, *arms) in enumerate(tables):
        for arm in arms:
            caveats = [*fairness.caveats(control, arm), *control.caveats, *arm.caveats]
            row = Comparison(
                arm=arm.name,
                control=control.name,
                seeds=len(control.runs.keys() & arm.runs.keys()),
                margin=margin,
                table=index,
                vary=arm.vary,
                caveats=list(dict.fromkeys(caveats)),
            )
            row.sentence = _compare(row, control, arm, rows)
            comparisons.append(row)
    summaries = [Table(table[0].title, [*map(_summary, table)]) for table in tables]
    return Answer(comparisons, summaries, margin)


def _compare(row: Comparison, control: Arm, arm: Arm, rows: int) -> str:
    """Fill in `row` as far as the runs allow, and return its sentence."""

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
    for seed in sorted(control.runs.keys() & arm.runs.keys()):
        before, after = (getattr(side.runs[seed].outcome, row.metric) for side in (control, arm))
        row.deltas.append(after - before)
    judged = judge(row.deltas, row.margin, rows)
    row.delta, row.ci, row.verdict, row.seeds_needed = judged
    return in_words(judged, arm.name, control.name, row.margin, UNITS[row.metric])


def _summary(arm: Arm) -> ArmSummary:
    figures: dict[str, Any] = dict.fromkeys(each.name for each in dataclasses.fields(ArmSummary))
    if arm.runs:
        figures |= {key: arm.mean(key) for key in figures if hasattr(arm.example.outcome, key)}
        figures |= vars(arm.example.record.cost)
    figures.update(name=arm.name, runs=[str(run.folder) for run in arm.runs.values()])
    return ArmSummary(**figures)
