"""The commands that compare runs: compare, study and dashboard."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter

from gptlab.config import OutputConfig, Registry, options_of, parse_into
from gptlab.listeners import choose_mode, project_name
from gptlab.plugins import load_registry
from gptlab.support import note, quoted
from gptlab_experiments.cli import printing
from gptlab_experiments.cli.flags import NO_COMMON, Common, flags_for, with_flags
from gptlab_experiments.study.arms import plugins_among
from gptlab_experiments.study.asking import ask
from gptlab_experiments.study.existing import compare_runs
from gptlab_experiments.study.plan import StudyOptions
from gptlab_experiments.study.report.wandb import gather_offline, open_viewer, save_workspace
from gptlab_experiments.study.verdict.answer import StudyAnswer


def add_commands(app: App, registry: Registry, words: Sequence[str]) -> None:
    def study(
        *arms: Annotated[
            str,
            Parameter(help="The control, then experiments, KEY=VALUE changes to it, or placebo."),
        ],
        flags: Any = None,
        common: Common = NO_COMMON,
    ) -> int:
        """Train arms over several seeds, and give a verdict on each."""
        registry = load_registry([*common.plugins(), *plugins_among(arms)])
        command = " ".join(map(quoted, ["run-exp", *words]))
        return report_study(ask(arms, common.layers(flags), registry, command), common)

    def compare(
        *runs: Annotated[Path, Parameter(help="Run folders, or studies' folders.")],
        control: Annotated[
            str | None, Parameter(help="A name or folder; the baseline by default.")
        ] = None,
        out: Annotated[Path, Parameter(help="The picture, or a folder for it.")] = Path(
            "compare.png"
        ),
        flags: Any = None,
        common: Common = NO_COMMON,
    ) -> None:
        """Put existing runs in a table, with verdicts where seeds match, and draw their curves."""
        margin = parse_into(StudyOptions, common.settings(flags)).margin
        picture = out if out.suffix.lower() == ".png" else out / "compare.png"
        answer = compare_runs(runs, control, margin, picture)
        printing.print_json(
            vars(answer) | {"plot": str(picture)}
        ) if common.json else printing.print_answer(answer)
        note(f"Curves: {picture}")

    def dashboard(
        runs: Annotated[Path, Parameter(help="Where the offline runs are.")] = Path("runs"),
        /,
        *,
        flags: Any = None,
        common: Common = NO_COMMON,
    ) -> int:
        """Save a W&B workspace that compares variants, or view offline runs in the terminal."""
        output = parse_into(OutputConfig, common.settings(flags))
        if choose_mode(output.wandb) == "online":
            url = save_workspace(project_name(output))
            printing.print_json({"url": url}) if common.json else printing.print_text(url)
            return 0
        view, count = gather_offline(runs)
        command = f"wandb leet {quoted(view)}"
        if common.json:
            printing.print_json({"url": None, "folder": str(view), "runs": count})
        elif sys.stdout.isatty():
            return open_viewer(view)
        else:
            printing.print_text(f"{count} offline runs. View them in a terminal with: {command}")
        return 0

    own = options_of(StudyOptions)
    app.command(with_flags(study, flags_for([*own, *registry.options.values()], registry)))
    margin = [option for option in own if option.key == "margin"]
    app.command(with_flags(compare, flags_for(margin, registry, grouped=False)))
    wandb = [registry.options["wandb"], registry.options["wandb_project"]]
    app.command(with_flags(dashboard, flags_for(wandb, registry, grouped=False)))


def report_study(answer: StudyAnswer, common: Common) -> int:
    (printing.print_json if common.json else printing.print_answer)(answer)
    note(f"Report: {answer.report}")
    return 1 if answer.failed_runs else 0
