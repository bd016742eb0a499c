"""The method section of a study's report, in enough detail for a paper."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import PureWindowsPath

from gptlab import Run
from gptlab.config import MODEL_SLOTS, format_value, hyphenated, key_of
from gptlab.support import format_count, short_list
from gptlab_experiments.study.arms import Group, format_settings, split_by_regime
from gptlab_experiments.study.results import StudyResults


def method_paragraphs(results: StudyResults, groups: Sequence[Group]) -> Iterator[str]:
    """Yield paragraphs on the control's model, text and training, and then on the statistics."""
    controls = [group[0] for group in split_by_regime(groups) if group[0].runs]
    for describe in (_describe_model, _describe_text, _describe_training):
        titles_by_text: dict[str, list[str]] = {}
        for control in controls:
            titles_by_text.setdefault(describe(control.first_run), []).append(control.design.title)
        for text, titles in titles_by_text.items():
            yield text if len(titles_by_text) == 1 else f"At {'; '.join(titles)}: {text}"
    seeds = sorted({seed for arm in itertools.chain(*groups) for seed in arm.runs})
    seed_range = f"Seeds run from {seeds[0]} to at most {seeds[-1]}. " if seeds else ""
    metric = results.tables[0].judged_by
    yield (
        f"{seed_range}Both runs of a pair are scored on the same validation data. Δ is the arm's "
        f"{metric.label} minus the control's at the same seed. The confidence intervals are paired "
        "t-intervals, with a Bonferroni correction so that all the comparisons together have 95% "
        "confidence. An arm is equivalent if its confidence interval lies within "
        f"{results.margin} {metric.in_unit} of zero. Otherwise it is better or worse if that "
        "interval excludes zero."
    )
    yield from _describe_options(results, metric.label)


def _describe_options(results: StudyResults, score: str) -> Iterator[str]:
    """Yield a paragraph on the statistics of each study flag in use. `score` names the metric."""
    if folds := results.folds:
        yield (
            f"The text is split into {folds} folds, and the seeds take them in turn as validation "
            "text, with the vocabulary learnt from the rest. Δ is averaged within each fold. The "
            "folds share training text, so the confidence interval has Nadeau and Bengio's "
            f"correction: the variance of the mean is (1/{folds} + 1/{folds - 1}) times the "
            "variance over folds."
        )
    if any(each.regimes for each in results.comparisons):
        yield (
            "The seeds take the protocol's regimes in turn, and Δ is the mean over all of them. "
            "Differences between the regimes count as noise, which only widens the confidence "
            "interval."
        )
    if any(each.forecast and each.forecast.ci for each in results.comparisons):
        yield (
            "A forecast is an 80% prediction interval for the Δ at 100M parameters or more. Its "
            "width comes from the protocol's errors on published changes, each left out of the fit "
            "in turn, and grows with the effect and with how much the runs disagree."
        )
    if results.sequential:
        yield (
            "Each comparison ran more seeds until it was decided. Its confidence interval is "
            "widened to hold at every number of seeds at once, so stopping early costs no "
            "confidence. The Δ of a comparison that stopped early tends to lie a little too far "
            f"from zero. The control's {score} is its mean over all its seeds, and each Δ is a "
            "mean over the seeds of that comparison."
        )
    if results.tuning:
        yield (
            "Each arm ran at every learning rate that its search could not rule out, and Δ "
            "compares the best of each. The confidence interval allows for not knowing which "
            "learning rates are truly the best."
        )
    if any(arm.candidates for group in results.tables for arm in group.arms):
        yield (
            "Each arm that has an option of --tune ran every seed at each of its values, and Δ "
            "compares the best. The confidence interval allows for that choice, but Δ itself tends "
            "to flatter a tuned arm a little."
        )
    if results.trends:
        yield (
            "A trend is the least-squares slope of Δ against the logarithm of the control's FLOPs, "
            "averaged over seeds. It says nothing about widths outside the ladder."
        )
    if results.interactions:
        yield (
            f"The interaction of A and B is {score}(A+B) − {score}(A) − {score}(B) + "
            f"{score}(control), for each seed."
        )
    if any(group.budgets for group in results.tables):
        yield (
            "A multiplier is interpolated, for each seed, with a monotone cubic through finished "
            "runs of the control that have a quarter to four times its steps. Its confidence "
            "interval is a t-interval on the logarithms."
        )


def _describe_model(run: Run) -> str:
    """Return a paragraph on the shape, size and variants of the run's model."""
    settings = run.settings
    parts = [f"{slot} {settings[slot]}" for slot in (*MODEL_SLOTS, "qk_norm") if settings.get(slot)]
    parts = [part for part in parts if part != "linear plain"]
    start = " It starts from trained weights." if settings["init_from"] else ""
    return (
        f"The control has {settings['layers']} layers, {settings['heads']} heads, width "
        f"{settings['width']} and a context of {settings['context']}, with "
        f"{format_count(run.record.cost.params)} parameters. Its parts are: "
        f"{', '.join(parts).replace('_', '-')}.{start}"
    )


def _describe_text(run: Run) -> str:
    """Return a paragraph on the run's corpus or task, and its vocabulary."""
    settings, data = run.settings, run.record.data
    if task := settings["task"]:
        own = {hyphenated(k): v for k, v in settings.items() if k.startswith(f"{key_of(task)}_")}
        options = f" ({format_settings(own)})" if own else ""
        return (
            f"The task is {task}{options}, in a vocabulary of {data.vocab_size:,}, with new "
            f"sequences at every step. Only its answers count in the loss. It is validated every "
            f"{settings['eval_every']:,} steps, on {format_count(data.val.tokens)} fixed tokens, "
            "and mean_loss is the mean of those losses."
        )
    # A report gets passed on, so it names the files without their folders.
    names = short_list((PureWindowsPath(path).name for path in settings["data"]), 3)
    val_tokens = min(data.val.tokens, settings["eval_tokens"] or data.val.tokens)
    return (
        f"The text is {names} (fingerprint {data.fingerprint}), in a vocabulary of "
        f"{data.vocab_size:,} ({settings['tokenizer'] or 'token files'}): "
        f"{format_count(data.train.tokens)} tokens for training, and {format_count(val_tokens)} "
        "for validation."
    )


def _describe_training(run: Run) -> str:
    """Return a paragraph on the run's budget, optimizer, schedule and machine."""
    settings, outcome, versions = run.settings, run.outcome, run.record.versions
    sequences = settings["batch_size"] * settings["grad_accum"]
    epochs = "" if settings["task"] else f", {outcome.epochs:.2g} epochs"
    return (
        f"The control trains for {run.record.steps:,} steps of {sequences} sequences "
        f"({format_count(outcome.tokens)} tokens{epochs}) with "
        f"{settings['optimizer']}, at a peak learning rate of {format_value(settings['lr'])} under "
        f"the {settings['schedule']} schedule, with a warm-up of {settings['warmup']}, weight "
        f"decay {format_value(settings['weight_decay'])} and dropout "
        f"{format_value(settings['dropout'])}. It ran on {settings['device'].partition(':')[0]} in "
        f"{settings['precision']}, with gptlab {versions['gptlab']} and torch {versions['torch']}."
    )
