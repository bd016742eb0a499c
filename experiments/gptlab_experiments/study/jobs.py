"""One run of a study: the key that says when it can be reused, and its folder."""

import dataclasses
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gptlab.api.prepare import check_enough_text, describe_data
from gptlab.api.request import Request
from gptlab.config.diff import file_name
from gptlab.config.variants import Registry
from gptlab.data.batches import Windows
from gptlab.data.corpus import Corpus
from gptlab.model.build import outline
from gptlab.model.cost import Cost, cost_of
from gptlab.plugins.provenance import all_sources, library_versions
from gptlab.storage.fine_tuning import corpus_for
from gptlab.storage.folder import RunFolder
from gptlab.storage.sources import open_stored
from gptlab.support.files import fingerprint
from gptlab.training.machine import target
from gptlab_experiments.study.design import OUTPUT_KEYS, Cell, public_name

_NOT_IN_KEY = {"data", "init_from", "device", "threads", "checkpoint_every", *OUTPUT_KEYS}
"""Paths count by their content, and a device by its type."""


@dataclass(frozen=True)
class Job:
    label: str
    request: Request
    folder: Path
    code: dict[str, str | None]
    """Fingerprints of the source that the key was made from."""
    in_process: bool
    """A plugin with no source file cannot be loaded elsewhere, nor be known to be unchanged."""

    def status(self) -> str:
        return RunFolder(self.folder).status()

    def is_done(self) -> bool:
        return RunFolder(self.folder).has_ended()

    def describe(self) -> dict[str, Any]:
        """All that a worker needs, as JSON."""
        return vars(self.request) | {"config": self.request.config.settings(), "code": self.code}


@dataclass(frozen=True)
class Workload:
    corpus: Corpus
    cost: Cost
    windows: Windows

    @property
    def tokens(self) -> int:
        return self.windows.tokens_seen(self.windows.steps)

    @property
    def tokens_per_update(self) -> int:
        return self.windows.per_update * self.windows.context


class JobMaker:
    def __init__(self, folder: Path, study: str, registry: Registry) -> None:
        self._folder, self._study, self.registry = folder, study, registry
        self._corpora: dict[object, tuple[Corpus, str | None]] = {}
        self._costs: dict[str, Cost] = {}
        self._sources = all_sources(registry)  # once, as they were loaded and checked
        self._attempt = secrets.token_hex(8)

    def _inputs(self, cell: Cell) -> tuple[Corpus, str | None]:
        """The corpus, and a fingerprint of the weights that the run starts from."""
        config = cell.request.config
        source = config.training.init_from
        key = dataclasses.replace(config.data, stride=None), source
        if key not in self._corpora:
            corpus = corpus_for(config, self.registry)
            describe_data(config, corpus)
            self._corpora[key] = corpus, source and open_stored(source, self.registry).fingerprint()
        return self._corpora[key]

    def workload(self, cell: Cell) -> Workload:
        config, corpus = cell.request.config, self._inputs(cell)[0]
        check_enough_text(config, corpus)
        if cell.label not in self._costs:
            self._costs[cell.label] = cost_of(outline(config, self.registry, corpus.vocab_size))
        windows = Windows.plan(config, len(corpus.train.tokens))
        return Workload(corpus, self._costs[cell.label], windows)

    def _code(self, cell: Cell) -> dict[str, str | None]:
        selected = self.registry.selected(cell.request.config.settings())
        return {
            name: self._sources[name]
            for name in ["core", *(f"{v.slot}={v.name}" for v in selected)]
        }

    def key(self, cell: Cell) -> str:
        config = cell.request.config
        settings = {k: v for k, v in config.settings().items() if k not in _NOT_IN_KEY}
        corpus, weights = self._inputs(cell)
        sources = [source or self._attempt for source in self._code(cell).values()]
        code = sources, library_versions()["torch"]
        return fingerprint(settings, corpus.describe(), weights, code, target(config.machine))

    def job(self, cell: Cell, seed: int, phase: str) -> Job:
        cell = cell.but(seed=seed)
        key, config = self.key(cell), cell.request.config
        runs = self._folder / "runs"
        # By its key alone, since a control can be the same run at every varied value.
        folder = next(runs.glob(f"*-{key}"), runs / f"{file_name(cell.name)}-s{seed}-{key}")
        arm = cell.label if config.output.wandb_text else public_name(cell.label)
        tuning = f" lr={config.training.lr:g}" if phase == "tuning" else ""
        request = dataclasses.replace(
            cell.but(out=str(folder)).request,
            study=self._study,
            study_phase=phase,
            arm=arm + tuning,
        )
        origins = map(self.registry.origin, self.registry.selected(config.settings()))
        in_process = self.registry.listens_in_memory or any(o.kind == "memory" for o in origins)
        return Job(
            f"{cell.label}{tuning}, seed {seed}", request, folder, self._code(cell), in_process
        )
