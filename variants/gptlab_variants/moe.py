"""A sparse mixture of experts: each token visits a few of many small feed-forward networks."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from gptlab import FusedLinear, GptlabError, Output, Spec, Variant, declare, gelu, hookimpl, option
from gptlab_variants import swiglu

UPCYCLED_ROUTER_GAIN = 30
"""It sets the copies far apart, or the first updates would send tokens to halves of two of them."""


@dataclass(frozen=True)
class Options:
    experts: int = option(8, "Experts in each layer.", above=0, at_most=1024)
    top_k: int = option(2, "Experts that each token visits.", above=0)
    ffn: Literal["gelu", "swiglu"] = option(
        "gelu",
        "The kind of expert. Under --init-from, that of the dense network.",
        from_source=lambda source: "swiglu" if "swiglu" in source.ffn.split("+") else None,
    )
    balance_weight: float = option(0.01, "Weight of the load-balancing loss.", at_least=0)
    z_weight: float = option(0.001, "Weight of the router's z-loss.", at_least=0)


class Groups(NamedTuple):
    """Which expert each row goes to, for rows that are sorted by expert."""

    experts: Tensor
    ends: Tensor


class MixtureOfExperts(nn.Module):
    """y = Σ over the top k experts of gate(x) · expert(x). Shazeer et al., arXiv 1701.06538.

    The balance loss is from Fedus et al., arXiv 2101.03961, and the z-loss from Zoph et al.,
    arXiv 2202.08906. No token is dropped. Both losses are averaged over the layers; Fedus et al.
    add theirs up, so their weight of 0.01 is 0.01 times the layers here.
    """

    def __init__(self, spec: Spec, options: Options) -> None:
        super().__init__()
        if options.top_k > options.experts:
            raise GptlabError(
                f"--moe-top-k {options.top_k} chooses more than the --moe-experts "
                f"{options.experts} that there are. Lower the first or raise the second."
            )
        self.options = options
        gated = options.ffn == "swiglu"
        # The k experts that a token visits cost together what one dense network would.
        dense = swiglu.hidden_width(spec) if gated else spec.ffn_width or 4 * spec.width
        hidden = max(1, round(dense / options.top_k))
        self.router = nn.Linear(spec.width, options.experts, bias=False)
        self.gate = ExpertLinear(spec.width, hidden, spec, options) if gated else None
        self.up = ExpertLinear(spec.width, hidden, spec, options)
        self.down = declare(ExpertLinear(hidden, spec.width, spec, options), writes_residual=True)

    def forward(self, x: Tensor) -> Output[Tensor]:
        experts, k = self.options.experts, self.options.top_k
        tokens = rearrange(x, "batch time width -> (batch time) width")
        with torch.autocast(x.device.type, enabled=False):  # near ties must not round together
            logits = self.router(tokens.float())
        probabilities = logits.softmax(-1)
        gates, chosen = probabilities.topk(k)
        if k > 1:  # a lone gate would become 1, and leave the router with no gradient
            gates = gates / gates.sum(-1, keepdim=True)

        # One row for each (token, chosen expert), sorted so that an expert's rows lie together.
        row_experts, order = chosen.flatten().sort(stable=True)
        row_tokens = order // k
        # Not bincount, which makes the host wait for the GPU.
        counts = (row_experts[:, None] == torch.arange(experts, device=x.device)).sum(0)
        groups = Groups(row_experts, counts.cumsum(0, dtype=torch.int32))
        rows = self.run_experts(tokens.index_select(0, row_tokens), groups)
        rows = rows * gates.flatten()[order, None]
        y = rows.new_zeros(tokens.shape).index_add_(0, row_tokens, rows).view_as(x)

        load = counts / len(order)
        balance = experts * (load * probabilities.mean(0)).sum()
        z = logits.logsumexp(-1).square().mean()
        losses = {
            "moe/balance_loss": self.options.balance_weight * balance,
            "moe/z_loss": self.options.z_weight * z,
        }
        return Output(y, losses, {"moe/load": load, "moe/balance": balance})

    def run_experts(self, rows: Tensor, groups: Groups) -> Tensor:
        """Apply to each row the feed-forward network of the expert that it was routed to."""
        up = self.up.grouped(rows, groups)
        hidden = F.silu(self.gate.grouped(rows, groups)) * up if self.gate else gelu(up)
        return self.down.grouped(hidden, groups)

    def start_from(self, replaced: nn.Module) -> None:
        """Upcycle a dense network, so that the output is unchanged. He et al., arXiv 2410.07524.

        An expert is narrower than that network, so it gets one shard of its hidden units. The
        experts of one whole copy share a row of the router, and so a token chooses them together.
        """
        names = ["up", "down", *(["gate"] if self.gate else [])]
        dense: dict[str, Any] = {name: getattr(replaced, name, None) for name in names}
        is_dense = all(type(layer) is nn.Linear for layer in dense.values())
        if not is_dense or hasattr(replaced, "gate") != bool(self.gate):
            return
        if any(layer.weight is None for layer in (self.up, *dense.values())):  # under --linear
            return
        experts, k, hidden = self.options.experts, self.options.top_k, self.down.in_features
        shards = max(1, round(dense["up"].out_features / hidden))
        index = torch.arange(experts)

        def by_expert(units: Tensor) -> Tensor:
            """Cut (hidden unit, ...) into shards, and return (expert, hidden unit, ...)."""
            padded = units.new_zeros(shards * hidden, *units.shape[1:])
            padded[: len(units)] = units[: len(padded)]
            return padded.view(shards, hidden, *units.shape[1:])[index % shards]

        down = dense.pop("down")
        for name, layer in dense.items():
            getattr(self, name).weight.copy_(by_expert(layer.weight).flatten(0, 1))
            if layer.bias is not None and self.up.bias is not None:
                getattr(self, name).bias.copy_(by_expert(layer.bias).flatten())
        # The chosen gates sum to 1, but a lone gate is a probability, which starts at 1 / experts.
        gain = 1 if k > 1 else experts
        self.down.weight.copy_(gain * shards * by_expert(down.weight.T).mT.flatten(0, 1))
        if down.bias is not None and self.down.bias is not None:
            self.down.bias.copy_(gain * down.bias.repeat(experts))
        router, whole = self.router.weight, experts // shards * shards
        router.copy_(router[index // shards] * (UPCYCLED_ROUTER_GAIN if k > 1 else 1e-3))
        # The mean is never the best row, so an incomplete copy is not chosen.
        router[whole:] = router[: whole or None].mean(0)


class ExpertLinear(FusedLinear):
    """One linear layer for each expert, in one tensor.

    An idle expert then gets a zero gradient rather than none, so it cannot hang a distributed job.
    """

    def __init__(self, inputs: int, outputs: int, spec: Spec, options: Options) -> None:
        parts = {f"expert_{index}": outputs for index in range(options.experts)}
        super().__init__(inputs, parts, spec.bias)
        declare(self, usage=options.top_k / options.experts)

    def grouped(self, rows: Tensor, groups: Groups) -> Tensor:
        """Apply to each row its own expert's linear layer. The rows are sorted by expert."""
        if not self.is_plain:
            return torch.cat(self.forward_parts(rows.tensor_split(groups.ends[:-1].tolist())))
        device, experts = rows.device.type, len(self.parts)
        dtype = (
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else rows.dtype
        )
        if rows.is_cpu and dtype == torch.bfloat16:
            dtype = torch.float32  # a CPU generates bf16 code for each new number of rows
        rows = rows.to(dtype)
        weight = rearrange(self.weight.to(dtype), "(expert o) i -> expert i o", expert=experts)
        matmul = _grouped_matmul if _can_group(weight) else _matmul_by_expert
        y = matmul(rows, weight, groups.ends)
        if self.bias is None:
            return y
        return y + F.embedding(groups.experts, self.bias.view(experts, -1)).to(dtype)


def _matmul_by_expert(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's rows by its matrix, in a loop. `ends` is where its rows end."""
    # The host waits here, and the compiler ends its graph: it cannot lower such sizes' gradient.
    groups = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([group @ matrix for group, matrix in zip(groups, weight, strict=True)])


def _grouped_matmul(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's rows by its matrix, in one kernel. `ends` is where its rows end."""
    outputs = weight.shape[-1]
    is_idle = ends.diff(prepend=ends.new_zeros(1)) == 0
    # On a B200 the kernel leaves garbage in an idle expert's gradient, which this zeroes.
    if not weight.is_cpu or is_idle.any():  # a GPU cannot be asked without waiting for it
        weight = weight.mT.masked_fill(is_idle[:, None, None], 0).mT
    pad_in, pad_out = _padding(weight)
    if not (pad_in or pad_out):
        return F.grouped_mm(rows, weight, offs=ends)
    rows, weight = F.pad(rows, (0, pad_in)), F.pad(weight.mT, (0, pad_in, 0, pad_out)).mT
    return F.grouped_mm(rows, weight, offs=ends)[:, :outputs]


def _padding(weight: Tensor) -> list[int]:
    """Return the padding that makes each side of the matrices a multiple of 16 bytes.

    The grouped kernel needs that.
    """
    return [-size % (16 // weight.element_size()) for size in weight.shape[1:]]


def _can_group(weight: Tensor) -> bool:
    """Return whether to use the grouped kernel for this weight's device, dtype and shape."""
    if weight.is_cuda:
        major = torch.cuda.get_device_properties(weight.device).major
        # Other cards emulate it, and wait in the backward pass too. Only one graph is worth that.
        is_faster = major in (9, 10) or (major >= 8 and torch.compiler.is_compiling())
        return is_faster and weight.dtype == torch.bfloat16
    return weight.is_cpu and not any(_padding(weight)) and not torch.compiler.is_compiling()


@hookimpl
def gptlab_variants() -> list[Variant]:
    return [Variant("ffn", "moe", MixtureOfExperts, Options)]
