"""A GPT-2 folder's added tokens get the ids that transformers gives them."""

import json
import random
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers as hf
from tokenizers import AddedToken

import gptlab
from gptlab.config.schema import DataConfig
from gptlab.data import text as text_module
from gptlab.data.token_cache import load_corpus
from gptlab.data.tokenizer import Tokenizer
from gptlab.storage import open_source
from helpers import prose

MARK = "<|endoftext|>"
ORDINARY = [
    *("[POEM]", "[POEM]s", "New York, NY", "猫が", "the", "<|pad|>x", "café"),
    AddedToken("<l>", lstrip=True),
    AddedToken("right", rstrip=True),
    AddedToken("<both>", lstrip=True, rstrip=True, normalized=False),
    AddedToken("at", single_word=True),
]
SPECIAL = {"bos_token": "<|startoftext|>", "pad_token": "<|pad|>"}
PIECES = [*map(str, ORDINARY), *SPECIAL.values(), MARK, " cat", "[PO", *" \n\u3000\x1cx_,!\u0301"]
TEXT = "".join(random.Random(0).choices(PIECES, k=3000))


def save(ordinary=ORDINARY, special=SPECIAL, resize=True, **settings):
    """Save a small GPT-2 in the folder `model`, with tokens added as a fine-tuning script does."""
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([prose(300)], 300, special_tokens=[MARK], show_progress=False)
    Path("model").mkdir()
    bpe.save_model("model")
    tokenizer = hf.GPT2Tokenizer.from_pretrained("model", **settings)
    size = len(tokenizer)
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(ordinary)
    tokenizer.save_pretrained("model")
    shape = {"n_layer": 1, "n_head": 2, "n_embd": 16, "n_positions": 32, "initializer_range": 0.3}
    config = hf.GPT2Config(**shape, vocab_size=len(tokenizer) if resize else size)
    hf.GPT2LMHeadModel(config).save_pretrained("model")


def write(name, content):
    Path("model", name).write_text(json.dumps(content), encoding="utf-8")


def take_added_tokens():
    """Delete tokenizer.json, which leaves vocab.json, and return its added tokens."""
    tokens = json.loads(Path("model/tokenizer.json").read_bytes())["added_tokens"]
    Path("model/tokenizer.json").unlink()
    return tokens


def as_added_tokens_json():
    write("added_tokens.json", {token["content"]: token["id"] for token in take_added_tokens()})
    write("special_tokens_map.json", SPECIAL)
    Path("model/tokenizer_config.json").unlink()


def as_added_tokens_decoder():
    decoder = {token.pop("id"): token for token in take_added_tokens()}
    write("tokenizer_config.json", SPECIAL | {"added_tokens_decoder": decoder})


def with_an_ordinary_token_for_padding():
    write("tokenizer_config.json", {"pad_token": "!"})


def their_ids(folder, text=TEXT):
    return hf.AutoTokenizer.from_pretrained(folder).encode(text)


@pytest.mark.parametrize(
    "rewrite",
    [None, as_added_tokens_json, as_added_tokens_decoder, with_an_ordinary_token_for_padding],
)
def test_each_way_of_storing_them_gives_transformers_ids(rewrite, registry):
    save()
    if rewrite:
        rewrite()
    ours = open_source("model", registry).tokenizer()
    assert ours.encode(TEXT) == their_ids("model")
    assert ours.decode(ours.encode("<|pad|>[POEM] 猫がcafé")) == "<|pad|>[POEM] 猫がcafé"
    ours.save(Path("vocabulary.json"))
    assert Tokenizer.load(Path("vocabulary.json")).encode(TEXT) == ours.encode(TEXT)


def test_a_corpus_is_never_cut_inside_one(registry, monkeypatch):
    save()
    monkeypatch.setattr(text_module, "MAX_CHUNK_LENGTH", 97)
    pieces = ["New York, NY", "right  ", " the cat ", "a  <l>", " a <both> b ", "<|pad|>", " at "]
    text = "".join(random.Random(0).choices(pieces, k=2000))
    Path("a.txt").write_bytes(text.encode())
    config = DataConfig((str(Path("a.txt").absolute()),), split="100/0/0")
    tokens = load_corpus(config, registry, open_source("model", registry).tokenizer()).train.tokens
    assert tokens.read(0, len(tokens)).tolist() == their_ids("model", text)


@pytest.mark.long
def test_scoring_fine_tuning_and_exporting_keep_them(cli, unchecked):
    save()
    line = "<|startoftext|>[POEM] the cat sat<|pad|>"
    Path("line.txt").write_bytes(line.encode())
    ids = torch.tensor([their_ids("model", MARK + line)])
    expected = hf.GPT2LMHeadModel.from_pretrained("model")(ids, labels=ids).loss.item()
    score = cli("eval", "model", data="line.txt", json=True).ok().json
    assert (score["tokens"], score["loss"]) == (ids.numel() - 1, pytest.approx(expected, abs=1e-4))
    assert cli("sample", "model", prompt=line, max_tokens=3).ok().out.startswith(line)

    Path("lines.txt").write_bytes(line.encode() * 20)
    cli(init_from="model", data="lines.txt", steps=1, out="run").ok()
    cli("export", "run", "out").ok()
    assert gptlab.load("run").encode(TEXT) == gptlab.load("out").encode(TEXT) == their_ids("model")
    before, after = map(hf.AutoTokenizer.from_pretrained, ["model", "out"])
    assert after.encode(TEXT) == before.encode(TEXT)
    assert after.get_vocab() == before.get_vocab()
    assert after.decode(ids[0], skip_special_tokens=True) == "[POEM] the cat sat"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ordinary": ["é"]}, ["'é'", "shares the id"]),
        ({"ordinary": [f"{MARK}!"]}, [f"'{MARK}!'", "ends a document"]),
        ({"special": {"eos_token": AddedToken(MARK, rstrip=True)}}, [f"'{MARK}'", "rstrip"]),
        ({"add_prefix_space": True}, ["add_prefix_space"]),
    ],
)
def test_what_cannot_be_represented_is_refused_by_name(settings, message, cli):
    save(**settings)
    cli("sample", "model").refused(*message)


def test_one_that_the_model_has_no_embedding_for_is_named_and_spelt_out(cli):
    save(ordinary=[], special={"pad_token": "[PAD]"}, resize=False)
    sampled = cli("sample", "model", prompt="a[PAD]", max_tokens=1).ok()
    assert sampled.out.startswith("a[PAD]")
    assert "ordinary text: '[PAD]'. To use them, call resize_token_embeddings" in sampled.err
