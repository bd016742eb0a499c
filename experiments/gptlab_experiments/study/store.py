"""A study's folder: what the study remembers between commands, and where each trial's run is."""

import dataclasses
import functools
import itertools
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from gptlab import Run
from gptlab.config import Labels
from gptlab.plugins import PluginRecord, library_versions, plugins_needed
from gptlab.storage import RunFolder
from gptlab.support import Interrupted, lock_folder, read_dataclass, safe_file_name, write_record
from gptlab_experiments.study.arms import public_name
from gptlab_experiments.study.migrations import migrate_state
from gptlab_experiments.study.plan import PLAN, Plan, is_study
from gptlab_experiments.study.run_cache import OtherStudies, RunIndex, copy_run, key_in_name
from gptlab_experiments.study.trials import Tables, Trial, protocol_of


@dataclass
class StudyState:
    """The choices that a study has made and must repeat when it is resumed. Kept in plan.json."""

    name: str = ""
    """The W&B group."""
    plugins: list[PluginRecord] = field(default_factory=list)
    threads: int | None = None
    """CPU threads for each run. The last bits of a loss depend on it."""
    steps: dict[str, list[int]] = field(default_factory=dict)
    """Each arm's steps under --match time. Timing again would give others, and reuse nothing."""
    unkeyed_steps: list[list[int]] = field(default_factory=list)
    """Such lists for which it is not known which arms they were timed for."""
    looks: dict[str, int] = field(default_factory=dict)
    """The fewest seeds at which each comparison was reported, or 0 under --seeds auto."""
    protocols: dict[str, str] = field(default_factory=dict)
    """A fingerprint of each protocol in use, since a lab's own can be edited."""
    commits: dict[str, str] = field(default_factory=dict)
    """Each data set on the hub, as it was named, with the commit that it then stood for."""
    published: str | None = None
    """A fingerprint of the verdicts that W&B already has."""
    salt: str = ""
    """The end of each run folder's name. --fresh draws a new one, so earlier runs are ignored."""
    release: str = ""
    """The version of gptlab that last wrote the plan."""
    assumed_inputs: dict[str, dict[str, str]] = field(default_factory=dict)
    """By folder name, the inputs of runs that did not record their own."""
    command_is_outdated: bool = False
    """Whether the plan's command lacks flags that were added to the plan later."""


class StudyStore:
    """Reads and writes a study's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.borrowed = 0
        """How many runs it has copied from other studies."""
        self.state = StudyState()
        if is_study(folder):
            self.state = read_dataclass(StudyState, folder / PLAN, migrate_state)
        self._index = RunIndex(folder, self.state.assumed_inputs)

    @functools.cached_property
    def _others(self) -> OtherStudies:
        return OtherStudies(self.folder)

    def runs(self) -> list[Run]:
        """Return every run in the folder, outdated ones included, ending with the latest."""
        found = (self.folder / "runs").glob("*/config.json") if is_study(self.folder) else ()
        return [Run(path.parent) for path in sorted(found, key=os.path.getmtime)]

    @contextmanager
    def locked(self, plan: Plan, tables: Tables) -> Iterator[None]:
        """Lock the folder, and write plan.json both first and last, so the study can be resumed."""
        state, trials = self.state, list(itertools.chain(*tables))
        state.plugins = [*dict.fromkeys(p for t in trials for p in plugins_needed(t.config))]
        state.protocols = {k: v for trial in trials for k, v in protocol_of(trial).items()}
        state.name = state.name or plan.name(shown=public_name)
        state.salt = secrets.token_hex(4) if plan.settings.fresh else state.salt
        state.release, state.command_is_outdated = library_versions()["gptlab"], False
        with lock_folder(self.folder):
            write_record(self.folder / PLAN, vars(plan) | vars(state))
            try:
                yield
            except KeyboardInterrupt:
                command = RunFolder(self.folder).resume_command(trials[0].config.registry.files)
                advice = (
                    "Continue with" if plan.settings.fresh else "Run the same command again, or"
                )
                raise Interrupted(f"{advice}:\n  {command}") from None
            write_record(self.folder / PLAN, vars(plan) | vars(state))

    def folder_of(self, trial: Trial) -> RunFolder:
        """Return the folder that holds the trial's run, or the one that it will be trained in."""
        # The arm's name plays no part: a control can be the same run at every value of --vary.
        if stored := self._index.find(trial, self.state.salt):
            return stored
        name = f"{safe_file_name(trial.arm.name)}-s{trial.seed}-{trial.key}{self.state.salt}"
        return RunFolder(self.folder / "runs" / name)

    def stored_key(self, trial: Trial) -> str:
        """Return the key that the trial's run is stored under, which no later release changes."""
        return key_in_name(self.folder_of(trial).path)

    def labels(self, trial: Trial) -> Labels:
        """Return the names that the trial's run has in its config.json and on W&B."""
        config = trial.config
        shown = trial.arm.label if config.output.wandb_text else public_name(trial.arm.label)
        arm = shown + trial.label.removeprefix(trial.arm.label)
        return dataclasses.replace(
            config.labels, study=self.state.name, study_phase=trial.phase, arm=arm
        )

    def has(self, trial: Trial) -> bool:
        """Return whether the trial has started here, or has ended in another study."""
        return self.folder_of(trial).config.exists() or bool(self._find_elsewhere(trial))

    def fetch(self, trial: Trial) -> Run | None:
        """Return the trial's run if it has ended, copying it from another study if need be."""
        folder = self.folder_of(trial)
        if not folder.config.exists() and (run := self._find_elsewhere(trial)):
            options = run.record.options | {"protocol": trial.config.training.protocol}
            labels = vars(self.labels(trial))
            copy_run(run, folder, dataclasses.replace(run.record, **labels, options=options))
            self.borrowed += 1
        return Run(folder.path) if folder.has_ended() else None

    def _find_elsewhere(self, trial: Trial) -> Run | None:
        return None if self.state.salt else self._others.find(trial)
