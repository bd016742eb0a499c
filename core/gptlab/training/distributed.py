"""This process's place among those that torchrun started."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from gptlab.config import TrainConfig


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    device: torch.device | None = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, values: Sequence[float]) -> list[float]:
        if self.size == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(totals)
        return totals.tolist()

    def share(self, path: Path) -> Path:
        """The leader's `path`."""
        if self.size == 1:
            return path
        shared = [str(path)]
        dist.broadcast_object_list(shared, device=self.device)
        return Path(shared[0])


ALONE = World()


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def largest_batch(training: TrainConfig) -> int:
    """Ranks share an update's windows, so one may get fewer than --batch-size."""
    return min(training.batch_size, -(-training.windows_per_update // world_size()))


@contextmanager
def joined(device: torch.device) -> Iterator[World]:
    if world_size() == 1:
        yield ALONE
        return
    ours = not dist.is_initialized()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if ours:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield World(dist.get_rank(), dist.get_world_size(), device)
    finally:
        if ours:
            dist.destroy_process_group()
