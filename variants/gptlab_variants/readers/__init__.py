"""The file readers that ship with gptlab. Like any plugin, they use only its public API.

To add a format, write a function from a `DataFile` to documents and list it below. Every command
imports this package, so import a heavy library inside the function that reads with it.
"""

import functools

from gptlab import Format, hookimpl
from gptlab_variants.readers.documents import read_docx, read_notebook, read_odt, read_text
from gptlab_variants.readers.html import looks_like_html, read_html
from gptlab_variants.readers.json import looks_like_json, read_json
from gptlab_variants.readers.migrations import released_formats
from gptlab_variants.readers.parquet import read_parquet
from gptlab_variants.readers.tables import looks_like_table, read_table
from gptlab_variants.readers.xml import looks_like_xml, read_xml

_TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", ".org", ".tex", ".py")


@hookimpl
def gptlab_formats() -> list[Format]:
    """Return the built-in file formats.

    Detection tries the last format first. So HTML, which may also look like XML, comes after XML,
    and CSV, which has the loosest test, comes before the others.
    """
    return [
        Format("text", _TEXT_SUFFIXES, read_text, has_fields=False),
        Format("csv", [".csv", ".tsv"], read_table, detect=looks_like_table),
        Format("unquoted-csv", [], functools.partial(read_table, quoted=False)),
        Format("quoted-csv", [], functools.partial(read_table, check_quotes=False)),
        Format("json", [".json", ".jsonl", ".ndjson"], read_json, detect=looks_like_json),
        Format("xml", [".xml"], read_xml, detect=looks_like_xml),
        Format("parquet", [".parquet"], read_parquet),
        Format(
            "html", [".html", ".htm", ".xhtml"], read_html, detect=looks_like_html, has_fields=False
        ),
        Format("docx", [".docx"], read_docx, has_fields=False),
        Format("odt", [".odt"], read_odt, has_fields=False),
        Format("notebook", [".ipynb"], read_notebook, has_fields=False),
        *released_formats(),
    ]
