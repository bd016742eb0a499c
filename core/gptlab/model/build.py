"""From a config to a model with GPT-2's initial weights.

They are keyed, so that two variants share the tensors that they have in common.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gptlab.config.layers import Config
from gptlab.model.attention import Position
from gptlab.model.gpt import GPT
from gptlab.model.layers import FusedLinear
from gptlab.model.slots import WEIGHTED, Role, Spec, assign, walk
from gptlab.support.errors import GptlabError
from gptlab.support.seeds import generator_for, seed_for


def build_model(config: Config, vocab_size: int) -> GPT:
    model = build_uninitialised(config, vocab_size)
    initialise(model, config.model.layers, _init_key(config))
    return model


def outline(config: Config, vocab_size: int) -> GPT:
    """The model's shapes without its memory. An impossible shape fails here, before any work."""
    try:
        with torch.device("meta"):
            return build_uninitialised(config, vocab_size)
    except (RuntimeError, NotImplementedError):
        # A plugin's constructor may read values, which tensors on the meta device do not have.
        return build_uninitialised(config, vocab_size)


def build_uninitialised(config: Config, vocab_size: int) -> GPT:
    """A model whose weights are about to be initialised or loaded."""
    shape = config.model
    built: Counter[tuple[str, int]] = Counter()
    variants: dict[tuple[str, str], None] = {}

    def build(slot: str, name: str | None, spec: Spec) -> nn.Module:
        name = name or getattr(shape, slot)
        variants[slot, name] = None
        built[slot, spec.layer] += 1
        # Whatever a constructor draws for itself is keyed too, and disturbs no other part.
        with torch.random.fork_rng(devices=[]):
            key = seed_for(*_init_key(config), slot, spec.layer, built[slot, spec.layer])
            torch.default_generator.manual_seed(key)
            module: nn.Module = config.build(slot, spec, name)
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
        model = GPT(spec, shape.tie_embeddings)
    model.variants = list(variants)
    return model


def _init_key(config: Config) -> tuple[object, ...]:
    return "init", config.training.seed, config.training.init_salt


SPREAD = 0.02


class Piece(NamedTuple):
    """A parameter, or one part of a fused one."""

    key: tuple[str, int]
    values: Tensor
    name: str
    module: nn.Module
    role: Role


def parts_of(module: nn.Module, tensor: Tensor) -> dict[str, Tensor]:
    if not (isinstance(module, FusedLinear) and isinstance(tensor, nn.Parameter)):
        return {"": tensor.detach()}
    return dict(zip(module.parts, tensor.detach().split([*module.parts.values()]), strict=True))


def pieces(model: nn.Module) -> Iterator[Piece]:
    seen: set[nn.Parameter] = set()
    uses: Counter[str] = Counter()
    for path, module, role in walk(model):
        for name, parameter in module.named_parameters(recurse=False):
            if parameter in seen:
                continue
            seen.add(parameter)
            for part, values in parts_of(module, parameter).items():
                key = f"{path}.{name}.{part}"
                uses[key] += 1
                yield Piece((key, uses[key]), values, name, module, role)


def initialise(model: nn.Module, layers: int, key: tuple[object, ...]) -> None:
    """Set linear layers and tables. Any other parameter keeps what its constructor gave it."""
    for piece in pieces(model):
        ordinary = isinstance(piece.module, (*WEIGHTED, nn.Embedding))
        if not ordinary or piece.role.keep_init or _was_filled(piece):
            continue
        if piece.name == "bias":
            piece.values.zero_()
        elif piece.name == "weight":
            # Two branches a layer add to the stream, whose variance should not grow with depth.
            spread = SPREAD / math.sqrt(2 * layers) if piece.role.writes_residual else SPREAD
            piece.values.normal_(0, spread, generator=generator_for(*key, *piece.key))


def _was_filled(piece: Piece) -> bool:
    """torch's own init is random, so one value throughout, such as zero, is the author's wish."""
    if piece.values.numel() > 1:
        return torch.equal(*piece.values.aminmax())
    # A lone bias, as of a gate, shows it by lying outside the range that torch draws from.
    inputs = getattr(piece.module, "in_features", 0)
    return piece.name == "bias" and bool(piece.values.square().sum() * inputs > 1)
