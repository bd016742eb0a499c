"""Converting a gptlab tokenizer to Hugging Face's tokenizer.json."""

import json
import re
from typing import Any

from gptlab.data import END_OF_TEXT, Tokenizer
from gptlab.storage import byte_alphabet


def tokenizer_json(tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the content of a Hugging Face tokenizer.json that gives the same token ids."""
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    }
    special = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [*map(vars, tokenizer.added)]
    if tokenizer.end_of_text_name == END_OF_TEXT:
        added.append(
            {"id": tokenizer.end_of_text, "content": END_OF_TEXT, "special": True} | special
        )
    added.sort(key=lambda token: token["id"])
    if tokenizer.pipeline:
        return {**json.loads(tokenizer.pipeline), "added_tokens": added}
    return {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [
                split | {"pattern": {"Regex": _to_oniguruma(tokenizer.pattern)}},
                byte_level,
            ],
        },
        "post_processor": byte_level,
        "decoder": byte_level,
        "model": _bpe_model_json(tokenizer),
    }


def _bpe_model_json(tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the "model" section of tokenizer.json, which holds the vocabulary and the merges."""
    alphabet = byte_alphabet()
    ranks = tokenizer.ranks

    def spell(token: bytes) -> str:
        """Return a token's bytes in the printable characters that byte-level BPE files use."""
        return "".join(alphabet[value] for value in token)

    names = [spell(token) or f"<|unused {id}|>" for id, token in enumerate(tokenizer.bpe_tokens)]
    names[tokenizer.end_of_text] = END_OF_TEXT
    for added in tokenizer.added:
        names[added.id] = added.content
    # tiktoken joins any two neighbours that spell a token, so every way to cut one is a merge.
    merges = [
        [spell(token[:cut]), spell(token[cut:])]
        for token in tokenizer.bpe_tokens
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    return {
        "type": "BPE",
        "ignore_merges": True,  # a word that is a token is taken whole, as `char` relies on
        "vocab": {name: id for id, name in enumerate(names)},
        "merges": merges,
    }


def _to_oniguruma(pattern: str) -> str:
    """Translate one of tiktoken's regular expressions for Oniguruma, which Hugging Face uses."""
    # There, `{1,3}+` repeats instead of being possessive, and `$` also matches before a newline.
    return re.sub(r"(\{\d+,\d+\})\+", r"\1", pattern).replace("$", r"\z")
