"""Everything that can be settled, or refused, before a run's folder exists."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from gptlab.config.schema import STDLIB, Config
from gptlab.config.variants import Registry
from gptlab.data import vocabularies
from gptlab.data.batches import Windows
from gptlab.data.corpus import Corpus
from gptlab.model.build import outline
from gptlab.model.cost import Cost, cost_of
from gptlab.support.console import count, note, size
from gptlab.support.errors import GptlabError, some
from gptlab.training import memory
from gptlab.training.machine import Machine

TRAIN_SAMPLE_TOKENS = 8192
"""How much of the training split is scored, with dropout off, at each validation."""
_COMPILE_PAYS_FROM_FLOPS = 1e16


@dataclass(frozen=True)
class Setup:
    config: Config
    """With nothing left to choose: no `auto`, and no default that depends on the data."""
    registry: Registry
    machine: Machine
    corpus: Corpus
    windows: Windows
    cost: Cost


def prepare(config: Config, registry: Registry, get_corpus: Callable[[], Corpus]) -> Setup:
    """The model is checked first, since preparing a corpus can take a while."""
    machine = Machine.choose(config.machine)
    smallest = cost_of(outline(config, registry, vocab_size=2))
    memory.check_weights_fit(smallest.params, 16, machine.memory_limit())

    corpus = get_corpus()
    check_enough_text(config, corpus)
    cost = cost_of(outline(config, registry, corpus.vocab_size))
    memory.check_training_fits(config, registry, cost.params, corpus.vocab_size, machine)

    windows = Windows.plan(config, len(corpus.train.tokens))
    flops = cost.flops_per_token * windows.tokens_seen(windows.steps)
    settled = config.but(
        tokenizer=config.data.tokenizer or ("bpe" if corpus.train.documents else None),
        stride=windows.stride,
        eval_every=config.training.eval_every or _validation_interval(config, corpus, windows),
        device=machine.device.type if ":" not in config.machine.device else config.machine.device,
        precision=machine.precision,
        threads=machine.threads,
        compile=compiles(config, machine, flops),
    )
    return Setup(settled, registry, machine, corpus, windows, cost)


def compiles(config: Config, machine: Machine, flops: float) -> bool:
    """Compiling takes up to a minute, and makes small models on a CPU no faster."""
    pays = machine.device.type == "cuda" and flops > _COMPILE_PAYS_FROM_FLOPS
    return pays if config.machine.compile is None else config.machine.compile


def check_enough_text(config: Config, corpus: Corpus) -> None:
    have, need = len(corpus.train.tokens), config.model.context + 1
    if have < need:
        text_bytes = sum(split.bytes or 0 for split in corpus.splits.values())
        in_all = f", or about {size(text_bytes * need / have)} of text in all" if have else ""
        raise GptlabError(
            f"Too little text: the training split has {have} tokens, and one window of --context "
            f"{need - 1} needs at least {need}{in_all if corpus.train.bytes else ''}.\n"
            "Add text, or lower --context or --vocab-size."
        )
    if corpus.train.documents is None:
        return  # token files bring their own split
    for (name, split), share in zip(
        corpus.splits.items(), config.data.shares() or (), strict=False
    ):
        if share and not split.tokens:
            raise GptlabError(
                f"Too little text: --split {config.data.split} leaves the {name} split empty. "
                f"It needs at least {math.ceil(4 / share)} bytes in all."
            )


def _validation_interval(config: Config, corpus: Corpus, windows: Windows) -> int:
    """Ten validations, or as few as four when they would cost over a twentieth of training."""
    scored = min(len(corpus.val.tokens), config.training.eval_tokens or math.inf)
    # Scoring a token costs a third of training on it.
    affordable = 0.05 * 3 * windows.tokens_seen(windows.steps) / (scored + TRAIN_SAMPLE_TOKENS)
    return math.ceil(windows.steps / (10 if affordable >= 10 else 5 if affordable >= 5 else 4))


def describe_data(config: Config, corpus: Corpus) -> None:
    if config.data.data == (STDLIB,):
        note("No --data: training on this Python's standard-library source.")
    splits = [f"{count(len(s.tokens))} {name}" for name, s in corpus.splits.items() if s.tokens]
    note(
        f"Data {corpus.fingerprint}: {', '.join(splits)} tokens, vocabulary {corpus.vocab_size:,}."
    )
    describe_skipped(corpus)
    if config.data.split and corpus.train.documents is None:
        note("Token files bring their own split, so --split does not apply.")


def describe_skipped(corpus: Corpus) -> None:
    if corpus.skipped:
        note(f"Skipped {len(corpus.skipped)}: {some(corpus.skipped, 8)}.")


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
