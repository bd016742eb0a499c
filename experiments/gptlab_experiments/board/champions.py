"""Starting a line of champions, promoting an idea, and writing a champion's experiment file."""

import dataclasses
import re
import shutil
import tempfile
from pathlib import Path

from gptlab import GptlabError
from gptlab.config import merge
from gptlab.support import note, safe_file_name, shell_quote, write_errors, write_record
from gptlab_experiments.board.checking import Checked, Request, check_idea
from gptlab_experiments.board.joining import Setup
from gptlab_experiments.board.records import CHAMPION, Board, Champion, Entry
from gptlab_experiments.board.sources import Idea

_MAX_NAME_LENGTH = 48
_DOCSTRING = '"""A champion of `run-exp try`. The plugins beside it are its own copies."""'


def source_folder_name(entry: int) -> str:
    """Return the name of the folder that holds an entry's source, in a study or a champion."""
    return f"idea-{entry:04}"


def current_champion(board: Board, against: Idea | None, setup: Setup) -> Champion:
    """Return the latest champion of the line that began with `against`, or else of any line.

    If there is no such line, the arm `against` or the baseline is checked here and starts one. An
    `against` that is a champion's own file is that champion.
    """
    by_file = {((board.folder / c.file).resolve(), c.file_key): c for c in board.champions}
    if (
        against
        and against.file
        and (file := (against.file, Idea.read(against.spec, ()).key)) in by_file
    ):
        return by_file[file]
    line = [each for each in board.champions if not against or each.start == against.key]
    if line and (
        not against or against.has_dependencies(first_of_line(board, line[-1]).checked.dependencies)
    ):
        return line[-1]
    against = against or Idea.read("baseline", ())
    with tempfile.TemporaryDirectory() as scratch:
        copy_to = Path(scratch, source_folder_name(0)).resolve()
        checked = check_idea(Request(against.spec, setup), copy_to)
        if checked.may_leak:
            problem = checked.leak or "a check for leaks could not tell. See `run-exp check`."
            raise GptlabError(f"{against.spec} cannot be the champion: {problem}")
        if board.champions:
            latest = shell_quote(board.folder / board.champions[-1].file)
            note(f"This starts a new line of champions. The last one was --against {latest}")
        typed = None if checked.source or checked.arm.typed else against.spec
        return _write(board, Champion(0, checked.arm.name, against.key, checked, "", typed))


def promote(board: Board, champion: Champion, entry: Entry) -> Champion:
    """Write and return the next champion, which is the arm that `entry` confirmed."""
    assert entry.checked and entry.comparison and entry.delta is not None
    name, entries = f"{champion.name}+{entry.arm}", [*champion.entries, entry.number]
    delta = champion.delta + entry.delta
    checked = dataclasses.replace(entry.checked, caveats=())  # or every later idea would get them
    draft = Champion(0, name, champion.start, checked, "", None, entries, delta)
    remark = f"Entry {entry.number} confirmed it, at a learning rate of {entry.comparison.lr:g}."
    promoted = _write(board, draft, remark)
    note(f"{entry.arm} joins the champion, which is now {board.arm_of(promoted)}")
    return promoted


def still_holds(champion: Champion, entry: Entry) -> bool:
    """Return whether an entry has joined the champion, and no later one has replaced its parts."""
    if entry.number not in champion.entries or not entry.checked:
        return False
    then, now = entry.checked.arm, champion.checked.arm
    folders = [
        {each.name for each in map(_source_folder, arm.plugins) if each} for arm in (then, now)
    ]
    settings = merge(now.changes)
    return folders[0] <= folders[1] and all(
        {*str(value).split("+")} <= {*str(settings.get(key)).split("+")}
        for key, value in merge(then.changes).items()
    )


def first_of_line(board: Board, champion: Champion) -> Champion:
    """Return the champion that this one's line began with."""
    line = [each for each in board.champions if each.start == champion.start]
    starts = [each for each in line if not each.entries and each.number <= champion.number]
    return starts[-1] if starts else champion  # its folder may have been deleted


def _write(board: Board, champion: Champion, remark: str = "") -> Champion:
    """Give the champion its number and a folder, which appears whole or not at all."""
    number = 1 + max((each.number for each in board.champions), default=0)
    folder = Path(f"champion-{number:04}")
    name = champion.name
    if champion.entries and len(name) > _MAX_NAME_LENGTH:
        name = f"champion-{number}"
    arm = dataclasses.replace(champion.checked.arm, name=name, typed=None)
    checked = dataclasses.replace(champion.checked, arm=arm, source=[])
    file = f"{safe_file_name(name)}.py"
    with (
        write_errors(board.folder),
        tempfile.TemporaryDirectory(".partial", ".", board.folder) as scratch,
    ):
        partial = Path(scratch, folder)
        partial.mkdir()
        for source in dict.fromkeys(filter(None, map(_source_folder, arm.plugins))):
            shutil.copytree(board.folder / source, partial / source.name, symlinks=True)
            checked = checked.moved(source, folder / source.name)
        (partial / file).write_text(_experiment_file(checked, folder, remark), encoding="utf-8")
        champion = dataclasses.replace(
            champion,
            number=number,
            name=name,
            checked=checked,
            file=(folder / file).as_posix(),
            file_key=Idea.read(str(partial / file), ()).key,
        )
        write_record(partial / CHAMPION, champion)
        partial.rename(board.folder / folder)
    board.champions.append(champion)
    return champion


def _source_folder(plugin: str) -> Path | None:
    """Return the folder of the entry's source that holds a plugin's copy, if it is a copy."""
    outermost_first = reversed(Path(plugin).parents)
    return next((each for each in outermost_first if re.fullmatch(r"idea-\d+", each.name)), None)


def _experiment_file(checked: Checked, folder: Path, remark: str) -> str:
    """Return the text of the experiment file of a champion whose plugins are under `folder`."""
    arm = checked.moved(folder, Path()).arm
    lines = [f"    {arm.name!r},"]
    lines += [f"    {key}={value!r}," for key, value in merge([*arm.own, *arm.changes]).items()]
    if arm.plugins:
        paths = (f"        Path(__file__).parent / {file!r}," for file in arm.plugins)
        lines += ["    plugins=[", *paths, "    ],"]
    imports = "from pathlib import Path\n\n" * bool(arm.plugins) + "from gptlab import Experiment"
    comments = [f"# {remark}"] if remark else []
    return "\n".join(
        [_DOCSTRING, "", imports, "", *comments, "experiment = Experiment(", *lines, ")", ""]
    )
