"""A study from start to end: plan, screen, run, judge, report."""

import functools
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path

from gptlab.config import Registry
from gptlab.listeners import choose_mode
from gptlab.support import fingerprint, note, write_record
from gptlab_experiments.study.arms import configure_arms
from gptlab_experiments.study.launch.scheduler import run_trials
from gptlab_experiments.study.launch.sharing import announce, share_machine
from gptlab_experiments.study.plan import ANSWER, REPORT, Plan
from gptlab_experiments.study.prepare import first_probes, match, screen_arms, tune
from gptlab_experiments.study.report.page import write_report
from gptlab_experiments.study.report.wandb import publish
from gptlab_experiments.study.trials import Ledger, Tables, Trial, first_trials
from gptlab_experiments.study.verdict.answer import StudyAnswer
from gptlab_experiments.study.verdict.compare import conclude


def conduct(
    plan: Plan,
    folder: Path,
    registry: Registry,
    accept: Callable[[Iterable[Trial], Ledger], None] = lambda trials, ledger: None,
) -> StudyAnswer:
    """`accept` may refuse the trials."""
    options, ledger = plan.settings, Ledger(folder)

    # Plan and screen. Whatever can be refused is refused here, before the folder is made.
    tables = first_trials(configure_arms(plan, registry))
    output = tables[0][0].config.output
    accept(itertools.chain(*tables), ledger)
    choose_mode(output.wandb)
    screen_arms(itertools.chain(*tables), again=options.fresh)
    launcher, tables = share_machine(tables, options, ledger)
    if options.match:
        tables = [match(table, options.match, ledger) for table in tables]

    with ledger.held(plan, tables):
        run = functools.partial(run_trials, launcher=launcher, ledger=ledger)
        seeds = range(tables[0][0].seed, tables[0][0].seed + options.seeds)
        note(f"Study in {folder}, seeds {seeds[0]} to {seeds[-1]}:")
        probes = first_probes(tables) if options.tune_lr else []
        announce([*probes, *_at(seeds, tables)], launcher, ledger)
        tables, searches = tune(tables, run) if options.tune_lr else (tables, [])

        # Run. The arms gather their runs, so a further round of seeds would add to them.
        trials = _at(seeds, tables)
        for trial, ended in zip(trials, run(trials), strict=True):
            trial.arm.add(trial.seed, ended)

        # Judge.
        _note_earlier_looks(tables, options.seeds, ledger)
        arms = [[trial.arm for trial in table] for table in tables]
        answer = StudyAnswer(
            **vars(conclude(arms, options.margin)),
            folder=str(folder),
            command=plan.command,
            tuning=searches,
            failed_runs=sum(len(arm.failed) for arm in itertools.chain(*arms)),
            report=str(folder / REPORT),
        )

        # Report.
        write_report(folder, answer, arms, options.vary)
        write_record(folder / ANSWER, answer)
        publish(answer, ledger, output)
    return answer


def _at(seeds: range, tables: Tables) -> list[Trial]:
    """Seed by seed, so that a study that is cut short has whole pairs."""
    return [trial.but(seed=seed) for seed in seeds for trial in itertools.chain(*tables)]


def _note_earlier_looks(tables: Tables, seeds: int, ledger: Ledger) -> None:
    looks = ledger.memory.looks
    for control, *others in tables:
        for trial in others:
            key = ledger.recall(looks, [control, trial], lambda keys: fingerprint(*keys))
            looks[key] = min(looks.get(key, seeds), seeds)
            if looks[key] < seeds:
                trial.arm.caveats.append(
                    f"extended from {looks[key]} to {seeds} seeds after an answer; adding seeds "
                    "until a result appears gives about 20% false positives"
                )
