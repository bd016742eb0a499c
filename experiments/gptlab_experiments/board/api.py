"""`run-exp try` from start to end: judge the ideas, promote those that are kept, log the board."""

import math
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from gptlab import GptlabError
from gptlab.config import Overrides, Registry
from gptlab.support import Interrupted, note, shell_quote
from gptlab.training import with_gradients
from gptlab_experiments.board.champions import current_champion, promote
from gptlab_experiments.board.joining import Setup
from gptlab_experiments.board.records import DEFAULT_FOLDER, Board
from gptlab_experiments.board.sources import Idea
from gptlab_experiments.board.study import BoardStudy
from gptlab_experiments.board.table import Row, publish, row_for
from gptlab_experiments.study.api import split_flags
from gptlab_experiments.study.plan import Plan, is_study


@dataclass(frozen=True)
class TryResults:
    """What `run-exp try --json` prints."""

    ideas: list[Row]
    champion: str
    """The champion after any promotions, as an arm of a study."""
    runs_trained: int
    folder: str


@with_gradients
def try_ideas(
    specs: Sequence[str],
    against: str | None,
    promotes: bool,
    overrides: Sequence[Overrides],
    registry: Registry,
    command: str,
) -> TryResults:
    """Judge the arms in `specs` against a board's champion, and return their entries in order.

    `overrides` hold the flags, weakest source first, and `registry` has the files of --plugin.
    """
    if not specs:
        raise GptlabError("Name the ideas to try, as in `run-exp try ideas/*.py norm=rmsnorm`.")
    flags, options, out = split_flags(overrides, registry)
    folder = board_folder(out)
    plan = Plan([], list(flags), options, command)
    deadline = plan.settings.deadline()
    setup = Setup(str(folder.resolve()), flags, [*map(str, registry.files)])
    ideas = [Idea.read(spec, setup.plugins) for spec in specs]
    start = Idea.read(against, setup.plugins) if against else None
    if is_study(folder) or (folder / "config.json").exists():
        raise GptlabError(f"{folder} holds a run or a study, not a board. Choose another --out.")
    patience = -1 if deadline == math.inf else max(0, deadline - time.monotonic())
    try:
        with Board.locked(folder, patience) as board, _printing_to_stderr():
            return _try_on(board, ideas, start, promotes, setup, plan, deadline)
    except KeyboardInterrupt:
        without = ", without --fresh," if plan.settings.fresh else ""
        raise Interrupted(f"The same command{without} continues from here.") from None


def board_folder(given: Path | None) -> Path:
    """Return the folder of the board that the user named. runs/ itself stands for its board."""
    if given is None:
        return DEFAULT_FOLDER
    return given / DEFAULT_FOLDER.name if given.name == DEFAULT_FOLDER.parent.name else given


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Send standard output to standard error, so that nothing an idea prints is in the results."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)


def _try_on(
    board: Board,
    ideas: Sequence[Idea],
    start: Idea | None,
    promotes: bool,
    setup: Setup,
    plan: Plan,
    deadline: float,
) -> TryResults:
    """Judge and promote ideas on a board that this process has locked."""
    before = board.entries, len(board.champions)
    first = champion = current_champion(board, start, setup)
    note(f"The champion on {board.folder} is {board.arm_of(champion)}")
    studies = [BoardStudy(board, champion, setup, plan, deadline)]
    entries = studies[0].judge(ideas)
    kept = {i: e.delta or 0 for i, e in enumerate(entries) if e and e.decision == "keep"}
    queue = sorted(kept, key=kept.__getitem__) if promotes else []
    for place, index in enumerate(queue):
        if any(
            not entry or (entry.decision == "unsure" and not entry.is_final) for entry in entries
        ):
            note("Time ran out, so nothing more is promoted. Try the ideas that are left again.")
            break
        if champion is not first:
            # To the new champion, the whole command's ideas would all be new again.
            left = " ".join(shell_quote(ideas[each].spec) for each in queue[place:])
            note(f"If this is interrupted, name only the ideas that are left: {left}")
            studies.append(BoardStudy(board, champion, setup, plan, deadline, studies[-1]))
            (entries[index],) = studies[-1].judge([ideas[index]])
        entry = entries[index]
        if entry and entry.decision == "keep" and entry.number not in champion.entries:
            champion = promote(board, champion, entry)
    if (board.entries, len(board.champions)) != before:
        publish(board, studies[0].output)
    rows = [row_for(idea, entry, board) for idea, entry in zip(ideas, entries, strict=True)]
    runs_trained = sum(study.runs_trained for study in studies)
    return TryResults(rows, board.arm_of(champion), runs_trained, str(board.folder))
