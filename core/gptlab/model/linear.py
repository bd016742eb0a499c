"""The `--linear` slot: what each linear layer computes, in gptlab's variants and in plugins' alike.

Variants make plain `nn.Linear` layers, and know nothing of this slot. Once the model is built, each
layer is given a module of the slot for each of its matrices, and sends its input through those. It
keeps its place and its weights' names, so the init and --init-from treat it as before.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptlab.model.modifier import Modifier
from gptlab.model.patching import replace_method
from gptlab.model.roles import FusedLinear, Role, role_of, walk_modules
from gptlab.model.slots import Extras, Spec
from gptlab.support.errors import GptlabError

_LEFT_ALONE = ("lm_head", "loss", "linear")


@dataclass(frozen=True, kw_only=True)
class LinearSpec(Spec):
    """What a variant of --linear is built from. `bias` says whether this layer has one."""

    inputs: int
    outputs: int
    slot: str | None
    """The slot whose variant made the layer, such as attn."""
    part: str
    """Which part of a fused layer it is, such as q."""
    writes_residual: bool


class PlainLinear(nn.Module):
    """y = x Wᵀ + b, with the weights of the layer itself."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        for modifier in self.children():
            assert isinstance(modifier, Modifier)
            weight = modifier.on_matrix(weight)
        return F.linear(x, weight, bias)


def fill_linear_layers(
    model: nn.Module, spec: Spec, is_chosen: Callable[[int | None], bool]
) -> None:
    """Give the run's --linear to each linear layer outside the head and the loss.

    `is_chosen` says whether the flag names a layer's index, which is None outside the blocks.
    """
    for _, layer, role in [*walk_modules(model)]:
        is_ours = not (role_of(layer).is_borrowed or role.slot in _LEFT_ALONE)
        if isinstance(layer, nn.Linear) and is_ours and not variants_of(layer):
            index = spec.layers if role.layer is None else role.layer
            if is_chosen(index if index < spec.layers else None):
                _fill(layer, role, dataclasses.replace(spec, layer=index))


def variants_of(layer: nn.Module) -> Sequence[nn.Module]:
    """Return a linear layer's module of the slot for each of its parts, or none if it is plain."""
    return list(getattr(layer, "linear_variants", ()))


def _fill(layer: nn.Linear, role: Role, spec: Spec) -> None:
    """Build a module of the slot for each of the layer's parts, and send its input through them."""
    if type(layer).forward is not nn.Linear.forward or "forward" in vars(layer):
        raise GptlabError(
            f"--linear cannot reach the {type(layer).__name__} of {role.variant}, which has a "
            "forward of its own. Make it a module that holds a plain nn.Linear."
        )
    parts = layer.parts if isinstance(layer, FusedLinear) else {"": layer.out_features}
    fields: dict[str, Any] = vars(spec) | {
        "bias": layer.bias is not None,
        "inputs": layer.in_features,
    }
    fields |= {"slot": role.slot, "writes_residual": role.writes_residual}
    variants = [
        LinearSpec(**fields, outputs=size, part=part).build("linear")
        for part, size in parts.items()
    ]
    layer.add_module("linear_variants", nn.ModuleList(variants))
    if not isinstance(variants[0], PlainLinear):  # they bring their own weights
        layer.register_parameter("weight", None)
        layer.register_parameter("bias", None)
    replace_method(layer, "forward", partial(_forward, layer))
    if isinstance(layer, FusedLinear):
        layer.is_plain = False
        replace_method(layer, "forward_parts", partial(_forward_parts, layer))


def _forward(layer: Any, input: Tensor) -> Tensor:
    """Compute a whole layer from its parts."""
    outputs = _forward_parts(layer, [input] * len(layer.linear_variants))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)


def _forward_parts(layer: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Send each input through the module of one part, with that part's weights if it has none."""
    sizes = list(layer.parts.values()) if isinstance(layer, FusedLinear) else [layer.out_features]
    weights, biases = (
        [None] * len(sizes) if tensor is None else tensor.split(sizes)
        for tensor in (layer.weight, layer.bias)
    )
    outputs = []
    for variant, x, weight, bias in zip(
        layer.linear_variants, inputs, weights, biases, strict=True
    ):
        y, losses, metrics = Extras().attach(
            variant(x) if weight is None else variant(x, weight, bias)
        )
        if losses or metrics:
            raise GptlabError(
                "A variant of --linear cannot return losses or metrics, since whatever calls a "
                "linear layer expects a tensor."
            )
        outputs.append(y)
    return outputs


@torch.no_grad()
def merge_linear_layers(model: nn.Module) -> None:
    """Turn each of the model's linear layers back into a plain one that computes the same.

    The matrix is read off from the layer's outputs, so no variant needs code for this.
    """
    layers: list[Any] = [each for each in model.eval().modules() if variants_of(each)]
    for layer, (weight, bias) in zip(layers, [*map(_as_matrix, layers)], strict=True):
        del layer.linear_variants
        for name in ("forward", "forward_parts", "is_plain"):
            vars(layer).pop(name, None)
        layer.weight = nn.Parameter(weight)
        has_bias = layer.bias is not None or bias.any()
        layer.register_parameter("bias", nn.Parameter(bias) if has_bias else None)


def _as_matrix(layer: nn.Linear) -> tuple[Tensor, Tensor]:
    """Return the matrix and the bias that give a layer's outputs, and raise if none do."""
    bias = layer(torch.zeros(1, layer.in_features))[0]
    weight = (layer(torch.eye(layer.in_features)) - bias).T.contiguous()
    x = torch.randn(8, layer.in_features, generator=torch.Generator().manual_seed(0))
    expected = layer(x)
    if not (F.linear(x, weight, bias) - expected).norm() <= 1e-4 * expected.norm():  # or NaN
        raise GptlabError(
            "This run's --linear is not a linear function of its input, as when it rounds that "
            "input, so it cannot be merged into one matrix."
        )
    return weight, bias
