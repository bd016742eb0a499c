"""What a release trained on is still found, although today's readers give other text."""

import contextlib
from pathlib import Path

import pytest

import gptlab
from gptlab.data import token_cache
from gptlab.ingest.select_files import select_files
from gptlab.storage import RunSource, migrations
from helpers import InterruptAt
from helpers.corpora import documents_of, write, zipped

ODT = "urn:oasis:names:tc:opendocument:xmlns"
FILES = {
    "a.docx": zipped(
        {"word/document.xml": "<d><p><r><t>a</t></r><r><rPr><vanish/></rPr><t>b</t></r></p></d>"}
    ),
    "b.html": "<meta charset=latin1><main>café</main><summary>d</summary><ruby>e<rt>f<rb>g</ruby>",
    "c.odt": zipped(
        {
            "content.xml": f'<d xmlns:t="{ODT}:text:1.0" xmlns:d="{ODT}:drawing:1.0">'
            "<t:p>h<d:rect><t:p>i</t:p></d:rect></t:p></d>"
        }
    ),
    "d.tsv": 'id\ttext\n1\t"j\n2\tk"\n',
    "e.xml": f"<text>{'<p>One.</p><p>Two.</p>' * 30}</text>",
}
AS_RELEASED = ["ab", "caféde", "hi\ni", "j\n2\tk", "One.Two." * 30]
"""The documents that 586c66b reads from FILES."""


@contextlib.contextmanager
def reading_as_released():
    def select(config, registry):
        return migrations._with_released_readers(select_files(config, registry), registry)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(token_cache, "select_files", select)
        yield


def test_a_stored_run_resumes_on_its_own_text(tiny, cli, registry, unchecked):
    settings = tiny | {"data": write(FILES), "field": "text", "split": "100/0/0"}
    with reading_as_released(), pytest.raises(KeyboardInterrupt):
        gptlab.train(**settings, out="run", plugins=[InterruptAt(2)])
    cli("resume", "run").ok()
    assert documents_of(RunSource("run", registry).corpus()) == AS_RELEASED
    Path(settings["data"], "e.xml").write_text("<text>Edited</text>", encoding="utf-8")
    cli("sample", "run", copied=True, json=True).refused("--data")
    assert "_released" not in cli("inspect", format="_released-xml").refused().err.split("\n", 1)[1]


@pytest.mark.long
@pytest.mark.parametrize("names", [["e.xml"], FILES], ids=["read otherwise", "refused"])
def test_a_stored_study_goes_on_with_its_own_text(names, tiny, cli, trained):
    settings = tiny | {"data": write({name: FILES[name] for name in names}), "field": "text"}
    with reading_as_released():
        cli("study", "baseline", "rope", **settings, seeds=1, out="study").ok()
    cli("resume", "study").ok()
    cli("eval", "study").ok()
    assert "read as when this study began" in cli("study", out="study", seeds=2).ok().err
    assert trained[2:] == ["baseline, seed 1", "rope, seed 1"]
    texts = {gptlab.Run(run).record.data.fingerprint for run in Path("study/runs").iterdir()}
    assert len(texts) == 1
    assert texts.pop() not in cli("study", out="study", seeds=1, fresh=True).err
