"""One run of a study, and the ledger that says where it lies and when it can be reused."""

import dataclasses
import functools
import itertools
import os
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from gptlab import GptlabError, Run
from gptlab.api import input_fingerprints, load_run_corpus, pin_hub_datasets, prepare_run
from gptlab.config import Config, Labels, Option, protocol_settings
from gptlab.data import Corpus
from gptlab.plugins import PluginRecord, library_versions, plugins_needed
from gptlab.storage import RunFolder
from gptlab.support import (
    Interrupted,
    fingerprint,
    lock_folder,
    read_dataclass,
    safe_file_name,
    write_record,
)
from gptlab.training import PreparedRun, resolve_device
from gptlab_experiments.study.arms import Arm, public_name
from gptlab_experiments.study.first_format import FirstFormat
from gptlab_experiments.study.plan import PLAN, Plan, is_study
from gptlab_experiments.study.run_cache import OtherStudies, copy_run

T = TypeVar("T")


@dataclass(frozen=True)
class Trial:
    arm: Arm
    prepared: PreparedRun
    inputs: Mapping[str, str]
    """Fingerprints of what it depends on besides its settings."""
    phase: Literal["main", "budget", "tuning", "other-rate"] = "main"
    folds: Sequence[Corpus] = ()
    """Under --folds, the text as each of them splits it. The first is its own."""

    @property
    def config(self) -> Config:
        return self.prepared.config

    @property
    def seed(self) -> int:
        return self.config.training.seed

    @property
    def label(self) -> str:
        rate = f" lr={self.config.training.lr:g}" if self.phase in ("tuning", "other-rate") else ""
        return self.arm.label + rate

    def but(self, **changes: Any) -> "Trial":
        return dataclasses.replace(self, prepared=self.prepared.but(**changes))

    def for_steps(self, steps: int) -> "Trial":
        """Itself if it has as many, so that its runs are reused."""
        is_same = steps == self.prepared.sampler.steps
        return self if is_same else self.but(steps=steps, tokens=None, epochs=None)

    def at_rate(self, rate: float) -> "Trial":
        """With the last rate in proportion."""
        training = self.config.training
        return self.but(
            lr=rate, min_lr=float(f"{(training.min_lr or 0) / training.lr * rate:.12g}")
        )

    def at_seed(self, seed: int) -> list["Trial"]:
        """It, and if its arm is tuned, the same at each rate that may yet prove better."""
        own = self._at_fold(seed - self.seed).but(seed=seed)
        others = (own.at_rate(rate) for rate in self.arm.other_rates)
        return [own, *(dataclasses.replace(other, phase="other-rate") for other in others)]

    def _at_fold(self, index: int) -> "Trial":
        if not self.folds:
            return self
        index %= len(self.folds)
        config = self.config.but(fold=f"{index + 1}/{len(self.folds)}")
        prepared = prepare_run(config, self.folds[index])
        inputs = {**self.inputs, "text": fingerprint(prepared.corpus.describe())}
        return dataclasses.replace(self, prepared=prepared, inputs=inputs)

    @functools.cached_property
    def key(self) -> str:
        """Over everything that affects its numbers."""
        machine = resolve_device(self.config.machine), library_versions()["torch"]
        return fingerprint(keyed_settings(self.config), self.inputs, machine)


Tables = list[list[Trial]]
"""Each arm's trial at the first seed, in the tables of the answer."""


def arms_of(tables: Tables) -> list[list[Arm]]:
    return [[trial.arm for trial in table] for table in tables]


def first_trials(
    tables: Sequence[Mapping[Arm, Config]], folds: int | None, commits: dict[str, str]
) -> Tables:
    corpora: dict[object, Corpus] = {}
    attempt = secrets.token_hex(8)  # code with no file cannot be known to be unchanged

    def prepare(arm: Arm, config: Config, is_first: bool) -> PreparedRun:
        key = dataclasses.replace(config.data, stride=None), config.training.init_from
        corpora[key] = corpus = corpora.get(key) or load_run_corpus(config, quietly=not is_first)
        if not corpus.val.tokens:
            raise GptlabError(f"{arm.label} has no validation split to be judged on. See --split.")
        return prepare_run(config, corpus)

    def trial(arm: Arm, config: Config) -> Trial:
        if config.training.minutes:
            raise GptlabError(
                f"{arm.label} trains for a time, which gives other steps at every start, and a "
                "study's own --minutes bounds all of it. Give it --steps or --tokens."
            )
        if folds and config.data.fold:
            raise GptlabError("--folds takes every fold, and --fold one. Keep one.")
        configs = [config.but(fold=f"{i + 1}/{folds}") for i in range(folds or 0)] or [config]
        prepared, *others = (prepare(arm, each, each is configs[0]) for each in configs)
        found = input_fingerprints(prepared, config.training.init_from)
        inputs = {name: value or attempt for name, value in found.items()}
        by_fold = [each.corpus for each in (prepared, *others)] if folds else ()
        return Trial(arm, prepared, inputs, folds=by_fold)

    return [
        [trial(arm, pin_hub_datasets(config, commits)) for arm, config in table.items()]
        for table in tables
    ]


def protocol_of(trial: Trial) -> dict[str, str]:
    name = trial.config.training.protocol
    return {name: fingerprint(protocol_settings(name, trial.config.registry))} if name else {}


def is_keyed(option: Option) -> bool:
    return option.affects != "nothing" and not option.is_path


def keyed_settings(config: Config) -> dict[str, Any]:
    return {k: v for k, v in config.settings.items() if is_keyed(config.registry.options[k])}


@dataclass
class StudyState:
    """What a study has settled, and must settle the same way when it goes on."""

    name: str = ""
    """The W&B group."""
    plugins: list[PluginRecord] = field(default_factory=list)
    threads: int | None = None
    """The last bits of a loss depend on it."""
    steps: dict[str, list[int]] = field(default_factory=dict)
    """Matched steps, by the arms' keys. Timing again would give others, and reuse nothing."""
    looks: dict[str, int] = field(default_factory=dict)
    """The fewest seeds at which each comparison has been answered, or 0 if by --seeds auto."""
    protocols: dict[str, str] = field(default_factory=dict)
    """A fingerprint of each that it uses, since a lab's own can be edited."""
    commits: dict[str, str] = field(default_factory=dict)
    """Each data set on the hub, as it was named, with the commit that it then stood for."""
    published: str | None = None
    """A fingerprint of the verdicts that W&B already has."""
    salt: str = ""
    """Drawn anew by --fresh, so that earlier runs are passed over but not lost."""
    release: str = ""
    """The version of gptlab that last wrote it. The first did not say."""
    first_format: FirstFormat | None = None


class StudyStore:
    """A study's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.borrowed = folder, 0
        self.state = read_dataclass(StudyState, folder / PLAN) if is_study(folder) else StudyState()
        if not self.state.release and (records := [run.record for run in self.runs()]):
            self.state.first_format = FirstFormat.of(records, self.state.plugins)

    @functools.cached_property
    def _others(self) -> OtherStudies:
        return OtherStudies(self.folder)

    def runs(self) -> list[Run]:
        """All that it holds, of any question, ending with the latest."""
        found = (self.folder / "runs").glob("*/config.json") if is_study(self.folder) else ()
        return [Run(path.parent) for path in sorted(found, key=os.path.getmtime)]

    @contextmanager
    def held(self, plan: Plan, tables: Tables) -> Iterator[None]:
        """Lock the folder. The plan is stored first, so that an interrupted study can go on."""
        state, trials = self.state, list(itertools.chain(*tables))
        state.plugins = [*dict.fromkeys(p for t in trials for p in plugins_needed(t.config))]
        state.protocols = {k: v for trial in trials for k, v in protocol_of(trial).items()}
        state.name = state.name or plan.name(shown=public_name)
        state.salt = secrets.token_hex(4) if plan.settings.fresh else state.salt
        state.release = library_versions()["gptlab"]
        with lock_folder(self.folder):
            write_record(self.folder / PLAN, vars(plan) | vars(state))
            try:
                yield
            except KeyboardInterrupt:
                go_on = RunFolder(self.folder).resume_command(trials[0].config.registry.files)
                advice = (
                    "Continue with" if plan.settings.fresh else "Run the same command again, or"
                )
                raise Interrupted(f"{advice}:\n  {go_on}") from None
            write_record(self.folder / PLAN, vars(plan) | vars(state))

    def _first_key(self, trial: Trial) -> str:
        if first := self.state.first_format:
            return first.key(trial.prepared, keyed_settings(trial.config), trial.inputs)
        return ""

    def recall(
        self, stored: dict[str, T], trials: Sequence[Trial], name: Callable[[list[str]], str]
    ) -> str:
        """The `name` in `stored` that the trials' keys make. An older entry moves to it."""
        now, then = name([trial.key for trial in trials]), name([*map(self._first_key, trials)])
        if then in stored:
            stored.setdefault(now, stored[then])
        return now

    def place(self, trial: Trial) -> RunFolder:
        # By its key alone, since a control can be the same run at every varied value.
        key, runs = trial.key + self.state.salt, self.folder / "runs"
        for path in runs.glob(f"*-{key}"):
            return RunFolder(path)
        if not self.state.salt and (first_key := self._first_key(trial)):
            for run in (Run(path.parent) for path in runs.glob(f"*-{first_key}/config.json")):
                # The first release could file a run under the key of another text.
                if run.record.data == trial.prepared.corpus.describe():
                    return run.files
        return RunFolder(runs / f"{safe_file_name(trial.arm.name)}-s{trial.seed}-{key}")

    def labels(self, trial: Trial) -> Labels:
        config = trial.config
        shown = trial.arm.label if config.output.wandb_text else public_name(trial.arm.label)
        arm = shown + trial.label.removeprefix(trial.arm.label)
        return dataclasses.replace(
            config.labels, study=self.state.name, study_phase=trial.phase, arm=arm
        )

    def _elsewhere(self, trial: Trial) -> Run | None:
        is_wanted = not (self.state.salt or self.place(trial).config.exists())
        return self._others.find(trial.key) if is_wanted else None

    def has(self, trial: Trial) -> bool:
        """Whether it has begun here, or can be borrowed."""
        return self.place(trial).config.exists() or bool(self._elsewhere(trial))

    def fetch(self, trial: Trial) -> Run | None:
        """Its run if that has finished or diverged, copied from another study if need be."""
        place = self.place(trial)
        if run := self._elsewhere(trial):
            options = run.record.options | {"protocol": trial.config.training.protocol}
            labels = vars(self.labels(trial))
            copy_run(run, place, dataclasses.replace(run.record, **labels, options=options))
            self.borrowed += 1
        return Run(place.path) if place.has_ended() else None
