"""Generating text, one token at a time.

In a small model most of the time goes to calling modules. Bypassing them would bypass plugins too.
"""

import functools
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from gptlab.config.options import option
from gptlab.data.healing import Ending, possible_endings
from gptlab.data.tokenizer import Tokenizer
from gptlab.model.cache import Cache
from gptlab.model.fast import ALL_BUT_CUDNN
from gptlab.model.gpt import GPT
from gptlab.model.head import compute_logits
from gptlab.support.seeds import generator_for


@dataclass(frozen=True)
class Sampling:
    """The options that control how text is sampled."""

    max_tokens: int = option(200, "The most tokens to add.", above=0)
    temperature: float = option(0.8, "0 always takes the likeliest token.", at_least=0)
    top_k: int | None = option(None, "Sample from the k likeliest tokens.", above=0)
    top_p: float = option(
        1.0, "Sample from the likeliest tokens with this total probability.", above=0, at_most=1
    )
    seed: int | None = option(None, "Makes the sample repeatable.", at_least=0)
    stop: bool = option(True, "Stop at the end-of-text token.")


@torch.inference_mode()
def generate(
    model: GPT,
    prompt: Sequence[int],
    sampling: Sampling,
    generator: torch.Generator,
    banned: Tensor,
) -> Iterator[int]:
    """Yield up to `max_tokens` token ids that continue `prompt`, none of them in `banned`."""
    model.eval()
    context = model.spec.context
    ids = list(prompt)
    cache = Cache(min(context, len(ids) + sampling.max_tokens))
    for _ in range(sampling.max_tokens):
        if len(ids) <= context:
            new, past = ids[cache.length :], cache
        else:  # every cached state has seen tokens that are now out of the context
            new, past = ids[-context:], None
        logits = _next_logits(model, new, past)
        ids.append(sample_token(logits.index_fill_(0, banned, -math.inf), sampling, generator))
        yield ids[-1]


def _next_logits(model: GPT, ids: Sequence[int], cache: Cache | None = None) -> Tensor:
    """Return the logits of the token that follows those in `cache` and then `ids`."""
    # An H100 would choose cuDNN's attention, which builds a new plan for each number of keys.
    with sdpa_kernel(ALL_BUT_CUDNN):
        x = model.features(torch.tensor([ids], device=model.device), cache)
    return compute_logits(model.head, x.value[0, -1]).float().cpu()


def sample_token(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    """Sample one token id from `logits`, with the temperature, top-k and top-p of `sampling`."""
    if sampling.temperature == 0:
        return int(logits.argmax())
    ids = None
    if sampling.top_k or sampling.top_p < 1:
        logits, ids = logits.topk(min(sampling.top_k or len(logits), len(logits)))
    # In fp64 and relative to the largest logit, so that a tiny temperature cannot overflow.
    cumulative = ((logits - logits.max()).double() / sampling.temperature).softmax(0).cumsum(0)
    if sampling.top_p < 1:
        cumulative = cumulative[: int(torch.searchsorted(cumulative, sampling.top_p)) + 1]
    point = torch.rand((), generator=generator, dtype=cumulative.dtype) * cumulative[-1]
    choice = int(torch.searchsorted(cumulative, point, right=True))
    return choice if ids is None else int(ids[choice])


def heal(
    model: GPT, tokenizer: Tokenizer, prompt: str, sampling: Sampling, generator: torch.Generator
) -> tuple[list[int], bytes]:
    """Sample how the end of `prompt` is tokenized, given that its text goes on (token healing).

    Return the prompt's ids, and the bytes that the last of them adds to it, which may be none.
    """
    endings = possible_endings(tokenizer, prompt)
    choices = [(ending, id) for ending in endings for id in ending.last_ids]
    if len(choices) < 2:
        return tokenizer.encode(prompt) or [tokenizer.end_of_text], b""
    log_probabilities = _score_endings(model, endings, tokenizer.end_of_text)
    ending, id = choices[sample_token(log_probabilities, sampling, generator)]
    return [*ending.ids, id], tokenizer.tokens[id][ending.overlap :]


@torch.inference_mode()
def _score_endings(model: GPT, endings: Sequence[Ending], end_of_text: int) -> Tensor:
    """Return the log probability of each ending with each of its last ids, less a shared term."""
    model.eval()

    @functools.cache
    def log_probabilities_after(ids: tuple[int, ...]) -> Tensor:
        """Return each token's log probability of following `ids`, or of starting a document."""
        return _next_logits(model, ids[-model.spec.context :] or [end_of_text]).log_softmax(0)

    # Every token from where the endings part is scored. Choosing one token at a time would favour
    # " h" for all the words that start with it, although only those with "ar" next are allowed.
    columns = zip(*(ending.ids for ending in endings), strict=False)
    shared = len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns)))
    scores = []
    for ending in endings:
        ids = tuple(ending.ids)
        path = sum(log_probabilities_after(ids[:i])[ids[i]] for i in range(shared, len(ids)))
        scores.append(path + log_probabilities_after(ids)[ending.last_ids])
    return torch.cat(scores)


def stream_text(model: GPT, tokenizer: Tokenizer, prompt: str, sampling: Sampling) -> Iterator[str]:
    """Yield the text that continues `prompt`, piece by piece as it is generated."""
    seed = os.urandom(8) if sampling.seed is None else sampling.seed
    banned = torch.tensor(tokenizer.textless_ids, dtype=torch.long)
    start, added = heal(model, tokenizer, prompt, sampling, generator_for("heal", seed))
    remaining = replace(sampling, max_tokens=sampling.max_tokens - bool(added))
    ids = generate(model, start, remaining, generator_for("sample", seed), banned)
    if sampling.stop:
        ids = itertools.takewhile(lambda id: id != tokenizer.end_of_text, ids)
    yield from tokenizer.stream(ids, added)
