"""Files as people save them give the tokens of the clean corpus, or a message."""

import gzip
import hashlib
import io
import json
import re
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gptlab
from gptlab import GptlabError
from gptlab.ingest import hub as hub_module
from gptlab.ingest import unpacking
from helpers import InterruptAt, prose
from helpers.corpora import load, text_of, write
from helpers.servers import Files, Hub

ENTRIES = ["今日は晴れ。\n猫と遊んだ。", "雨 & 風。\n本を読んだ。", "two\u3000words"]
CLEAN = "<|endoftext|>".join(ENTRIES)


def each(suffix, save):
    return {
        f"{number}{suffix}": save(entry) for number, entry in zip((2, 9, 10), ENTRIES, strict=True)
    }


def xml(entry, encoding="UTF-8"):
    head = f'<?xml version="1.0" encoding="{encoding}"?>\n' if encoding else ""
    return f"{head}<day><title>題</title>\n<body>{entry.replace('&', '&amp;')}</body></day>\n"


def lines(separator="\n", entries=ENTRIES):
    return separator.join(json.dumps({"id": 1, "body": e}, ensure_ascii=False) for e in entries)


def parquet(entries=ENTRIES, kind=None):
    buffer = io.BytesIO()
    pq.write_table(pa.table({"id": range(len(entries)), "body": pa.array(entries, kind)}), buffer)
    return buffer.getvalue()


BODY = {"field": "body"}
SAVED = {
    "one file each": (each(".txt", str), {}),
    "marks": ({"all.md": f"<|endoftext|>{CLEAN}<|endoftext|>\n"}, {}),
    "byte-order mark": (each(".txt", lambda e: e.encode("utf-8-sig")), {}),
    "utf-16": (each(".TXT", lambda e: e.replace("\n", "\r\n").encode("utf-16")), {}),
    "utf-16 big-endian": (each(".txt", lambda e: ("\ufeff" + e).encode("utf-16-be")), {}),
    "crlf": (each(".Md", lambda e: e.replace("\n", "\r\n")), {}),
    "cr": (each(".txt", lambda e: e.replace("\n", "\r")), {}),
    "shift-jis": (each(".txt", lambda e: e.encode("cp932")), {"encoding": "Shift-JIS"}),
    "cp932": (each(".txt", lambda e: e.encode("cp932")), {"encoding": "cp932"}),
    "gzip": (each(".txt.GZ", lambda e: gzip.compress(e.encode())), {}),
    "xml": (each(".xml", xml) | {"index.xml": "<list><a>b</a></list>", "3.xml": ""}, BODY),
    "xml in one file": (
        {"a.xml": f"<d xmlns='urn:x'>{''.join(xml(e, None) for e in ENTRIES)}</d>"},
        BODY,
    ),
    "xml shift-jis": (each(".XML", lambda e: xml(e, "Shift_JIS").encode("cp932")), BODY),
    "xml undeclared": (
        each(".xml", lambda e: xml(e, None).encode("cp932")),
        BODY | {"encoding": "sjis"},
    ),
    "xml utf-16": (each(".xml", lambda e: xml(e, "UTF-16").encode("utf-16")), BODY),
    "xml saved again as utf-16": (each(".xml", lambda e: xml(e).encode("utf-16")), BODY),
    "xml bom crlf": (
        each(".xml", lambda e: xml(e).replace("\n", "\r\n").encode("utf-8-sig")),
        BODY,
    ),
    "xml after a blank line": (each(".xml", lambda e: "\n" + xml(e)), BODY),
    "jsonl": ({"a.jsonl": lines()}, BODY),
    "jsonl blank lines": ({"a.JSONL": (lines("\r\n \r\n") + "\r\n").encode("utf-16")}, BODY),
    "jsonl crlf inside": (
        {"a.jsonl": lines(entries=[e.replace("\n", "\r\n") for e in ENTRIES])},
        BODY,
    ),
    "jsonl gzip and null": (
        {"a.json.gz": gzip.compress(lines(entries=[None, *ENTRIES]).encode())},
        BODY,
    ),
    "parquet": ({"a.parquet": parquet([*ENTRIES, None, ""])}, BODY),
    "parquet gzip": ({"a.parquet.gz": gzip.compress(parquet(kind=pa.large_string()))}, BODY),
}


@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_clean_text(way):
    files, settings = SAVED[way]
    Path("clean.txt").write_bytes(CLEAN.encode())
    corpus = load(write(files), **settings)
    assert text_of(corpus) == CLEAN
    assert corpus.fingerprint == load(str(Path("clean.txt").absolute())).fingerprint
    assert (corpus.train.bytes, corpus.train.documents) == (len("".join(ENTRIES).encode()), 3)


def test_marks_and_line_endings_that_span_chunks(monkeypatch):
    monkeypatch.setattr(unpacking, "CHUNK_SIZE", 5)
    assert text_of(load(write({"a.txt": (CLEAN + "!").replace("\n", "\r\n")}))) == CLEAN + "!"


def test_stray_files_are_skipped_and_named(cli):
    strays = {".DS_Store": b"\0\1", "photo.JPG": b"\xff\xd8", "._2.txt": b"\0", "5.txt": " \n"}
    folder = write(each(".txt", str) | strays | {".git/config.txt": "x", "blob.bin": b"\0"})
    assert text_of(load(folder)) == text_of(load(f"{folder}/*.[tJ]*")) == CLEAN
    stderr = cli("inspect", data=folder, tokenizer="byte", context=4).ok().err
    assert all(name in stderr for name in (*strays, ".git", "blob.bin"))


def test_a_glob_that_the_shell_expanded(cli):
    files = sorted(Path(write({f"{day}.txt": "A day." for day in range(3000)})).iterdir())
    report = cli("inspect", "--data", *files, split="100/0/0", context=4, json=True).json
    assert report["corpus"]["train"]["documents"] == 3000


LAUGHS = "".join(f'<!ENTITY e{i + 1} "{f"&e{i};" * 10}">' for i in range(9))
BAD = {
    "undecodable": ({"a.txt": b"ok\nok\n" + "猫".encode("cp932")}, {}, "a.txt, line 3.*--encoding"),
    "utf-16 unmarked": ({"a.txt": "ok".encode("utf-16-le")}, {}, "a.txt, line 1.*utf-16le"),
    "bad encoding": ({"a.txt": "ok"}, {"encoding": "klingon"}, "Unknown --encoding"),
    "not a text encoding": ({"a.txt": "ok"}, {"encoding": "zip"}, "Unknown --encoding"),
    "cut gzip": ({"a.txt.gz": gzip.compress(b"hello" * 99)[:-9]}, {}, "a.txt.gz past byte"),
    "bad json": ({"a.jsonl": lines() + '\n{"body": oops}'}, BODY, "a.jsonl, line 4,.*column 10"),
    "json list": ({"a.jsonl": "[1]"}, BODY, "no text key 'body'.*Candidates: none"),
    "deep json": ({"a.jsonl": "[" * 10**5}, BODY, "line 1, is nested too deeply"),
    "surrogate": ({"a.jsonl": '{"body": "\\ud83d"}'}, BODY, "line 1,.*surrogate"),
    "no field json": ({"a.jsonl": lines()}, {}, "--field. Candidates: body"),
    "no field xml": (each(".xml", xml), {}, "--field. Candidates: title, body"),
    "no field parquet": ({"a.parquet": parquet()}, {}, "--field. Candidates: body"),
    "wrong field": (each(".xml", xml), {"field": "bdoy"}, "Did you mean body"),
    "number field": ({"a.jsonl": lines()}, {"field": "id"}, "no text key 'id'"),
    "field for plain text": ({"a.txt": "ok"}, BODY, "only plain text"),
    "bad xml": ({"a.xml": "<a>\n<body>x & y</body></a>"}, BODY, "a.xml.*line 2"),
    "cut xml": ({"a.xml": "<a><body>x</body><body>y"}, BODY, "a.xml is not well-formed"),
    "entity bomb": (
        {"a.xml": f'<!DOCTYPE a [<!ENTITY e0 "ha">{LAUGHS}]><body>&e9;</body>'},
        BODY,
        "a.xml",
    ),
    "cut parquet": ({"a.parquet": parquet()[:-20]}, BODY, "a.parquet is not a complete"),
    "only images": ({"a.png": b"x"}, {}, "No text in.*a.png"),
    "only empty": ({"a.txt": ""}, {}, "no text in a.txt"),
}


@pytest.mark.parametrize("way", BAD)
def test_bad_input_names_the_file_the_place_and_the_remedy(way):
    files, settings, message = BAD[way]
    with pytest.raises(GptlabError, match=message):
        load(write(files), **settings)


def test_xml_never_reads_an_outside_entity():
    secret = Path("secret.txt").absolute()
    secret.write_text("hunter2")
    document = f'<!DOCTYPE a [<!ENTITY x SYSTEM "{secret.as_uri()}">]><a><body>hi &x;</body></a>'
    with pytest.raises(GptlabError, match="outside the file") as caught:
        load(write({"a.xml": document}), **BODY)
    assert "hunter2" not in str(caught.value)


def test_too_little_text_reports_how_much_is_needed(cli):
    cli(data=write({"a.txt": "x" * 40}), tokenizer="byte").refused("36 tokens", "at least 65")
    assert not Path("runs").exists()


def test_tiny_shakespeare_is_downloaded_once_and_its_hash_checked(monkeypatch, tmp_path):
    monkeypatch.setenv("GPTLAB_CACHE", str(tmp_path))
    with Files({"/input.txt": b"To be"}) as server:
        monkeypatch.setenv("GPTLAB_TINYSHAKESPEARE_URL", f"{server.url}/input.txt")
        with pytest.raises(GptlabError, match="wrong SHA-256"):
            load("tinyshakespeare")
        monkeypatch.setattr(hub_module, "_SHAKESPEARE_SHA256", hashlib.sha256(b"To be").hexdigest())
        assert text_of(load("tinyshakespeare")) == text_of(load("tinyshakespeare")) == "To be"
        assert len(server.requests) == 2


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The real client, whose settings are read at import, against a stand-in."""
    with Hub({}) as server:
        monkeypatch.setenv("GPTLAB_CACHE", str(tmp_path / "cache"))
        address = f"{server.url}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        settings = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": address}
        settings |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        yield server


def test_a_hub_data_set_downloads_only_what_its_first_part_needs(hub, cli):
    hub.files = {"README.md": b"# Card", "data/test-0.parquet": parquet(["held out"])}
    hub.files |= {f"data/train-{index}.parquet": parquet() for index in range(3)}
    flags = {"field": "body", "max_documents": 5, "split": "100/0/0", "context": 4}
    report = cli("inspect", data="hf:owner/name", json=True, **flags).ok().json
    fetched = {Path(path).name for method, path, _ in hub.requests if "/resolve/" in path}
    assert fetched == {"train-0.parquet", "train-1.parquet"}
    assert report["corpus"]["train"]["bytes"] == len("".join(ENTRIES + ENTRIES[:2]).encode())


def records(*names):
    return {name: json.dumps({"body": f"{name} ".ljust(988, ".")}).encode() for name in names}


def downloads(hub):
    return [path for _, path, _ in hub.requests if "/resolve/" in path]


SEVERAL = {
    "configs": ["raw/train-0.jsonl", "v1/train-0.jsonl", "v1/validation-0.jsonl"],
    "dumps": ["data/2013/000.jsonl", "data/2014/000.jsonl", "sample/10BT/000.jsonl"],
    "split folders": ["de/train/0.jsonl", "en/train/0.jsonl"],
    "only by its card": ["de.jsonl", "en.jsonl"],
}


@pytest.mark.parametrize("layout", SEVERAL)
def test_a_hub_data_set_of_several_corpora_asks_for_one(layout, hub, tiny, cli):
    hub.files = records(*SEVERAL[layout])
    if "card" in layout:
        hub.card = {"configs": [{"config_name": "de"}, {"config_name": "en"}]}
    settings = tiny | {"data": "hf:owner/name", "field": "body"}
    for command in (["baseline"], ["study", "baseline", "rope"], ["inspect"]):
        message = cli(*command, **settings).refused("corpora, which may overlap", "kB)").err
    assert not downloads(hub)
    one, mixture = re.findall(r"--data '?(hf:\S+?)'?\.\s", message)
    assert list(load(one, **BODY).files) == SEVERAL[layout][:1]
    training = [name for name in SEVERAL[layout] if "validation" not in name]
    assert list(load(mixture, **BODY).files) == training
    stored = load(f"hf:owner/name@{hub.commit}", **BODY)  # as a run of an earlier release has it
    assert list(stored.files) == training
    assert "may overlap" in stored.warnings[0]


@pytest.mark.parametrize(
    "files",
    [
        records("train/chunk1/0.jsonl", "train/chunk2/0.jsonl", "test/chunk1/0.jsonl"),
        {"austen/1.txt": b"a " * 500, "bronte/1.txt": b"b " * 500},
    ],
)
def test_one_corpus_in_several_folders_is_announced_with_its_size_once(files, hub, capsys):
    hub.files = files
    settings = BODY if "austen/1.txt" not in files else {}
    assert not load("hf:owner/name", **settings).warnings
    announcement = "Downloading hf:owner/name as it is read: 2 files (2 kB)."
    assert capsys.readouterr().err.count(announcement) == 1
    load("hf:owner/name", **settings, dedupe=True)
    assert "Downloading" not in capsys.readouterr().err


def test_a_glob_chooses_hub_files_and_a_second_one_adds_their_validation_split(hub):
    hub.files = records(*SEVERAL["configs"], "v1/train-1.jsonl", "v1/train-2.jsonl")
    data = "hf:owner/name/v1/*-[01].jsonl", "hf:owner/name/v1/validation*"
    corpus = load(*data, **BODY, split=None)
    assert (corpus.train.documents, text_of(corpus, "val")[:13]) == (2, "v1/validation")


def test_a_run_and_a_study_keep_their_commit_and_ask_the_hub_no_more(hub, tiny, cli, trained):
    hub.files = {"en/a.txt": prose(300).encode()}
    settings = tiny | {"data": "hf:owner/name/en"}
    with pytest.raises(KeyboardInterrupt):
        gptlab.train(**settings, out="run", plugins=[InterruptAt(2)])
    cli("study", "baseline", "rope", **settings, seeds=1, out="study").ok()
    first = f"hf:owner/name@{hub.commit}/en"
    hub.files = {"en/a.txt": prose(300, seed=1).encode()}
    hub.requests.clear()

    cli("resume", "run").ok()
    cli("study", out="study", seeds=2).ok()
    runs = [gptlab.Run(path) for path in ["run", *Path("study/runs").iterdir()]]
    assert [run.settings["data"] for run in runs] == [[first]] * 5
    assert not hub.requests
    assert "The text or its split has changed" in cli(**settings, init_from="run").ok().err


def test_what_came_from_the_hub_is_read_offline(hub, tiny, cli, monkeypatch):
    cli("export", gptlab.train(**tiny).folder, "model").ok()
    Path("model/tokenizer.json").unlink()  # so that the hub is asked for files that it lacks
    hub.files = {path.name: path.read_bytes() for path in Path("model").iterdir()}
    hub.files |= {"en/a.txt": b"To be"}
    online = gptlab.load("hf:owner/name", device="cpu").logits([1]), load("hf:owner/name/en")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert gptlab.load("hf:owner/name", device="cpu").logits([1]).equal(online[0])
    assert text_of(load("hf:owner/name/en", tokenizer="char")) == text_of(online[1]) == "To be"
    for command in (["inspect", "--data"], ["sample"]):
        cli(*command, "hf:owner/other").refused("Cannot get hf:owner/other")


def fineweb(ids):
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, len(ids)
    return header.tobytes() + np.array(ids, "<u2").tobytes()


def test_token_files_load_with_their_own_split(cli):
    train, val = [i % 65 for i in range(300)], list(range(40))
    bare = {
        "train.bin": np.array(train, "<u2").tobytes(),
        "val.bin": np.array(val, "<u2").tobytes(),
    }
    shards = {"f_train_2.bin": fineweb(train[100:]), "f_train_1.bin": fineweb(train[:100])}
    files = {f"nano/{name}": content for name, content in bare.items()}
    files |= {"nano/meta.pkl": b"not a pickle", "nano/input.txt": "source text"}
    files |= {f"web/{name}": content for name, content in shards.items()}
    root = write(files | {"web/f_val_0.bin": fineweb(val), "cut/train.bin": fineweb(train)[:-2]})
    for kind in ("nano", "web"):
        corpus = load(f"{root}/{kind}", tokenizer=None, vocab_size=65)
        assert corpus.train.tokens.read(0, 999).tolist() == train
        assert corpus.train.tokens.read(98, 103).tolist() == train[98:103]
        assert corpus.val.tokens.read(0, 999).tolist() == val

    small = {"data": f"{root}/nano", "context": 8, "steps": 2, "json": True}
    assert cli(**small, tokenizer="byte").json["val_bpb"] > 0
    summary = cli(**small, vocab_size=65, out="run").json
    assert summary["val_bpb"] is None
    assert cli("eval", "run", json=True).json["loss"] == summary["val_loss"]
    cli("sample", "run").refused("no tokenizer")
    Path("prose.txt").write_text("some text " * 99, encoding="utf-8")
    cli(**small, vocab_size=257, out="wide").ok()
    cli("eval", "wide", data="prose.txt").refused("no tokenizer")
    cli(init_from="wide", data="prose.txt").refused("no tokenizer")
    cli(**small).refused("--vocab-size", "meta.pkl is never read")
    cli(**small, vocab_size=64).refused("holds id 64")
    cli(**small | {"data": f"{root}/cut"}, vocab_size=65).refused("truncated")


def test_what_lies_beside_records_is_not_their_text():
    beside = {"README.md": "About", "convert.py": "pass", "settings.json": "{\n}"}
    corpus = load(write(each(".xml", xml) | beside), **BODY)
    assert (text_of(corpus), set(corpus.skipped)) == (CLEAN, set(beside))


def test_runs_inside_the_data_folder_are_not_text(tiny, cli, monkeypatch):
    monkeypatch.chdir(write({"a.txt": CLEAN * 9}))
    first = cli(**tiny | {"data": "."}, json=True).ok().json
    cli("eval", first["folder"]).ok()
    assert text_of(load(f"{Path.cwd()}/**/*.txt")) == CLEAN * 9
    cli(**tiny | {"data": "."}, out=".").refused("one folder")


def test_files_of_one_name_in_two_folders_stay_apart():
    root = write({"2023/01.txt": "old", "2024/01.txt": "new"})
    assert list(load(f"{root}/2023", f"{root}/2024").files) == ["2023/01.txt", "2024/01.txt"]
