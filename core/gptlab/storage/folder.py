"""The files of one run, and the listener that writes its metrics and summary."""

import json
import os
import shlex
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gptlab.events import Ended, Event, Logged, Sampled
from gptlab.support.errors import GptlabError
from gptlab.support.files import read_record, reading, replacing, to_json, write_record, writing


def quoted(path: object) -> str:
    """For a command that the user will paste."""
    return f'"{path}"' if os.name == "nt" else shlex.quote(str(path))


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path = Path(os.path.expanduser(path))  # noqa: PTH111 (Path's can raise)
        self.config = path / "config.json"
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.vocabulary = path / "vocabulary.json"
        self.data_files = path / "data-files.json"
        self.sample = path / "sample.txt"
        self.last = path / "model.safetensors"
        self.best = path / "best.safetensors"
        self.checkpoint = path / "checkpoint.safetensors"

    @classmethod
    def fresh(cls, name: str) -> "RunFolder":
        stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
        path, attempt = Path("runs", stem), 1
        with writing(path):
            path.parent.mkdir(exist_ok=True)
            while True:
                try:
                    path.mkdir()
                    return cls(path)
                except FileExistsError:
                    attempt += 1
                    path = path.with_name(f"{stem}-{attempt}")

    def refuse_if_taken(self, plugin_files: Iterable[Path] = ()) -> None:
        results = [self.config, self.metrics, self.summary, self.last, self.best, self.checkpoint]
        with writing(self.path):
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
        plugins = "".join(f" --plugin {quoted(file)}" for file in plugin_files)
        return f"run-exp resume {quoted(self.path)}{plugins}"

    def read_config(self) -> dict[str, Any]:
        with reading(self.config):
            if not self.config.is_file():
                raise GptlabError(f"{self.path} is not a run folder: there is no {self.config}.")
        record = read_record(self.config)
        kinds = {"name": str, "options": dict, "data": dict, "plugins": list, "changes": list}
        with reading(self.config):
            for key, kind in kinds.items():
                if not isinstance(record[key], kind):
                    raise TypeError(f"{key} is not a {kind.__name__}")
        return record

    def read_summary(self) -> dict[str, Any]:
        """A run that is going on, or was killed, has only the status `unfinished`."""
        return read_record(self.summary) if self.summary.exists() else {"status": "unfinished"}

    def status(self) -> str:
        with reading(self.summary):
            return str(self.read_summary()["status"])

    def has_ended(self) -> bool:
        """For good: there is nothing left to resume."""
        return self.status() in ("finished", "diverged")

    def read_metrics(self) -> list[dict[str, Any]]:
        if not self.metrics.exists():
            return []
        with reading(self.metrics):
            *whole_lines, _ = self.metrics.read_bytes().split(b"\n")  # a kill can cut the last
            return [dict(json.loads(line)) for line in whole_lines if line.strip()]

    def weights(self, which: str) -> Path:
        candidates = [self.best] if which == "best" else [self.last, self.checkpoint]
        for path in candidates:
            if path.exists():
                return path
        other = " Try --weights best." if which == "last" and self.best.exists() else ""
        why = " They are chosen on a validation split." if which == "best" else other
        raise GptlabError(f"{self.path} has no {which} weights: there is no {candidates[0]}.{why}")

    def rewind(self, step: float) -> None:
        """Forget what was logged after `step`, which a resumed run will log again."""
        with reading(self.metrics):
            rows = [row for row in self.read_metrics() if row["step"] <= step]
        with replacing(self.metrics) as partial:
            partial.write_text("".join(map(_line, rows)), encoding="utf-8", newline="")
            self.summary.unlink(missing_ok=True)

    def flush_metrics(self) -> None:
        """So that a checkpoint is never ahead of the metrics after a power cut."""
        with writing(self.metrics), self.metrics.open("ab") as file:
            os.fsync(file.fileno())

    def __call__(self, event: Event) -> None:
        match event:
            case Logged(metrics):
                with writing(self.metrics), self.metrics.open("ab") as file:
                    file.write(_line(metrics).encode())
            case Sampled(_, text):
                with replacing(self.sample) as partial:
                    partial.write_text(text, encoding="utf-8")
            case Ended(summary):
                write_record(self.summary, summary)


def _line(row: Mapping[str, Any]) -> str:
    return to_json(row) + "\n"
