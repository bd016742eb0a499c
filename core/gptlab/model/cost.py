"""What a model costs: parameters, FLOPs and cache."""

from dataclasses import dataclass

import torch
from torch import nn

from gptlab.model.attention import Cache
from gptlab.model.build import pieces
from gptlab.model.gpt import GPT
from gptlab.model.slots import WEIGHTED, Spec, role_of, walk


@dataclass(frozen=True)
class Cost:
    params: int
    active_params: int
    """Those that one token uses."""
    flops_per_token: int
    """Matrix products of training: the forward pass, and twice that for the backward pass."""


def cost_of(model: GPT) -> Cost:
    sizes = [(piece.values.numel(), piece.role.usage) for piece in pieces(model)]
    forward = sum(role.usage * _own_flops(module, model.spec) for _, module, role in walk(model))
    return Cost(
        params=sum(size for size, _ in sizes),
        active_params=round(sum(size * usage for size, usage in sizes)),
        flops_per_token=round(3 * forward),
    )


def _own_flops(module: nn.Module, spec: Spec) -> float:
    if declared := getattr(module, "own_flops", None):
        return float(declared(spec.context))
    if isinstance(module, WEIGHTED):
        return 2 * module.weight.numel()
    if role_of(module).slot == "attn" and not any(
        hasattr(inner, "own_flops") or role_of(inner).slot == "attn"
        for inner in list(module.modules())[1:]
    ):
        return 4 * spec.context * spec.width  # an attention written from scratch
    return 0


@torch.no_grad()
def kv_bytes_per_token(model: GPT) -> int:
    """Measured by running one token, so it is right whatever an attention chooses to keep."""
    cache = Cache(capacity=1)
    model.eval().features(torch.zeros(1, 1, dtype=torch.long, device=model.device), cache)
    return cache.bytes_per_position
