"""The best model of your own text that fits into --minutes. Needs --data."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from gptlab import Experiment
from gptlab.api import load_run_corpus, prepare_run, seconds_per_step
from gptlab.config import Config
from gptlab.data import Corpus, count_characters
from gptlab.support import note
from gptlab.training import Machine, PreparedRun


class FittedExperiment(Experiment):
    """An experiment that chooses its model's size and vocabulary for the text and the machine."""

    def complete(self, config: Config, machine: Machine) -> Config:
        """Return `config` with the settings that the user left open filled in."""
        return choose_settings(config, machine)


experiment = FittedExperiment(
    "writer",
    data=None,
    minutes=2,
    keep="best",
    tidy_sample=True,
    pos="rope",
    stack="recall",
    attn="canon-a+value-residual+window",
    window_size=32,
    ffn="relu2+canon-c",
    qk_norm="layernorm",
    bias=False,
    tie_embeddings=False,
    init="zero-out",
    optimizer="muon",
    muon_momentum=0.85,
    muon_lr_scale=0.5,
    schedule="wsd",
    wsd_decay=0.7,
    min_lr=0,
    warmup="2%",
    precision="fastest",
)


class Size(NamedTuple):
    """A model's shape, with the batch size and the learning rate that suit it."""

    layers: int
    heads: int
    width: int
    batch_size: int
    lr: float


_CONTEXT = 1024
"""Recall gains from a long context, and sliding-window attention makes it cheap."""
_SIZE_BY_MIN_TOKENS = {
    0: Size(2, 2, 48, 1, 0.02),
    1.6e6: Size(2, 2, 96, 1, 0.02),
    6e6: Size(3, 4, 128, 2, 0.015),
    25e6: Size(4, 4, 192, 4, 0.01),
    100e6: Size(6, 4, 256, 8, 0.008),
    300e6: Size(6, 6, 384, 16, 0.005),
}
"""Each size, by the training tokens it needs to beat the one before. The last three are untried."""
_ENOUGH_EPOCHS = 1.5
"""After this many epochs, a larger model helps more than another epoch does."""
_MAX_PARAMETERS_PER_BYTE = 8
"""Blocks with more parameters than this for each byte of text only memorize it sooner."""
_TRAINING_FRACTION = 0.8
"""Roughly the fraction of --minutes that is spent on training steps."""
_EPOCHS_WITHOUT_DROPOUT = 6
_DECAY_TIMESCALE_IN_EPOCHS = 0.6
"""Weight decay is set so that the weights forget over this many epochs, however long the run."""


def choose_settings(config: Config, machine: Machine) -> Config:
    """Choose a vocabulary, a model size and regularization for the text and the time budget.

    Settings that the user gave are kept. Each choice is made with the earlier ones in place.
    """
    counts = count_characters(config.data, config.registry)
    text_bytes = sum(len(character.encode()) * count for character, count in counts.items())
    choices: dict[str, Any] = {}
    if text_bytes and not config.given.keys() & {"tokenizer", "vocab_size"}:
        choices |= _choose_vocabulary(text_bytes, _count_cjk_bytes(counts))
    corpus = load_run_corpus(_apply_choices(config, choices), quietly=True)
    text_tokens = len(corpus.train.tokens)
    choices["context"] = max(1, min(_CONTEXT, text_tokens // 4))
    size, training_tokens = _choose_size(config, choices, corpus, text_bytes, machine)
    choices |= size
    epochs = training_tokens / text_tokens
    choices |= _choose_regularization(_apply_choices(config, choices), text_tokens, epochs)
    config = _apply_choices(config, choices)
    model = config.model
    note(f"Chose {model.layers} layers of width {model.width}, with dropout {model.dropout:g}.")
    return config


def _apply_choices(config: Config, choices: Mapping[str, Any]) -> Config:
    """Return `config` with the settings in `choices`, except those that the user gave."""
    return config.but(**{key: value for key, value in choices.items() if key not in config.given})


def _count_cjk_bytes(counts: Mapping[str, int]) -> int:
    """Return the UTF-8 bytes of Chinese, Japanese and Korean, given each character's count."""
    return 3 * sum(count for each, count in counts.items() if "\u2e80" <= each <= "\ud7ff")


def _choose_vocabulary(text_bytes: int, cjk_bytes: int) -> dict[str, Any]:
    """Return the settings for a character tokenizer if the text is mostly CJK, or a BPE size."""
    if cjk_bytes > text_bytes / 2:  # where a character is nearly a word
        return {"tokenizer": "char"}
    size = 2 ** round(math.log2(2 * math.sqrt(text_bytes)))
    return {"vocab_size": min(4096, max(512, size))}


def _choose_size(
    config: Config, choices: dict[str, Any], corpus: Corpus, text_bytes: int, machine: Machine
) -> tuple[dict[str, Any], float]:
    """Return the settings of the largest model worth training, and the tokens it has time for.

    `choices` are the settings chosen so far. `text_bytes` is 0 for token files.
    """
    # A shorter context gets a larger batch, so that a step has as many tokens.
    batch_multiplier = max(1, _CONTEXT // _apply_choices(config, choices).model.context)
    enough_tokens = _ENOUGH_EPOCHS * len(corpus.train.tokens)
    max_params = _MAX_PARAMETERS_PER_BYTE * (text_bytes or 1e9)
    best: dict[str, Any] = {}
    best_tokens = 0.0
    for usual_min_tokens, size in _SIZE_BY_MIN_TOKENS.items():
        # On a short text a larger model wins sooner, though not before a quarter of the tokens.
        min_tokens = max(usual_min_tokens / 4, min(usual_min_tokens, enough_tokens))
        block_params = 12 * size.layers * size.width**2
        if best and (best_tokens < min_tokens or block_params > max_params):
            break
        settings = size._asdict() | {"batch_size": size.batch_size * batch_multiplier}
        prepared = prepare_run(_apply_choices(config, choices | settings), corpus)
        tokens = _estimate_training_tokens(prepared, machine)
        if tokens < min_tokens:
            break
        best = settings
        best_tokens = tokens
    return best, best_tokens


def _estimate_training_tokens(prepared: PreparedRun, machine: Machine) -> float:
    """Return how many tokens a run will train on, timing a few steps if its budget is --minutes."""
    minutes = prepared.config.training.minutes
    if not minutes:
        return prepared.tokens
    one_step = prepared.but(minutes=None, steps=1, compile=False)
    seconds = seconds_per_step(one_step, machine, seconds=min(2, minutes / 3))
    return _TRAINING_FRACTION * 60 * minutes / seconds * one_step.tokens


def _choose_regularization(config: Config, text_tokens: int, epochs: float) -> dict[str, Any]:
    """Return the weight decay, dropout and embedding that limit overfitting in so many epochs."""
    training = config.training
    steps_per_epoch = text_tokens / config.tokens_per_step
    decay = min(0.1, 1 / (_DECAY_TIMESCALE_IN_EPOCHS * steps_per_epoch)) / training.lr
    # Dropout grows by a fixed amount each time the epochs double, in proportion to the width.
    doublings = math.log2(max(1, epochs / _EPOCHS_WITHOUT_DROPOUT))
    dropout = round(min(0.3, 0.045 * doublings * config.model.width / 96), 2)
    if epochs < 1.25 and config.data.tokenizer != "char":
        embed = "bigram+normed"  # a second epoch would memorize the bigrams
    elif dropout < 0.05:
        embed = "normed"
    else:
        embed = "plain"  # a norm would undo the embedding's weight decay
    return {"weight_decay": float(f"{decay:.2g}"), "dropout": dropout, "embed": embed}
