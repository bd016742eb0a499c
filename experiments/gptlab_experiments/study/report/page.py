"""A study's report: one HTML file that needs nothing else, and its plots as PNG beside it."""

import base64
from pathlib import Path

import jinja2

from gptlab.support import atomic_write
from gptlab_experiments.study.arms import ArmTables
from gptlab_experiments.study.plan import REPORT
from gptlab_experiments.study.report import tables as text
from gptlab_experiments.study.report.figures import write_figures
from gptlab_experiments.study.report.method import method
from gptlab_experiments.study.verdict.answer import StudyAnswer


def write_report(folder: Path, answer: StudyAnswer, tables: ArmTables) -> None:
    pictures = [
        (caption, base64.b64encode(path.read_bytes()).decode())
        for caption, path in write_figures(folder, "png", answer, tables, is_own=True)
    ]
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    page = environment.get_template("report.html").render(
        answer=answer,
        protocol=text.protocol_line(answer),
        headlines=text.headlines(answer),
        tables=text.text_tables(answer),
        header=[*text.HEADER, *text.COST_HEADER],
        pictures=pictures,
        method=method(answer, tables),
    )
    with atomic_write(folder / REPORT) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace")
