"""The words that go with a table's numbers. Every format takes them from here."""

from collections.abc import Iterator, Mapping, Sequence

from gptlab_experiments.study.arms import format_values
from gptlab_experiments.study.results import (
    Comparison,
    Estimate,
    GroupSummary,
    Interval,
    Limit,
    Results,
    StudyResults,
)


def comparison_notes(comparison: Comparison) -> Iterator[str]:
    """Yield what a comparison's row needs besides its caveats, for a format without sentences."""
    if comparison.verdict in (None, "diverged", "cannot"):
        yield comparison.sentence
    if comparison.forecast:
        yield f"For {comparison.label}: {comparison.forecast.sentence}"
    if comparison.multiplier:
        yield comparison.multiplier.sentence
    if comparison.interval and comparison.interval.allows_for_tuning:
        pair = _describe_pair(comparison, "the learning rate")
        yield f"{comparison.label} is compared at {pair}. {interval_sentence(comparison.interval)}"


def _describe_pair(pair: Comparison | Limit, lr_name: str) -> str:
    """Return an arm's learning rate and values of --tune against its control's, as text."""
    sides = pair.tuned_values, pair.control_tuned_values
    but_lr = ({key: value for key, value in (each or {}).items() if key != "lr"} for each in sides)
    own, other = (f" with {format_values(values)}" if values else "" for values in but_lr)
    return f"{lr_name} {pair.lr:g}{own} against {pair.control_lr:g}{other}"


def study_notes(results: Results) -> Iterator[str]:
    """Yield the notes on a whole study: on its forecasts, trends, interactions and method."""
    yield from {
        c.forecast.record: None for c in results.comparisons if c.forecast and c.forecast.record
    }
    yield from trend_sentences(results)
    for interaction in results.interactions:
        title = results.tables[interaction.table].title
        sentence = estimate_sentence(interaction, results)
        yield f"At {title}, {sentence}" if title else sentence
    yield from method_notes(results)
    if protocol := protocol_sentence(results):
        yield protocol


def trend_sentences(results: Results) -> list[str]:
    """Return the sentences on each trend, starting with those whose Δ changes sign."""
    trends = sorted(results.trends, key=lambda trend: not trend.flips)
    return [estimate_sentence(trend, results) for trend in trends]


def estimate_sentence(estimate: Estimate, results: Results) -> str:
    """Return a trend's or interaction's sentence, with its interval and any caveats of its own."""
    shown = {caveat for comparison in results.comparisons for caveat in comparison.caveats}
    sentences = [estimate.sentence]
    if estimate.interval:
        sentences.append(interval_sentence(estimate.interval))
    if caveats := [caveat for caveat in estimate.caveats if caveat not in shown]:
        sentences.append(caveats_sentence(caveats))
    return " ".join(sentences)


def regimes_sentence(deltas: Mapping[str, float]) -> str:
    """Return a comparison's Δ in each regime as one sentence."""
    return f"By regime: {', '.join(f'{name} {delta:+.3f}' for name, delta in deltas.items())}."


def caveats_sentence(caveats: Sequence[str]) -> str:
    """Return a list of caveats as one sentence."""
    return f"Caveats: {'; '.join(caveats)}."


def protocol_sentence(results: Results) -> str | None:
    """Return a sentence that names the study's protocol and any changes to it, if it has one."""
    if not (isinstance(results, StudyResults) and results.protocol):
        return None
    if not results.protocol_changes:
        return f"Protocol: {results.protocol}."
    return f"Protocol: {results.protocol}, but with {', '.join(results.protocol_changes)}."


def interval_sentence(interval: Interval) -> str:
    """Return the sum that gives a confidence interval, as "Interval: Δ ± t · sd / √n"."""
    scale = _scale(str(interval.n), interval.folds)

    def formula(limit: Limit, sign: str) -> str:
        """Return the sum for one limit, or with the sign ± for both."""
        text = f"{limit.mean:+.4f} {sign} {format_t(limit.t)} · {format_sd(limit.sd)} {scale}"
        if not interval.allows_for_tuning:
            return text
        return f"{text} ({_describe_pair(limit, 'lr')}, k = {limit.num_lrs})"

    if interval.allows_for_tuning:
        return f"Interval: from {formula(interval.low, '-')} to {formula(interval.high, '+')}."
    return f"Interval: {formula(interval.low, '±')}."


def format_t(t: float) -> str:
    """Return a critical value as text."""
    return f"{t:.3f}"


def format_sd(sd: float) -> str:
    """Return a standard deviation with enough digits to be multiplied by a large critical value."""
    return f"{sd:.5f}" if sd >= 0.001 else f"{sd:.6f}"


def _scale(n: str, folds: int | None) -> str:
    """Return the end of the formula that turns a standard deviation into a standard error."""
    return f"· √(1/{n} + 1/{folds - 1})" if folds else f"/ √{n}"


def method_notes(results: Results) -> list[str]:
    """Return a note on how the intervals are computed, or one for each way if groups differ."""
    titles_by_note: dict[str, list[str]] = {}
    for index, group in enumerate(results.tables):
        if note := " ".join(_method_sentences(results, index, group)):
            titles_by_note.setdefault(note, []).append(group.title)
    return [
        note if len(titles) == len(results.tables) else f"At {'; '.join(titles)}: {note}"
        for note, titles in titles_by_note.items()
    ]


def _method_sentences(results: Results, index: int, group: GroupSummary) -> Iterator[str]:
    """Yield the sentences that explain the learning rates and intervals of the group `index`."""
    if group.tuned:
        yield "Each arm's learning rate was tuned separately."
    for arm in (each for each in group.arms if each.candidates):
        tried = dict.fromkeys(format_values(each.tuned_values) for each in arm.candidates or ())
        yield f"{arm.name} was tuned over these, from best to worst: {'; '.join(tried)}."
    intervals = [c.interval for c in results.comparisons if c.table == index and c.interval]
    if not intervals:
        return
    first = intervals[0]
    yield (
        f"An interval is Δ ± t · sd {_scale('n', first.folds)}, where sd is the standard deviation "
        f"of Δ over n {'folds' if first.folds else 'seeds'}."
    )
    if any(each.items for each in results.comparisons if each.table == index):
        yield "Every seed meets the same items, so sd is raised to allow for the choice of those."
    if any(each.regimes for each in results.comparisons if each.table == index):
        yield "The seeds take the regimes in turn, so sd includes the differences between those."
    if first.folds:
        yield f"That is Nadeau and Bengio's correction for {first.folds} folds, which share text."
    families = [_count(first.num_intervals, "comparison")]
    for noun, estimates in (("trend", results.trends), ("interaction", results.interactions)):
        sizes = {each.interval.num_intervals for each in estimates if each.interval}
        families += [_count(size, noun) for size in sorted(sizes)]
    yield (
        f"The critical value t is Student's, two-sided at {first.level:.0%} with n - 1 degrees of "
        f"freedom and Bonferroni's correction for {', and separately for '.join(families)}."
    )
    if first.sequential:
        yield "Seeds were added until a verdict, so alpha spending raises t to hold at every n."
    if any(interval.allows_for_tuning for interval in intervals):
        chosen = "settings" if any(arm.candidates for arm in group.arms) else "learning rates"
        yield (
            f"The truly best {chosen} are unknown, so each limit has the Δ and sd of its own "
            "pair of them, and its correction counts k times as many comparisons, for a choice "
            f"among k {chosen}."
        )


def _count(number: int, noun: str) -> str:
    """Return a number with its noun, such as "3 comparisons"."""
    return f"{number} {noun}{'s' * (number != 1)}"
