"""From a config and a registry to a model with its initial weights."""

from collections import Counter

import torch
from torch import nn

from gptlab.config import Config
from gptlab.errors import GptlabError
from gptlab.model.gpt import GPT
from gptlab.model.init import initialise
from gptlab.model.position import Position
from gptlab.model.roles import assign
from gptlab.model.spec import Spec
from gptlab.registry import Registry
from gptlab.seeds import seed_for


def build_model(config: Config, registry: Registry, vocab_size: int) -> GPT:
    model = assemble(config, registry, vocab_size)
    initialise(model, config.model.layers, _init_key(config))
    return model


def outline(config: Config, registry: Registry, vocab_size: int) -> GPT:
    """The model's shapes without its memory. An impossible shape fails here, before any work."""
    try:
        with torch.device("meta"):
            return assemble(config, registry, vocab_size)
    except (RuntimeError, NotImplementedError):
        # A plugin's constructor may read values, which tensors on the meta device do not have.
        return assemble(config, registry, vocab_size)


def assemble(config: Config, registry: Registry, vocab_size: int) -> GPT:
    """A model whose weights are about to be initialised or loaded."""
    shape = config.model
    built: Counter[tuple[str, int]] = Counter()

    def build(slot: str, name: str | None, spec: Spec) -> nn.Module:
        name = name or getattr(shape, slot)
        built[slot, spec.layer] += 1
        # Whatever a constructor draws for itself is keyed too, and disturbs no other part.
        with torch.random.fork_rng(devices=[]):
            key = seed_for(*_init_key(config), slot, spec.layer, built[slot, spec.layer])
            torch.default_generator.manual_seed(key)
            module: nn.Module = registry.build(slot, name, spec, config.variant_options)
        wanted = Position if slot == "pos" else nn.Module
        if not isinstance(module, wanted):
            raise GptlabError(f"--{slot} {name} must build a {wanted.__name__}, not {module!r}.")
        return assign(module, slot=slot, layer=spec.layer)

    spec = Spec(
        vocab_size=vocab_size,
        layers=shape.layers,
        heads=shape.heads,
        width=shape.width,
        context=shape.context,
        dropout=shape.dropout,
        bias=shape.bias,
        qkv_bias=bool(shape.qkv_bias),
        qk_norm=shape.qk_norm,
        layer=shape.layers,
        _builder=build,
    )
    with torch.random.fork_rng(devices=[]):
        return GPT(spec, shape.tie_embeddings)


def _init_key(config: Config) -> tuple[object, ...]:
    return "init", config.training.seed, config.training.init_salt
