"""Finished runs, read back and gathered into arms."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gptlab.storage.folder import RunFolder
from gptlab.support.files import reading

COSTS = ("params", "active_params", "flops_per_token", "kv_bytes_per_token")
MEASURED = ("tokens", "epochs", "train_seconds", "tokens_per_second", "peak_memory_mb")


@dataclass(frozen=True)
class Result:
    folder: Path
    record: Mapping[str, Any]
    summary: Mapping[str, Any]
    metrics: list[dict[str, Any]]

    @classmethod
    def read(cls, path: Path) -> "Result | None":
        """None for a run that has neither finished nor diverged."""
        folder = RunFolder(path)
        record, summary = folder.read_config(), folder.read_summary()
        if not folder.has_ended():
            return None
        with reading(folder.summary):
            facts = {key: summary[key] for key in (*MEASURED, "val_loss", "val_bpb")}
        with reading(folder.config):
            facts |= {key: record["cost"][key] for key in COSTS}
        return cls(path, record, summary | facts, folder.read_metrics())

    @property
    def settings(self) -> Mapping[str, Any]:
        settings: Mapping[str, Any] = self.record["options"]
        return settings

    @property
    def diverged(self) -> bool:
        return bool(self.summary["status"] == "diverged")


@dataclass
class Arm:
    """Runs that differ only in their seed."""

    name: str
    results: dict[int, Result] = field(default_factory=dict)
    failed: list[int] = field(default_factory=list)
    """Seeds whose run ended in an error, which unlike divergence says nothing of the arm."""

    @property
    def example(self) -> Result:
        return next(iter(self.results.values()))

    def mean(self, key: str) -> float | None:
        values = [r.summary[key] for r in self.results.values() if not r.diverged]
        return statistics.fmean(values) if values and None not in values else None

    def describe(self) -> dict[str, Any]:
        costs = {key: self.example.summary[key] if self.results else None for key in COSTS}
        means = {key: self.mean(key) for key in ("val_loss", "val_bpb", *MEASURED)}
        runs = [str(result.folder) for result in self.results.values()]
        return {"name": self.name, "runs": runs} | costs | means


@dataclass
class Group:
    """A control, first, and the arms that are compared with it."""

    arms: list[Arm]
    title: str = ""
    vary: dict[str, Any] | None = None
    """The one setting, and its value here, that tells this group from the others."""
    tuned: bool = False
