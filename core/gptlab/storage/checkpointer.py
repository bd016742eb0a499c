"""Saving a run's weights and checkpoints in its folder, when the training loop asks."""

import os

from gptlab.storage.checkpoint import load_weights, read_weights, save_checkpoint, save_weights
from gptlab.storage.folder import RunFolder
from gptlab.support.files import write_errors
from gptlab.training.progress import Progress
from gptlab.training.step import Trainer


class FolderCheckpointer:
    """The loop's `Checkpointer`. Every rank has the same weights, so only rank 0 does anything."""

    def __init__(self, folder: RunFolder, trainer: Trainer, saves_best: bool) -> None:
        self._folder, self._trainer, self._saves_best = folder, trainer, saves_best
        self._is_writer = trainer.machine.rank == 0

    def save_checkpoint(self, progress: Progress) -> None:
        """Write the weights, the optimizer's state and `progress` to checkpoint.safetensors."""
        if not self._is_writer:
            return
        # The metrics go to disk first, so that a checkpoint is not ahead of them after a power cut.
        with write_errors(self._folder.metrics), self._folder.metrics.open("ab") as file:
            os.fsync(file.fileno())
        save_checkpoint(self._folder.checkpoint, self._trainer, progress)

    def save_best(self, step: int) -> None:
        """Write the model's weights to best.safetensors."""
        if self._is_writer and self._saves_best:
            save_weights(self._folder.best, self._trainer.model, step)

    def restore_best(self) -> None:
        """Load best.safetensors back into the model."""
        if self._is_writer:
            load_weights(self._trainer.model, read_weights(self._folder.best), self._folder.best)

    def save_final(self, step: int) -> None:
        """Write the model's weights to model.safetensors."""
        if self._is_writer:
            save_weights(self._folder.last, self._trainer.model, step)
