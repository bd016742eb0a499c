"""Upgrades what earlier releases stored in a run's folder to today's form, as it is read.

No other code in the core knows what an earlier release did. "The first release" is commit 1da1cfe,
and "the second" is 586c66b. Both wrote format version 1, so they are told apart by the keys that
they lack. The files on disk are left as they are.
"""

import functools
import json
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from gptlab.config.options import with_derived
from gptlab.config.registry import Registry
from gptlab.config.schema import CORE_OPTIONS, DataConfig
from gptlab.data.corpus import Corpus
from gptlab.data.token_cache import load_corpus
from gptlab.data.tokenizer import Tokenizer
from gptlab.ingest.detect_format import TOKENS, is_media
from gptlab.ingest.select_files import RECORD_SUFFIXES, FileSelection, select_files
from gptlab.ingest.sources import Source, find_files, is_hidden
from gptlab.support.errors import GptlabError
from gptlab.support.files import fingerprint
from gptlab.training.progress import has_exploded

Record = dict[str, Any]

RELEASED_NUMERICS = "v1"
"""The version of the numerics that both releases trained with."""

_SETTINGS_OF_VERSION_1 = {
    ("init", "mup"): {"mup_rules": "legacy"},
    ("attn", "canon-a"): {"canon_a_init": "model"},
    ("ffn", "canon-c"): {"canon_c_init": "model"},
}
"""The variants now at version 2, with the settings under which they train version 1's bits."""
_LATER_OPTIONS = {("optimizer", "muon"): {"muon_adam_lr_scale": 1.0}}
"""The options that a variant has gained since, with the defaults that keep its bits."""


@functools.cache
def _released() -> dict[str, list[str]]:
    """Return the first release's variants, and the hashes that the second recorded for its code.

    The second release's hashes differ between versions of Python, so the list has each of them.
    """
    found: dict[str, list[str]] = json.loads(Path(__file__).with_name("released.json").read_bytes())
    return found


def _as_version(source: str | None) -> str | None:
    """Return the numerics version for a hash of released code, or any other value unchanged."""
    return RELEASED_NUMERICS if source in _released()["second_release_sources"] else source


def migrate_config(record: Record) -> Record:
    """Upgrade config.json: hashes of released code become versions, and later keys are added."""
    options = record["options"]
    plugins = [migrate_plugin(each, is_from_first_release(record)) for each in record["plugins"]]
    is_cuda = str(options.get("device")).startswith("cuda")
    later_keys: Record = {
        "inputs": {},
        "was_checked": bool(record.get("study")) and not _has_unchecked_variant(record),
    }
    record = later_keys | record
    record |= {
        "source": _as_version(record["source"]),
        "plugins": plugins,
        "cost": with_trainable_params(record["cost"]),
        "inputs": {name: _as_version(source) for name, source in record["inputs"].items()},
        "precision_asked": record.get("precision_asked")
        or ("auto" if is_cuda else options.get("precision", "auto")),
    }
    return _upgrade_corrected_variants(record)


def with_trainable_params(counts: Record) -> Record:
    """Add `trainable_params` to a run's costs or summary. Before --freeze, that was all of them."""
    return counts | {"trainable_params": counts.get("trainable_params", counts["params"])}


def _upgrade_corrected_variants(record: Record) -> Record:
    """Restate a run of a variant's version 1 as one of version 2, with the settings that it needs.

    The run then computes as it was trained, and differs in a setting from a corrected one.
    """
    options, inputs, plugins = dict(record["options"]), dict(record["inputs"]), []
    for plugin in record["plugins"]:
        source = plugin["source"]
        for slot, name in plugin["variants"] if source == RELEASED_NUMERICS else ():
            options = _LATER_OPTIONS.get((slot, name), {}) | options
            if settings := _SETTINGS_OF_VERSION_1.get((slot, name)):
                options |= settings
                inputs[f"{slot}={name}"] = source = "v2"
        plugins.append(plugin | {"source": source})
    return record | {"options": options, "inputs": inputs, "plugins": plugins}


def migrate_plugin(plugin: Record, first_release: bool) -> Record:
    """Replace the hash in a stored plugin's record with a version, if it is gptlab's own code."""
    if first_release and plugin["name"] == "gptlab" and not _added_by_user(plugin):
        return plugin | {"source": RELEASED_NUMERICS}
    return plugin | {"source": _as_version(plugin["source"])}


def is_from_first_release(record: Record) -> bool:
    """Return whether `record`, a run's config.json, was written by gptlab's first release."""
    return not record.get("inputs")


def _added_by_user(plugin: Record) -> bool:
    """Return whether a record of the first release names a variant that it did not ship."""
    return any(name not in _released()["first_release_variants"] for _, name in plugin["variants"])


def _has_unchecked_variant(record: Record) -> bool:
    """Return whether a study's run used a variant that its release did not check for leaks."""
    # The first release's studies did not check a file that a user had put among gptlab's own.
    own = [plugin for plugin in record["plugins"] if plugin["name"] == "gptlab"]
    return is_from_first_release(record) and any(_added_by_user(plugin) for plugin in own)


def with_later_options(options: Record) -> Record:
    """Add the default of each setting that did not exist when the run was stored."""
    later = [option for key, option in CORE_OPTIONS.items() if key not in options]
    return with_derived(options, later)


def migrate_summary(
    summary: Record, vocab_size: Callable[[], int], first_loss: Callable[[], float | None]
) -> Record:
    """Upgrade summary.json: the first release called a run finished however high its loss."""
    summary = with_trainable_params(summary)
    if "diverged_step" in summary or summary["status"] != "finished":
        return summary
    if has_exploded(summary["train_loss"], first_loss(), vocab_size()):
        return summary | {"status": "diverged"}
    return summary


def migrate_tensor_metadata(record: Record) -> Record:
    """Upgrade a safetensors file's metadata, which at first had only the optimizer's state."""
    return {"groups": "[]", "trained": "[]"} | record


def migrate_data_files(record: Record) -> Record:
    """Upgrade data-files.json, which at first did not name the plugins that read the files."""
    return {"readers": []} | record


def load_as_before(
    config: DataConfig,
    registry: Registry,
    tokenizer: Tokenizer | None,
    earlier_texts: Collection[str | None],
) -> Corpus:
    """Load a corpus, with the second release's readers if only they give one of `earlier_texts`.

    Those are fingerprints of the text that a study began on, and should therefore finish on.
    """

    def find_released() -> Corpus | None:
        """Return the corpus as the second release read it, if the study was trained on that."""
        with suppress(GptlabError):
            corpus = any(earlier_texts) and _load_as_second_release(config, registry, tokenizer)
            if corpus and fingerprint(corpus.describe()) in earlier_texts:
                notice = "The text is read as when this study began. --fresh reads it as it is now."
                return replace(corpus, notes=[*corpus.notes, notice])
        return None

    try:
        corpus = load_corpus(config, registry, tokenizer)
    except GptlabError:
        if released := find_released():
            return released
        raise
    return corpus if fingerprint(corpus.describe()) in earlier_texts else find_released() or corpus


def _load_as_second_release(
    config: DataConfig, registry: Registry, tokenizer: Tokenizer | None
) -> Corpus | None:
    """Load a corpus with the second release's readers, or return None if none of them differs."""
    selection = select_files(config, registry)
    released = _with_released_readers(selection, registry)
    return None if released == selection else load_corpus(config, registry, tokenizer, released)


def load_as_each_release(
    config: DataConfig, registry: Registry, tokenizer: Tokenizer | None
) -> Iterator[Corpus]:
    """Yield the corpus as each earlier release would have read it, if that release could."""
    with suppress(GptlabError):
        if corpus := _load_as_second_release(config, registry, tokenizer):
            yield corpus
    with suppress(GptlabError):
        selection = _with_released_readers(select_files_as_first_release(config), registry)
        yield load_corpus(config, registry, tokenizer, selection)


def _with_released_readers(selection: FileSelection, registry: Registry) -> FileSelection:
    """Give each file the reader that the releases had for its format, if that has since changed."""
    sources = [
        replace(source, format=name)
        if (name := f"_released-{source.format}") in registry.formats
        and registry.formats[source.format][1].name == "gptlab"
        else source
        for source in selection.sources
    ]
    return replace(selection, sources=sources)


_FIRST_FORMATS = {".xml": "xml", ".parquet": "parquet", ".bin": TOKENS}
_FIRST_FORMATS |= dict.fromkeys([".jsonl", ".ndjson", ".json"], "json")
_FIRST_FORMATS |= dict.fromkeys(
    [".txt", ".text", ".md", ".markdown", ".rst", ".org", ".tex", ".py"], "text"
)
_FIRST_BINARY = {".db", ".docx", ".epub", ".ini", ".odt", ".pdf", ".pkl", ".zip"}


def select_files_as_first_release(config: DataConfig) -> FileSelection:
    """Select and classify files by the first release's rules, so that its runs find their text.

    It split text by position alone, read any named file of an unknown kind as plain text, and took
    every token file without a header for 16-bit ids.
    """
    files = [f for f in find_files(config, _FIRST_FORMATS) if f.compression in (None, ".gz")]
    has_records = any(file.suffix in RECORD_SUFFIXES for file in files)

    def format_of(file: Source) -> str | None:
        """Return the format in which the first release read `file`, or None if it skipped it."""
        name, known = PurePosixPath(file.name).name, _FIRST_FORMATS.get(file.suffix)
        if file.found != "in a folder":
            is_binary = is_media(file) or file.suffix in _FIRST_BINARY or is_hidden(name)
            return known or (None if is_binary else "text")
        if file.suffix == ".json":
            return known if config.fields and not has_records else None
        describes_the_data = file.suffix == ".py" or name.lower().startswith("readme")
        return None if is_hidden(name) or (describes_the_data and config.fields) else known

    formats = ((file, file.format or format_of(file)) for file in files if file.size is not None)
    readable = [replace(file, format=format) for file, format in formats if format]
    tokens = [file for file in readable if file.format == TOKENS]
    texts = [file for file in readable if file.format != TOKENS]
    use_tokens = not texts or any("train" in file.name.lower() for file in tokens)
    return FileSelection(tokens if use_tokens else texts, [], token_dtype="<u2")
