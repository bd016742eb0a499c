"""A prompt that ends in a space, or inside a word, is continued as the text that it begins."""

import itertools
import random
from collections import Counter
from pathlib import Path

import pytest
import torch

import gptlab
from gptlab.data import Tokenizer, vocabularies
from gptlab.data.healing import possible_endings
from gptlab.data.tokenizer import BYTES
from gptlab.model import Sampling
from gptlab.model.generate import heal, stream_text
from helpers import prose
from helpers.models import scrambled

MARK = "<|endoftext|>"
TEXT = "Tobin painted the harbour.\n\nIt's 12345,  не так ли? 今日は猫と 고양이 हिन्दी café 🐈\n"


def assert_every_cut_can_be_healed(tokenizer):
    """Wherever TEXT is cut, its own tokens up to there must be among the choices."""
    ids = tokenizer.encode(TEXT)
    ends = list(itertools.accumulate(len(tokenizer.tokens[id]) for id in ids))
    for length in range(1, len(TEXT)):
        prompt = TEXT[:length].encode()
        last = next(index for index, end in enumerate(ends) if end >= len(prompt))
        endings = possible_endings(tokenizer, TEXT[:length])
        assert any(e.ids == ids[:last] and ids[last] in e.last_ids for e in endings), TEXT[:length]
        for ending in endings:
            for id in ending.last_ids[:9]:
                assert (
                    tokenizer.to_bytes(ending.ids) + tokenizer.tokens[id][: ending.overlap]
                    == prompt
                )


@pytest.mark.parametrize("size", [280, 330, 400])
def test_the_texts_own_tokens_are_a_choice_under_a_learnt_vocabulary(size):
    assert_every_cut_can_be_healed(vocabularies.train_bpe([TEXT * 3, prose(99)], size))


@pytest.mark.long
def test_the_texts_own_tokens_are_a_choice_under_gpt2s_vocabulary(gpt2_tokenizer):
    assert_every_cut_can_be_healed(gpt2_tokenizer)
    assert_every_cut_can_be_healed(
        vocabularies.compact(gpt2_tokenizer, gpt2_tokenizer.encode(TEXT))
    )


def test_bytes_characters_and_end_of_text_leave_nothing_to_heal(registry):
    model, generator = scrambled(registry), torch.Generator()
    plain = [vocabularies.fixed("byte"), vocabularies.train_characters(["猫"], None)]
    for tokenizer, prompt in itertools.product(plain, ["the ", "猫", "犬", "a\udcff"]):
        healed = heal(model, tokenizer, prompt, Sampling(), generator)
        assert healed == (tokenizer.encode(prompt), b"")
    assert heal(model, WORDS, f"a {MARK}", Sampling(), generator) == (
        WORDS.encode(f"a {MARK}"),
        b"",
    )


WORDS = Tokenizer.from_tokens(r" ?\w+|.", [*BYTES, b" h", b"bo", b"abo", b" habo", b"at"])


@pytest.mark.parametrize(
    "settings", [{"temperature": 1}, {"temperature": 0}, {"temperature": 2, "top_k": 2}]
)
def test_an_ending_is_as_likely_as_the_model_finds_all_its_tokens(settings, registry):
    model = scrambled(registry, vocabulary=WORDS.size, layers=1)
    model.head = torch.nn.Linear(48, WORDS.size)
    torch.nn.init.normal_(model.head.weight, std=0.05, generator=torch.Generator().manual_seed(0))
    model.head.bias.detach().fill_(0)[WORDS.ranks[b" h"]] = 6
    # Not " h" and "abo", which the tokenizer would merge.
    endings = [[b" h", b"a"], [b" h", b"at"], [b" habo"]]
    paths = [tuple(WORDS.ranks[token] for token in [b"I", *tokens]) for tokens in endings]
    scores = torch.zeros(len(paths))
    for index, path in enumerate(paths):
        logits = model.logits(torch.tensor([path[:-1]]))[0].detach()
        scores[index] = logits.log_softmax(1)[range(len(path) - 1), path[1:]].sum()
    if "top_k" in settings:
        scores[scores.argsort()[:-2]] = -torch.inf
    expected = (scores / (settings["temperature"] or 1e-6)).softmax(0).tolist()
    generator = torch.Generator().manual_seed(0)
    draws = [heal(model, WORDS, "I ha", Sampling(**settings), generator) for _ in range(250)]
    counts = Counter(tuple(ids) for ids, _ in draws)
    assert counts.keys() <= set(paths)
    assert [counts[path] / 250 for path in paths] == pytest.approx(expected, abs=0.08)
    assert all(WORDS.to_bytes(ids) == b"I ha" + added for ids, added in draws)


@pytest.mark.parametrize("prompt", ["I ha", " ha", "word " * 9 + "ha"])
@pytest.mark.parametrize(("likely", "expected"), [(b"at", "tatat"), (b"a", "aaa")])
def test_the_healed_token_counts_only_if_it_adds_text(prompt, likely, expected, registry):
    model = scrambled(registry, vocabulary=WORDS.size)
    model.head = torch.nn.Linear(48, WORDS.size)
    with torch.no_grad():
        model.head.weight.zero_()
        model.head.bias[WORDS.ranks[likely]] = 50
        model.head.bias[WORDS.ranks[b" habo"]] = -50
    assert "".join(stream_text(model, WORDS, prompt, Sampling(max_tokens=3))) == expected
    assert "".join(stream_text(model, WORDS, prompt, Sampling(max_tokens=1))) == expected[0]


LINES = [
    "Tobin painted the harbour on Sunday.\n",
    "Мара видела кошку вчера.\n",
    "今日は晴れです。\n",
]


@pytest.mark.long
def test_a_trained_model_finishes_the_line_wherever_the_prompt_stops(tiny, cli, unchecked):
    Path("lines.txt").write_bytes("".join(random.Random(0).choices(LINES, k=300)).encode())
    settings = {"data": "lines.txt", "tokenizer": "bpe", "steps": 120, "eval_every": 120}
    model = gptlab.train(**tiny | settings, lr=0.01, out="run").load()
    for line in LINES:
        for length in range(1, len(line)):
            prompt = LINES[0] + line[:length]
            assert model.sample(prompt, temperature=0, max_tokens=9).startswith(LINES[0] + line)
    printed = cli("sample", "run", prompt="Tobin painted the ", top_k=1, max_tokens=2).ok().out
    assert printed == "Tobin painted the harbour on\n"


@pytest.mark.long
def test_a_runs_closing_sample_goes_on_from_a_space(tiny, unchecked):
    Path("a.txt").write_bytes(("Tobin painted the harbour " * 200 + "Tobin painted the ").encode())
    settings = {"data": "a.txt", "tokenizer": "bpe", "steps": 60, "split": "100/0/0"}
    gptlab.train(**tiny | settings, lr=0.01, tidy_sample=True, out="run")
    assert Path("run/sample.txt").read_text(encoding="utf-8").startswith("harbour Tobin painted")
