"""Telling the user what a study will run, and how long that should take."""

import math
from collections.abc import Sequence

from gptlab.support.console import count, duration, note
from gptlab_experiments.study import tuning
from gptlab_experiments.study.design import Cell, StudyOptions
from gptlab_experiments.study.jobs import JobMaker
from gptlab_experiments.study.matching import step_seconds

_START_SECONDS = 8
"""What a worker spends on imports, W&B and its last sample."""
_WITH_VALIDATION = 1.1


def announce(
    cells: Sequence[Cell], maker: JobMaker, options: StudyOptions, seeds: range, at_once: int
) -> None:
    busy = []
    for cell in cells:
        runs = [(cell, seed) for seed in seeds]
        if options.tune_lr and not cell.is_placebo:
            search = tuning.Search(cell, cell.request.config.training.lr)
            runs += [(search.at(power), seeds[0] + tuning.SEED_OFFSET) for power in tuning.START]
        left = sum(not maker.job(run, seed, "main").is_done() for run, seed in runs)
        work = maker.workload(cell)
        note(
            f"  {cell.label}: {count(work.cost.params)} parameters, {work.windows.steps:,} steps, "
            f"{count(work.tokens)} tokens; {left} of {len(runs)} runs to do"
        )
        busy += [(cell, left, work.windows.steps)] if left else []
    if options.slurm:
        note("The cluster's speed and queue are unknown here, so there is no time estimate.")
    elif busy:
        times = step_seconds([cell for cell, _, _ in busy], maker, rounds=1)
        durations = [
            _START_SECONDS + _WITH_VALIDATION * (time or 0) * steps
            for (_, left, steps), time in zip(busy, times, strict=True)
            for _ in range(left)
        ]
        total = sum(durations) / len(durations) * math.ceil(len(durations) / at_once)
        more = ", and more if a rate search is extended" if options.tune_lr else ""
        note(f"About {duration(total)}, {at_once} at a time{more}.")
