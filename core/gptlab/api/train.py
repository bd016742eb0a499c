"""Starting and resuming a run: the folder, the model and the listeners around the loop."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

from gptlab.api.prepare import Setup, describe_data, prepare, suggest_compact_vocabulary
from gptlab.api.request import Request
from gptlab.api.run import Run
from gptlab.api.trained import stream_text
from gptlab.config.diff import file_name
from gptlab.config.options import flag, options_of
from gptlab.config.resolve import parse_layer
from gptlab.config.schema import Config, MachineConfig, OutputConfig
from gptlab.config.variants import Registry
from gptlab.events import Ended, Listener, Sampled, Started
from gptlab.listeners.terminal import Terminal
from gptlab.listeners.wandb import WandbListener, choose_mode
from gptlab.model.build import build_model
from gptlab.model.cost import kv_bytes_per_token
from gptlab.model.generate import Sampling
from gptlab.model.gpt import GPT
from gptlab.plugins.load import Plugin, load_registry
from gptlab.plugins.provenance import core_fingerprint, library_versions, plugins_needed
from gptlab.storage.checkpoint import save_weights
from gptlab.storage.fine_tuning import copy_weights, corpus_for
from gptlab.storage.folder import RunFolder
from gptlab.storage.sources import open_stored, own_corpus
from gptlab.support.console import count, is_leader, note
from gptlab.support.errors import GptlabError, Interrupted
from gptlab.support.files import exclusive, write_record
from gptlab.training import memory
from gptlab.training.loop import DivergedError, Loop
from gptlab.training.machine import World, is_available, joined, target
from gptlab.training.signals import stop_requests
from gptlab.training.step import Trainer

RESUMABLE = [option.key for group in (MachineConfig, OutputConfig) for option in options_of(group)]
RESUMABLE.remove("out")
RESUMABLE += ["data", "batch_size", "grad_accum", "checkpoint_every"]
"""What a resume may change, since none of it alters what is learnt beyond rounding."""


def start_run(request: Request, registry: Registry) -> Run:
    config, leads = request.config, is_leader()
    folder = RunFolder(config.output.out or "")
    if leads and config.output.out:
        folder.refuse_if_taken(registry.files)
        if str(folder.path.absolute()) in (config.data.data or ()):
            raise GptlabError(
                "--out and --data are one folder, so the run would read its own files."
            )
    if leads:
        choose_mode(config.output.wandb)
    setup = prepare(config, registry, lambda: corpus_for(config, registry))
    describe_data(setup.config, setup.corpus)
    suggest_compact_vocabulary(setup.config, setup.corpus, setup.cost)
    model = _initial_model(setup)
    record = _record(request, setup, model)
    with joined(setup.machine.device) as world, contextlib.ExitStack() as stack:
        if leads:
            folder = folder if config.output.out else RunFolder.fresh(file_name(request.name))
            stack.enter_context(exclusive(folder.path))
            folder.refuse_if_taken(registry.files)
            write_record(folder.data_files, {"files": setup.corpus.files})
            if setup.corpus.tokenizer:
                setup.corpus.tokenizer.save(folder.vocabulary)
            write_record(folder.config, record)  # last: this file makes the folder a run
        folder = RunFolder(world.share(folder.path))
        _train(setup, model, folder, record, world, resumes=False)
    return Run(folder.path, _registry=registry)


def resume(
    folder: str | os.PathLike[str], *, plugins: Iterable[Plugin] = (), **settings: Any
) -> Run:
    """Continue a run from its last checkpoint. `settings` may name moved data or another device."""
    return resume_run(RunFolder(folder), settings, load_registry(plugins))


def resume_run(folder: RunFolder, settings: Mapping[str, Any], registry: Registry) -> Run:
    record = folder.read_config()
    with exclusive(folder.path) if is_leader() else contextlib.nullcontext():
        status = folder.status()
        if status == "diverged":
            raise GptlabError(
                f"{folder.path} diverged, and would again. Retrain with a lower --lr."
            )
        if status == "finished":
            note(f"{folder.path} has already finished.")
            return Run(folder.path, _registry=registry)
        stored = open_stored(str(folder.path), registry)
        config = _resumed_config(stored.config, parse_layer(settings, registry))
        setup = prepare(
            config, registry, lambda: own_corpus(folder, config.data, stored.tokenizer())
        )
        now = plugins_needed(registry, config.settings())
        for plugin in (plugin for plugin in now if plugin not in record["plugins"]):
            note(f"{plugin['name']} is not the code that began this run, so results may differ.")
        if setup.config != stored.config and is_leader():
            record["options"] = setup.config.settings()  # so that the next resume keeps them
            write_record(folder.config, record)
        model = _initial_model(setup, inherits=not folder.checkpoint.exists())
        with joined(setup.machine.device) as world:
            _train(setup, model, folder, record, world, resumes=True)
    return Run(folder.path, _registry=registry)


def _resumed_config(stored: Config, changes: Mapping[str, Any]) -> Config:
    if fixed := [flag(key) for key in changes if key not in RESUMABLE]:
        raise GptlabError(f"A resumed run keeps its {', '.join(fixed)}. Try --init-from instead.")
    was, wanted = stored.machine.device, changes.get("device", stored.machine.device)
    if "device" not in changes and not is_available(was):
        wanted = "auto"
    stored = stored.but(device=wanted)
    if target(stored.machine)[0] != was.partition(":")[0]:
        stored = stored.but(precision="auto", compile=None, threads=None)  # chosen for the other
    config = stored.but(**changes)
    if config.training.windows_per_update != stored.training.windows_per_update:
        raise GptlabError(
            f"--batch-size times --grad-accum must stay {stored.training.windows_per_update}."
        )
    return config


def _initial_model(setup: Setup, inherits: bool = True) -> GPT:
    with memory.explaining_exhaustion(setup.config, setup.machine):
        model = build_model(setup.config, setup.registry, setup.corpus.vocab_size)
        if inherits and setup.config.training.init_from:
            copy_weights(model, setup.config, setup.registry)
        return model.to(setup.machine.device)


def _record(request: Request, setup: Setup, model: GPT) -> dict[str, Any]:
    settings = setup.config.settings() | {"out": None}
    return {key: value for key, value in vars(request).items() if key != "config"} | {
        "options": settings,
        "steps": setup.windows.steps,
        "cost": dataclasses.asdict(setup.cost) | {"kv_bytes_per_token": kv_bytes_per_token(model)},
        "data": setup.corpus.describe(),
        "source": core_fingerprint(),
        "versions": library_versions(),
        "plugins": plugins_needed(setup.registry, settings),
    }


def _listeners(setup: Setup, folder: RunFolder) -> list[Listener]:
    listeners: list[Listener] = [Terminal(), folder]
    if choose_mode(setup.config.output.wandb) != "disabled":
        listeners.append(WandbListener(setup.config))
    return listeners + [listener for hook in setup.registry.listener_hooks for listener in hook()]


def _train(
    setup: Setup,
    model: GPT,
    folder: RunFolder,
    record: Mapping[str, Any],
    world: World,
    resumes: bool,
) -> None:
    config, machine, steps = setup.config, setup.machine, setup.windows.steps
    go_on = f"Continue with:\n  {folder.resume_command(setup.registry.files)}"
    with machine.active(), memory.explaining_exhaustion(config, machine), stop_requests() as stop:
        loop = Loop(setup, Trainer(model, config, setup.registry, machine, world), folder, stop)
        progress = loop.progress
        if world.leads:
            folder.rewind(progress.logged.get("step", 0))
            loop.listeners = _listeners(setup, folder)
        ranks = f" over {world.size} ranks" if world.size > 1 else ""
        note(
            f"{'Resuming' if resumes else 'Training'} {record['name']} in {folder.path}: "
            f"{count(setup.cost.params)} parameters, steps {progress.step + 1} to {steps}, "
            f"on {machine.device.type} in {machine.precision}{ranks}."
        )
        status = "failed"
        try:
            loop.emit(Started(folder.path, record, model, progress.step, steps))
            loop.run()
            if world.leads:
                save_weights(folder.last, model, steps)
                _sample(loop)
            status = "finished"
        except DivergedError:
            status = "diverged"
            kept = " The last good checkpoint is kept." if folder.checkpoint.exists() else ""
            note(f"The run diverged: its loss or weights are NaN or infinite.{kept} Lower --lr.")
        except KeyboardInterrupt as interruption:
            status = "interrupted"
            saved = (
                f"Saved at step {progress.step}. " if isinstance(interruption, Interrupted) else ""
            )
            raise Interrupted(saved + go_on) from None
        except GptlabError as error:
            raise GptlabError(f"{error}\n{go_on}") from error
        finally:
            _end(loop, status)
        if status == "finished" and world.leads:
            folder.checkpoint.unlink(missing_ok=True)
        world.sum([0])  # no rank returns before the summary is written


def _sample(loop: Loop) -> None:
    if tokenizer := loop.setup.corpus.tokenizer:
        sampling = Sampling(max_tokens=100, seed=loop.training.seed, stop=False)
        with loop.setup.machine.autocast():
            text = "".join(stream_text(loop.trainer.model, tokenizer, "", sampling))
        loop.emit(Sampled(loop.progress.step, text))


def _end(loop: Loop, status: str) -> None:
    """Every listener hears of the end, and a full disk does not hide why the run failed."""
    event, errors = Ended(loop.summary(status)), []
    for listener in loop.listeners:
        try:
            listener(event)
        except GptlabError as error:
            errors.append(error)
    if errors and status != "failed":
        raise errors[0]
