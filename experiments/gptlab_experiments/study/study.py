"""A study from start to end: plan, screen, run, judge, report."""

import itertools
import math
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path

from gptlab.config import Registry, flag, key_of, protocol_diff
from gptlab.listeners import choose_mode
from gptlab.support import fingerprint, write_record
from gptlab_experiments.study.design import configure_arms
from gptlab_experiments.study.launch.pace import Pace
from gptlab_experiments.study.launch.progress import announce_arms, announce_reuse
from gptlab_experiments.study.launch.resources import share_compilation, share_machine
from gptlab_experiments.study.launch.scheduler import Scheduler
from gptlab_experiments.study.migrations import assume_missing_inputs
from gptlab_experiments.study.plan import ANSWER, REPORT, Plan
from gptlab_experiments.study.prepare import match, screen_arms
from gptlab_experiments.study.report.page import write_report
from gptlab_experiments.study.report.wandb import publish
from gptlab_experiments.study.rounds import Rounds, StoppingGroup, families_of
from gptlab_experiments.study.scaling import expand_widths
from gptlab_experiments.study.store import StudyStore
from gptlab_experiments.study.trials import Trial, arms_of, first_trials
from gptlab_experiments.study.tuning import confirmed, tune
from gptlab_experiments.study.verdict.answer import StudyAnswer
from gptlab_experiments.study.verdict.conclude import conclude, rules_for

_SECONDS_AROUND_RUNS = 12
"""Of --minutes, what is set aside for starting Python, stopping the runs and writing the report."""


def conduct(
    plan: Plan,
    folder: Path,
    registry: Registry,
    accept: Callable[[Iterable[Trial], StudyStore], None] = lambda trials, store: None,
) -> StudyAnswer:
    """`accept` may refuse the trials."""
    options, store = plan.settings, StudyStore(folder)
    deadline = _deadline(options.minutes)

    # Plan and screen. Whatever can be refused is refused here, before the folder is made.
    if options.fresh:
        store.state.commits.clear()
    tables = first_trials(configure_arms(plan, registry), options.folds, store.state.commits)
    control = tables[0][0].config
    if options.ladder is not None:
        tables = expand_widths(tables, options.ladder)
    seeding = options.seeding(has_protocol=bool(control.training.protocol))
    accept(itertools.chain(*tables), store)
    assume_missing_inputs(folder, store.runs(), store.state.assumed_inputs, registry)
    choose_mode(control.output.wandb)
    screen_arms(itertools.chain(*tables), again=options.fresh)
    launcher, tables = share_machine(tables, options, seeding, store)
    tables = share_compilation(tables, seeding.likely, not options.slurm, store, deadline)
    if options.match:
        tables = [match(table, options.match, store) for table in tables]

    with store.locked(plan, tables):
        # Run.
        announce_arms(tables, seeding, store)
        with closing(launcher):
            scheduler = Scheduler(launcher, store, Pace(not options.slurm).seconds, deadline)
            tables, searches = tune(tables, scheduler) if options.tune_lr else (tables, {})
            arms, families = arms_of(tables), families_of(tables, options.multiplier)
            rules = rules_for(arms, options.margin, seeding.sequential, options.folds)
            if searches or not options.tune_lr:  # or else the search has run out of time
                Rounds(families, seeding, rules, scheduler).run()
        announce_reuse(scheduler)

        # Judge.
        for family in families:
            _note_how_it_stopped(family, seeding.sequential, store)
        answer = StudyAnswer(
            **vars(conclude(arms, rules)),
            folder=str(folder),
            command=plan.command,
            tuning=confirmed(searches, arms, rules),
            failed_runs=sum(len(arm.failed) for arm in {t.arm for f in families for t in f.trials}),
            report=str(folder / REPORT),
            protocol=control.training.protocol,
            protocol_changes=protocol_diff(control.but(fold=None) if options.folds else control),
            sequential=seeding.sequential,
            folds=options.folds,
            varied=[flag(key_of(text.partition("=")[0]))[2:] for text in options.vary or ()],
        )

        # Report.
        write_report(folder, answer, arms)
        write_record(folder / ANSWER, answer)
        publish(answer, arms, store, control.output)
    return answer


def _deadline(minutes: float | None) -> float:
    if minutes is None:
        return math.inf
    return time.monotonic() + 60 * minutes - min(_SECONDS_AROUND_RUNS, 15 * minutes)


def _note_how_it_stopped(family: StoppingGroup, sequential: bool, store: StudyStore) -> None:
    looks, seeds = store.state.looks, family.seeds
    for pair in ([table[0], trial] for table in family.tables for trial in table[1:]):
        caveats = pair[1].arm.caveats
        if family.is_open:
            caveats.append(f"--minutes ended it at {seeds} seeds; `run-exp resume` goes on")
        if not seeds:
            continue
        key = fingerprint(*map(store.stored_key, pair))
        now = 0 if sequential else seeds
        first = looks.setdefault(key, now)
        if bool(first) != bool(now):
            caveats.append(
                "answered both with a count of seeds and with --seeds auto; taking whichever "
                "answer suits can double the false positives"
            )
        elif first < now:
            caveats.append(
                f"extended from {first} to {now} seeds after an answer; adding seeds "
                "until a result appears gives about 20% false positives"
            )
        else:
            looks[key] = now
