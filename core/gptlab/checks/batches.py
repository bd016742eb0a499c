"""The checks of a --sampler and a --task, which change no model, and so get only these."""

import dataclasses

import numpy as np
import torch

from gptlab.checks.tiny_model import TinyModel
from gptlab.data.corpus import Corpus, Split, Tokens
from gptlab.data.sampled_batches import SampledBatches
from gptlab.data.task_batches import TaskBatches, TaskData, task_settings
from gptlab.data.tokenizer import Tokenizer
from gptlab.support.errors import GptlabError

_STEPS = 100
_SEQUENCES_PER_TEXT = 200


def _batches(tiny: TinyModel) -> SampledBatches:
    """Return the batches of a short run on random tokens: of two texts, or as many as --mix has."""
    config = tiny.config(steps=_STEPS)
    sizes = [_SEQUENCES_PER_TEXT * tiny.context] * len(config.training.mix or "ab")
    ids = np.random.default_rng(0).integers(tiny.vocab_size, size=sum(sizes))
    tokenizer = dataclasses.replace(Tokenizer.from_tokens("", []), end_of_text=tiny.vocab_size - 1)
    splits = {"train": Split(Tokens([ids]), "")}
    corpus = Corpus(splits, tokenizer, tiny.vocab_size, "", {}, [], tokens_by_path={"train": sizes})
    return SampledBatches(config, corpus)


def check_repeats(tiny: TinyModel) -> str | None:
    """Return what is wrong if a step's sequences cannot be counted, or differ when asked again."""
    try:
        _batches(tiny).check()
    except GptlabError as error:
        return str(error)
    return None


def check_sampler_effect(tiny: TinyModel) -> str | None:
    """Return what is wrong if every step has the same sequences as without the sampler."""
    own, plain = _batches(tiny), _batches(tiny.without(tiny.variant))
    pairs = ([each.read(step, 0, 1)[0] for each in (own, plain)] for step in range(1, _STEPS + 1))
    if all(torch.equal(a.inputs, b.inputs) and torch.equal(a.targets, b.targets) for a, b in pairs):
        return "Its batches are those of the default. Look for an override with the wrong name."
    return None


def check_task(tiny: TinyModel) -> str | None:
    """Return what is wrong with a task's sequences or metrics, at its own settings."""
    config = tiny.config(**task_settings(tiny.variant) | {**tiny.choices})
    try:
        TaskBatches(config, TaskData(config).corpus()).check()
    except GptlabError as error:
        return str(error)
    return None


DATA_CHECKS = {
    "sampler": {"reload": check_repeats, "effect": check_sampler_effect},
    "task": {"reload": check_task},
}
