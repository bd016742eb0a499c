"""Tables, nested records, archives and documents give their text, and nothing of their syntax."""

import ast
import bz2
import csv
import gzip
import io
import json
import lzma
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gptlab
from gptlab import GptlabError
from gptlab.ingest import unpacking
from gptlab.ingest.unpacking import zstd
from gptlab_variants.readers import json as json_format
from helpers import ROOT, process, prose
from helpers.corpora import documents_of, load, write, zipped

POSTS = ['Zoë said "no", twice;\nthen she left.', "雨の日、本を読んだ。", "3, 4\tand five"]
TEXT = {"field": "text"}


def table(delimiter=",", header=("id", "text", "likes"), above=(), between=()):
    rows = [*above, header]
    for index, post in enumerate(POSTS):
        rows += [[index, post, "1,5"][: len(header)] if len(header) > 1 else [post], *between]
    csv.writer(out := io.StringIO(), delimiter=delimiter).writerows(rows)
    return out.getvalue()


def long_window(content):
    """Return a zstd frame that asks for a window of 2 GB, as `zstd --long=31` writes for a pipe."""
    block_header = (len(content) << 3 | 1).to_bytes(3, "little")
    return b"\x28\xb5\x2f\xfd\0" + bytes([(31 - 10) << 3]) + block_header + content


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), out := io.BytesIO())
    return out.getvalue()


RECORDS = [{"id": index, "text": post} for index, post in enumerate(POSTS)]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
JSON = {
    "array": RECORDS,
    "wrapped": {"meta": {"version": "1"}, "tags": ["a"], "entries": RECORDS},
    "wrapped twice": {"data": {"rows": [{"row": record} for record in RECORDS]}},
    "keyed by id": {f"id{record['id']}": record for record in RECORDS},
    "in several lists": {"2020": RECORDS[:1], "rss": {"item": RECORDS[1:]}},
    "pandas' columns": {"id": {"0": 7}, "text": dict(enumerate(POSTS))},
    "within its namesake": [{"text": {"x": record}} for record in RECORDS],
    "quoting another": [record | {"quoted": {"text": "not mine"}} for record in RECORDS],
    "uneven": [{"id": 9}, RECORDS[0], {"text": None}, *RECORDS[1:]],
    "lists of lines": [{"text": post.split("\n")} for post in POSTS],
    "marked-up runs": [{"text": [p[:2], {"type": "bold", "text": p[2:]}]} for p in POSTS],
}
SAVED = {
    "csv": {"a.csv": table()},
    "csv bom": {"a.CSV": table(header=("text",)).encode("utf-8-sig")},
    "semicolons": {"a.csv": table(";")},
    "tsv": {"a.tsv": table("\t")},
    "pipes": {"a.csv": table("|")},
    "excel's unicode text": {"a.txt": table("\t").encode("utf-16")},
    "title": {"a.csv": table(";", above=[["Posts, all of them"], []])},
    "title that is the field": {"a.csv": table(above=[["Text", "", ""], ["", "", ""]])},
    "title of two cells": {"a.csv": table(above=[["Exported", "2020-01-01"]])},
    "sep line": {"a.csv": "sep=;\r\n" + table(";")},
    "empty rows": {"a.csv": table(between=[[], ["", "", ""]])},
    "header's case": {"a.csv": table(header=("ID", " Text ", "Likes"))},
    "repeated header": {"a.csv": table(between=[["id", "text", "likes"]])},
    "many commas": {"a.csv": table(";", above=[["Posts"]]).replace("1,5", "1,5,a,b,c,d")},
    "table with long names": {"a.dat": table(header=("Entry ID", "Text", "Likes (so far)"))},
    "table with no extension": {"export": table()},
    "csv beside a readme": {"README.md": "About " * 99, "LICENSE.txt": "MIT", "a.csv": table()},
    "json as jq prints it": {"a.jsonl": "\n".join(json.dumps(r, indent=2) for r in RECORDS)},
    "json, a file each": {f"{r['id']}.json": json.dumps(r | {"c": RECORDS}) for r in RECORDS},
    "json lines with no extension": {"AA/wiki_00": LINES},
    "json lines called txt": {"a.txt": LINES},
    "xml with another extension": {
        "a.tei": "<d>" + "".join(f"<text>{post}</text>" for post in POSTS) + "</d>"
    },
    "gz": {"a.csv.gz": gzip.compress(table().encode())},
    "bz2": {"a.jsonl.bz2": bz2.compress(LINES.encode())},
    "xz": {"a.jsonl.XZ": lzma.compress(LINES.encode())},
    "zst in two frames": {
        "a.jsonl.zst": zstd.compress(LINES[:9].encode()) + zstd.compress(LINES[9:].encode())
    },
    "zst with a long window": {"a.jsonl.zst": long_window(LINES.encode())},
    "zip": {
        "a.zip": zipped(
            {"x/a.csv": table(), "__MACOSX/x/a.csv": "\0", "x/me.jpg": "?", "README.txt": "About"}
        )
    },
    "gz in a zip": {"a.zip": zipped({"a.jsonl.gz": gzip.compress(LINES.encode())})},
    "parquet in a zip": {"a.zip": zipped({"a.parquet": parquet(RECORDS)})},
    "nested parquet": {"a.parquet": parquet([{"post": record} for record in RECORDS])},
}
for shape, value in JSON.items():
    SAVED[f"json {shape}"] = {"a.json": json.dumps(value)}
    SAVED[f"json {shape}, indented"] = {"a.json": json.dumps(value, indent=2).encode("utf-16")}


@pytest.mark.parametrize("way", SAVED)
def test_records_give_their_field_and_without_it_list_the_candidates(way):
    folder = write(SAVED[way])
    assert documents_of(load(folder, **TEXT)) == POSTS
    if "pandas" not in way:  # whose keys with text are the rows' numbers
        with pytest.raises(GptlabError, match=r"(?i)with --field. Candidates: .*\btext"):
            load(folder)


@pytest.mark.parametrize("shape", JSON)
def test_json_too_large_to_hold_gives_the_same_documents(shape, monkeypatch):
    monkeypatch.setattr(json_format, "_MAX_IN_MEMORY", 20)
    monkeypatch.setattr(unpacking, "CHUNK_SIZE", 16)
    folder = write({"a.json": json.dumps(JSON[shape], indent=3)})
    assert documents_of(load(folder, **TEXT)) == POSTS


def test_an_export_that_has_the_field_itself_still_gives_its_records():
    folder = write({"a.json": json.dumps({"text": "My export", "items": RECORDS * 4})})
    assert documents_of(load(folder, **TEXT)) == ["My export", *POSTS * 4]


def test_a_file_whose_column_has_another_name_is_not_dropped_quietly():
    folder = write({"a.csv": "id,text\n1,Hi\n", "b.csv": table(header=("id", "body", "x"))})
    assert load(folder, **TEXT).warnings == ["Most of --data gave no text: b.csv."]


@pytest.mark.parametrize(
    "rows",
    [
        ['1\t"Stop\t5', "2\tshe said\t6", '3\tnow"\t7'],
        ['1\t"Stop\t5', '2\tnow\t6"'],
        ['1\t"Stop\t5"', "2\tnow\t6"],
    ],
)
def test_stray_quotes_never_merge_the_cells_of_a_tsv_file(rows):
    folder = write({"a.tsv": "\n".join(["id\ttext\tlikes", "0\tHi\t4", *rows])})
    with pytest.raises(GptlabError, match=r"from line 3,.*unquoted-csv.*quoted-csv"):
        load(folder, **TEXT)
    texts = [row.split("\t")[1] for row in rows]
    assert documents_of(load(folder, **TEXT, format="unquoted-csv")) == ["Hi", *texts]
    assert documents_of(load(folder, **TEXT, format="quoted-csv"))[1].startswith("Stop\t5")


def test_indented_code_in_a_quoted_cell_is_not_taken_for_rows():
    code = "def f():\n\tx = 1\n\treturn x"
    assert documents_of(load(write({"a.tsv": f'id\ttext\n1\t"{code}"\n'}), **TEXT)) == [code]


def test_xml_records_that_lack_a_field_stay_apart():
    folder = write({"a.xml": "<a><p><b>0</b></p><p><t>One</t><b>1</b></p><p><b>2</b></p></a>"})
    assert documents_of(load(folder, field=("t", "b"))) == ["0", "One\n1", "2"]


def test_html_is_read_to_its_end_however_it_is_nested():
    page = "<html><body>" + "<font>猫<ruby>が<rt>ga</ruby>\f<br>" * 3000 + "</html><p>End"
    assert documents_of(load(write({"a.html": page}))) == ["猫が\n" * 3000 + "\nEnd"]


def test_records_without_the_field_are_counted():
    folder = write({"a.json": json.dumps(JSON["uneven"])})
    assert load(folder, **TEXT).notes == ["Skipped 2 records with no text."]


def turns(*messages):
    return [{"role": "user", "content": each} for each in messages]


CHATS = [turns("Hi", [{"type": "text", "text": "Hello"}]), turns("Bye", None, "Go well")]


@pytest.mark.parametrize(
    "files",
    [
        {"a.jsonl": "\n".join(json.dumps({"messages": chat}) for chat in CHATS)},
        {"a.jsonl": "\n".join(map(json.dumps, CHATS))},
        {"a.json": json.dumps({"chats": [{"messages": chat} for chat in CHATS]}, indent=1)},
        {f"{i}.json": json.dumps({"messages": chat}, indent=1) for i, chat in enumerate(CHATS)},
        {f"{i}.json": json.dumps(chat) for i, chat in enumerate(CHATS)},
        {"a.parquet": parquet([{"m": turns("Hi", "Hello")}, {"m": turns("Bye", "Go well")}])},
    ],
)
def test_a_conversation_is_one_document(files):
    assert documents_of(load(write(files), field="content")) == ["Hi\nHello", "Bye\nGo well"]


ARTICLES = [{"body": "First.", "title": "One"}, {"body": "Second.", "title": "Two"}]


@pytest.mark.parametrize(
    "files",
    [
        {"a.csv": "Body,Title\nFirst.,One\nSecond.,Two\n"},
        {"a.json": json.dumps(ARTICLES)},
        {"a.json": json.dumps([{"title": a["title"], "x": {"body": a["body"]}} for a in ARTICLES])},
        {"a.json": json.dumps([{"body": a["body"], "x": {"title": a["title"]}} for a in ARTICLES])},
        {"a.parquet": parquet(ARTICLES)},
        {
            "a.xml": "<a><p><body>First.</body><title>One</title></p>"
            "<p><body>Second.</body><title>Two</title></p></a>"
        },
    ],
)
def test_several_fields_are_joined_in_the_order_of_the_flags(files, cli):
    flags = "--data", write(files), "--field", "title", "--field", "body", "--split", "100/0/0"
    excerpts = cli("inspect", *flags, json=True).ok().json["excerpts"]
    assert [line for lines in excerpts["train"] for line in lines][:2] == ["One", "First."]
    assert documents_of(load(flags[1], field=("title", "body"))) == ["One\nFirst.", "Two\nSecond."]
    cli("inspect", *flags, "--field", "tilte").refused("'tilte'", "Did you mean title")


def test_one_field_is_stored_as_it_always_was_and_several_resume(tiny, cli):
    folder = write({"a.json": json.dumps(ARTICLES * 20)})
    assert gptlab.train(**tiny | {"data": folder}, field=["body"]).settings["field"] == "body"
    run = gptlab.train(**tiny | {"data": folder}, field=["title", "body"])
    assert cli("eval", run.folder, json=True).json["loss"] == run.summary["val_loss"]


WORD = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
ODT = 'xmlns:t="urn:oasis:names:tc:opendocument:xmlns:text:1.0"'
PAGE = "<!DOCTYPE html><style>p{}</style><h1>Caf&eacute;</h1><p>One <b>tw</b>o.</p>"
DOCUMENTS = {
    "a.docx": (
        zipped(
            {
                "word/document.xml": f"<w:document {WORD}><w:p><w:pPr><w:tabs><w:tab/></w:tabs>"
                "</w:pPr><w:r><w:t>Ca</w:t></w:r>\n <w:del><w:r><w:tab/></w:r></w:del><w:r><w:t>fé"
                "</w:t><w:br/></w:r></w:p><w:p><w:r><w:t>One two.</w:t></w:r></w:p></w:document>"
            }
        )
    ),
    "a.odt": zipped(
        {
            "content.xml": f"<d {ODT}><t:h>Café<t:line-break/></t:h><t:p>One<t:s/><t:span>two"
            "</t:span><t:note><t:p>A footnote</t:p></t:note>.</t:p></d>"
        }
    ),
    "a.html": PAGE,
    "page.saved": PAGE,
    "a.ipynb": json.dumps(
        {"cells": [{"source": ["Ca", "fé"], "outputs": ["iVBOR"]}, {"source": "One two."}]}
    ),
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_a_document_gives_what_its_author_wrote(name):
    folder = write({name: DOCUMENTS[name], "README": "About"})
    assert documents_of(load(folder)) == documents_of(load(f"{folder}/{name}"))
    assert documents_of(load(folder)) == ["Café\n\nOne two."]


@pytest.mark.parametrize(
    "text",
    [
        "[01/02/2022, 10:00] A: hi\n[01/02/2022, 10:01] B: so, then\n" * 9,
        "Roses are red, violets are blue\nSugar is sweet, and so are you\n" * 9,
        "<|endoftext|>{a brace} and <b>old</b> habits",
        "[[A link]] to start with",
        "<alice> hi\n<bob> bye </3",
        "<html> is the first tag that one learns",
        '["Hello", "she said", and then she left',
    ],
)
def test_prose_under_an_unknown_extension_is_not_taken_for_records(text):
    folder = write({"a.log": text})
    assert documents_of(load(f"{folder}/a.log")) == [text.removeprefix("<|endoftext|>")]


BAD = {
    "a row too wide": ({"a.csv": "id,text\n1,fine\n2,well, no\n3,ok\n"}, "line 3, has 3 cells"),
    "an open quote": ({"a.csv": 'id,text\n1,"fine\n2,ok\n'}, "from line 2, whose quotes"),
    "only a header": ({"a.csv": "id,text\n", "b.json": "", "c.xml": ""}, "no text in a.csv, c"),
    "twin columns": ({"a.csv": "Text,TEXT\na,b\n"}, "2 columns called 'text'"),
    "cut json": ({"a.json": json.dumps(RECORDS, indent=1)[:-9]}, "a.json, line 12, is not valid"),
    "cut zip": ({"a.zip": zipped({"a.jsonl": LINES})[:-9]}, "Cannot read a.zip"),
    "cut zst": ({"a.jsonl.zst": zstd.compress(LINES.encode())[:-9]}, "Cannot read a.jsonl.zst"),
    "not xz": ({"a.jsonl.xz": LINES}, "Cannot read a.jsonl.xz"),
    "a wrong field beside text": ({"a.csv": "id,body\n1,a\n", "b.md": "Hi"}, "no text column"),
}


@pytest.mark.parametrize("way", BAD)
def test_damaged_records_are_rejected_with_their_location(way):
    with pytest.raises(GptlabError, match=BAD[way][1]):
        load(write(BAD[way][0]), **TEXT)


BOMBS = {
    "a.txt.gz": gzip.compress,
    "a.txt.bz2": bz2.compress,
    "a.txt.xz": lzma.compress,
    "a.txt.zst": zstd.compress,
    "a.zip": lambda raw: zipped({f"{i}.txt": raw[: len(raw) // 40] for i in range(40)}),
    "b.zip": lambda raw: zipped({f"{i}.txt.gz": gzip.compress(raw[:90_000]) for i in range(40)}),
    "a.docx": lambda raw: zipped({"word/document.xml": raw}),
}


@pytest.mark.parametrize("name", BOMBS)
def test_every_compression_has_the_same_limit(name, monkeypatch):
    monkeypatch.setattr(unpacking, "RECORD_LIMIT", 10**5)
    with pytest.raises(GptlabError, match="decompression bomb"):
        load(write({name: BOMBS[name](b"a" * 4 * 10**6)}))


@pytest.mark.parametrize("name", BOMBS)
def test_the_limit_holds_for_a_whole_folder_and_its_other_files_are_not_read(name, monkeypatch):
    monkeypatch.setattr(unpacking, "RECORD_LIMIT", 10**6)
    monkeypatch.setattr(unpacking, "EXPANSION_LIMIT", 20)
    length = 20_000 if name == "b.zip" else 800_000  # which holds its text 40 times
    small = BOMBS[name](b"<p><t>" + b"a" * length + b"</t></p>")
    assert load(write({name: small}, "one")).train.bytes >= 800_000
    files = {f"{index}{name}": small for index in range(2)} | {"9.txt": b"not UTF-8: \xff"}
    with pytest.raises(GptlabError, match=f"decompression bomb does: 0{name}"):
        load(write(files))


def test_files_that_expand_as_text_does_have_no_limit_in_all(monkeypatch):
    monkeypatch.setattr(unpacking, "RECORD_LIMIT", 1000)
    files = {f"{index}.txt.gz": gzip.compress(prose(500).encode()) for index in range(9)}
    assert documents_of(load(write(files | {"a.zip": zipped(files)}))) == [prose(500)] * 18


def array(ids, dtype):
    np.save(out := io.BytesIO(), np.array(ids, dtype))
    return out.getvalue()


IDS = [5, 70_000, 3, 99_999, 0, 256]


@pytest.mark.parametrize(
    "name, save",
    [
        ("train.bin", lambda ids: np.array(ids, "<u4").tobytes()),
        ("train.bin", lambda ids: np.array(ids, "<i8").tobytes()),
        ("train.bin", lambda ids: array(ids, "<u4")),
        ("x_train_01.npy", lambda ids: array(ids, ">i4")),
        ("train/0.npy", lambda ids: array([ids[:3], ids[3:]], "<i8")),
    ],
)
@pytest.mark.parametrize("vocab_size", [100_000, 300])
def test_token_files_of_any_width(name, save, vocab_size):
    ids = [id % vocab_size for id in IDS]
    corpus = load(write({name: save(ids), "README.md": "?"}), tokenizer=None, vocab_size=vocab_size)
    assert corpus.train.tokens.read(0, 99).tolist() == ids
    assert not corpus.warnings


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("train.bin", np.array(IDS, "<u4").tobytes(), "holds id 99999"),
        ("train.npy", array([1, -100], "<i4"), "holds id -100"),
        ("train.npy", array([1.5], "<f4"), "holds float32"),
        ("train.npy", array([{}], object), "not a complete array"),
        ("train.npy", array(IDS, "<u4")[:-3], "not a complete array"),
    ],
)
def test_ids_that_cannot_be_right_are_rejected(name, content, message):
    with pytest.raises(GptlabError, match=message):
        load(write({name: content}), tokenizer=None, vocab_size=50_257)


READER = """
import gptlab

def read(file):
    for block in file.text().split("\\n\\n"):
        yield " ".join(block.splitlines()[2:])

@gptlab.hookimpl
def gptlab_formats():
    return [gptlab.Format("subtitles", [".srt"], read)]
"""
SUBTITLES = "".join(f"{i}\r\n00:0{i} --> 00:09\r\nLine {i}\r\nof ten\r\n\r\n" for i in range(10))


def test_a_reader_in_one_file_is_part_of_the_caches_key(tiny, cli):
    folder = write({"a.SRT.gz": gzip.compress(SUBTITLES.encode())})
    Path("reader.py").write_text(READER, encoding="utf-8")
    assert documents_of(load(folder, plugins=["reader.py"]))[3] == "Line 3 of ten"
    cli(**tiny | {"data": folder}, plugin="reader.py", out="run").ok()
    cli("eval", "run", plugin="reader.py").ok()
    cli("eval", "run").refused("reader.py read it", "--plugin")
    cli(init_from="run").refused("reader.py read the text", "--plugin")
    Path("reader.py").write_text(READER.replace('" ".join', '"/".join'), encoding="utf-8")
    assert documents_of(load(folder, plugins=["reader.py"]))[3] == "Line 3/of ten"
    Path("reader.py").write_text(READER.replace('" ".join(', "len("), encoding="utf-8")
    with pytest.raises(GptlabError, match=r"a\.SRT\.gz as subtitles: TypeError"):
        load(folder, plugins=["reader.py"])


def test_a_reader_with_no_file_is_never_cached_and_may_replace_ours():
    class Reader:
        def __init__(self, change):
            self.change = change

        @gptlab.hookimpl
        def gptlab_formats(self):
            def read(file):
                return file.pick({"k": self.change(line.strip())} for line in file.lines())

            return [gptlab.Format("mine", ".csv", read)]

    folder = write({"a.csv": "Ab\nCd"})
    for change in (str.upper, str.lower):
        documents = documents_of(load(folder, plugins=[Reader(change)], field="k"))
        assert documents == [change("Ab"), change("Cd")]
    with pytest.raises(GptlabError, match="Two plugins read the same files"):
        load(folder, plugins=[Reader(str.upper), Reader(str.lower)])


def test_the_built_in_readers_use_no_private_member_of_a_data_file():
    files = sorted((ROOT / "variants" / "gptlab_variants" / "readers").glob("*.py"))
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    assert "report_fields" in {node.attr for node in attributes}
    private = [node for node in attributes if node.attr[0] == "_" and node.attr != "__init__"]
    assert [ast.unparse(node) for node in private if ast.unparse(node.value) != "self"] == []
    assert not {"getattr", "vars"} & {node.id for node in nodes if isinstance(node, ast.Name)}


@pytest.mark.long
def test_loading_the_readers_imports_no_heavy_library():
    code = (
        "import json, sys; from gptlab.plugins import load_registry; load_registry(); "
        "print(json.dumps(list(sys.modules)))"
    )
    modules = set(process(command=[sys.executable, "-c", code]).ok().json)
    assert "gptlab_variants.readers.parquet" in modules
    assert not modules & {"pyarrow", "lxml", "ijson"}


def test_a_plugin_can_recognise_its_files_by_their_content():
    class Reader:
        @gptlab.hookimpl
        def gptlab_formats(self):
            def read(file):
                yield file.text().removeprefix("#!poem\n")

            def detect(head, fields, strict):
                return head.startswith("#!poem")

            return [gptlab.Format("poem", [], read, detect=detect, has_fields=False)]

    folder = write({"ode": "#!poem\nO wind", "z.txt": "Prose"})
    assert documents_of(load(folder, plugins=[Reader()])) == ["O wind", "Prose"]
    with pytest.raises(GptlabError, match="only plain text"):
        load(folder, plugins=[Reader()], **TEXT)
