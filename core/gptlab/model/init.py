"""The first weights. They are keyed, so that two variants share the tensors they have in common."""

import math
from typing import Any

import torch
from torch import nn

from gptlab.model.modifier import Modifier, modifiers_of
from gptlab.model.roles import LINEAR_LAYERS, ParameterSlice, Weight, parameter_slices
from gptlab.model.slots import Spec
from gptlab.support.errors import GptlabError
from gptlab.support.seeds import seed_for

INIT_STD = 0.02


class Init(nn.Module):
    """N(0, 0.02), over √(2 · layers) in layers that write to the stream. Radford et al., 2019."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec

    def fill(self, weight: Weight) -> None:
        """Set a matrix in place. torch's own generator is keyed for it."""
        # Two branches a layer add to the stream, whose variance should not grow with depth.
        depth = math.sqrt(2 * self.spec.layers) if weight.role == "residual" else 1
        weight.values.normal_(0, INIT_STD / depth)

    def rate(self, weight: Weight) -> float:
        """Its learning rate, as a multiple of what the optimizer would give it."""
        return 1

    def modifier(self, slot: str, spec: Spec) -> Modifier | None:
        """One to stack on the run's choice for `slot`, if this init needs a multiplier there."""
        return None


def initialise(model: nn.Module, init: Init, key: tuple[object, ...]) -> None:
    """Set linear layers and tables. Any other parameter keeps what its constructor gave it."""
    steps: list[Any] = [init.fill, *(modifier.on_weight for modifier in modifiers_of(init))]
    with torch.random.fork_rng(devices=[]):
        for piece in parameter_slices(model):
            ordinary = isinstance(piece.module, (*LINEAR_LAYERS, nn.Embedding))
            if not ordinary or piece.role.keep_init or _was_filled(piece):
                continue
            if piece.name == "bias":
                piece.values.zero_()
            elif piece.name == "weight":
                torch.default_generator.manual_seed(seed_for(*key, *piece.key))
                weight = piece.as_weight(init.spec.vocab_size)
                for step in steps:
                    if (result := step(weight)) is not None and result is not weight.values:
                        raise GptlabError(
                            f"{step.__qualname__} must change weight.values in place."
                        )


def _was_filled(piece: ParameterSlice) -> bool:
    """torch's own init is random, so one value throughout, such as zero, is the author's wish."""
    if piece.values.numel() > 1:
        return torch.equal(*piece.values.aminmax())
    # A lone bias, as of a gate, shows it by lying outside the range that torch draws from.
    inputs = getattr(piece.module, "in_features", 0)
    return piece.name == "bias" and bool(piece.values.square().sum() * inputs > 1)
