"""Looking inside a pass without changing the model: for probes, estimates and checks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from gptlab.model.gpt import GPT, TensorFunction


@contextmanager
def wrap_layers(
    model: GPT, wrapper: Callable[[int, TensorFunction, Tensor], Tensor]
) -> Iterator[None]:
    """Each layer is run by `wrapper(index, layer, x)`. A hook could not tell shared ones apart."""

    def wrap(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        x, context, layers = arguments
        return x, context, [partial(wrapper, index, layer) for index, layer in enumerate(layers)]

    with model.stack.register_forward_pre_hook(wrap):
        yield


@contextmanager
def wrap_method(module: nn.Module, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Each call of it goes to `wrapper(method, *arguments)`."""
    own = vars(module).get(name)
    vars(module)[name] = partial(wrapper, getattr(module, name))
    try:
        yield
    finally:
        del vars(module)[name]
        vars(module).update({name: own} if own else {})
