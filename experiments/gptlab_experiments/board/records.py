"""A board's folder: its entries and its champions. Files are only ever added to it.

try-0001/                  a study, with its plan.json and its runs
    ideas/0007-1.json      entry 7 as it first stood; 0007-2.json supersedes it, and so on
    ideas/idea-0007/       the entry's source
champion-0002/             a champion's experiment file, its plugins and champion.json
"""

import dataclasses
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from gptlab import GptlabError
from gptlab.support import FolderInUseError, lock_folder, note, read_dataclass, write_record
from gptlab_experiments.board.checking import Checked
from gptlab_experiments.board.rules import Decision
from gptlab_experiments.study.plan import IDEAS
from gptlab_experiments.study.results import Comparison

DEFAULT_FOLDER = Path("runs", "board")
CHAMPION = "champion.json"
_UNFINISHED = "It has not finished. The same command continues it."
_SEEDS_APART = 1000
"""More seeds than any confirmation takes."""


def now() -> str:
    """Return the local date and time, to the second, in ISO 8601."""
    return datetime.now().astimezone().isoformat(timespec="seconds")


@dataclass(frozen=True)
class Confirmation:
    """An idea's share of the error budget. It is stored before any run of it begins."""

    number: int
    """The confirmation's place among the board's confirmations, from 1."""
    first_seed: int
    min_std: float
    trials: str
    """A hash of the trials that it compares. The share pays for no others."""


@dataclass(frozen=True)
class Entry:
    """One idea's attempt against one champion. Its fields are the keys of its files."""

    number: int
    study: str
    """The name of the study's folder that holds it."""
    arm: str
    champion: int
    """The number of the champion that it met."""
    key: str
    """The idea's `key`."""
    setup_key: str
    """A hash of the champion's settings, code and text, and of how ideas were compared with it."""
    date: str = field(default_factory=now)
    dependencies: dict[str, str] = field(default_factory=dict)
    source: list[str] = field(default_factory=list)
    """The copies of its files, relative to the board."""
    checked: Checked | None = None
    """None unless it passed its checks."""
    decision: Decision = "unsure"
    reason: str = _UNFINISHED
    is_final: bool = False
    """Whether the same idea would get the same decision, and so is not tried again."""
    confirmation: Confirmation | None = None
    comparison: Comparison | None = None
    flops_ratio: float | None = None
    """The FLOPs of its training over those of the champion's."""
    equal_flops_delta: float | None = None
    """The Δ at the champion's FLOPs, measured only for an idea that is better with more."""
    runs: list[str] = field(default_factory=list)
    """The folders of its own runs, relative to the board."""
    seconds: float = 0
    """The time that those took to train."""

    def invalid(self, reason: str, is_final: bool) -> "Entry":
        """Return a copy that is invalid for `reason`."""
        return dataclasses.replace(self, decision="invalid", reason=reason, is_final=is_final)

    def reopened(self) -> "Entry":
        """Return a copy that is marked as unfinished, for an entry that is being tried again."""
        return dataclasses.replace(self, decision="unsure", reason=_UNFINISHED)

    @property
    def delta(self) -> float | None:
        """The idea's loss minus the champion's, from its confirmation or else its screening."""
        return self.comparison.delta if self.comparison else None

    @property
    def only_from_flops(self) -> bool:
        """Whether it is better with more FLOPs, but gains less than the margin without them."""
        if self.comparison is None or self.equal_flops_delta is None:
            return False
        return self.equal_flops_delta >= -self.comparison.margin


@dataclass(frozen=True)
class Champion:
    """The arm that ideas have to beat. Its fields are the keys of champion.json."""

    number: int
    name: str
    start: str
    """The `key` of the arm that its line of champions began with."""
    checked: Checked
    file: str
    """The champion's experiment file, relative to the board."""
    typed: str | None = None
    """The arm as it was typed, for the first of a line that is not a file."""
    entries: list[int] = field(default_factory=list)
    """The numbers of the entries that were promoted to make it, in order."""
    delta: float = 0
    """The sum of their Δs."""
    date: str = field(default_factory=now)
    file_key: str = ""
    """The `key` of its experiment file as it was written."""


class Board:
    """Reads a board's folder, and adds entries to it. Only the holder of its lock may add any."""

    def __init__(self, folder: Path, skip_damaged: bool = False) -> None:
        self.folder = folder
        self._revisions: dict[tuple[int, str], int] = {}
        for path in folder.glob(f"try-*/{IDEAS}/*.json"):
            if name := re.fullmatch(r"(\d+)-(\d+)", path.stem):
                place = int(name[1]), path.parents[1].name
                self._revisions[place] = max(int(name[2]), self._revisions.get(place, 0))
        self._entries: dict[tuple[int, str], Entry] = {}
        for place in sorted(self._revisions):
            try:
                entry = read_dataclass(Entry, self._path(place))
                self._entries[place] = dataclasses.replace(entry, study=place[1])
            except GptlabError as error:
                if not skip_damaged:  # it may hold a share of the error budget
                    raise GptlabError(
                        f"{error}\nRestore it, or start another board with --out."
                    ) from None
                note(f"Skipped: {error}")
        champions = (read_dataclass(Champion, p) for p in folder.glob(f"champion-*/{CHAMPION}"))
        self.champions = sorted(champions, key=lambda champion: champion.number)

    @classmethod
    @contextmanager
    def locked(cls, folder: Path, patience: float) -> Iterator["Board"]:
        """Wait up to `patience` seconds for any other `try` on the board, and then yield it."""
        with ExitStack() as stack:
            try:
                stack.enter_context(lock_folder(folder))
            except FolderInUseError:
                note(f"Waiting for another `run-exp try` on {folder}.")
                stack.enter_context(lock_folder(folder, patience))
            yield cls(folder)

    @property
    def entries(self) -> list[Entry]:
        """Every entry as it last stood, from the first that was tried."""
        return list(self._entries.values())

    def add(self, entry: Entry) -> Entry:
        """Store a new entry, or a new state of one beside its earlier states, and return it."""
        place = entry.number, entry.study
        if self._entries.get(place) != entry:
            self._revisions[place] = self._revisions.get(place, 0) + 1
            write_record(self._path(place), entry)
            self._entries[place] = entry
        return entry

    def latest(self, entry: Entry) -> Entry:
        """Return an entry as it now stands."""
        return self._entries[entry.number, entry.study]

    def next_number(self) -> int:
        """Return the number for a new entry."""
        promoted = (number for champion in self.champions for number in champion.entries)
        return 1 + max([*promoted, *(number for number, _ in self._revisions)], default=0)

    def next_study(self) -> Path:
        """Return the folder for a new study."""
        names = (re.fullmatch(r"try-(\d+)", path.name) for path in self.folder.iterdir())
        return self.folder / f"try-{1 + max((int(n[1]) for n in names if n), default=0):04}"

    def next_confirmation(self) -> int:
        """Return the number of the first share of the error budget that has not been spent."""
        return 1 + max((each.number for each in self._confirmations()), default=0)

    def fresh_seed(self, screening_seed: int) -> int:
        """Return the first of a run of seeds that neither screening nor a confirmation has used."""
        last = max([screening_seed + _SEEDS_APART, *(c.first_seed for c in self._confirmations())])
        return (last // _SEEDS_APART + 1) * _SEEDS_APART

    def arm_of(self, champion: Champion) -> str:
        """Return the champion as an arm of a study: as it was typed, or else its file."""
        return champion.typed or str(self.folder / champion.file)

    def _confirmations(self) -> list[Confirmation]:
        return [entry.confirmation for entry in self.entries if entry.confirmation]

    def _path(self, place: tuple[int, str]) -> Path:
        """Return the file of the latest state of the entry with this number and study."""
        number, study = place
        return self.folder / study / IDEAS / f"{number:04}-{self._revisions[place]}.json"
