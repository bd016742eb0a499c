"""What a model costs: parameters, FLOPs and KV cache."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from gptlab.model.cache import Cache
from gptlab.model.gpt import GPT
from gptlab.model.modifier import modifiers_of
from gptlab.model.roles import LINEAR_LAYERS, Role, parameter_slices, role_of, walk_modules
from gptlab.model.slots import Spec
from gptlab.support.console import format_count


@dataclass(frozen=True)
class Cost:
    """A model's size, and its compute for each token that it trains on."""

    params: int
    """The parameters, apart from those that a variant itself has frozen, such as its teacher's."""
    active_params: int
    """The parameters that one token uses, which in an MoE is not all of them."""
    flops_per_token: int
    """FLOPs in matrix products, in the forward and the backward pass."""
    trainable_params: int
    """The parameters that neither --freeze nor an adapter keeps from training."""


def describe_size(cost: Cost) -> str:
    """Return a model's size as text, such as "124M parameters (1.2M trainable)"."""
    is_whole = cost.trainable_params == cost.params
    trainable = "" if is_whole else f" ({format_count(cost.trainable_params)} trainable)"
    return f"{format_count(cost.params)} parameters{trainable}"


def cost_of(model: GPT) -> Cost:
    """Count the model's parameters and its training FLOPs per token."""
    pieces = [piece for piece in parameter_slices(model) if not piece.is_frozen]
    return Cost(
        params=sum(piece.values.numel() for piece in pieces),
        active_params=round(sum(p.values.numel() * min(p.role.usage, 1) for p in pieces)),
        flops_per_token=training_flops(model, model.spec.context),
        trainable_params=sum(piece.values.numel() for piece in pieces if piece.is_trainable),
    )


def training_flops(model: GPT, length: int) -> int:
    """Return the FLOPs of training on one token, in sequences of `length` tokens."""
    spec, forward_only = dataclasses.replace(model.spec, context=length), _forward_only(model)
    return round(
        sum(
            flops * (1 if module in forward_only else _passes(module, role))
            for module, role, flops in _flops_by_module(model, spec)
        )
    )


def _forward_only(model: GPT) -> set[nn.Module]:
    """Return the modules of the blocks before the first trainable weight, where backward stops."""

    def is_frozen(*parts: nn.Module) -> bool:
        """Return whether none of the parts has a weight that trains."""
        return not any(weight.requires_grad for part in parts for weight in part.parameters())

    if not is_frozen(model.embedding, model.position, model.stack):
        return set()
    return {
        each for block in itertools.takewhile(is_frozen, model.blocks) for each in block.modules()
    }


def forward_flops(model: GPT) -> float:
    """Return the FLOPs of one token's forward pass in training."""
    return sum(flops for _, _, flops in _flops_by_module(model, model.spec))


def _flops_by_module(model: GPT, spec: Spec) -> Iterator[tuple[nn.Module, Role, float]]:
    """Yield each module with its role and its own forward FLOPs per token, as often as it runs."""
    head_passes = sum(modifier.head_passes for modifier in modifiers_of(model.loss))
    for root, times in ((model, 1), (model.head, head_passes)):
        for _, module, role in walk_modules(root):
            yield module, role, times * role.usage * _own_flops(module, spec)


def _passes(module: nn.Module, role: Role) -> int:
    """Return what training costs in a module, as a multiple of its forward pass.

    The backward pass costs one for the gradient of the weights, and one for that of the input.
    """
    is_linear = isinstance(module, LINEAR_LAYERS)
    weights = list(module.parameters(recurse=not is_linear))
    if not weights or any(weight.requires_grad for weight in weights):
        return 3
    # A teacher, or anything else that reads only the token ids, has no backward pass.
    if role_of(module).is_borrowed or role.slot in ("embed", "loss"):
        return 1
    return 2 if is_linear else 3


def _flops(root: nn.Module, spec: Spec) -> float:
    """Return the forward FLOPs per token of `root` and all its submodules."""
    return sum(role.usage * _own_flops(module, spec) for _, module, role in walk_modules(root))


def _own_flops(module: nn.Module, spec: Spec) -> float:
    """Return the forward FLOPs per token of `module` itself, without its submodules."""
    if declared := getattr(module, "own_flops", None):
        return float(declared(spec.context))
    if isinstance(module, LINEAR_LAYERS):
        return 0 if module.weight is None else 2 * module.weight.numel()  # --linear may replace it
    if role_of(module).slot != "attn":
        return 0
    _, *descendants = module.modules()
    if any(hasattr(inner, "own_flops") or role_of(inner).slot == "attn" for inner in descendants):
        return 0  # it wraps an attention, which is counted by itself
    return 4 * spec.context * spec.width  # an attention written from scratch


def representative_layers(model: GPT) -> dict[int, int]:
    """Group identical layers, and map the first layer of each group to the group's size.

    A model on the meta device is enough.
    """
    layers: dict[object, list[int]] = {}
    for layer, block in enumerate(model.blocks):
        parts = [
            (type(module), *(weight.shape for weight in module.parameters(recurse=False)))
            for module in block.modules()
        ]
        # A block may open or close something, such as a wider stream, that its shapes do not show.
        is_end = layer == 0, layer == len(model.blocks) - 1
        layers.setdefault((*parts, _flops(block, model.spec), is_end), []).append(layer)
    return {alike[0]: len(alike) for alike in layers.values()}


def count_params(model: GPT, layers: Collection[int] | None) -> int:
    """Count the parameters, frozen or not, outside the blocks and in `layers`, or all if None."""
    kept = {model.spec.layers, *(range(model.spec.layers) if layers is None else layers)}
    return sum(
        piece.values.numel() for piece in parameter_slices(model) if piece.role.layer in kept
    )


@torch.no_grad()
def kv_bytes_per_token(model: GPT, counts: Mapping[int, int] | None = None) -> int:
    """Return the size of the KV cache at full context, in bytes per token.

    It is measured by running a token, so it is right whatever a layer keeps. If the model was built
    with only its `representative_layers`, pass those as `counts`.
    """
    cache, context = Cache(capacity=1), model.spec.context
    model.eval().features(torch.zeros(1, 1, dtype=torch.long, device=model.device), cache)
    by_layer = cache.bytes_at(context)
    total = by_layer.total() + sum(by_layer[layer] * (n - 1) for layer, n in (counts or {}).items())
    return -(-total // context)
