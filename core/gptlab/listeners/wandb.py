"""Logging to Weights & Biases without prompting, hanging or uploading anything private."""

import html
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gptlab.config.resolve import Config
from gptlab.config.schema import CORE_OPTIONS, STDLIB, TINY_SHAKESPEARE, OutputConfig
from gptlab.events import Ended, Event, Logged, Sampled, Started
from gptlab.listeners.wandb_logs import (
    JOURNAL,
    Journal,
    awaits_sync,
    exclude_from_sync,
    exclude_killed_logs,
    logs_in,
    may_be_uploaded,
)
from gptlab.plugins.provenance import KEPT_WEIGHTS_INPUT
from gptlab.storage.folder import RunFolder, RunRecord
from gptlab.support.console import note, note_once, shell_quote
from gptlab.support.errors import GptlabError
from gptlab.support.files import write_errors, write_record
from gptlab.training.progress import AXES

INIT_SECONDS = 8.0
FINISH_SECONDS = 6.0
_NO_STEP = -1
_LABEL_COLUMNS = "experiment", "study", "study_phase", "study_regime"

# Left alone, the client uploads console output, argv, paths, the host name and uncommitted edits.
_PRIVACY_SETTINGS: dict[str, Any] = {
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "console": "off",
    "x_disable_meta": True,
    "x_save_requirements": False,
    "host": "gptlab",
    "program": "run-exp",
    "program_relpath": "run-exp",
    "program_abspath": "run-exp",
    "notebook_name": "run-exp",
}


def choose_mode(requested: str) -> str:
    """Resolve --wandb to online, offline or disabled. wandb is imported only if that is needed."""
    mode = os.environ.get("WANDB_MODE", "auto") if requested == "auto" else requested
    if mode == "disabled":
        return mode
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    if mode in ("offline", "dryrun"):
        return "offline"
    import wandb

    try:
        if wandb.login(prompt=False, verify=False):
            return "online"
    except Exception as error:
        note_once(f"W&B cannot use its key ({error}), so this logs offline.")
        return "offline"
    if requested == "online":
        raise GptlabError(
            "--wandb online needs an account. Run `wandb login`, or set WANDB_API_KEY."
        )
    return "offline"


def project_name(output: OutputConfig) -> str:
    """Return the W&B project: --wandb-project, or else $WANDB_PROJECT, or else the default."""
    if output.wandb_project != OutputConfig().wandb_project:
        return output.wandb_project
    return os.environ.get("WANDB_PROJECT", output.wandb_project)


class WandbRun:
    """One W&B run, with its logs in `folder`. It continues the folder's earlier run, if any."""

    def __init__(
        self,
        folder: Path,
        output: OutputConfig,
        *,
        name: str,
        group: str,
        job_type: str,
        tags: Sequence[str],
        config: Mapping[str, Any],
    ) -> None:
        with write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self.online = choose_mode(output.wandb) == "online"
        journal, project = Journal.read(folder), project_name(output)
        closed_logs = {}
        if journal.project == project:
            closed_logs = {log: step for log, step in journal.logs.items() if step is not None}
        # Only the service knows how much it received of a log that was never closed.
        is_upload_unknown = any(
            may_be_uploaded(log)
            for log in logs_in(folder)
            if log.stem == f"run-{journal.id}" and log.parent.name not in closed_logs
        )
        self.run = self._init(
            online_id=journal.id,
            offline_id=Journal().id if is_upload_unknown else journal.id,
            project=project,
            # The server's limits, which offline mode would not notice until a sync.
            name=name[:128],
            group=group[:128],
            job_type=job_type[:64],
            tags=[tag[:64] for tag in dict.fromkeys(tags)],
            config=dict(config),
        )
        if self.online:
            note(f"W&B: {self.run.url}")
            self._step = int(self.run.summary.get("step", _NO_STEP))
            for log in filter(awaits_sync, logs_in(folder)):  # its rows are sent now, in order
                closed_logs.pop(log.parent.name, None)
        else:
            if is_upload_unknown:
                note(
                    f"How much of run {journal.id} reached W&B cannot be known offline, so every "
                    f"step goes to a new run, {self.run.id}. Delete the old one there."
                )
                closed_logs = {}
            self._step = max(closed_logs.values(), default=_NO_STEP)
        self._log = Path(self.run.settings.sync_dir).name
        # A sweep agent overrides the id that was asked for, so the run's own is stored.
        self._journal = Journal(self.run.id, project, {**closed_logs, self._log: None})
        write_record(folder / JOURNAL, self._journal)
        for log in logs_in(folder):
            if log.parent.name not in self._journal.logs:
                exclude_from_sync(log)

    def _init(self, online_id: str, offline_id: str, **arguments: Any) -> Any:
        """Call `wandb.init` with `arguments`. If that fails online, try again offline."""
        import wandb

        settings_file = self._folder / "wandb" / "settings"
        if settings_file.exists():
            raise GptlabError(
                f"{settings_file} could send your W&B key elsewhere. Remove the file."
            )
        try:
            return wandb.init(
                mode="online" if self.online else "offline",
                id=online_id if self.online else offline_id,
                resume="allow",
                dir=self._folder,
                reinit="create_new",
                settings=wandb.Settings(
                    init_timeout=INIT_SECONDS if self.online else 60,
                    finish_timeout=FINISH_SECONDS,
                    finish_timeout_raises=True,
                    silent=True,
                    symlink=False,
                    use_dot_wandb=False,
                    **_PRIVACY_SETTINGS,
                ),
                **arguments,
            )
        except Exception as error:
            if not self.online:
                raise
            note(f"W&B did not accept the run ({type(error).__name__}), so this logs offline.")
        self.online = False
        if wandb.run is None:  # W&B's service holds on to the id until it is restarted
            wandb.teardown()
        return self._init(online_id, offline_id, **arguments)

    def log_row(self, row: Mapping[str, Any]) -> None:
        """Send a row of metrics, unless W&B already has its step: a row cannot be taken back."""
        if row["step"] > self._step:
            self.run.log(dict(row))  # never step=: W&B drops such rows after a resume
            self._step = int(row["step"])

    def finish(self, exit_code: int = 0, members: str | None = None) -> None:
        """Close the run, and print how to view it or upload it.

        `members` is a glob of run folders inside this one, which the upload command then includes.
        """
        url, folder = self.run.url if self.online else None, self._folder
        with suppress(TimeoutError):
            self.run.finish(exit_code)
            self._journal.logs[self._log] = self._step
            write_record(folder / JOURNAL, self._journal)
        if url:
            log = shell_quote(folder / "wandb" / self._log)
            note(f"W&B: {url}\nIf any of it did not arrive: wandb sync --no-skip-online {log}")
        runs = list(folder.glob(members)) if members else []
        for run in runs:
            exclude_killed_logs(run)
        logs = shell_quote(folder / "wandb")
        if any(awaits_sync(log) for run in runs for log in logs_in(run)):
            view = f"run-exp dashboard {shell_quote(folder)} --wandb offline"
            logs += f" {shell_quote(folder)}/{members}/wandb"
        elif self.online:
            return
        else:
            view = f"wandb leet {logs}"
        note(f"W&B logged offline.\n  view:   {view}\n  upload: wandb sync {logs}")


def log_once(
    values: Callable[[], Mapping[str, Any]], folder: Path, members: str | None = None, **run: Any
) -> bool:
    """Log `values()` as the only row of a `WandbRun`, which takes `run`. Return False on an error.

    `members` is a glob of the run folders that the upload command should include.
    """
    try:
        row, client = values(), WandbRun(folder, tags=[], **run)
        try:
            client.run.log(row)
        finally:
            client.finish(members=members)
    except Exception as error:  # nothing is lost, since the same results are printed
        note(f"{run['name']!r} could not be logged to W&B ({type(error).__name__}: {error}).")
        return False
    return True


def may_share_text(config: Config, record: RunRecord) -> bool:
    """Return whether samples and file paths may be sent to W&B."""
    # A model can recite what it first learnt, or what its teacher did, which may have been private.
    public = set(config.data.data or ()) <= {STDLIB, TINY_SHAKESPEARE}
    has_other_weights = config.training.init_from or KEPT_WEIGHTS_INPUT in record.inputs
    return config.output.wandb_text or (public and not has_other_weights)


class WandbListener:
    """Sends a run's events to W&B. If W&B fails, training continues without it."""

    def __init__(self, config: Config, record: RunRecord) -> None:
        self._config, self._record = config, record
        self._client: WandbRun | None = None

    def __call__(self, event: Event) -> None:
        try:
            self._handle(event)
        except GptlabError:
            raise
        except Exception as error:  # the run folder has the same numbers, so training goes on
            self._client = None
            note(f"W&B failed ({type(error).__name__}: {error}). Training goes on without it.")

    def _handle(self, event: Event) -> None:
        """Send one event to the W&B run, which is opened when training starts."""
        if isinstance(event, Started):
            self._client = self._start(event)
        if self._client is None:
            return
        run = self._client.run
        match event:
            case Logged(metrics):
                self._client.log_row(metrics)
            case Sampled(step, text) if may_share_text(self._config, self._record):
                import wandb

                page = wandb.Html(f"<pre>{html.escape(text)}</pre>", data_is_not_path=True)
                run.log({"step": step, "samples": page})
                run.summary["sample"] = text
            case Ended(summary):
                run.summary.update(dict(summary))
                self._client.finish(0 if summary["status"] == "finished" else 1)

    def _start(self, event: Started) -> WandbRun:
        """Open the W&B run, and send any rows of metrics.jsonl that it does not have yet."""
        record = self._record
        arm = record.arm or " ".join([record.name, *record.changes])
        # The dashboard averages runs with the same curve: one arm's seeds, in a study or on a text.
        regime = f", {record.study_regime}" if record.study_regime else ""
        curve = f"{arm}{regime} ({(record.study or record.data.fingerprint)[-6:]})"
        seed = self._config.training.seed
        columns = run_columns(record, may_share_text(self._config, record))
        client = WandbRun(
            event.folder,
            self._config.output,
            name=f"{arm} seed={seed}" if seed else arm,
            group=record.study or arm,
            job_type=arm if record.study else "train",
            tags=[record.name, *record.variants, *record.changes],
            config=columns | {"arm": arm, "curve": curve},
        )
        for axis in AXES:
            client.run.define_metric(axis, hidden=True)
        client.run.define_metric("*", step_metric="step")
        for row in RunFolder(event.folder).read_metrics():  # what earlier processes did not deliver
            client.log_row(row)
        return client


def run_columns(record: RunRecord, shares_paths: bool = False) -> dict[str, Any]:
    """Return a run's settings and sizes for W&B's config, by default without the private ones."""
    private = [key for key, option in CORE_OPTIONS.items() if option.private]
    hidden = ["out"] if shares_paths else private
    return {
        **{key: value for key, value in record.options.items() if key not in hidden},
        **{key: getattr(record, key) for key in _LABEL_COLUMNS},
        **vars(record.cost),
        "variant": record.name,
        "model_vocab_size": record.data.vocab_size,
        "data_fingerprint": record.data.fingerprint,
        "val_fingerprint": record.data.val.fingerprint,
        "versions": record.versions,
    }
