"""Drawing tokens one at a time.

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
"""An H100 prefers cuDNN's attention, which plans anew for each number of keys."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = option(200, "The most tokens to add.", above=0)
    temperature: float = option(0.8, "0 always takes the likeliest token.", at_least=0)
    top_k: int | None = option(None, "Draw from the k likeliest tokens.", above=0)
    top_p: float = option(1.0, "Draw from the fewest tokens with this mass.", above=0, at_most=1)
    seed: int | None = option(None, "Makes the draws repeatable.", at_least=0)
    stop: bool = option(True, "Stop at the end-of-text token.")


@torch.inference_mode()
def generate(
    model: GPT,
    prompt: Sequence[int],
    sampling: Sampling,
    generator: torch.Generator,
    banned: Tensor,
) -> Iterator[int]:
    """Continue `prompt` by up to `max_tokens` ids, none of them in `banned`."""
    model.eval()
    window = model.spec.context
    ids = list(prompt)
    cache = Cache(min(window, len(ids) + sampling.max_tokens))
    for _ in range(sampling.max_tokens):
        # Past the window, cached states saw tokens that have left it, so none can be kept.
        new, past = (ids[cache.length :], cache) if len(ids) <= window else (ids[-window:], None)
        with sdpa_kernel(_ALL_BUT_CUDNN):
            x = model.features(torch.tensor([new], device=model.device), past)
        logits = compute_logits(model.head, x.value[0, -1]).float().cpu()
        ids.append(draw(logits.index_fill_(0, banned, -math.inf), sampling, generator))
        yield ids[-1]


def draw(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if sampling.temperature == 0:
        return int(logits.argmax())
    ids = None
    if sampling.top_k or sampling.top_p < 1:
        logits, ids = logits.topk(min(sampling.top_k or len(logits), len(logits)))
    # In fp64, from the top, so that a tiny temperature cannot overflow.
    mass = ((logits - logits.max()).double() / sampling.temperature).softmax(0).cumsum(0)
    if sampling.top_p < 1:
        mass = mass[: int(torch.searchsorted(mass, sampling.top_p)) + 1]
    point = torch.rand((), generator=generator, dtype=mass.dtype) * mass[-1]
    choice = int(torch.searchsorted(mass, point, right=True))
    return choice if ids is None else int(ids[choice])


def stream_text(model: GPT, tokenizer: Tokenizer, prompt: str, sampling: Sampling) -> Iterator[str]:
    seed = os.urandom(8) if sampling.seed is None else sampling.seed
    banned = torch.tensor(tokenizer.textless_ids, dtype=torch.long)
    start = tokenizer.encode(prompt) or [tokenizer.end_of_text]
    ids = generate(model, start, sampling, generator_for("sample", seed), banned)
    if sampling.stop:
        ids = itertools.takewhile(lambda id: id != tokenizer.end_of_text, ids)
    return tokenizer.stream(ids)
