"""GPT-2's initial weights, keyed so that two variants share every tensor they have in common."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gptlab.model.layers import FusedLinear
from gptlab.model.roles import WEIGHTED, Role, walk
from gptlab.seeds import generator_for

SPREAD = 0.02


class Piece(NamedTuple):
    """A parameter, or one part of a fused one."""

    key: tuple[str, int]
    values: Tensor
    name: str
    module: nn.Module
    role: Role


def pieces(model: nn.Module) -> Iterator[Piece]:
    seen: set[nn.Parameter] = set()
    uses: Counter[str] = Counter()
    for path, module, role in walk(model):
        for name, parameter in module.named_parameters(recurse=False):
            if parameter in seen:
                continue
            seen.add(parameter)
            parts = {"": parameter.detach()}
            if isinstance(module, FusedLinear):
                rows = parameter.detach().split(list(module.parts.values()))
                parts = dict(zip(module.parts, rows, strict=True))
            for part, values in parts.items():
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
