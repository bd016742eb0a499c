"""Reading a byte-level BPE tokenizer, with its added tokens, from Hugging Face's files."""

import functools
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from gptlab.data.added_tokens import AddedToken
from gptlab.data.tokenizer import BYTES, END_OF_TEXT, Tokenizer
from gptlab.support.console import note
from gptlab.support.errors import GptlabError, short_list
from gptlab.support.files import read_errors

FindFile = Callable[[str], Path | None]
"""Returns the local path of one of a model's files, or None if the model has no such file."""

_FLAGS = ("special", "lstrip", "rstrip", "single_word", "normalized")
_NOT_IN_PIPELINE: dict[str, Any] = dict.fromkeys(["truncation", "padding", "post_processor"])
_NOT_IN_PIPELINE |= {"added_tokens": []}


def byte_alphabet() -> list[str]:
    """Return the printable character that stands for each byte in Hugging Face's vocabularies."""
    visible = [value for value in range(256) if chr(value).isprintable() and value != 32]
    hidden = [value for value in range(256) if value not in visible]
    return [chr(value if value in visible else 256 + hidden.index(value)) for value in range(256)]


def read_tokenizer(name: str, find: FindFile, model: Mapping[str, Any]) -> Tokenizer | None:
    """Read the tokenizer of `name`, whose config.json is `model`. None if it has no such files."""
    path, vocab_size = find("tokenizer.json") or find("vocab.json"), model["vocab_size"]
    if path is None:
        return None
    with read_errors(path):
        stored = json.loads(path.read_bytes())
        if path.name == "vocab.json":
            ids, merged, stored = stored, list(stored), {}
        else:
            _check_is_byte_level(name, stored)
            ids, merges = stored["model"]["vocab"], stored["model"]["merges"]
            merged = ["".join(m.split(" ") if isinstance(m, str) else m) for m in merges]
        config, added = _read_added_tokens(find, stored, ids)
        end_of_text = _find_end_of_text(name, added, config, model)
        ranks = _read_ranks(ids, added.keys() - set(merged))
        _check_added_tokens(name, added.values(), ranks)
        added.pop(END_OF_TEXT, None)
        if max(end_of_text, *ranks.values()) >= vocab_size:
            raise GptlabError(f"The tokenizer of {name} is larger than its model's vocabulary.")
        pattern = None
        if not stored or model.get("model_type", "gpt2") == "gpt2":
            pattern = _tiktoken_pattern(stored, merged, ranks)
        if not (pattern or stored):
            raise GptlabError(f"The vocab.json of {name} lacks some bytes. Add its tokenizer.json.")
        if added or not pattern:
            _check_text_is_unchanged(name, stored, config)
        pipeline = None if pattern else json.dumps(stored | _NOT_IN_PIPELINE)
        # A padding token is often added to the tokenizer alone, and the model works without it.
        if unusable := [repr(text) for text, token in added.items() if token.id >= vocab_size]:
            _warn_of_missing_embeddings(name, short_list(unusable))
        usable = sorted((t for t in added.values() if t.id < vocab_size), key=lambda t: t.id)
        tokenizer = Tokenizer(pattern or "", ranks, end_of_text, vocab_size, usable, pipeline)
        if pipeline:
            tokenizer.compile()
    return tokenizer


def _steps(tokenizer_json: Mapping[str, Any], stage: str) -> list[dict[str, Any]]:
    """Return the steps of a tokenizer's `pre_tokenizer` or its `normalizer`."""
    own = tokenizer_json.get(stage)
    return list(own.get(f"{stage.replace('_', '')}s", [own])) if own else []


def _check_is_byte_level(name: str, tokenizer_json: Mapping[str, Any]) -> None:
    """Raise unless a tokenizer.json describes BPE over bytes."""
    kind = tokenizer_json["model"].get("type", "BPE")
    steps = [step["type"] for step in _steps(tokenizer_json, "pre_tokenizer")]
    if kind != "BPE" or "ByteLevel" not in steps:
        own = "SentencePiece-style BPE" if kind == "BPE" else kind
        raise GptlabError(f"{name} has a {own} tokenizer, and gptlab reads only byte-level BPE.")


def _tiktoken_pattern(
    tokenizer_json: Mapping[str, Any], merged: list[str], ranks: Mapping[bytes, int]
) -> str | None:
    """Return the pattern with which tiktoken, which is faster, runs a GPT-2's tokenizer, if any."""
    from tiktoken_ext.openai_public import r50k_pat_str

    if not ranks.keys() >= set(BYTES) or _steps(tokenizer_json, "normalizer"):
        return None
    if not tokenizer_json:
        return str(r50k_pat_str)
    model = tokenizer_json["model"]
    if merged != sorted(merged, key=model["vocab"].__getitem__):  # tiktoken merges in id order
        return None
    # It also takes a word that is a token whole, even if no merge makes that token.
    if not model.get("ignore_merges") and len(ranks) > len(BYTES) + len(set(merged)):
        return None
    match _steps(tokenizer_json, "pre_tokenizer"):
        case [step] if step.get("use_regex", True):
            return str(r50k_pat_str)
        case [{"pattern": {"Regex": regex}, "behavior": "Isolated"}, {"use_regex": False}]:
            return str(regex) if model.get("ignore_merges") else None
    return None


def _find_end_of_text(
    name: str, added: Mapping[str, AddedToken], config: Mapping[str, Any], model: Mapping[str, Any]
) -> int:
    """Return the id of the token between documents: <|endoftext|>, or else the model's own."""
    own = [
        token["content"] for token in _named_special_tokens({"eos_token": config.get("eos_token")})
    ]
    listed = model.get("eos_token_id")
    first = listed[0] if isinstance(listed, list) else listed
    by_id = [text for text, token in added.items() if token.id == first]
    for text in (END_OF_TEXT, *own, *by_id):
        if text in added:
            return added[text].id
    raise GptlabError(f"{name} has no token that ends a text. Name an eos_token in its tokenizer.")


@functools.cache  # one command reads the tokenizer several times
def _warn_of_missing_embeddings(name: str, tokens: str) -> None:
    """Warn that the model `name` cannot use some of its tokenizer's added tokens."""
    note(
        f"warning: {name} has no embedding for these added tokens, so they are read as ordinary "
        f"text: {tokens}. To use them, call resize_token_embeddings and save the model again."
    )


def _read_ranks(ids: Mapping[str, int], only_added: Collection[str]) -> dict[bytes, int]:
    """Return the id of each token that BPE makes, by its bytes.

    A vocabulary may also list added tokens that no merge makes (`only_added`).
    """
    values = {character: value for value, character in enumerate(byte_alphabet())}
    return {
        bytes(values[character] for character in token): id
        for token, id in ids.items()
        if token in values
        or (token != END_OF_TEXT and token not in only_added and set(token) <= values.keys())
    }


def _read_added_tokens(
    find: FindFile, tokenizer_json: Mapping[str, Any], ids: Mapping[str, int]
) -> tuple[dict[str, Any], dict[str, AddedToken]]:
    """Return a tokenizer's config, and the added tokens from all of its files, by their content."""

    def read(file: str) -> dict[str, Any]:
        """Return the content of a JSON file that the model need not have."""
        try:
            path = find(file)
        except GptlabError:
            if not tokenizer_json:
                raise
            return {}  # the hub is out of reach, and the others seldom add to tokenizer.json
        if path is None:
            return {}
        with read_errors(path):
            return dict(json.loads(path.read_bytes()))

    config = read("tokenizer_config.json")
    listed = list(tokenizer_json.get("added_tokens", []))
    if "added_tokens_decoder" in config:
        listed += [token | {"id": id} for id, token in config["added_tokens_decoder"].items()]
    else:
        config |= read("special_tokens_map.json")
    special = {token["content"]: token for token in _named_special_tokens(config)}
    if "added_tokens_decoder" not in config:
        listed[:0] = [
            {"id": id, "content": text, "special": text in special}
            for text, id in read("added_tokens.json").items()
        ]
    tokens = {token["content"]: token for token in listed}
    # transformers adds a special token that is only named, with the next id if it is new.
    next_id = 1 + max(*ids.values(), *(int(token["id"]) for token in listed), 0)
    if END_OF_TEXT in ids:
        special.setdefault(END_OF_TEXT, {"content": END_OF_TEXT})
    for text, token in special.items():
        if text not in tokens:
            tokens[text] = token | {"id": ids.get(text, next_id), "special": True}
            next_id += text not in ids
    return config, {text: _to_added_token(token) for text, token in tokens.items()}


def _named_special_tokens(config: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the tokens that a tokenizer's config gives a role, such as its pad_token."""
    roles = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    tokens = [config.get(key) for key in [*roles, *config] if key.endswith("_token")]
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    for token in [*tokens, *(extra.values() if isinstance(extra, dict) else extra)]:
        if token and isinstance(token, str | dict):
            yield {"content": token} if isinstance(token, str) else token


def _to_added_token(stored: Mapping[str, Any]) -> AddedToken:
    """Convert a stored added token, which may lack any of its flags."""
    flags = {"normalized": not stored.get("special")} | dict(stored)
    return AddedToken(
        int(stored["id"]), stored["content"], **{key: bool(flags.get(key)) for key in _FLAGS}
    )


def _check_text_is_unchanged(
    name: str, tokenizer_json: Mapping[str, Any], config: Mapping[str, Any]
) -> None:
    """Raise if a tokenizer rewrites text in a way that depends on where the text is cut."""
    steps = [config, *_steps(tokenizer_json, "pre_tokenizer")]
    settings = {
        "add_prefix_space": any(step.get("add_prefix_space") for step in steps),
        "split_special_tokens": config.get("split_special_tokens"),
        "normalizer": any(step["type"] != "NFC" for step in _steps(tokenizer_json, "normalizer")),
    }
    for key, value in settings.items():
        if value:
            raise GptlabError(
                f"The tokenizer of {name} sets {key}, which gptlab cannot reproduce. "
                "If the model was not trained with it, save the tokenizer without it."
            )


def _check_added_tokens(
    name: str, tokens: Collection[AddedToken], ranks: Mapping[bytes, int]
) -> None:
    """Raise, naming the token, if the model has an added token that gptlab cannot represent."""
    bytes_by_id = {id: token for token, id in ranks.items()}
    for token in tokens:
        raw = token.content.encode()
        if bytes_by_id.setdefault(token.id, raw) != raw:
            problem = (
                f"shares the id {token.id} with {bytes_by_id[token.id]!r}, so its text could not "
                "be decoded. Remove it from the tokenizer's files."
            )
        elif END_OF_TEXT in token.content and (
            token.content != END_OF_TEXT or token.lstrip or token.rstrip or token.single_word
        ):
            problem = (
                f"needs the text around {END_OF_TEXT}, where gptlab always ends a document. In the "
                f"tokenizer's files, keep only a plain {END_OF_TEXT}, with no lstrip, rstrip or "
                "single_word."
            )
        else:
            continue
        raise GptlabError(f"The added token {token.content!r} of {name} {problem}")
