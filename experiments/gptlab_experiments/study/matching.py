"""Holding one budget equal by setting steps beforehand, so that every schedule still finishes."""

import statistics
from collections.abc import Sequence

from gptlab.running.bench import make_step, median_seconds
from gptlab.training import memory
from gptlab.training.devices import Machine
from gptlab.training.setup import compiles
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
            except Exception:  # its run will fail the same way, in its own log
                continue
    return [statistics.median(own) if own else None for own in times]


def matched_steps(group: Sequence[Cell], maker: JobMaker, budget: str) -> list[int]:
    works = [maker.workload(cell) for cell in group]
    if budget == "time":
        seconds = step_seconds(group, maker, rounds=5)
        prices = [
            time and time / work.tokens_per_update
            for time, work in zip(seconds, works, strict=True)
        ]
    else:
        prices = [work.cost.flops_per_token if budget == "flops" else 1 for work in works]
    steps = []
    for cell, work, price in zip(group, works, prices, strict=True):
        ratio = prices[0] / price if prices[0] and price and not cell.is_placebo else 1
        tokens = works[0].tokens * ratio
        # An arm that already has the budget keeps its own, short updates at an epoch's end and all.
        fits = tokens == work.tokens
        steps.append(work.windows.steps if fits else max(1, round(tokens / work.tokens_per_update)))
    return steps
