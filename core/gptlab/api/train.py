"""Starting and resuming a run: its folder, its model and its listeners, around the loop."""

import copy
import dataclasses
import functools
import os
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from typing import Any

from gptlab.api.prepare import (
    choose_machine,
    corpus_for,
    inputs_of,
    is_only_scored,
    prepare_run,
    settle,
    with_pinned_data,
)
from gptlab.api.run import Run
from gptlab.api.settings import configure
from gptlab.api.telling import compare_with_start, suggest_compact_vocabulary, warn_of_drive
from gptlab.api.timing import with_steps
from gptlab.checks.screening import leaks_of, require_fit
from gptlab.config.layers import Config, Layer, parse_layer
from gptlab.config.options import flag
from gptlab.config.schema import BUDGETS
from gptlab.config.variants import NamedSettings, Registry
from gptlab.events import Ended, Started
from gptlab.listeners.files import FolderWriter
from gptlab.listeners.outside import Outsider
from gptlab.listeners.probing import Probes
from gptlab.listeners.terminal import Terminal
from gptlab.listeners.wandb import WandbListener, choose_mode
from gptlab.model.build import build_model
from gptlab.model.cost import kv_bytes_per_token
from gptlab.model.gpt import GPT
from gptlab.model.transfer import copy_weights
from gptlab.plugins.load import Plugin, as_plugins, load_registry
from gptlab.plugins.provenance import core_origin, library_versions, plugins_needed
from gptlab.storage.checkpoint import load_checkpoint
from gptlab.storage.folder import CostRecord, RunFolder, RunRecord
from gptlab.storage.sources import RunSource, load_model, open_source
from gptlab.support.console import count, is_leader, note
from gptlab.support.errors import GptlabError, Interrupted
from gptlab.support.files import as_stored, exclusive, file_name, write_record
from gptlab.training.loop import Loop
from gptlab.training.machine import Machine, is_available, largest_batch, target
from gptlab.training.memory import check_training_fits, explaining_exhaustion
from gptlab.training.progress import Prepared, Progress
from gptlab.training.step import Updater

Fit = Callable[[Config, Machine], Config]


class Experiment(NamedSettings):
    """Settings are spelt like the flags, with underscores: `Experiment("mine", pos="rope")`."""

    _fit: Fit | None = None
    """Chooses settings that were left open, from the text and the machine."""

    def __init__(self, name: str, /, *, plugins: Iterable[Plugin] = (), **settings: Any) -> None:
        self.name = name
        self.plugins = as_plugins(plugins)
        self._layers = (settings,)

    def but(self, name: str, /, *, plugins: Iterable[Plugin] = (), **settings: Any) -> "Experiment":
        """A new experiment: this one with some changes."""
        changed = copy.copy(self)
        changed.name = name
        changed.plugins = self.plugins + as_plugins(plugins)
        changed._layers = (*self._layers, settings)
        return changed

    def run(self, *, plugins: Iterable[Plugin] = (), **settings: Any) -> Run:
        """Train it, with `settings` in the place of flags."""
        registry = load_registry(self.plugins + as_plugins(plugins))
        return start_run(configure(self.name, self._layers, [settings], registry), fit=self._fit)

    def __repr__(self) -> str:
        settings = {key: value for layer in self._layers for key, value in layer.items()}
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


def start_run(config: Config, expected: Layer | None = None, fit: Fit | None = None) -> Run:
    """`expected` are the inputs that a study has named this run for."""
    began = time.monotonic()
    folder, files = RunFolder(config.output.out or ""), config.registry.files
    if is_leader():
        if config.output.out:
            folder.refuse_if_taken(files)
            if str(folder.path.absolute()) in (config.data.data or ()):
                raise GptlabError(
                    "--out and --data are one folder, so the run would read its own files."
                )
        choose_mode(config.output.wandb)
    with choose_machine(config).joined() as machine, ExitStack() as stack:
        config = with_pinned_data(config, {})
        config = fit(config, machine) if fit else config
        if not config.labels.study:  # which has screened its arms
            require_fit(config)
        prepared = prepare_run(config, corpus := corpus_for(config))
        check_training_fits(config, prepared.cost.params, corpus.vocab_size, machine)
        suggest_compact_vocabulary(config, corpus, prepared.cost)
        inputs = _checked_inputs(prepared, config.training.init_from, expected)
        prepared = settle(with_steps(prepared, machine, began), machine)
        model = _initial_model(prepared, machine, config.training.init_from)
        record = _record(prepared, model, inputs, config.machine.precision)
        if is_leader():
            folder = folder if config.output.out else RunFolder.fresh(file_name(record.name))
            stack.enter_context(exclusive(folder.path))
            folder.refuse_if_taken(files)
            write_record(folder.data_files, {"files": corpus.files, "readers": corpus.readers})
            if corpus.tokenizer:
                corpus.tokenizer.save(folder.vocabulary)
            write_record(folder.config, record)  # last: this file makes the folder a run
        folder = RunFolder(machine.share(str(folder.path)))
        _train("Training", prepared, machine, model, folder, record)
    return Run(folder.path, _registry=config.registry)


def resume_run(
    folder: RunFolder, settings: Layer, registry: Registry, expected: Layer | None = None
) -> Run:
    run, changes = Run(folder.path, _registry=registry), parse_layer(settings, registry)
    with exclusive(folder.path) if is_leader() else nullcontext():
        if folder.status() == "diverged":
            raise GptlabError(
                f"{folder.path} diverged, and would again. Retrain with a lower --lr."
            )
        if budget := {key: value for key, value in changes.items() if key in BUDGETS}:
            raise GptlabError(
                "A run keeps the length that its rate was scheduled for. "
                + folder.how_to_train_longer(budget, registry.files)
            )
        if folder.status() == "finished":
            longer = folder.how_to_train_longer({"steps": run.record.steps}, registry.files)
            note(f"{folder.path} has already finished. {longer}")
            return run
        stored = RunSource(str(folder.path), registry)
        config, precision = _resumed_config(stored, changes)
        machine = choose_machine(config)
        prepared = settle(prepare_run(config, stored.corpus(config.data.data)), machine)
        check_training_fits(config, prepared.cost.params, stored.vocab_size, machine)
        init_from = None if folder.checkpoint.exists() else config.training.init_from
        _checked_inputs(prepared, init_from, expected)
        for name in {p.name for p in plugins_needed(config) if p not in stored.record.plugins}:
            note(f"{name} is not the code that began this run, so results may differ.")
        options = prepared.config.settings
        record = dataclasses.replace(stored.record, options=options, precision_asked=precision)
        if as_stored(record) != as_stored(stored.record) and is_leader():
            write_record(folder.config, record)  # so that the next resume keeps the changes
        model = _initial_model(prepared, machine, init_from)
        with machine.joined() as machine:
            _train("Resuming", prepared, machine, model, folder, record)
    return Run(folder.path, _registry=registry)


def check_same_updates(before: Config, after: Config) -> None:
    if after.training.windows_per_update != (windows := before.training.windows_per_update):
        raise GptlabError(f"--batch-size times --grad-accum must stay {windows}.")


def _resumed_config(run: RunSource, changes: Layer) -> tuple[Config, str]:
    """With the precision that the user has asked for, which the run need not have settled on."""
    stored = run.config
    if fixed := [flag(key) for key in changes if not stored.registry.options[key].resumable]:
        raise GptlabError(f"A resumed run keeps its {', '.join(fixed)}. Try --init-from instead.")
    device, precision = stored.machine.device, stored.machine.precision
    kind = run.record.device_type
    asked = run.record.precision_asked or ("auto" if kind == "cuda" else precision)
    stored = stored.but(device=changes.get("device", device if is_available(device) else "auto"))
    if target(stored.machine)[0] != kind:  # they were chosen for the other
        stored = stored.but(precision=(asked := "auto"), compile=None, threads=None)
    elif precision == "bf16" and "precision" not in changes:  # another card need not have it
        stored = stored.but(precision=asked)
        if (now := target(stored.machine)[1]) != precision:
            note(f"This {kind} device only emulates bf16, so the run goes on in {now}.")
    config = stored.but(**changes)
    check_same_updates(stored, config)
    return config, changes.get("precision", asked)


def _checked_inputs(
    prepared: Prepared, init_from: str | None, expected: Layer | None
) -> dict[str, str]:
    inputs = {name: value for name, value in inputs_of(prepared, init_from).items() if value}
    for name, value in (expected or {}).items():
        if inputs.get(name, value) != value:
            raise GptlabError(f"Its {name} changed while the study ran. Run the study again.")
    return inputs


def _record_leaks(config: Config, folder: RunFolder, record: RunRecord, event: object) -> None:
    """After training, which screening would alter if a plugin keeps state outside its modules."""
    if not (isinstance(event, Ended) and event.summary["status"] in ("finished", "diverged")):
        return
    leaks = leaks_of(config)
    if leaks:
        note(
            f"{', '.join(leaks)} lets a token see what it must predict, so this run's loss "
            "means nothing, and `compare` will give it no verdict. `run-exp check` says more."
        )
    # A pass says nothing of other code that trained the run before a resume.
    if leaks or plugins_needed(config) == record.plugins:
        write_record(folder.config, dataclasses.replace(record, leaks=leaks))


def _initial_model(prepared: Prepared, machine: Machine, init_from: str | None) -> GPT:
    config = prepared.config
    with explaining_exhaustion(config, machine):
        model = build_model(config, prepared.corpus.vocab_size)
        if init_from:
            copy_weights(load_model(start := open_source(init_from, config.registry)), model)
            if isinstance(start, RunSource):
                compare_with_start(prepared, start.record)
        return model.to(machine.device)


def _record(prepared: Prepared, model: GPT, inputs: dict[str, str], precision: str) -> RunRecord:
    config = prepared.config
    return RunRecord(
        **vars(config.labels),
        options=config.settings | {"out": None},
        steps=prepared.windows.steps,
        cost=CostRecord(**vars(prepared.cost), kv_bytes_per_token=kv_bytes_per_token(model)),
        data=prepared.corpus.describe(),
        source=str(core_origin().source),
        versions=library_versions(),
        plugins=plugins_needed(config),
        inputs=inputs,
        overlap=prepared.corpus.overlap,
        precision_asked=precision,
    )


def _train(
    verb: str,
    prepared: Prepared,
    machine: Machine,
    model: GPT,
    folder: RunFolder,
    record: RunRecord,
) -> None:
    config, steps = prepared.config, prepared.windows.steps
    go_on = f"Continue with:\n  {folder.resume_command(config.registry.files)}"
    with machine.active(), explaining_exhaustion(config, machine):
        updater, saved = Updater(model, config, machine), folder.checkpoint
        if config.machine.compile and not updater.is_compiled and is_leader():
            record = dataclasses.replace(record, options=record.options | {"compile": False})
            write_record(folder.config, record)
        progress = load_checkpoint(saved, updater) if saved.exists() else Progress()
        loop = Loop(prepared, updater, progress)
        loop.samples = not record.study or bool(config.registry.listener_hooks)
        if is_leader():
            validates_once = config.training.eval_every == steps
            folder.rewind(progress.logged.get("step", 0))
            warn_of_drive(folder.path, prepared)
            plugins = [Outsider(each) for hook in config.registry.listener_hooks for each in hook()]
            logs_to_wandb = choose_mode(config.output.wandb) != "disabled"
            loop.listeners = [
                *([Probes(model, config.training.probe)] if config.training.probe else []),
                *(plugin.first for plugin in plugins),
                Terminal(),
                FolderWriter(
                    folder, updater, keeps_best=not (is_only_scored(config) and validates_once)
                ),
                *([WandbListener(config, record)] if logs_to_wandb else []),
                functools.partial(_record_leaks, config, folder, record),
                *(plugin.last for plugin in plugins),
            ]
        each = largest_batch(config.training)
        ranks = f" over {machine.ranks} ranks, in batches of {each}" if machine.ranks > 1 else ""
        note(
            f"{verb} {record.name} in {folder.path}: {count(prepared.cost.params)} parameters, "
            f"steps {progress.step + 1} to {steps}, "
            f"on {machine.device.type} in {machine.precision}{ranks}."
        )
        try:
            status = loop.run(Started(folder.path, as_stored(record), model, progress.step, steps))
        except KeyboardInterrupt as interruption:
            raise Interrupted(f"{interruption} {go_on}".lstrip()) from None
        except GptlabError as error:
            raise GptlabError(f"{error}\n{go_on}") from error
        if status == "diverged":
            note(f"{'The last good checkpoint is kept. ' if saved.exists() else ''}Lower --lr.")
        machine.sum([0])  # no rank returns before the run's files are written
