"""A run's folder: where its files are, and reading and checking them."""

import dataclasses
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gptlab.config.options import Option, flag, format_value, keys_of
from gptlab.config.resolve import Labels, Overrides
from gptlab.config.schema import CORE_OPTIONS, SHAPE, MachineConfig
from gptlab.data.corpus import CorpusRecord
from gptlab.data.task_batches import TaskMetric
from gptlab.model.cost import Cost
from gptlab.plugins.records import PluginRecord
from gptlab.storage import migrations
from gptlab.support.console import shell_quote
from gptlab.support.errors import GptlabError
from gptlab.support.files import (
    ABSENT_IF_NONE,
    atomic_write,
    from_json,
    read_dataclass,
    read_errors,
    to_json,
    write_errors,
)
from gptlab.training.progress import AXES, Summary

_ALWAYS_STORED = (*SHAPE, *keys_of(MachineConfig), "data", "seed", "lr", "eval_tokens", "log_every")
"""Settings that every release has stored. A run may be older than any of the others."""


@dataclass(frozen=True)
class CostRecord(Cost):
    """A model's size and compute as a run stores them, with the size of its KV cache."""

    kv_bytes_per_token: int


@dataclass(frozen=True, kw_only=True)
class RunRecord(Labels):
    """The content of a run's config.json."""

    options: dict[str, Any]
    steps: int
    cost: CostRecord
    data: CorpusRecord
    source: str
    versions: dict[str, str]
    plugins: list[PluginRecord]
    inputs: dict[str, str]
    """Fingerprints of what the run depends on besides its settings. Empty if unknown."""
    leaks: list[str] | None = None
    """The variants that see what they must predict. None if that is unknown."""
    may_leak: bool = False
    """Whether a check for leaks found none, but could not have seen one."""
    training_leaks: list[str] | None = dataclasses.field(default=None, metadata=ABSENT_IF_NONE)
    """The variants that see later tokens or other sequences in training, but not in evaluation."""
    was_checked: bool
    """Whether it was checked for leaks before training, as a study's runs are."""
    overlap: float | None = None
    """The fraction of the validation split that is a copy of training text, if that is known."""
    init_overlap: float | None = None
    """The fraction of it that --init-from's model or a teacher was trained on, if known."""
    task_metric: TaskMetric | None = dataclasses.field(default=None, metadata=ABSENT_IF_NONE)
    precision_asked: str
    """The value of --precision before `auto` or `fastest` was resolved for a device."""

    @property
    def device_type(self) -> str:
        """The type of device that the run trained on, such as `cuda`, without its index."""
        return str(self.options["device"]).partition(":")[0]


@dataclass(frozen=True)
class DataFiles:
    """The content of a run's data-files.json."""

    files: dict[str, str]
    """Each source file's name, with a hash of its content."""
    readers: list[str]
    """The plugins that read them."""


def _check_setting(option: Option, value: Any) -> None:
    """Raise ValueError unless a stored `value` is valid for `option` and has the right type."""
    try:
        parsed = option.parse(value)
    except GptlabError as error:
        raise ValueError(str(error)) from None
    if from_json(to_json(parsed)) != value:
        raise ValueError(f"{option.key} is {value!r}, not {to_json(parsed)}")


def _checked_row(row: dict[str, Any]) -> dict[str, Any]:
    """Return a row of metrics, or raise ValueError if it lacks an axis or holds a non-number."""
    for key, value in (dict.fromkeys(AXES) | row).items():
        if not isinstance(value, int | float) and (value is not None or key in AXES):
            raise ValueError(f"a row's {key} is not a number")
    return row


def _as_flags(plugin_files: Iterable[Path]) -> str:
    """Format files as --plugin flags, to append to a command that the user will paste."""
    return "".join(f" --plugin {shell_quote(file)}" for file in plugin_files)


class RunFolder:
    """The paths of one run's files, with methods that read them."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path = Path(os.path.expanduser(path))  # noqa: PTH111 (Path's can raise)
        self.config = path / "config.json"
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.vocabulary = path / "vocabulary.json"
        self.data_files = path / "data-files.json"
        self.sample = path / "sample.txt"
        self.plugin_source = path / "plugin-source"
        self.last = path / "model.safetensors"
        self.best = path / "best.safetensors"
        self.checkpoint = path / "checkpoint.safetensors"

    @classmethod
    def fresh(cls, name: str) -> "RunFolder":
        """Create an empty folder under runs/, named after `name` and the time."""
        stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
        path, attempt = Path("runs", stem), 1
        with write_errors(path):
            path.parent.mkdir(exist_ok=True)
            while True:
                try:
                    path.mkdir()
                    return cls(path)
                except FileExistsError:
                    attempt += 1
                    path = path.with_name(f"{stem}-{attempt}")

    def refuse_if_taken(self, plugin_files: Iterable[Path] = ()) -> None:
        """Raise if starting a run in this folder would overwrite a file."""
        results = [self.config, self.metrics, self.summary, self.last, self.best, self.checkpoint]
        with write_errors(self.path):
            if self.path.exists() and not self.path.is_dir():
                raise GptlabError(f"--out {self.path} is a file. Name a folder.")
            # This file is written first. Without it, a file with one of our names is not ours.
            is_ours = self.data_files.exists()
            names = results if is_ours else [*results, self.vocabulary, self.sample]
            taken = [path.name for path in names if path.exists()]
        if not taken:
            return
        message = f"{self.path} already holds {'a run' if is_ours else taken[0]}"
        message += ", which is never overwritten."
        if is_ours and not self.has_ended():
            message += f" Continue it with:\n  {self.resume_command(plugin_files)}"
        raise GptlabError(f"{message}\nFor a new run, choose another --out.")

    def resume_command(self, plugin_files: Iterable[Path]) -> str:
        """Return the shell command that resumes this run with the given plugins."""
        return f"run-exp resume {shell_quote(self.path)}{_as_flags(plugin_files)}"

    def how_to_train_longer(self, budget: Overrides, plugin_files: Iterable[Path]) -> str:
        """Return advice, with a shell command, on training these weights for a further `budget`."""
        flags = "".join(f" {flag(key)} {format_value(value)}" for key, value in budget.items())
        first = "" if self.has_ended() else "Resume it without that flag, to its end. "
        return (
            f"{first}To train for longer in a new run, from its weights, text and settings:\n"
            f"  run-exp --init-from {shell_quote(self.path)}{flags}{_as_flags(plugin_files)}"
        )

    def read_record(self) -> RunRecord:
        """Read and validate config.json, with defaults for settings that are newer than it."""
        with read_errors(self.config):
            if self.path.suffix == ".py" and self.path.is_file():
                raise GptlabError(
                    f"{self.path} is not a run folder, and an experiment's file has no weights. "
                    f"Train it, and then name its run:\n  run-exp {shell_quote(self.path)}"
                )
            if not self.config.is_file():
                raise GptlabError(f"{self.path} is not a run folder: there is no {self.config}.")
            record = read_dataclass(RunRecord, self.config, migrations.migrate_config)
            for key in (*(CORE_OPTIONS.keys() & record.options.keys()), *_ALWAYS_STORED):
                _check_setting(CORE_OPTIONS[key], record.options[key])
            if "torch" not in record.versions or record.data.vocab_size < 1:
                raise ValueError("it lacks torch's version, or a vocabulary")
            return dataclasses.replace(
                record, options=migrations.with_later_options(record.options)
            )

    def write_plugin_source(self, files: Iterable[tuple[Path, bytes]]) -> None:
        """Store the source of the run's plugins, for the user to get back. gptlab never runs it."""
        for name, source in files:
            if not (self.plugin_source / name).exists():
                with atomic_write(self.plugin_source / name) as temporary:
                    temporary.write_bytes(source)

    def find_plugin_source(self, plugin: PluginRecord) -> Path | None:
        """Return the stored copy of a plugin's file, or else its folder, if the run has one."""
        folders = self.plugin_source.iterdir() if self.plugin_source.is_dir() else ()
        for folder in (each for each in folders if each.name in (plugin.source, plugin.definition)):
            return next((f for f in sorted(folder.rglob("*")) if f.name == plugin.name), folder)
        return None

    def read_data_files(self) -> DataFiles:
        """Read data-files.json."""
        return read_dataclass(DataFiles, self.data_files, migrations.migrate_data_files)

    def migrate_summary(self, summary: dict[str, Any]) -> dict[str, Any]:
        """Upgrade the content of this run's summary.json."""
        return migrations.migrate_summary(
            summary,
            vocab_size=lambda: self.read_record().data.vocab_size,
            first_loss=lambda: next(iter(self.read_metrics()), {}).get("train/loss"),
        )

    def read_summary(self) -> Summary:
        """Read and validate summary.json."""
        summary = read_dataclass(Summary, self.summary, self.migrate_summary)
        has_validated = summary.best_val_loss is not None
        with read_errors(self.summary):
            if summary.status == "finished" and has_validated and summary.val_loss is None:
                raise ValueError("a finished run has no val_loss")
        return summary

    def status(self) -> str:
        """Return the run's status, which is `unfinished` if it is in progress or was killed."""
        return self.read_summary().status if self.summary.exists() else "unfinished"

    def has_ended(self) -> bool:
        """Return whether the run finished or diverged, so that it cannot be resumed."""
        return self.status() in ("finished", "diverged")

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the complete rows of metrics.jsonl, or none if the file does not exist yet."""
        if not self.metrics.exists():
            return []
        with read_errors(self.metrics):
            *whole_lines, _ = self.metrics.read_bytes().split(b"\n")  # a kill can cut the last
            return [_checked_row(from_json(line)) for line in whole_lines if line.strip()]

    def weights(self, which: str) -> Path:
        """Return the file that holds the `last` or `best` weights, and raise if there is none."""
        candidates = [self.best] if which == "best" else [self.last, self.checkpoint]
        if which == "best" and self.status() == "finished":
            summary = self.read_summary()
            if summary.best_step == summary.steps:
                candidates.append(self.last)
        for path in candidates:
            if path.exists():
                return path
        other = " Try --weights best." if which == "last" and self.best.exists() else ""
        why = " They are chosen on a validation split." if which == "best" else other
        raise GptlabError(f"{self.path} has no {which} weights: there is no {candidates[0]}.{why}")

    def rewind(self, step: float) -> None:
        """Delete the summary and the metrics after `step`, which a resumed run will log again."""
        rows = [row for row in self.read_metrics() if row["step"] <= step]
        with atomic_write(self.metrics) as temporary:
            temporary.write_text(
                "".join(to_json(row) + "\n" for row in rows), encoding="utf-8", newline=""
            )
            self.summary.unlink(missing_ok=True)
