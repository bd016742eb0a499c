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
    """The device, precision and threads that a process computes with, and its rank."""

    device: torch.device
    precision: str
    threads: int
    rank: int = 0
    ranks: int = 1

    @classmethod
    def choose(cls, config: DeviceConfig) -> "Machine":
        """Resolve the device, precision and threads in `config`. Raise if they are missing."""
        name = config.device
        device_types = ("cuda", "cpu") if world_size() > 1 else ("cuda", "mps", "cpu")
        if name == "auto":
            name = next(filter(is_available, device_types))
        if name.partition(":")[0] not in device_types:
            raise GptlabError("Several ranks cannot share --device mps. Run one, or use the CPU.")
        if name == "cuda" and is_available(name):
            name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
        if not is_available(name):
            raise GptlabError(
                f"--device {name} is not available to torch {torch.__version__} here. "
                "Use --device cpu, a build of torch for your GPU, or no more ranks than GPUs."
            )
        device = torch.device(name)
        precision = _choose_precision(config.precision, device)
        return cls(device, precision, config.threads or usable_cores())

    @contextmanager
    def active(self) -> Iterator[None]:
        """Set torch's threads and device for a block. Restore its threads and RNG afterwards."""
        device_type, threads = self.device.type, torch.get_num_threads()
        torch.set_num_threads(self.threads)
        if device_type == "cuda":
            torch.cuda.set_device(self.device)
            torch.cuda.reset_peak_memory_stats()
        devices = [] if device_type == "cpu" else [self.device]
        try:
            with torch.random.fork_rng(devices, device_type=device_type):
                yield
        finally:
            torch.set_num_threads(threads)

    @contextmanager
    def distributed(self) -> Iterator["Machine"]:
        """Join torchrun's process group, if any, and yield this machine with its rank filled in."""
        if world_size() == 1:
            yield self
            return
        owns_group = not dist.is_initialized()
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if owns_group:
            dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
        try:
            yield dataclasses.replace(self, rank=dist.get_rank(), ranks=dist.get_world_size())
        finally:
            if owns_group:
                dist.destroy_process_group()

    def sum(self, values: Sequence[float]) -> list[float]:
        """Return the element-wise sum of `values` over all ranks (an all-reduce)."""
        if self.ranks == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(totals)
        return totals.tolist()

    def broadcast(self, text: str) -> str:
        """Return rank 0's `text` on every rank."""
        objects = [text]
        if self.ranks > 1:
            dist.broadcast_object_list(objects, device=self.device)
        return objects[0]

    def autocast(self) -> AbstractContextManager[object]:
        """Return the autocast context for this machine's precision, which in fp32 is off."""
        if self.precision == "fp32":
            return torch.autocast("cpu", enabled=False)
        return torch.autocast(self.device.type, DTYPES[self.precision])

    def reseed(self, seed: int) -> None:
        """Seed torch's generators for the CPU and for this device."""
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def to_device(self, batch: torch.Tensor) -> torch.Tensor:
        """Copy a tensor to the device, without making the host wait for CUDA."""
        if self.device.type == "cuda":
            return batch.contiguous().pin_memory().to(self.device, non_blocking=True)
        return batch.to(self.device)

    @property
    def is_accelerator(self) -> bool:
        return self.device.type != "cpu"

    @property
    def reads_without_stalling(self) -> bool:
        """Whether reading a tensor's value is free. On CUDA it leaves the GPU idle for a moment."""
        return self.device.type != "cuda"

    def synchronize(self) -> None:
        """Wait until the device has finished all queued work."""
        torch.get_device_module(self.device).synchronize()

    def peak_memory(self) -> int:
        """Return the peak memory use in bytes: of tensors on a GPU, or of the process on a CPU."""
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
        """Return how many bytes of memory this device can use."""
        if self.device.type == "cuda":
            return int(torch.cuda.get_device_properties(self.device).total_memory)
        if self.device.type == "mps":  # past this a Mac swaps
            return torch.mps.recommended_max_memory()
        return host_memory_limit()


def _choose_precision(precision: str, device: torch.device) -> str:
    """Resolve a precision of "auto" or "fastest" to fp32, bf16 or fp16 for this device."""
    if precision in DTYPES:
        return precision
    if device.type == "cuda":
        return "fp16" if emulates_bf16(device) else "bf16"
    if precision == "fastest" and device.type == "cpu" and not emulates_bf16(device):
        return "bf16"
    return "fp32"


def resolve_device(config: DeviceConfig) -> tuple[str, str]:
    """Return the device type and precision that `config` gives, even for a GPU that is absent."""
    if is_available(config.device):
        machine = Machine.choose(config)
        return machine.device.type, machine.precision
    device = torch.device(config.device).type
    default = "bf16" if device == "cuda" else "fp32"
    return device, config.precision if config.precision in DTYPES else default


def is_available(name: str) -> bool:
    """Return whether the device called `name`, such as cuda:1, can be used here."""
    if name == "auto":
        return True
    device = torch.device(name)
    if device.type == "cuda":
        return (device.index or 0) < torch.cuda.device_count() and torch.cuda.is_available()
    return device.type == "cpu" or (torch.backends.mps.is_available() and _can_allocate(device))


def _can_allocate(device: torch.device) -> bool:
    """Return whether a tensor can really be created on `device`."""
    try:  # a Mac in a virtual machine reports a GPU that it cannot use
        torch.ones(1, device=device)
    except RuntimeError:
        return False
    return True


def emulates_bf16(device: torch.device) -> bool:
    """Return whether the device lacks native bf16.

    A card such as the T4 then has no fused attention, and a CPU runs at a tenth of fp32's speed.
    """
    if device.type == "cuda":
        return bool(torch.cuda.get_device_properties(device).major < 8)
    return device.type == "cpu" and not torch.cpu.get_capabilities().get("avx512_bf16")


def usable_cores() -> int:
    """Return torch's default number of threads, capped by a container's CPU quota."""
    # More threads than the quota allows can slow a step tenfold.
    quota = _read_cgroup("cpu.max")
    allowed = max(1, quota[0] // quota[1]) if len(quota) == 2 else sys.maxsize
    return min(torch.get_num_threads(), allowed)


def host_memory_limit() -> int:
    """Return the bytes of RAM that this process may use, given cgroup and ulimit caps."""
    limits = [psutil.virtual_memory().total]
    limits += _read_cgroup("memory.max") + _read_cgroup("memory/memory.limit_in_bytes")
    if sys.platform != "win32":
        import resource

        caps = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
        limits += [cap for cap in caps if cap > 0]
    return min(limits)


def _read_cgroup(name: str) -> list[int]:
    """Return the integers in the Linux cgroup file `name`, or none if it does not exist."""
    path = Path("/sys/fs/cgroup", name)
    if not path.exists():
        return []
    return [int(word) for word in path.read_text(encoding="utf-8").split() if word.isdigit()]


def world_size() -> int:
    """Return the number of processes that torchrun started, or 1 without torchrun."""
    return int(os.environ.get("WORLD_SIZE", 1))


def micro_batch_size(training: TrainConfig) -> int:
    """Return the sequences in one forward pass: --batch-size, or a rank's shard if smaller."""
    return min(training.batch_size, -(-training.sequences_per_step // world_size()))
