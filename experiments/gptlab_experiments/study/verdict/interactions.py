"""--factorial: whether two changes together do what their own effects add up to."""

from collections.abc import Sequence

from gptlab_experiments.study.arms import Arm
from gptlab_experiments.study.verdict.answer import UNITS, Comparison, Interaction
from gptlab_experiments.study.verdict.compare import with_interval
from gptlab_experiments.study.verdict.contrast import Rules, contrast, final, shared_seeds
from gptlab_experiments.study.verdict.statistics import judge

_WORDS = {
    "better": "do better together than their effects add up to",
    "worse": "do worse together than their effects add up to",
    "equivalent": "add up",
    "inconclusive": "may or may not add up",
    None: "have too few seeds to say whether they add up",
}


def interaction(
    control: Arm, arms: Sequence[Arm], rows: Sequence[Comparison], rules: Rules
) -> Interaction:
    """`arms` and their `rows` are one change, the other, and both."""
    (one, other, both), row = arms, rows[-1]
    found = Interaction(
        arms=[one.name, other.name],
        table=row.table,
        vary=row.vary,
        metric=row.metric,
        margin=row.margin,
        seeds=len(shared_seeds([control, *arms])),
        caveats=[*dict.fromkeys(caveat for each in rows for caveat in each.caveats)],
    )
    pair = f"{one.name} and {other.name}"
    if not (found.seeds and all(each.deltas for each in rows)):
        found.sentence = f"{pair} have no interaction, which needs a Δ for each and for both."
        return found
    weights = {both: 1, one: -1, other: -1, control.only(both.runs): 1}
    found.deltas = contrast(weights, final(row.metric), rules.folds).tolist()
    judged = judge(found.deltas, row.margin, rules.interactions, rules.sequential, rules.folds)
    found.delta, found.ci, found.verdict, _ = judged
    amount = f"{with_interval(judged.delta, judged.ci)} {UNITS[row.metric]}"
    found.sentence = f"{pair} {_WORDS[judged.verdict]}: the interaction is {amount}."
    return found
