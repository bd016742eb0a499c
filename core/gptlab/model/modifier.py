"""Modifiers: hooks that change one step of whichever variant fills a slot."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from gptlab.config.registry import ModifierBase
from gptlab.model.context import Context
from gptlab.model.head import Prediction
from gptlab.model.roles import Weight, role_of
from gptlab.model.slots import Output, Spec


class Modifier(nn.Module, ModifierBase):
    """The base of all modifiers. Each hook does nothing until a subclass overrides it.

    Several modifiers on one module run in the order of their names.
    """

    reach: int | None = None
    """Set it if `on_mask` lets a query see only this many keys: its own, and those just before."""
    head_passes: float = 0
    """For counting FLOPs: how often `on_prediction` sends a token through the head."""
    freezes_layer: bool = False
    """Set it in a modifier of --linear if the layer's own weights are not to be trained."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self._hook_names = self._overridden_hooks(Modifier)
        self._mask_takes_context = "context" in inspect.signature(self.on_mask).parameters

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` unchanged, so that a modified nn.Sequential can call all its children."""
        return x

    def on_input(self, x: Tensor, context: Any) -> Tensor | Output[Tensor]:
        """Return a replacement for the module's input. It works in any slot but pos and init.

        In the loss, `x` is the logits and `context` is the targets. In a linear layer, `context` is
        its matrix.
        """
        return x

    def on_output(self, y: Tensor, x: Tensor, context: Any) -> Tensor | Output[Tensor]:
        """Return a replacement for the module's output `y`, which it computed from `x`."""
        return y

    def on_qkv(
        self, q: Tensor, k: Tensor, v: Tensor, x: Tensor, context: Context
    ) -> tuple[Tensor, Tensor, Tensor] | Output[tuple[Tensor, Tensor, Tensor]]:
        """Return replacements for the new tokens' queries, keys and values in an attention.

        Each is (batch, head, time, size), after --qk-norm and before --pos. `x` is the attention's
        input.
        """
        return q, k, v

    def on_mask(self, queries: Tensor, keys: Tensor) -> Tensor | None:
        """Return which keys each query may see, (query, key), given their positions.

        None hides nothing. The causal mask applies in any case. An override with a third parameter,
        `context`, is given that too, and may return (batch, query, key).
        """
        return None

    def on_scores(self, scores: Tensor, x: Tensor, context: Context) -> Tensor | Output[Tensor]:
        """Return a replacement for the attention scores, which are scaled but not yet masked.

        They are (batch, head, query, key). Using this hook rules out the fused kernel.
        """
        return scores

    def on_heads(self, y: Tensor, x: Tensor, context: Context) -> Tensor | Output[Tensor]:
        """Return a replacement for the heads' unmerged outputs, (batch, head, time, size)."""
        return y

    def on_matrix(self, weight: Tensor) -> Tensor:
        """Return the matrix, (outputs, inputs), that a linear layer uses in place of `weight`."""
        return weight

    def on_prediction(self, prediction: Prediction) -> Mapping[str, Tensor]:
        """Return extra weighted loss terms, by name, that are computed from the hidden states."""
        return {}

    def on_weight(self, weight: Weight) -> None:
        """Change a weight matrix in place, after the init has filled it."""

    def start_as_identity(self, module: nn.Module) -> None:
        """Set the weights so that the trained `module`, which it is added to, computes as before.

        It is called under --init-from, if that model lacks this modifier.
        """


def modifiers_of(module: nn.Module) -> list[Modifier]:
    """Return the modifiers attached to `module` and its submodules, but not to a teacher's."""
    modifiers = (each for each in module.modules() if isinstance(each, Modifier))
    return [each for each in modifiers if not role_of(each).is_borrowed]
