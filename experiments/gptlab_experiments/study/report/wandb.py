"""A study's answer on W&B: one run in its group, with the report's tables and charts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gptlab.config import OutputConfig
from gptlab.listeners import WandbRun, choose_mode
from gptlab.support import fingerprint, note
from gptlab_experiments.study.arms import ArmTables, public_name
from gptlab_experiments.study.report.tables import COST_HEADER, HEADER, text_tables
from gptlab_experiments.study.store import StudyStore
from gptlab_experiments.study.verdict.answer import StudyAnswer
from gptlab_experiments.study.verdict.curves import delta_curves
from gptlab_experiments.study.verdict.multiplier import in_words


class Chart(NamedTuple):
    spec: str
    fields: dict[str, str]
    strings: dict[str, str]


def _lines(x: str, title: str) -> Chart:
    fields = {"step": x, "lineKey": "arm", "lineVal": "delta"}
    return Chart("wandb/lineseries/v0", fields, {"title": title, "xname": x})


CHARTS = {
    "delta": _lines("tokens", "Δ from the control over training"),
    "ladder": _lines("flops", "Δ against compute"),
    "multiplier": Chart(
        "wandb/bar/v0", {"label": "arm", "value": "value"}, {"title": "What the control needs"}
    ),
}
TABLES = "verdicts", "trends", "interactions"
_Table = tuple[Sequence[str], list[list[Any]]]


def publish(answer: StudyAnswer, arms: ArmTables, store: StudyStore, output: OutputConfig) -> None:
    """Unless W&B already has it."""
    verdicts = fingerprint(answer.comparisons, output.wandb, output.wandb_project)
    if verdicts == store.state.published or choose_mode(output.wandb) == "disabled":
        return
    import wandb

    shown, group = str if output.wandb_text else public_name, store.state.name
    config: dict[str, Any] = {"study": group, "study_phase": "summary", "margin": answer.margin}
    config |= {"protocol": answer.protocol, "curve": f"verdicts ({group[-6:]})"}
    try:
        logged: dict[str, Any] = {}
        for key, (columns, rows) in _tables(answer, arms).items():
            data = [[shown(c) if isinstance(c, str) else c for c in row] for row in rows]
            if data:
                table = wandb.Table(columns=[*columns], data=data)
                chart = CHARTS.get(key)
                logged[key] = wandb.plot_table(chart.spec, table, *chart[1:]) if chart else table
        summary = WandbRun(
            store.folder,
            output,
            name="verdicts",
            group=group,
            job_type="summary",
            tags=[],
            config=config,
        )
        try:
            summary.run.log(logged)
        finally:
            summary.finish(members="runs/*")
        store.state.published = verdicts
    except Exception as error:  # the report has the same
        note(f"W&B did not take the verdicts ({type(error).__name__}: {error}).")


def _tables(answer: StudyAnswer, arms: ArmTables) -> dict[str, _Table]:
    """Each name has a cell to itself or ends one, so that `public_name` finds where it ends."""
    unknown = None, None
    verdicts = [[table.title, *row] for table in text_tables(answer) for row in table.rows]
    over_training = [
        [curve.row.label, curve.metric, *point]
        for curve in delta_curves(answer, arms)
        for point in curve.band.points()
    ]
    rungs = [
        [t.label, rung.width, rung.flops, rung.delta, *(rung.ci or unknown)]
        for t in answer.trends
        for rung in t.rungs
    ]
    trends = [[t.label, t.slope, *(t.ci or unknown), t.trend, t.flips] for t in answer.trends]
    multipliers = [
        [
            f"{key} {in_words(ratio)}: {row.label}",
            ratio.value or ratio.bound,
            *(ratio.ci or unknown),
        ]
        for row in answer.comparisons
        if row.multiplier
        for key, ratio in row.multiplier.ratios().items()
    ]
    pairs = [
        [answer.tables[pair.table].title, *pair.arms, pair.delta, *(pair.ci or unknown)]
        for pair in answer.interactions
    ]
    return {
        "verdicts": (["at", *HEADER, *COST_HEADER], verdicts),
        "delta": (["arm", "metric", "tokens", "delta", "low", "high"], over_training),
        "ladder": (["arm", "width", "flops", "delta", "low", "high"], rungs),
        "trends": (["arm", "slope", "low", "high", "trend", "flips"], trends),
        "multiplier": (["arm", "value", "low", "high"], multipliers),
        "interactions": (["at", "one", "other", "delta", "low", "high"], pairs),
    }
