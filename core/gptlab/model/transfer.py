"""Carrying trained weights into another model, for --init-from.

Tensors are matched by their site: where their variant stands in the model, and their name in it.
A variant that wraps another of its slot adds nothing to the site, so the inner one stays matched.
"""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from gptlab.config.schema import MODEL_SLOTS
from gptlab.model.gpt import GPT
from gptlab.model.roles import role_of, split_fused
from gptlab.support.console import note
from gptlab.support.errors import GptlabError, list_grouped


class _Held(NamedTuple):
    site: str
    """Such as attn.0.q_norm.weight."""
    values: Tensor
    slot: str | None
    is_parameter: bool
    wrappers: int


def copy_weights(source: GPT, model: GPT) -> None:
    trained: dict[str, list[Tensor]] = {}
    for held in _tensors(source, {}):
        trained.setdefault(held.site, []).append(held.values)
    fresh = []
    for site, values, slot, is_parameter, _ in _tensors(model, _other_names(model, source)):
        old = trained[site].pop(0) if trained.get(site) else None
        if old is not None and is_parameter and slot == "pos" and old.ndim and values.ndim:
            old = old[: len(values)]  # a shorter context
        if old is not None and old.shape == values.shape:
            values.copy_(old)
        elif old is not None and is_parameter and slot in (None, "pos", "embed", "lm_head"):
            raise GptlabError(
                f"--init-from has {list(old.shape)} for {site}, and this model needs "
                f"{list(values.shape)}. Keep its vocabulary and at most its --context."
            )
        else:
            fresh.append(site)
    if fresh:
        note(f"Not in --init-from, so newly initialised: {list_grouped(fresh)}.")
    if unused := [site for site, left in trained.items() if left]:
        note(f"In --init-from, but not in this model: {list_grouped(unused)}.")


def _modules(
    module: nn.Module,
    names: Mapping[nn.Module, str],
    home: str = "",
    path: str = "",
    slot: str | None = None,
    wrappers: int = 0,
) -> Iterator[tuple[nn.Module, str, str | None, int]]:
    """Each with its site, its slot, and how many variants of that slot wrap its own."""
    yield module, home + path, slot, wrappers
    for name, child in module.named_children():
        own = role_of(child).slot
        if own is None:
            yield from _modules(child, names, home, f"{path}{name}.", slot, wrappers)
        elif own == slot:
            yield from _modules(child, names, home, "", slot, wrappers + 1)
        else:
            yield from _modules(child, names, names.get(child, f"{home}{path}{name}."), "", own)


def _tensors(model: GPT, names: Mapping[nn.Module, str]) -> list[_Held]:
    """Those that are stored, a fused layer's in parts. The innermost has first claim to a site."""
    left = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    found = []
    for module, path, slot, wrappers in _modules(model, names):
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, tensor in (pair for pair in own if id(pair[1]) in left):
            left.remove(id(tensor))  # a tied one stands once
            for part, values in split_fused(module, tensor).items():
                site = re.sub(
                    r"^blocks\.(\d+)\.(\w+)", r"\2.\1", f"{path}{name}.{part}".rstrip(".")
                )
                found.append(_Held(site, values, slot, isinstance(tensor, nn.Parameter), wrappers))
    return sorted(found, key=lambda held: -held.wrappers)


def _other_names(model: GPT, source: GPT) -> dict[nn.Module, str]:
    """A block with as many norms, say, but its own names for them all, has them in order."""
    names: dict[nn.Module, str] = {}
    for (layer, block), slot in itertools.product(enumerate(model.blocks), MODEL_SLOTS):
        ours, theirs = dict(_parts(block, slot)), dict(_parts(source.blocks[layer], slot))
        if len(ours) == len(theirs) and not ours.keys() & theirs.keys():
            names |= zip(ours.values(), (f"blocks.{layer}.{name}" for name in theirs), strict=True)
    return names


def _parts(block: nn.Module, slot: str, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The variants of `slot` that a block holds itself."""
    for name, child in block.named_children():
        own = role_of(child).slot
        if own == slot != "block":
            yield f"{path}{name}.", child
        elif own in (None, "block"):
            yield from _parts(child, slot, "" if own else f"{path}{name}.")
