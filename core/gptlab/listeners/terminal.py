"""The listener that shows a run's progress on standard error."""

import time
from collections.abc import Mapping

from gptlab.events import Ended, Event, Logged, Noted, Sampled, Started, Stepped
from gptlab.support.console import format_count, format_duration, note, progress_bar

_PLAIN_LINE_EVERY = 15.0
"""Seconds between lines where there is no terminal to draw a bar on."""


class Terminal:
    """Shows a progress bar, the losses at each validation, notes and the final sample."""

    def __init__(self) -> None:
        self._bar = progress_bar()
        self._task = self._bar.add_task("Training", detail="")
        self._steps = 0
        self._last_line = time.monotonic()

    def __call__(self, event: Event) -> None:
        match event:
            case Started(step=step, steps=steps):
                self._steps = steps
                self._bar.reset(self._task, total=self._steps, completed=step)
                self._bar.start()
            case Stepped(step):
                self._bar.update(self._task, completed=step)
            case Logged(metrics):
                self._show(metrics)
            case Noted(text):
                note(text)
            case Sampled(_, text):
                self._close()
                note(f"--- sample ---\n{text}\n--------------")
            case Ended():
                self._close()

    def _close(self) -> None:
        """Remove the progress bar, if it is showing."""
        if self._bar.live.is_started:
            self._bar.stop()

    def _show_start(self, row: Mapping[str, float]) -> None:
        """Print a fine-tune's validation loss at step 0, beside that of its source."""
        if "val/loss" not in row:
            return
        line = f"step {0:>{len(str(self._steps))}}/{self._steps}  val {row['val/loss']:.4f}"
        if "val/source_loss" in row:
            line += f", against {row['val/source_loss']:.4f} for the model of --init-from"
        note(line)

    def _show(self, row: Mapping[str, float]) -> None:
        """Update the bar with a row of metrics, and print a line if it validated or one is due."""
        step = int(row["step"])
        if not step:
            self._show_start(row)
            return
        detail = (
            f"loss {row['train/loss']:.3f}  {format_count(row['perf/tokens_per_second'])} tokens/s"
        )
        self._bar.update(self._task, detail=detail)
        is_overdue = self._bar.disable and time.monotonic() - self._last_line > _PLAIN_LINE_EVERY
        if not (row.keys() & {"train/eval_loss", "val/loss"} or is_overdue):
            return
        line = f"step {step:>{len(str(self._steps))}}/{self._steps}  {detail}"
        if "val/loss" in row:
            line += f"  val {row['val/loss']:.4f}"
        if "val/accuracy" in row:
            line += f"  accuracy {row['val/accuracy']:.3f}"
        if step < self._steps:
            line += f"  {format_duration(row['seconds'] / step * (self._steps - step))} left"
        note(line)
        self._last_line = time.monotonic()
