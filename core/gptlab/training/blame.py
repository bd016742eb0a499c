"""Which module goes wrong first, found by running a batch again with a hook on each."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gptlab.model.gpt import GPT
from gptlab.model.slots import Output

_HUGE = 100
"""An RMS that a model which is learning does not reach."""


class Fault(NamedTuple):
    module: str
    symptom: str


class NanTracer:
    """Watches passes, and keeps the first sign of each kind."""

    def __init__(self, model: GPT) -> None:
        self._model, self._open = model, ["head"]
        self._forward: Fault | None = None
        self._backward: Fault | None = None
        self._sizes: dict[str, float] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, module in [*self._model.named_modules()][1:]:
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                stack.enter_context(module.register_forward_hook(partial(self._leave, name)))
            yield

    def see_loss(self, total: Tensor) -> None:
        """Then the backward pass, if the forward one was sound."""
        if not total.isfinite():
            self._forward = self._forward or Fault("head", "gives a loss that is NaN or infinite")
        if self._forward:
            return
        named = {name: p for name, p in self._model.named_parameters() if p.requires_grad}
        gradients = torch.autograd.grad(total, [*named.values()], allow_unused=True)
        for name, gradient in reversed([*zip(named, gradients, strict=True)]):
            self._see_gradient(name.rpartition(".")[0], gradient)

    @property
    def broken(self) -> Fault | None:
        return self._forward or self._backward

    @property
    def loudest(self) -> Fault:
        """For a loss that is finite: the first whose output is huge, or else the largest."""
        huge = (name for name, size in self._sizes.items() if size >= _HUGE)
        name = next(huge, max(self._sizes, key=self._sizes.__getitem__))
        return Fault(name, f"gives values of size {self._sizes[name]:.3g}")

    def _enter(self, name: str, _: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        # No module has returned it, so it was made by the one that is making this call.
        if _is_broken(arguments[:1]):
            self._forward = self._forward or Fault(self._open[-1], "computes NaN or infinity")
        self._open.append(name)
        if arguments and isinstance(arguments[0], Tensor) and arguments[0].requires_grad:
            own = arguments[0].clone()  # so its gradient is only what comes through this module
            own.register_hook(partial(self._see_gradient, name))
            return own, *arguments[1:]
        return arguments

    def _leave(self, name: str, module: nn.Module, arguments: Any, result: Any) -> None:
        self._open.pop()
        value, losses, _ = result if isinstance(result, Output) else Output(result)
        if isinstance(value, Tensor) and value.requires_grad:  # what its caller makes of it
            value.register_hook(partial(self._see_gradient, self._open[-1]))
        if _is_broken([value, *losses.values()]):
            self._forward = self._forward or Fault(name, "returns NaN or infinity")
        if isinstance(value, Tensor) and value.numel():
            size = value.detach().double().square().mean().sqrt().item()
            self._sizes.setdefault(name, size if math.isfinite(size) else 0)

    def _see_gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None and not gradient.isfinite().all():
            self._backward = self._backward or Fault(name, "has a gradient that is NaN or infinite")


def _is_broken(values: object) -> bool:
    """−∞ passes, since a mask is made of it."""
    tensors = (x for x in tree_leaves(values) if isinstance(x, Tensor))
    return any(x.isnan().any() or x.isposinf().any() for x in tensors)
