"""How a study was done, in enough words for a paper."""

import itertools
from collections.abc import Iterator
from pathlib import PureWindowsPath

from gptlab import Run
from gptlab.config import MODEL_SLOTS, format_value
from gptlab.support import format_count, short_list
from gptlab_experiments.study.arms import ArmTables
from gptlab_experiments.study.verdict.answer import StudyAnswer


def method(answer: StudyAnswer, tables: ArmTables) -> Iterator[str]:
    """Paragraphs."""
    controls = [table[0] for table in tables if table[0].runs]
    for describe in (_model, _text, _training):
        titles: dict[str, list[str]] = {}
        for control in controls:
            titles.setdefault(describe(control.example), []).append(control.title)
        for sentence, at in titles.items():
            yield sentence if len(titles) == 1 else f"At {'; '.join(at)}: {sentence}"
    seeds = sorted({seed for arm in itertools.chain(*tables) for seed in arm.runs})
    which = f"Seeds run from {seeds[0]} to at most {seeds[-1]}. " if seeds else ""
    yield (
        f"{which}Both runs of a pair are scored on the same validation text. Δ is the arm's "
        "loss less the control's at the same seed. Intervals are paired t-intervals that hold "
        "with 95% confidence over all rows together. An arm is equivalent when its interval lies "
        f"within {answer.margin} nats per token of zero, and otherwise better or worse when it "
        "excludes zero."
    )
    if answer.folds:
        yield (
            f"The text is cut into {answer.folds} stretches, and the seeds take them in turn as "
            "validation text, with the vocabulary learnt from the rest. Δ is averaged within each "
            "fold. Folds share training text, so the interval has Nadeau and Bengio's correction: "
            f"the variance of the mean is (1/{answer.folds} + 1/{answer.folds - 1}) times the "
            "folds'."
        )
    if answer.sequential:
        yield (
            "Each row took seeds until it was decided. Its interval is widened to hold at every "
            "number of seeds at once, so the stopping costs no confidence. A Δ that stopped its "
            "row early tends to lie a little too far from zero. The control's loss is over all "
            "its seeds, and each Δ over its row's."
        )
    if answer.tuning:
        yield (
            "Each arm ran at every rate that its search could not rule out, and Δ compares their "
            "best. Its interval allows for not knowing which rates are truly best."
        )
    if answer.trends:
        yield (
            "A trend is the mean over seeds of the least-squares slope of Δ on the logarithm of "
            "the control's FLOPs. It says nothing of models outside the ladder."
        )
    if answer.interactions:
        yield "An interaction is, at each seed, both changes less each alone plus the control."
    if any(table.budgets for table in answer.tables):
        yield (
            "A multiplier is read, at each seed, from finished runs of the control with a quarter "
            "to four times its steps, joined by a monotone cubic. Its interval is a t-interval of "
            "the logarithms."
        )


def _model(run: Run) -> str:
    s, cost = run.settings, run.record.cost
    parts = [f"{slot} {s[slot]}" for slot in (*MODEL_SLOTS, "qk_norm") if s.get(slot)]
    start = " It starts from trained weights." if s["init_from"] else ""
    return (
        f"The control has {s['layers']} layers, {s['heads']} heads, width {s['width']} and a "
        f"context of {s['context']}, with {format_count(cost.params)} parameters. Its parts are: "
        f"{', '.join(parts).replace('_', '-')}.{start}"
    )


def _text(run: Run) -> str:
    s, data = run.settings, run.record.data
    names = short_list(
        (PureWindowsPath(path).name for path in s["data"]), 3
    )  # a report gets passed on
    scored = min(data.val.tokens, s["eval_tokens"] or data.val.tokens)
    return (
        f"The text is {names} (fingerprint {data.fingerprint}), in a vocabulary of "
        f"{data.vocab_size:,} ({s['tokenizer'] or 'token files'}): "
        f"{format_count(data.train.tokens)} "
        f"tokens to train on, and {format_count(scored)} to validate."
    )


def _training(run: Run) -> str:
    s, done, versions = run.settings, run.outcome, run.record.versions
    return (
        f"It trains for {run.record.steps:,} steps of {s['batch_size'] * s['grad_accum']} windows "
        f"({format_count(done.tokens)} tokens, {done.epochs:.2g} epochs) with {s['optimizer']}, at "
        "a peak "
        f"rate of {format_value(s['lr'])} under the {s['schedule']} schedule, with a warm-up of "
        f"{s['warmup']}, weight decay {format_value(s['weight_decay'])} and dropout "
        f"{format_value(s['dropout'])}. "
        f"It ran on {s['device'].partition(':')[0]} in {s['precision']}, with gptlab "
        f"{versions['gptlab']} and torch {versions['torch']}."
    )
