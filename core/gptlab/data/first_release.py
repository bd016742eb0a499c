"""Which files the first release read, and how, so that its runs find their text again.

It split text by position alone, and took any file that was named and not known for plain text.
"""

from dataclasses import replace
from pathlib import PurePosixPath

from gptlab.config.schema import DataConfig
from gptlab.ingest.detect_format import TOKENS, is_media
from gptlab.ingest.select_files import RECORD_SUFFIXES, FileSelection
from gptlab.ingest.sources import Source, find_files, is_hidden

_FORMATS = {".xml": "xml", ".parquet": "parquet", ".bin": TOKENS}
_FORMATS |= dict.fromkeys([".jsonl", ".ndjson", ".json"], "json")
_FORMATS |= dict.fromkeys([".txt", ".text", ".md", ".markdown", ".rst", ".org", ".tex"], "text")
_FORMATS |= {".py": "text"}
_BINARY = {".db", ".docx", ".epub", ".ini", ".odt", ".pdf", ".pkl", ".zip"}


def choose_as_first_release(config: DataConfig) -> FileSelection:
    files = [file for file in find_files(config, _FORMATS) if file.compression in (None, ".gz")]
    has_records = any(file.suffix in RECORD_SUFFIXES for file in files)

    def format_of(file: Source) -> str | None:
        name, known = PurePosixPath(file.name).name, _FORMATS.get(file.suffix)
        if file.found != "in a folder":
            is_binary = is_media(file) or file.suffix in _BINARY or is_hidden(name)
            return known or (None if is_binary else "text")
        if file.suffix == ".json":
            return known if config.fields and not has_records else None
        is_about_it = file.suffix == ".py" or name.lower().startswith("readme")
        return None if is_hidden(name) or (is_about_it and config.fields) else known

    formats = ((file, file.format or format_of(file)) for file in files if file.size is not None)
    read = [replace(file, format=format) for file, format in formats if format]
    tokens = [file for file in read if file.format == TOKENS]
    texts = [file for file in read if file.format != TOKENS]
    are_tokens = not texts or any("train" in file.name.lower() for file in tokens)
    return FileSelection(tokens if are_tokens else texts, [])
