"""Plugins' listeners. They hear a row before it is written, and all else after gptlab's own."""

import dataclasses
import numbers

from torch import Tensor

from gptlab.events import Backpropagated, Event, Listener, Logged
from gptlab.support.console import note
from gptlab.training.loop import Keep


class Measurer:
    """A listener may add numbers to a row. It gets a copy, so that it can change none of ours."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._refused: set[str] = set()

    def __call__(self, event: Event | Keep) -> None:
        if not isinstance(event, Backpropagated | Logged):
            return
        self._listener(own := dataclasses.replace(event, metrics=dict(event.metrics)))
        for name in [name for name in own.metrics if name not in event.metrics]:
            value: object = own.metrics[name]
            value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
            if isinstance(name, str) and isinstance(value, numbers.Real):
                event.metrics[name] = float(value)
            elif name not in self._refused:
                self._refused.add(name)
                note(f"A listener's metric {name!r} is not one number, so it is not logged.")


def tell_the_rest(listener: Listener, event: Event | Keep) -> None:
    if not isinstance(event, Backpropagated | Logged | Keep):
        listener(event)
