"""The listener that logs a run to Weights & Biases."""

import html
from collections.abc import Mapping
from typing import Any

from gptlab.config import STDLIB, TINY_SHAKESPEARE, Config
from gptlab.console import note
from gptlab.errors import GptlabError
from gptlab.events import Ended, Event, Logged, Sampled, Started
from gptlab.tracking.naming import PRIVATE
from gptlab.tracking.wandb_client import Client

AXES = ("step", "tokens", "flops", "seconds", "epoch")


def may_share_text(config: Config) -> bool:
    """A fine-tuned model can recite what it first learnt, which may have been private."""
    public = set(config.data.data or ()) <= {STDLIB, TINY_SHAKESPEARE}
    return config.output.wandb_text or (public and not config.training.init_from)


class WandbListener:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._client: Client | None = None

    def __call__(self, event: Event) -> None:
        try:
            self._handle(event)
        except GptlabError:
            raise
        except Exception as error:  # the run folder has the same numbers, so training goes on
            self._client = None
            note(f"W&B failed ({type(error).__name__}: {error}). Training goes on without it.")

    def _handle(self, event: Event) -> None:
        if isinstance(event, Started):
            self._client = self._start(event)
        if self._client is None:
            return
        run = self._client.run
        match event:
            case Logged(metrics):
                run.log(dict(metrics))  # never step=: W&B drops such rows after a resume
            case Sampled(step, text) if may_share_text(self._config):
                import wandb

                page = wandb.Html(f"<pre>{html.escape(text)}</pre>", data_is_not_path=True)
                run.log({"step": step, "samples": page})
                run.summary["sample"] = text
            case Ended(summary):
                run.summary.update(dict(summary))
                self._client.finish(0 if summary["status"] == "finished" else 1)

    def _start(self, event: Started) -> Client:
        record = event.record
        arm = record.get("arm") or " ".join([record["name"], *record["changes"]])
        # What the dashboard averages: seeds of one arm, in one study or on one text.
        curve = f"{arm} ({(record.get('study') or record['data']['fingerprint'])[-6:]})"
        seed = self._config.training.seed
        client = Client(
            event.folder,
            self._config.output,
            name=f"{arm} seed={seed}" if seed else arm,
            group=record.get("study") or arm,
            job_type=arm if record.get("study") else "train",
            tags=[record["name"], *record["variants"], *record["changes"]],
            config=self._columns(record) | {"arm": arm, "curve": curve},
        )
        for axis in AXES:
            client.run.define_metric(axis, hidden=True)
        client.run.define_metric("*", step_metric="step")
        return client

    def _columns(self, record: Mapping[str, Any]) -> dict[str, Any]:
        hidden = ("out",) if may_share_text(self._config) else PRIVATE
        data = record["data"]
        return (
            {key: value for key, value in record["options"].items() if key not in hidden}
            | {key: record.get(key) for key in ("experiment", "study", "study_phase")}
            | dict(record["cost"])
            | {
                "variant": record["name"],
                "model_vocab_size": data["vocab_size"],
                "data_fingerprint": data["fingerprint"],
                "val_fingerprint": data["val"]["fingerprint"],
                "versions": record["versions"],
            }
        )
