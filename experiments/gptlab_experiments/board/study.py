"""One study on a board: finding which ideas are new, checking those, and having them judged."""

import dataclasses
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from gptlab import GptlabError
from gptlab.config import Labels, diff
from gptlab.listeners import choose_mode
from gptlab.plugins import library_versions
from gptlab.support import fingerprint, lock_folder, note, write_errors
from gptlab.training import (
    Machine,
    check_training_fits,
    host_memory_limit,
    resolve_device,
    usable_cores,
)
from gptlab_experiments.board.champions import source_folder_name
from gptlab_experiments.board.checking import SOURCE, Checked, Request, check_in_workers
from gptlab_experiments.board.joining import Setup, slots_of
from gptlab_experiments.board.judging import Contender, Judge
from gptlab_experiments.board.records import Board, Champion, Entry
from gptlab_experiments.board.rules import MIN_BATCH
from gptlab_experiments.board.sources import Idea, copy_source
from gptlab_experiments.study.launch.failure import Failure, end_of_log
from gptlab_experiments.study.launch.job import Job
from gptlab_experiments.study.launch.pace import DurationEstimator
from gptlab_experiments.study.launch.resources import (
    allocate_resources,
    decide_compilation,
    prefer_cpu_on_a_mac,
)
from gptlab_experiments.study.launch.scheduler import Launcher, LocalLauncher, Scheduler
from gptlab_experiments.study.plan import IDEAS, MAX_SEEDS, Plan, Seeding, is_study
from gptlab_experiments.study.prepare import with_budget
from gptlab_experiments.study.store import StudyStore
from gptlab_experiments.study.trials import Trial, is_keyed, protocol_fingerprints

_MAX_CHECKS_ON_A_LOGIN_NODE = 4
_PROCESS_BYTES = 4 * 10**9
"""What a worker may hold besides its tensors, with room for the libraries of a GPU."""
_CHECK_SECONDS = 1
"""A check's expected duration, which is nothing beside the time that any job may stay silent."""


class BoardStudy:
    """The ideas of one command, against one champion."""

    def __init__(
        self, board: Board, champion: Champion, setup: Setup, plan: Plan, deadline: float
    ) -> None:
        self._board, self._champion, self._deadline = board, champion, deadline
        self._plan = dataclasses.replace(plan, arms=[champion.checked.arm])
        self._options = plan.settings
        commits: dict[str, str] = {}
        with _undoing_process_changes():
            self._control = champion.checked.plan(setup, commits, quietly=False)
        self._setup = setup.with_flags(data=self._control.config.data.data) if commits else setup
        self._setup_key = _setup_key(self._control, self._options.match, self._options.margin)
        self.output = self._control.config.output
        self.runs_trained = 0
        choose_mode(self.output.wandb)

    def judge(self, ideas: Sequence[Idea]) -> list[Entry | None]:
        """Return each idea's entry, trying those that have no final one.

        It is None for an idea that time ran out on before it was checked.
        """
        by_key = {idea.key: idea for idea in reversed(ideas)}
        distinct = [by_key[key] for key in dict.fromkeys(idea.key for idea in ideas)]
        entries = {idea.key: self._earlier_entry(idea) for idea in distinct}
        unsettled = [i for i in distinct if not ((e := entries[i.key]) and e.is_final)]
        if len(unsettled) < len(distinct):
            note(f"{len(distinct) - len(unsettled)} of the ideas were tried before.")
        if unsettled:
            self._try(unsettled, entries)
        return [entries[idea.key] for idea in ideas]

    def _earlier_entry(self, idea: Idea) -> Entry | None:
        """Return the idea's latest entry against this champion, or that by which it joined it."""
        for entry in reversed(self._board.entries):
            has_joined = entry.number in self._champion.entries
            is_repeat = entry.setup == self._setup_key and not self._options.fresh
            is_same = entry.key == idea.key and (has_joined or is_repeat)
            if is_same and idea.has_dependencies(entry.dependencies):
                return entry
        return None

    def _try(self, ideas: Sequence[Idea], entries: dict[str, Entry | None]) -> None:
        """Check and judge `ideas`, and put their entries in `entries`, by key."""
        begun = [entry for idea in ideas if (entry := entries[idea.key]) and entry.checked]
        # An unfinished idea goes on in its own study, which has the checkpoints of its runs.
        folder = self._board.folder / begun[-1].study if begun else self._board.next_study()
        store = self._open_store(folder)
        with closing(self._allocate(store)) as launcher:
            new = [i for i in ideas if not ((e := entries[i.key]) and e.checked)]
            if isinstance(launcher, LocalLauncher):
                launcher.prestart([self._control], 1 + len(ideas))
            self._check(new, entries, launcher, store)
            contenders = {}
            for idea in ideas:
                if (entry := entries[idea.key]) and entry.checked:
                    try:
                        contenders[idea.key] = self._contender(entry, store)
                    except GptlabError as error:
                        entries[idea.key] = self._add_invalid(entry, str(error), is_final=False)
            if contenders:
                with lock_folder(folder):
                    self._train([*contenders.values()], launcher, store)
                    launcher.close()  # while the folder is still locked
            entries |= {key: contender.entry for key, contender in contenders.items()}

    def _open_store(self, folder: Path) -> StudyStore:
        """Return the store of a study on the board, which is not written until it has an entry."""
        store = StudyStore(folder, is_on_board=True)
        if not is_study(folder):
            store.state.name = f"{folder.name}-{fingerprint(self._setup.board)[:6]}"
            store.state.salt = secrets.token_hex(4) if self._options.fresh else ""
            store.state.release = library_versions()["gptlab"]
        return store

    def _allocate(self, store: StudyStore) -> Launcher:
        """Return a launcher, and give the champion and the ideas the same device and threads."""
        before, groups = self._control.config.machine, [[self._control]]
        groups = groups if self._options.slurm else prefer_cpu_on_a_mac(groups, store)
        # As for very many runs, so that each has the same threads however few ideas there are.
        many = Seeding(MAX_SEEDS, sequential=False)
        launcher, ((self._control,),) = allocate_resources(groups, self._options, many, store)
        after = vars(self._control.config.machine)
        self._setup = self._setup.with_flags(
            **{key: value for key, value in after.items() if value != getattr(before, key)}
        )
        return launcher

    def _check(
        self,
        ideas: Sequence[Idea],
        entries: dict[str, Entry | None],
        launcher: Launcher,
        store: StudyStore,
    ) -> None:
        """Check `ideas` in workers on this machine, and give each an entry."""
        is_local, machine = isinstance(launcher, LocalLauncher), self._control.config.machine
        if not isinstance(launcher, LocalLauncher):
            launcher = LocalLauncher(min(usable_cores(), _MAX_CHECKS_ON_A_LOGIN_NODE))
            machine = dataclasses.replace(machine, device="cpu", precision="fp32", threads=1)
        arm, slots = self._champion.checked.arm, slots_of(self._control)
        requests = [
            Request(idea.spec, self._setup, arm, slots, is_local, self._options.fresh)
            for idea in ideas
        ]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            settings = vars(machine) | {"out": str(Path(scratch).resolve()), "wandb": "disabled"}
            job = Job(settings, Labels(), {}, _CHECK_SECONDS, memory_limit=self._memory(launcher))
            try:
                outcomes = check_in_workers(requests, job, launcher, self._deadline)
            finally:
                if not is_local:
                    launcher.close()
            for idea, (folder, outcome) in zip(ideas, outcomes, strict=True):
                earlier = entries[idea.key]
                if outcome and not (earlier and earlier.reason == str(outcome)):
                    entries[idea.key] = self._add_entry(idea, outcome, folder, store)

    def _add_entry(
        self, idea: Idea, outcome: Checked | Failure, scratch: Path, store: StudyStore
    ) -> Entry:
        """Add the entry of an idea whose check ran in `scratch`, with the copy of its source."""
        number = self._board.next_number()
        source = Path(store.folder.name, IDEAS, source_folder_name(number))
        target = self._board.folder / source
        entry = Entry(
            number, store.folder.name, idea.name, self._champion.number, idea.key, self._setup_key
        )
        if not is_study(store.folder):
            store.write_plan(self._plan)
        with write_errors(target):
            shutil.rmtree(target, ignore_errors=True)  # left by a kill, before its entry was added
            target.parent.mkdir(exist_ok=True)
            if isinstance(outcome, Checked) and outcome.source:
                shutil.copytree(scratch / SOURCE, target, symlinks=True)
            if isinstance(outcome, Failure):
                (target.parent / f"{number:04}.log").write_text(end_of_log(scratch), "utf-8")
        if isinstance(outcome, Failure):
            copies = copy_source([idea.origin] if idea.origin else [], target).values()
            entry = dataclasses.replace(
                entry,
                source=[copy.relative_to(self._board.folder).as_posix() for copy in copies],
                dependencies=idea.hash_dependencies(map(Path, self._setup.plugins)),
            )
            # An error is found again in a moment, and may lie outside the idea's own source.
            return self._add_invalid(entry, str(outcome), is_final=outcome.is_over_a_limit)
        checked = outcome.moved(scratch / SOURCE, source)
        entry = dataclasses.replace(
            entry,
            arm=checked.arm.name,
            key=checked.key,
            source=checked.source,
            dependencies=checked.dependencies,
        )
        if checked.leak:
            return self._add_invalid(entry, checked.leak, is_final=True)
        return self._board.add(dataclasses.replace(entry, checked=checked))

    def _add_invalid(self, entry: Entry, reason: str, is_final: bool) -> Entry:
        """Add to the board that an idea is invalid, and return its entry."""
        note(f"  {entry.arm}: invalid. {reason}")
        return self._board.add(
            dataclasses.replace(entry, decision="invalid", reason=reason, is_final=is_final)
        )

    def _contender(self, entry: Entry, store: StudyStore) -> Contender:
        """Import an idea that passed its checks from its copy, and plan its trial."""
        assert entry.checked
        with _undoing_process_changes():
            trial = entry.checked.plan(self._setup)
        if self._options.match:
            _, trial = with_budget([self._control, trial], self._options.match, store)
        return Contender(entry, trial)

    def _train(
        self, contenders: Sequence[Contender], launcher: Launcher, store: StudyStore
    ) -> None:
        """Train what it takes to decide on each contender, or as much as there is time for."""
        is_local = not self._options.slurm
        if store.state.steps:
            store.write_plan(self._plan)  # the steps that --match time chose
        group = [self._control, *(each.trial for each in contenders)]
        ((control, *trials),) = decide_compilation(
            [group], MIN_BATCH, is_local, store, self._deadline
        )
        durations = DurationEstimator(is_local, [control])
        for each, trial in zip(contenders, trials, strict=True):
            assert each.entry.checked
            each.trial = trial
            # One whose step raised is going to fail at once, and is never timed in this process.
            durations.record([trial], [each.entry.checked.step_seconds or _CHECK_SECONDS])
        limit = self._memory(launcher) if is_local else None
        scheduler = Scheduler(
            launcher, store, durations.seconds, self._plan.judged_by, self._deadline, limit
        )
        Judge(self._board, control, scheduler, self._options).run(contenders)
        self.runs_trained += scheduler.num_trained

    def _memory(self, launcher: Launcher) -> int:
        """Return the bytes that one worker may hold, so that the others and this process fit."""
        config, run, needed = self._control.config, self._control.prepared, 0
        if not self._options.slurm and resolve_device(config.machine)[0] != "cuda":
            machine = Machine.choose(config.machine)
            needed = check_training_fits(config, run.cost.params, run.corpus.vocab_size, machine)
        share = host_memory_limit() // (1 + (launcher.max_parallel or 1))
        return max(share, _PROCESS_BYTES + 2 * needed)


def _setup_key(champion: Trial, match: str | None, margin: float) -> str:
    """Hash what a decision depends on besides the idea. Seeds and the machine play no part."""
    options = champion.config.registry.options
    given = {key: value for key, value in champion.config.given.items() if is_keyed(options[key])}
    protocol = protocol_fingerprints(champion)
    return fingerprint(diff({}, given), champion.inputs, protocol, match, margin)


@contextmanager
def _undoing_process_changes() -> Iterator[None]:
    """Restore the environment and the working directory, which the workers would inherit."""
    environment, folder = dict(os.environ), Path.cwd()
    try:
        yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        os.chdir(folder)
