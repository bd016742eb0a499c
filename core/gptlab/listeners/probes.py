"""The listener behind --probe. It looks only at logged steps, and in a pass of its own."""

import math
import statistics
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gptlab.events import Backpropagated, Event, Stepped
from gptlab.model.gpt import GPT, TensorFunction
from gptlab.model.patching import wrap_layers

_MOST_TOKENS = 4096


class Probes:
    def __init__(self, model: GPT, wanted: Collection[str]) -> None:
        self._model, self._wanted, self._parts = model, wanted, dict(_parts(model))
        self._metrics: dict[str, float] = {}
        self._before: dict[nn.Parameter, Tensor] = {}

    @torch.no_grad()
    def __call__(self, event: Event) -> None:
        if isinstance(event, Backpropagated):
            self._metrics = event.metrics
            if {"activations", "attention"} & {*self._wanted}:
                self._watch_a_pass(event.ids[: max(1, _MOST_TOKENS // event.ids.shape[1])])
            if "gradients" in self._wanted:
                self._before = {p: p.clone() for part in self._parts.values() for p in part}
                for name, part in self._parts.items():
                    gradients = [p.grad for p in part if p.grad is not None]
                    self._metrics[f"probe/grad_norm/{name}"] = _norm(gradients)
        elif isinstance(event, Stepped) and self._before:
            for name, part in self._parts.items():
                if size := _norm([self._before[p] for p in part]):
                    update = _norm([p - self._before[p] for p in part])
                    self._metrics[f"probe/update_ratio/{name}"] = update / size
            self._before = {}

    def _watch_a_pass(self, ids: Tensor) -> None:
        found: dict[str, list[float]] = {}

        def watch(index: int, layer: TensorFunction, x: Tensor) -> Tensor:
            with _Entropies(wanted="attention" in self._wanted) as entropies:
                y = layer(x)
            if entropies.rows:
                mean = torch.cat(entropies.rows).mean().item()
                found.setdefault(f"probe/attention_entropy/layer_{index}", []).append(mean)
            if "activations" in self._wanted:
                rms = y.float().square().mean().sqrt().item()
                found.setdefault(f"probe/activation_rms/layer_{index}", []).append(rms)
            return y

        # In evaluation mode, so that no buffer moves. The next update switches it back.
        with wrap_layers(self._model, watch):
            self._model.eval().features(ids)
        self._metrics |= {name: statistics.fmean(values) for name, values in found.items()}


def _parts(model: GPT) -> Iterator[tuple[str, list[nn.Parameter]]]:
    """Each layer's weights, and those of each part outside. A tied head is in the embedding."""
    for index, block in enumerate(model.blocks):
        yield f"layer_{index}", [p for p in block.parameters() if p.requires_grad]
    seen = set(model.blocks.parameters())
    for name, child in model.named_children():
        if own := [p for p in child.parameters() if p.requires_grad and p not in seen]:
            seen.update(own)
            yield name, own


def _norm(tensors: list[Tensor]) -> float:
    return torch.nn.utils.get_total_norm(tensors).item()


class _Entropies(TorchFunctionMode):
    """Of each query's weights, in torch's fused attention or a causal softmax, whoever calls it."""

    def __init__(self, wanted: bool) -> None:
        super().__init__()
        self._wanted = wanted
        self.rows: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._wanted and func is F.scaled_dot_product_attention:
            self.rows += map(_entropy, _fused_weights(*args, **(kwargs or {})))
        elif self._wanted and func in (F.softmax, torch.softmax, Tensor.softmax):
            self.rows += [_entropy(result)] if _is_causal(result) else []
        return result


def _is_causal(weights: Tensor) -> bool:
    """Unlike a router's. It may have further keys at either end, such as a sink."""
    if weights.ndim < 3 or weights.shape[-1] < (queries := weights.shape[-2]):
        return False
    return not (weights[..., :queries].triu(1).any() and weights[..., -queries:].triu(1).any())


def _entropy(weights: Tensor) -> Tensor:
    entropies: Tensor = torch.special.entr(weights.float()).sum(-1)
    return entropies.flatten()


def _fused_weights(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Iterator[Tensor]:
    """What the kernel never shows, one head at a time, since they grow as the window's square."""
    shape = *query.shape[:-1], key.shape[-2]
    if is_causal:
        attn_mask = torch.ones(shape[-2:], dtype=torch.bool, device=query.device).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf)
    bias = (query.new_zeros(()) if attn_mask is None else attn_mask).expand(shape)
    heads = query.shape[-3]
    for head in range(heads):
        keys = key.select(-3, head * key.shape[-3] // heads).float()
        scores = query.select(-3, head).float() @ keys.mT * (scale or query.shape[-1] ** -0.5)
        yield (scores + bias.select(-3, head)).softmax(-1)
