"""Finding the corpus that a run was trained on."""

import dataclasses
from collections.abc import Sequence

from gptlab.config import DataConfig
from gptlab.data.corpus import Corpus
from gptlab.data.store import load_corpus
from gptlab.data.tokenizer import Tokenizer
from gptlab.errors import GptlabError, some
from gptlab.files import read_record, reading
from gptlab.tracking.run_folder import RunFolder


def own_corpus(
    folder: RunFolder, config: DataConfig, tokenizer: Tokenizer | None, moved_to: Sequence[str] = ()
) -> Corpus:
    """Refuses text that is not, to the byte, what the run first read."""
    config = dataclasses.replace(config, data=tuple(moved_to) or config.data)
    remedy = "If the run's text has moved, point to it with --data."
    try:
        corpus = load_corpus(config, tokenizer)
    except GptlabError as error:
        raise GptlabError(f"{error}\n{remedy}") from error
    with reading(folder.config):
        expected = folder.read_config()["data"]["fingerprint"]
    if corpus.fingerprint == expected:
        return corpus
    with reading(folder.data_files):
        before = dict(read_record(folder.data_files)["files"])
    kinds = {
        "changed": [
            name for name in before if corpus.files.get(name, before[name]) != before[name]
        ],
        "missing": [name for name in before if name not in corpus.files],
        "new": [name for name in corpus.files if name not in before],
    }
    details = "".join(f"\n  {kind}: {some(names)}" for kind, names in kinds.items() if names)
    raise GptlabError(
        f"The data at {some(config.data or ())} has changed since {folder.path} was trained on it "
        f"(fingerprint {corpus.fingerprint}, not {expected}).{details}\n{remedy}"
    )
