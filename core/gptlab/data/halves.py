"""--val-half: validating on one half of the split, so that the other half stays unseen."""

import dataclasses

import numpy as np

from gptlab.data.corpus import Corpus, Split
from gptlab.data.tokenizer import Tokenizer
from gptlab.support.files import fingerprint


def with_val_half(corpus: Corpus, half: str | None) -> Corpus:
    """Return the corpus with only the "first" or "second" `half` of its validation split."""
    if half is None:
        return corpus
    whole = corpus.val
    middle, first_bytes, second_bytes = _find_middle(whole, corpus.tokenizer)
    if half == "first":
        tokens, text_bytes = whole.tokens.slice(0, middle), first_bytes
    else:
        tokens, text_bytes = whole.tokens.slice(middle, len(whole.tokens)), second_bytes
    val = Split(tokens, fingerprint(whole.fingerprint, half), text_bytes)
    return dataclasses.replace(corpus, splits={**corpus.splits, "val": val})


def _find_middle(split: Split, tokenizer: Tokenizer | None) -> tuple[int, int | None, int | None]:
    """Return the index of the token that starts the second half, and each half's size in bytes.

    The middle is counted in bytes, so that every tokenizer cuts within a token of the same place.
    """
    if not tokenizer:
        return len(split.tokens) // 2, None, None
    sizes = np.array([len(token) for token in tokenizer.tokens])
    total = sum(int(sizes[chunk].sum()) for chunk in split.tokens.chunks())
    middle = first_bytes = 0
    for chunk in split.tokens.chunks():
        ends = first_bytes + sizes[chunk].cumsum()
        count = int(np.searchsorted(ends, total / 2, side="right"))
        middle, first_bytes = middle + count, first_bytes + int(sizes[chunk[:count]].sum())
        if count < len(chunk):
            break
    return middle, first_bytes, total - first_bytes
