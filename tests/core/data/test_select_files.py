"""Which files are the corpus and its splits, and that each error's remedy works."""

import gzip
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import gptlab
from gptlab import GptlabError
from gptlab.data import token_cache
from gptlab.storage.migrations import select_files_as_first_release
from helpers import prose
from helpers.corpora import documents_of, load, text_of, write

TRAIN, VAL, TEST = (prose(300, seed) for seed in (1, 2, 3))


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "valid.txt", "test.txt"),
        ("Train.TXT", "VAL.txt", "Test.md"),
        ("wiki.train.txt", "wiki.validation.txt", "wiki.test.txt"),
        ("train/1.txt", "dev/1.txt", "test/1.txt"),
        ("train/test1.txt", "val/1.txt", "test/a train ride.txt"),
        ("corpus.txt", "val.txt", "test.txt"),
    ],
)
@pytest.mark.parametrize("split", [None, "70/20/10"])
def test_files_named_for_a_split_go_to_it(names, split):
    files = dict(zip(names, (TRAIN, VAL, TEST), strict=True)) | {"README.md": "About"}
    corpus = load(write(files), split=split)
    assert [text_of(corpus, name) for name in corpus.splits] == [TRAIN, VAL, TEST]
    assert f"val is {names[1]}; test is {names[2]}" in corpus.notes[0]


def test_one_more_file_does_not_undo_the_names():
    files = {"a_train.txt": TRAIN, "a_dev.txt": VAL, "a_test.txt": TEST, "vocab.txt": "the cat"}
    corpus = load(write(files), split=None)
    assert [documents_of(corpus, name) for name in corpus.splits] == [
        [TRAIN, "the cat"],
        [VAL],
        [TEST],
    ]


def test_without_a_validation_file_it_is_cut_from_training_and_never_from_test():
    folder = write({"train.txt": "a" * 900 + "b" * 100, "test.txt": TEST})
    corpus = load(folder, split=None)
    assert [text_of(corpus, name) for name in corpus.splits] == ["a" * 900, "b" * 100, TEST]
    assert load(folder, split="40/40/20").val.bytes == 500
    assert len(documents_of(load(folder, split="100/0/0"))) == 2


def test_max_documents_leaves_every_named_split_some():
    files = {f"{name}.txt": "one<|endoftext|>two<|endoftext|>3" for name in ("train", "val")}
    corpus = load(write(files), split=None, max_documents=2)
    assert documents_of(corpus) == documents_of(corpus, "val") == ["one", "two"]


@pytest.mark.parametrize(
    "names",
    [
        ("a train ride.md", "driving test.md", "home.md"),
        ("people/Val.md", *(f"{day}.md" for day in range(9))),
        ("test.txt",),
        ("valid.txt", "test.txt"),
        ("train.py", "test.py", "model.py"),
    ],
)
def test_a_name_that_only_holds_such_a_word_names_no_split(names):
    corpus = load(write(dict.fromkeys(names, TRAIN)), split=None)
    assert not corpus.notes
    assert not corpus.splits["test"].tokens


README = {"README.md": "About these files. " * 9}
BESIDE = {
    "book.pdf": (b"%PDF-1.7" + bytes(9999), "save or export it as plain text"),
    "tiny.rtf": (b"{\\rtf1 Hi}", "save or export it as plain text"),
    "table.xlsx": (b"PK\3\4" + bytes(9999), "save it as CSV"),
    "all.tar.gz": (gzip.compress(bytes(9999)), "unpack it"),
    "film.srt": (TRAIN, "--format text"),
    "wiki.raw": (TRAIN, "its name or a glob"),
    "Inbox": ("From a@example.org Mon\nTo: b\n\n" + TRAIN, "records or markup"),
    "dump": (gzip.compress(TRAIN.encode()), "add .gz to its name"),
    "blob.dat": (bytes(range(256)) * 9, "binary data"),
    "scan.png": (b"x", "only text found"),
}


@pytest.mark.parametrize("name", BESIDE)
def test_a_readme_beside_what_is_skipped_is_never_the_corpus(name):
    content, cause = BESIDE[name]
    folder = write(README | {name: content})
    for data in (folder, f"{folder}/*") if name != "wiki.raw" else (folder,):
        with pytest.raises(GptlabError, match=re.escape(cause)):
            load(data)
    assert documents_of(load(f"{folder}/README.md")) == [README["README.md"]]
    if "--format text" in cause:
        assert documents_of(load(folder, format="text")) == [TRAIN]
    if "glob" in cause:
        assert documents_of(load(f"{folder}/*.raw")) == [TRAIN]
    if ".gz" in cause:
        Path(folder, name).rename(Path(folder, f"{name}.gz"))
        assert documents_of(load(f"{folder}/{name}.gz")) == [TRAIN]


def test_a_readme_does_not_replace_a_linked_folder_or_a_small_table():
    folder = write(README)
    Path(folder, "data").symlink_to(write({"a.txt": TRAIN}, "elsewhere"))
    assert "data is a link" in error_from(folder)
    assert documents_of(load(f"{folder}/data")) == [TRAIN]
    assert "Candidates: id, text" in error_from(
        write({"load.py": TRAIN, "a.csv": "id,text\n1,Hi\n"})
    )


def test_real_text_is_read_beside_small_records_and_heavy_attachments():
    notes = prose(3000)
    small = {"notes.md": notes, "budget.csv": "a,b\n1,2\n", "settings.json": '{"a": "b"}'}
    corpus = load(write(small))
    assert (documents_of(corpus), corpus.warnings) == ([notes], [])
    corpus = load(write({"paper.pdf": bytes(99_999)}))
    assert documents_of(corpus) == [notes]
    assert re.match(r"(?s)Most of --data is skipped: 100 kB.*paper\.pdf", corpus.warnings[0])


def error_from(*data, **settings):
    with pytest.raises(GptlabError) as caught:
        load(*data, **settings)
    return str(caught.value)


@pytest.mark.parametrize(
    "name, raw",
    [
        ("a.csv", "id,text\n1,hi\n"),
        ("a.json", '{"text": "hi"}'),
        ("a.xml", "<text>hi</text>"),
        ("a.dat", '{"text": "hi"}\n'),
        ("a.txt", '{"text": "hi"}\n'),
        ("a.yaml", "text: hi\n"),
    ],
)
def test_syntax_is_trained_on_only_when_it_is_asked_for(name, raw):
    file = f"{write({name: raw})}/{name}"
    assert "--format text" in error_from(file)
    assert text_of(load(file, format="text")) == raw


def test_quotes_that_are_only_text():
    folder = write({"a.tsv": 'id\ttext\n1\t"Hi," she said\n2\t"Go\n'})
    assert "--format unquoted-csv" in error_from(folder, field="text")
    corpus = load(folder, field="text", format="unquoted-csv")
    assert documents_of(corpus) == ['"Hi," she said', '"Go']


def test_the_error_for_mixed_encodings_suggests_no_flag_that_garbles_the_rest():
    folder = write({"1.txt": "Zoë", "2.txt": "café".encode("cp1252")})
    assert re.search(r"(?s)^2\.txt.*applies to every file.*convert this one", error_from(folder))
    assert "every file" not in error_from(f"{folder}/2.txt")
    assert text_of(load(f"{folder}/2.txt", encoding="windows-1252")) == "café"
    assert documents_of(load(write({"2.txt": "café"}))) == ["Zoë", "café"]


def test_character_ids_point_to_the_text_beside_them(tiny, cli):
    ids = (np.arange(400) % 33).astype("<u2").tobytes()
    folder = write({"input.txt": TRAIN, "prepare.py": "#" * 9999, "train.bin": ids, "val.bin": ids})
    del tiny["data"], tiny["tokenizer"]
    stderr = cli(**tiny, data=folder).refused("Or train on the text beside them").err
    cli(*shlex.split(stderr.partition("beside them:")[2]), **tiny, out="run").ok()
    cli("sample", "run").ok()
    stderr = cli(**tiny, data=folder, tokenizer="byte", vocab_size=5000).ok().err
    assert "warning: The largest id in the token files is 32, far below" in stderr


@pytest.mark.parametrize(
    "files, data",
    [
        ({"train.txt": TRAIN, "val.txt": VAL}, ""),
        ({"test.txt": TEST, "train.txt": TRAIN, "more.html": "<p>Hi</p>"}, ""),
        ({"README.md": VAL, "a.csv": "id,text\n" + "1,hi\n" * 999}, ""),
        ({"a.dat": json.dumps({"text": TRAIN})}, "/a.dat"),
    ],
)
def test_a_run_that_read_its_files_as_the_first_release_did_still_finds_its_text(
    files, data, tiny, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(
            token_cache, "select_files", lambda config, _: select_files_as_first_release(config)
        )
        run = gptlab.train(**tiny | {"data": write(files) + data})
    stored = run.record.data
    assert stored.train.bytes + stored.val.bytes == sum(
        len(text.encode()) for name, text in files.items() if not name.endswith((".html", ".csv"))
    )
    assert stored.val.bytes == pytest.approx(stored.train.bytes / 9, abs=4)
    assert run.load().evaluate()["loss"] == run.summary["val_loss"]


def test_a_study_is_not_read_as_text_even_without_its_lock():
    study = {"plan.json": "{}", "report.html": "<p>verdict</p>", "runs/a/log.txt": "loss"}
    files = {"a.txt": "mine"} | {f"s/{name}": text for name, text in study.items()}
    assert documents_of(load(write(files))) == ["mine"]
