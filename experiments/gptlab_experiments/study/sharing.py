"""How many runs go at once, and what each one gets of the machine."""

import math
from collections.abc import Sequence

import torch

from gptlab.training import memory
from gptlab.training.machine import Machine, usable_cores
from gptlab_experiments.study.design import Cell
from gptlab_experiments.study.jobs import JobMaker

_THREAD_SCALING = 0.65
"""n threads make a small model's step about n to this power times as fast."""


def divide(cells: Sequence[Cell], maker: JobMaker, runs: int, jobs: int | None) -> tuple[int, int]:
    """Runs at once, and threads for each. Refuses an arm that would not fit in memory."""
    cores, most = usable_cores(), runs
    for cell in cells:
        config, work = cell.request.config, maker.workload(cell)
        machine = Machine.choose(config.machine)
        sizes = work.cost.params, work.corpus.vocab_size
        needed = memory.check_training_fits(config, maker.registry, *sizes, machine)
        if machine.device.type == "cpu":
            fitting = int(0.8 * machine.memory_limit() / needed)
            most = min(most, fitting, cores // (config.machine.threads or 1))
        else:
            most = min(most, len(gpus(config.machine.device)))

    def duration(at_once: int) -> float:
        return math.ceil(runs / at_once) / math.pow(cores // at_once, _THREAD_SCALING)

    if jobs is None:
        on_cpu = Machine.choose(cells[0].request.config.machine).device.type == "cpu"
        jobs = min(range(1, max(1, most) + 1), key=duration) if on_cpu else max(1, most)
    return jobs, max(1, cores // min(jobs, runs))


def gpus(device: str) -> list[str]:
    """The devices that jobs asking for `device` take in turn."""
    count = torch.cuda.device_count() if device in ("auto", "cuda") else 0
    return [f"cuda:{index}" for index in range(count)] or [device]
