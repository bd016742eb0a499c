"""Holding one budget equal by setting steps beforehand, so that every schedule still finishes."""

import gc
import statistics
from collections.abc import Sequence

import torch

from gptlab import GptlabError
from gptlab.api.prepare import compiles
from gptlab.tools.bench import make_step, median_seconds
from gptlab.training import memory
from gptlab.training.machine import Machine
from gptlab_experiments.study.design import Cell
from gptlab_experiments.study.jobs import JobMaker


def step_seconds(cells: Sequence[Cell], maker: JobMaker, rounds: int) -> list[float | None]:
    """Timed in turns, so that a machine's drift falls on all alike. None for one that fails."""
    times: list[list[float]] = [[] for _ in cells]
    for _ in range(rounds):
        for cell, own in zip(cells, times, strict=True):
            config, work = cell.request.config, maker.workload(cell)
            machine = Machine.choose(config.machine)
            # An estimate is not worth a minute of compiling; a matched budget is.
            flops = work.cost.flops_per_token * work.tokens
            config = config.but(compile=rounds > 1 and compiles(config, machine, flops))
            try:
                with machine.active(), memory.explaining_exhaustion(config, machine):
                    step = make_step(config, maker.registry, work.corpus.vocab_size, machine)
                    own.append(median_seconds(step, machine, budget=0.2, least=1))
                    del step
            except Exception:  # its run will fail the same way, in its own log
                continue
            finally:
                if machine.device.type == "cuda":  # the workers need this memory
                    gc.collect()
                    torch.cuda.empty_cache()
    return [statistics.median(own) if own else None for own in times]


def matched_steps(group: Sequence[Cell], maker: JobMaker, budget: str) -> list[int]:
    works = [maker.workload(cell) for cell in group]
    prices: list[float] = [work.cost.flops_per_token if budget == "flops" else 1 for work in works]
    for index, seconds in enumerate(step_seconds(group, maker, 5) if budget == "time" else ()):
        if seconds is None:
            raise GptlabError(
                f"{group[index].label} fails to train, so its time cannot be matched."
            )
        prices[index] = seconds / works[index].tokens_per_update
    steps = []
    for cell, work, price in zip(group, works, prices, strict=True):
        ratio = 1 if cell.is_placebo else prices[0] / price
        tokens = works[0].tokens * ratio
        # An arm that already has the budget keeps its own, short updates at an epoch's end and all.
        fits = tokens == work.tokens
        steps.append(work.windows.steps if fits else max(1, round(tokens / work.tokens_per_update)))
    return steps
