"""A study's folder: its state between commands, each trial's run, and its stored results."""

import dataclasses
import functools
import itertools
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from gptlab import GptlabError, Run
from gptlab.config import Labels
from gptlab.plugins import PLUGIN_INPUT, PluginRecord, library_versions, plugins_needed
from gptlab.storage import RunFolder
from gptlab.support import (
    Interrupted,
    as_dicts,
    fingerprint,
    lock_folder,
    note,
    read_dataclass,
    read_errors,
    safe_file_name,
    shell_quote,
    write_record,
)
from gptlab_experiments.study import history
from gptlab_experiments.study.arms import (
    Arm,
    ArmResults,
    Group,
    control_pairs,
    index_runs,
    redact_name,
)
from gptlab_experiments.study.metrics import Metric
from gptlab_experiments.study.migrations import migrate_results, migrate_state
from gptlab_experiments.study.plan import PLAN, RESULTS, Plan, is_study, refuse_board
from gptlab_experiments.study.results import StudyResults
from gptlab_experiments.study.run_cache import OtherStudies, RunIndex, copy_run, key_in_name
from gptlab_experiments.study.trials import Trial, TrialGroups, protocol_fingerprints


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


@dataclass(frozen=True)
class _StoredArm:
    """What study.json keeps of an `ArmResults`, so that it can be judged again."""

    design: Arm
    runs: list[str]
    """The names of its runs' folders, at every value that was tuned."""
    failed_seeds: tuple[int, ...]
    caveats: tuple[str, ...]
    untuned_lr: float | None
    budgets: list["_StoredArm"]


@dataclass(frozen=True)
class _StoredGroups:
    """The one key of study.json that is not part of the results that --json prints."""

    groups: list[list[_StoredArm]]


class StudyStore:
    """Reads and writes a study's folder."""

    def __init__(self, folder: Path, is_on_board: bool = False) -> None:
        self.folder, self._is_on_board = folder, is_on_board
        self.num_copied = 0
        """How many runs it has copied from other studies."""
        self.state = StudyState()
        if is_study(folder):
            self.state = read_dataclass(StudyState, folder / PLAN, migrate_state)
        self._index = RunIndex(folder, self.state.assumed_inputs)

    @functools.cached_property
    def _others(self) -> OtherStudies:
        """The other studies under the same runs/ folder, which are listed on first use."""
        return OtherStudies(self.folder, self._is_on_board)

    def runs(self) -> list[Run]:
        """Return every run in the folder, outdated ones included, ending with the latest."""
        configs = (self.folder / "runs").glob("*/config.json") if is_study(self.folder) else ()
        return [Run(path.parent) for path in sorted(configs, key=os.path.getmtime)]

    @contextmanager
    def locked(self, plan: Plan, groups: TrialGroups) -> Iterator[None]:
        """Lock the folder, and write plan.json both first and last, so the study can be resumed."""
        state, trials = self.state, list(itertools.chain(*groups))
        state.plugins = [*dict.fromkeys(p for t in trials for p in plugins_needed(t.config))]
        # Without these files a resumed study would train other arms.
        keys = {key for trial in trials for key in trial.inputs if key.startswith(PLUGIN_INPUT)}
        names = {key.removeprefix(PLUGIN_INPUT) for key in keys} - {p.name for p in state.plugins}
        state.plugins += [PluginRecord("file", name, None, None, ()) for name in sorted(names)]
        state.protocols = {
            k: v for trial in trials for k, v in protocol_fingerprints(trial).items()
        }
        state.name = state.name or plan.name(format_arm=redact_name)
        state.salt = secrets.token_hex(4) if plan.settings.fresh else state.salt
        state.release = library_versions()["gptlab"]
        state.command_is_outdated = False
        with lock_folder(self.folder):
            history.set_aside(self.folder)
            self.write_plan(plan)
            try:
                yield
            except KeyboardInterrupt:
                command = RunFolder(self.folder).resume_command(trials[0].config.registry.files)
                advice = (
                    "Continue with" if plan.settings.fresh else "Run the same command again, or"
                )
                raise Interrupted(f"{advice}:\n  {command}") from None
            self.write_plan(plan)

    def write_plan(self, plan: Plan) -> None:
        """Write plan.json, which holds both `plan` and the study's state."""
        write_record(self.folder / PLAN, as_dicts(plan) | vars(self.state))

    def write_results(self, results: StudyResults, groups: Sequence[Group]) -> None:
        """Write study.json, from which `read_study` returns the same results and groups."""
        stored = _StoredGroups([[_store_arm(arm) for arm in group] for group in groups])
        write_record(self.folder / RESULTS, as_dicts(results) | as_dicts(stored))
        history.prune(self.folder)

    def record_analysis(self, control: Trial, trial: Trial, seeds: int) -> int:
        """Record that a comparison was analysed at `seeds` seeds, and return the count before.

        That is the fewest at which it was ever analysed, or `seeds` if this is the first time.
        A count of 0 stands for --seeds auto.
        """
        key = fingerprint(self.stored_key(control), self.stored_key(trial))
        earlier = self.state.looks.setdefault(key, seeds)
        if 0 < seeds < earlier:
            self.state.looks[key] = seeds
        return earlier

    def forget_dataset_commits(self) -> None:
        """Unpin the study's data sets on the hub, so that their latest commits are used."""
        self.state.commits.clear()

    def run_folder(self, trial: Trial) -> RunFolder:
        """Return the folder that holds the trial's run, or the one that it will be trained in."""
        # The arm's name plays no part: a control can be the same run at every value of --vary.
        if stored := self._index.find(trial, self.state.salt):
            return stored
        key = trial.key
        while True:
            name = f"{safe_file_name(trial.arm.name)}-s{trial.seed}-{key}{self.state.salt}"
            folder = RunFolder(self.folder / "runs" / name)
            if not folder.config.exists():
                return folder
            key = fingerprint(key)  # that run loaded a module that has since been edited

    def stored_key(self, trial: Trial) -> str:
        """Return the key that the trial's run is stored under, which stays when gptlab changes."""
        return key_in_name(self.run_folder(trial).path)

    def labels(self, trial: Trial) -> Labels:
        """Return the names that the trial's run has in its config.json and on W&B."""
        return dataclasses.replace(
            trial.config.labels,
            study=self.state.name,
            study_phase=trial.phase,
            study_regime=trial.regime,
            arm=trial.label if trial.config.output.wandb_text else trial.redacted_label,
        )

    def has(self, trial: Trial) -> bool:
        """Return whether the trial has started here, or has ended in another study."""
        return self.run_folder(trial).config.exists() or bool(self._find_elsewhere(trial))

    def fetch(self, trial: Trial) -> Run | None:
        """Return the trial's run if it has ended, copying it from another study if need be."""
        folder = self.run_folder(trial)
        run = None if folder.config.exists() else self._find_elsewhere(trial)
        if run:
            options = run.record.options | {"protocol": trial.config.training.protocol}
            labels = vars(self.labels(trial))
            copy_run(run, folder, dataclasses.replace(run.record, **labels, options=options))
            self.num_copied += 1
        return Run(folder.path) if folder.has_ended() else None

    def _find_elsewhere(self, trial: Trial) -> Run | None:
        """Return the trial's finished run in another study, or None. --fresh rules those out."""
        return None if self.state.salt else self._others.find(trial)


def read_study(folder: Path) -> tuple[StudyResults, list[Group]]:
    """Return a finished study's stored results, and the groups of arms that they are about.

    The folder's other runs, such as learning-rate searches and outdated runs, are left out.
    """
    refuse_board(folder)
    if not is_study(folder):
        raise GptlabError(f"{folder} is not a study's folder: there is no {folder / PLAN}.")
    path = folder / RESULTS
    if not path.exists():
        raise GptlabError(
            f"The study has not finished. Continue it with `run-exp resume {shell_quote(folder)}`."
        )
    results = read_dataclass(StudyResults, path)
    stored = read_dataclass(_StoredGroups, path, migrate_results)
    with read_errors(path):
        groups: list[Group] = [
            [_load_arm(arm, folder, summary.judged_by) for arm in arms]
            for arms, summary in zip(stored.groups, results.tables, strict=True)
        ]
        _check_consistent(results, groups)
    return results, groups


def ended_runs(folders: Iterable[Path]) -> Iterator[Run]:
    """Yield the run in each folder that finished or diverged, and report the others as skipped."""
    for run in map(Run, folders):
        if run.files.has_ended():
            yield run
        else:
            note(f"Skipped {run.folder}: it has not finished.")


def _store_arm(arm: ArmResults) -> _StoredArm:
    """Return the arm's results as plain data, with each run replaced by its folder's name."""
    runs = [run.folder.name for run in arm.all_runs]
    budgets = [_store_arm(budget) for budget in arm.budgets]
    return _StoredArm(arm.design, runs, arm.failed_seeds, arm.caveats, arm.untuned_lr, budgets)


def _load_arm(stored: _StoredArm, folder: Path, metric: Metric) -> ArmResults:
    """Return a stored arm's results, opening its runs in the study's `folder`."""
    # Only the last part of a path counts, since the study may have moved, even from Windows.
    runs = ended_runs(
        history.runs_folder(folder) / PureWindowsPath(name).name for name in stored.runs
    )
    return ArmResults(
        stored.design,
        index_runs(runs, stored.design),
        failed_seeds=stored.failed_seeds,
        caveats=stored.caveats,
        untuned_lr=stored.untuned_lr,
        budgets=tuple(_load_arm(budget, folder, metric) for budget in stored.budgets),
        metric=metric,
    )


def _check_consistent(results: StudyResults, groups: Sequence[Group]) -> None:
    """Raise ValueError unless the stored comparisons are well formed and match the stored arms."""
    if [[arm.name for arm in group] for group in groups] != [
        [arm.name for arm in group.arms] for group in results.tables
    ]:
        raise ValueError("its tables do not match its groups")
    for comparison, (_, arm) in zip(results.comparisons, control_pairs(groups), strict=True):
        if arm not in groups[comparison.table] or comparison.arm != arm.name:
            raise ValueError("its comparisons do not match its groups")
        if comparison.metric not in results.metrics:
            raise ValueError(f"{comparison.metric} is not a metric")
        if any(len(pair) != 2 for pair in comparison.differences.values()):
            raise ValueError("a difference is not a pair")
