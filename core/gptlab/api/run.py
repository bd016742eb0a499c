"""A run on disk, with its settings, its results and its weights."""

import functools
import os
from collections.abc import Iterable
from typing import Any

from gptlab.api.trained_model import TrainedModel
from gptlab.config.registry import Registry
from gptlab.plugins.load import Plugin, load_registry
from gptlab.storage.folder import RunFolder
from gptlab.support.files import read_record
from gptlab.training.progress import Summary


class Run:
    """A run's folder, with its settings, its results and its weights."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        plugins: Iterable[Plugin] = (),
        _registry: Registry | None = None,
    ) -> None:
        self.folder = RunFolder(folder).path
        self.files = RunFolder(self.folder.absolute())
        self.record = self.files.read_record()
        self._plugins, self._registry = plugins, _registry

    @property
    def settings(self) -> dict[str, Any]:
        """Every resolved option, keyed like the flags."""
        return dict(self.record.options)

    @property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json, or only the status `unfinished` if there is none yet."""
        path = self.files.summary
        status = self.files.status()  # raises if the file is damaged
        if not path.exists():
            return {"status": status}
        return self.files.migrate_summary(read_record(path))

    @functools.cached_property
    def outcome(self) -> Summary:
        """The summary as a dataclass. The run must have ended."""
        return self.files.read_summary()

    @property
    def has_diverged(self) -> bool:
        """Whether training stopped because the loss became NaN or exploded."""
        return self.outcome.status == "diverged"

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl, one for each logged step."""
        return self.files.read_metrics()

    def load(self, weights: str = "last", **machine: Any) -> TrainedModel:
        """Load the model with its `last` or `best` weights. `machine` is as in `gptlab.load`."""
        registry = self._registry or load_registry(self._plugins)
        return TrainedModel(str(self.files.path), registry, weights, machine)

    def sample(self, prompt: str = "", **sampling: Any) -> str:
        """Load the model, and return `prompt` followed by the text that it generates."""
        return self.load().sample(prompt, **sampling)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"
