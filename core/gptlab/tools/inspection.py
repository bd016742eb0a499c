"""`run-exp inspect`: a model's parameters, shapes, compute and memory, without training it."""

import dataclasses
import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from gptlab.api.notices import suggest_compact_vocabulary
from gptlab.api.prepare import load_run_corpus
from gptlab.checks.automatic import require_compatible
from gptlab.config.resolve import Config
from gptlab.data import vocabularies
from gptlab.data.batches import BatchOrder
from gptlab.data.corpus import Corpus
from gptlab.data.sampled_batches import SampledBatches, is_sampled
from gptlab.data.task_batches import TaskData
from gptlab.model.build import build_meta_model, build_model
from gptlab.model.cost import cost_of, count_params, kv_bytes_per_token, representative_layers
from gptlab.model.gpt import GPT, Stack
from gptlab.model.roles import parameter_slices
from gptlab.model.slots import Extras
from gptlab.storage.huggingface import HuggingFaceSource
from gptlab.storage.sources import open_source
from gptlab.support.console import truncate
from gptlab.training import memory
from gptlab.training.evaluate import initial_loss
from gptlab.training.machine import host_memory_limit, resolve_device

_PARTS = {
    "embed": "token table",
    "lm_head": "head",
    "pos": "positions",
    "attn": "attention",
    "ffn": "feed-forward",
    "norm": "norms",
    "block": "blocks' own",
    "linear": "--linear",
}
"""The key of each slot's parameters in the `parts` of `inspect --json`."""


def vocabulary_and_corpus(config: Config, wants_data: bool) -> tuple[int, Corpus | None]:
    """Return the vocabulary's size, and the corpus if it had to be read or `wants_data` is set."""
    data = config.data
    build_meta_model(config)
    if data.task:
        TaskData(config)  # for its errors
    if data.vocab_size and not wants_data:
        return data.vocab_size, None
    if config.training.init_from and not wants_data:
        source = open_source(config.training.init_from, config.registry)
        if isinstance(source, HuggingFaceSource):
            return source.vocab_size, None
    name = vocabularies.tokenizer_name(dataclasses.replace(data, vocab_size=None))
    if not data.data and name not in vocabularies.LEARNT and not data.compact_vocab:
        return vocabularies.fixed(name).size, None
    corpus = load_run_corpus(config)
    return corpus.vocab_size, corpus


def inspect_model(config: Config, wants_data: bool) -> dict[str, Any]:
    """Return the result of `run-exp inspect`, with excerpts of the text if `wants_data`."""
    vocab_size, corpus = vocabulary_and_corpus(config, wants_data)
    meta_model = build_meta_model(config, vocab_size)
    cost = cost_of(meta_model)
    if corpus:
        suggest_compact_vocabulary(config, corpus, cost)
    # A model meant for a larger machine is still described, from one layer of each kind.
    fits = 4 * cost.params < host_memory_limit() / 2
    counts = None if fits else representative_layers(meta_model)
    memory.check_weights_fit(count_params(meta_model, counts), 4, host_memory_limit())
    model = build_model(config, vocab_size, only=counts).eval()
    require_compatible(config.with_vocabulary(vocab_size))
    device, precision = resolve_device(config.machine)
    needed = memory.estimate(config, cost, vocab_size, device, precision)
    cache_bytes = kv_bytes_per_token(model, counts)
    return dataclasses.asdict(cost) | {
        "vocab_size": vocab_size,
        "kv_bytes_per_token": cache_bytes if precision == "fp32" else cache_bytes // 2,
        "initial_loss": initial_loss(model) if fits else None,
        "uniform_loss": math.log(vocab_size),
        "parts": _params_by_part(meta_model),
        "shapes": _output_shapes(model, config),
        "device": device,
        "precision": precision,
        "memory_mb": sum(needed.values()) / 1e6,
        "memory_parts_mb": {name: value / 1e6 for name, value in needed.items() if value},
        "steps": planned_steps(config, corpus),
        "corpus": dataclasses.asdict(corpus.describe()) if corpus else None,
        "excerpts": _excerpts(corpus) if corpus and wants_data else {},
        "overlap": corpus.overlap if corpus else None,
    }


def _excerpts(corpus: Corpus) -> dict[str, list[list[str]]]:
    """Return the first lines of a few documents from each split."""

    def first_lines(text: str) -> list[str]:
        """Return the first three lines of `text` that are not blank, shortened."""
        return [truncate(line, 100) for line in text.split("\n") if line.strip()][:3]

    found = {name: corpus.openings(name, 3) for name in corpus.splits}
    return {name: [*map(first_lines, openings)] for name, openings in found.items() if openings}


def planned_steps(config: Config, corpus: Corpus | None) -> int | None:
    """Return the number of steps that a run would take, or None if that cannot be known yet.

    It is unknown under --minutes, and under --epochs or a sampler if the text is missing or short.
    """
    tokens = len(corpus.train.tokens) if corpus else 0
    needs_text = config.training.epochs or is_sampled(config)
    if config.training.minutes or (needs_text and tokens <= config.model.context):
        return config.training.steps
    if corpus and is_sampled(config):
        return SampledBatches(config, corpus).steps
    return BatchOrder.plan(config, tokens).steps


def _params_by_part(model: GPT) -> dict[str, int]:
    """Count the model's parameters in each part, such as attention or the norms."""
    counts: Counter[str] = Counter()
    for part in (each for each in parameter_slices(model) if not each.is_frozen):
        slot = part.role.slot or "block"
        counts[_PARTS.get(slot, slot)] += part.values.numel()
    return dict(counts)


@torch.no_grad()
def _output_shapes(model: GPT, config: Config) -> list[dict[str, Any]]:
    """Return the output shape, for one batch, of each module outside the blocks or in the first."""
    full = {"batch": config.training.batch_size, "time": config.model.context}
    seen: dict[str, list[list[int]]] = {}

    def record(name: str, output: Any) -> None:
        """Append the shape of a module's output to those seen under its `name`."""
        if isinstance(value := Extras().take(output), Tensor):
            seen.setdefault(name, []).append(list(value.shape))

    watched: list[tuple[str, nn.Module]] = [
        (name, module)
        for name, module in model.named_modules()
        if name
        and (name.split(".")[:2] == ["blocks", "0"] or not name.startswith("blocks"))
        and not isinstance(module, nn.Dropout | Stack)
        and not name.startswith("head")
    ]
    hooks = [
        module.register_forward_hook(lambda _, __, output, name=name: record(name, output))
        for name, module in watched
    ]
    # Sizes are linear in the batch and the time, so three tiny passes give them at any size.
    for batch, time in ((1, 1), (2, 1), (1, min(2, full["time"]))):
        model.logits(torch.zeros(batch, time, dtype=torch.long))
    for hook in hooks:
        hook.remove()

    def scaled(one: int, two_sequences: int, two_tokens: int) -> int:
        """Extrapolate a dimension to a full batch, from its size in the three tiny passes."""
        batch = full["batch"] if two_sequences > one else 1
        return one * batch * (full["time"] if two_tokens > one else 1)

    rows = [{"name": "ids", "shape": list(full.values())}]
    for name, shapes in seen.items():
        if len(shapes) == 3 and len({len(shape) for shape in shapes}) == 1:
            shape = [scaled(*sizes) for sizes in zip(*shapes, strict=True)]
            rows.append({"name": name, "shape": shape})
    return [*rows, {"name": "logits", "shape": [*full.values(), model.spec.vocab_size]}]
