"""Deciding where trials run, how many at once, with how many threads, and whether to compile."""

import itertools
import math
import time
from collections.abc import Sequence

from gptlab import GptlabError
from gptlab.api import choose_machine, should_compile
from gptlab.support import note
from gptlab.tools import precompile
from gptlab.training import Machine, PreparedRun, check_training_fits, resolve_device, usable_cores
from gptlab_experiments.study.launch.exclusive import call_on_device, is_exclusive, must_train_here
from gptlab_experiments.study.launch.scheduler import Launcher, LocalLauncher, expand_device
from gptlab_experiments.study.launch.slurm import SlurmLauncher
from gptlab_experiments.study.plan import Seeding, StudyOptions
from gptlab_experiments.study.store import StudyStore
from gptlab_experiments.study.trials import Trial, TrialGroups

_THREAD_SCALING = 0.65
"""n threads make a small model's step about n to this power times as fast."""
_FLOPS_THAT_FILL_A_GPU = 1e12
"""A micro-batch this large keeps a GPU busy for about as long as Python takes to queue the next."""
_MAX_RUNS_PER_GPU = 8
_CUDA_CONTEXT_BYTES = 1e9
"""What each process holds on a GPU besides its tensors."""
_FLOPS_WORTH_A_MACS_GPU = 1e10
"""A smaller micro-batch takes the cores about as long as its kernels take just to be dispatched."""


def prefer_cpu_on_a_mac(groups: TrialGroups, store: StudyStore) -> TrialGroups:
    """Return the trials with --device auto as the CPU, if they are too small for a Mac's GPU.

    That GPU takes one run at a time, where each core can take one.
    """
    trials = [trial for group in groups for trial in group if trial.config.machine.device == "auto"]
    if not trials or resolve_device(trials[0].config.machine)[0] != "mps":
        return groups
    if earlier := {run.record.device_type for run in store.runs()} & {"cpu", "mps"}:
        wants_gpu = "mps" in earlier  # a study stays where it began, or it would train again
    else:
        wants_gpu = max(map(_micro_batch_flops, trials)) >= _FLOPS_WORTH_A_MACS_GPU
    if wants_gpu:
        return groups
    note("Training on the CPU, which suits small runs better. --device mps uses the GPU.")
    return [
        [t.but(device="cpu") if t.config.machine.device == "auto" else t for t in group]
        for group in groups
    ]


def allocate_resources(
    groups: TrialGroups, options: StudyOptions, seeding: Seeding, store: StudyStore
) -> tuple[Launcher, TrialGroups]:
    """Return a local or Slurm launcher, and the trials with their device and CPU threads set."""
    trials, state = list(itertools.chain(*groups)), store.state
    launcher: Launcher
    if options.slurm:
        if options.match == "time":
            raise GptlabError(
                "--match time would time this machine, not the cluster's nodes. Use --match flops."
            )
        launcher = SlurmLauncher(store.folder, options.slurm, options.jobs)
        state.threads = state.threads or launcher.threads
        default_device = "cuda" if launcher.wants_gpu else "cpu"
    else:
        jobs, threads = _divide_machine(trials, len(trials) * seeding.max_seeds, options.jobs)
        state.threads = state.threads or threads
        if not options.jobs:  # a resumed study keeps its threads, which may need more cores each
            jobs = max(1, jobs * threads // max(threads, state.threads))
        launcher = LocalLauncher(jobs)
        default_device = "auto"

    def place(trial: Trial) -> Trial:
        """Return the trial with the study's device and threads, unless it has its own."""
        machine = trial.config.machine
        device = default_device if machine.device == "auto" else machine.device
        if options.slurm and (device, machine.precision) == ("cpu", "fastest"):
            trial = trial.but(precision="fp32")  # the nodes may lack this CPU's bf16 instructions
        return trial.but(threads=machine.threads or state.threads, device=device)

    return launcher, [[place(trial) for trial in group] for group in groups]


def decide_compilation(
    groups: TrialGroups, seeds: int, is_local: bool, store: StudyStore, deadline: float
) -> TrialGroups:
    """Return the trials with `torch.compile` on for every arm, or for none.

    Arms must agree because compiling changes a run's rounding and its speed. Each is expected to
    run `seeds` seeds. If one fails to compile, or `deadline` passes, none is compiled.
    """
    trials = list(itertools.chain(*groups))
    if not _wants_compilation(trials, seeds, store):
        return groups

    def try_compiling(trial: Trial) -> bool:
        """Compile the trial's model here if that is needed, and return whether it can be used."""
        if not is_local or store.has(trial.but(compile=True)):
            return True
        note(f"Compiling {trial.label}.")
        return time.monotonic() < deadline and call_on_device(_precompile, [trial.prepared])

    all_compile = all(map(try_compiling, trials))
    if not all_compile:
        note("To keep the arms comparable, none is compiled.")
    return [[trial.but(compile=all_compile or None) for trial in group] for group in groups]


def _precompile(runs: Sequence[PreparedRun]) -> bool:
    """Compile the runs' models, and return whether all of them can be compiled."""
    return all(map(precompile, runs))


def _wants_compilation(trials: Sequence[Trial], seeds: int, store: StudyStore) -> bool:
    """Return whether to compile: as --compile says, as stored runs were, or if it saves time."""
    requested = {trial.config.machine.compile for trial in trials}
    if requested != {None}:
        return True in requested
    # Reusing runs saves more than compiling does.
    if any(store.has(trial.but(compile=None)) for trial in trials):
        return False
    if any(store.has(trial.but(compile=True)) for trial in trials):
        return True
    return any(should_compile(trial.config, trial.prepared.flops, seeds) for trial in trials)


def runs_per_gpu(micro_batch_flops: float, bytes_per_run: int, machine: Machine) -> int:
    """Return how many runs to train at once on one GPU, given each one's FLOPs and memory."""
    # A small run leaves a GPU idle between its kernels, and other runs can use those gaps.
    to_fill = _FLOPS_THAT_FILL_A_GPU / micro_batch_flops
    that_fit = 0.8 * machine.memory_limit() / (bytes_per_run + _CUDA_CONTEXT_BYTES)
    limit = _MAX_RUNS_PER_GPU if machine.device.type == "cuda" else 1
    return max(1, int(min(limit, to_fill, that_fit)))


def _divide_machine(trials: Sequence[Trial], num_runs: int, jobs: int | None) -> tuple[int, int]:
    """Return how many of `num_runs` to train at once, and the CPU threads for each.

    `jobs` fixes the first number. Raises if an arm would not fit in memory.
    """
    call_on_device(_check_devices, [trial.prepared for trial in trials])
    cores = usable_cores()
    max_jobs = max(1, min(num_runs, *(_max_parallel(trial, cores) for trial in trials)))

    def relative_duration(parallel: int) -> float:
        """Estimate the time for all the runs on a CPU, with `parallel` of them at once."""
        return math.ceil(num_runs / parallel) / math.pow(cores // parallel, _THREAD_SCALING)

    if jobs is None:
        is_on_cpu = resolve_device(trials[0].config.machine)[0] == "cpu"
        jobs = min(range(1, max_jobs + 1), key=relative_duration) if is_on_cpu else max_jobs
    elif jobs > max_jobs and any(is_exclusive(trial.config) for trial in trials):
        note(f"A card in exclusive mode takes one run at a time, so --jobs is {max_jobs}.")
        jobs = max_jobs
    return jobs, max(1, cores // min(jobs, num_runs))


def _check_devices(runs: Sequence[PreparedRun]) -> None:
    """Raise if a run's device computes wrongly, or cannot hold its weights."""
    for run in runs:
        choose_machine(run.config)


def _micro_batch_flops(trial: Trial) -> int:
    """Return the FLOPs of one forward and backward pass."""
    tokens = trial.config.model.context * trial.config.training.batch_size
    return trial.prepared.cost.flops_per_token * tokens


def _max_parallel(trial: Trial, cores: int) -> int:
    """Return how many runs like `trial` this machine has room for. Raise if one does not fit."""
    config, run = trial.config, trial.prepared
    machine = Machine.choose(config.machine)
    bytes_per_run = check_training_fits(config, run.cost, run.corpus.vocab_size, machine)
    if machine.device.type == "cpu":
        that_fit = int(0.8 * machine.memory_limit() / bytes_per_run)
        return min(that_fit, cores // (config.machine.threads or 1))
    num_gpus = len(expand_device(config.machine.device))
    if is_exclusive(config):
        return 1 if must_train_here(config) else num_gpus
    per_gpu = runs_per_gpu(_micro_batch_flops(trial), bytes_per_run, machine)
    return max(num_gpus, min(cores, num_gpus * per_gpu))
