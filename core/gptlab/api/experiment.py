"""An experiment: a name and some settings."""

import copy
from collections.abc import Iterable
from typing import Any

from gptlab.api.request import make_request
from gptlab.api.run import Run
from gptlab.api.train import start_run
from gptlab.config.resolve import Layer
from gptlab.plugins.load import Plugin, as_plugins, load_registry


class Experiment:
    """Settings are spelt like the flags, with underscores: `Experiment("mine", pos="rope")`."""

    def __init__(self, name: str, /, *, plugins: Iterable[Plugin] = (), **settings: Any) -> None:
        self.name = name
        self.plugins = as_plugins(plugins)
        self._layers: tuple[Layer, ...] = (settings,)

    def but(self, name: str, /, *, plugins: Iterable[Plugin] = (), **settings: Any) -> "Experiment":
        """A new experiment: this one with some changes."""
        changed = copy.copy(self)
        changed.name = name
        changed.plugins = self.plugins + as_plugins(plugins)
        changed._layers = (*self._layers, settings)
        return changed

    def run(self, *, plugins: Iterable[Plugin] = (), **settings: Any) -> Run:
        """Train it, with `settings` in the place of flags."""
        registry = load_registry(self.plugins + as_plugins(plugins))
        return start_run(make_request(self.name, self._layers, [settings], registry), registry)

    def __repr__(self) -> str:
        settings = {key: value for layer in self._layers for key, value in layer.items()}
        listed = "".join(f", {key}={value!r}" for key, value in settings.items())
        return f"Experiment({self.name!r}{listed})"


def layers_of(experiment: Experiment) -> tuple[Layer, ...]:
    return experiment._layers


def train(*, plugins: Iterable[Plugin] = (), **settings: Any) -> Run:
    """Train GPT-2, changed by `settings`: `train(norm="rmsnorm", steps=200)`."""
    return Experiment("baseline").run(plugins=plugins, **settings)
