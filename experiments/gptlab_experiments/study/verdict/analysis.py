"""The whole analysis of a study's groups: comparisons, trends, interactions and summaries."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from gptlab_experiments.study.arms import Arm, ArmResults, Group, control_pairs, format_label
from gptlab_experiments.study.metrics import DEFAULT_METRIC, Scorer
from gptlab_experiments.study.results import (
    ArmSummary,
    CandidateScore,
    Comparison,
    Estimate,
    GroupSummary,
    Multiplier,
    Results,
)
from gptlab_experiments.study.verdict.compare import compare
from gptlab_experiments.study.verdict.contrast import VerdictConfig
from gptlab_experiments.study.verdict.interactions import estimate_interaction
from gptlab_experiments.study.verdict.multiplier import estimate_multiplier
from gptlab_experiments.study.verdict.trends import estimate_trend

_IGNORES_TUNING = " This treats each arm's best settings as known, so it is slightly overconfident."


def make_verdict_config(
    groups: Sequence[Group], margin: float, sequential: bool, folds: int | None = None
) -> VerdictConfig:
    """Return a `VerdictConfig` that counts the comparisons, trends and interactions of `groups`."""
    return VerdictConfig(
        margin,
        num_comparisons=len(control_pairs(groups)),
        sequential=sequential,
        num_trends=len(_ladders(groups)),
        num_interactions=len(list(_combined_pairs(groups))),
        folds=folds,
    )


def analyse(groups: Sequence[Group], config: VerdictConfig) -> Results:
    """Compare every arm with its control, and estimate the trends, interactions and multipliers.

    `config` may be that of a larger study, of which these groups are a part.
    """
    comparisons: dict[Arm, Comparison] = {}
    for index, (control, *arms) in enumerate(groups):
        for arm in arms:
            comparison = compare(control, arm, config, index)
            comparison.multiplier = estimate_multiplier(control, arm, comparison, config)
            comparisons[arm.design] = comparison
    trends = [
        estimate_trend(pairs, [comparisons[arm.design] for _, arm in pairs], config)
        for pairs in _ladders(groups)
    ]
    interactions = [
        estimate_interaction(control, arms, [comparisons[arm.design] for arm in arms], config)
        for control, arms in _combined_pairs(groups)
    ]
    if any(arm.untuned_lr or arm.design.tuned for group in groups for arm in group):
        multipliers = [each.multiplier for each in comparisons.values() if each.multiplier]
        derived: list[Estimate | Multiplier] = [*trends, *interactions, *multipliers]
        for estimate in derived:
            estimate.sentence += _IGNORES_TUNING
    return Results(
        list(comparisons.values()),
        [_summarise_group(group) for group in groups],
        config.margin,
        trends=trends,
        interactions=interactions,
    )


def _ladders(groups: Sequence[Group]) -> list[list[tuple[ArmResults, ArmResults]]]:
    """Return, for each arm on a ladder, its (control, arm) pair at every width."""
    ladders: dict[str, list[tuple[ArmResults, ArmResults]]] = {}
    for control, arm in control_pairs(groups):
        if arm.design.ladder_width:
            label = format_label(arm.name, arm.design.vary_without_ladder)
            ladders.setdefault(label, []).append((control, arm))
    return list(ladders.values())


def _combined_pairs(groups: Sequence[Group]) -> Iterator[tuple[ArmResults, list[ArmResults]]]:
    """Yield (control, [A, B, A + B]) for each pair of changes that --factorial combined."""
    for control, *arms in groups:
        # After --control, the control may itself be one of the changes.
        if control.design.parts or any(control.name in arm.design.parts for arm in arms):
            continue
        by_name = {arm.name: arm for arm in arms}
        for both in arms:
            if len(both.design.parts) == 2:
                yield control, [*(by_name[name] for name in both.design.parts), both]


def _summarise_group(group: Group) -> GroupSummary:
    """Return the summaries of a group's arms, and of its control's other budgets."""
    control = group[0]
    return GroupSummary(
        title=control.design.title,
        arms=[_summarise_arm(arm) for arm in group],
        rung=control.design.ladder_width,
        budgets=[_summarise_arm(arm) for arm in control.budgets],
        matched=control.design.is_matched,
        tuned=any(arm.untuned_lr for arm in group),
        metric=None if control.metric == DEFAULT_METRIC else control.metric,
    )


def _summarise_arm(arm: ArmResults) -> ArmSummary:
    """Return the arm's run folders, its costs, and its means over seeds."""
    values: dict[str, Any] = dict.fromkeys(field.name for field in dataclasses.fields(ArmSummary))
    if arm.runs:
        values |= {key: arm.mean(key) for key in values if hasattr(arm.first_run.outcome, key)}
        values |= vars(arm.first_run.record.cost)
    if type(arm.scorer) is not Scorer:  # these are on the run's own text, and the scores are not
        values |= dict.fromkeys(["initial_val_loss", "source_val_loss"])
    scores = {metric.name: arm.mean_score(metric) for metric in arm.metric.reported}
    if scores.keys() <= values.keys():
        values |= scores
    else:
        values["scores"] = scores | arm.other_scores()
    other_runs = [run for each in arm.split_by_candidate()[1:] for run in each.runs.values()]
    values.update(
        name=arm.name,
        lr=arm.lr,
        runs=[str(run.folder) for run in arm.runs.values()],
        runs_at_other_rates=[str(run.folder) for run in other_runs],
        parts=list(arm.design.parts),
        tuned_values=arm.tuned_values,
    )
    if arm.tuned_values:
        values["candidates"] = [
            CandidateScore(each.best.lr, each.best.values, each.score_unless_diverged)
            for each in arm.split_by_candidate()
        ]
    return ArmSummary(**values)
