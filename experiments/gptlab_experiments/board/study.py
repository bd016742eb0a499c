"""One study on a board: finding which ideas are new, checking those, and having them judged."""

import dataclasses
import os
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from gptlab.config import diff
from gptlab.listeners import choose_mode
from gptlab.plugins import library_versions
from gptlab.support import fingerprint, lock_folder, note
from gptlab_experiments.board.champions import first_of_line, still_holds
from gptlab_experiments.board.checking import Request, check_in_workers
from gptlab_experiments.board.intake import Intake
from gptlab_experiments.board.joining import Setup, slots_of
from gptlab_experiments.board.judging import Contender, Judge
from gptlab_experiments.board.records import Board, Champion, Entry
from gptlab_experiments.board.resources import Resources
from gptlab_experiments.board.sources import Idea
from gptlab_experiments.study.plan import Plan, is_study
from gptlab_experiments.study.prepare import with_budget
from gptlab_experiments.study.store import StudyStore
from gptlab_experiments.study.trials import Trial, is_keyed, protocol_fingerprints

_UNTIMED_STEP_SECONDS = 1
"""The step time assumed for an idea whose step raised in its check. It is not timed here."""


class BoardStudy:
    """The ideas of one command, against one champion.

    `previous` is the command's study before this champion was promoted. Costs then come from it and
    from checks, since this process has imported ideas that may have patched gptlab.
    """

    def __init__(
        self,
        board: Board,
        champion: Champion,
        setup: Setup,
        plan: Plan,
        deadline: float,
        previous: "BoardStudy | None" = None,
    ) -> None:
        self._board, self._champion, self._deadline = board, champion, deadline
        self._plan = dataclasses.replace(plan, arms=[champion.checked.arm])
        self._options = plan.settings
        commits: dict[str, str] = {}
        self._control = champion.checked.plan(
            setup, commits, quietly=bool(previous), reuse_cost=bool(previous)
        )
        self._setup = setup.with_flags(data=self._control.config.data.data) if commits else setup
        self._setup_key = _setup_key(self._control, self._options.match, self._options.margin)
        self._yardstick: Trial = previous._yardstick if previous else self._control
        """The line's first champion, whose budget --match gives to later ones and to the ideas."""
        if self._options.match and champion.entries and not previous:
            first = first_of_line(board, champion).checked
            self._yardstick = first.plan(self._setup, reuse_cost=False)
        self.output = self._control.config.output
        self.runs_trained = 0
        choose_mode(self.output.wandb)

    def judge(self, ideas: Sequence[Idea]) -> list[Entry | None]:
        """Return each idea's entry, trying those that have no final one.

        It is None for an idea that time ran out on before it was checked.
        """
        entries = [*map(self._earlier_entry, ideas)]
        num_settled = sum(entry.is_final for entry in entries if entry)
        for entry in entries:
            if entry and still_holds(self._champion, entry):
                note(f"{entry.arm} is already part of the champion.")
        if num_settled:
            note(f"{num_settled} of the ideas were tried before, and cost nothing.")
        if num_settled == len(ideas):
            return entries
        begun = _unfinished(entries)
        store = self._open_store([] if self._options.fresh else begun)
        resources = Resources(self._control, self._options, store, self._deadline)
        self._setup = self._setup.with_flags(**resources.flags)
        with closing(resources.launcher):
            new = [i for i, e in enumerate(entries) if not (e and (e.is_final or e.checked))]
            checked = self._check([ideas[index] for index in new], resources, store, bool(begun))
            for index, entry in zip(new, checked, strict=True):
                entries[index] = entry or entries[index]
            num_timed = len(store.state.steps)
            if contenders := self._contenders(_unfinished(entries), resources, store):
                champion = self._matched(resources.champion, resources, store)
                if len(store.state.steps) > num_timed:
                    store.write_plan(self._plan)  # timing them again would give other steps
                scheduler = resources.scheduler()
                # The launcher is closed while the folder is still locked.
                with lock_folder(store.folder), closing(resources.launcher):
                    Judge(self._board, champion, scheduler, self._options).run(contenders)
                self.runs_trained += scheduler.num_trained
        return [entry and self._board.latest(entry) for entry in entries]

    def _earlier_entry(self, idea: Idea) -> Entry | None:
        """Return the idea's entry against this champion, or that by which it joined it."""

        def counts(entry: Entry) -> bool:
            """Return whether an entry with the idea's key stands for it."""
            is_repeat = (entry.champion, entry.setup_key) == (
                self._champion.number,
                self._setup_key,
            )
            is_repeat &= not (self._options.fresh and entry.is_final)
            has_joined = still_holds(self._champion, entry)
            return (is_repeat or has_joined) and idea.has_dependencies(entry.dependencies)

        found = [entry for entry in self._board.entries if entry.key == idea.key and counts(entry)]
        # A failed check comes last, since it does not record all the files that the idea loads.
        return max(found, key=lambda e: (bool(e.is_final or e.checked), e.number), default=None)

    def _open_store(self, unfinished: Sequence[Entry]) -> StudyStore:
        """Return the study of an unfinished entry, which has its checkpoints, or else a new one."""
        board = self._board
        folder = board.folder / unfinished[-1].study if unfinished else board.next_study()
        store = StudyStore(folder, is_on_board=True)
        if not is_study(folder):
            store.state.name = f"{folder.name}-{fingerprint(self._setup.board)[:6]}"
            store.state.salt = secrets.token_hex(4) if self._options.fresh else ""
            store.state.release = library_versions()["gptlab"]
        return store

    def _check(
        self, ideas: Sequence[Idea], resources: Resources, store: StudyStore, others_wait: bool
    ) -> list[Entry | None]:
        """Check `ideas` in workers, and return the entry of each that there was time for."""
        arm, slots = self._champion.checked.arm, slots_of(self._control)
        requests = [
            Request(idea.spec, self._setup, arm, slots, resources.is_local, self._options.fresh)
            for idea in ideas
        ]
        intake = Intake(self._board, store, self._plan, self._champion.number, self._setup_key)
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
            resources.for_checks(Path(scratch).resolve(), len(ideas)) as (launcher, job),
        ):
            outcomes = check_in_workers(requests, job, launcher, self._deadline, others_wait)
            return [
                intake.add(idea, outcome, folder) if outcome else None
                for idea, (folder, outcome) in zip(ideas, outcomes, strict=True)
            ]

    def _contenders(
        self, entries: Sequence[Entry], resources: Resources, store: StudyStore
    ) -> list[Contender]:
        """Import the ideas that passed their checks from their copies, and plan their trials."""
        contenders = []
        # Those that may patch gptlab come last, so that they cannot keep the others from building.
        for entry in sorted(entries, key=lambda e: bool(e.checked and e.checked.has_side_effects)):
            assert entry.checked
            try:
                with _undoing_process_changes():
                    trial = self._matched(entry.checked.plan(self._setup), resources, store)
            except Exception as error:
                note(f"  {entry.arm}: invalid. {error}")
                self._board.add(entry.invalid(f"Its copy cannot be run. {error}", is_final=False))
                continue
            seconds = entry.checked.step_seconds or _UNTIMED_STEP_SECONDS
            resources.durations.record([trial], [seconds])
            contenders.append(Contender(self._board.add(entry.reopened()), trial))
        return sorted(contenders, key=lambda each: each.entry.number)

    def _matched(self, trial: Trial, resources: Resources, store: StudyStore) -> Trial:
        """Return the trial with the steps that --match gives it, if that was asked for."""
        if not self._options.match or trial.arm is self._yardstick.arm:
            return trial
        yardstick = self._yardstick.but(**resources.flags)
        return with_budget([yardstick, trial], self._options.match, store)[1]


def _unfinished(entries: Sequence[Entry | None]) -> list[Entry]:
    """Return the distinct entries that have passed their checks and have no final decision."""
    return [*{e.number: e for e in entries if e and e.checked and not e.is_final}.values()]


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
