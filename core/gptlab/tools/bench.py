"""`run-exp bench`: timing training steps, and comparing them with the device's peak speed."""

import functools
import gc
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from gptlab.api.prepare import choose_machine, should_compile
from gptlab.checks.automatic import require_compatible
from gptlab.config.resolve import Config
from gptlab.data.batches import Batch
from gptlab.model.build import build_meta_model, build_model
from gptlab.model.cost import cost_of
from gptlab.support.seeds import generator_for
from gptlab.tools.inspection import planned_steps, vocabulary_and_corpus
from gptlab.tools.rated_speed import card_name, rated_flops
from gptlab.training import memory
from gptlab.training.machine import DTYPES, Machine
from gptlab.training.prepared import PreparedRun
from gptlab.training.step import Trainer


def make_step(config: Config, vocab_size: int, machine: Machine) -> Callable[[], None]:
    """Build the model, and return a function that takes one training step on random tokens."""
    trainer = Trainer(build_model(config, vocab_size), config, machine)
    shape = config.training.sequences_per_step, config.model.context + 1
    generator = generator_for("bench")

    def step() -> None:
        batch = Batch.from_sequences(torch.randint(vocab_size, shape, generator=generator))
        trainer.step(1, trainer.micro_batches(batch), lr_scale=0.1)

    return step


def median_seconds(
    work: Callable[[], object], machine: Machine, budget: float, min_rounds: int = 3
) -> float:
    """Return the median time of a call to `work`, measured for about `budget` seconds.

    One call warms up first. Calls are timed in bursts, so that a GPU's queue stays full.
    """

    def seconds_per_call(calls: int) -> float:
        """Call `work` so many times, and return the mean time of a call."""
        machine.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        machine.synchronize()
        return (time.perf_counter() - start) / calls

    seconds_per_call(1)
    first = seconds_per_call(1)
    burst = max(1, min(10, int(budget / 10 / first)))
    rounds = max(min_rounds - 1, int(budget / (first * burst)))
    return statistics.median([first, *(seconds_per_call(burst) for _ in range(rounds))])


def peak_flops(machine: Machine) -> float:
    """Measure the device's peak FLOP/s: the best of a few square matrix products."""
    best = 0.0
    for size in (512, 1024, 2048) if machine.device.type == "cpu" else (2048, 4096, 8192):
        a, b, out = torch.randn(3, size, size, device=machine.device).to(DTYPES[machine.precision])
        seconds = median_seconds(functools.partial(torch.mm, a, b, out=out), machine, budget=0.4)
        best = max(best, 2 * size**3 / seconds)
        if seconds > 0.1:
            break
    return best


def time_training(config: Config, wants_data: bool) -> dict[str, Any]:
    """Benchmark a config's training step, and return its speed, MFU and memory.

    `wants_data` reads the corpus even if the vocabulary does not need it.
    """
    machine = choose_machine(config)
    vocab_size, corpus = vocabulary_and_corpus(config, wants_data)
    cost = cost_of(build_meta_model(config, vocab_size))
    memory.check_training_fits(config, cost, vocab_size, machine)
    require_compatible(config)
    steps = planned_steps(config, corpus)
    tokens = config.tokens_per_step
    config = config.but(
        compile=should_compile(config, cost.flops_per_token * tokens * (steps or 0))
    )
    with machine.active(), memory.explain_out_of_memory(config, machine):
        step = median_seconds(make_step(config, vocab_size, machine), machine, budget=3)
        peak_memory = machine.peak_memory()
        peak = peak_flops(machine)
    achieved, card = cost.flops_per_token * tokens / step, card_name(machine)
    rated = rated_flops(card, machine.precision) if card else None
    return {
        "step_ms": step * 1e3,
        "tokens_per_second": tokens / step,
        "mfu": achieved / peak,
        "peak_flops": peak,
        "rated_mfu": achieved / rated if rated else None,
        "rated_peak_flops": rated,
        "card": card,
        "peak_memory_mb": peak_memory / 1e6,
        "steps": steps,
        "expected_seconds": steps * step if steps else None,
        "params": cost.params,
        "device": str(machine.device),
        "precision": machine.precision,
        "threads": machine.threads,
        "compile": config.machine.compile,
    }


def step_seconds(runs: Sequence[PreparedRun], rounds: int) -> list[float | None]:
    """Return the median time of each run's training step, or None for a run that fails.

    The runs are timed in turn, `rounds` times, so that the machine's drift affects all alike.
    """
    times: list[list[float]] = [[] for _ in runs]
    for run, run_times in list(zip(runs, times, strict=True)) * rounds:
        machine = Machine.choose(run.config.machine)
        # If it fails, so will the run itself, which reports the error.
        with suppress(Exception), machine.active():
            # An estimate is not worth a minute of compiling; a matched budget is.
            run_times.append(_time_step(run, machine, may_compile=rounds > 1))
        _free_gpu_memory(machine)
    return [statistics.median(run_times) if run_times else None for run_times in times]


def _time_step(run: PreparedRun, machine: Machine, may_compile: bool) -> float:
    """Return the time of the run's training step, which is compiled only if `may_compile`."""
    run_compiles = should_compile(run.config, run.flops)
    config = run.config.but(compile=may_compile and run_compiles)
    while True:
        size, passes = config.training.batch_size, config.training.grad_accum
        try:
            seconds = median_seconds(
                make_step(config, run.corpus.vocab_size, machine), machine, budget=0.2, min_rounds=1
            )
            return seconds * run.config.training.sequences_per_step / (size * passes)
        except torch.OutOfMemoryError:
            # Without the compiler a step needs more memory, so the run itself may yet fit.
            if size == 1 or may_compile or not run_compiles:
                raise
        _free_gpu_memory(machine)
        config = config.but(batch_size=size // 2, grad_accum=2 * passes)


def precompile(run: PreparedRun) -> bool:
    """Compile a run's model into torch's disk cache, from which every seed then loads it.

    Return False if compiling fails.
    """
    config, machine = run.config.but(compile=True), Machine.choose(run.config.machine)
    try:
        with machine.active():
            model = build_model(config, run.corpus.vocab_size)
            return Trainer(model, config, machine, run.batches.steps).is_compiled
    except Exception:  # the run itself will fail too, and report the error
        return True
    finally:
        torch.compiler.reset()  # or the ninth arm would count as one recompilation too many
        _free_gpu_memory(machine)


def _free_gpu_memory(machine: Machine) -> None:
    """Release cached CUDA memory, which a study's workers will need."""
    if machine.device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
