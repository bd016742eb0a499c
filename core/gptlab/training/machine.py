"""Where a run computes: its device, its precision, and its place among torchrun's processes."""

import dataclasses
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from gptlab.config.schema import DeviceConfig, TrainConfig
from gptlab.support.errors import GptlabError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Machine:
    device: torch.device
    precision: str
    threads: int
    rank: int = 0
    ranks: int = 1

    @classmethod
    def choose(cls, config: DeviceConfig) -> "Machine":
        name = config.device
        kinds = ("cuda", "cpu") if world_size() > 1 else ("cuda", "mps", "cpu")
        if name == "auto":
            name = next(filter(is_available, kinds))
        if name.partition(":")[0] not in kinds:
            raise GptlabError("torch's ranks cannot share --device mps. Run one, or use the cpu.")
        if name == "cuda" and is_available(name):
            name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
        if not is_available(name):
            raise GptlabError(
                f"--device {name} is not available to torch {torch.__version__} here. "
                "Use --device cpu, a build of torch for your GPU, or no more ranks than GPUs."
            )
        device = torch.device(name)
        precision: str = config.precision
        if precision not in DTYPES and device.type == "cuda":
            precision = "fp16" if emulates_bf16(device) else "bf16"
        elif precision == "fastest" and device.type == "cpu" and not emulates_bf16(device):
            precision = "bf16"
        elif precision not in DTYPES:
            precision = "fp32"
        return cls(device, precision, config.threads or usable_cores())

    @contextmanager
    def active(self) -> Iterator[None]:
        """Set torch's global state for a run, and give a notebook its own back afterwards."""
        kind, threads = self.device.type, torch.get_num_threads()
        torch.set_num_threads(self.threads)
        if kind == "cuda":
            torch.cuda.set_device(self.device)
            torch.cuda.reset_peak_memory_stats()
        try:
            with torch.random.fork_rng([self.device] * (kind != "cpu"), device_type=kind):
                yield
        finally:
            torch.set_num_threads(threads)

    @contextmanager
    def distributed(self) -> Iterator["Machine"]:
        """This machine as one of the processes that torchrun started, if it did."""
        if world_size() == 1:
            yield self
            return
        ours = not dist.is_initialized()
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if ours:
            dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
        try:
            yield dataclasses.replace(self, rank=dist.get_rank(), ranks=dist.get_world_size())
        finally:
            if ours:
                dist.destroy_process_group()

    def sum(self, values: Sequence[float]) -> list[float]:
        """Over all ranks."""
        if self.ranks == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(totals)
        return totals.tolist()

    def broadcast(self, text: str) -> str:
        """Rank 0's `text`."""
        shared = [text]
        if self.ranks > 1:
            dist.broadcast_object_list(shared, device=self.device)
        return shared[0]

    def autocast(self) -> AbstractContextManager[object]:
        if self.precision == "fp32":
            return torch.autocast("cpu", enabled=False)
        return torch.autocast(self.device.type, DTYPES[self.precision])

    def reseed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def to_device(self, batch: torch.Tensor) -> torch.Tensor:
        if self.device.type == "cuda":
            return batch.contiguous().pin_memory().to(self.device, non_blocking=True)
        return batch.to(self.device)

    @property
    def is_accelerator(self) -> bool:
        return self.device.type != "cpu"

    @property
    def reads_without_stalling(self) -> bool:
        """Reading a value from CUDA leaves it idle until the host has queued more work."""
        return self.device.type != "cuda"

    def synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize()

    def peak_memory(self) -> int:
        """Bytes: of tensors on a GPU, and of the whole process on a CPU."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        if self.device.type == "mps":
            return torch.mps.driver_allocated_memory()
        if sys.platform == "win32":
            return int(psutil.Process().memory_info().peak_wset)
        status = Path("/proc/self/status")
        # Linux's getrusage would count the memory of the process that started this one.
        if status.exists() and (peak := re.search(rb"VmHWM:\s*(\d+)", status.read_bytes())):
            return int(peak[1]) * 1024
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    def memory_limit(self) -> int:
        if self.device.type == "cuda":
            return int(torch.cuda.get_device_properties(self.device).total_memory)
        if self.device.type == "mps":  # past this a Mac swaps
            return torch.mps.recommended_max_memory()
        return host_memory_limit()


def resolve_device(config: DeviceConfig) -> tuple[str, str]:
    """The device type and precision that a run would have, even on a GPU that is not here."""
    if is_available(config.device):
        machine = Machine.choose(config)
        return machine.device.type, machine.precision
    device = torch.device(config.device).type
    usual = "bf16" if device == "cuda" else "fp32"
    return device, config.precision if config.precision in DTYPES else usual


def is_available(name: str) -> bool:
    if name == "auto":
        return True
    device = torch.device(name)
    if device.type == "cuda":
        return (device.index or 0) < torch.cuda.device_count() and torch.cuda.is_available()
    return device.type == "cpu" or (torch.backends.mps.is_available() and _can_allocate(device))


def _can_allocate(device: torch.device) -> bool:
    """A Mac in a virtual machine reports a GPU that it cannot use."""
    try:
        torch.ones(1, device=device)
    except RuntimeError:
        return False
    return True


def emulates_bf16(device: torch.device) -> bool:
    """A card such as the T4 then has no fused attention, and a CPU a tenth of fp32's speed."""
    if device.type == "cuda":
        return bool(torch.cuda.get_device_properties(device).major < 8)
    return device.type == "cpu" and not torch.cpu.get_capabilities().get("avx512_bf16")


def usable_cores() -> int:
    """torch's own count, within a container's quota. Too many threads slow a step tenfold."""
    quota = _control_group("cpu.max")
    allowed = max(1, quota[0] // quota[1]) if len(quota) == 2 else sys.maxsize
    return min(torch.get_num_threads(), allowed)


def host_memory_limit() -> int:
    limits = [psutil.virtual_memory().total]
    limits += _control_group("memory.max") + _control_group("memory/memory.limit_in_bytes")
    if sys.platform != "win32":
        import resource

        caps = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
        limits += [cap for cap in caps if cap > 0]
    return min(limits)


def _control_group(name: str) -> list[int]:
    path = Path("/sys/fs/cgroup", name)
    return (
        [int(word) for word in path.read_text(encoding="utf-8").split() if word.isdigit()]
        if path.exists()
        else []
    )


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def micro_batch_size(training: TrainConfig) -> int:
    """Ranks share an update's windows, so one may get fewer than --batch-size."""
    return min(training.batch_size, -(-training.sequences_per_step // world_size()))
