"""The listener that writes a run's folder."""

import os

from gptlab.events import Ended, Event, Logged, Sampled
from gptlab.storage.checkpoint import load_weights, read_weights, save_checkpoint, save_weights
from gptlab.storage.folder import RunFolder
from gptlab.support.files import atomic_write, to_json, write_errors, write_record
from gptlab.training.loop import Keep
from gptlab.training.step import Trainer


class FolderWriter:
    def __init__(self, folder: RunFolder, trainer: Trainer, keeps_best: bool) -> None:
        self._folder, self._trainer, self._keeps_best = folder, trainer, keeps_best

    def __call__(self, event: Event | Keep) -> None:
        folder = self._folder
        match event:
            case Logged(metrics):
                with write_errors(folder.metrics), folder.metrics.open("ab") as file:
                    file.write(f"{to_json(metrics)}\n".encode())
            case Keep("checkpoint", progress):
                # So that a checkpoint is never ahead of the metrics after a power cut.
                with write_errors(folder.metrics), folder.metrics.open("ab") as file:
                    os.fsync(file.fileno())
                save_checkpoint(folder.checkpoint, self._trainer, progress)
            case Keep("earlier", progress):
                load_weights(self._trainer.model, read_weights(folder.best), folder.best)
                save_weights(folder.last, self._trainer.model, progress.best_step or 0)
            case Keep(kind, progress) if kind == "last" or self._keeps_best:
                path = folder.best if kind == "best" else folder.last
                save_weights(path, self._trainer.model, progress.step)
            case Sampled(_, text):
                with atomic_write(folder.sample) as partial:
                    partial.write_text(text, encoding="utf-8", newline="")
            case Ended(summary):
                write_record(folder.summary, summary)
                if summary["status"] == "finished":
                    folder.checkpoint.unlink(missing_ok=True)
