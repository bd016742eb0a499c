"""Noticing a data set on the hub that holds several corpora, such as configs or dumps."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath

from gptlab.config.registry import Registry
from gptlab.config.schema import HUB
from gptlab.ingest import hub
from gptlab.ingest.sources import TOKEN_SUFFIXES, content_suffix, select_training_files
from gptlab.support.console import shell_quote
from gptlab.support.errors import GptlabError, short_list

_SPLIT_FOLDER = re.compile(r"(?i)(^|/)(train|val(id|idation)?|dev|test)(/.*)?$")


def check_one_corpus(name: str, registry: Registry) -> list[str]:
    """Raise if a value of --data names several corpora on the hub, which may overlap.

    A glob is taken as meant. A name with a commit's hash, as stored runs have, is not refused:
    the message is returned as a warning.
    """
    if not name.startswith(HUB):
        return []
    commit, subset = hub.resolve_data_set(name)
    if re.search(r"[*?[]", subset):
        return []
    files = select_training_files(
        commit.files, subset, [*registry.format_by_suffix, *TOKEN_SUFFIXES]
    )
    folders = _group_shards(files, registry)
    repository = name.rstrip("/").removesuffix(f"/{subset}")
    if len(folders) > 1:
        parts = [f"{path or '.'}{commit.describe_size(each)}" for path, each in folders.items()]
        example = next(path for path in folders if path)
    elif len(commit.configs) > 1 and len(files) > 1 and not subset:
        parts, example = commit.configs, files[0]
    else:
        return []
    message = (
        f"{hub.unpinned(name)} seems to hold {len(parts):,} corpora, which may overlap: "
        f"{short_list(parts, 8)}.\nName one folder, file or glob, as in --data "
        f"{shell_quote(f'{repository}/{example}')}. To mix all {len(files):,} files"
        f"{commit.describe_size(files)}, pass --data {shell_quote(name.rstrip('/') + '/*')}."
    )
    if f"@{commit.sha}" not in name:
        raise GptlabError(message)
    return [message]


def _group_shards(files: Iterable[str], registry: Registry) -> dict[str, list[str]]:
    """Group a data set's shards by their folder, ignoring a split's folder and all below it."""
    folders = defaultdict(list)
    for path in map(PurePosixPath, files):
        # Texts in a folder for each author are one corpus, but each `train.txt` is its own.
        format = registry.format_by_suffix.get(content_suffix(path))
        is_document = format and not registry.formats[format][0].has_fields
        if not is_document or re.search(r"(?i)(?<![a-z])train(?![a-z])", str(path)):
            folders[_SPLIT_FOLDER.sub("", "/".join(path.parent.parts))].append(str(path))
    return folders
