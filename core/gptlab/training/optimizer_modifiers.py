"""Optimizer modifiers: hooks that change one part of whichever optimizer they are stacked on."""

from collections.abc import Mapping
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from gptlab.config.registry import ModifierBase
from gptlab.support.errors import GptlabError, did_you_mean


@dataclass(frozen=True)
class WeightUpdate:
    """What an optimizer modifier's hook gets to know about one weight at one step."""

    weight: nn.Parameter
    gradient: Tensor
    """After clipping, and after every `on_gradient` so far."""
    state: dict[str, Any]
    """This modifier's own dict for this weight, which a checkpoint holds. It starts empty."""
    step: int
    """The step that is being taken, counting from 1."""
    lr: float
    weight_decay: float


class OptimizerModifier(ModifierBase):
    """The base of optimizer modifiers. Each hook does nothing until a subclass overrides it.

    A hook is called for one weight at a time. Every modifier's `on_gradient` comes before any
    `on_change`, and so on, so an average is of the final weights wherever it stands in the stack.
    """

    _slots = ("optimizer",)

    def __init__(self, spec: Any) -> None:
        self.spec = spec

    def on_gradient(self, gradient: Tensor, update: WeightUpdate) -> Tensor:
        """Return a replacement for the gradient that the optimizer is about to read."""
        return gradient

    def on_change(self, change: Tensor, update: WeightUpdate) -> Tensor:
        """Return a replacement for what the optimizer adds to the weight, apart from its decay.

        The weight still has its old values.
        """
        return change

    def on_update(self, update: WeightUpdate) -> None:
        """Look at the weight once it has its new values, or change those in place."""

    def on_evaluation(self, values: Tensor, state: dict[str, Any]) -> Tensor:
        """Return the values that a weight has while the model is validated or saved."""
        return values


class ModifiedOptimizer:
    """An optimizer and its modifiers, with the methods of an optimizer that gptlab calls."""

    def __init__(self, base: Any, modifiers: Mapping[str, OptimizerModifier]) -> None:
        self._base, self._modifiers = base, modifiers
        self._states: dict[Tensor, dict[str, dict[str, Any]]] = {}
        """The modifiers' states, by weight and then by name. A weight never updated has none."""
        self._by_hook: dict[str, list[str]] = {
            hook: [] for hook in vars(OptimizerModifier) if hook.startswith("on_")
        }
        for name, modifier in modifiers.items():
            for hook in modifier._overridden_hooks(OptimizerModifier):
                if hook not in self._by_hook:
                    raise GptlabError(
                        f"The {hook} of --optimizer {name} would never run."
                        f"{did_you_mean(hook, self._by_hook)} An optimizer modifier may have "
                        f"{', '.join(self._by_hook)}."
                    )
                self._by_hook[hook].append(name)
        self.step_number = 0
        self.has_modes = has_modes(base) or bool(self._by_hook["on_evaluation"])

    def __getattr__(self, name: str) -> Any:
        # Not private ones, or the loss scaler would leave skipping a step to a fused optimizer.
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._base, name)

    @torch.no_grad()
    def step(self) -> None:
        """Take the optimizer's step, with the modifiers' hooks around it."""
        groups = {w: g for g in self.param_groups for w in g["params"] if w.grad is not None}
        gradients: dict[Tensor, Tensor] = {}

        def call(name: str, hook: str, weight: Any, *values: Tensor) -> Any:
            """Call one modifier's hook for one weight, and raise if it should return a tensor."""
            state = self._states.setdefault(weight, {}).setdefault(name, {})
            lr, decay = groups[weight]["lr"], groups[weight].get("weight_decay", 0)
            update = WeightUpdate(weight, gradients[weight], state, self.step_number, lr, decay)
            result = getattr(self._modifiers[name], hook)(*values, update)
            if values and result is None:
                raise GptlabError(f"The {hook} of --optimizer {name} returns nothing.")
            return result

        is_read_later = self._by_hook["on_change"] or self._by_hook["on_update"]
        for weight in groups:
            self._states.setdefault(weight, {})
            # A copy, since an optimizer may overwrite the gradient, and a hook return its state.
            gradients[weight] = weight.grad.clone() if is_read_later else weight.grad
            for name in self._by_hook["on_gradient"]:
                gradients[weight] = call(name, "on_gradient", weight, gradients[weight])
                weight.grad.copy_(gradients[weight])
        before = {weight: weight.clone() for weight in groups if self._by_hook["on_change"]}
        self._base.step()
        for weight, old in before.items():
            decayed = old * (1 - groups[weight]["lr"] * groups[weight].get("weight_decay", 0))
            change = weight - decayed
            weight.copy_(old)
            for name in self._by_hook["on_change"]:
                change = call(name, "on_change", weight, change)
            torch.add(decayed, change, out=weight)
        for name in self._by_hook["on_update"]:
            for weight in groups:
                call(name, "on_update", weight)

    def train(self) -> None:
        """Switch the optimizer to training. `OptimizerModes` puts the weights back."""
        if has_modes(self._base):
            self._base.train()

    @torch.no_grad()
    def eval(self) -> None:
        """Put the values for evaluation into the weights."""
        if has_modes(self._base):
            self._base.eval()
        for name in self._by_hook["on_evaluation"]:
            for weight, states in self._states.items():
                state = states.setdefault(name, {})
                weight.copy_(self._modifiers[name].on_evaluation(weight, state))

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizer's state, with the modifiers' added to each weight's."""
        stored = self._base.state_dict()
        state = dict(stored["state"])
        for index, weight in enumerate(self._weights()):
            if weight in self._states:
                state[index] = {**state.get(index, {}), "modifiers": self._states[weight]}
        return {**stored, "state": state}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._states = {}
        for index, weight in enumerate(self._weights()):
            if (own := stored["state"].get(index, {}).pop("modifiers", None)) is not None:
                self._states[weight] = tree_map_only(Tensor, methodcaller("to", weight.device), own)
        state = {index: values for index, values in stored["state"].items() if values}
        self._base.load_state_dict(stored | {"state": state})

    def _weights(self) -> list[Tensor]:
        """Return the weights in the order in which torch numbers them."""
        return [weight for group in self.param_groups for weight in group["params"]]


def has_modes(optimizer: Any) -> bool:
    """Return whether an optimizer has other weights for evaluation, as schedule-free ones do."""
    if isinstance(optimizer, ModifiedOptimizer):
        return optimizer.has_modes
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))
