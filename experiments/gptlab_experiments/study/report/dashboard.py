"""`run-exp dashboard`: a W&B workspace that compares runs, or W&B's viewer in the terminal."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from gptlab import GptlabError
from gptlab.support import cache_dir, fingerprint, write_errors
from gptlab_experiments.study.metrics import DEFAULT_METRIC
from gptlab_experiments.study.report.wandb import BOARD, CHARTS, TABLES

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
    "Task": [(f"val/{name}", "step") for name in ("accuracy", "mean_loss", "accuracy_2x")],
    "Cost": [("perf/tokens_per_second", "step"), ("perf/peak_memory_mb", "step")],
    "Experts": [("moe/balance_loss", "step"), ("moe/z_loss", "step")],
}
"""The line plots of each section, as (metric, x axis)."""
PROBES = ("grad_norm", "update_ratio", "activation_rms", "attention_entropy")


def build_workspace(entity: str, project: str) -> Any:
    """Return gptlab's W&B workspace for a project, without saving it."""
    import wandb_workspaces.workspaces as ws

    sections = [
        ws.Section(name=name, panels=panels, is_open=True)
        for name, panels in _build_panels().items()
    ]
    return ws.Workspace(
        entity=entity,
        project=project,
        name="gptlab: compare variants",
        sections=sections,
        auto_generate_panels=True,  # for plugins' metrics, whose names cannot be known
        settings=ws.WorkspaceSettings(x_axis="step", max_runs=50),
        # An arm's seeds are averaged. Learning-rate searches and other budgets are left out.
        runset_settings=ws.RunsetSettings(
            groupby=[ws.Config("curve")],
            filters=[ws.Config("study_phase").isin(["main", "summary", "eval"])],
        ),
    )


def _build_panels() -> dict[str, list[Any]]:
    """Return the workspace's panels, by the name of their section."""
    import wandb_workspaces.reports.v2.interface as panels

    forecasts, *tables = (panels.WeavePanelSummaryTable(table_name=name) for name in TABLES)
    charts = [
        panels.CustomChart(
            query={"summaryTable": {"tableKey": f"{key}_table"}},
            chart_name=chart.spec,
            chart_fields=chart.fields,
            chart_strings=chart.strings,
        )
        for key, chart in CHARTS.items()
    ]
    sections: dict[str, list[Any]] = {"Verdicts": [forecasts, *charts, *tables]}
    sections["Board"] = [panels.WeavePanelSummaryTable(table_name=BOARD)]
    for name, plots in SECTIONS.items():
        sections[name] = [
            panels.LinePlot(
                title=f"{metric} against {axis}",
                x=axis,
                y=[metric],
                groupby_aggfunc="mean",
                groupby_rangefunc="minmax",
            )
            for metric, axis in plots
        ]
    sections["Probes"] = [
        panels.LinePlot(title=f"{name} by layer", x="step", metric_regex=f"^probe/{name}/")
        for name in PROBES
    ]
    final_keys = [*(metric.name for metric in DEFAULT_METRIC.reported), "active_params"]
    sections["Final"] = [panels.BarPlot(title=key, metrics=[key]) for key in final_keys]
    return sections


def save_workspace(project: str) -> str:
    """Save the workspace on W&B, replacing any that gptlab saved before, and return its URL."""
    import wandb
    import wandb_workspaces.workspaces as ws

    try:
        entity = os.environ.get("WANDB_ENTITY") or wandb.Api(timeout=10).default_entity
        workspace = build_workspace(str(entity), project)
        # Without these, each save makes another view. The library has no public way to set them.
        workspace._internal_name = f"nw-{VIEW}-v"
        try:
            workspace._internal_id = ws.Workspace.from_url(workspace.url)._internal_id
        except ValueError as error:
            if "Workspace `" not in str(error):  # that error means there is no view yet
                raise
        return str(workspace.save().url)
    except Exception as error:
        raise GptlabError(
            f"W&B did not save the workspace: {error}\n"
            "Check the connection and the key, and that a run has been logged to the project."
        ) from error


def collect_offline_logs(root: Path) -> tuple[Path, int]:
    """Copy the offline W&B logs under `root` into one folder, and return it and their count."""
    # W&B's viewer overlays the runs of one folder, and each gptlab run has a folder of its own.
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
    """Run W&B's terminal viewer on the folder `view`, and return its exit status."""
    return subprocess.run(
        [sys.executable, "-P", "-m", "wandb", "leet", str(view)], check=False
    ).returncode
