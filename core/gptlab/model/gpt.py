"""The whole model: an embedding, a stack of blocks, a final norm, the head and the loss.

`spec.build(slot)` builds the variant that the run has chosen for that slot: GPT-2's own part by
default. Any part may return auxiliary losses and metrics with its value, and `extras.take` collects
those and returns the plain value.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from gptlab.model.cache import Cache
from gptlab.model.context import END_OF_TRAINING, Clock, Context, Position, make_context
from gptlab.model.execution import Branch, expand_stream, layer_functions, reduce_stream
from gptlab.model.fast import IGNORE_INDEX
from gptlab.model.head import Prediction, compute_logits, mean_loss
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

    def join(self, x: Tensor, norm: TensorFunction, branch: Branch) -> Tensor:
        """Add a branch to the residual stream, with its norm in front (pre-norm)."""
        return x + branch(norm(x))

    def forward(self, x: Tensor, context: Context) -> Output[Tensor]:
        extras = Extras()
        attn = Branch("attn", context, lambda x: self.dropout(extras.take(self.attn(x, context))))
        ffn = Branch("ffn", context, lambda x: self.dropout(extras.take(context.call(self.ffn, x))))
        x = self.join(x, norm=lambda x: extras.take(self.attn_norm(x)), branch=attn)
        x = self.join(x, norm=lambda x: extras.take(self.ffn_norm(x)), branch=ffn)
        return extras.attach(x)


class Stack(nn.Module):
    """Runs the layers once each, in order. Each layer has a block of its own."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()

    def build_block(self, spec: Spec) -> nn.Module:
        """Return the block for the layer numbered `spec.layer`."""
        return spec.build("block")

    def forward(self, x: Tensor, context: Context, layers: Sequence[TensorFunction]) -> Any:
        for layer in layers:
            x = layer(x)
        return x


class GPT(nn.Module):
    """A decoder-only transformer whose every part is a variant."""

    variants: list[tuple[str, str]]
    """The slot and the name of each variant that was built into it."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.recompute_activations = False
        self.clock = END_OF_TRAINING
        self.init = cast(Init, spec.build("init"))
        self.embedding = spec.build("embed")
        self.position = cast(Position, spec.build("pos"))
        self.dropout = Dropout(spec.dropout)
        self.stack = cast(Stack, spec.build("stack"))
        self.blocks = nn.ModuleList(
            self.stack.build_block(dataclasses.replace(spec, layer=layer))
            for layer in range(spec.layers)
        )
        self.norm = spec.build("norm")
        self.head = spec.build("lm_head")
        self.loss = spec.build("loss")
        self._loss_modifiers = tuple(modifiers_of(self.loss))

    def features(self, ids: Tensor, cache: Cache | None = None) -> Output[Tensor]:
        """Return the final hidden states, (batch, time, width), for token ids (batch, time)."""
        extras = Extras()
        context = make_context(ids, self.position, self.head, self.clock, cache)
        layers = layer_functions(self.blocks, context, extras, self.recompute_activations)
        x = self.dropout(extras.take(self.embedding(context.ids, context)))
        x = extras.take(self.stack(expand_stream(self.blocks, x), context, layers))
        return extras.attach(self.norm(reduce_stream(self.blocks, x)))

    def logits(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        """Return the logits of the token after each of `ids`, (batch, time, vocabulary)."""
        return compute_logits(self.head, self.features(ids, cache).value)

    def forward(self, ids: Tensor, targets: Tensor, mask: Tensor | None = None) -> Output[Tensor]:
        """Return the mean cross-entropy of `targets`, with the variants' losses and metrics.

        `mask` is true for the targets that count. Without one, all do.
        """
        extras, vocab_size = Extras(), self.spec.vocab_size
        x = extras.take(self.features(ids))
        if mask is not None:
            targets = targets.masked_fill(~mask, IGNORE_INDEX)
        if not self.training:  # plain cross-entropy, so that no loss variant can flatter its score
            return extras.attach(mean_loss(self.head, None, x, targets, vocab_size, mask))
        loss = extras.take(mean_loss(self.head, self.loss, x, targets, vocab_size, mask))
        for modifier in self._loss_modifiers:
            context = make_context(ids, self.position, self.head, self.clock)
            losses = modifier.on_prediction(Prediction(x, targets, context, self.head, vocab_size))
            extras.take(Output(x, losses))
        return extras.attach(loss)

    def set_step(self, step: int, steps: int) -> None:
        """Tell the variants that these are the weights of step number `step` out of `steps`."""
        self.clock = Clock(torch.full((), step, device=self.device), steps)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device
