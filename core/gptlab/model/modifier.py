"""The steps that a modifier can change in the variant that it is stacked on."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from gptlab.config.registry import ModifierBase
from gptlab.model.context import Context
from gptlab.model.head import Prediction
from gptlab.model.roles import Weight
from gptlab.model.slots import Output, Spec


class Modifier(nn.Module, ModifierBase):
    """Each step does nothing until it is overridden. A stack's run in the order of their names."""

    reach: int | None = None
    """A promise that `on_mask` hides all but so many keys: a query's own, and those just before."""
    head_passes: float = 0
    """For counting FLOPs: how often `on_prediction` sends a token through the head."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        # Misspelt ones count too, so that they are refused as steps that never run.
        self._hook_names = tuple(
            name
            for name in dir(type(self))
            if name.startswith("on_") and getattr(type(self), name) != vars(Modifier).get(name)
        )

    def forward(self, x: Tensor) -> Tensor:
        """It becomes a child of what it modifies, and an nn.Sequential calls all its children."""
        return x

    def on_input(self, x: Tensor, context: Any) -> Tensor | Output[Tensor]:
        """In any slot but pos and init. A loss has its targets in the place of the context."""
        return x

    def on_output(self, y: Tensor, x: Tensor, context: Any) -> Tensor | Output[Tensor]:
        """Likewise. `x` is the input that gave `y`."""
        return y

    def on_qkv(
        self, q: Tensor, k: Tensor, v: Tensor, x: Tensor, context: Context
    ) -> tuple[Tensor, Tensor, Tensor] | Output[tuple[Tensor, Tensor, Tensor]]:
        """Of the new tokens, (batch, head, time, size): after --qk-norm, and before --pos."""
        return q, k, v

    def on_mask(self, queries: Tensor, keys: Tensor) -> Tensor | None:
        """From their positions, which keys each query sees, (query, key). None hides nothing."""
        return None

    def on_scores(self, scores: Tensor, x: Tensor, context: Context) -> Tensor | Output[Tensor]:
        """(batch, head, query, key), scaled but not yet masked. It costs the fused kernel."""
        return scores

    def on_heads(self, y: Tensor, x: Tensor, context: Context) -> Tensor | Output[Tensor]:
        """What the heads have gathered, (batch, head, time, size), before they are merged."""
        return y

    def on_prediction(self, prediction: Prediction) -> Mapping[str, Tensor]:
        """In the loss: weighted terms, by name, that need the hidden states."""
        return {}

    def on_weight(self, weight: Weight) -> None:
        """In the init: change a matrix in place, after it has been filled."""


def modifiers_of(module: nn.Module) -> list[Modifier]:
    """With those of any variant inside it."""
    return [each for each in module.modules() if isinstance(each, Modifier)]
