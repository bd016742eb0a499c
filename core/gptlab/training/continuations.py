"""The log-likelihood of given continuations, which is how a downstream task scores its answers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from gptlab.training.evaluate import Evaluator

Ids = Sequence[int]


def log_likelihoods(
    evaluator: Evaluator, pairs: Sequence[tuple[Ids, Ids]]
) -> list[tuple[float, bool]]:
    """Return each continuation's log-likelihood after its prompt, and whether it is the greedy one.

    `pairs` are (prompt, continuation). A prompt that does not fit loses its first tokens.
    """
    # Answers of one token share their inputs, which are then run only once.
    wanted: dict[tuple[int, ...], list[tuple[int, Ids]]] = defaultdict(list)
    for index, (prompt, continuation) in enumerate(pairs):
        for inputs, targets in _windows(prompt, continuation, evaluator.context):
            wanted[inputs].append((index, targets))
    nats, misses = torch.zeros(2, len(pairs), dtype=torch.float64)
    remaining = sorted(wanted, key=len)
    while remaining:
        count = max(1, evaluator.batch_size * evaluator.context // len(remaining[-1]))
        batch = remaining[-count:]
        del remaining[-count:]
        scored = torch.tensor(
            [
                (index, target, row, position)
                for row, inputs in enumerate(batch)
                for index, targets in wanted[inputs]
                for position, target in enumerate(targets, start=len(inputs) - len(targets))
            ]
        )
        # Padding comes last, where no scored token can see it.
        padded = pad_sequence([torch.tensor(inputs) for inputs in batch], batch_first=True)
        losses, is_likeliest = evaluator.token_losses(padded, scored[:, 2:], scored[:, 1])
        nats.index_add_(0, scored[:, 0], losses.double())
        misses.index_add_(0, scored[:, 0], (~is_likeliest).double())
        evaluator.after_batch(len(scored))
    return list(zip((-nats).tolist(), (misses == 0).tolist(), strict=True))


def _windows(prompt: Ids, continuation: Ids, context: int) -> Iterator[tuple[tuple[int, ...], Ids]]:
    """Yield inputs of at most `context` tokens, each with the targets of its last positions.

    A continuation that is longer than the context is scored half a context at a time.
    """
    ids = (*prompt, *continuation)
    step = context if len(continuation) <= context else max(1, context // 2)
    for start in range(len(prompt), len(ids), step):
        end = min(len(ids), start + step)
        yield ids[max(0, end - 1 - context) : end - 1], ids[start:end]
