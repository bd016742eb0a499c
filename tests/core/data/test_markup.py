"""Web pages, XML and word processors' files give the words that their reader would see."""

import pytest

from gptlab import GptlabError
from helpers.corpora import documents_of, load, write, zipped

XML = {
    "<p>First.</p><p>Second.</p>Line<br/>break": "First.\nSecond.\nLine\nbreak",
    "<P>un<B>believ</B><x>able</x></P><P>H<sub>2</sub>O</P>": "unbelievable\nH2O",
    "<p>One.</p>\n  <p>Two.</p>": "One.\n  Two.",
    "<subject>Hi</subject><message>A <name>Bo</name>'s</message>": "Hi\nA Bo's",
    "<b>un</b><i>happy</i>": "unhappy",
    "<p><r><t>Ca</t></r><style><t>fé</t></style></p>": "Café",
    "<title>Emma</title>I read <title>Emma</title>.": "Emma\nI read Emma.",
    "<lg><l>Ro<lb break='no'/>ses</l><l>are<lb/>red</l></lg>": "Roses\nare\nred",
    "<p><s>One.</s><s>Two.</s></p><p>a<s>b</s>c</p>": "One. Two.\nabc",
    "x<table><tr><td>a</td><td>b</td></tr><tr><td>c</td></tr></table>": "x\na b\nc",
    "<h:p xmlns:h='urn:x'>a</h:p>b<!-- c -->d<![CDATA[<e>]]>": "a\nbd<e>",
    "<ruby><rb>吾輩</rb><rp>(</rp><rt>わがはい</rt><rp>)</rp></ruby>は猫": "吾輩は猫",
    "<a>" * 250 + "deep" + "</a>" * 250: "deep",
}


@pytest.mark.parametrize("content", XML, ids=range(len(XML)))
def test_xml_keeps_blocks_apart_and_inline_elements_together(content):
    folder = write({"a.xml": f"<diary><entry><text>{content}</text></entry></diary>"})
    assert documents_of(load(folder, field="text")) == [XML[content]]


HTML = {
    "<details><summary>Q</summary>A</details><main>M</main>": "Q\n\nA\n\nM",
    "a<address>b</address>c<center>d</center>e": "a\n\nb\n\nc\n\nd\n\ne",
    "<figure>a<figcaption>b</figcaption></figure>": "a\n\nb",
    "<li>a</li><li>b</li>c<dd>d</dd>e<br/>f": "a\nb\nc\nd\ne\nf",
    "<select><option>a<option>b</select><button>c</button> d": "a b c d",
    "un<b>be</b><span>liev</span><wbr><x-y>able</x-y>": "unbelievable",
    "<ruby><rb>漢<rt>かん<rb>字<rt>じ</ruby>を": "漢字を",
    "<ruby>漢<rp>(<rt>かん</rt>字<rtc><rt>じ</rt>ji</rtc></ruby>を": "漢字を",
}


@pytest.mark.parametrize("content", HTML, ids=range(len(HTML)))
def test_html_keeps_blocks_apart_and_inline_elements_together(content):
    assert documents_of(load(write({"a.html": content}))) == [HTML[content]]


def page(head, text, encoding):
    return f"<html><head>{head}</head><body><p>{text}</p></body></html>".encode(encoding)


CAFE, SUNNY = "At the café – “at last”.", "今日は晴れ①です。"
SJIS = '<meta charset="Shift_JIS">'
WORD_META = '<META http-equiv=Content-Type content="text/html; charset=windows-1252">'


def test_each_page_of_a_folder_is_read_in_its_own_charset():
    pages = [
        page(WORD_META, CAFE, "cp1252"),
        page(f"<script>{'x' * 9000}</script><meta charset=latin1>", CAFE, "cp1252"),
        b"<?xml version='1.0' encoding='ISO-8859-1'?>" + page("", CAFE, "cp1252"),
        page("", CAFE, "utf-8"),
        page(f"<!-- {SJIS} --><meta name=a content='charset=gbk'>", CAFE, "utf-8"),
        page("<meta charset=utf-16>", CAFE, "utf-8"),
        page("<meta charset=klingon>", CAFE, "utf-8"),
        page(SJIS, CAFE, "utf-8-sig"),
        page(SJIS, CAFE, "utf-16"),
        page(SJIS, SUNNY, "cp932"),
        page("<meta charset='euc-jp'/>", "今日は", "euc-jp"),
    ]
    folder = write({f"{index}.html": content for index, content in enumerate(pages)})
    assert documents_of(load(folder)) == [*[CAFE] * 9, SUNNY, "今日は"]


@pytest.mark.parametrize(
    ("content", "text", "encoding", "message"),
    [
        (page("<meta charset=euc-jp>", SUNNY, "cp932"), SUNNY, "sjis", "declares the charset euc"),
        (page("", SUNNY, "cp932"), SUNNY, "sjis", "not valid utf-8"),
    ],
)
def test_a_page_in_another_charset_than_it_says_needs_the_flag(content, text, encoding, message):
    folder = write({"a.html": content})
    with pytest.raises(GptlabError, match=f"(?s){message}.*--encoding"):
        load(folder)
    assert documents_of(load(folder, encoding=encoding)) == [text]


@pytest.mark.parametrize("text", [CAFE, "é\ufffd"])
def test_a_page_that_was_saved_again_as_utf8_is_not_garbled_by_its_old_declaration(text):
    assert documents_of(load(write({"a.html": page(WORD_META, text, "utf-8")}))) == [text]


WORD = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'


def relationships(**targets):
    kinds = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    items = [f'<Relationship Type="{kinds}/{kind}" Target="{to}"/>' for kind, to in targets.items()]
    return f'<Relationships xmlns="urn:x">{"".join(items)}</Relationships>'


def run(text, properties=""):
    return f"<w:r><w:rPr>{properties}</w:rPr><w:t>{text}</w:t></w:r>"


@pytest.mark.parametrize("target", ["word/document2.xml", "/word/document2.xml"])
def test_a_word_file_names_its_main_part_and_hidden_text_is_left_out(target):
    paragraphs = [
        run("One") + run("?", "<w:vanish/>") + run(" two", '<w:vanish w:val="0"/>'),
        run("Secret", "<w:vanish/>"),
        '<w:pPr><w:pStyle w:val="Answer"/></w:pPr>' + run("Secret"),
        run("?", '<w:rStyle w:val="Note"/>') + run("three", "<w:webHidden/>"),
    ]
    body = "".join(f"<w:p>{paragraph}</w:p>" for paragraph in paragraphs)
    parts = {
        "_rels/.rels": relationships(thumbnail="a.png", officeDocument=target),
        "word/document2.xml": f"<w:document {WORD}>{body}</w:document>",
        "word/_rels/document2.xml.rels": relationships(styles="styles2.xml"),
        "word/styles2.xml": f'<w:styles {WORD}><w:style w:styleId="Normal"/>'
        '<w:style w:styleId="Note"><w:rPr><w:vanish/></w:rPr></w:style>'
        '<w:style w:styleId="Answer"><w:basedOn w:val="Note"/></w:style></w:styles>',
    }
    assert documents_of(load(write({"a.docx": zipped(parts)}))) == ["One two\nthree"]


def test_an_odt_file_leaves_out_shapes_and_ruby_annotations():
    office = "urn:oasis:names:tc:opendocument:xmlns"
    content = (
        f'<d xmlns:t="{office}:text:1.0" xmlns:d="{office}:drawing:1.0"><t:p><t:ruby><t:ruby-base>'
        "吾輩</t:ruby-base><t:ruby-text>わがはい</t:ruby-text></t:ruby>は<d:custom-shape><t:p>Label"
        "</t:p></d:custom-shape>猫<d:g><d:rect><t:p>Box</t:p></d:rect></d:g>。</t:p></d>"
    )
    assert documents_of(load(write({"a.odt": zipped({"content.xml": content})}))) == ["吾輩は猫。"]
