"""Which keys each query sees: the causal mask, the position scheme's bias and modifiers' masks."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gptlab.model.context import Context
from gptlab.model.slots import Extras, Output

_SMALLEST_BAND, _MOST_BANDS = 32, 8


def attention_bias(q: Tensor, k: Tensor, context: Context, extras: Extras) -> Tensor | None:
    """Return what to add to the attention scores, with −∞ for each key that is hidden.

    None stands for the plain causal mask, which the fused kernel applies fastest by itself.
    """
    queries = context.positions
    keys = torch.arange(k.shape[-2], device=k.device)
    if context._modifiers.reach:  # the keys before these are out of reach, and have been dropped
        keys += queries[-1] + 1 - len(keys)
    bias = extras.take(context.position.bias(queries, keys))
    # The kernel aligns its mask to the first key, which is wrong for several tokens after a cache.
    if bias is None and 1 < q.shape[-2] < k.shape[-2]:
        bias = q.new_zeros(())
    if bias is None:
        return None
    return torch.where(keys <= queries[:, None], bias.to(q.dtype), -math.inf)


class MaskedPosition:
    """A position scheme whose `bias` also has the masks of some modifiers.

    Every attention must add that bias anyway, so the masks reach one that has never heard of them.
    """

    def __init__(self, context: Context, modifiers: Sequence[Any]) -> None:
        self._position, self._context, self._modifiers = context.position, context, modifiers

    def __getattr__(self, name: str) -> Any:
        return getattr(self._position, name)

    def bias(self, queries: Tensor, keys: Tensor) -> Any:
        """Return the position scheme's bias, with −∞ wherever a modifier hides a key."""
        bias = self._position.bias(queries, keys)
        for modifier in self._modifiers:
            context = (self._context,) if modifier._mask_takes_context else ()
            visible = modifier.on_mask(queries, keys, *context)
            if visible is None:
                continue
            if context and visible.ndim == 3:  # one for each sequence, which its heads share
                visible = visible[:, None]
            if bias is None:
                bias = torch.zeros(1, 1, 1, device=keys.device)
            if isinstance(bias, Output):
                bias = bias._replace(value=torch.where(visible, bias.value, -math.inf))
            else:
                bias = torch.where(visible, bias, -math.inf)
        return bias


def bands(length: int, reach: int | None) -> list[tuple[slice, slice]]:
    """Split a sequence's queries into bands, and return each with the keys that it can see.

    `reach` is how many of the latest keys a query can see, or None for all of them.
    """
    if reach is None:
        return [(slice(0, length), slice(0, length))]
    # Many small bands would cost more to launch than they save.
    size = max(reach, _SMALLEST_BAND, -(-length // _MOST_BANDS))
    ends = [(start, min(start + size, length)) for start in range(0, length, size)]
    return [(slice(start, end), slice(max(0, start - reach + 1), end)) for start, end in ends]


def keys_per_query(length: int, reach: int | None) -> float:
    """Return the mean number of scores that are computed for a query, masked ones included."""
    sizes = [(q.stop - q.start) * (k.stop - k.start) for q, k in bands(length, reach)]
    return float(sum(sizes) / length)


def attend_in_bands(
    attend: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, context: Context
) -> Any:
    """Call `attend` for one band of queries at a time, so that keys out of reach cost nothing."""
    all_bands = bands(q.shape[-2], context._modifiers.reach)
    is_decoding = q.shape[-2] != k.shape[-2]
    if len(all_bands) == 1 or is_decoding or context._modifiers.on_scores:
        return attend(q, k, v, context)
    extras, outputs = Extras(), []
    for queries, keys in all_bands:
        band = dataclasses.replace(context, positions=context.positions[queries])
        output = attend(q[..., queries, :], k[..., keys, :], v[..., keys, :], band)
        outputs.append(extras.take(output))
    return extras.attach(torch.cat(outputs, dim=-2))
