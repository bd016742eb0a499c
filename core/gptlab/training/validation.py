"""What a run scores each time that it validates."""

import math
from collections.abc import Callable

from gptlab.data.batches import read_batch
from gptlab.data.task_batches import MEAN_LOSS
from gptlab.model.gpt import GPT
from gptlab.training.evaluate import Evaluator
from gptlab.training.machine import Machine
from gptlab.training.progress import PreparedRun, Progress, Row
from gptlab.training.task_scores import score_task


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
    # Without a tokenizer there is no end-of-text token to predict the first token from.
    if len(corpus.val.tokens) >= (1 if corpus.tokenizer else 2):
        score = evaluator.score(corpus.val, corpus.tokenizer, training.eval_tokens)
        metrics |= score.metrics("val/")
    return metrics


def mean_loss_so_far(progress: Progress, metrics: Row, every: int) -> Row:
    """Return the mean validation loss over the steps so far, given a validation `every` so many.

    A task is often learnt all at once, at a random step. The final loss then says only whether
    that step has come, and this area under the curve says how soon.
    """
    key, step = f"val/{MEAN_LOSS}", progress.step
    before = (step - 1) // every * every
    area = progress.logged.get(key, 0) * before + metrics["val/loss"] * (step - before)
    return {key: area / step}
