"""A study's summary run on W&B, which holds the verdict table."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gptlab.config.schema import OutputConfig
from gptlab.listeners.wandb import Client, choose_mode
from gptlab.support.console import note
from gptlab_experiments.study.design import public_name
from gptlab_experiments.study.tables import COST_HEADER, HEADER, tables


def publish(folder: Path, group: str, output: OutputConfig, answer: Mapping[str, Any]) -> bool:
    """Whether W&B now has the table."""
    if choose_mode(output.wandb) == "disabled":
        return False
    import wandb

    shown = str if output.wandb_text else public_name
    rows = [[shown(t.title), shown(row[0]), *row[1:]] for t in tables(answer) for row in t.rows]
    columns: list[str | int] = ["at", *HEADER, *COST_HEADER]
    config = {"study": group, "study_phase": "summary", "margin": answer["margin"]}
    try:
        client = Client(
            folder, output, name="verdicts", group=group, job_type="summary", tags=[], config=config
        )
        try:
            client.run.log({"verdicts": wandb.Table(columns=columns, data=rows)})
        finally:
            client.finish()
    except Exception as error:  # the report has the same table
        note(f"W&B did not take the verdicts ({type(error).__name__}: {error}).")
        return False
    return True
