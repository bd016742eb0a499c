"""What a run scores each time that it validates."""

import math
from collections.abc import Callable

from gptlab.data.batches import read_batch
from gptlab.model.gpt import GPT
from gptlab.training.evaluate import Evaluator, Score
from gptlab.training.machine import Machine
from gptlab.training.prepared import PreparedRun
from gptlab.training.progress import Progress, Row
from gptlab.training.task_scores import MEAN_LOSS_KEY, score_task


def validate(
    model: GPT, run: PreparedRun, machine: Machine, after_batch: Callable[[int], None]
) -> Row:
    """Return the metrics of the run's task, or those on a sample of each split of its text."""
    if run.task:
        return score_task(model, run.config, run.task, machine)
    corpus, training, context = run.corpus, run.config.training, run.batches.context
    evaluator = Evaluator(model, machine, context, training.batch_size, after_batch)
    # The same evenly spaced sequences every time, so that successive values are comparable.
    length = min(context, run.train_sample_tokens)
    available = (len(corpus.train.tokens) - 1) // length
    count = min(available, math.ceil(run.train_sample_tokens / length))
    starts = [index * available // count * length for index in range(count)]
    sample = read_batch(corpus.train.tokens, starts, length).split(training.batch_size)
    metrics = {"train/eval_loss": evaluator.mean_loss(sample)[0]}
    return metrics | _score_val_split(evaluator, run)


def validation_loss(model: GPT, run: PreparedRun, machine: Machine) -> float | None:
    """Return any model's loss on the run's validation data alone, or None if there is none."""
    evaluator = Evaluator(model, machine, run.batches.context, run.config.training.batch_size)
    if run.task:
        return evaluator.mean_loss(run.task.validation[""].split(evaluator.batch_size))[0]
    return _score_val_split(evaluator, run).get("val/loss")


def _score_val_split(evaluator: Evaluator, run: PreparedRun) -> Row:
    """Return the metrics on the run's validation split, or none if that is too short."""
    corpus = run.corpus
    # Without a tokenizer there is no end-of-text token to predict the first token from.
    if len(corpus.val.tokens) < (1 if corpus.tokenizer else 2):
        return {}
    limit = run.config.training.eval_tokens
    return evaluator.score(corpus.val, corpus.tokenizer, limit).metrics("val/")


def mean_loss_so_far(progress: Progress, metrics: Row, every: int) -> Row:
    """Return the mean validation loss over the steps so far, given a validation `every` so many.

    A task is often learnt all at once, at a random step. The final loss then says only whether
    that step has come, and this area under the curve says how soon.
    """
    step = progress.step
    before = (step - 1) // every * every
    area = progress.logged.get(MEAN_LOSS_KEY, 0) * before + metrics["val/loss"] * (step - before)
    return {MEAN_LOSS_KEY: area / step}


def starting_metrics(run: PreparedRun, progress: Progress, metrics: Row, machine: Machine) -> Row:
    """Return what a fine-tune's row at step 0 needs besides its validation's `metrics`.

    It has the keys that every later row has, on which a reader may rely, and the source's loss.
    """
    train, loss = run.corpus.train, metrics.get("train/eval_loss") or metrics.get("val/loss", 0)
    row = Score(loss, len(train.tokens), train.bytes).metrics("train/")
    row |= dict.fromkeys(["train/lr", "train/grad_norm", "perf/tokens_per_second"], 0.0)
    row["perf/peak_memory_mb"] = machine.peak_memory() / 1e6
    source = progress.source_val_loss
    return row if source is None else row | {"val/source_loss": source}
