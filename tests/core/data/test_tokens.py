"""Splits, tokenizers and the token cache."""

import os
from pathlib import Path

import pytest
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st

from gptlab import GptlabError
from gptlab.config.schema import DataConfig
from gptlab.data import text as text_module
from gptlab.data import vocabularies
from gptlab.data.corpus import longest_copy
from gptlab.data.text import Text
from gptlab.data.token_cache import load_corpus
from helpers import prose, zero_a_stretch
from helpers.corpora import plain_registry
from helpers.servers import Files

MARK = "<|endoftext|>"
TRAINED = {
    "bpe": vocabularies.train_bpe([prose(500)], 300),
    "char": vocabularies.train_characters([prose(500)], None),
    "byte": vocabularies.fixed("byte"),
}
TRAINED["compact"] = vocabularies.compact(TRAINED["bpe"], TRAINED["bpe"].encode("the cat 今日は"))


def load(text, **options):
    Path("text.txt").write_bytes(text.encode())
    return load_corpus(DataConfig((str(Path("text.txt").absolute()),), **options), plain_registry())


def ids_of(split):
    return split.tokens.read(0, len(split.tokens)).tolist()


def texts(corpus):
    return [corpus.tokenizer.decode(ids_of(split)) for split in corpus.splits.values()]


@pytest.mark.parametrize("name", TRAINED)
@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text() | st.sampled_from([MARK, "猫", " the", "\r\n"])).map("".join))
def test_any_text_round_trips_whole_and_streamed(name, text):
    tokenizer = TRAINED[name]
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == "".join(tokenizer.stream(ids)) == text


@pytest.mark.parametrize("name", TRAINED)
def test_a_million_spaces_do_not_panic(name):
    text = " " * 10**6 + "x"
    assert TRAINED[name].decode(TRAINED[name].encode(text)) == text


def test_char_has_a_token_for_each_seen_character_and_bytes_for_the_rest():
    assert TRAINED["char"].size == 257 + len("猫今日はé")
    assert [len(TRAINED["char"].encode(c)) for c in "a猫é犬"] == [1, 1, 1, 3]
    assert vocabularies.train_characters(["猫猫犬"], 258).encode("猫") == [256]


def test_a_vocabulary_is_trained_on_the_training_split_alone():
    corpus = load("ab " * 900 + "猫" * 100, split="90/10/0", vocab_size=4000)
    assert b" ab" in corpus.tokenizer.ranks
    assert corpus.vocab_size < 300
    assert len(corpus.val.tokens) == 300


def test_every_tokenizer_is_scored_on_the_same_bytes():
    text = prose(300) + "猫" * 300
    splits = [
        texts(load(text, tokenizer=name, split="70/20/10")) for name in ("bpe", "char", "byte")
    ]
    assert splits[0] == splits[1] == splits[2]
    assert "".join(splits[0]) == text
    fractions = [len(part.encode()) / len(text.encode()) for part in splits[0]]
    assert fractions == pytest.approx([0.7, 0.2, 0.1], abs=0.002)


def test_many_documents_are_cut_at_their_edges_in_order():
    documents = [prose(5 + index % 7, seed=index) for index in range(100)]
    parts = [part.split(MARK) for part in texts(load(MARK.join(documents), split="70/20/10"))]
    assert [document for part in parts for document in part] == documents
    assert list(map(len, parts)) == pytest.approx([70, 20, 10], abs=3)


def test_one_huge_document_among_many_does_not_empty_a_split():
    corpus = load(MARK.join(["hi"] * 30 + [prose(2000)]), tokenizer="byte", split="80/10/10")
    assert corpus.val.bytes == pytest.approx(corpus.train.bytes / 8, rel=0.02)


def test_default_validation_is_a_tenth_up_to_its_cap():
    assert load("ab" * 500, tokenizer="byte").val.bytes == 100
    assert load("ab " * 10**6, tokenizer="byte").val.bytes == 2**17


def test_gpt2_gives_tiktokens_ids_however_the_text_is_chunked(gpt2_tokenizer, monkeypatch):
    monkeypatch.setattr(text_module, "MAX_CHUNK_LENGTH", 97)
    text = f"{prose(900)}{MARK}It's 12345  spaces\n\n\n  and more...{prose(50)}"
    expected = tiktoken.get_encoding("gpt2").encode(text, allowed_special="all")
    assert ids_of(load(text, tokenizer="gpt2", split="100/0/0").train) == expected


def test_a_compact_vocabulary_splits_its_text_as_before(gpt2_tokenizer, cli):
    text = prose(400) + " internationalization"
    full, cut = (
        load(text, tokenizer="gpt2", compact_vocab=c, split="100/0/0") for c in (False, True)
    )
    assert cut.vocab_size < 400
    token_bytes = [[each.tokenizer.tokens[id] for id in ids_of(each.train)] for each in (full, cut)]
    assert token_bytes[0] == token_bytes[1]
    assert len(cut.tokenizer.encode(" internationalizations")) < 6  # through the kept merges
    assert "--compact-vocab would remove" in cli("inspect", data="text.txt", tokenizer="gpt2").err


def test_an_unreachable_vocabulary_is_a_clear_error(monkeypatch, tmp_path):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path))
    with Files({}) as server:
        monkeypatch.setattr(vocabularies, "_OPENAI", f"{server.url}/")
        with pytest.raises(GptlabError, match=r"(?s)HTTP status 404.*o200k_base.*--tokenizer bpe"):
            vocabularies.fixed("o200k_base")


def test_tokens_are_cached_by_content_and_a_damaged_cache_is_rebuilt(monkeypatch, tmp_path):
    monkeypatch.setenv("GPTLAB_CACHE", str(tmp_path / "cache"))
    expected = texts(load(prose(200)))
    with monkeypatch.context() as patch:
        patch.setattr(Text, "__init__", None)  # reading the text again would raise
        assert texts(load(prose(200))) == expected
    assert texts(load(prose(200).replace("cat", "bat"))) != expected
    for path in tmp_path.glob("cache/**/train.bin"):
        os.truncate(path, 10)
    assert texts(load(prose(200))) == expected
    for path in tmp_path.glob("cache/**/val.bin"):
        zero_a_stretch(path)
    assert texts(load(prose(200))) == expected


def test_longest_copy_is_found_in_characters():
    corpus = load(
        f"昨日は雨だった。{MARK}今日は友達と映画を見た。", tokenizer="byte", split="100/0/0"
    )
    sample = "明日は雨だ。彼は友達と映画を撮る"
    assert longest_copy(sample, corpus.train.tokens, corpus.tokenizer) == "は友達と映画を"
    assert longest_copy("xyz", corpus.train.tokens, corpus.tokenizer) == ""


def test_a_short_last_document_does_not_become_the_whole_validation_split():
    corpus = load(MARK.join(["word " * 200] * 25 + ["hi"]), tokenizer="byte", split="99/1")
    assert corpus.val.bytes == pytest.approx(250, abs=5)
