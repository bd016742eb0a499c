"""Checking each idea in a worker, so that one which crashes or hangs takes nothing with it."""

import dataclasses
import inspect
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gptlab import Finding, GptlabError
from gptlab.checks import LEAKS, check_config, is_leak
from gptlab.config import merge
from gptlab.model import Cost
from gptlab.plugins import load_registry, resolve_all, track_file_reads
from gptlab.storage import open_source
from gptlab.support import note, read_dataclass, write_record
from gptlab.tools import step_seconds
from gptlab.training import Machine, check_training_fits, with_gradients
from gptlab_experiments.board.joining import (
    Setup,
    files_needed,
    join,
    load_compatible,
    plan_trial,
    simplify,
)
from gptlab_experiments.board.sources import Idea, copy_source, loaded_files
from gptlab_experiments.study.launch.failure import Failure, read_failure
from gptlab_experiments.study.launch.job import Job
from gptlab_experiments.study.launch.scheduler import JobHandle, LocalLauncher
from gptlab_experiments.study.plan import ArmDefinition
from gptlab_experiments.study.prepare import check_arms
from gptlab_experiments.study.scaling import largest_config
from gptlab_experiments.study.trials import Trial

SOURCE = "source"
"""The folder, within a check's own, into which it copies the idea's source."""
_REQUEST, _RESULT = "request.json", "result.json"


@dataclass(frozen=True)
class Request:
    """An idea to check, and what it is to join."""

    spec: str
    setup: Setup
    champion: ArmDefinition | None = None
    slots: dict[str, str] = dataclasses.field(default_factory=dict)
    trains_here: bool = False
    """Whether this machine will train it, and so can try a real step."""
    ignore_cache: bool = False


@dataclass(frozen=True)
class Checked:
    """What checking found out about an idea that could be imported and run."""

    arm: ArmDefinition
    """The champion with the idea on top. Its plugin files are copies."""
    key: str
    dependencies: dict[str, str]
    """Hashes of the files that it loads, other than those that `key` covers."""
    source: list[str]
    """The copies of its own files."""
    cost: Cost
    has_side_effects: bool
    leak: str | None = None
    may_leak: bool = False
    """Whether a check for leaks could not tell."""
    caveats: tuple[str, ...] = ()
    inert_variants: tuple[str, ...] = ()
    step_seconds: float | None = None

    def moved(self, old: Path, new: Path) -> "Checked":
        """Return a copy whose files under the folder `old` are under `new`."""

        def move(file: str) -> str:
            """Return the file's new path, which is the same if it is not under `old`."""
            path = Path(file)
            return (new / path.relative_to(old)).as_posix() if path.is_relative_to(old) else file

        arm = dataclasses.replace(self.arm, plugins=tuple(map(move, self.arm.plugins)))
        return dataclasses.replace(self, arm=arm, source=[*map(move, self.source)])

    def plan(
        self,
        setup: Setup,
        commits: dict[str, str] | None = None,
        quietly: bool = True,
        reuse_cost: bool = True,
    ) -> Trial:
        """Import the arm into this process, and return its trial with what checking found.

        With `reuse_cost`, which needs the same flags as the check had, the trial takes the cost
        that was counted there, where no other idea can have patched gptlab.
        """
        trial = plan_trial(self.arm, setup, commits, quietly)
        if reuse_cost:
            run = dataclasses.replace(trial.prepared, cost=self.cost)
            trial = dataclasses.replace(trial, prepared=run)
        return trial.with_design(caveats=self.caveats, inert_variants=self.inert_variants)


def check_in_workers(
    requests: Sequence[Request],
    job: Job,
    launcher: LocalLauncher,
    deadline: float,
    others_wait: bool,
) -> list[tuple[Path, Checked | Failure | None]]:
    """Check ideas side by side, each as a copy of `job` in a folder of its own within the job's.

    Return each one's folder, with its result or its failure, or with None if time ran out. Once an
    idea has passed, or if `others_wait` already, the checks get half of the time to `deadline`.
    """
    halfway = (time.monotonic() + deadline) / 2  # or one that hangs could take it all
    folders = [job.folder.path / str(index) for index in range(len(requests))]
    outcomes: dict[Path, Checked | Failure] = {}
    queue, running = deque(zip(folders, requests, strict=True)), dict[int, tuple[Path, JobHandle]]()
    job = dataclasses.replace(job, task=f"{__name__}:{run_check.__name__}")
    while (queue or running) and time.monotonic() < (halfway if others_wait else deadline):
        for slot in range(launcher.max_parallel or 1):
            if slot in running and not running[slot][1].is_running():
                folder, _ = running.pop(slot)
                outcomes[folder] = outcome = _read_outcome(folder)
                others_wait |= isinstance(outcome, Checked) and not outcome.leak
            if queue and slot not in running:
                folder, request = queue.popleft()
                note(f"Checking {request.spec}.")
                write_record(folder / _REQUEST, request)
                running[slot] = folder, launcher.start(job.but(out=str(folder)), slot)
        time.sleep(launcher.poll_seconds)
    if running:
        launcher.close()  # before their folders are deleted
    return [(folder, outcomes.get(folder)) for folder in folders]


def _read_outcome(folder: Path) -> Checked | Failure:
    """Return the result of the check that has ended in `folder`, or why it has none."""
    if not (folder / _RESULT).exists():
        return read_failure(folder)
    try:
        return read_dataclass(Checked, folder / _RESULT)
    except GptlabError as error:  # as when its name is no string
        return Failure(f"Its experiment cannot be stored: {error.__cause__}.")


def run_check(job: Job) -> None:
    """Check the idea that the job's folder asks for, and write the result there."""
    folder = job.folder.path
    request = read_dataclass(Request, folder / _REQUEST)
    setup = request.setup.with_flags(device=job.settings["device"])
    checked = check_idea(dataclasses.replace(request, setup=setup), folder / SOURCE)
    write_record(folder / _RESULT, checked)


@with_gradients
def check_idea(request: Request, copy_to: Path) -> Checked:
    """Import an idea, check it for leaks and faults, and copy its source. Raise if it crashes."""
    idea, setup = Idea.read(request.spec, request.setup.plugins), request.setup
    arm, caveats = join(idea, request.champion, request.slots, setup)
    if merge([*arm.own, *arm.changes]).get("task"):
        raise GptlabError("`try` judges ideas on text. For a task, use `run-exp study`.")
    trial = plan_trial(arm, setup)
    with track_file_reads():  # so that a file which it reads only as it runs is copied too
        findings = check_config(largest_config(trial), LEAKS, request.ignore_cache)
        leak = next((_describe_leak(each, trial) for each in findings if is_leak(each)), None)
        seconds = _time_step(trial) if request.trains_here and not leak else None
        # A check may raise only because its model is small, so a real step has the last word.
        if not (leak or seconds) and (crashes := [each for each in findings if each.raised]):
            raise GptlabError(crashes[0].message)
        if not leak:
            trial = check_arms([[trial]], request.ignore_cache)[0][0]

    # The first champion must stay the arm that was typed, whatever flags came with it.
    arm = simplify(arm, trial, setup.flags if request.champion else ())
    registry, needed = trial.config.registry, files_needed(arm, trial, setup)
    earlier = setup.files_of(request.champion) if request.champion else []
    own = [file for file in dict.fromkeys([idea.file, *needed]) if file and file not in earlier]
    origins = [registry.file_origins[file] for file in own]
    loaded = [file for origin in origins for file in loaded_files(origin)]
    copies = copy_source(origins, copy_to)
    still_loaded = _loaded_by_copies(trial, [copies[file] for file in needed if file in copies])
    caveats += [
        f"its copy still loads {file.name} from the old place, so editing that changes the copy"
        for file in loaded
        if file in still_loaded
    ]
    plugins = (str(copies.get(file, file)) for file in needed if file not in still_loaded)
    checked = Checked(
        dataclasses.replace(arm, plugins=tuple(plugins)),
        idea.key,
        idea.hash_dependencies([*loaded, *_other_inputs(arm, trial)]),
        [*map(str, copies.values())],
        trial.prepared.mean_cost(),
        any(origin.has_side_effects for origin in origins),
        leak,
        may_leak=not all(each.only_in_training for each in findings),
        caveats=(*caveats, *trial.arm.caveats),
        inert_variants=trial.arm.inert_variants,
        step_seconds=seconds,
    )
    return checked.moved(Path(setup.board), Path())


def _other_inputs(arm: ArmDefinition, trial: Trial) -> Iterator[Path]:
    """Yield the files of the installed plugins that a trial uses, and of weights that it names."""
    config = trial.config
    for origin in map(config.registry.origin, config.variants):
        if origin.kind == "package" and origin.name != "gptlab":
            yield from origin.files
    if config.training.init_from and any("init_from" in change for change in arm.changes):
        yield from open_source(config.training.init_from, config.registry).weight_files()


def _time_step(trial: Trial) -> float | None:
    """Return the time of a training step, or None if that fails. Raise if it would not fit."""
    run = trial.prepared
    machine = Machine.choose(trial.config.machine)
    check_training_fits(trial.config, run.cost, run.corpus.vocab_size, machine)
    return step_seconds([run], rounds=1)[0]


def _loaded_by_copies(trial: Trial, copies: Sequence[Path]) -> set[Path]:
    """Build the trial's model from the copies of its own plugins, and return what those load."""
    if not copies:
        return set()
    registry = load_compatible([*copies, *trial.plugins])
    resolve_all([trial.config.settings], registry, vocab_size=trial.config.vocab_size)
    origins = (each for copy in copies for each in load_registry([copy]).file_origins.values())
    return {file for origin in origins for file in loaded_files(origin)}


def _describe_leak(finding: Finding, trial: Trial) -> str:
    """Return what a check for leaks found, with the line at which the variant is defined."""
    place = None
    for variant in (each for each in trial.config.variants if each.name == finding.variant):
        with suppress(OSError, TypeError):
            file, line = inspect.getfile(variant.build), inspect.getsourcelines(variant.build)[1]
            place = f"defined in {Path(file).name}, line {line}"
    message = " ".join(finding.message.split())
    return str(
        Failure(f"{finding.variant} leaks, by the check {finding.check!r}. {message}", place)
    )
