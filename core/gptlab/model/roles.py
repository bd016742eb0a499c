"""What each layer and parameter is for. Init, weight decay and FLOP counts go by these roles.

A role comes from a layer's type or from `declare`, and never from a parameter's name.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import torch.nn.functional as F
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)
WeightRole = Literal["table", "hidden", "residual", "head", "other"]
SliceKey = tuple[str, int]

LINEAR_LAYERS = (nn.Linear, nn.Conv1d)
"""Layers whose weight multiplies every token once."""

_FIXED_PATHS = {"embed": ".embedding", "lm_head": ".head"}
"""A path seeds a weight's initial values, so changing these two would change every run."""


class FusedLinear(nn.Linear):
    """Several linear layers stored and computed as one. Init and optimizers treat each apart."""

    is_plain = True
    """False if --linear has changed the layer, so that `weight` no longer says what it computes."""

    def __init__(self, in_features: int, parts: Mapping[str, int], bias: bool = True) -> None:
        super().__init__(in_features, sum(parts.values()), bias)
        self.parts = dict(parts)

    def split(self, output: Tensor) -> tuple[Tensor, ...]:
        """Split this layer's output into the outputs of its parts."""
        return output.split_with_sizes(list(self.parts.values()), dim=-1)

    def forward_parts(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Apply each part to an input of its own, as experts are."""
        sizes = list(self.parts.values())
        biases = [None] * len(sizes) if self.bias is None else self.bias.split(sizes)
        return [*map(F.linear, inputs, self.weight.split(sizes), biases)]


@dataclass(frozen=True)
class Role:
    """What is known about a module besides its type. `declare` explains the first three fields."""

    writes_residual: bool = False
    keep_init: bool = False
    usage: float = 1.0
    slot: str | None = None
    """With `layer`, set on each module that a slot's builder returned."""
    layer: int | None = None
    variant: str = ""
    """The flag that chose it, such as `--ffn moe`, on those modules and on modifiers."""
    is_borrowed: bool = False
    """Whether it belongs to a trained model that was loaded, such as a plugin's teacher."""
    frozen_by_run: tuple[str, ...] = ()
    """The names of its parameters that --freeze or an adapter keeps from training."""


def declare(
    layer: M,
    *,
    writes_residual: bool | None = None,
    keep_init: bool | None = None,
    usage: float | None = None,
) -> M:
    """Record facts about a layer that its type does not show, and return the layer.

    writes_residual: its output is added to the residual stream, so it is initialised smaller.
    keep_init: the values that it has now are its initial ones.
    usage: how often a token passes through it, such as 2/8 for one of 8 experts with 2 chosen.
    """
    given = {"writes_residual": writes_residual, "keep_init": keep_init, "usage": usage}
    return set_role(layer, **{name: value for name, value in given.items() if value is not None})


def set_role(layer: M, /, **fields: Any) -> M:
    """Set some fields of the layer's `Role`, and return the layer."""
    vars(layer)["_gptlab_role"] = dataclasses.replace(role_of(layer), **fields)
    return layer


def mark_borrowed(model: nn.Module) -> None:
    """Take a loaded model's parts out of their slots, so that another model can hold them.

    Otherwise a teacher's first attention would pass for that of its student.
    """
    for module in model.modules():
        set_role(module, slot=None, layer=None, variant="", is_borrowed=True)


def role_of(layer: nn.Module) -> Role:
    """Return the `Role` that was set on this very module, ignoring what its parents have."""
    role: Role = vars(layer).get("_gptlab_role", Role())
    return role


def walk_modules(
    module: nn.Module, path: str = "", parent: Role = Role()
) -> Iterator[tuple[str, nn.Module, Role]]:
    """Yield every module under this one, with its path and the role that it has or inherits.

    Paths restart at each slot, so wrapping an attention does not rename the layers inside it.
    A module that several layers share is yielded once for each.
    """
    own = role_of(module)
    if own.slot == "linear":  # what was declared of the layer's matrix need not hold for these
        parent = Role(usage=parent.usage)
    nearest_slot = own if own.slot else parent
    role = Role(
        own.writes_residual or parent.writes_residual,
        own.keep_init or parent.keep_init,
        own.usage * parent.usage,
        nearest_slot.slot,
        nearest_slot.layer,
        own.variant or parent.variant,
    )
    if own.slot:
        path = _FIXED_PATHS.get(own.slot, f"{own.slot}.{own.layer}")
    yield path, module, role
    children = dict(module.named_children())  # which leaves out repeats
    if isinstance(module, nn.ModuleList) and any(role_of(c).slot for c in children.values()):
        children = {str(index): child for index, child in enumerate(module) if child is not None}
    for name, child in children.items():
        yield from walk_modules(child, f"{path}.{name}", role)


@dataclass(frozen=True)
class Weight:
    """What an init gets to know about one tensor."""

    values: Tensor
    """(outputs, inputs) for a linear layer, and (entries, width) for an embedding."""
    role: WeightRole
    """`table` is an embedding, a tied head included. `residual` layers write to the stream."""
    slot: str | None
    layer: int | None
    part: str
    """Which part of a fused layer it is, such as q."""


class ParameterSlice(NamedTuple):
    """A parameter, or one part of a fused one."""

    key: SliceKey
    """Its path, and how many slices have had that path so far. It seeds the initial values."""
    values: Tensor
    name: str
    part: str
    module: nn.Module
    role: Role

    @property
    def is_frozen(self) -> bool:
        """Whether its own variant has frozen it, as a teacher is. It is then no model parameter."""
        return not (self.is_trainable or self.name in role_of(self.module).frozen_by_run)

    @property
    def is_trainable(self) -> bool:
        return bool(getattr(self.module, self.name).requires_grad)

    @property
    def is_standard(self) -> bool:
        """Whether it belongs to a linear layer or an embedding."""
        return isinstance(self.module, (*LINEAR_LAYERS, nn.Embedding))

    def as_weight(self, vocab_size: int) -> Weight:
        """Describe this slice for an `Init`, with its role in one word."""
        kind: WeightRole
        if self.name != "weight" or not self.is_standard:
            kind = "other"
        elif self.role.writes_residual:
            kind = "residual"
        elif isinstance(self.module, nn.Embedding):
            kind = "table"
        elif is_head(self.module, self.role, vocab_size):
            kind = "head"
        else:
            kind = "hidden"
        return Weight(self.values, kind, self.role.slot, self.role.layer, self.part)


def is_head(module: nn.Module, role: Role, vocab_size: int) -> bool:
    """Return whether `module` is an output layer: one that projects to the vocabulary."""
    return role.slot in ("lm_head", "loss") and getattr(module, "out_features", 0) == vocab_size


def split_fused(module: nn.Module, tensor: Tensor) -> dict[str, Tensor]:
    """Return views of a `FusedLinear`'s parameter by part, or any other tensor whole, under ""."""
    if not (isinstance(module, FusedLinear) and isinstance(tensor, nn.Parameter)):
        return {"": tensor.detach()}
    return dict(zip(module.parts, tensor.detach().split([*module.parts.values()]), strict=True))


def parameter_slices(model: nn.Module) -> Iterator[ParameterSlice]:
    """Yield each of the model's parameters once, with a fused one split into its parts."""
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
