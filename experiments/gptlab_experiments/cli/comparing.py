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
from gptlab_experiments.study.api import start_study
from gptlab_experiments.study.commands import format_shell_command
from gptlab_experiments.study.compare_runs import compare_runs, open_study
from gptlab_experiments.study.metrics import DEFAULT_METRIC
from gptlab_experiments.study.plan import StudyOptions
from gptlab_experiments.study.report.dashboard import (
    collect_offline_logs,
    open_viewer,
    save_workspace,
)
from gptlab_experiments.study.report.formats import format_study
from gptlab_experiments.study.report.page import write_plots
from gptlab_experiments.study.results import StudyResults


@command(
    Argument(
        "ARM", "The control, then experiments, KEY=VALUE changes to it, or placebo.", "*", True
    ),
    options=lambda registry: [*registry.options.values(), *options_of(StudyOptions)],
    first=("protocol", "data", "task", "plugin", "seeds", "minutes", "ladder", "out"),
    examples=("study baseline rope norm=rmsnorm idea.py --protocol quick",),
)
def study(call: Call) -> int:
    """Train arms over several seeds, and give a verdict on each."""
    typed = format_shell_command(call.words)
    return report_study(
        start_study(call.arguments, [call.from_file, call.typed], call.registry, typed), call
    )


def plot_path(out: str | Path, name: str) -> Path:
    """Return `out` if it is a .png file, or else the file `name` in the folder `out`."""
    return Path(out, "" if str(out).lower().endswith(".png") else name)


def report_study(results: StudyResults, call: Call) -> int:
    """Print a study's results, and return the exit status: 1 if any run failed."""
    call.show(results, printing.print_results)
    note(f"Report: {results.report}")
    return 1 if results.failed_runs else 0


@dataclass(frozen=True)
class _ReportOptions:
    format: Literal["md", "csv", "latex"] = option("md", "The table's format.")
    figures: Literal["pdf", "svg", "png"] | None = option(
        None, "Also write the plots, in this format."
    )
    out: str | None = option(None, "A folder for the plots; the study's by default.")


@command(Argument("STUDY", "A study's folder."), options=lambda _: options_of(_ReportOptions))
def report(call: Call) -> None:
    """Print a study's table for a paper or a spreadsheet, and write its plots."""
    options = parse_into(_ReportOptions, call.settings(only_typed=["out"]))
    folder = Path(call.arguments[0]).expanduser()
    results, groups = open_study(folder, call.registry)
    if options.out and not options.figures:
        raise GptlabError("--out is for the plots of --figures. Send the table to a file with >.")
    plot_folder = Path(options.out).expanduser() if options.out else folder
    written = write_plots(plot_folder, options.figures, results, groups) if options.figures else ()
    figures = [str(path) for _, path in written]
    text = format_study(options.format, results, groups)
    call.show({"table": text, "figures": figures}, lambda _: printing.print_text(text, end=""))
    for figure in figures:
        note(f"Wrote {figure}")


@dataclass(frozen=True)
class _CompareOptions:
    control: str | None = option(None, "The control's name or folder; the baseline by default.")
    out: str = option("compare.png", "The plot's file, or a folder for it.")
    margin: float | None = option(
        None,
        "The largest difference that counts as equivalent, in nats per token. The default is a "
        f"study's own, or {DEFAULT_METRIC.margin}.",
        at_least=0,
    )


@command(
    Argument("RUN", "Run folders, or studies' folders.", "*"),
    options=lambda _: options_of(_CompareOptions),
)
def compare(call: Call) -> None:
    """Put existing runs in a table, with verdicts where seeds match, and draw their curves."""
    options = parse_into(_CompareOptions, call.settings(only_typed=["out"]))
    plot = plot_path(options.out, "compare.png")
    results = compare_runs(
        [*map(Path, call.arguments)], options.control, options.margin, plot, call.registry
    )
    call.show(vars(results) | {"plot": str(plot)}, lambda _: printing.print_results(results))
    note(f"Curves: {plot}")


@command(
    Argument("FOLDER", "Where the offline runs are; runs/ by default.", "?"),
    options=lambda registry: [registry.options["wandb"], registry.options["wandb_project"]],
)
def dashboard(call: Call) -> int:
    """Save a W&B workspace that compares variants, or if offline, view runs in the terminal."""
    output = parse_into(OutputConfig, call.settings())
    if choose_mode(output.wandb) == "online":
        url = save_workspace(project_name(output))
        call.show({"url": url}, lambda _: printing.print_text(url))
        return 0
    view, runs = collect_offline_logs(Path(*call.arguments or ["runs"]))
    if sys.stdout.isatty() and not call.json:
        return open_viewer(view)
    text = f"{runs} offline runs. View them in a terminal with: wandb leet {shell_quote(view)}"
    call.show({"url": None, "folder": str(view), "runs": runs}, lambda _: printing.print_text(text))
    return 0
