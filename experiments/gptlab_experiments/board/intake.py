"""Giving each new idea its entry on the board, with the outcome of its check and its source."""

import dataclasses
import shutil
from pathlib import Path

from gptlab.support import note, write_errors
from gptlab_experiments.board.champions import source_folder_name
from gptlab_experiments.board.checking import SOURCE, Checked
from gptlab_experiments.board.records import Board, Entry
from gptlab_experiments.board.sources import Idea, copy_source
from gptlab_experiments.study.launch.failure import Failure, end_of_log
from gptlab_experiments.study.plan import IDEAS, Plan, is_study
from gptlab_experiments.study.store import StudyStore


class Intake:
    """Adds entries to one study on a board, and makes the study's folder with the first."""

    def __init__(
        self, board: Board, store: StudyStore, plan: Plan, champion: int, setup_key: str
    ) -> None:
        self._board, self._store, self._plan = board, store, plan
        self._champion, self._setup_key = champion, setup_key
        self._first_number = board.next_number()

    def add(self, idea: Idea, outcome: Checked | Failure, scratch: Path) -> Entry:
        """Return the entry of an idea whose check ran in `scratch`, adding one if it is new."""
        number, study = self._board.next_number(), self._store.folder.name
        source = Path(study, IDEAS, source_folder_name(number))
        entry = Entry(number, study, idea.name, self._champion, idea.key, self._setup_key)
        if isinstance(outcome, Failure):
            # Any other failure is found again in a moment, or may lie outside the idea's code.
            is_final = outcome.is_over_a_limit and bool(outcome.place)
            entry = entry.invalid(str(outcome).replace(str(scratch), "COPY"), is_final)
            files = (file for file in outcome.files if not file.is_relative_to(scratch))
            dependencies = idea.hash_dependencies(filter(Path.is_file, files))
            entry = dataclasses.replace(entry, dependencies=dependencies)
        else:
            entry = _with_checked(entry, outcome.moved(scratch / SOURCE, source))
        if same := self._find_same(entry):
            return same

        if not is_study(self._store.folder):
            self._store.write_plan(self._plan)
        target = self._board.folder / source
        with write_errors(target):
            shutil.rmtree(target, ignore_errors=True)  # left by a kill, before its entry was added
            target.parent.mkdir(exist_ok=True)
            if isinstance(outcome, Failure):
                (target.parent / f"{number:04}.log").write_text(end_of_log(scratch), "utf-8")
                copies = copy_source([idea.origin] if idea.origin else [], target).values()
                stored = [copy.relative_to(self._board.folder).as_posix() for copy in copies]
                entry = dataclasses.replace(entry, source=stored)
            elif outcome.source:
                shutil.copytree(scratch / SOURCE, target, symlinks=True)
        if entry.decision == "invalid":
            note(f"  {entry.arm}: invalid. {entry.reason}")
        return self._board.add(entry)

    def _find_same(self, new: Entry) -> Entry | None:
        """Return the entry of a copy of the idea in this command, or one with the same error."""

        def identity(entry: Entry) -> tuple[object, ...]:
            """Return what two entries of one idea with one outcome have in common."""
            return entry.key, entry.champion, entry.setup_key, entry.dependencies, entry.reason

        since = 0 if new.decision == "invalid" else self._first_number
        entries = (each for each in self._board.entries if each.number >= since)
        return next((each for each in entries if identity(each) == identity(new)), None)


def _with_checked(entry: Entry, checked: Checked) -> Entry:
    """Return the entry with what its check found, which makes it invalid if it leaks."""
    entry = dataclasses.replace(
        entry,
        arm=checked.arm.name,
        key=checked.key,
        source=checked.source,
        dependencies=checked.dependencies,
    )
    if checked.leak:
        return entry.invalid(checked.leak, is_final=True)
    return dataclasses.replace(entry, checked=checked)
