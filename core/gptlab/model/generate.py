"""Generating text, one token at a time.

In a small model most of the time goes to calling modules. Bypassing them would bypass plugins too.
"""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gptlab.config.options import option
from gptlab.data.tokenizer import Tokenizer
from gptlab.model.cache import Cache
from gptlab.model.gpt import GPT
from gptlab.model.head import compute_logits
from gptlab.support.seeds import generator_for

_ALL_BUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""An H100 would choose cuDNN's attention, which builds a new plan for each number of keys."""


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
        with sdpa_kernel(_ALL_BUT_CUDNN):
            x = model.features(torch.tensor([new], device=model.device), past)
        logits = compute_logits(model.head, x.value[0, -1]).float().cpu()
        ids.append(sample_token(logits.index_fill_(0, banned, -math.inf), sampling, generator))
        yield ids[-1]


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


def stream_text(model: GPT, tokenizer: Tokenizer, prompt: str, sampling: Sampling) -> Iterator[str]:
    """Yield the text that continues `prompt`, piece by piece as it is generated."""
    seed = os.urandom(8) if sampling.seed is None else sampling.seed
    banned = torch.tensor(tokenizer.textless_ids, dtype=torch.long)
    start = tokenizer.encode(prompt) or [tokenizer.end_of_text]
    ids = generate(model, start, sampling, generator_for("sample", seed), banned)
    if sampling.stop:
        ids = itertools.takewhile(lambda id: id != tokenizer.end_of_text, ids)
    return tokenizer.stream(ids)
