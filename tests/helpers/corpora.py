"""Writing a user's files, and reading them as a run would."""

import functools
import io
import zipfile
from pathlib import Path

from gptlab.config.schema import DataConfig
from gptlab.data.token_cache import load_corpus
from gptlab.plugins.load import load_registry

plain_registry = functools.cache(load_registry)


def write(files, folder="my 日記 [1]"):
    """Write `files`, a dict of contents by name, into a folder, and return its absolute path."""
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(Path(folder).absolute())


def zipped(files):
    """Return a zip archive of `files`, a dict of contents by name."""
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return out.getvalue()


def load(*data, plugins=(), **settings):
    """Load a corpus, by default with the byte tokenizer and all of it in the training split."""
    config = DataConfig(data, **{"tokenizer": "byte", "split": "100/0/0"} | settings)
    return load_corpus(config, load_registry(plugins) if plugins else plain_registry())


def text_of(corpus, split="train"):
    """Return the decoded text of one split."""
    tokens = corpus.splits[split].tokens
    return corpus.tokenizer.decode(tokens.read(0, len(tokens)).tolist())


def documents_of(corpus, split="train"):
    """Return the documents of one split, as strings."""
    return [document for document in text_of(corpus, split).split("<|endoftext|>") if document]
