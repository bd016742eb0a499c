"""The commands that compare runs: compare, study, report and dashboard."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gptlab import GptlabError, option
from gptlab.config import OutputConfig, options_of, parse_into
from gptlab.listeners import choose_mode, project_name
from gptlab.support import note, shell_quote
from gptlab_experiments.cli import printing
from gptlab_experiments.cli.command import Argument, Call, command
from gptlab_experiments.study.api import ask
from gptlab_experiments.study.existing import compare_runs
from gptlab_experiments.study.plan import DEFAULT_MARGIN, StudyOptions
from gptlab_experiments.study.report.dashboard import gather_offline, open_viewer, save_workspace
from gptlab_experiments.study.report.figures import write_figures
from gptlab_experiments.study.report.formats import FORMATS
from gptlab_experiments.study.resume import in_a_shell
from gptlab_experiments.study.stored import read_study
from gptlab_experiments.study.verdict.answer import StudyAnswer


@command(
    Argument(
        "ARM", "The control, then experiments, KEY=VALUE changes to it, or placebo.", "*", True
    ),
    options=lambda registry: [*registry.options.values(), *options_of(StudyOptions)],
    first=("protocol", "data", "plugin", "seeds", "minutes", "ladder", "out"),
    examples=("study baseline rope norm=rmsnorm idea.py --protocol quick",),
)
def study(call: Call) -> int:
    """Train arms over several seeds, and give a verdict on each."""
    typed = in_a_shell(call.words)
    return report_study(
        ask(call.arguments, [call.from_file, call.typed], call.registry, typed), call
    )


def picture_in(out: str | Path, name: str) -> Path:
    """`out` is the picture, or a folder for it."""
    return Path(out, "" if str(out).lower().endswith(".png") else name)


def report_study(answer: StudyAnswer, call: Call) -> int:
    call.show(answer, printing.print_answer)
    note(f"Report: {answer.report}")
    return 1 if answer.failed_runs else 0


@dataclass(frozen=True)
class _Reporting:
    format: Literal["md", "csv", "latex"] = option("md", "Of the table.")
    figures: Literal["pdf", "svg", "png"] | None = option(None, "Also write the plots.")
    out: str | None = option(None, "A folder for the plots; the study's by default.")


@command(Argument("STUDY", "A study's folder."), options=lambda _: options_of(_Reporting))
def report(call: Call) -> None:
    """Print a study's table for a paper or a spreadsheet, and write its plots."""
    asked = parse_into(_Reporting, call.settings(only_typed=["out"]))
    folder = Path(call.arguments[0]).expanduser()
    answer, tables = read_study(folder)
    if asked.out and not asked.figures:
        raise GptlabError("--out is for the plots of --figures. Send the table to a file with >.")
    place = Path(asked.out).expanduser() if asked.out else folder
    written = write_figures(place, asked.figures, answer, tables) if asked.figures else ()
    figures, text = [str(path) for _, path in written], FORMATS[asked.format](answer, tables)
    call.show({"table": text, "figures": figures}, lambda _: printing.print_text(text, end=""))
    for figure in figures:
        note(f"Wrote {figure}")


@dataclass(frozen=True)
class _Comparing:
    control: str | None = option(None, "A name or folder; the baseline by default.")
    out: str = option("compare.png", "The picture, or a folder for it.")
    margin: float | None = option(
        None,
        f"Nats per token that count as no difference; a study's own, or {DEFAULT_MARGIN}.",
        at_least=0,
    )


@command(
    Argument("RUN", "Run folders, or studies' folders.", "*"),
    options=lambda _: options_of(_Comparing),
)
def compare(call: Call) -> None:
    """Put existing runs in a table, with verdicts where seeds match, and draw their curves."""
    asked = parse_into(_Comparing, call.settings(only_typed=["out"]))
    picture = picture_in(asked.out, "compare.png")
    answer = compare_runs(
        [*map(Path, call.arguments)], asked.control, asked.margin, picture, call.registry
    )
    call.show(vars(answer) | {"plot": str(picture)}, lambda _: printing.print_answer(answer))
    note(f"Curves: {picture}")


@command(
    Argument("FOLDER", "Where the offline runs are; runs by default.", "?"),
    options=lambda registry: [registry.options["wandb"], registry.options["wandb_project"]],
)
def dashboard(call: Call) -> int:
    """Save a W&B workspace that compares variants, or view offline runs in the terminal."""
    output = parse_into(OutputConfig, call.settings())
    if choose_mode(output.wandb) == "online":
        url = save_workspace(project_name(output))
        call.show({"url": url}, lambda _: printing.print_text(url))
        return 0
    view, runs = gather_offline(Path(*call.arguments or ["runs"]))
    if sys.stdout.isatty() and not call.json:
        return open_viewer(view)
    text = f"{runs} offline runs. View them in a terminal with: wandb leet {shell_quote(view)}"
    call.show({"url": None, "folder": str(view), "runs": runs}, lambda _: printing.print_text(text))
    return 0
