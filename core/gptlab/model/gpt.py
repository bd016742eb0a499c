"""The whole model: an embedding, a stack of blocks, a final norm, the head and the loss."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

from gptlab.model.cache import Cache
from gptlab.model.context import Context, Position
from gptlab.model.head import Prediction, logits_of, mean_loss
from gptlab.model.init import Init
from gptlab.model.layers import Dropout
from gptlab.model.modifier import modifiers_of
from gptlab.model.slots import Extras, Output, Spec

TensorFunction = Callable[[Tensor], Tensor]


class Block(nn.Module):
    """x + branch(norm(x)), for attention and then the feed-forward. Radford et al., 2019."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.attn_norm = spec.build("norm")
        self.attn = spec.build("attn")
        self.ffn_norm = spec.build("norm")
        self.ffn = spec.build("ffn")
        self.dropout = Dropout(spec.dropout)

    def join(self, x: Tensor, norm: TensorFunction, branch: TensorFunction) -> Tensor:
        """How a branch and its norm meet the residual stream."""
        return x + branch(norm(x))

    def forward(self, x: Tensor, context: Context) -> Output[Tensor]:
        extras = Extras()
        x = self.join(
            x,
            norm=lambda x: extras.take(self.attn_norm(x)),
            branch=lambda x: self.dropout(extras.take(self.attn(x, context))),
        )
        x = self.join(
            x,
            norm=lambda x: extras.take(self.ffn_norm(x)),
            branch=lambda x: self.dropout(extras.take(context.call(self.ffn, x))),
        )
        return extras.attach(x)


class Stack(nn.Module):
    """Each layer has a block of its own, and they run once, in order."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()

    def build_block(self, spec: Spec) -> nn.Module:
        """For `spec.layer`."""
        return spec.build("block")

    def forward(self, x: Tensor, context: Context, layers: Sequence[TensorFunction]) -> Any:
        for layer in layers:
            x = layer(x)
        return x


class GPT(nn.Module):
    variants: list[tuple[str, str]]
    """The slot and the name of each one that was built into it."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.recompute_activations = False
        self.init = cast(Init, spec.build("init"))
        self.embedding = spec.build("embed")
        self.position = cast(Position, spec.build("pos"))
        self.dropout = Dropout(spec.dropout)
        self.stack = cast(Stack, spec.build("stack"))
        layers = (dataclasses.replace(spec, layer=layer) for layer in range(spec.layers))
        self.blocks = nn.ModuleList(map(self.stack.build_block, layers))
        self.norm = spec.build("norm")
        self.head = spec.build("lm_head")
        self.loss = spec.build("loss")
        self._loss_modifiers = tuple(modifiers_of(self.loss))

    def features(self, ids: Tensor, cache: Cache | None = None) -> Output[Tensor]:
        """From ids (batch, time) to what the head reads, (batch, time, width)."""
        extras, context = Extras(), self._context(ids, cache)

        def run(layer: int, x: Tensor) -> Tensor:
            block: Callable[..., Any] = self.blocks[layer]
            if self.recompute_activations and self.training:
                block = partial(_recomputed, block)
            with cache.turn_of(layer) if cache else nullcontext():
                y: Tensor = extras.take(block(x, context), f"/layer_{layer}")
            return y

        x = self.dropout(extras.take(self.embedding(ids, context)))
        x = extras.take(self.stack(x, context, [partial(run, i) for i in range(len(self.blocks))]))
        if cache:
            cache.advance(ids.shape[1])
        return extras.attach(self.norm(x))

    def logits(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        """Scores for the token after each of `ids`, (batch, time, vocabulary)."""
        return logits_of(self.head, self.features(ids, cache).value)

    def forward(self, ids: Tensor, targets: Tensor) -> Output[Tensor]:
        """The mean cross-entropy of `targets`, with the variants' losses and metrics beside it."""
        extras, size = Extras(), self.spec.vocab_size
        x = extras.take(self.features(ids))
        if not self.training:  # so no loss can flatter its verdict
            return extras.attach(mean_loss(self.head, None, x, targets, size))
        loss = extras.take(mean_loss(self.head, self.loss, x, targets, size))
        for modifier in self._loss_modifiers:
            prediction = Prediction(x, targets, self._context(ids), self.head, size)
            extras.take(Output(x, modifier.on_prediction(prediction)))
        return extras.attach(loss)

    def _context(self, ids: Tensor, cache: Cache | None = None) -> Context:
        positions = torch.arange(ids.shape[1], device=ids.device) + (cache.length if cache else 0)
        return Context(positions, self.position, cache, ids, head=self.head)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


def _recomputed(block: Callable[..., Any], x: Tensor, context: Context) -> Any:
    """The backward pass runs the block again, and it must find `shared` as it first did."""
    before = tree_map(lambda leaf: leaf, context.shared)

    def run(x: Tensor) -> Any:
        # The compiler lets a recomputed function change only what it has made itself.
        own = dataclasses.replace(context, shared={}) if torch.compiler.is_compiling() else context
        own.shared.clear()
        own.shared.update(tree_map(lambda leaf: leaf, before))
        return block(x, own), dict(own.shared)

    result, after = checkpoint(run, x, use_reentrant=False)
    context.shared.clear()
    context.shared.update(after)
    return result
