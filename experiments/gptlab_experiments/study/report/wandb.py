"""A study's verdicts on W&B, and the workspace or the terminal viewer that compares runs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from gptlab import GptlabError
from gptlab.config import OutputConfig
from gptlab.listeners import WandbRun, choose_mode
from gptlab.support import cache_dir, fingerprint, note, writing
from gptlab_experiments.study.arms import public_name
from gptlab_experiments.study.report.tables import COST_HEADER, HEADER, text_tables
from gptlab_experiments.study.trials import Ledger
from gptlab_experiments.study.verdict.answer import StudyAnswer

VIEW = "gptlab"
SECTIONS = {
    "Validation": [
        *(("val/loss", axis) for axis in ("step", "tokens", "flops", "seconds")),
        ("val/bpb", "flops"),
        ("val/perplexity", "tokens"),
    ],
    "Training": [
        (metric, "step")
        for metric in ("train/loss", "train/eval_loss", "train/grad_norm", "train/lr")
    ],
    "Cost": [("perf/tokens_per_second", "step"), ("perf/peak_memory_mb", "step")],
    "Experts": [("moe/balance_loss", "step"), ("moe/z_loss", "step")],
}
"""Line plots, each as (metric, axis)."""
PROBES = ("grad_norm", "update_ratio", "activation_rms", "attention_entropy")


def build_workspace(entity: str, project: str) -> Any:
    import wandb_workspaces.reports.v2.interface as panels
    import wandb_workspaces.workspaces as ws

    def line(metric: str, axis: str) -> Any:
        return panels.LinePlot(
            title=f"{metric} against {axis}",
            x=axis,
            y=[metric],
            groupby_aggfunc="mean",
            groupby_rangefunc="minmax",
        )

    bars: list[Any] = [
        panels.BarPlot(title=m, metrics=[m]) for m in ("val_loss", "val_bpb", "active_params")
    ]
    sections = [
        ws.Section(name=name, panels=[line(*plot) for plot in plots], is_open=True)
        for name, plots in SECTIONS.items()
    ]
    probes: list[Any] = [
        panels.LinePlot(title=f"{name} by layer", x="step", metric_regex=f"^probe/{name}/")
        for name in PROBES
    ]
    sections.append(ws.Section(name="Probes", panels=probes, is_open=True))
    return ws.Workspace(
        entity=entity,
        project=project,
        name="gptlab: compare variants",
        sections=[*sections, ws.Section(name="Final", panels=bars, is_open=True)],
        auto_generate_panels=True,  # for plugins' metrics, whose names cannot be known
        settings=ws.WorkspaceSettings(x_axis="step", max_runs=50),
        # Seeds of one arm on one text are averaged; rate searches and summaries are left out.
        runset_settings=ws.RunsetSettings(
            groupby=[ws.Config("curve")], filters=[ws.Config("study_phase") == "main"]
        ),
    )


def save_workspace(project: str) -> str:
    """Create it, or replace the one that was saved before. Returns its link."""
    import wandb
    import wandb_workspaces.workspaces as ws

    try:
        entity = os.environ.get("WANDB_ENTITY") or wandb.Api(timeout=10).default_entity
        workspace = build_workspace(str(entity), project)
        # Saving without these makes another view each time, and the library has no other way in.
        workspace._internal_name = f"nw-{VIEW}-v"
        try:
            workspace._internal_id = ws.Workspace.from_url(workspace.url)._internal_id
        except ValueError as error:
            if "Workspace `" not in str(error):  # which only says that this is the first time
                raise
        return str(workspace.save().url)
    except Exception as error:
        raise GptlabError(
            f"W&B did not save the workspace: {error}\n"
            "Check the connection and the key, and that a run has been logged to the project."
        ) from error


def gather_offline(root: Path) -> tuple[Path, int]:
    """The viewer overlays the runs of one folder, and each of ours has its own."""
    logs = sorted(root.glob("**/wandb/*run-*/run-*.wandb"))
    if not logs:
        raise GptlabError(f"There are no W&B runs under {root}. Train one, or name their folder.")
    view = cache_dir() / "dashboard" / fingerprint(str(root.resolve()))
    shutil.rmtree(view, ignore_errors=True)
    with writing(view):
        for log in logs:
            (view / log.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(log, view / log.parent.name / log.name)
    return view, len(logs)


def open_viewer(view: Path) -> int:
    return subprocess.run(
        [sys.executable, "-P", "-m", "wandb", "leet", str(view)], check=False
    ).returncode


def publish(answer: StudyAnswer, ledger: Ledger, output: OutputConfig) -> None:
    """Log the table in a run of the study's group, unless W&B already has it."""
    verdicts = fingerprint(answer.comparisons, output.wandb, output.wandb_project)
    if verdicts == ledger.memory.published or choose_mode(output.wandb) == "disabled":
        return
    import wandb

    shown, group = str if output.wandb_text else public_name, ledger.memory.name
    rows = [[shown(t.title), shown(r[0]), *r[1:]] for t in text_tables(answer) for r in t.rows]
    columns: list[str | int] = ["at", *HEADER, *COST_HEADER]
    config: dict[str, Any] = {"study": group, "study_phase": "summary", "margin": answer.margin}
    config |= {"protocol": answer.protocol}
    try:
        summary = WandbRun(
            ledger.folder,
            output,
            name="verdicts",
            group=group,
            job_type="summary",
            tags=[],
            config=config,
        )
        try:
            summary.run.log({"verdicts": wandb.Table(columns=columns, data=rows)})
        finally:
            summary.finish()
        ledger.memory.published = verdicts
    except Exception as error:  # the report has the same table
        note(f"W&B did not take the verdicts ({type(error).__name__}: {error}).")
