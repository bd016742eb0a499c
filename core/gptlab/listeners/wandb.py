"""Logging to Weights & Biases so that it never prompts, hangs or tells more than it is given."""

import functools
import html
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gptlab.config.layers import Config
from gptlab.config.schema import CORE_OPTIONS, STDLIB, TINY_SHAKESPEARE, OutputConfig
from gptlab.events import Ended, Event, Logged, Sampled, Started
from gptlab.storage.folder import RunRecord
from gptlab.support.console import note, quoted
from gptlab.support.errors import GptlabError
from gptlab.support.files import read_record, write_record
from gptlab.training.loop import Keep

INIT_SECONDS = 8.0
FINISH_SECONDS = 6.0

# Left alone, the client uploads console output, argv, paths, the host name and uncommitted edits.
_DISCREET: dict[str, Any] = {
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


_note_once = functools.cache(note)


def choose_mode(requested: str) -> str:
    """online, offline or disabled. wandb is imported only if the answer depends on it."""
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
        _note_once(f"W&B cannot use its key ({error}), so this logs offline.")
        return "offline"
    if requested == "online":
        raise GptlabError(
            "--wandb online needs an account. Run `wandb login`, or set WANDB_API_KEY."
        )
    return "offline"


def project_name(output: OutputConfig) -> str:
    is_default = output.wandb_project == OutputConfig().wandb_project
    return (
        os.environ.get("WANDB_PROJECT", output.wandb_project)
        if is_default
        else output.wandb_project
    )


class WandbRun:
    """One W&B run, kept under `folder` and continued if the folder has had one."""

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
        import wandb

        self._folder = folder
        self.online = choose_mode(output.wandb) == "online"
        id_file = folder / "wandb.json"
        known = str(read_record(id_file).get("id")) if id_file.exists() else secrets.token_hex(6)
        if not re.fullmatch(r"[\w-]{1,64}", known):  # it becomes part of a path
            raise GptlabError(f"{id_file} does not hold a W&B run id. Remove the file.")
        if (planted := folder / "wandb" / "settings").exists():
            raise GptlabError(f"{planted} could send your W&B key elsewhere. Remove the file.")

        def start() -> Any:
            return wandb.init(
                mode="online" if self.online else "offline",
                id=known,
                resume="allow",
                project=project_name(output),
                dir=folder,
                # The server's limits, which offline mode would not notice until a sync.
                name=name[:128],
                group=group[:128],
                job_type=job_type[:64],
                tags=[tag[:64] for tag in dict.fromkeys(tags)],
                config=dict(config),
                reinit="create_new",
                settings=wandb.Settings(
                    init_timeout=INIT_SECONDS if self.online else 60,
                    finish_timeout=FINISH_SECONDS,
                    silent=True,
                    symlink=False,
                    use_dot_wandb=False,
                    **_DISCREET,
                ),
            )

        try:
            self.run = start()
        except Exception as error:
            if not self.online:
                raise
            note(f"W&B did not accept the run ({type(error).__name__}), so this logs offline.")
            self.online = False
            if wandb.run is None:  # W&B's service holds on to the id until it is restarted
                wandb.teardown()
            self.run = start()
        write_record(id_file, {"id": self.run.id})  # a sweep agent overrides ours
        if self.online:
            note(f"W&B: {self.run.url}")

    def finish(self, exit_code: int = 0) -> None:
        url = self.run.url if self.online else None
        logs = quoted(self._folder / "wandb" / Path(self.run.settings.sync_dir).name)
        self.run.finish(exit_code)
        if url:
            note(f"W&B: {url}\nIf any of it did not arrive: wandb sync --no-skip-online {logs}")
        else:
            view = f"wandb leet {quoted(self._folder / 'wandb')}"
            note(f"W&B logged offline.\n  view:   {view}\n  upload: wandb sync {logs}")


AXES = ("step", "tokens", "flops", "seconds", "epoch")


def may_share_text(config: Config) -> bool:
    """A fine-tuned model can recite what it first learnt, which may have been private."""
    public = set(config.data.data or ()) <= {STDLIB, TINY_SHAKESPEARE}
    return config.output.wandb_text or (public and not config.training.init_from)


class WandbListener:
    def __init__(self, config: Config, record: RunRecord) -> None:
        self._config, self._record = config, record
        self._client: WandbRun | None = None

    def __call__(self, event: Event | Keep) -> None:
        try:
            self._handle(event)
        except GptlabError:
            raise
        except Exception as error:  # the run folder has the same numbers, so training goes on
            self._client = None
            note(f"W&B failed ({type(error).__name__}: {error}). Training goes on without it.")

    def _handle(self, event: Event | Keep) -> None:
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

    def _start(self, event: Started) -> WandbRun:
        record = self._record
        arm = record.arm or " ".join([record.name, *record.changes])
        # What the dashboard averages: seeds of one arm, in one study or on one text.
        curve = f"{arm} ({(record.study or record.data.fingerprint)[-6:]})"
        seed = self._config.training.seed
        client = WandbRun(
            event.folder,
            self._config.output,
            name=f"{arm} seed={seed}" if seed else arm,
            group=record.study or arm,
            job_type=arm if record.study else "train",
            tags=[record.name, *record.variants, *record.changes],
            config=self._columns() | {"arm": arm, "curve": curve},
        )
        for axis in AXES:
            client.run.define_metric(axis, hidden=True)
        client.run.define_metric("*", step_metric="step")
        return client

    def _columns(self) -> dict[str, Any]:
        record = self._record
        private = [key for key, option in CORE_OPTIONS.items() if option.private]
        hidden = ["out"] if may_share_text(self._config) else private
        return {
            **{key: value for key, value in record.options.items() if key not in hidden},
            **{key: getattr(record, key) for key in ("experiment", "study", "study_phase")},
            **vars(record.cost),
            "variant": record.name,
            "model_vocab_size": record.data.vocab_size,
            "data_fingerprint": record.data.fingerprint,
            "val_fingerprint": record.data.val.fingerprint,
            "versions": record.versions,
        }
