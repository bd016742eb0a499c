"""A trial: one arm at one seed, and the test of whether a stored run can stand for it."""

import dataclasses
import functools
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gptlab import GptlabError
from gptlab.api import (
    input_fingerprints,
    load_run_corpus,
    pin_hub_datasets,
    prepare_run,
    validation_interval,
)
from gptlab.config import Config, Option, protocol_settings, with_derived
from gptlab.data import Corpus
from gptlab.plugins import library_versions
from gptlab.storage import RunRecord
from gptlab.support import fingerprint, from_json, to_json
from gptlab.training import PreparedRun, is_available, resolve_device
from gptlab_experiments.study.arms import Arm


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

    @property
    def is_only_scored(self) -> bool:
        """Whether only its last loss is read: it is under a protocol, or not a main run."""
        return bool(self.config.training.protocol) or self.phase != "main"

    @property
    def eval_every(self) -> int:
        """Steps between its validations. Unless a flag says so, an only-scored run has just one."""
        if self.config.training.eval_every:
            return self.config.training.eval_every
        if self.is_only_scored:
            return self.prepared.sampler.steps
        return validation_interval(self.prepared)

    @functools.cached_property
    def run_settings(self) -> dict[str, Any]:
        """The settings that affect its numbers, as its run's config.json would store them."""
        config, training = self.config, self.config.training
        settings = keyed_settings(config)
        del settings["tokenizer"]  # the inputs have the vocabulary itself
        settings["precision"] = resolve_device(config.machine)[1]
        settings["compile"] = bool(config.machine.compile)
        if training.keep == "best":
            settings["eval_every"] = self.eval_every
        elif training.eval_every is None:
            del settings["eval_every"]  # any interval will do, since it changes no weight
        stored: dict[str, Any] = from_json(to_json(settings))
        return stored

    @functools.cached_property
    def run_inputs(self) -> dict[str, str]:
        """Its `inputs`, with torch's version and the type of device."""
        device = resolve_device(self.config.machine)[0]
        return {**self.inputs, "torch": library_versions()["torch"], "device": device}

    @functools.cached_property
    def key(self) -> str:
        """A hash of everything that affects its numbers, which names its run's folder."""
        return fingerprint(self.run_settings, self.run_inputs)

    def matches(self, record: RunRecord, assumed_inputs: Mapping[str, str] | None = None) -> bool:
        """Return whether the stored run is a run of this trial, whichever release trained it.

        `assumed_inputs` stand in for those of a run that recorded none.
        """
        machine = {"torch": record.versions["torch"], "device": record.device_type}
        if {**machine, **(assumed_inputs or record.inputs)} != self.run_inputs:
            return False
        # A run that was stored before an option existed behaved as its default does.
        options = self.config.registry.options
        later = [options[key] for key in self.run_settings if key not in record.options]
        stored = from_json(to_json(with_derived(record.options, later)))
        asked = self.config.machine
        if not is_available(asked.device) and record.precision_asked == asked.precision:
            stored["precision"] = self.run_settings["precision"]  # a cluster's node resolved it
        return all(stored[key] == value for key, value in self.run_settings.items())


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
