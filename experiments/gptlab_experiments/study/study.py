"""A study from start to end: plan, check, run, judge, report."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from gptlab import GptlabError
from gptlab.config import Config, Registry, flag, format_value, hyphenated, key_of, protocol_diff
from gptlab.listeners import choose_mode
from gptlab.support import fingerprint
from gptlab.training import with_gradients
from gptlab_experiments.study.arms import Arm, Group
from gptlab_experiments.study.design import configure_arms
from gptlab_experiments.study.forecast.calibration import load_calibration
from gptlab_experiments.study.forecast.calls import add_forecasts
from gptlab_experiments.study.isolation import isolate_arms
from gptlab_experiments.study.launch.pace import DurationEstimator
from gptlab_experiments.study.launch.progress import announce_arms, announce_reuse
from gptlab_experiments.study.launch.resources import (
    allocate_resources,
    decide_compilation,
    prefer_cpu_on_a_mac,
)
from gptlab_experiments.study.launch.scheduler import Launcher, LocalLauncher, Scheduler
from gptlab_experiments.study.metrics import Metric, metric_for
from gptlab_experiments.study.migrations import assume_missing_inputs, assume_plugin_files
from gptlab_experiments.study.plan import REPORT, Plan, Seeding, is_study
from gptlab_experiments.study.prepare import add_alternatives, check_arms, match_budgets
from gptlab_experiments.study.report.page import write_report
from gptlab_experiments.study.report.wandb import publish
from gptlab_experiments.study.results import StudyResults
from gptlab_experiments.study.rounds import Rounds
from gptlab_experiments.study.scaling import apply_protocol, expand_widths
from gptlab_experiments.study.store import StudyStore
from gptlab_experiments.study.trials import Trial, TrialGroups, first_trials
from gptlab_experiments.study.tuned_values import parse_tune, with_edge_caveats
from gptlab_experiments.study.tuning import LrSearch, summarise_tuning, tune, with_tuning
from gptlab_experiments.study.verdict.analysis import analyse, make_verdict_config


@with_gradients
def run_plan(
    plan: Plan,
    folder: Path,
    registry: Registry,
    check_trials: Callable[[Iterable[Trial], StudyStore], None] = lambda trials, store: None,
) -> StudyResults:
    """Train the runs that `plan` needs in `folder`, reach the verdicts, and write the report.

    `check_trials` is given the planned trials and the study's folder, and may raise to refuse them.
    Whatever can be refused is refused before the folder is made.
    """
    options = plan.settings
    store, deadline = StudyStore(folder), options.deadline()
    control, trials = _plan_trials(plan, registry, store)
    plan = dataclasses.replace(plan, metric=_task_metric(trials))
    regimes = len(set(trials[0][0].arm.regimes)) or 1
    seeding = options.seeding(bool(control.training.protocol), regimes)
    calibration = load_calibration(control.training.protocol, registry)
    check_trials(itertools.chain(*trials), store)
    assume_missing_inputs(folder, store.runs(), store.state.assumed_inputs, registry)
    choose_mode(control.output.wandb)
    launcher, trials = allocate_resources(trials, options, seeding, store)
    with ExitStack() as stack:
        on_refusal = stack.enter_context(ExitStack())
        on_refusal.callback(launcher.close)
        # Workers that import would slow down the steps that --match time measures.
        if isinstance(launcher, LocalLauncher) and not is_study(folder) and options.match != "time":
            launcher.prestart([*itertools.chain(*trials)], seeding.max_seeds)
        trials = _prepare_trials(plan, trials, seeding, store, deadline)
        stack.enter_context(store.locked(plan, trials))
        on_refusal.pop_all()  # `_run` closes it from here on, while the folder is still locked
        groups, searches = _run(plan, trials, seeding, launcher, store, deadline)
        results = _judge(plan, groups, searches, seeding, control, folder)
        add_forecasts(results, groups, calibration)
        write_report(folder, results, groups)
        store.write_results(results, groups)
        publish(results, groups, store, control.output)
    return results


def _plan_trials(plan: Plan, registry: Registry, store: StudyStore) -> tuple[Config, TrialGroups]:
    """Return the control's config before any ladder, and every arm's trial at the first seed."""
    options = plan.settings
    if options.fresh:
        store.forget_dataset_commits()
    texts = [] if options.fresh else [fingerprint(run.record.data) for run in store.runs()]
    trials = first_trials(configure_arms(plan, registry), options.folds, store.state.commits, texts)
    control = trials[0][0].config
    if options.ladder is not None:
        trials = expand_widths(trials, options.ladder)
    trials = apply_protocol(trials, options.folds)
    return control, trials if options.slurm else prefer_cpu_on_a_mac(trials, store)


def _task_metric(trials: TrialGroups) -> Metric | None:
    """Return the metric of the arms' --task, or None for text. Raise unless all have one task."""
    runs = [trial.prepared for trial in itertools.chain(*trials)]
    if len({run.config.data.task for run in runs}) > 1:
        raise GptlabError("Scores on different tasks do not compare. Run a study for each --task.")
    return metric_for(runs[0].task.metric) if runs[0].task else None


def _prepare_trials(
    plan: Plan, trials: TrialGroups, seeding: Seeding, store: StudyStore, deadline: float
) -> TrialGroups:
    """Check the trials, and return them with their files, compilation and matched steps."""
    options = plan.settings
    trials = isolate_arms(check_arms(trials, ignore_cache=options.fresh), plan.arms)
    assume_plugin_files(itertools.chain(*trials), store.runs(), store.state.assumed_inputs)
    trials = decide_compilation(trials, seeding.likely_seeds, not options.slurm, store, deadline)
    if options.match:
        trials = [match_budgets(group, options.match, store, options.tune_lr) for group in trials]
    if grid := parse_tune(plan, trials[0][0].config.registry):
        trials = [add_alternatives(group, grid, options, store) for group in trials]
    return trials


def _run(
    plan: Plan,
    trials: TrialGroups,
    seeding: Seeding,
    launcher: Launcher,
    store: StudyStore,
    deadline: float,
) -> tuple[list[Group], dict[Arm, LrSearch]]:
    """Train or reuse the runs, and return each group's results and each learning-rate search."""
    options = plan.settings
    announce_arms(trials, seeding, store)
    durations = DurationEstimator(is_local=not options.slurm, trials=itertools.chain(*trials))
    scheduler = Scheduler(launcher, store, durations.seconds, plan.judged_by, deadline)
    searches: dict[Arm, LrSearch] = {}
    with closing(launcher):
        if options.tune_lr:
            trials, searches = tune(trials, scheduler, plan.judged_by)
        rounds = Rounds(trials, plan, seeding, scheduler)
        if searches or not options.tune_lr:  # otherwise the searches ran out of time
            rounds.run()
    announce_reuse(scheduler)
    caveats = rounds.record_stopping(store)
    groups: list[Group] = [
        [with_tuning(arm, searches).with_caveats(caveats.get(arm.design, ())) for arm in group]
        for group in rounds.results()
    ]
    return [[*map(with_edge_caveats, group)] for group in groups], searches


def _judge(
    plan: Plan,
    groups: Sequence[Group],
    searches: Mapping[Arm, LrSearch],
    seeding: Seeding,
    control: Config,
    folder: Path,
) -> StudyResults:
    """Return the verdicts on `groups`, together with a record of how the study was run."""
    options = plan.settings
    config = make_verdict_config(groups, plan.margin, seeding.sequential, options.folds)
    arms = [arm for group in groups for arm in (*group, *group[0].budgets)]
    return StudyResults(
        **vars(analyse(groups, config)),
        folder=str(folder),
        command=plan.command,
        tuning=summarise_tuning(searches, groups, config),
        failed_runs=sum(len(arm.failed_seeds) for arm in arms),
        report=str(folder / REPORT),
        protocol=control.training.protocol,
        protocol_changes=_protocol_changes(plan, control),
        sequential=seeding.sequential,
        folds=options.folds,
        varied=[flag(key_of(text.partition("=")[0]))[2:] for text in options.vary or ()],
    )


def _protocol_changes(plan: Plan, control: Config) -> list[str]:
    """Return the control's settings that differ from its protocol's, with all of a tuned one's."""
    changes = protocol_diff(control.but(fold=None) if plan.settings.folds else control)
    if not control.training.protocol:
        return changes
    grid = parse_tune(plan, control.registry)
    tuned = {hyphenated(key): values for key, values in grid.items() if key in control.settings}
    kept = [change for change in changes if change.partition("=")[0] not in tuned]
    return kept + [f"{name}={format_value(values)}" for name, values in tuned.items()]
