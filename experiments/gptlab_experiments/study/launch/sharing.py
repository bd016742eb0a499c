"""Where trials run, what each gets of the machine, and how long that should take."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Sequence

from gptlab import GptlabError, Run
from gptlab.support import count, duration, note
from gptlab.tools import step_seconds
from gptlab.training import Machine, check_training_fits, target, usable_cores
from gptlab_experiments.study.arms import public_name
from gptlab_experiments.study.launch.scheduler import Launcher, LocalLauncher, gpus
from gptlab_experiments.study.launch.slurm import SlurmLauncher
from gptlab_experiments.study.plan import StudyOptions
from gptlab_experiments.study.trials import Ledger, Tables, Trial

_THREAD_SCALING = 0.65
"""n threads make a small model's step about n to this power times as fast."""
_START_SECONDS = 8
"""What a worker spends on imports, W&B and its last sample."""
_WITH_VALIDATION = 1.1


def share_machine(tables: Tables, options: StudyOptions, ledger: Ledger) -> tuple[Launcher, Tables]:
    """The launcher, and the trials with their threads and their device."""
    trials, memory = list(itertools.chain(*tables)), ledger.memory
    registry, device = trials[0].config.registry, "auto"
    launcher: Launcher
    if options.slurm:
        if options.match == "time":
            raise GptlabError("--match time would time this machine, not the cluster's nodes.")
        launcher = SlurmLauncher(ledger.folder, options.slurm, registry, options.jobs)
        memory.threads = memory.threads or launcher.threads
        device = "cuda" if launcher.wants_gpu else "cpu"
    else:
        at_once, threads = _divide(trials, len(trials) * options.seeds, options.jobs)
        memory.threads = memory.threads or threads
        if not options.jobs:  # the stored threads may fill more cores each
            at_once = max(1, at_once * threads // max(threads, memory.threads))
        launcher = LocalLauncher(registry, at_once)

    def placed(trial: Trial) -> Trial:
        own = trial.config.machine
        chosen = device if own.device == "auto" else own.device
        return trial.but(threads=own.threads or memory.threads, device=chosen)

    return launcher, [[placed(trial) for trial in table] for table in tables]


def _divide(trials: Sequence[Trial], runs: int, jobs: int | None) -> tuple[int, int]:
    """Runs at once, and threads for each. Refuses an arm that would not fit in memory."""
    cores, most = usable_cores(), runs
    for trial in trials:
        config, machine = trial.config, Machine.choose(trial.config.machine)
        sizes = trial.prepared.cost.params, trial.prepared.corpus.vocab_size
        needed = check_training_fits(config, *sizes, machine)
        if machine.device.type == "cpu":
            fitting = int(0.8 * machine.memory_limit() / needed)
            most = min(most, fitting, cores // (config.machine.threads or 1))
        else:
            most = min(most, len(gpus(config.machine.device)))

    def duration(at_once: int) -> float:
        return math.ceil(runs / at_once) / math.pow(cores // at_once, _THREAD_SCALING)

    if jobs is None:
        on_cpu = target(trials[0].config.machine)[0] == "cpu"
        jobs = min(range(1, max(1, most) + 1), key=duration) if on_cpu else max(1, most)
    return jobs, max(1, cores // min(jobs, runs))


def announce(trials: Sequence[Trial], launcher: Launcher, ledger: Ledger) -> None:
    runs = {trial.arm: trial.prepared for trial in trials if trial.phase == "main"}
    wanted = Counter(trial.arm for trial in trials)
    ended = [ledger.run_of(trial) for trial in trials]
    left = Counter(trial.arm for trial, done in zip(trials, ended, strict=True) if not done)
    for arm, run in runs.items():
        note(
            f"  {arm.label}: {count(run.cost.params)} parameters, {run.windows.steps:,} steps, "
            f"{count(run.tokens)} tokens; {left[arm]} of {wanted[arm]} runs to do"
        )
    _tell_of_reuse([t for t in trials if t.arm in left], [*filter(None, ended)], ledger)
    if isinstance(launcher, SlurmLauncher):
        note("The cluster's speed and queue are unknown here, so there is no time estimate.")
    elif left:
        step = dict(zip(left, step_seconds([runs[arm] for arm in left], rounds=1), strict=True))
        training = [(step[arm] or 0) * runs[arm].windows.steps for arm in left.elements()]
        each = _START_SECONDS + _WITH_VALIDATION * statistics.fmean(training)
        total = each * math.ceil(left.total() / (launcher.at_once or 1))
        tunes = any(trial.phase == "tuning" for trial in trials)
        more = ", and more if a rate search is extended" if tunes else ""
        note(f"About {duration(total)}, {launcher.at_once} at a time{more}.")


def _tell_of_reuse(unfinished: Sequence[Trial], reused: Sequence[Run], ledger: Ledger) -> None:
    last = {run.record.arm: run.record.inputs for run in ledger.runs()} if unfinished else {}
    for arm, inputs in {trial.arm: trial.inputs for trial in unfinished}.items():
        before = last.get(public_name(arm.label), {})
        if edited := [name for name, now in inputs.items() if before.get(name, now) != now]:
            note(f"Changed since {arm.label} was last trained: {', '.join(edited)}.")
    if reused:
        note(
            f"Reusing {len(reused)} finished runs. Not tracked: environment variables, libraries "
            "other than torch, listeners, and files that a plugin reads after its model is built "
            "or outside Python's open. If one of those has changed, `run-exp study ... --fresh` "
            "trains them again."
        )
    if not all(run.record.inputs for run in reused):
        note(
            "The first release trained some of them, and recorded less. If gptlab's own files or "
            "those that a plugin reads have been edited since, pass --fresh too."
        )
