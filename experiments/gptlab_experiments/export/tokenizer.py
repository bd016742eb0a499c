"""One of our vocabularies as Hugging Face's tokenizer.json."""

import re
from typing import Any

from gptlab.data import END_OF_TEXT, Tokenizer
from gptlab.storage import byte_alphabet


def tokenizer_json(tokenizer: Tokenizer) -> dict[str, Any]:
    alphabet, ranks = byte_alphabet(), tokenizer.ranks

    def spell(token: bytes) -> str:
        return "".join(alphabet[value] for value in token)

    names = [spell(token) or f"<|unused {id}|>" for id, token in enumerate(tokenizer.tokens)]
    names[tokenizer.end_of_text] = END_OF_TEXT
    # tiktoken joins any two neighbours that spell a token, so every way to halve one is a merge.
    merges = [
        [spell(token[:cut]), spell(token[cut:])]
        for token in tokenizer.tokens
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    }
    special = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": tokenizer.end_of_text, "content": END_OF_TEXT, "special": True} | special
        ],
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [
                split | {"pattern": {"Regex": _oniguruma(tokenizer.pattern)}},
                byte_level,
            ],
        },
        "post_processor": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "ignore_merges": True,  # a word that is a token is taken whole, as `char` relies on
            "vocab": {name: id for id, name in enumerate(names)},
            "merges": merges,
        },
    }


def _oniguruma(pattern: str) -> str:
    """There, `{1,3}+` repeats rather than holds on, and `$` also matches before a newline."""
    return re.sub(r"(\{\d+,\d+\})\+", r"\1", pattern).replace("$", r"\z")
