"""--minutes: timing a few training steps, to find how many fit into the time."""

import math
import time

from gptlab.api.prepare import should_compile, validation_interval
from gptlab.config.schema import CORE_OPTIONS
from gptlab.data.sampled_batches import is_sampled
from gptlab.model.build import build_model
from gptlab.support.console import format_duration, note
from gptlab.training.machine import Machine
from gptlab.training.memory import explain_out_of_memory
from gptlab.training.prepared import PreparedRun
from gptlab.training.step import Trainer

_OVERHEAD_SECONDS = 8
"""For starting Python, and at the end for the sample, the check for leaks and W&B."""
_SAFETY_MARGIN = 0.15
"""The fraction of the time that is left unplanned, since a machine's speed drifts."""
_MIN_TRAINING_FRACTION = 0.25
"""A run trains for at least this fraction of --minutes, even if reading the text took them all."""
_EVAL_COST = 0.4
"""The time to score a token, as a fraction of the time to train on it."""
_TIMING_REPEATS = 5
_FULL_BATCHES = {"sampler": CORE_OPTIONS["sampler"].default, "mix": None}


def minutes_to_steps(prepared: PreparedRun, machine: Machine, began: float) -> PreparedRun:
    """Replace a run's --minutes with the number of steps that fit into the time that is left.

    `began` is the value of `time.monotonic()` when the run started.
    """
    minutes = prepared.config.training.minutes
    if not minutes:
        return prepared
    budget = 60 * minutes

    def fit_steps(compile: bool) -> PreparedRun:
        """Time a step, compiled or not, and return the run with as many steps as fit."""
        one_step = prepared.but(**_FULL_BATCHES, minutes=None, steps=1, compile=compile)
        step_seconds = seconds_per_step(one_step, machine, min(30, max(0.2, budget / 30)))
        spent = machine.sum([_seconds_since(began)])[0] / machine.ranks + _OVERHEAD_SECONDS
        remaining = max(budget - spent, _MIN_TRAINING_FRACTION * budget)
        return _with_steps_that_fit(prepared, remaining, step_seconds)

    plan = fit_steps(bool(prepared.config.machine.compile))
    if prepared.config.machine.compile is None and should_compile(plan.config, plan.flops):
        plan = fit_steps(compile=True).but(compile=True)
    elif prepared.config.machine.compile is None:
        plan = plan.but(compile=False)
    is_late = _seconds_since(began) + _OVERHEAD_SECONDS > (1 - _MIN_TRAINING_FRACTION) * budget
    warning = " Getting ready took most of that, so it will run over." if is_late else ""
    note(f"{plan.batches.steps:,} steps fit into {format_duration(budget)}.{warning}")
    return plan


def _seconds_since(began: float) -> float:
    """Return the seconds that have passed since the `time.monotonic()` value `began`."""
    return time.monotonic() - began


def _with_steps_that_fit(prepared: PreparedRun, seconds: float, step_seconds: float) -> PreparedRun:
    """Return the run with as many steps as fit into `seconds`, allowing for its validations."""
    training, tokens_per_step = prepared.config.training, prepared.config.tokens_per_step
    scored_tokens = prepared.validation_tokens
    steps_per_validation = _EVAL_COST * scored_tokens / tokens_per_step
    max_steps = max(1, int(seconds * (1 - _SAFETY_MARGIN) / step_seconds))
    if training.init_from:  # which is validated at step 0, as its source is
        max_steps = max(1, int(max_steps - 2 * steps_per_validation))
    if every := training.eval_every:
        steps = (max_steps - steps_per_validation) / (1 + steps_per_validation / every)
    else:
        every = validation_interval(prepared.but(minutes=None, steps=max_steps))
        steps = max_steps - steps_per_validation * math.ceil(max_steps / every)
    steps = max(1, int(steps))
    if is_sampled(prepared.config):  # whose steps may be of any size
        return prepared.but(minutes=None, tokens=steps * tokens_per_step)
    return prepared.but(minutes=None, steps=steps)


def seconds_per_step(prepared: PreparedRun, machine: Machine, seconds: float) -> float:
    """Train a throwaway model for about `seconds`, and return the time of one step.

    Every rank of a distributed job gets the same result.
    """
    config, step = prepared.config, 0

    def time_steps(count: int) -> float:
        """Train for `count` steps, and return their mean time, averaged over the ranks."""
        nonlocal step
        start = time.perf_counter()
        for _ in range(count):
            step += 1
            batch, step_targets = prepared.batches.read(step, machine.rank, machine.ranks)
            trainer.step(step, trainer.micro_batches(batch, step_targets), lr_scale=0.1)
        machine.synchronize()
        return machine.sum([time.perf_counter() - start])[0] / machine.ranks / count

    with machine.active(), explain_out_of_memory(config, machine):
        trainer = Trainer(build_model(config, prepared.corpus.vocab_size), config, machine)
        time_steps(1)  # a warm-up, which also allocates the optimizer's state
        first = time_steps(1)
        steps_per_repeat = int(seconds / first / _TIMING_REPEATS)
        if not steps_per_repeat:
            return max(first, time_steps(1))
        # The second slowest, since neither a shared machine's fast spells nor its hiccups last.
        return sorted(time_steps(steps_per_repeat) for _ in range(_TIMING_REPEATS))[-2]
