"""The readers that come with gptlab. A plugin adds one through the same hook."""

import functools

from gptlab.config.formats import Format
from gptlab.data.formats.documents import read_docx, read_notebook, read_odt, read_text
from gptlab.data.formats.html import read_html
from gptlab.data.formats.json import read_json
from gptlab.data.formats.parquet import read_parquet
from gptlab.data.formats.tables import read_table
from gptlab.data.formats.xml import read_xml

BUILT_IN = [
    Format("text", [".txt", ".text", ".md", ".markdown", ".rst", ".org", ".tex", ".py"], read_text),
    Format("json", [".json", ".jsonl", ".ndjson"], read_json),
    Format("csv", [".csv", ".tsv"], read_table),
    Format("unquoted-csv", [], functools.partial(read_table, quoted=False)),
    Format("xml", [".xml"], read_xml),
    Format("parquet", [".parquet"], read_parquet),
    Format("html", [".html", ".htm", ".xhtml"], read_html),
    Format("docx", [".docx"], read_docx),
    Format("odt", [".odt"], read_odt),
    Format("notebook", [".ipynb"], read_notebook),
]
