"""Passing events to a plugin's listener, which may add metrics but cannot change gptlab's."""

import dataclasses
import numbers

from torch import Tensor

from gptlab.events import Backpropagated, Event, Listener, Logged
from gptlab.support.console import note


class PluginListener:
    """Splits a plugin's listener in two, to be called before and after gptlab's own listeners."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._rejected_metrics: set[str] = set()
        self._pending_error: BaseException | None = None

    def before_builtins(self, event: Event) -> None:
        """Pass on the events to which the plugin may add metrics, before those are written."""
        # Backpropagated is opt-in, since a listener may store or print every event that it gets.
        if isinstance(event, Backpropagated) and hasattr(self._listener, "before_clipping"):
            self._collect_metrics(self._listener.before_clipping, event)
        # A fine-tune's row at step 0 lacks the variants' metrics, on which a listener may rely.
        elif isinstance(event, Logged) and event.metrics["step"]:
            try:
                self._collect_metrics(self._listener, event)
            except BaseException as error:
                # Raised later, so that the row at which a listener stops a run is still written.
                self._pending_error = error

    def after_builtins(self, event: Event) -> None:
        """Pass on every other event, or raise an error that the plugin raised earlier."""
        error, self._pending_error = self._pending_error, None
        if error:
            raise error
        if not isinstance(event, Backpropagated | Logged):
            self._listener(event)

    def _collect_metrics(self, listener: Listener, event: Backpropagated | Logged) -> None:
        """Call `listener` on a copy of `event`, and add the new scalar metrics to the original."""
        copy = dataclasses.replace(event, metrics=dict(event.metrics))
        listener(copy)
        for name in [name for name in copy.metrics if name not in event.metrics]:
            value: object = copy.metrics[name]
            if isinstance(value, Tensor) and value.numel() == 1:
                value = value.item()
            if isinstance(name, str) and isinstance(value, numbers.Real):
                event.metrics[name] = float(value)
            elif name not in self._rejected_metrics:
                self._rejected_metrics.add(name)
                note(f"A listener's metric {name!r} is not one number, so it is not logged.")
