"""Running the training loop for a run whose folder exists, with its checkpointer and listeners."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import torch

from gptlab.api.fine_tuning import source_loss
from gptlab.api.notices import warn_about_google_drive
from gptlab.checks.automatic import find_leaks, find_trained_leaks, training_leak_caveat
from gptlab.config.resolve import Config
from gptlab.data.tokenizer import Tokenizer
from gptlab.events import Ended, Event, Listener, Started
from gptlab.listeners.files import FolderWriter
from gptlab.listeners.plugin_listener import PluginListener
from gptlab.listeners.probes import Probes
from gptlab.listeners.terminal import Terminal
from gptlab.listeners.wandb import WandbListener, choose_mode
from gptlab.model.cost import describe_size
from gptlab.model.generate import Sampling, stream_text
from gptlab.model.gpt import GPT
from gptlab.plugins.records import changed_plugins, merge_records, plugins_needed, source_files
from gptlab.storage.checkpoint import load_checkpoint
from gptlab.storage.checkpointer import FolderCheckpointer
from gptlab.storage.folder import RunFolder, RunRecord
from gptlab.support.console import is_main_process, note
from gptlab.support.errors import GptlabError, Interrupted
from gptlab.support.files import versioned_dict, write_record
from gptlab.training.loop import Loop
from gptlab.training.machine import Machine, micro_batch_size
from gptlab.training.memory import explain_out_of_memory
from gptlab.training.prepared import PreparedRun
from gptlab.training.progress import Progress
from gptlab.training.step import Trainer


@dataclass(frozen=True)
class RunOptions:
    """What a program that manages many runs, such as a study, can ask of each. No flag sets it."""

    expected_inputs: Mapping[str, str] = field(default_factory=dict)
    """Fingerprints of code, text and weights. The run is refused if its own differ."""
    was_checked: bool = False
    """The caller has already checked the variants for leaks and for compatibility."""
    show_text: bool = True
    """Print how the text begins, and a final sample. Logs that are passed on should not."""
    save_best: bool = True
    """Write best.safetensors even if the only validation is at the last step."""


def execute(
    verb: str,
    prepared: PreparedRun,
    machine: Machine,
    model: GPT,
    folder: RunFolder,
    record: RunRecord,
    options: RunOptions,
) -> None:
    """Train `model` to the end, from the checkpoint in `folder` if there is one.

    `verb` opens the line that announces the run, and `record` is its config.json.
    """
    config, steps = prepared.config, prepared.batches.steps
    # A plugin's constructor may have turned gradients off, for the sake of its teacher.
    with machine.active(), torch.enable_grad(), explain_out_of_memory(config, machine):
        trainer = Trainer(model, config, machine, steps)
        if config.machine.compile and not trainer.is_compiled and is_main_process():
            record = dataclasses.replace(record, options=record.options | {"compile": False})
            write_record(folder.config, record)
        progress = Progress()
        if folder.checkpoint.exists():
            progress = load_checkpoint(folder.checkpoint, trainer)
        elif config.training.init_from:
            progress.source_val_loss = source_loss(prepared, machine)

        listeners, sample = [], None
        if is_main_process():
            folder.rewind(progress.logged.get("step", -1))
            warn_about_google_drive(folder.path, prepared)
            listeners = _listeners(prepared, model, folder, record)
            tokenizer = prepared.corpus.tokenizer
            if tokenizer and (options.show_text or config.registry.listener_hooks):
                sample = partial(_final_sample, model, tokenizer, prepared)
        saves_best = options.save_best or config.training.eval_every != steps
        checkpointer = FolderCheckpointer(folder, trainer, saves_best)
        loop = Loop(prepared, trainer, progress, checkpointer, listeners)

        note(
            f"{verb} {record.name} in {folder.path}: {describe_size(prepared.cost)}, "
            f"steps {progress.step + 1} to {steps}, {_describe(machine, config)}."
        )
        started = Started(folder.path, versioned_dict(record), model, progress.step, steps)
        how_to_resume = f"Continue with:\n  {folder.resume_command(config.registry.files)}"
        try:
            status = loop.run(started, sample)
        except KeyboardInterrupt as interruption:
            raise Interrupted(f"{interruption} {how_to_resume}".lstrip()) from None
        except GptlabError as error:
            raise GptlabError(f"{error}\n{how_to_resume}") from error
        if status == "diverged":
            kept = "The last good checkpoint is kept. " if folder.checkpoint.exists() else ""
            note(f"{kept}Lower --lr.")
        machine.sum([0])  # a barrier: no rank returns before the run's files are written


def _describe(machine: Machine, config: Config) -> str:
    """Return where a run trains, as in "on cuda in bf16"."""
    text = f"on {machine.device.type} in {machine.precision}"
    if machine.ranks > 1:
        text += f" over {machine.ranks} ranks, in batches of {micro_batch_size(config.training)}"
    return text


def _listeners(
    prepared: PreparedRun, model: GPT, folder: RunFolder, record: RunRecord
) -> list[Listener]:
    """Return a run's listeners. Those that add metrics come before those that write them."""
    config = prepared.config
    plugins = [
        PluginListener(listener) for hook in config.registry.listener_hooks for listener in hook()
    ]
    listeners: list[Listener] = []
    if config.training.probe:
        listeners.append(Probes(model, config.training.probe))
    listeners += [plugin.before_builtins for plugin in plugins]
    listeners += [Terminal(), FolderWriter(folder)]
    if choose_mode(config.output.wandb) != "disabled":
        listeners.append(WandbListener(config, record))
    listeners.append(partial(_complete_record, prepared, model, folder, record))
    return listeners + [plugin.after_builtins for plugin in plugins]


def _complete_record(
    prepared: PreparedRun, model: GPT, folder: RunFolder, record: RunRecord, event: Event
) -> None:
    """When a run ends, add any leaks and the modules that its plugins loaded to its config.json.

    Checking before training would alter the run, if a plugin keeps state outside its modules.
    """
    if not (isinstance(event, Ended) and event.summary["status"] in ("finished", "diverged")):
        return
    config = prepared.config
    with_files = [plugin for plugin in plugins_needed(config) if plugin.source]
    record = dataclasses.replace(record, plugins=merge_records(record.plugins, with_files))
    if any(plugin.modules for plugin in record.plugins):
        folder.write_plugin_source(source_files(config))
    report = find_leaks(config)
    leaks = (report and report.variants) or find_trained_leaks(
        config, model, prepared.corpus.train.tokens
    )
    if leaks:
        is_small_too = report and report.variants
        more = "`run-exp check` says more" if is_small_too else "Only the trained model shows it"
        note(
            f"{', '.join(leaks)} lets a token see what it must predict, so this run's loss "
            f"means nothing, and `compare` will give it no verdict. {more}."
        )
    may_leak = bool(report and not (leaks or report.is_certain))
    if may_leak:
        note("The checks cannot tell whether this run leaks. `run-exp check` says why.")
    if report and report.in_training and not leaks:
        note(f"Caveat: {training_leak_caveat(', '.join(report.in_training))}.")
        record = dataclasses.replace(record, training_leaks=report.in_training)
    # A pass says nothing about other code that trained the run before it was resumed.
    stored = (plugin for plugin in record.plugins if plugin.source)
    if leaks or (report and not changed_plugins(stored, config.registry)):
        record = dataclasses.replace(record, leaks=leaks, may_leak=may_leak)
    write_record(folder.config, record)


def _final_sample(model: GPT, tokenizer: Tokenizer, prepared: PreparedRun) -> str:
    """Generate 100 tokens: from nothing, or under --tidy-sample from the training text's end."""
    config, prompt, top_p = prepared.config, "", 1.0
    if config.output.tidy_sample:
        # From nothing, a small model begins in mid-word, and from a token or two it may loop.
        tokens = prepared.corpus.train.tokens
        ending = tokens.read(max(0, len(tokens) - config.model.context // 2), len(tokens))
        text = "".join(tokenizer.stream(ending.tolist()))
        prompt, top_p = text[: text.rfind("\n") + 1] or text, 0.8
    sampling = Sampling(max_tokens=100, top_p=top_p, seed=config.training.seed, stop=False)
    return "".join(stream_text(model, tokenizer, prompt, sampling))
