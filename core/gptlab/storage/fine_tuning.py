"""--init-from: taking a trained model's shape, tokenizer and weights."""

from collections.abc import Sequence

from gptlab.config.options import flag, show
from gptlab.config.resolve import Layer, parse_layer
from gptlab.config.schema import Config
from gptlab.config.variants import MODEL_SLOTS, Registry, options_for
from gptlab.data.corpus import Corpus
from gptlab.data.store import load_corpus
from gptlab.data.vocabularies import LEARNT
from gptlab.model.build import pieces
from gptlab.model.gpt import GPT
from gptlab.storage.sources import open_stored
from gptlab.support.console import note
from gptlab.support.errors import GptlabError, some

_FIXED = ("layers", "heads", "width", "tie_embeddings")
_VOCABULARY = ("tokenizer", "vocab_size", "compact_vocab")


def inherit(layers: Sequence[Layer], registry: Registry) -> list[Layer]:
    """`layers` with the source's settings put among them, if one of them has --init-from."""
    parsed = [parse_layer(layer, registry) for layer in layers]
    index = max((i for i, layer in enumerate(parsed) if "init_from" in layer), default=None)
    if index is None or not parsed[index]["init_from"]:
        return list(layers)
    source = open_stored(parsed[index]["init_from"], registry)
    settings = source.config.settings()
    fixed = [*_FIXED, *(_VOCABULARY if source.tokenizer() else ())]
    for layer in parsed[index:]:
        for key in fixed:
            if layer.get(key, settings[key]) != settings[key]:
                raise GptlabError(
                    f"{flag(key)} {show(layer[key])} conflicts with --init-from, which decides it "
                    f"({show(settings[key])}). Drop {flag(key)}."
                )
    # An experiment may swap a variant or set the rate, but its shape gives way to the weights'.
    parts = [v for v in registry.selected(settings) if v.slot in MODEL_SLOTS]
    lowest = [*MODEL_SLOTS, "qk_norm", *(option.key for v in parts for option in options_for(v))]
    lowest += [] if source.folder else ["lr", "batch_size"]
    shape = {key: settings[key] for key in (*fixed, "context", "bias", "qkv_bias")}
    if not source.tokenizer():
        shape["vocab_size"] = source.vocab_size
    return [{key: settings[key] for key in lowest}, *layers[:index], shape, *layers[index:]]


def corpus_for(config: Config, registry: Registry) -> Corpus:
    """A new run's corpus, under the tokenizer of --init-from if there is one."""
    source = config.training.init_from
    if not source:
        return load_corpus(config.data)
    stored = open_stored(source, registry)
    corpus = load_corpus(config.data, stored.tokenizer())
    is_learnt = corpus.tokenizer and (config.data.tokenizer or "bpe") in LEARNT
    if is_learnt and not stored.tokenizer():
        raise GptlabError(
            f"{source} has no tokenizer, and one learnt from this text would not be its own. "
            "Name its --tokenizer, or train on .bin files."
        )
    return corpus


def copy_weights(model: GPT, config: Config, registry: Registry) -> None:
    """Tensors are matched by their init keys, so a new variant can sit beside trained parts."""
    assert config.training.init_from
    source = open_stored(config.training.init_from, registry).model(registry)
    trained = {piece.key: piece.values for piece in pieces(source)}
    fresh = []
    for piece in pieces(model):
        values = trained.pop(piece.key, None)
        if values is not None and piece.role.slot == "pos" and values.ndim:
            values = values[: len(piece.values)]  # a shorter context
        if values is not None and values.shape == piece.values.shape:
            piece.values.copy_(values)
        elif values is not None and piece.role.slot in (None, "pos"):
            raise GptlabError(
                f"--init-from has {list(values.shape)} for {_name(piece.key)}, and this model "
                f"needs {list(piece.values.shape)}. Keep its vocabulary and at most its --context."
            )
        else:
            fresh.append(_name(piece.key))
    buffers = dict(source.named_buffers())
    for name, buffer in model.named_buffers():
        if name in source.state_dict() and buffers[name].shape == buffer.shape:
            buffer.copy_(buffers[name])
    if fresh:
        note(f"Not in --init-from, so newly initialised: {some(fresh)}.")
    if trained:
        note(f"In --init-from, but not in this model: {some(map(_name, trained))}.")


def _name(key: tuple[str, int]) -> str:
    return key[0].strip(".")
