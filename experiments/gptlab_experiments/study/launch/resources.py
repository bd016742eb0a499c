"""Where trials run, and what each gets of the machine."""

import itertools
import math
import time
from collections.abc import Sequence

from gptlab import GptlabError
from gptlab.api import choose_machine, should_compile
from gptlab.support import note
from gptlab.tools import precompile
from gptlab.training import Machine, PreparedRun, check_training_fits, resolve_device, usable_cores
from gptlab_experiments.study.launch.scheduler import Launcher, LocalLauncher, gpus
from gptlab_experiments.study.launch.slurm import SlurmLauncher
from gptlab_experiments.study.plan import Seeding, StudyOptions
from gptlab_experiments.study.store import StudyStore
from gptlab_experiments.study.trials import Tables, Trial

_THREAD_SCALING = 0.65
"""n threads make a small model's step about n to this power times as fast."""
_FLOPS_THAT_FILL_A_CARD = 1e12
"""In one batch: some milliseconds of a large card, about what Python takes to queue a step."""
_MOST_ON_A_CARD = 8
_CONTEXT_BYTES = 1e9
"""What each process holds on a GPU besides its tensors."""


def share_machine(
    tables: Tables, options: StudyOptions, seeding: Seeding, store: StudyStore
) -> tuple[Launcher, Tables]:
    """The launcher, and the trials with their threads and their device."""
    trials, state = list(itertools.chain(*tables)), store.state
    registry, device = trials[0].config.registry, "auto"
    launcher: Launcher
    if options.slurm:
        if options.match == "time":
            raise GptlabError("--match time would time this machine, not the cluster's nodes.")
        launcher = SlurmLauncher(store.folder, options.slurm, registry, options.jobs)
        state.threads = state.threads or launcher.threads
        device = "cuda" if launcher.wants_gpu else "cpu"
    else:
        at_once, threads = _divide(trials, len(trials) * seeding.most, options.jobs)
        state.threads = state.threads or threads
        if not options.jobs:  # the stored threads may fill more cores each
            at_once = max(1, at_once * threads // max(threads, state.threads))
        launcher = LocalLauncher(registry, at_once)

    def placed(trial: Trial) -> Trial:
        own = trial.config.machine
        chosen = device if own.device == "auto" else own.device
        if options.slurm and (chosen, own.precision) == ("cpu", "fastest"):
            trial = trial.but(precision="fp32")  # the nodes need not have what this CPU has
        return trial.but(threads=own.threads or state.threads, device=chosen)

    return launcher, [[placed(trial) for trial in table] for table in tables]


def share_compilation(
    tables: Tables, seeds: int, is_here: bool, store: StudyStore, deadline: float
) -> Tables:
    """Every arm is compiled, or none, since compiling changes a run's rounding and its speed."""
    trials = list(itertools.chain(*tables))
    asked = {trial.config.machine.compile for trial in trials}

    def has_runs(compile: bool | None) -> bool:
        return any(store.has(trial.but(compile=compile)) for trial in trials)

    def pays(run: PreparedRun) -> bool:
        return should_compile(run.config, run.flops, seeds)

    def compiles_in_time(trial: Trial) -> bool:
        if not is_here or store.has(trial.but(compile=True)):
            return True
        note(f"Compiling {trial.label}.")
        return time.monotonic() < deadline and precompile(trial.prepared)

    if asked == {None}:  # runs that exist save more than compiling does
        wanted = not has_runs(None) and (has_runs(True) or any(pays(t.prepared) for t in trials))
    else:
        wanted = True in asked
    if not wanted:
        return tables
    if not (compiled := all(map(compiles_in_time, trials))):
        note("So that the arms stay alike, none is compiled.")
    return [[trial.but(compile=compiled or None) for trial in table] for table in tables]


def runs_on_one_card(batch_flops: float, needed: int, machine: Machine) -> int:
    """A small run leaves a GPU idle between its kernels, and others can use those gaps."""
    fitting = 0.8 * machine.memory_limit() / (needed + _CONTEXT_BYTES)
    most = _MOST_ON_A_CARD if machine.device.type == "cuda" else 1
    return max(1, int(min(most, _FLOPS_THAT_FILL_A_CARD / batch_flops, fitting)))


def _divide(trials: Sequence[Trial], runs: int, jobs: int | None) -> tuple[int, int]:
    """Runs at once, and threads for each. Refuses an arm that would not fit in memory."""
    cores, most = usable_cores(), runs
    for trial in trials:
        config, machine = trial.config, choose_machine(trial.config)
        sizes = trial.prepared.cost.params, trial.prepared.corpus.vocab_size
        needed = check_training_fits(config, *sizes, machine)
        if machine.device.type == "cpu":
            fitting = int(0.8 * machine.memory_limit() / needed)
            most = min(most, fitting, cores // (config.machine.threads or 1))
        else:
            cards = len(gpus(config.machine.device))
            flops = trial.prepared.cost.flops_per_token * config.model.context
            each = runs_on_one_card(flops * config.training.batch_size, needed, machine)
            most = min(most, max(cards, min(cores, cards * each)))

    def duration(at_once: int) -> float:
        return math.ceil(runs / at_once) / math.pow(cores // at_once, _THREAD_SCALING)

    if jobs is None:
        on_cpu = resolve_device(trials[0].config.machine)[0] == "cpu"
        jobs = min(range(1, max(1, most) + 1), key=duration) if on_cpu else max(1, most)
    return jobs, max(1, cores // min(jobs, runs))
