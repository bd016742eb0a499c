"""The commands for many ideas: try and board."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gptlab import GptlabError, option
from gptlab.config import Option, Registry, key_of, keys_of, options_of, parse_into
from gptlab.support import did_you_mean, note, shell_quote, short_list
from gptlab_experiments.board.api import TryResults, board_folder, try_ideas
from gptlab_experiments.board.judging import SCREENED_OUT
from gptlab_experiments.board.page import read_source, write_page
from gptlab_experiments.board.records import DEFAULT_FOLDER, Board
from gptlab_experiments.board.table import (
    NOTE,
    ChampionRow,
    Row,
    board_rows,
    champion_rows,
    format_board,
    ranked,
    remarks,
)
from gptlab_experiments.cli import printing
from gptlab_experiments.cli.command import Argument, Call, command
from gptlab_experiments.study.commands import format_shell_command
from gptlab_experiments.study.plan import StudyOptions, is_board
from gptlab_experiments.study.report.formats import Format
from gptlab_experiments.study.report.notes import interval_sentence

_STUDY_FLAGS = "minutes", "match", "jobs", "slurm"
_NARROW_TABLES = (
    ("#", "idea", "decision", "Δ", "interval", "forecast"),
    ("#", "date", "champion", "FLOPs", "runs", "time"),
)


@dataclass(frozen=True)
class _TryOptions:
    against: str | None = option(
        None,
        "The arm that the line of champions starts from. By default the board's latest champion "
        "is used, or else baseline.",
    )
    promote: bool = option(False, "Add each kept idea to the champion, best first.")


def _try_options(registry: Registry) -> Iterator[Option]:
    """Yield a run's flags, some of a study's, and those of `try` alone."""
    study = {each.key: each for each in options_of(StudyOptions)}
    options = registry.options | {key: study[key] for key in _STUDY_FLAGS}
    del options["val_half"], options["task"]
    yield from options.values()
    yield from options_of(_TryOptions)
    helps = {
        options["out"]: f"The board's folder; {DEFAULT_FOLDER.as_posix()} by default.",
        study["margin"]: "The smallest gain that is worth keeping, in nats per token.",
        study["fresh"]: "Try ideas anew that were tried before, and train every run again.",
    }
    yield from (dataclasses.replace(each, help=help) for each, help in helps.items())


@command(
    Argument("ARM", "Experiments, KEY=VALUE changes, or placebo.", "*", True, is_trusted=False),
    options=_try_options,
    first=("against", "promote", "minutes", "match", "protocol", "data"),
    examples=("try ideas/*.py norm=rmsnorm --promote --minutes 30",),
)
def try_(call: Call) -> None:
    """Check, screen and confirm many ideas against a champion, under one error budget."""
    sources = [{key_of(k): v for k, v in each.items()} for each in (call.from_file, call.typed)]
    own = {key: each.pop(key) for each in sources for key in keys_of(_TryOptions) if key in each}
    options, typed = parse_into(_TryOptions, own), format_shell_command(call.words)
    results = try_ideas(
        call.arguments, options.against, options.promote, sources, call.registry, typed
    )
    call.show(results, _print_results)


def _print_results(results: TryResults) -> None:
    """Print the ideas' table, the reason for each that was not screened out, and the champion."""
    rows = ranked(results.ideas)
    _print_ideas("", rows)
    for row in rows:
        if not row.reason.startswith(SCREENED_OUT):
            printing.print_text(f"{row.arm}: " + "\n  ".join(remarks(row)))
    printing.print_text(f"\n{NOTE}\nTrained {results.runs_trained} runs.")
    printing.print_text(f"The champion is {results.champion}")


def _print_ideas(title: str, rows: Sequence[Row]) -> None:
    """Print the ideas in one table, or their decisions and costs apart if that is too wide."""
    cells = [row.cells() for row in rows]
    if printing.fits(cells):
        _print_cells(title, cells)
        return
    for heading, names in zip((title, ""), _NARROW_TABLES, strict=True):
        _print_cells(heading, [{name: row[name] for name in names} for row in cells])


def _print_cells(title: str, rows: Sequence[Mapping[str, str]]) -> None:
    """Print rows that map column names to text, without the columns that would be empty."""
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    right = [i for i, name in enumerate(header) if name in ("#", "Δ", "FLOPs", "runs", "time")]
    printing.print_table(title, header, [[row[name] for name in header] for row in rows], right)


@dataclass(frozen=True)
class _BoardOptions:
    show: str | None = option(
        None, "Print one entry with its stored source, given its number or its idea's name."
    )
    format: Literal["md", "csv", "latex"] | None = option(None, "Print the table in this format.")
    html: str | None = option(
        None, "Write a page to this file. With no value, it is board.html in the board's folder."
    )


@command(
    Argument("FOLDER", f"The board; {DEFAULT_FOLDER.as_posix()} by default.", "?"),
    options=lambda _: options_of(_BoardOptions),
    examples=("board", "board --show 7", "board --html"),
)
def board(call: Call) -> None:
    """Rank every idea that was tried, and show the line of champions."""
    settings = call.settings(only_typed=["format", "html"])
    wants_page = "html" in settings
    options = parse_into(_BoardOptions, {key: value for key, value in settings.items() if value})
    folder = board_folder(Path(call.arguments[0]).expanduser() if call.arguments else None)
    if call.arguments and not Path(call.arguments[0]).expanduser().is_dir():
        raise GptlabError(f"There is no folder {call.arguments[0]}. For one entry, pass --show.")
    found = Board(folder, skip_damaged=True)
    rows, champions = board_rows(found), champion_rows(found)
    if not call.arguments:
        others = [each for each in folder.parent.glob("*/") if each != folder and is_board(each)]
        if others:
            note(f"Other boards, which are listed by name: {short_list(map(shell_quote, others))}.")
    if not rows and (wants_page or options.show or options.format):
        raise GptlabError(f"No idea has been tried on {folder}. Start with `run-exp try`.")
    if options.show:
        row = _find_row(rows, options.show)
        source = read_source(row, found)
        call.show(vars(row) | {"source_text": source}, lambda _: _print_entry(row, source))
        return
    page = None
    if wants_page:
        page = Path(options.html).expanduser() if options.html else folder / "board.html"
        if page.suffix.lower() not in (".html", ".htm"):
            raise GptlabError("--html takes a .html file. A board's folder goes before it.")
        write_page(page, found)
    champion = found.arm_of(found.champions[-1]) if found.champions else None
    result = {"ideas": rows, "champions": champions, "champion": champion}
    result |= {"folder": str(folder), "html": page and str(page)}
    call.show(result, lambda _: _print_board(rows, champions, options.format))
    if page:
        note(f"Page: {page}")


def _find_row(rows: Sequence[Row], name: str) -> Row:
    """Return the entry with this number, or the latest with this name or file name."""
    for row in sorted(rows, key=lambda row: -(row.number or 0)):
        files = [Path(file).name for file in row.source[:1]]
        if name.lstrip("#") == str(row.number) or name == row.arm or Path(name).name in files:
            return row
    names = dict.fromkeys(row.arm for row in rows)
    raise GptlabError(f"The board has no entry {name!r}.{did_you_mean(name, names)}")


def _print_board(
    rows: Sequence[Row], champions: Sequence[ChampionRow], format: Format | None
) -> None:
    """Print the ideas and then the champions, for the terminal or in `format`."""
    if format:
        printing.print_text(format_board(format, rows, champions), end="")
    elif not rows:
        printing.print_text("No idea has been tried yet. Start with `run-exp try`.")
    else:
        _print_ideas("Ideas", rows)
        if champions:
            _print_cells("Champions", [each.cells() for each in champions])
        printing.print_text(f"{NOTE} --show N gives an entry's reason, caveats and source.")


def _print_entry(row: Row, source: dict[str, str]) -> None:
    """Print all that is known of one entry, and then its source."""
    printing.print_pairs("", {name: cell or None for name, cell in row.cells().items()})
    lines = remarks(row)
    lines += [interval_sentence(row.interval)] if row.interval else []
    lines += [row.forecast.sentence] if row.forecast else []
    printing.print_text("\n".join(lines))
    for path, text in source.items():
        printing.print_text(f"\n# {path}\n{text}", end="")
