"""Where runs are compared: a W&B workspace, or its viewer in the terminal."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from gptlab import GptlabError
from gptlab.support import cache_dir, fingerprint, write_errors
from gptlab_experiments.study.report.wandb import CHARTS, TABLES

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
    verdicts: list[Any] = [
        panels.CustomChart(
            query={"summaryTable": {"tableKey": f"{key}_table"}},
            chart_name=chart.spec,
            chart_fields=chart.fields,
            chart_strings=chart.strings,
        )
        for key, chart in CHARTS.items()
    ]
    verdicts += [panels.WeavePanelSummaryTable(table_name=name) for name in TABLES]
    sections.insert(0, ws.Section(name="Verdicts", panels=verdicts, is_open=True))
    sections.append(ws.Section(name="Probes", panels=probes, is_open=True))
    return ws.Workspace(
        entity=entity,
        project=project,
        name="gptlab: compare variants",
        sections=[*sections, ws.Section(name="Final", panels=bars, is_open=True)],
        auto_generate_panels=True,  # for plugins' metrics, whose names cannot be known
        settings=ws.WorkspaceSettings(x_axis="step", max_runs=50),
        # Seeds of one arm on one text are averaged; rate searches and other budgets are left out.
        runset_settings=ws.RunsetSettings(
            groupby=[ws.Config("curve")],
            filters=[ws.Config("study_phase").isin(["main", "summary"])],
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
    with write_errors(view):
        for log in logs:
            (view / log.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(log, view / log.parent.name / log.name)
    return view, len(logs)


def open_viewer(view: Path) -> int:
    return subprocess.run(
        [sys.executable, "-P", "-m", "wandb", "leet", str(view)], check=False
    ).returncode
