"""Plugins' listeners. They hear a row before it is written, and all else after gptlab's own."""

import dataclasses
import numbers

from torch import Tensor

from gptlab.events import Backpropagated, Event, Listener, Logged
from gptlab.support.console import note


class PluginListener:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._refused: set[str] = set()
        self._raised: BaseException | None = None

    def first(self, event: Event) -> None:
        # Only for those that ask, since a listener may store or print every event that it hears.
        if isinstance(event, Backpropagated) and hasattr(self._listener, "before_clipping"):
            self._measure(self._listener.before_clipping, event)
        elif isinstance(event, Logged):
            try:
                self._measure(self._listener, event)
            except BaseException as error:  # one that stops a run at a row still gets it written
                self._raised = error

    def last(self, event: Event) -> None:
        raised, self._raised = self._raised, None
        if raised:
            raise raised
        if not isinstance(event, Backpropagated | Logged):
            self._listener(event)

    def _measure(self, listener: Listener, event: Backpropagated | Logged) -> None:
        """It gets a copy, so that it can add numbers but change none of ours."""
        listener(own := dataclasses.replace(event, metrics=dict(event.metrics)))
        for name in [name for name in own.metrics if name not in event.metrics]:
            value: object = own.metrics[name]
            value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
            if isinstance(name, str) and isinstance(value, numbers.Real):
                event.metrics[name] = float(value)
            elif name not in self._refused:
                self._refused.add(name)
                note(f"A listener's metric {name!r} is not one number, so it is not logged.")
