"""Sending downstream scores to W&B, as a run of their own beside the one that trained the model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gptlab import Run
from gptlab.config import OutputConfig
from gptlab.listeners import choose_mode, log_once, run_columns
from gptlab.support import fingerprint
from gptlab_experiments.downstream.scores import TaskResult


def log_folder(parent: Path, request: Mapping[str, Any]) -> Path:
    """Return where an evaluation's W&B logs are kept. The same request continues the same run."""
    return parent / "evals" / fingerprint(request)


def log_scores(
    results: Mapping[str, TaskResult],
    run: Run | None,
    request: Mapping[str, Any],
    output: OutputConfig,
) -> None:
    """Log a model's scores under tasks/NAME/METRIC. `run` is the model's, if it is from one."""
    if choose_mode(output.wandb) == "disabled":
        return
    folder = log_folder(run.folder if run else Path("runs"), request)
    name = (run.record.arm or run.record.name) if run else "imported model"
    config = (run_columns(run.record) if run else {}) | {"study_phase": "eval"}
    config |= {f"eval_{key}": request[key] for key in ("limit", "context")}
    scores = {
        f"tasks/{task}/{key}": value
        for task, result in results.items()
        for key, value in result.to_json().items()
    }
    group = (run and run.record.study) or name
    log_once(
        lambda: scores,
        folder,
        output=output,
        name=f"{name} on tasks",
        group=group,
        job_type="eval",
        config=config,
    )
