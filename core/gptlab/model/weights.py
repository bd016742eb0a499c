"""A model's tensors one by one, each with the role that its init and its rate go by."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor, nn

from gptlab.model.layers import FusedLinear
from gptlab.model.roles import LINEAR_LAYERS, Role, walk_modules


@dataclass(frozen=True)
class Weight:
    """What an init is told about one tensor."""

    values: Tensor
    """(outputs, inputs) for a linear layer, and (entries, width) for a table."""
    role: Literal["table", "hidden", "residual", "head", "other"]
    """`residual` layers write to the stream. A tied head is the token table."""
    slot: str | None
    layer: int | None
    part: str
    """Of a fused layer, such as q."""


class ParameterSlice(NamedTuple):
    """A parameter, or one part of a fused one."""

    key: tuple[str, int]
    values: Tensor
    name: str
    part: str
    module: nn.Module
    role: Role

    def as_weight(self, vocab_size: int) -> Weight:
        kind: Literal["table", "hidden", "residual", "head", "other"]
        if self.name != "weight" or not isinstance(self.module, (*LINEAR_LAYERS, nn.Embedding)):
            kind = "other"
        elif self.role.writes_residual:
            kind = "residual"
        elif isinstance(self.module, nn.Embedding):
            kind = "table"
        else:
            kind = "head" if is_head(self.module, self.role, vocab_size) else "hidden"
        return Weight(self.values, kind, self.role.slot, self.role.layer, self.part)


def is_head(module: nn.Module, role: Role, vocab_size: int) -> bool:
    return role.slot in ("lm_head", "loss") and getattr(module, "out_features", 0) == vocab_size


def split_fused(module: nn.Module, tensor: Tensor) -> dict[str, Tensor]:
    if not (isinstance(module, FusedLinear) and isinstance(tensor, nn.Parameter)):
        return {"": tensor.detach()}
    return dict(zip(module.parts, tensor.detach().split([*module.parts.values()]), strict=True))


def parameter_slices(model: nn.Module) -> Iterator[ParameterSlice]:
    seen: set[nn.Parameter] = set()
    uses: Counter[str] = Counter()
    for path, module, role in walk_modules(model):
        for name, parameter in module.named_parameters(recurse=False):
            if parameter in seen:
                continue
            seen.add(parameter)
            for part, values in split_fused(module, parameter).items():
                key = f"{path}.{name}.{part}"
                uses[key] += 1
                yield ParameterSlice((key, uses[key]), values, name, part, module, role)
