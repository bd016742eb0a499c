"""Running the blocks: plainly, with a KV cache, or under activation checkpointing."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

from gptlab.model.context import Context
from gptlab.model.slots import Extras


@dataclass(frozen=True)
class Branch:
    """A block's attention or its feed-forward network, as a function of the normalised stream."""

    name: Literal["attn", "ffn"]
    context: Context
    _function: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor) -> Tensor:
        return self._function(x)


def expand_stream(blocks: nn.ModuleList, x: Tensor) -> Tensor:
    """Return the embeddings as the first block takes them. GPT-2's takes them as they are."""
    expand = getattr(blocks[0], "expand_stream", None)
    return expand(x) if expand else x


def reduce_stream(blocks: nn.ModuleList, x: Tensor) -> Tensor:
    """Return the last block's output as (batch, time, width), which in GPT-2 it already is."""
    reduce = getattr(blocks[-1], "reduce_stream", None)
    return reduce(x) if reduce else x


def layer_functions(
    blocks: nn.ModuleList, context: Context, extras: Extras, recompute: bool
) -> list[Callable[[Tensor], Tensor]]:
    """Return, for each layer, a function that runs its block on the residual stream.

    The blocks' auxiliary losses and metrics are collected in `extras`. `recompute` turns on
    activation checkpointing.
    """
    return [
        partial(_run_block, block, layer, context, extras, recompute)
        for layer, block in enumerate(blocks)
    ]


def _run_block(
    block: nn.Module, layer: int, context: Context, extras: Extras, recompute: bool, x: Tensor
) -> Tensor:
    """Run `block` as the layer numbered `layer`, and file its metrics under that number."""
    if context._cache is not None:
        with context._cache.in_layer(layer):
            output = block(x, context)
    elif recompute and block.training:
        output = _run_checkpointed(block, x, context)
    else:
        output = block(x, context)
    y: Tensor = extras.take(output, f"/layer_{layer}")
    return y


def _run_checkpointed(block: nn.Module, x: Tensor, context: Context) -> Any:
    """Run `block` without keeping its activations, which the backward pass then computes again.

    That second run must find `context.shared` as the first one did, so it gets a snapshot.
    """
    snapshot = _copy_containers(context.shared)

    def run(x: Tensor) -> Any:
        """Run the block from the snapshot, and return its output and the new `context.shared`."""
        inner = context
        if torch.compiler.is_compiling():  # a compiled checkpoint may mutate only what it creates
            inner = dataclasses.replace(context, shared={})
        inner.shared.clear()
        inner.shared.update(_copy_containers(snapshot))
        return block(x, inner), dict(inner.shared)

    output, shared_after = checkpoint(run, x, use_reentrant=False)
    context.shared.clear()
    context.shared.update(shared_after)
    return output


def _copy_containers(tree: Any) -> Any:
    """Copy nested dicts and lists, but not the tensors in them."""
    return tree_map(lambda leaf: leaf, tree)
