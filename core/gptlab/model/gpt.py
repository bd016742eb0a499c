"""The whole model: embeddings, blocks, a final norm and the head."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gptlab.model.attention import Cache, Context, Position
from gptlab.model.fast import head_loss
from gptlab.model.layers import Dropout
from gptlab.model.slots import Extras, Output, Spec

Step = Callable[[Tensor], Tensor]


class Block(nn.Module):
    """x + branch(norm(x)), for attention and then the feed-forward. Radford et al., 2019."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.attn_norm = spec.build("norm")
        self.attn = spec.build("attn")
        self.ffn_norm = spec.build("norm")
        self.ffn = spec.build("ffn")
        self.dropout = Dropout(spec.dropout)

    def join(self, x: Tensor, norm: Step, branch: Step) -> Tensor:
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
            branch=lambda x: self.dropout(extras.take(self.ffn(x))),
        )
        return extras.attach(x)


class GPT(nn.Module):
    variants: list[tuple[str, str]]
    """The slot and the name of each one that was built into it."""

    def __init__(self, spec: Spec, tie_embeddings: bool) -> None:
        super().__init__()
        self.spec = spec
        self.recompute_activations = False
        self.embedding = nn.Embedding(spec.vocab_size, spec.width)
        self.position = cast(Position, spec.build("pos"))
        self.dropout = Dropout(spec.dropout)
        self.blocks = nn.ModuleList(spec.build("block", layer=i) for i in range(spec.layers))
        self.norm = spec.build("norm")
        self.head = nn.Linear(spec.width, spec.vocab_size, bias=False)
        if tie_embeddings:
            self.head.weight = self.embedding.weight

    def features(self, ids: Tensor, cache: Cache | None = None) -> Output[Tensor]:
        """From ids (batch, time) to what the head reads, (batch, time, width)."""
        extras = Extras()
        start = cache.length if cache else 0
        positions = torch.arange(start, start + ids.shape[1], device=ids.device)
        context = Context(positions, self.position, cache)
        x = self.dropout(extras.take(self.position.embed(self.embedding(ids), positions)))
        for layer, block in enumerate(self.blocks):
            if self.recompute_activations and self.training:
                result = checkpoint(block, x, context, use_reentrant=False)
            else:
                result = block(x, context)
            x = extras.take(result, f"/layer_{layer}")
        if cache:
            cache.length += ids.shape[1]
        return extras.attach(self.norm(x))

    def logits(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        """Scores for the token after each of `ids`, (batch, time, vocabulary)."""
        logits: Tensor = self.head(self.features(ids, cache).value)
        return logits

    def forward(self, ids: Tensor, targets: Tensor) -> Output[Tensor]:
        """The mean cross-entropy of `targets`, with the variants' losses and metrics beside it."""
        x, losses, metrics = self.features(ids)
        return Output(head_loss(x, self.head.weight, targets), losses, metrics)

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device
