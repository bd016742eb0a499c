"""The best model of your own text that fits into --minutes. Needs --data."""

import math
from typing import Any, NamedTuple

from gptlab import Experiment
from gptlab.api import load_run_corpus, prepare_run, seconds_per_step
from gptlab.config import Config
from gptlab.data import measure_text
from gptlab.support import note
from gptlab.training import Machine, PreparedRun


class FittedExperiment(Experiment):
    """An experiment that chooses its model's size and vocabulary for the text and the machine."""

    def complete(self, config: Config, machine: Machine) -> Config:
        return fit(config, machine)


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
    layers: int
    heads: int
    width: int
    batch_size: int
    lr: float


_CONTEXT = 1024
"""Long for recall's sake, which the window makes cheap. A shorter one gets a larger batch."""
_SIZES = {
    0: Size(2, 2, 48, 1, 0.02),
    1.6e6: Size(2, 2, 96, 1, 0.02),
    6e6: Size(3, 4, 128, 2, 0.015),
    25e6: Size(4, 4, 192, 4, 0.01),
    100e6: Size(6, 4, 256, 8, 0.008),
    300e6: Size(6, 6, 384, 16, 0.005),
}
"""By the tokens that each must get through to beat the one before. The last three are untried."""
_ENOUGH_EPOCHS = 1.5
"""Past so many, size helps more than another pass does, down to a quarter of those tokens."""
_PARAMETERS_PER_BYTE = 8
"""More than this in the blocks only learn the text by heart sooner."""
_TRAINING_SHARE = 0.8
"""Of --minutes, roughly."""
_EPOCHS_WITHOUT_DROPOUT = 6
_EPOCHS_REMEMBERED = 0.6
"""Weight decay makes the weights forget over this share of the text, however long the run."""


def fit(config: Config, machine: Machine) -> Config:
    """Fill in what the user left open. Each choice is made with the ones before it in place."""
    given, chosen = config.given, dict[str, Any]()

    def with_open(**settings: Any) -> Config:
        return config.but(**{k: v for k, v in (chosen | settings).items() if k not in given})

    text_bytes, cjk_bytes = measure_text(config.data, config.registry) or (0, 0)
    if text_bytes and not given.keys() & {"tokenizer", "vocab_size"}:
        chosen |= _vocabulary(text_bytes, cjk_bytes)
    corpus = load_run_corpus(with_open(), quietly=True)
    text_tokens, tokens = len(corpus.train.tokens), 0.0
    chosen["context"] = max(1, min(_CONTEXT, text_tokens // 4))
    windows = max(1, _CONTEXT // with_open().model.context)
    for usual, size in _SIZES.items():
        least = max(usual / 4, min(usual, _ENOUGH_EPOCHS * text_tokens))
        shape = size._asdict() | {"batch_size": size.batch_size * windows}
        block_params = 12 * size.layers * size.width**2
        if least and (tokens < least or block_params > _PARAMETERS_PER_BYTE * (text_bytes or 1e9)):
            break
        affordable = _tokens_for(prepare_run(with_open(**shape), corpus), machine)
        if affordable < least:
            break
        chosen, tokens = chosen | shape, affordable
    fitted = with_open(**_against_overfitting(with_open(), text_tokens, tokens / text_tokens))
    model = fitted.model
    note(f"Chose {model.layers} layers of width {model.width}, with dropout {model.dropout:g}.")
    return fitted


def _vocabulary(text_bytes: int, cjk_bytes: int) -> dict[str, Any]:
    if cjk_bytes > text_bytes / 2:  # where a character is nearly a word
        return {"tokenizer": "char"}
    size = 2 ** round(math.log2(2 * math.sqrt(text_bytes)))
    return {"vocab_size": min(4096, max(512, size))}


def _tokens_for(prepared: PreparedRun, machine: Machine) -> float:
    """That the budget buys."""
    if not (minutes := prepared.config.training.minutes):
        return prepared.tokens
    one_step = prepared.but(minutes=None, steps=1, compile=False)
    seconds = seconds_per_step(one_step, machine, seconds=min(2, minutes / 3))
    return _TRAINING_SHARE * 60 * minutes / seconds * one_step.tokens


def _against_overfitting(config: Config, text_tokens: int, epochs: float) -> dict[str, Any]:
    training = config.training
    steps_per_epoch = text_tokens / (training.sequences_per_step * config.model.context)
    decay = min(0.1, 1 / (_EPOCHS_REMEMBERED * steps_per_epoch)) / training.lr
    # Each doubling of the passes needs as much more, and a wider model in proportion.
    doublings = math.log2(max(1, epochs / _EPOCHS_WITHOUT_DROPOUT))
    dropout = round(min(0.3, 0.045 * doublings * config.model.width / 96), 2)
    # Pairs are learnt by heart on a second pass. A norm would undo the table's decay.
    has_pairs = epochs < 1.25 and config.data.tokenizer != "char"
    embed = "bigram+normed" if has_pairs else "normed" if dropout < 0.05 else "plain"
    return {"weight_decay": float(f"{decay:.2g}"), "dropout": dropout, "embed": embed}
