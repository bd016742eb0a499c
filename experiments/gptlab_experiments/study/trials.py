"""A trial: one arm at one seed, and the test of whether a stored run can stand for it."""

import dataclasses
import functools
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gptlab import GptlabError
from gptlab.api import (
    input_fingerprints,
    load_run_corpus,
    pin_hub_datasets,
    prepare_run,
    text_fingerprints,
    validation_interval,
)
from gptlab.config import (
    BUDGETS,
    Config,
    DeviceConfig,
    Option,
    keys_of,
    protocol_settings,
    with_derived,
)
from gptlab.data import Corpus
from gptlab.plugins import library_versions
from gptlab.storage import RunRecord
from gptlab.support import fingerprint, from_json, to_json
from gptlab.training import PreparedRun, is_available, resolve_device
from gptlab_experiments.study.arms import Arm, format_values, redact_name
from gptlab_experiments.study.metrics import validations_decide_score

SIZE_KEYS = "layers", "width", "ffn_width", "context", "tokenizer", "vocab_size", "init_from"
"""The settings that say how large a model is, where the others say what kind it is."""


@dataclass(frozen=True)
class Trial:
    """One run that a study needs: an arm at one seed, and one value of all that is tuned."""

    arm: Arm
    prepared: PreparedRun
    inputs: Mapping[str, str]
    """Fingerprints of what it depends on besides its settings."""
    phase: Literal["main", "budget", "tuning", "other-rate", "other-value", "screening"] = "main"
    folds: Sequence[Corpus] = ()
    """Under --folds, the text as each of them splits it. The first is its own."""
    other_lrs: Sequence[float] = ()
    """Under --tune-lr, the other learning rates that its search could not rule out."""
    alternatives: Sequence["Trial"] = ()
    """Under --tune, the same arm at each of the other values."""
    plugins: Sequence[Path] = ()
    """The plugin files that its worker imports."""

    @property
    def config(self) -> Config:
        return self.prepared.config

    @property
    def seed(self) -> int:
        return self.config.training.seed

    @property
    def label(self) -> str:
        """The arm's label, with any values of --tune, and a learning rate that is being tried."""
        keys = [*self.arm.tuned, *(["lr"] if self.phase in ("tuning", "other-rate") else [])]
        return (
            f"{self.arm.label} {format_values({k: self.config.settings[k] for k in keys})}".strip()
        )

    @property
    def redacted_label(self) -> str:
        """The label without private values, as its run has it unless --wandb-text is given."""
        return redact_name(self.arm.label) + self.label.removeprefix(self.arm.label)

    @property
    def regime(self) -> str | None:
        """The name of the regime that it trains in, if any. A learning-rate search has none."""
        return None if self.phase == "tuning" else self.arm.regime_at(self.seed).name or None

    @property
    def needs_this_process(self) -> bool:
        """Whether it uses a plugin with no source file, which no worker could load."""
        registry = self.config.registry
        origins = map(registry.origin, self.config.variants)
        return registry.is_in_memory or any(origin.kind == "memory" for origin in origins)

    def but(self, **changes: Any) -> "Trial":
        """Return a copy with the settings in `changes` replaced."""
        return dataclasses.replace(self, prepared=self.prepared.but(**changes))

    def with_design(self, **changes: Any) -> "Trial":
        """Return a copy whose arm has the fields in `changes` replaced."""
        return dataclasses.replace(self, arm=dataclasses.replace(self.arm, **changes))

    def with_caveats(self, caveats: Iterable[str]) -> "Trial":
        """Return a copy whose arm has `caveats` added to its design."""
        return self.with_design(caveats=(*self.arm.caveats, *caveats))

    def with_steps(self, steps: int) -> "Trial":
        """Return the trial with `steps` steps: itself if it has as many, so its run is reused."""
        is_same = steps == self.prepared.batches.steps
        return self if is_same else self.but(steps=steps, tokens=None, epochs=None)

    def with_lr(self, lr: float) -> "Trial":
        """Return a copy with the peak learning rate `lr`, and the final one scaled to match."""
        training = self.config.training
        return self.but(lr=lr, min_lr=float(f"{(training.min_lr or 0) / training.lr * lr:.12g}"))

    def at_seed(self, seed: int) -> list["Trial"]:
        """Return this trial at `seed` and that seed's fold, and then its other candidates."""
        shared = functools.partial(dataclasses.replace, arm=self.arm, phase="other-value")
        by_value = [self, *map(shared, self.alternatives)]
        by_value = [each._at_fold(seed - self.seed).but(seed=seed) for each in by_value]
        at_other_lrs = [each.with_lr(lr) for each in by_value for lr in self.other_lrs]
        return [*by_value, *(dataclasses.replace(t, phase="other-rate") for t in at_other_lrs)]

    def _at_fold(self, index: int) -> "Trial":
        """Return the trial on fold `index` modulo the number of folds, or itself if it has none."""
        if not self.folds:
            return self
        index %= len(self.folds)
        config = self.config.but(fold=f"{index + 1}/{len(self.folds)}")
        return self.on_text_of(prepare_run(config, self.folds[index]))

    def on_text_of(self, prepared: PreparedRun) -> "Trial":
        """Return the trial as `prepared`, which is its own run with the text split another way."""
        inputs = {**self.inputs, **text_fingerprints(prepared)}
        return dataclasses.replace(self, prepared=prepared, inputs=inputs)

    @property
    def needs_only_final_score(self) -> bool:
        """Whether nothing but its final score is read: under a protocol, or not a main run."""
        if validations_decide_score(self.config.settings):
            return False
        return bool(self.config.training.protocol) or self.phase not in ("main", "other-value")

    @property
    def eval_every(self) -> int:
        """The steps between validations: --eval-every, or a default that suits the trial."""
        if self.config.training.eval_every:
            return self.config.training.eval_every
        if self.needs_only_final_score:
            return self.prepared.batches.steps
        return validation_interval(self.prepared)

    @functools.cached_property
    def run_settings(self) -> dict[str, Any]:
        """The settings that affect its numbers, as its run's config.json would store them."""
        config, training = self.config, self.config.training
        settings = keyed_settings(config)
        del settings["tokenizer"]  # the inputs have the vocabulary itself
        settings["precision"] = resolve_device(config.machine)[1]
        settings["compile"] = bool(config.machine.compile)
        if validations_decide_score(config.settings):
            settings["eval_every"] = self.eval_every
        elif training.eval_every is None:
            del settings["eval_every"]  # any interval will do, since it changes no weight
        stored: dict[str, Any] = from_json(to_json(settings))
        return stored

    @functools.cached_property
    def run_inputs(self) -> dict[str, str]:
        """The fingerprints of its code and data, with torch's version and the type of device."""
        device = resolve_device(self.config.machine)[0]
        return {**self.inputs, "torch": library_versions()["torch"], "device": device}

    @functools.cached_property
    def key(self) -> str:
        """A hash of everything that affects its numbers, which names its run's folder."""
        return fingerprint(self.run_settings, self.run_inputs)

    def matches(self, record: RunRecord, assumed_inputs: Mapping[str, str] | None = None) -> bool:
        """Return whether the stored run with this config.json is a run of this trial.

        `assumed_inputs` stand in for those of a run that recorded none.
        """
        machine = {"torch": record.versions["torch"], "device": record.device_type}
        if {**machine, **(assumed_inputs or record.inputs)} != self.run_inputs:
            return False
        # A run that was stored before an option existed behaved as its default does.
        options = self.config.registry.options
        later = [options[key] for key in self.run_settings if key not in record.options]
        stored = from_json(to_json(with_derived(record.options, later)))
        requested = self.config.machine
        if not is_available(requested.device) and record.precision_asked == requested.precision:
            stored["precision"] = self.run_settings["precision"]  # a cluster's node resolved it
        return all(stored[key] == value for key, value in self.run_settings.items())


TrialGroups = list[list[Trial]]
"""For each group of a study, each arm's trial at the first seed, with the control's first."""


def first_trials(
    groups: Sequence[Mapping[Arm, Config]],
    folds: int | None,
    commits: dict[str, str],
    earlier_texts: Collection[str | None] = (),
    quietly: bool = False,
) -> TrialGroups:
    """Load each arm's corpus, and return its trial at the first seed.

    `commits` pins each data set on the hub to a commit. Those that it lacks are added to it.
    `earlier_texts` are the fingerprints of the texts that the study has already trained on.
    """
    corpora: dict[object, Corpus] = {}
    unknown = secrets.token_hex(8)  # code with no file cannot be known to be unchanged

    def prepare(arm: Arm, config: Config, is_later_fold: bool) -> PreparedRun:
        """Prepare a run of `config`, loading its corpus unless another arm already has."""
        key = dataclasses.replace(config.data, stride=None), config.training.init_from
        if key not in corpora:
            corpora[key] = load_run_corpus(
                config, quietly or is_later_fold, earlier_texts=earlier_texts
            )
        if not corpora[key].val.tokens:
            raise GptlabError(f"{arm.label} has no validation split to be judged on. See --split.")
        return prepare_run(config, corpora[key])

    def first_trial(arm: Arm, config: Config) -> Trial:
        """Return the arm's trial at the first seed, and under --folds on the first fold."""
        if config.training.minutes:
            raise GptlabError(
                f"{arm.label} trains for a set time, so its steps would differ from run to run. "
                "Give it --steps or --tokens. A study's own --minutes limits the whole study."
            )
        if folds and config.data.task:
            raise GptlabError("--folds splits a text, and a task has none. Use more --seeds.")
        if folds and config.data.fold:
            raise GptlabError("--folds takes every fold, and --fold one. Keep one.")
        configs = [config.but(fold=f"{i + 1}/{folds}") for i in range(folds)] if folds else [config]
        runs = [prepare(arm, each, index > 0) for index, each in enumerate(configs)]
        fingerprints = input_fingerprints(runs[0], config.training.init_from)
        inputs = {name: value or unknown for name, value in fingerprints.items()}
        return Trial(arm, runs[0], inputs, folds=[run.corpus for run in runs] if folds else ())

    return [
        [first_trial(arm, pin_hub_datasets(config, commits)) for arm, config in group.items()]
        for group in groups
    ]


def protocol_fingerprints(trial: Trial) -> dict[str, str]:
    """Map the name of the trial's protocol, if it has one, to a hash of its settings."""
    name, registry = trial.config.training.protocol, trial.config.registry
    if not name:
        return {}
    return {name: fingerprint(protocol_settings(name, registry), *dict.fromkeys(trial.arm.regimes))}


def overridden_keys(trial: Trial, protocol: str | None) -> tuple[str, ...]:
    """Return the keys in which the trial departs from `protocol`, if there is one.

    Another variant in a slot does not count, and nor do the text and the machine.
    """
    config = trial.config
    if not protocol:
        return ()
    given = protocol_settings(protocol, config.registry)
    expected, actual = Config(config.registry, given).settings, keyed_settings(config)
    keys = {*given, *SIZE_KEYS, *BUDGETS, "grad_accum"} - set(keys_of(DeviceConfig))
    return tuple(
        key
        for key, value in actual.items()
        if key in keys and not config.registry.options[key].slot and value != expected.get(key)
    )


def is_keyed(option: Option) -> bool:
    """Return whether the option's value affects a run's numbers, and so is in a trial's key."""
    return option.affects != "nothing" and not option.is_path


def keyed_settings(config: Config) -> dict[str, Any]:
    """Return those of the config's settings that affect a run's numbers."""
    return {k: v for k, v in config.settings.items() if is_keyed(config.registry.options[k])}
