"""Putting modifiers on a module, whoever wrote it.

The module keeps its class and its weights' names. Its `forward` is wrapped, and an attention is
handed a context that carries the modifiers to the steps inside.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gptlab.model import fast
from gptlab.model.attention import Attention
from gptlab.model.context import Context
from gptlab.model.modifier import Modifier
from gptlab.model.slots import Extras, Output

Method = Callable[..., Any]


def stack(module: nn.Module, slot: str, named: Mapping[str, Modifier]) -> None:
    for name, modifier in named.items():
        while hasattr(module, f"with_{name}"):  # from a stack that its builder has built
            name += "_again"
        module.add_module(f"with_{name}", modifier)
    modifiers = tuple(named.values())
    steps = {step for modifier in modifiers for step in modifier._steps}
    forward: Method = module.forward
    if slot == "attn":
        forward = partial(_attention, forward, modifiers, _prepare(module, modifiers, steps))
    elif not steps & {"on_input", "on_output"}:
        return
    elif slot == "ffn" and not getattr(module, "_wants_context", False):
        forward = partial(_without_context, forward)
    vars(module).update(forward=partial(_around, forward, modifiers), _is_wrapped=True)
    vars(module).update({"_wants_context": True} if slot == "ffn" else {})


def _around(
    forward: Method, modifiers: Sequence[Modifier], x: Tensor, *rest: Any, **named: Any
) -> Output[Tensor]:
    extras, context = Extras(), rest[0] if rest else named.get("context")
    for modifier in modifiers:
        x = extras.take(modifier.on_input(x, context))
    y = extras.take(forward(x, *rest, **named))
    for modifier in modifiers:
        y = extras.take(modifier.on_output(y, x, context))
    return extras.attach(y)


def _without_context(forward: Method, x: Tensor, context: Context | None = None) -> Any:
    return forward(x)


def _prepare(module: nn.Module, modifiers: Sequence[Modifier], steps: set[str]) -> int | None:
    """Give each `Attention` in it bands and `on_heads`. Returns the reach that they can use."""
    inner = [each for each in module.modules() if isinstance(each, Attention)]
    reach = min((modifier.reach for modifier in modifiers if modifier.reach), default=None)
    # Another's `attend` may count on having every key since the first.
    is_foreign = any(_overrides(each, "attend", "remember_and_attend") for each in inner)
    for each in inner if "on_heads" in steps or (reach and not is_foreign) else ():
        # Around the method, since a subclass may call it from a `forward` of its own.
        name = "remember_and_attend" if _overrides(each, "remember_and_attend") else "attend"
        vars(each).setdefault(name, partial(_bands_then_heads, getattr(each, name)))
    if is_foreign:
        return None
    for each in inner:
        each._band = None if "on_scores" in steps else _least(each._band, reach)
    return reach


def _overrides(attention: Attention, *names: str) -> bool:
    return any(getattr(type(attention), name) is not getattr(Attention, name) for name in names)


def _least(one: int | None, other: int | None) -> int | None:
    return min(one, other) if one and other else one or other


def _attention(
    forward: Method, modifiers: Sequence[Modifier], reach: int | None, x: Tensor, context: Context
) -> Any:
    masking = [modifier for modifier in modifiers if "on_mask" in modifier._steps]
    changes: dict[str, Any] = {
        "position": _Masked(context.position, masking) if masking else context.position,
        "_modifiers": (*((modifier, x) for modifier in modifiers), *context._modifiers),
        "_reach": _least(context._reach, reach),
    }
    return forward(x, dataclasses.replace(context, **changes))


def _bands_then_heads(
    attend: Method, q: Tensor, k: Tensor, v: Tensor, context: Context
) -> Output[Tensor]:
    extras = Extras()
    y = extras.take(_in_bands(attend, q, k, v, context))
    for modifier, x in context._modifiers:
        y = extras.take(modifier.on_heads(y, x, context))
    return extras.attach(y)


def _in_bands(attend: Method, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Any:
    """Run by run, as when decoding, so that neither scores nor masks fill the whole square."""
    bands = fast.bands(q.shape[-2], context._reach)
    is_scored = any("on_scores" in modifier._steps for modifier, _ in context._modifiers)
    if len(bands) == 1 or is_scored or q.shape[-2] != k.shape[-2]:
        return attend(q, k, v, context)
    extras, parts = Extras(), []
    for own, seen in bands:
        band = dataclasses.replace(context, positions=context.positions[own])
        parts.append(extras.take(attend(q[..., own, :], k[..., seen, :], v[..., seen, :], band)))
    return extras.attach(torch.cat(parts, dim=-2))


class _Masked:
    """Masks travel in the position scheme's bias, which every attention must add anyway."""

    def __init__(self, position: Any, modifiers: Sequence[Modifier]) -> None:
        self._position, self._modifiers = position, modifiers

    def __getattr__(self, name: str) -> Any:
        return getattr(self._position, name)

    def bias(self, queries: Tensor, keys: Tensor) -> Any:
        bias = self._position.bias(queries, keys)
        for modifier in self._modifiers:
            if (seen := modifier.on_mask(queries, keys)) is not None:
                own = torch.zeros(1, 1, 1, device=keys.device) if bias is None else bias
                if isinstance(own, Output):
                    bias = own._replace(value=torch.where(seen, own.value, -math.inf))
                else:
                    bias = torch.where(seen, own, -math.inf)
        return bias
