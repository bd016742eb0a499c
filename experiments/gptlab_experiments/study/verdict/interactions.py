"""--factorial: whether the effect of two changes together is the sum of their separate effects."""

from collections.abc import Sequence

from gptlab_experiments.study.arms import ArmResults
from gptlab_experiments.study.results import Comparison, Interaction
from gptlab_experiments.study.verdict.compare import format_delta, metric_used
from gptlab_experiments.study.verdict.contrast import VerdictConfig, common_seeds, contrast

_PHRASES = {
    "better": "do better together than their effects add up to",
    "worse": "do worse together than their effects add up to",
    "equivalent": "have effects that add up",
    "inconclusive": "have effects that may or may not add up",
    None: "have too few seeds to say whether their effects add up",
}


def estimate_interaction(
    control: ArmResults,
    arms: Sequence[ArmResults],
    comparisons: Sequence[Comparison],
    config: VerdictConfig,
) -> Interaction:
    """Estimate score(A + B) − score(A) − score(B) + score(control) over the common seeds.

    `arms` are A, B and A + B, and `comparisons` compare each of them with the control.
    """
    first, second, both = arms
    combined = comparisons[-1]
    interaction = Interaction(
        arms=[first.name, second.name],
        table=combined.table,
        vary=combined.vary,
        metric=combined.metric,
        margin=combined.margin,
        seeds=len(common_seeds([control, *arms])),
        caveats=list(dict.fromkeys(caveat for each in comparisons for caveat in each.caveats)),
    )
    names = f"{first.name} and {second.name}"
    if not (interaction.seeds and all(each.deltas for each in comparisons)):
        interaction.sentence = (
            f"The interaction of {names} is unknown: it needs a Δ for each, and for both together."
        )
        return interaction
    metric = metric_used(combined, both)
    weights = {both: 1, first: -1, second: -1, control.at_seeds(both.runs): 1}
    interaction.deltas = contrast(weights, both.score_function(metric), config.folds).tolist()
    config = config.allowing_for_items(weights, config.num_interactions)
    judged = config.judge(interaction.deltas, metric, combined.margin, config.num_interactions)
    interaction.delta, interaction.ci, interaction.verdict, _ = judged
    interaction.interval = config.explain(interaction.deltas, metric, config.num_interactions)
    amount = f"{format_delta(judged.delta, judged.ci)} {metric.in_unit}"
    interaction.sentence = f"{names} {_PHRASES[judged.verdict]}: the interaction is {amount}."
    return interaction
