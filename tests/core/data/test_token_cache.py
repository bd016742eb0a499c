"""The token cache depends on the code that reads and tokenizes text, and on no other code."""

import ast
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from gptlab.config.schema import DataConfig
from gptlab.data import count_characters
from gptlab.data.text import Text
from gptlab.data.token_cache import tokenizing_files
from gptlab.support.source_code import code_tree, parse_file
from helpers import ROOT, process
from helpers.corpora import plain_registry, write

READERS = "variants/gptlab_variants/readers"
LOAD = """
import json, sys
from gptlab.config.schema import DataConfig
from gptlab.data import token_cache
from gptlab.plugins.load import load_registry

tokenized = []
write_tokens = token_cache._CacheEntry._write_tokens
token_cache._CacheEntry._write_tokens = lambda *args: tokenized.append(write_tokens(*args))
config = DataConfig((sys.argv[1],), tokenizer="byte", split="100/0/0")
corpus = token_cache.load_corpus(config, load_registry())
text = corpus.tokenizer.decode(corpus.train.tokens.read(0, 999).tolist())
print(json.dumps([text, "tokenized" if tokenized else "cached"]))
"""


@pytest.fixture
def load_with_copy(tmp_path):
    """Copy the source, and return a function that loads a corpus with the copy, however edited."""
    for part in ("core", "variants"):
        shutil.copytree(ROOT / part, part)
    env = {
        "PYTHONPATH": os.pathsep.join(str(tmp_path / part) for part in ("core", "variants")),
        "GPTLAB_CACHE": str(tmp_path / "cache"),
    }
    return lambda data: process(data, command=[sys.executable, "-c", LOAD], env=env).ok().json


def edit(path, old, new):
    text = Path(path).read_text(encoding="utf-8")
    assert old in text
    Path(path).write_text(text.replace(old, new), encoding="utf-8")


def append(path, code):
    with Path(path).open("a", encoding="utf-8") as file:
        file.write(f"\n{code}\n")


@pytest.mark.long
def test_only_an_edit_to_the_code_that_makes_tokens_tokenizes_again(load_with_copy):
    page = write({"a.html": "<title>Menu</title><p>Tea <b>and</b> cake</p>"})
    assert load_with_copy(page) == ["Tea and cake", "tokenized"]

    edit(f"{READERS}/xml.py", "is not well-formed XML", "is broken XML")
    edit(f"{READERS}/html.py", "Yield the visible text", "Yield the words")
    edit("core/gptlab/ingest/decoding.py", "has a NUL character", "holds a zero byte")
    edit("core/gptlab/data/vocabularies.py", "which needs no download", "which works offline")
    edit("core/gptlab/data/notices.py", "will look better than it is", "is too low")
    for file in ("model/gpt.py", "training/loop.py", "data/batches.py"):
        append(f"core/gptlab/{file}", "EDITED = True")
    append("variants/gptlab_variants/rope.py", "EDITED = True")
    assert load_with_copy(page) == ["Tea and cake", "cached"]

    edit(f"{READERS}/html.py", '_HIDDEN_TAGS = ("title", ', "_HIDDEN_TAGS = (")
    assert load_with_copy(page) == ["Menu\n\nTea and cake", "tokenized"]

    edit("core/gptlab/data/concat.py", "return text.encode()", "return text.upper().encode()")
    assert load_with_copy(page) == ["MENU\n\nTEA AND CAKE", "tokenized"]


NEW_READER = """
from gptlab import Format, hookimpl

def read(file):
    yield file.text().partition("\\n\\n")[2]

@hookimpl
def gptlab_formats():
    return [Format("mail", [".eml"], read)]
"""


@pytest.mark.long
def test_a_built_in_format_is_added_with_one_new_file(load_with_copy):
    Path("variants/gptlab_variants/mail.py").write_text(NEW_READER, encoding="utf-8")
    folder = write({"a.eml": "Subject: Tea\n\nCome at five."})
    assert load_with_copy(folder) == ["Come at five.", "tokenized"]
    edit("variants/gptlab_variants/mail.py", "[2]", "[0]")
    assert load_with_copy(folder) == ["Subject: Tea", "tokenized"]


def test_the_key_covers_decoding_splitting_and_tokenizing():
    names = {file.stem for file in tokenizing_files()}
    assert {"unpacking", "decoding", "fields", "concat", "text", "findings"} <= names
    assert {"tokenizer", "vocabularies", "token_cache"} <= names


def test_no_message_is_part_of_the_key():
    """Write a message inside the call of GptlabError, or in notices.py, to reword it for free."""

    def strings_in(tree):
        if isinstance(tree, list):
            return [text for child in tree for text in strings_in(child)]
        return [ast.literal_eval(tree)] if tree[0] in "'\"" else []

    files = [*tokenizing_files(), *(ROOT / READERS).glob("*.py")]
    strings = [text for file in files for text in strings_in(code_tree(parse_file(file)))]
    assert "corpus.json" in strings
    assert [text for text in strings if re.search(r"\w \w+\.(\s|$)", text)] == []


def test_the_training_splits_characters_are_counted_once(monkeypatch):
    files = {"train.txt": "猫a猫<|endoftext|>🐈", "val.txt": "犬"}
    config = DataConfig((write(files),))
    counts = count_characters(config, plain_registry())
    assert counts == {"猫": 2, "a": 1, "\n": 1, "🐈": 1}
    monkeypatch.setattr(Text, "__init__", None)  # reading the text again would raise
    assert count_characters(config, plain_registry()) == counts
    tokens = DataConfig((write({"train.bin": bytes(8)}, "tokens"),))
    assert count_characters(tokens, plain_registry()) == {}
