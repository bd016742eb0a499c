"""Rotary positions: order enters as a rotation of queries and keys."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gptlab import GptlabError, Position, Spec, Variant, hookimpl, option


@dataclass(frozen=True)
class Options:
    theta: float = option(10_000.0, "Base of the rotation's wavelengths.", above=0)


class Rotary(Position):
    """Turns pair (i, i + size/2) by position · θ^(−2i/size). Su et al., arXiv 2104.09864."""

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__(spec)
        if spec.head_size % 2:
            raise GptlabError(
                f"--pos rope turns pairs, so the head size must be even, but --width {spec.width} "
                f"over --heads {spec.heads} is {spec.head_size}. Change one of them."
            )
        half = options.theta ** (-torch.arange(0, spec.head_size, 2) / spec.head_size)
        # The sign gives each pair its −sin and +sin, and leaves its cosines alone.
        self.frequencies = torch.nn.Buffer(torch.cat((-half, half)), persistent=False)

    def transform(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Rotate the queries and keys by the angles of their positions."""
        angles = positions[:, None].float() * self.frequencies  # bf16 cannot tell 256 from 257
        cos, sin = angles.cos(), angles.sin()
        rotate = _Rotation.apply if q.requires_grad else _rotate
        return rotate(q, cos, sin), rotate(k, cos, sin)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each pair of channels (i, i + size/2). `sin` is negated in its first half."""
    partner = x.float().roll(x.shape[-1] // 2, dims=-1)
    return partner.mul_(sin).addcmul_(x, cos).to(x.dtype)


class _Rotation(torch.autograd.Function):
    """`_rotate` with the inverse rotation as its gradient, in half the passes of autograd's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, -sin), None, None


@hookimpl
def gptlab_variants() -> list[Variant]:
    return [Variant("pos", "rope", Rotary, Options)]
