"""--minutes: timing a few real updates, and settling on as many as will fit."""

import math
import time

from gptlab.api.prepare import should_compile, validation_interval
from gptlab.model.build import build_model
from gptlab.support.console import format_duration, note
from gptlab.training.evaluate import TRAIN_SAMPLE_TOKENS
from gptlab.training.machine import Machine
from gptlab.training.memory import explain_out_of_memory
from gptlab.training.progress import PreparedRun
from gptlab.training.step import Trainer

_SECONDS_AROUND = 8
"""For starting Python, and at the end for the sample, the check for leaks and W&B."""
_SPARE = 0.15
"""Of the time, since a machine's speed drifts and the steps cannot follow it."""
_SPELLS = 5
_LEAST_SHARE = 0.25
"""Of the budget, what is trained for even if reading the text took all of it."""


def minutes_to_steps(prepared: PreparedRun, machine: Machine, began: float) -> PreparedRun:
    """With its --minutes as steps, counted from the `time.monotonic` at which it `began`."""
    if not (minutes := prepared.config.training.minutes):
        return prepared
    budget = 60 * minutes

    def fitted(compile: bool) -> PreparedRun:
        trial = prepared.but(minutes=None, steps=1, compile=compile)
        step = seconds_per_step(trial, machine, min(30, max(0.2, budget / 30)))
        spent = machine.sum([_seconds_since(began)])[0] / machine.ranks + _SECONDS_AROUND
        return _filling(prepared, max(budget - spent, _LEAST_SHARE * budget), step)

    plan = fitted(bool(prepared.config.machine.compile))
    if prepared.config.machine.compile is None and should_compile(plan.config, plan.flops):
        plan = fitted(compile=True).but(compile=True)
    elif prepared.config.machine.compile is None:
        plan = plan.but(compile=False)
    late = _seconds_since(began) + _SECONDS_AROUND > (1 - _LEAST_SHARE) * budget
    why = " Getting ready took most of that, so it will run over." if late else ""
    note(f"{plan.sampler.steps:,} steps fit into {format_duration(budget)}.{why}")
    return plan


def _seconds_since(began: float) -> float:
    return time.monotonic() - began


def _filling(prepared: PreparedRun, seconds: float, step: float) -> PreparedRun:
    """Validations included. Scoring a token costs about two fifths of training on it."""
    training, context = prepared.config.training, prepared.config.model.context
    scored = prepared.validation_tokens + TRAIN_SAMPLE_TOKENS
    validation = 0.4 * scored / (training.sequences_per_step * context)
    most = max(1, int(seconds * (1 - _SPARE) / step))
    every = training.eval_every or validation_interval(prepared.but(minutes=None, steps=most))
    if training.eval_every:
        steps = (most - validation) / (1 + validation / every)
    else:
        steps = most - validation * math.ceil(most / every)
    return prepared.but(minutes=None, steps=max(1, int(steps)))


def seconds_per_step(prepared: PreparedRun, machine: Machine, seconds: float) -> float:
    """Of a model that is then thrown away. Every rank arrives at the same figure."""
    config, step = prepared.config, 0

    def timed(updates: int) -> float:
        nonlocal step
        start = time.perf_counter()
        for _ in range(updates):
            step += 1
            batch, step_targets = prepared.get_batch(step, machine.rank, machine.ranks)
            trainer.step(step, trainer.micro_batches(batch, step_targets), lr_scale=0.1)
        machine.synchronize()
        return machine.sum([time.perf_counter() - start])[0] / machine.ranks / updates

    with machine.active(), explain_out_of_memory(config, machine):
        trainer = Trainer(build_model(config, prepared.corpus.vocab_size), config, machine)
        timed(1)  # which also makes the optimizer's state
        first = timed(1)
        if not (updates := int(seconds / first / _SPELLS)):
            return max(first, timed(1))
        # The second slowest, since neither a shared machine's fast spells nor its hiccups last.
        return sorted(timed(updates) for _ in range(_SPELLS))[-2]
