"""The listener that writes a run's metrics, sample and summary to its folder."""

from gptlab.events import Ended, Event, Logged, Sampled
from gptlab.storage.folder import RunFolder
from gptlab.support.files import atomic_write, to_json, write_errors, write_record


class FolderWriter:
    """Writes metrics.jsonl, sample.txt and summary.json as their events arrive."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def __call__(self, event: Event) -> None:
        folder = self._folder
        match event:
            case Logged(metrics):
                with write_errors(folder.metrics), folder.metrics.open("ab") as file:
                    file.write(f"{to_json(metrics)}\n".encode())
            case Sampled(_, text):
                with atomic_write(folder.sample) as temporary:
                    temporary.write_text(text, encoding="utf-8", newline="")
            case Ended(summary):
                write_record(folder.summary, summary)
                if summary["status"] == "finished":  # there is nothing left to resume
                    folder.checkpoint.unlink(missing_ok=True)
