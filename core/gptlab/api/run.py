"""A run folder, read from Python."""

import os
from collections.abc import Iterable
from typing import Any

from gptlab.api.trained import TrainedModel
from gptlab.config.variants import Registry
from gptlab.plugins.load import Plugin, load_registry
from gptlab.storage.folder import RunFolder


class Run:
    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        plugins: Iterable[Plugin] = (),
        _registry: Registry | None = None,
    ) -> None:
        self.folder = RunFolder(folder).path
        self._files = RunFolder(self.folder.absolute())
        self._record = self._files.read_config()
        self._plugins, self._registry = plugins, _registry

    @property
    def settings(self) -> dict[str, Any]:
        """Every resolved option, keyed like the flags."""
        return dict(self._record["options"])

    @property
    def summary(self) -> dict[str, Any]:
        return self._files.read_summary()

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One row for each logged step."""
        return self._files.read_metrics()

    def load(self, weights: str = "last", **machine: Any) -> TrainedModel:
        """The model with its `last` or `best` weights."""
        registry = self._registry or load_registry(self._plugins)
        return TrainedModel(str(self._files.path), registry, weights, machine)

    def sample(self, prompt: str = "", **sampling: Any) -> str:
        return self.load().sample(prompt, **sampling)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"
