"""What a layer may declare, and the walk that gives every module its role."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn

M = TypeVar("M", bound=nn.Module)

LINEAR_LAYERS = (nn.Linear, nn.Conv1d)
"""Layers whose weight multiplies every token once."""

_FIXED_PATHS = {"embed": ".embedding", "lm_head": ".head"}
"""Paths key the initial weights, so these two stay as stored runs had them."""


@dataclass(frozen=True)
class Role:
    writes_residual: bool = False
    keep_init: bool = False
    usage: float = 1.0
    slot: str | None = None
    """With `layer`, set on each module that a slot's builder returned."""
    layer: int | None = None
    variant: str = ""
    """The flag that chose it, on those modules and on modifiers."""


def declare(
    layer: M,
    *,
    writes_residual: bool | None = None,
    keep_init: bool | None = None,
    usage: float | None = None,
) -> M:
    """State what cannot be told from a layer's type, and return the layer.

    writes_residual: its output joins the residual stream, so it starts smaller.
    keep_init: the values that it has now are its initial ones.
    usage: how often a token passes through it, such as 2/8 for one of 8 experts with 2 chosen.
    """
    given = {"writes_residual": writes_residual, "keep_init": keep_init, "usage": usage}
    return set_role(layer, **{name: value for name, value in given.items() if value is not None})


def set_role(layer: M, /, **fields: Any) -> M:
    vars(layer)["_gptlab_role"] = dataclasses.replace(role_of(layer), **fields)
    return layer


def role_of(layer: nn.Module) -> Role:
    role: Role = vars(layer).get("_gptlab_role", Role())
    return role


def walk_modules(
    module: nn.Module, path: str = "", outer: Role = Role()
) -> Iterator[tuple[str, nn.Module, Role]]:
    """Every module with the role that it has or inherits, and its path within its slot.

    Paths restart at each slot, so wrapping an attention does not rename the layers inside it.
    A module that several layers share comes once for each.
    """
    own = role_of(module)
    home = own if own.slot else outer
    role = Role(
        own.writes_residual or outer.writes_residual,
        own.keep_init or outer.keep_init,
        own.usage * outer.usage,
        home.slot,
        home.layer,
        own.variant or outer.variant,
    )
    path = _FIXED_PATHS.get(own.slot, f"{own.slot}.{own.layer}") if own.slot else path
    yield path, module, role
    children = dict(module.named_children())
    if isinstance(module, nn.ModuleList) and any(role_of(c).slot for c in children.values()):
        children = {str(index): child for index, child in enumerate(module) if child is not None}
    for name, child in children.items():
        yield from walk_modules(child, f"{path}.{name}", role)
