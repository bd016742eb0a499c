"""A study's report: one HTML file that needs nothing else, and its plots as PNG beside it."""

import base64
from collections.abc import Sequence
from pathlib import Path

import jinja2

from gptlab.support import replacing
from gptlab_experiments.study.arms import Arm
from gptlab_experiments.study.plan import REPORT
from gptlab_experiments.study.report.tables import COST_HEADER, HEADER, protocol_line, text_tables
from gptlab_experiments.study.verdict.answer import StudyAnswer


def write_report(
    folder: Path, answer: StudyAnswer, tables: Sequence[Sequence[Arm]], vary: str | None
) -> None:
    from gptlab_experiments.study.report import plots  # matplotlib is slow to import

    rows, searches = answer.comparisons, answer.tuning
    key = (vary or "").partition("=")[0]
    figures = {
        "intervals": ("Differences from the control", plots.intervals(rows)),
        "vary": (f"Difference against {key}", plots.delta_by_value(rows, key) if vary else None),
        "curves": ("Loss: the mean and the range over seeds", plots.loss_curves(tables)),
        "tuning": ("Learning-rate search", plots.tuning_curves(searches) if searches else None),
        "experts": ("Expert load at the last step of the first seed", plots.expert_load(tables)),
    }
    pictures = []
    for name, (caption, figure) in figures.items():
        path = folder / f"{name}.png"
        if figure is None:
            path.unlink(missing_ok=True)  # of an earlier question in this folder
            continue
        plots.save(figure, path)
        pictures.append((caption, base64.b64encode(path.read_bytes()).decode()))
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    page = environment.get_template("report.html").render(
        answer=answer,
        protocol=protocol_line(answer),
        tables=text_tables(answer),
        header=[*HEADER, *COST_HEADER],
        pictures=pictures,
    )
    with replacing(folder / REPORT) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace")
