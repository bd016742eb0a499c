"""Everything that can be settled, or refused, before a run's folder exists."""

import math
from pathlib import Path

from gptlab.checks.device import require_correct_device
from gptlab.config.registry import Registry
from gptlab.config.resolve import Config
from gptlab.config.schema import HUB, STDLIB
from gptlab.data import vocabularies
from gptlab.data.corpus import Corpus
from gptlab.data.token_cache import load_corpus
from gptlab.ingest.hub import pinned, unpinned
from gptlab.model.build import build_meta_model
from gptlab.model.cost import Cost, cost_of
from gptlab.plugins.provenance import code_fingerprints
from gptlab.storage.sources import RunSource, open_source
from gptlab.support.console import format_bytes, format_count, note, truncate
from gptlab.support.errors import GptlabError, short_list
from gptlab.support.files import file_hash, fingerprint
from gptlab.training import memory
from gptlab.training.evaluate import EVAL_SPEEDUP, TRAIN_SAMPLE_TOKENS
from gptlab.training.machine import DTYPES, Machine, emulates_bf16, resolve_device
from gptlab.training.progress import PreparedRun

_COMPILE_PAYS_FROM_FLOPS = {("cuda", precision): 1e16 for precision in DTYPES} | {
    ("cpu", "bf16"): 5e13
}
"""Compiling takes up to a minute. On a CPU it saves a tenth in bf16, and less in fp32."""
_LOADING_SHARE = 0.15
"""What a later seed spends on loading the compiled code, against the first on making it."""
_DRIVE_FOLDERS = {"MyDrive", "My Drive", "Shareddrives", "Shared drives"}
_SMALL_CHECKPOINT = 20e6
"""Twelve hours of these, at six an hour, are a tenth of a free Drive."""


def pin_hub_datasets(config: Config, known: dict[str, str]) -> Config:
    """Data sets on the hub at one commit. `known` has those that are settled, and gains others."""
    names = config.data.data or ()
    known |= {name: pinned(name) for name in names if name.startswith(HUB) and name not in known}
    data = tuple(known.get(name, name) for name in names)
    return config if data == names else config.but(data=data)


def load_run_corpus(config: Config, quietly: bool = False, show_text: bool = True) -> Corpus:
    """A new run's corpus, under the tokenizer of --init-from if there is one."""
    source = config.training.init_from
    start = open_source(source, config.registry) if source else None
    tokenizer = start.tokenizer() if start else None
    corpus = load_corpus(config.data, config.registry, tokenizer)
    is_learnt = corpus.tokenizer and (config.data.tokenizer or "bpe") in vocabularies.LEARNT
    if source and is_learnt and not tokenizer:
        raise GptlabError(
            f"{source} has no tokenizer, and one learnt from this text would not be its own. "
            "Name its --tokenizer, or train on .bin files."
        )
    if not quietly:
        print_corpus_summary(config, corpus, show_text)
        if isinstance(start, RunSource) and _has_changed(start, config, corpus):
            note(
                f"warning: The text or its split has changed since {source} was trained, so the "
                "two runs' losses do not compare, and validation may hold text that it has learnt."
            )
    return corpus


def _has_changed(start: RunSource, config: Config, corpus: Corpus) -> bool:
    then, now = ([*map(unpinned, each.data.data or ())] for each in (start.config, config))
    return then == now and corpus.val.fingerprint != start.record.data.val.fingerprint


def choose_machine(config: Config) -> Machine:
    """Refuses a wrong device or a model that cannot fit, before any time goes into its corpus."""
    machine = Machine.choose(config.machine)
    require_correct_device(machine, config)
    if machine.precision == "bf16" and emulates_bf16(machine.device):
        note("warning: This device only emulates bf16, slowly. --precision auto avoids that.")
    smallest = cost_of(build_meta_model(config, vocab_size=2))
    memory.check_weights_fit(smallest.params, 16, machine.memory_limit())
    return machine


def prepare_run(config: Config, corpus: Corpus) -> PreparedRun:
    _check_enough_text(config, corpus)
    return PreparedRun(config, corpus, cost_of(build_meta_model(config, corpus.vocab_size)))


def resolve_auto(prepared: PreparedRun, machine: Machine) -> PreparedRun:
    """With nothing left to choose: no `auto`, and no default that depends on the data."""
    config, corpus = prepared.config, prepared.corpus
    return prepared.but(
        tokenizer=config.data.tokenizer or ("bpe" if corpus.train.documents else None),
        eval_every=config.training.eval_every or validation_interval(prepared),
        device=machine.device.type if ":" not in config.machine.device else config.machine.device,
        precision=machine.precision,
        threads=machine.threads,
        compile=should_compile(config, prepared.flops),
    )


def should_compile(config: Config, flops: float, seeds: int = 1) -> bool:
    """Unless it is told, only where a run's `flops` at so many `seeds` repay the wait."""
    if config.machine.compile is not None:
        return config.machine.compile
    least = _COMPILE_PAYS_FROM_FLOPS.get(resolve_device(config.machine), math.inf)
    return flops * seeds > least * (1 + _LOADING_SHARE * (seeds - 1))


def _check_enough_text(config: Config, corpus: Corpus) -> None:
    have, need = len(corpus.train.tokens), config.model.context + 1
    if have < need:
        text_bytes = sum(split.bytes or 0 for split in corpus.splits.values())
        in_all = (
            f", or about {format_bytes(text_bytes * need / have)} of text in all" if have else ""
        )
        raise GptlabError(
            f"Too little text: the training split has {have} tokens, and one window of --context "
            f"{need - 1} needs at least {need}{in_all if corpus.train.bytes else ''}.\n"
            "Add text, or lower --context or --vocab-size."
        )
    if corpus.train.documents is None:
        return  # token files bring their own split
    for (name, split), share in zip(
        corpus.splits.items(), config.data.split_fractions() or (), strict=False
    ):
        if share and not split.tokens:
            raise GptlabError(
                f"Too little text: --split {config.data.split} leaves the {name} split empty. "
                f"It needs at least {math.ceil(4 / share)} bytes in all."
            )


def validation_interval(prepared: PreparedRun) -> int:
    """Ten validations, or as few as four when they would cost over a twentieth of training."""
    scored = prepared.validation_tokens + TRAIN_SAMPLE_TOKENS
    affordable = 0.05 * EVAL_SPEEDUP * prepared.tokens / scored
    times = 10 if affordable >= 10 else 5 if affordable >= 5 else 4
    return math.ceil(prepared.sampler.steps / times)


def input_fingerprints(prepared: PreparedRun, init_from: str | None) -> dict[str, str | None]:
    """Fingerprints of all that a run depends on besides its settings and its machine."""
    config = prepared.config
    inputs = {"text": fingerprint(prepared.corpus.describe()), **code_fingerprints(config)}
    if init_from:
        inputs["weights"] = weights_fingerprint(init_from, config.registry)
    return inputs


def weights_fingerprint(source: str, registry: Registry) -> str:
    """Hash the weights of the run or Hugging Face model named by `source`."""
    return fingerprint([file_hash(file) for file in open_source(source, registry).weight_files()])


def print_corpus_summary(config: Config, corpus: Corpus, show_text: bool) -> None:
    if config.data.data == (STDLIB,):
        note("No --data: training on this Python's standard-library source.")
    splits = [
        f"{format_count(len(s.tokens))} {name}" for name, s in corpus.splits.items() if s.tokens
    ]
    documents = f"{number:,} document{'s' * (number > 1)}, " if (number := corpus.documents) else ""
    note(
        f"Data {corpus.fingerprint}: {documents}{', '.join(splits)} tokens, "
        f"vocabulary {corpus.vocab_size:,}."
    )
    if show_text:
        for opening in corpus.openings("train", 1):
            note(f"It begins: {truncate(' '.join(opening.split()))}")
    print_corpus_warnings(corpus)


def print_corpus_warnings(corpus: Corpus) -> None:
    if corpus.skipped:
        note(f"Skipped {len(corpus.skipped)}: {short_list(corpus.skipped, 8)}.")
    for text in [*corpus.notes, *(f"warning: {text}" for text in corpus.warnings)]:
        note(text)


def suggest_compact_vocabulary(config: Config, corpus: Corpus, cost: Cost) -> None:
    used = corpus.train.distinct_tokens
    if used is None or config.training.init_from or config.data.compact_vocab:
        return
    if vocabularies.tokenizer_name(config.data) in (*vocabularies.LEARNT, "byte"):
        return
    tables = 1 if config.model.tie_embeddings else 2
    share = tables * (corpus.vocab_size - used) * config.model.width / cost.params
    if share > 0.25:
        note(
            f"The text uses {used:,} of {corpus.vocab_size:,} tokens. --compact-vocab would "
            f"remove about {share:.0%} of the parameters."
        )


def warn_about_google_drive(folder: Path, run: PreparedRun) -> None:
    """Emptying the old file first would spare the Trash, but could leave no checkpoint at all."""
    checkpoint = 12 * run.cost.params  # the weights, and AdamW's two moments
    if _DRIVE_FOLDERS & {*folder.resolve().parts} and checkpoint > _SMALL_CHECKPOINT:
        note(
            f"warning: {folder} is on Google Drive, whose Trash may keep each checkpoint that is "
            f"replaced and count it against your quota: about {format_bytes(checkpoint)} for each "
            f"--checkpoint-every {run.config.training.checkpoint_every}. Empty the Trash as the "
            "run goes, or save less often."
        )
