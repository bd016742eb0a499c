"""The listener behind --probe, which measures each layer at logged steps."""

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

_MAX_PROBED_TOKENS = 4096
_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)


class Probes:
    """Logs each layer's gradient norm, update size, activation RMS or attention entropy."""

    def __init__(self, model: GPT, wanted: Collection[str]) -> None:
        self._model, self._wanted, self._parts = model, wanted, dict(_parameters_by_part(model))
        self._metrics: dict[str, float] = {}
        self._weights_before_step: dict[nn.Parameter, Tensor] = {}

    @torch.no_grad()
    def __call__(self, event: Event) -> None:
        if isinstance(event, Backpropagated):
            self._metrics = event.metrics
            if {"activations", "attention"} & {*self._wanted}:
                self._probe_forward_pass(
                    event.ids[: max(1, _MAX_PROBED_TOKENS // event.ids.shape[1])]
                )
            if "gradients" in self._wanted:
                self._weights_before_step = {
                    p: p.clone() for part in self._parts.values() for p in part
                }
                for name, part in self._parts.items():
                    gradients = [p.grad for p in part if p.grad is not None]
                    self._metrics[f"probe/grad_norm/{name}"] = _total_norm(gradients)
        elif isinstance(event, Stepped) and self._weights_before_step:
            for name, part in self._parts.items():
                if size := _total_norm([self._weights_before_step[p] for p in part]):
                    update = _total_norm([p - self._weights_before_step[p] for p in part])
                    self._metrics[f"probe/update_ratio/{name}"] = update / size
            self._weights_before_step = {}

    def _probe_forward_pass(self, ids: Tensor) -> None:
        """Run an extra forward pass on `ids`, and log each layer's activations and attention."""
        found: dict[str, list[float]] = {}

        def watch(index: int, layer: TensorFunction, x: Tensor) -> Tensor:
            """Call a layer on `x`, and record its output's RMS and its attention's entropy."""
            with _AttentionEntropy(wanted="attention" in self._wanted) as entropies:
                y = layer(x)
            if entropies.rows:
                mean = torch.cat(entropies.rows).mean().item()
                found.setdefault(f"probe/attention_entropy/layer_{index}", []).append(mean)
            if "activations" in self._wanted:
                rms = y.float().square().mean().sqrt().item()
                found.setdefault(f"probe/activation_rms/layer_{index}", []).append(rms)
            return y

        # In evaluation mode, so that no buffer moves. The next step switches it back.
        with wrap_layers(self._model, watch):
            self._model.eval().features(ids)
        self._metrics |= {name: statistics.fmean(values) for name, values in found.items()}


def _parameters_by_part(model: GPT) -> Iterator[tuple[str, list[nn.Parameter]]]:
    """Yield the name and trainable parameters of each block, and of each module outside them.

    A tied head's weight counts under the embedding.
    """
    for index, block in enumerate(model.blocks):
        yield f"layer_{index}", [p for p in block.parameters() if p.requires_grad]
    seen = set(model.blocks.parameters())
    for name, child in model.named_children():
        parameters = [p for p in child.parameters() if p.requires_grad and p not in seen]
        if parameters:
            seen.update(parameters)
            yield name, parameters


def _total_norm(tensors: list[Tensor]) -> float:
    """Return the L2 norm of all the tensors taken together."""
    return torch.nn.utils.get_total_norm(tensors).item()


class _AttentionEntropy(TorchFunctionMode):
    """Records the entropy of each query's attention weights, for any attention computed inside it.

    It intercepts torch's fused attention and any causal softmax, so it works for plugins too.
    """

    def __init__(self, wanted: bool) -> None:
        super().__init__()
        self._wanted = wanted
        self.rows: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._wanted and func is F.scaled_dot_product_attention:
            self.rows += map(_entropy, _attention_weights(*args, **(kwargs or {})))
        elif self._wanted and func in _SOFTMAXES and _is_causal(result):
            self.rows.append(_entropy(result))
        return result


def _is_causal(weights: Tensor) -> bool:
    """Return whether a softmax's output looks like causal attention weights, and not a router's."""
    if weights.ndim < 3 or weights.shape[-1] < weights.shape[-2]:
        return False
    # There may be extra keys at either end, such as an attention sink.
    queries = weights.shape[-2]
    return not (weights[..., :queries].triu(1).any() and weights[..., -queries:].triu(1).any())


def _entropy(weights: Tensor) -> Tensor:
    """Return the entropy of each distribution along the last dimension, as a flat tensor."""
    entropies: Tensor = torch.special.entr(weights.float()).sum(-1)
    return entropies.flatten()


def _attention_weights(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Iterator[Tensor]:
    """Yield the attention weights of a `scaled_dot_product_attention` call, one head at a time.

    The fused kernel never returns them, and all heads at once could exhaust memory.
    """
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
