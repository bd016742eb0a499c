"""Finding a stored run that a trial can reuse, in its own study or in another one."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from gptlab import GptlabError, Run
from gptlab.plugins import changed_plugins
from gptlab.storage import RunFolder, RunRecord
from gptlab.support import note_once, read_errors, read_record, write_errors, write_record
from gptlab_experiments.study.migrations import may_have_patched_other_arms
from gptlab_experiments.study.plan import JOB, PLAN
from gptlab_experiments.study.trials import Trial

_KEY_LENGTH = 16


def key_in_name(run_folder: Path) -> str:
    """Return the trial's key from a run folder named ARM-sSEED-KEYSALT."""
    return run_folder.name.rpartition("-")[2][:_KEY_LENGTH]


def _is_outdated(path: Path, trial: Trial) -> bool:
    """Return whether the run in `path` loaded a module of the user's that has since been edited.

    No key can cover those, since only running a plugin shows what it loads.
    """
    if not trial.plugins:
        return False
    try:
        plugins = RunFolder(path).read_record().plugins
    except GptlabError:  # it has not started, or it is damaged
        return False
    files = [plugin for plugin in plugins if plugin.kind == "file"]
    changed = changed_plugins(files, trial.config.registry)
    for plugin in changed:
        note_once(f"A module that {plugin.name} loads has changed, so its runs are not reused.")
    return bool(changed)


class RunIndex:
    """The runs of one study, which are read as they are needed."""

    def __init__(self, study: Path, assumed_inputs: Mapping[str, Mapping[str, str]]) -> None:
        self._folder, self._assumed_inputs = study / "runs", assumed_inputs
        self._runs: dict[Path, Run] = {}

    def find(self, trial: Trial, salt: str) -> RunFolder | None:
        """Return the folder of a run of `trial`, finished or not, among those with this `salt`."""
        paths = sorted(self._folder.glob(f"*-s{trial.seed}-{'?' * _KEY_LENGTH}{salt}"))
        found = [path for path in paths if key_in_name(path) == trial.key]
        # A key changes when a setting is added to gptlab, so the stored settings decide.
        others = (self._read(path) for path in paths if path not in found)
        matching = (
            run.folder
            for run in others
            if run and trial.matches(run.record, self._assumed_inputs.get(run.folder.name))
        )
        for candidates in (found, matching):
            current = [RunFolder(path) for path in candidates if not _is_outdated(path, trial)]
            if current:
                return next((folder for folder in current if folder.has_ended()), current[0])
        return None

    def _read(self, path: Path) -> Run | None:
        """Return the run in `path` from a cache, or None if it cannot be opened."""
        if path not in self._runs:
            with suppress(GptlabError):  # it has not started, or it is damaged
                self._runs[path] = Run(path)
        return self._runs.get(path)


class OtherStudies:
    """The other studies under the same runs/ folder, whose finished runs can be copied.

    If the study `is_on_board`, so can those of the studies beside it, wherever they are.
    """

    def __init__(self, study: Path, is_on_board: bool = False) -> None:
        # Any other folder, such as /tmp, may hold other users' studies.
        this_study = Path(os.path.abspath(study))  # noqa: PTH100 (runs/ may be a link)
        roots = [parent for parent in this_study.parents if parent.name == "runs"][:1]
        plans = [
            p for root in roots for depth in ("*", "*/*") for p in root.glob(f"{depth}/{PLAN}")
        ]
        plans += this_study.parent.glob(f"*/{PLAN}") if is_on_board else ()
        salts: dict[Path, str] = {}
        for plan in dict.fromkeys(plans):
            with suppress(GptlabError), read_errors(plan):  # a damaged study is no concern here
                stored = read_record(plan)
                if not may_have_patched_other_arms(stored):
                    salts[plan.parent] = str(stored.get("salt", ""))
        salts.pop(this_study, None)
        # Salted studies come first: whoever passed --fresh had reason to doubt the others.
        ordered = sorted(salts, key=lambda path: (not salts[path], path))
        self._studies = [(RunIndex(path, {}), salts[path]) for path in ordered]

    def find(self, trial: Trial) -> Run | None:
        """Return a run of `trial` that has finished or diverged in another study."""
        for index, salt in self._studies:
            with suppress(GptlabError):
                folder = index.find(trial, salt)
                if folder and folder.has_ended():
                    return Run(folder.path)
        return None


def copy_run(run: Run, target: RunFolder, record: RunRecord) -> None:
    """Copy a finished run to `target`, with `record` as its config and without its W&B logs."""
    shutil.rmtree(target.path, ignore_errors=True)  # at most the log of a start that failed
    with (
        write_errors(target.path),
        tempfile.TemporaryDirectory(".partial", ".", target.path.parents[1]) as scratch,
    ):
        left_out = shutil.ignore_patterns("wandb*", ".*", JOB, "checkpoint*")
        copy = RunFolder(
            shutil.copytree(run.folder, Path(scratch, "run"), symlinks=True, ignore=left_out)
        )
        write_record(copy.config, record)
        target.path.parent.mkdir(exist_ok=True)
        copy.path.rename(target.path)
