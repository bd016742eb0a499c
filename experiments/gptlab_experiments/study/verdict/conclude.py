"""All that a study's tables say: each row, and what the rows say together."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from gptlab_experiments.study.arms import Arm, ArmTables, labelled, paired
from gptlab_experiments.study.verdict.answer import (
    Answer,
    ArmSummary,
    Comparison,
    Interaction,
    Multiplier,
    Table,
    Trend,
)
from gptlab_experiments.study.verdict.compare import compare
from gptlab_experiments.study.verdict.contrast import Rules
from gptlab_experiments.study.verdict.interactions import interaction
from gptlab_experiments.study.verdict.multiplier import multiplier
from gptlab_experiments.study.verdict.trends import trend


def rules_for(
    tables: ArmTables, margin: float, sequential: bool, folds: int | None = None
) -> Rules:
    rows = sum(len(table) - 1 for table in tables)
    return Rules(margin, rows, sequential, len(_ladders(tables)), len([*_squares(tables)]), folds)


def conclude(tables: ArmTables, rules: Rules) -> Answer:
    """`rules` may be those of a larger study, of which these tables are a part."""
    rows: dict[Arm, Comparison] = {}
    for index, (control, *arms) in enumerate(tables):
        for arm in arms:
            row = rows[arm] = compare(control, arm, rules, index)
            row.multiplier = multiplier(control, arm, row, rules)
    trends = [trend(pairs, [rows[arm] for _, arm in pairs], rules) for pairs in _ladders(tables)]
    interactions = [
        interaction(control, arms, [rows[arm] for arm in arms], rules)
        for control, arms in _squares(tables)
    ]
    if any(arm.untuned_rate for arm in rows):
        worths = [row.multiplier for row in rows.values() if row.multiplier]
        derived: list[Trend | Interaction | Multiplier] = [*trends, *interactions, *worths]
        for each in derived:
            each.sentence += (
                " This takes each arm's best rate as known, and so is a little too sure."
            )
    summaries = [*map(_table, tables)]
    return Answer(
        [*rows.values()], summaries, rules.margin, trends=trends, interactions=interactions
    )


def _ladders(tables: ArmTables) -> list[list[tuple[Arm, Arm]]]:
    """For each arm, its control and itself at every rung."""
    found: dict[str, list[tuple[Arm, Arm]]] = {}
    for control, arm in paired(tables):
        if arm.rung:
            found.setdefault(labelled(arm.name, arm.vary_along_ladder), []).append((control, arm))
    return [*found.values()]


def _squares(tables: ArmTables) -> Iterator[tuple[Arm, list[Arm]]]:
    """For each pair that was combined: the control, and the two alone and together."""
    for control, *arms in tables:
        by_name = {arm.name: arm for arm in arms}
        is_plain = not any(control.name in arm.parts for arm in arms) and not control.parts
        for both in (arm for arm in arms if len(arm.parts) == 2 and is_plain):
            yield control, [*(by_name[name] for name in both.parts), both]


def _table(arms: Sequence[Arm]) -> Table:
    control, summaries = arms[0], [*map(_summary, arms)]
    budgets = [*map(_summary, control.budgets)]
    return Table(control.title, summaries, control.rung, budgets, control.is_matched)


def _summary(arm: Arm) -> ArmSummary:
    figures: dict[str, Any] = dict.fromkeys(each.name for each in dataclasses.fields(ArmSummary))
    if arm.runs:
        figures |= {key: arm.mean(key) for key in figures if hasattr(arm.example.outcome, key)}
        figures |= vars(arm.example.record.cost)
    figures.update(name=arm.name, runs=[str(run.folder) for run in arm.runs.values()])
    others = [run for other in arm.at_each_rate()[1:] for run in other.runs.values()]
    figures.update(runs_at_other_rates=[str(run.folder) for run in others], parts=[*arm.parts])
    return ArmSummary(**figures)
