"""Starting and resuming a run: checking its settings, and creating its folder and model."""

import copy
import dataclasses
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, nullcontext
from typing import Any

from gptlab.api.contamination import init_overlap
from gptlab.api.execute import RunOptions, execute
from gptlab.api.fine_tuning import initial_model
from gptlab.api.mixing import describe_mix
from gptlab.api.notices import suggest_compact_vocabulary, text_size_warnings
from gptlab.api.prepare import (
    choose_machine,
    input_fingerprints,
    load_run_corpus,
    pin_hub_datasets,
    prepare_run,
    resolve_auto,
)
from gptlab.api.run import Run
from gptlab.api.settings import configure
from gptlab.api.timing import minutes_to_steps
from gptlab.checks.automatic import require_compatible
from gptlab.config.options import flag
from gptlab.config.registry import ExperimentBase, Registry
from gptlab.config.resolve import Config, Overrides, parse_overrides
from gptlab.config.schema import BUDGETS
from gptlab.listeners.wandb import choose_mode
from gptlab.model.cost import kv_bytes_per_token
from gptlab.model.gpt import GPT
from gptlab.plugins.load import Plugin, as_plugins, load_registry
from gptlab.plugins.numerics import MINOR_VERSION
from gptlab.plugins.provenance import PLUGIN_INPUT, core_origin, library_versions
from gptlab.plugins.records import merge_records, plugins_needed, source_files
from gptlab.storage.folder import CostRecord, RunFolder, RunRecord
from gptlab.storage.sources import RunSource, note_code_changes
from gptlab.support.console import is_main_process, note
from gptlab.support.errors import GptlabError
from gptlab.support.files import lock_folder, safe_file_name, versioned_dict, write_record
from gptlab.training.machine import Machine, is_available, resolve_device
from gptlab.training.memory import check_training_fits
from gptlab.training.prepared import PreparedRun
from gptlab.training.step import with_gradients

_DEFAULT_OPTIONS = RunOptions()
"""The options of a run that the user starts directly."""


class Experiment(ExperimentBase):
    """A named set of settings, spelt like the flags: `Experiment("mine", pos="rope")`."""

    def __init__(self, name: str, /, *, plugins: Iterable[Plugin] = (), **settings: Any) -> None:
        self.name = name
        self.plugins = as_plugins(plugins)
        self._overrides = (settings,)

    def but(self, name: str, /, *, plugins: Iterable[Plugin] = (), **settings: Any) -> "Experiment":
        """Return a copy of this experiment with a new name, more plugins and changed settings."""
        changed = copy.copy(self)
        changed.name = name
        changed.plugins = self.plugins + as_plugins(plugins)
        changed._overrides = (*self._overrides, settings)
        return changed

    def run(self, *, plugins: Iterable[Plugin] = (), **settings: Any) -> Run:
        """Train this experiment and return the run. `settings` override it, as flags do."""
        registry = load_registry(self.plugins + as_plugins(plugins))
        config = configure(self.name, self._overrides, [settings], registry)
        return start_run(config, complete=self.complete)

    def complete(self, config: Config, machine: Machine) -> Config:
        """Return `config` as it will be trained. A subclass may choose settings for the machine."""
        return config

    def __repr__(self) -> str:
        settings = {key: value for each in self._overrides for key, value in each.items()}
        listed = "".join(f", {key}={value!r}" for key, value in settings.items())
        return f"Experiment({self.name!r}{listed})"


def train(*, plugins: Iterable[Plugin] = (), **settings: Any) -> Run:
    """Train GPT-2, changed by `settings`: `train(norm="rmsnorm", steps=200)`."""
    return Experiment("baseline").run(plugins=plugins, **settings)


def resume(
    folder: str | os.PathLike[str], *, plugins: Iterable[Plugin] = (), **settings: Any
) -> Run:
    """Continue a run from its last checkpoint. `settings` may name moved data or another device."""
    return resume_run(RunFolder(folder), settings, load_registry(plugins))


@with_gradients
def start_run(
    config: Config,
    options: RunOptions = _DEFAULT_OPTIONS,
    complete: Callable[[Config, Machine], Config] = lambda config, machine: config,
) -> Run:
    """Train a new run and return it. `complete` may change the config once the machine is known."""
    began = time.monotonic()
    folder, files = RunFolder(config.output.out or ""), config.registry.files
    if is_main_process():
        if config.output.out:
            folder.refuse_if_taken(files)
            if str(folder.path.absolute()) in (config.data.data or ()):
                raise GptlabError(
                    "--out and --data are one folder, so the run would read its own files."
                )
        choose_mode(config.output.wandb)
    with choose_machine(config).distributed() as machine, ExitStack() as stack:
        config = complete(pin_hub_datasets(config, {}), machine)
        texts = [options.expected_inputs.get("text")]
        corpus = load_run_corpus(config, show_text=options.show_text, earlier_texts=texts)
        prepared = prepare_run(config, corpus)
        if not options.was_checked:
            require_compatible(prepared.config)
        check_training_fits(config, prepared.cost, corpus.vocab_size, machine)
        suggest_compact_vocabulary(config, corpus, prepared.cost)
        inputs = _checked_inputs(prepared, config.training.init_from, options.expected_inputs)
        prepared = resolve_auto(minutes_to_steps(prepared, machine, began), machine)
        prepared.batches.check()
        if mix := describe_mix(prepared):
            note(mix)
        for warning in text_size_warnings(prepared):
            note(f"warning: {warning}")
        model = initial_model(prepared, machine, config.training.init_from)
        record = _make_record(prepared, model, inputs, config.machine.precision, options)
        if is_main_process():
            folder = folder if config.output.out else RunFolder.fresh(safe_file_name(record.name))
            stack.enter_context(lock_folder(folder.path))
            folder.refuse_if_taken(files)
            write_record(folder.data_files, {"files": corpus.files, "readers": corpus.readers})
            if corpus.tokenizer:
                corpus.tokenizer.save(folder.vocabulary)
            folder.write_plugin_source(source_files(config))
            write_record(folder.config, record)  # last: this file makes the folder a run
        folder = RunFolder(machine.broadcast(str(folder.path)))
        execute("Training", prepared, machine, model, folder, record, options)
    return Run(folder.path, _registry=config.registry)


@with_gradients
def resume_run(
    folder: RunFolder,
    settings: Overrides,
    registry: Registry,
    options: RunOptions = _DEFAULT_OPTIONS,
) -> Run:
    """Continue the run in `folder` from its last checkpoint, with some `settings` changed."""
    run, changes = Run(folder.path, _registry=registry), parse_overrides(settings, registry)
    with lock_folder(folder.path) if is_main_process() else nullcontext():
        if folder.status() == "diverged":
            raise GptlabError(
                f"{folder.path} diverged, and would again. Retrain with a lower --lr."
            )
        if budget := {key: value for key, value in changes.items() if key in BUDGETS}:
            raise GptlabError(
                "A run's length cannot change, since its learning-rate schedule depends on it. "
                + folder.how_to_train_longer(budget, registry.files)
            )
        if folder.status() == "finished":
            longer = folder.how_to_train_longer({"steps": run.record.steps}, registry.files)
            note(f"{folder.path} has already finished. {longer}")
            return run
        stored = RunSource(str(folder.path), registry)
        config, precision = _resumed_config(stored, changes)
        machine = choose_machine(config)
        prepared = resolve_auto(prepare_run(config, stored.corpus(config.data.data)), machine)
        check_training_fits(config, prepared.cost, stored.vocab_size, machine)
        init_from = None if folder.checkpoint.exists() else config.training.init_from
        inputs = _checked_inputs(prepared, init_from, options.expected_inputs)
        if inputs.get("data paths") != stored.record.inputs.get("data paths"):
            raise GptlabError(
                "This run's sampler or mix tells the --data paths apart, and they now divide the "
                "text in another way. Give --data once for each path that the run began with."
            )
        note_code_changes(stored)
        record = dataclasses.replace(
            stored.record,
            options=prepared.config.settings,
            precision_asked=precision,
            plugins=merge_records(stored.record.plugins, plugins_needed(config)),
        )
        if versioned_dict(record) != versioned_dict(stored.record) and is_main_process():
            write_record(folder.config, record)  # so that the next resume keeps the changes
        if is_main_process():
            folder.write_plugin_source(source_files(config))
        model = initial_model(prepared, machine, init_from)
        with machine.distributed() as machine:
            execute("Resuming", prepared, machine, model, folder, record, options)
    return Run(folder.path, _registry=registry)


def check_same_global_batch(before: Config, after: Config) -> None:
    """Raise if two configs differ in the number of sequences in an optimizer step."""
    sequences = before.training.sequences_per_step
    if after.training.sequences_per_step != sequences:
        raise GptlabError(f"--batch-size times --grad-accum must stay {sequences}.")


def _resumed_config(run: RunSource, changes: Overrides) -> tuple[Config, str]:
    """Return the config for resuming `run` on this machine with the user's `changes`.

    Also return the value of --precision before `auto` or `fastest` is resolved.
    """
    stored = run.config
    if fixed := [flag(key) for key in changes if not stored.registry.options[key].resumable]:
        raise GptlabError(f"A resumed run keeps its {', '.join(fixed)}. Try --init-from instead.")
    device, precision = stored.machine.device, stored.machine.precision
    device_type = run.record.device_type
    asked = run.record.precision_asked
    stored = stored.but(device=changes.get("device", device if is_available(device) else "auto"))
    if resolve_device(stored.machine)[0] != device_type:
        # These settings were chosen for another type of device.
        asked = "auto"
        stored = stored.but(precision=asked, compile=None, threads=None)
    elif precision == "bf16" and "precision" not in changes:  # another card need not support it
        stored = stored.but(precision=asked)
        _, now = resolve_device(stored.machine)
        if now != precision:
            note(f"This {device_type} device only emulates bf16, so the run goes on in {now}.")
    config = stored.but(**changes)
    check_same_global_batch(stored, config)
    return config, changes.get("precision", asked)


def _checked_inputs(
    prepared: PreparedRun, init_from: str | None, expected: Mapping[str, str]
) -> dict[str, str]:
    """Return fingerprints of a run's text, code and weights, and raise if not as `expected`."""
    inputs = {
        name: value for name, value in input_fingerprints(prepared, init_from).items() if value
    }
    for name, value in expected.items():
        if inputs.get(name, value) != value:
            raise GptlabError(
                f"Its {name} changed after the run was planned. Run the command again."
            )
    # Only a study knows that a file with a listener is part of one arm's idea.
    return {k: v for k, v in expected.items() if k.startswith(PLUGIN_INPUT)} | inputs


def _make_record(
    prepared: PreparedRun, model: GPT, inputs: dict[str, str], precision: str, options: RunOptions
) -> RunRecord:
    """Return the content of a new run's config.json."""
    config = prepared.config
    return RunRecord(
        **vars(config.labels),
        options=config.settings | {"out": None},
        steps=prepared.batches.steps,
        cost=CostRecord(**vars(prepared.mean_cost()), kv_bytes_per_token=kv_bytes_per_token(model)),
        data=prepared.corpus.describe(),
        source=f"{core_origin().source}.{MINOR_VERSION}",
        versions=library_versions(),
        plugins=plugins_needed(config),
        inputs=inputs,
        was_checked=options.was_checked,
        overlap=prepared.corpus.overlap,
        init_overlap=init_overlap(config, prepared.corpus),
        task_metric=prepared.task.metric if prepared.task else None,
        precision_asked=precision,
    )
