"""The steps before a run's folder exists: loading its corpus, and checking its settings."""

import math
from collections.abc import Collection

from gptlab.api.contamination import init_overlap
from gptlab.api.fine_tuning import conversion_fingerprint
from gptlab.api.notices import print_corpus_summary
from gptlab.checks.automatic import check_variants_on_device
from gptlab.checks.device import require_correct_device
from gptlab.config.registry import Registry
from gptlab.config.resolve import Config
from gptlab.config.schema import HUB
from gptlab.data import vocabularies
from gptlab.data.corpus import Corpus
from gptlab.data.notices import MUCH_OVERLAP
from gptlab.data.sampled_batches import is_sampled
from gptlab.data.task_batches import TaskData
from gptlab.ingest.hub import pinned, unpinned
from gptlab.ingest.hub_configs import check_one_corpus
from gptlab.model.build import build_meta_model, kept_weights
from gptlab.model.cost import cost_of
from gptlab.plugins.provenance import KEPT_WEIGHTS_INPUT, code_fingerprints
from gptlab.storage.migrations import load_as_before
from gptlab.storage.sources import RunSource, no_tokenizer_error, note_code_changes, open_source
from gptlab.support.console import format_bytes, note
from gptlab.support.errors import GptlabError, short_list
from gptlab.support.files import file_hash, fingerprint
from gptlab.training import memory
from gptlab.training.evaluate import EVAL_SPEEDUP
from gptlab.training.machine import DTYPES, Machine, emulates_bf16, resolve_device
from gptlab.training.prepared import PreparedRun

_COMPILE_PAYS_FROM_FLOPS = {("cuda", precision): 1e16 for precision in DTYPES} | {
    ("cpu", "bf16"): 5e13
}
"""Compiling takes up to a minute. On a CPU it saves a tenth in bf16, and less in fp32."""
_CACHED_COMPILE_FRACTION = 0.15
"""The time that a later seed takes to load compiled code, as a fraction of compiling it."""
_TASK_VALIDATIONS = 20
"""Enough to see at which step a task is learnt."""


def pin_hub_datasets(config: Config, known: dict[str, str]) -> Config:
    """Return `config` with each Hugging Face dataset's name pinned to a commit.

    `known` maps names to pinned names. It is updated in place, so that several runs agree.
    """
    names = config.data.data or ()
    for name in names:
        if name.startswith(HUB) and name not in known:
            check_one_corpus(name, config.registry)  # which lets a pinned name pass
            known[name] = pinned(name)
    data = tuple(known.get(name, name) for name in names)
    return config if data == names else config.but(data=data)


def load_run_corpus(
    config: Config,
    quietly: bool = False,
    show_text: bool = True,
    earlier_texts: Collection[str | None] = (),
) -> Corpus:
    """Load and tokenize a new run's text, with the tokenizer of --init-from if it has one.

    Print a summary unless `quietly`. With `show_text`, the summary quotes the text's first line.
    `earlier_texts` are the fingerprints of the text that a study's other runs were trained on.
    """
    if config.data.task:
        return TaskData(config).corpus()
    init_from = config.training.init_from
    source = open_source(init_from, config.registry) if init_from else None
    tokenizer = source.tokenizer() if source else None
    if source and source.config.data.task:
        raise no_tokenizer_error(source)
    corpus = load_as_before(config.data, config.registry, tokenizer, earlier_texts)
    is_learnt = corpus.tokenizer and (config.data.tokenizer or "bpe") in vocabularies.LEARNT
    if init_from and is_learnt and not tokenizer:
        raise GptlabError(
            f"{init_from} has no tokenizer, and one trained on this text would give other ids. "
            "Name its --tokenizer, or train on .bin files."
        )
    if not quietly:
        print_corpus_summary(config, corpus, show_text)
        if source:
            note_code_changes(source)
        if (overlap := init_overlap(config, corpus) or 0) >= MUCH_OVERLAP:
            note(
                f"warning: {init_from or 'A model that a plugin loads'} was trained on "
                f"{overlap:.0%} of this validation text, so its loss rewards memorising."
            )
        if isinstance(source, RunSource) and _validation_text_changed(source, config, corpus):
            note(
                f"warning: The text or its split has changed since {init_from} was trained. The "
                "two runs' losses are not comparable, and the validation split may hold text that "
                "the model was trained on."
            )
    return corpus


def _validation_text_changed(source: RunSource, config: Config, corpus: Corpus) -> bool:
    """Return whether `config` names the data of the run `source`, but its val split differs."""
    before = [unpinned(name) for name in source.config.data.data or ()]
    now = [unpinned(name) for name in config.data.data or ()]
    return before == now and corpus.val.fingerprint != source.record.data.val.fingerprint


def choose_machine(config: Config) -> Machine:
    """Choose a run's device and precision. Raise if it miscomputes or the model cannot fit."""
    machine = Machine.choose(config.machine)
    require_correct_device(machine, config)
    if machine.precision == "bf16" and emulates_bf16(machine.device):
        note("warning: This device only emulates bf16, slowly. --precision auto avoids that.")
    memory.check_model_fits(cost_of(build_meta_model(config)), machine.memory_limit())
    check_variants_on_device(config, machine)
    return machine


def prepare_run(config: Config, corpus: Corpus) -> PreparedRun:
    """Bundle a config with its corpus and its model's cost, and raise if the text is too short."""
    if config.data.task:  # whose sequences depend on the context
        corpus = TaskData(config).corpus()
    _check_enough_text(config, corpus)
    config = config.with_vocabulary(corpus.vocab_size, corpus.end_of_text)
    return PreparedRun(config, corpus, cost_of(build_meta_model(config, corpus.vocab_size)))


def resolve_auto(prepared: PreparedRun, machine: Machine) -> PreparedRun:
    """Replace `auto` and the defaults that depend on the data or the machine with fixed values."""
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
    """Return whether to use torch.compile for `seeds` runs of `flops` each.

    --compile decides if it is given. Otherwise the time saved must exceed the time to compile.
    """
    if config.machine.compile is not None:
        return config.machine.compile
    min_flops = _COMPILE_PAYS_FROM_FLOPS.get(resolve_device(config.machine), math.inf)
    return flops * seeds > min_flops * (1 + _CACHED_COMPILE_FRACTION * (seeds - 1))


def _check_enough_text(config: Config, corpus: Corpus) -> None:
    """Raise if the training split is shorter than one sequence, or --split leaves a split empty."""
    have, need = len(corpus.train.tokens), config.model.context + 1
    if have < need:
        text_bytes = sum(split.bytes or 0 for split in corpus.splits.values())
        in_all = (
            f", or about {format_bytes(text_bytes * need / have)} of text in all" if have else ""
        )
        raise GptlabError(
            f"Too little text: the training split has {have} tokens, and one sequence of "
            f"--context {need - 1} needs at least {need}{in_all if corpus.train.bytes else ''}.\n"
            "Add text, or lower --context or --vocab-size."
        )
    if corpus.train.documents is None:
        return  # token files bring their own split
    fractions = config.data.split_fractions() or ()
    for (name, split), fraction in zip(corpus.splits.items(), fractions, strict=False):
        if fraction and not split.tokens:
            if config.data.dedupe and corpus.skipped:
                raise GptlabError(
                    f"--split {config.data.split} asks for a {name} split, but after --dedupe it "
                    f"has no text. Skipped: {short_list(corpus.skipped)}.\nGive that split text of "
                    "its own, or drop --split."
                )
            raise GptlabError(
                f"Too little text: --split {config.data.split} leaves the {name} split empty. "
                f"It needs at least {math.ceil(4 / fraction)} bytes in all."
            )


def validation_interval(prepared: PreparedRun) -> int:
    """Return the default number of steps between validations.

    A run validates ten times, or as few as four if that would take over 5% of its time.
    """
    if prepared.task:
        return math.ceil(prepared.batches.steps / _TASK_VALIDATIONS)
    affordable = 0.05 * EVAL_SPEEDUP * prepared.tokens / prepared.validation_tokens
    times = 10 if affordable >= 10 else 5 if affordable >= 5 else 4
    return math.ceil(prepared.batches.steps / times)


def input_fingerprints(prepared: PreparedRun, init_from: str | None) -> dict[str, str | None]:
    """Return fingerprints of a run's text, its code and the weights that it starts from."""
    config = prepared.config
    inputs = {**text_fingerprints(prepared), **code_fingerprints(config)}
    inputs |= kept_weights_fingerprint(prepared)
    if init_from:
        inputs["weights"] = weights_fingerprint(init_from, config.registry)
        inputs |= conversion_fingerprint(prepared, init_from)
    return inputs


def kept_weights_fingerprint(prepared: PreparedRun, quietly: bool = False) -> dict[str, str]:
    """Return a fingerprint of the weights that a run's plugins freeze or load, if there are any."""
    kept = kept_weights(prepared.config, prepared.corpus.vocab_size)
    if not kept:
        return {}
    if not quietly:
        names = short_list(path.rstrip(".") for path, _ in kept)
        note(f"Frozen or loaded by a plugin, so not initialised: {names}.")
    return {KEPT_WEIGHTS_INPUT: fingerprint([(key, each.checksum) for key, each in kept.items()])}


def text_fingerprints(prepared: PreparedRun) -> dict[str, str]:
    """Return a fingerprint of a run's text, and if a sampler can see them, of its paths' sizes."""
    inputs = {"text": fingerprint(prepared.corpus.describe())}
    if is_sampled(prepared.config):
        inputs["data paths"] = fingerprint([*filter(None, prepared.corpus.tokens_by_path["train"])])
    return inputs


def weights_fingerprint(source: str, registry: Registry) -> str:
    """Hash the weights of the run or Hugging Face model named by `source`."""
    return fingerprint([file_hash(file) for file in open_source(source, registry).weight_files()])
