"""Carrying trained weights into another model, for --init-from.

Tensors are matched by their site: where their variant is in the model, and their name in it.
A variant that wraps another of its slot adds nothing to the site, so the inner one stays matched.

What has no match is left to the variants. One that has `start_from` is given the module that it
replaces, and a new modifier's `start_as_identity` is given the module that it is stacked on.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gptlab.config.schema import MODEL_SLOTS
from gptlab.model.gpt import GPT
from gptlab.model.modifier import Modifier, modifiers_of
from gptlab.model.roles import role_of, split_fused
from gptlab.support.console import note
from gptlab.support.errors import GptlabError, list_grouped


class _Entry(NamedTuple):
    """One saved tensor of a model, or one part of a fused layer's tensor."""

    site: str
    """The name by which it is matched, such as attn.0.q_norm.weight."""
    values: Tensor
    slot: str | None
    is_parameter: bool
    wrappers: int
    """How many variants of the same slot wrap the one that owns it."""


@torch.no_grad()
def transfer_weights(source: GPT, model: GPT) -> None:
    """Copy each weight of `source` that has a counterpart into `model`, and convert the rest.

    Print which were converted, which are new, and which were left behind.
    """
    unfilled, unused = _copy_matching(source, model)
    before = [_checksum(entry.values) for entry in unfilled]
    for _, convert in conversions(source, model):
        convert()
    converted: list[str] = []
    new: list[str] = []
    for entry, checksum in zip(unfilled, before, strict=True):
        (new if _checksum(entry.values) == checksum else converted).append(entry.site)
    # A dense layer's weight has gone into the parts of a fused one.
    used = {site.rpartition(".")[0] for site in converted}
    if converted:
        note(f"Set by their variants to suit --init-from: {list_grouped(converted)}.")
    if new:
        note(f"Not in --init-from, so newly initialised: {list_grouped(new)}.")
    if left := [site for site in unused if site not in used]:
        note(f"In --init-from, but not in this model: {list_grouped(left)}.")


def _checksum(values: Tensor) -> float:
    return float(values.abs().sum(dtype=torch.float64))


def _copy_matching(source: GPT, model: GPT) -> tuple[list[_Entry], list[str]]:
    """Copy the tensors whose site and shape match. Return the model's others, and the source's."""
    trained: dict[str, list[Tensor]] = {}
    for entry in _entries(source, {}):
        trained.setdefault(entry.site, []).append(entry.values)
    unfilled = []
    for entry in _entries(model, _renamed_parts(model, source)):
        site, values, slot, is_parameter, _ = entry
        old = trained[site].pop(0) if trained.get(site) else None
        if old is not None and is_parameter and slot == "pos" and old.ndim and values.ndim:
            old = old[: len(values)]  # a shorter context
        if old is not None and old.shape == values.shape:
            values.copy_(old)
        elif old is not None and is_parameter and slot in (None, "pos", "embed", "lm_head"):
            raise GptlabError(
                f"--init-from has {list(old.shape)} for {site}, and this model needs "
                f"{list(values.shape)}. Keep its vocabulary, and pass at most its --context."
            )
        else:
            unfilled.append(entry)
    return unfilled, [site for site, tensors in trained.items() if tensors]


def conversions(source: GPT, model: GPT) -> list[tuple[str, Callable[[], object]]]:
    """Return the hook to call for each of the model's variants that `source` lacks, by its flag.

    A variant counts as lacking if its weights have other shapes. Modifiers come last.
    """
    trained: dict[str, list[nn.Module]] = {}
    for module, path, _, _ in _walk_sites(source, {}):
        if role_of(module).variant:
            trained.setdefault(path, []).append(module)
    replacing, modifying = [], []
    for module, path, _, _ in _walk_sites(model, _renamed_parts(model, source)):
        role, found = role_of(module), trained.get(path, [])
        start_from = getattr(module, "start_from", None) if role.slot else None
        if start_from and found and not any(_is_alike(module, each) for each in found):
            replacing.append((role.variant, partial(start_from, found[-1])))  # the innermost
        for name, child in module.named_children():
            if not isinstance(child, Modifier) or f"{path}{name}." in trained:
                continue
            if type(child).start_as_identity is not Modifier.start_as_identity:
                modifying.append((role_of(child).variant, partial(child.start_as_identity, module)))
    return [*replacing, *modifying]


def _is_alike(one: nn.Module, other: nn.Module) -> bool:
    """Return whether two modules are one variant with equal shapes, apart from their modifiers."""

    def shapes(module: nn.Module) -> list[torch.Size]:
        added = {weight for each in modifiers_of(module) for weight in each.parameters()}
        return [weight.shape for weight in module.parameters() if weight not in added]

    return role_of(one).variant == role_of(other).variant and shapes(one) == shapes(other)


def _walk_sites(
    module: nn.Module,
    names: Mapping[nn.Module, str],
    prefix: str = "",
    path: str = "",
    slot: str | None = None,
    wrappers: int = 0,
) -> Iterator[tuple[nn.Module, str, str | None, int]]:
    """Yield (module, site, slot, number of wrapping variants) for `module` and all inside it.

    `names` gives some modules another site than their path would.
    """
    yield module, prefix + path, slot, wrappers
    for name, child in module.named_children():
        child_slot = role_of(child).slot
        if child_slot is None:
            yield from _walk_sites(child, names, prefix, f"{path}{name}.", slot, wrappers)
        elif child_slot == slot:
            yield from _walk_sites(child, names, prefix, "", slot, wrappers + 1)
        else:
            yield from _walk_sites(
                child, names, names.get(child, f"{prefix}{path}{name}."), "", child_slot
            )


def _entries(model: GPT, names: Mapping[nn.Module, str]) -> list[_Entry]:
    """List the tensors in the model's state dict by site, with fused layers split into parts.

    Where a wrapper and the variant inside it use the same site, the inner one comes first.
    """
    unseen = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    entries = []
    for module, path, slot, wrappers in _walk_sites(model, names):
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, tensor in tensors:
            if id(tensor) not in unseen:  # it is not saved, or is tied to an earlier one
                continue
            unseen.remove(id(tensor))
            for part, values in split_fused(module, tensor).items():
                site = _site(f"{path}{name}.{part}")
                entries.append(
                    _Entry(site, values, slot, isinstance(tensor, nn.Parameter), wrappers)
                )
    return sorted(entries, key=lambda entry: -entry.wrappers)


def _site(path: str) -> str:
    """Return a path as a site: blocks.0.attn.out gives attn.0.out."""
    return re.sub(r"^blocks\.(\d+)\.(\w+)", r"\2.\1", path.rstrip("."))


def _renamed_parts(model: GPT, source: GPT) -> dict[nn.Module, str]:
    """Map the model's block parts to their sites in `source`, where the two use other names.

    If two blocks have, say, equally many norms but no name in common, the norms are paired in
    order.
    """
    names: dict[nn.Module, str] = {}
    for (layer, block), slot in itertools.product(enumerate(model.blocks), MODEL_SLOTS):
        ours = dict(_variants_in_block(block, slot))
        theirs = dict(_variants_in_block(source.blocks[layer], slot))
        if len(ours) == len(theirs) and not ours.keys() & theirs.keys():
            names |= zip(ours.values(), (f"blocks.{layer}.{name}" for name in theirs), strict=True)
    return names


def _variants_in_block(
    block: nn.Module, slot: str, path: str = ""
) -> Iterator[tuple[str, nn.Module]]:
    """Yield the path and module of each variant of `slot` that belongs directly to `block`."""
    for name, child in block.named_children():
        child_slot = role_of(child).slot
        if child_slot == slot != "block":
            yield f"{path}{name}.", child
        elif child_slot in (None, "block"):
            yield from _variants_in_block(child, slot, "" if child_slot else f"{path}{name}.")
