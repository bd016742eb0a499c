"""--val-half cuts the validation split in two, and leaves the rest alone."""

from pathlib import Path

import numpy as np
import pytest

import gptlab
from gptlab.config.schema import DataConfig
from gptlab.data.corpus import Tokens
from gptlab.data.token_cache import load_corpus


def ids(split):
    return split.tokens.read(0, len(split.tokens)).tolist()


def halves(registry, **settings):
    return [
        load_corpus(DataConfig(**settings, val_half=half), registry)
        for half in (None, "first", "second")
    ]


@pytest.mark.parametrize("tokenizer", ["byte", "char", "bpe"])
def test_the_halves_make_up_the_split_and_have_about_as_many_bytes(tokenizer, corpus, registry):
    whole, first, second = halves(registry, data=(str(corpus),), tokenizer=tokenizer)
    assert ids(first.val) + ids(second.val) == ids(whole.val)
    assert ids(first.train) == ids(second.train) == ids(whole.train)
    for half in (first, second):
        assert half.val.bytes == len(whole.tokenizer.to_bytes(ids(half.val)))
        assert abs(half.val.bytes - whole.val.bytes / 2) <= max(map(len, whole.tokenizer.tokens))
    assert len({each.val.fingerprint for each in (whole, first, second)}) == 3


def test_token_files_are_cut_by_tokens(registry):
    for name in ("train", "val"):
        np.arange(101, dtype=np.uint16).tofile(f"{name}.bin")
    _, first, second = halves(registry, data=(str(Path.cwd()),), vocab_size=101)
    assert (ids(first.val), ids(second.val)) == ([*range(50)], [*range(50, 101)])


@pytest.mark.parametrize(("start", "end"), [(0, 9), (2, 7), (3, 5), (4, 4), (6, 20)])
def test_a_slice_may_span_shards(start, end):
    tokens = Tokens(np.split(np.arange(9), [3, 5]))
    assert tokens.slice(start, end).read(0, 9).tolist() == [*range(9)][start:end]


def test_a_run_trains_alike_on_either_half_and_is_scored_again_on_its_own(tiny):
    first, second = (gptlab.train(**tiny, val_half=half) for half in ("first", "second"))
    assert first.summary["train_loss"] == second.summary["train_loss"]
    assert first.summary["val_loss"] != second.summary["val_loss"]
    assert second.load().evaluate()["loss"] == pytest.approx(second.summary["val_loss"])
