"""Timing training steps, against what this device can do."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from gptlab.api.prepare import compiles
from gptlab.config.schema import Config
from gptlab.config.variants import Registry
from gptlab.model.build import build_model, outline
from gptlab.model.cost import cost_of
from gptlab.support.seeds import generator_for
from gptlab.tools.inspection import planned_steps, vocabulary_and_corpus
from gptlab.training import memory
from gptlab.training.machine import DTYPES, Machine
from gptlab.training.step import Trainer


def make_step(
    config: Config, registry: Registry, vocab_size: int, machine: Machine
) -> Callable[[], None]:
    """The real update, on random tokens."""
    trainer = Trainer(build_model(config, registry, vocab_size), config, registry, machine)
    shape = config.training.windows_per_update, config.model.context + 1
    generator = generator_for("bench")

    def step() -> None:
        windows = torch.randint(vocab_size, shape, generator=generator)
        trainer.update(1, trainer.batches(windows, len(windows)), rate_share=0.1)

    return step


def median_seconds(
    work: Callable[[], object], machine: Machine, budget: float, least: int = 3
) -> float:
    """After one call to warm up. Calls are timed in bursts, so that a GPU's queue stays full."""

    def timed(calls: int) -> float:
        machine.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        machine.synchronize()
        return (time.perf_counter() - start) / calls

    timed(1)
    first = timed(1)
    burst = max(1, min(10, int(budget / 10 / first)))
    rounds = max(least - 1, int(budget / (first * burst)))
    return statistics.median([first, *(timed(burst) for _ in range(rounds))])


def peak_flops(machine: Machine) -> float:
    """The fastest of a few square matrix products, in the run's precision."""
    best = 0.0
    for size in (512, 1024, 2048) if machine.device.type == "cpu" else (2048, 4096, 8192):
        a, b, out = torch.randn(3, size, size, device=machine.device).to(DTYPES[machine.precision])
        seconds = median_seconds(functools.partial(torch.mm, a, b, out=out), machine, budget=0.4)
        best = max(best, 2 * size**3 / seconds)
        if seconds > 0.1:
            break
    return best


def bench(config: Config, registry: Registry, wants_data: bool) -> dict[str, Any]:
    machine = Machine.choose(config.machine)
    vocab_size, corpus = vocabulary_and_corpus(config, registry, wants_data)
    cost = cost_of(outline(config, registry, vocab_size))
    memory.check_training_fits(config, registry, cost.params, vocab_size, machine)
    steps = planned_steps(config, corpus)
    tokens = config.training.windows_per_update * config.model.context
    config = config.but(
        compile=compiles(config, machine, cost.flops_per_token * tokens * (steps or 0))
    )
    with machine.active(), memory.explaining_exhaustion(config, machine):
        step = median_seconds(make_step(config, registry, vocab_size, machine), machine, budget=3)
        peak_memory = machine.peak_memory()
        peak = peak_flops(machine)
    return {
        "step_ms": step * 1e3,
        "tokens_per_second": tokens / step,
        "mfu": cost.flops_per_token * tokens / step / peak,
        "peak_flops": peak,
        "peak_memory_mb": peak_memory / 1e6,
        "steps": steps,
        "expected_seconds": steps * step if steps else None,
        "params": cost.params,
        "device": str(machine.device),
        "precision": machine.precision,
        "threads": machine.threads,
        "compile": config.machine.compile,
    }
