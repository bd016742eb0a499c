"""A study's report: one self-contained HTML file, and its plots as image files beside it."""

import base64
from collections.abc import Iterable, Sequence
from pathlib import Path

import jinja2

from gptlab.support import atomic_write
from gptlab_experiments.study.arms import Group
from gptlab_experiments.study.plan import REPORT
from gptlab_experiments.study.report.method import method_paragraphs
from gptlab_experiments.study.report.notes import method_notes, protocol_sentence, trend_sentences
from gptlab_experiments.study.report.tables import FORECAST_TITLE, forecast_cells, text_tables
from gptlab_experiments.study.results import EvalResults, StudyResults
from gptlab_experiments.study.verdict.curves import delta_curves


def write_report(folder: Path, results: StudyResults, groups: Sequence[Group]) -> None:
    """Write report.html and the plots into the study's `folder`."""
    plots = [
        (caption, base64.b64encode(path.read_bytes()).decode())
        for caption, path in write_plots(folder, "png", results, groups, remove_outdated=True)
    ]
    write_html(
        folder / REPORT,
        Path(__file__).with_name("report.html"),
        results=results,
        protocol=protocol_sentence(results),
        forecasts=forecast_cells(results),
        trends=trend_sentences(results),
        tables=text_tables(results),
        notes=method_notes(results),
        plots=plots,
        method=method_paragraphs(results, groups),
    )


def write_html(path: Path, template: Path, /, **values: object) -> None:
    """Fill in a Jinja template, escaping the `values`, and write the page to `path`."""
    page = jinja2.Template(template.read_text(encoding="utf-8"), autoescape=True).render(values)
    with atomic_write(path) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace")


def write_plots(
    folder: Path,
    extension: str,
    results: StudyResults,
    groups: Sequence[Group],
    remove_outdated: bool = False,
) -> list[tuple[str, Path]]:
    """Save each plot that applies to the study in `folder`, and return their captions and paths.

    With `remove_outdated`, the file of a plot that no longer applies is deleted.
    """
    # matplotlib is slow to import.
    from gptlab_experiments.study.report import (
        delta_plots,
        forecast_plot,
        run_plots,
        style,
        tuning_plot,
    )

    colours, curves = run_plots.arm_colours(groups), delta_curves(results, groups)
    varied = results.varied[0] if results.varied else None
    figures = {
        "forecast": (FORECAST_TITLE, forecast_plot.plot(results.comparisons, colours)),
        "delta": (
            "Difference from the control, over training",
            delta_plots.plot_over_training(curves, colours),
        ),
        "intervals": (
            "Final differences, with their confidence intervals",
            delta_plots.plot_intervals(results.comparisons, results, colours),
        ),
        "trends": ("Difference against compute", delta_plots.plot_trends(results, colours)),
        "vary": (
            f"Difference against {varied}",
            delta_plots.plot_against_setting(results, varied, colours) if varied else None,
        ),
        "interactions": (
            "Interactions",
            delta_plots.plot_intervals(results.interactions, results, colours),
        ),
        "multipliers": (
            "What the control needs to match each arm",
            delta_plots.plot_multipliers(results.comparisons, colours),
        ),
        "cost": ("Difference against cost", delta_plots.plot_against_cost(results, colours)),
        "curves": ("Learning curves: mean and range over seeds", run_plots.plot_curves(groups)),
        "metrics": ("Other logged metrics", run_plots.plot_other_metrics(groups)),
        "tuning": (
            "Learning-rate tuning",
            tuning_plot.plot(results.tuning, groups, colours),
        ),
        "values": ("The values of --tune", tuning_plot.plot_values(groups, colours)),
        "experts": (
            "Expert load at the first seed's last step",
            run_plots.plot_expert_load(groups),
        ),
    }
    written = []
    for name, (caption, figure) in figures.items():
        path = folder / f"{name}.{extension}"
        if figure:
            style.save(figure, path)
            written.append((caption, path))
        elif remove_outdated:
            path.unlink(missing_ok=True)
    return written


def write_position_plot(path: Path, results: EvalResults, names: Iterable[str]) -> None:
    """Save the plot of loss by position. The order of the arms' `names` decides their colours."""
    from gptlab_experiments.study.report import delta_plots, style

    style.save(delta_plots.plot_by_position(results, style.assign_colours(names)), path)
